"""A run whose passes are replayed equals the eager run, to the bit. A graph that would not is given up."""

import io
import itertools
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import pytest
import torch
import torch.distributed as dist
from rehearsed_runs import RECOMPUTED

from megatron._tools.gpu_check import correctness, steps
from megatron._tools.gpu_check.runner import Setup
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import _gpt, get_args, pretrain
from megatron.training._data import gpt_datasets
from support import rehearsal, trainer
from support.rehearsal import faults, graphs

pytest.importorskip("triton")

MODEL = f"""
    {trainer.MOCK} --num-layers 2 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope
    --normalization RMSNorm --swiglu --disable-bias-linear --num-experts 4 --ffn-hidden-size 32
    --moe-aux-loss-coeff 0.01 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 1 --lr 3e-3
    --attention-dropout 0 --hidden-dropout 0.1 --log-interval 100 --eval-iters 0
"""
SHORT = "--bf16 --global-batch-size 2 --train-iters 4"
UNINTERPRETED = "--moe-kernel grouped_mm " + " ".join(
    f"--{operation}-kernel torch" for operation in ("router", "norm", "rope", "activation", "dropout", "loss")
)
"""Kernels that are quick in a rehearsal."""
GRAPH = "--cuda-graph-impl local --cuda-graph-warmup-steps 0"


def records(path):
    """All that a run reports of each step, but its times."""
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    timed = "second", "time", "run", "findings", "TFLOP", "MFU"
    return [{key: value for key, value in step.items() if not any(map(key.count, timed))} for step in steps]


def count_replays_and_check_the_accumulators():
    """One that outlived a renewal would tie the capture to the stream on which it was made."""
    replay, renew = graphs.Graph.replay, DistributedDataParallel.renew_gradient_hooks

    def counted(graph):
        rehearsal.kernels.launches["replay"] += dist.get_rank() == 0
        replay(graph)

    def checked(chunk):
        renew(chunk)
        for accumulator in chunk._accumulators:
            assert not accumulator.metadata
            accumulator.metadata["is old"] = True

    graphs.Graph.replay, DistributedDataParallel.renew_gradient_hooks = counted, checked


def against_eager(folder, *flags, graph=GRAPH, prepare=count_replays_and_check_the_accumulators, ranks=1):
    paths = folder / "eager.jsonl", folder / "graph.jsonl"
    commands = [
        [MODEL, *flags, "--metrics-file", paths[0]],
        [MODEL, *flags, graph, "--metrics-file", paths[1]],
    ]
    _, run = rehearsal.pretrain_each(commands, ranks=ranks, prepare=prepare, limits_waits=False)
    expected = records(paths[0])
    assert {"lm loss", "grad norm", "expert load"} <= set().union(*expected)
    assert records(paths[1]) == expected
    return run, expected


def lines(run, beginning):
    return [line for line in run.output.splitlines() if line.startswith(beginning)]


def assert_replayed(run):
    assert len(lines(run, "CUDA graph: from iteration 2,")) == 1, run.output
    assert run.launches["replay"] == 5  # One in the first step, two in the second, and one in each later.
    assert all(len(waits[-1]) == 1 for waits in run.waits)  # For the gradient's norm.


@pytest.mark.more
def test_the_default_kernels_are_replayed(tmp_path):
    run, _ = against_eager(tmp_path, SHORT, "--num-layers 1 --global-batch-size 1")
    assert_replayed(run)
    assert run.launches.keys() > {"replay"}


CASES = {
    "dropout and jitter": (1, "--moe-input-jitter-eps 0.1 --moe-z-loss-coeff 0.001 --timing-log-level 1"),
    "the expert bias, recomputed": (
        1,
        f"{RECOMPUTED} --moe-router-enable-expert-bias --moe-router-score-function sigmoid "
        "--moe-router-bias-update-rate 0.1 --moe-router-load-balancing-type global_aux_loss",
    ),
    "MTP, capacity and a shared expert": (
        1,
        "--mtp-num-layers 1 --moe-expert-capacity-factor 1 --moe-shared-expert-intermediate-size 32 "
        "--calculate-per-token-loss --eod-mask-loss --reset-position-ids",
    ),
    "quantiles, latent experts and a clamp": (
        1,
        "--moe-router-load-balancing-type quantile_balancing --moe-aux-loss-coeff 0 --moe-latent-size 16 "
        "--activation-func-clamp-value 0.1",
    ),
    "DP": (2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
    "TP": (2, "--tensor-model-parallel-size 2 --expert-tensor-parallel-size 1 --sequence-parallel"),
    "CP": (2, "--context-parallel-size 2"),
    "PP": (2, "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"),
}


@pytest.mark.more
@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_equal_eager_ones(case, tmp_path):
    ranks, flags = CASES[case]
    run, _ = against_eager(tmp_path, SHORT, UNINTERPRETED, flags, ranks=ranks)
    assert_replayed(run)


@pytest.mark.more
def test_a_replay_follows_the_loss_scale(tmp_path):
    scaling = "--fp16 --initial-loss-scale 65536 --loss-scale-window 1 --hysteresis 1"
    flags = "--num-layers 1 --global-batch-size 1 --train-iters 8"
    run, expected = against_eager(tmp_path, flags, scaling, UNINTERPRETED, "--moe-kernel triton")
    assert lines(run, "CUDA graph: "), run.output
    assert len({step["loss scale"] for step in expected[2:]}) > 1
    assert {step["applied"] for step in expected} == {True, False}


@pytest.mark.more
def test_a_ramp_evaluations_audits_and_a_trace_come_between_replays(tmp_path):
    flags = f"""
        --bf16 --num-layers 1 --train-samples 18 --rampup-batch-size 1 1 4 --global-batch-size 2
        --eval-iters 1 --eval-interval 7 --kernel-audit-interval 9
        --profile --profile-step-start 6 --profile-step-end 7 --tensorboard-dir {tmp_path}
    """
    run, _ = against_eager(
        tmp_path, flags, UNINTERPRETED, graph="--enable-cuda-graph --cuda-graph-warmup-steps 1"
    )
    first, second = lines(run, "CUDA graph: ")
    assert "iteration 3, one graph holds the passes of 1 " in first
    assert "iteration 6, one graph holds the passes of 2 " in second
    # Steps 1 and 9 are eager. Steps 3 and 6 replay two graphs, and the other seven replay one.
    assert run.launches["replay"] == 11
    events = json.loads((tmp_path / "rank0.pt.trace.json").read_text())["traceEvents"]
    assert {"graph", "optimizer"} <= {event.get("name") for event in events}


def change_the_layers_output(change):
    forward = MoELayer.forward
    MoELayer.forward = lambda layer, *args, **kwargs: (change(forward(layer, *args, **kwargs)[0]), None)


def plant(fault):
    """On the last rank alone."""
    count_replays_and_check_the_accumulators()
    if dist.get_rank() != dist.get_world_size() - 1:
        return
    if fault == "a number from the host":
        change_the_layers_output(lambda x: x * (1 + get_args().iteration))
    elif fault == "a read by the host":
        change_the_layers_output(lambda x: x * (x.sum().item() < 1e9))
    elif fault == "a lost backward kernel":
        replay = graphs.Graph.replay

        def without_the_last_sum(graph):
            sums = [node for node in graph.nodes if node.args[0] is torch.ops.aten.add_.Tensor]
            if len(graph.nodes) > 500:
                graph.nodes.remove(sums[-1])
            replay(graph)

        graphs.Graph.replay = without_the_last_sum


@pytest.mark.more
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("a number from the host", "on rank 1 a replay differs from the eager passes in the lm loss"),
        ("a read by the host", "on rank 1 its capture failed (called a synchronizing CUDA operation"),
        ("a lost backward kernel", "on rank 1 a replay differs from the eager passes: "),
    ],
)
def test_a_fault_on_one_rank_costs_one_line_and_no_step(fault, reason, tmp_path):
    run, _ = against_eager(tmp_path, SHORT, UNINTERPRETED, prepare=partial(plant, fault), ranks=2)
    (line,) = lines(run, "warning: no CUDA graph")
    assert reason in line
    assert not lines(run, "CUDA graph: ")


def crash_in_a_replay():
    graphs.Graph.replay = lambda graph: os._exit(7)


@pytest.mark.more
def test_a_kernel_that_crashes_in_a_replay_does_so_in_the_process_for_proofs():
    flags = MODEL, SHORT, "--num-layers 1 --train-iters 1 --hidden-dropout 0", UNINTERPRETED, GRAPH
    run = rehearsal.pretrain(*flags, prepare_proofs=f"{__name__}:crash_in_a_replay")
    (line,) = lines(run, "warning: no CUDA graph")
    assert "the kernel grouped_mm for experts cannot be replayed: it crashed with exit status 7" in line
    assert len(run.steps) == 1


@pytest.mark.more
def test_what_a_replay_would_freeze_is_refused():
    reasons = {
        "--attention-dropout 0.1": "--attention-dropout 0",
        "--reset-attention-mask": "documents",
        "--timing-log-level 2": "--timing-log-level 2",
        "--kernel-audit-interval 1": "--kernel-audit-interval 1 leaves no steps",
        "--expert-model-parallel-size 2": "--expert-model-parallel-size 1",
        "--tensor-model-parallel-size 2": "--expert-tensor-parallel-size 1",
        "--moe-kernel torch": "the kernel torch for experts cannot be replayed",
    }
    common = MODEL, SHORT, "--num-layers 1 --train-iters 1", UNINTERPRETED, GRAPH
    commands = [[*common, flags] for flags in reasons]
    runs = rehearsal.pretrain_each(commands, ranks=2, prepare=count_replays_and_check_the_accumulators)
    for run, reason in zip(runs, reasons.values(), strict=True):
        (line,) = lines(run, "warning: no CUDA graph")
        assert reason in line
        assert (len(run.steps), run.launches["replay"]) == (1, 0)


def with_an_own_forward_step(argv):
    output, sys.argv = io.StringIO(), ["script", *argv]
    with redirect_stdout(output), redirect_stderr(output):
        pretrain(gpt_datasets.datasets, _gpt.model_provider, None, lambda *inputs: _gpt.forward_step(*inputs))
    return output.getvalue(), graphs.Graph.replays


def test_a_script_with_its_own_forward_step_stays_eager():
    argv = trainer.words(MODEL, SHORT, "--num-layers 1 --train-iters 1", UNINTERPRETED, GRAPH)
    ((output, replays),) = rehearsal.launch(1, with_an_own_forward_step, argv)
    assert "no CUDA graph, as the script has its own forward_step" in output
    assert replays == 0


def test_a_run_on_a_cpu_says_that_it_has_no_graph():
    run = trainer.pretrain(trainer.TINY, trainer.MOCK, "--train-iters 1 --external-cuda-graph")
    assert "no CUDA graph, as this run is on a CPU" in run.output


def gpu_check_tasks(folder):
    setup = Setup(torch.device("cuda", 0), [], folder, toy=True)
    replays = [list(correctness.replay(setup, "experts", name)) for name in ("grouped_mm", "torch")]
    tasks = steps.main_job, steps.in_a_graph
    return *replays, list(itertools.chain(*(task(setup, "") for task in tasks)))


@pytest.mark.more
def test_gpu_check_replays_kernels_and_the_main_job(tmp_path):
    ((sound, waiting, whole_steps),) = rehearsal.launch(1, gpu_check_tasks, str(tmp_path), limits_waits=False)
    assert {record["ok"] for record in sound + whole_steps} == {True}
    assert waiting == [{"skipped": "it makes the host wait"}]
    assert whole_steps[1]["largest error"] == 0


def small_graphs():
    total, step, amount = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda"), 2.0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += step * amount
    after_the_capture, amount = total.tolist(), 100.0
    step.fill_(3)
    graph.replay()
    after_a_replay = total.tolist()
    del step
    with faults.expected("memory that has been freed"):
        graph.replay()
    with faults.expected("wait during a capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        total.tolist()
    with faults.expected("never waited for"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.all_reduce(total, async_op=True)
    return after_the_capture, after_a_replay


def test_the_stand_in_freezes_the_hosts_values_and_finds_misuse():
    assert rehearsal.launch(1, small_graphs) == [([0, 0], [6, 6])]
