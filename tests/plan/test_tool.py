"""`tools/plan.py` as a user meets it, and what the trainer says when it runs out of memory."""

import json
import math
import re
import resource
import subprocess
import sys
from functools import partial

import pytest
import torch
from real_launches import plan_flags, without

from megatron.cli import main
from megatron.core import dist_checkpointing
from megatron.core.optimizer._shards import GPU_RUN
from megatron.core.transformer.mlp import MLP
from support.reference import ROOT
from support.trainer import MOCK, TINY, pretrain, words

LLAMA_7B = """
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 11008 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16 --vocab-size 32000
    --untie-embeddings-and-output-weights --seq-length 4096 --max-position-embeddings 4096
    --hidden-dropout 0 --attention-dropout 0 --world-size 8 --micro-batch-size 1
"""


@pytest.fixture
def plan(capsys):
    def as_json(*flags):
        main(["plan", *words(*flags), "--json"])
        return json.loads(capsys.readouterr().out)

    return as_json


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("mixtral-8x7b", 46_702_792_704, 12.9e9),
        ("qwen3-30b-a3b", 30_532_122_624, 3.3e9),
        pytest.param("deepseek-v3-fp8", 671_026_404_352, 37e9, marks=pytest.mark.more),
    ],
)
def test_parameter_counts_are_the_published_ones(plan, name, total, active):
    """DeepSeek's figure leaves out its multi-token prediction layer."""
    flags = without(plan_flags(name), "--mtp-num-layers", "--pipeline-model-parallel-layout")
    found = plan(*flags, "--pipeline-model-parallel-size 1")
    assert found["parameters"] == total
    assert found["active_parameters"] == pytest.approx(active, rel=0.02)


def test_a_7b_model_on_8_gpus_is_told_why_it_does_not_fit():
    command = [sys.executable, str(ROOT / "tools/plan.py"), *words(LLAMA_7B, "--global-batch-size 64")]
    text = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "global 64 = micro 1 x DP 8 x 8 accumulated" in text
    assert "does not fit on h100" in text
    assert f"The largest share is optimizer state, {12 * 6_738_415_616 / 2**30:.1f} GiB" in text
    assert re.search("Changes that would fit.*--use-distributed-optimizer", text)


def applied(flags, change):
    return [*without(flags, *change["remove_flags"]), *change["flags"], "--world-size", change["world_size"]]


@pytest.mark.parametrize(
    "flags",
    [
        "--micro-batch-size 8 --use-distributed-optimizer",
        "--recompute-activations --tensor-model-parallel-size 2 --micro-batch-size 16",
        "--num-experts 8 --global-batch-size 64",
        "--num-layers 81 --step-batch-size-schedule 0:64",
        "--num-layers 96 --global-batch-size 64 --recompute-activations",
        "--num-layers 80 --global-batch-size 64 --num-experts 2 --moe-layer-recompute",
        "--seq-length 262144 --max-position-embeddings 262144 --global-batch-size 8",
    ],
)
def test_each_suggested_change_fits_when_typed_in(plan, flags):
    flags = words(LLAMA_7B, flags)
    found = plan(*flags)
    assert not found["fits"] and found["changes_that_fit"]
    for change in found["changes_that_fit"]:
        again = plan(*applied(flags, change))
        assert again["fits"] and again["peak_memory_bytes"] == change["peak_memory_bytes"]
        assert again["global_batch_size"] == found["global_batch_size"]


def test_the_recommended_micro_batch_is_the_largest_divisor_that_fits(plan):
    flags = LLAMA_7B, "--tensor-model-parallel-size 4 --sequence-parallel --global-batch-size 120"
    fitting = [n for n in range(1, 61) if 60 % n == 0 and plan(*flags, "--micro-batch-size", n)["fits"]]
    assert 1 < plan(*flags)["recommended_micro_batch_size"] == max(fitting) < 60


@pytest.mark.parametrize(
    "name",
    ["mixtral-8x7b-2024", pytest.param("deepseek-v3-fp8", marks=pytest.mark.more), "gpt-345m-fp16-2024"],
)
def test_search_ranks_layouts_that_fit_and_prints_flags_that_give_them(plan, name):
    flags = plan_flags(name)
    given = plan(*flags, "--search")
    times = [layout["estimated_step_seconds"] for layout in given["layouts"]]
    assert len(times) == 10 and times == sorted(times)
    for layout in given["layouts"]:
        again = plan(*applied(flags, layout))
        assert again["fits"] and again["peak_memory_bytes"] == layout["peak_memory_bytes"]
        assert (again["parameters"], again["global_batch_size"]) == (
            given["parameters"],
            given["global_batch_size"],
        )


def test_the_bubble_shrinks_with_microbatches_and_virtual_stages(plan):
    flags = LLAMA_7B, "--pipeline-model-parallel-size 4 --global-batch-size 16"
    assert plan(*flags)["pipeline_bubble"] == pytest.approx(3 / (8 + 3))
    assert plan(*flags, "--num-layers-per-virtual-pipeline-stage 2")["pipeline_bubble"] == pytest.approx(
        3 / (32 + 3)
    )


def test_a_cuda_graph_keeps_its_activations_during_the_update(plan):
    flags = LLAMA_7B, "--use-distributed-optimizer --grad-reduce-in-bf16 --exp-avg-dtype bf16"
    asked = "", "--cuda-graph-impl local", "--cuda-graph-impl local --timing-log-level 2"
    eager, graph, refused = (plan(*flags, more)["stages"][0]["activation_bytes"] for more in asked)
    assert graph - eager == 3 * 4 * GPU_RUN  # A batch's gradients and moment in fp32, and half of the next.
    assert refused == eager


def test_devices_differ_in_what_fits(plan):
    flags = LLAMA_7B, "--use-distributed-optimizer --micro-batch-size 2"
    devices = ("a100", "H100", "h200", "b200", "h100 --device-memory-gib 200")
    fits = [plan(*flags, f"--device {device}")["fits"] for device in devices]
    assert fits == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (without(words(LLAMA_7B), "--vocab-size"), "give --vocab-size"),
        (without(words(LLAMA_7B), "--world-size"), "--world-size is required"),
        (words(LLAMA_7B, "--device tpu"), "choose from a100, h100"),
        (words(LLAMA_7B, "--tensor-model-parallel-size 16"), "does not divide the world size 8"),
    ],
)
def test_bad_flags_are_named(capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        main(["plan", *flags])
    assert stop.value.code == 2 and message in capsys.readouterr().err


ADOPTING = "--world-size 2 --micro-batch-size 1 --use-checkpoint-args"


@pytest.mark.parametrize("name", ["grouped", "latent"])
def test_the_model_may_come_from_a_checkpoint(plan, name, tmp_path):
    root = ROOT / "tests/checkpoint/version1" / name
    stored = dist_checkpointing.load_tensors_metadata(root / "iter_0000003")
    weights = [t for key, t in stored.items() if not re.match(r"optimizer\.|.*expert_bias", key)]
    for source in (
        ["--load", root],
        ["--ckpt-step 3 --load", tmp_path, "--pretrained-checkpoint", root],
    ):
        assert plan(ADOPTING, *source)["parameters"] == sum(math.prod(t.shape) for t in weights)


def test_without_the_checkpoint_it_plans_the_flags_and_says_so(capsys, tmp_path):
    main(["plan", *words(LLAMA_7B, "--json --use-checkpoint-args --load", tmp_path / "elsewhere")])
    output = capsys.readouterr()
    assert json.loads(output.out)["parameters"] == 6_738_415_616
    assert "--use-checkpoint-args finds no checkpoint" in output.err


def test_verify_layout_takes_a_checkpoints_model_too():
    flags = words(
        ADOPTING, "--expert-model-parallel-size 2 --load", ROOT / "tests/checkpoint/version1/latent"
    )
    command = [sys.executable, ROOT / "tools/verify_layout.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "EP 2" in done.stdout, done.stdout + done.stderr


def _limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, resource.getrlimit(resource.RLIMIT_AS)[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_failed_allocation_is_followed_by_the_plan_and_what_would_fit():
    wide = "--ffn-hidden-size 500000 --hidden-size 8 --micro-batch-size 512 --global-batch-size 512"
    run = pretrain(TINY, MOCK, wide, prepare=_limit_memory, check=False)
    text = " ".join(run.output.split())
    assert run.status == 1 and "Traceback" not in text
    assert re.search(
        "out of memory.*can't allocate memory.*does not fit on cpu.*largest share is activations", text
    )
    # Five tensors of 32 MB a sample: 32 samples fit 8 GiB, and 64 do not.
    assert "--micro-batch-size 32" in text.partition("Changes that would fit")[2]


def test_a_model_beyond_the_machine_stops_before_the_system_kills_it():
    run = pretrain(TINY, MOCK, "--hidden-size 65536 --ffn-hidden-size 262144 --num-layers 200", check=False)
    assert run.status == 1 and "out of memory" in run.output and "No other layout" in run.output


def _fail_in_mlp(error):
    def forward(*_):
        raise error

    MLP.forward = forward


def test_a_gpu_error_that_the_plan_did_not_expect_says_so():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    run = pretrain(
        TINY,
        MOCK,
        "--tensor-model-parallel-size 2 --seq-length 128 --max-position-embeddings 128",
        ranks=2,
        prepare=partial(_fail_in_mlp, error),
        check=False,
    )
    assert run.status == 1
    assert re.search(
        "Tried to allocate.*TP 2.*expected this run to fit.*--micro-batch-size 1", run.output, re.S
    )


def test_other_errors_are_left_alone():
    with pytest.raises(AssertionError, match="RuntimeError: something else") as failure:
        pretrain(TINY, MOCK, prepare=partial(_fail_in_mlp, RuntimeError("something else")))
    assert "plan for these flags" not in str(failure.value)
