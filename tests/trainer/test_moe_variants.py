"""gpt_oss's MoE, latent experts and quantile balancing in the trainer: layouts, checkpoints and the tools."""

import pytest
import torch

from megatron.training._monitor import bad_steps
from support import checkpoints, rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, TINY, pretrain_each, run_here, words

SIZE = """--world-size 4 --num-layers 2 --hidden-size 64 --num-attention-heads 8 --seq-length 64
    --max-position-embeddings 64 --ffn-hidden-size 64 --num-experts 8
    --micro-batch-size 2 --global-batch-size 8"""
GPT_OSS = "--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.1"
LATENT = "--moe-latent-size 16"
QUANTILES = "--moe-router-load-balancing-type quantile_balancing"
SHARED = "--moe-shared-expert-intermediate-size 32"
ALL_TO_ALL = "--moe-token-dispatcher-type alltoall"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
TP, PP, CP, EP, ETP = (
    f"--{axis}-parallel-size 2"
    for axis in ("tensor-model", "pipeline-model", "context", "expert-model", "expert-tensor")
)
LAYOUTS = [
    f"{TP} {CP} {EP} {ETP} --sequence-parallel {ALL_TO_ALL} {SHARED} {FULL} --moe-layer-freq 2",
    f"{PP} {EP} --use-distributed-optimizer --moe-router-quantile-balancing-ema 0.5 --mtp-num-layers 1",
]
MORE_LAYOUTS = [
    f"{TP} {EP} --expert-tensor-parallel-size 1 --moe-expert-capacity-factor 0.9 --moe-z-loss-coeff 0.01",
    f"{TP} {PP} {ALL_TO_ALL} {SHARED} --recompute-granularity selective --recompute-modules moe",
]
SLOW_LAYOUTS = [
    f"{CP} {ETP} --moe-router-score-function sigmoid --reset-attention-mask --reset-position-ids",
    f"{TP} {EP} --sequence-parallel --spec support.own_parts all_own",
    f"{PP} --num-layers 4 --num-virtual-stages-per-pipeline-rank 2 --disable-bias-linear",
]


def assert_same_model(layouts, **settings):
    runs = [miniature(SIZE, GPT_OSS, LATENT, QUANTILES, layout) for layout in layouts]
    for record in assert_same_as_one_process(*runs, **settings):
        assert record["step 3: updated decoder.layers.0.mlp.router.qb_beta"].any()
        assert record["step 1: gradient of decoder.layers.0.mlp.fc1_latent_proj.weight"].any()


@pytest.mark.parametrize(
    "layouts",
    [
        LAYOUTS,
        pytest.param(MORE_LAYOUTS, marks=pytest.mark.more),
        pytest.param(SLOW_LAYOUTS, marks=pytest.mark.slow),
    ],
)
def test_layouts_train_the_same_model(layouts):
    assert_same_model(layouts)


@pytest.mark.slow
def test_so_do_they_on_rehearsed_cards():
    assert_same_model(LAYOUTS[:1], launcher=rehearsal.launch, limits_waits=False)


@pytest.mark.slow
def test_the_default_kernels_run_on_a_rehearsed_card():
    pytest.importorskip("triton")
    small = "--bf16 --num-layers 1 --train-iters 2 --global-batch-size 2 --log-interval 2 --num-experts 4"
    run = rehearsal.pretrain(TINY, MOCK, small, GPT_OSS, LATENT, QUANTILES, SHARED, "--attention-dropout 0")
    assert run.launches.keys() >= {"_up", "_down_grad", "_value", "_gradient"}
    assert 4 < run.column("lm loss")[-1] < 5


MODEL = words(TINY, MOCK, "--num-experts 4", GPT_OSS, LATENT)
BETA = "decoder.layers.1.mlp.router.qb_beta"


def saved_beta(folder, iteration=None):
    return checkpoints.tensors(folder, iteration or checkpoints.iterations(folder)[-1])[BETA]


def make_every_judged_step_a_spike():
    bad_steps.median = lambda _: 1e-9


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    whole, halves, dense, spikes = (folder / name for name in ("whole", "halves", "dense", "spikes"))
    balanced = [*MODEL, QUANTILES]
    commands = {
        "whole": [*balanced, "--moe-router-quantile-balancing-ema 0.5 --save", whole],
        "first half": [*balanced, "--moe-router-quantile-balancing-ema 0.5 --exit-interval 2 --save", halves],
        "resumed without it": [*MODEL, "--load", halves],
        "second half": [*balanced, "--load", halves, "--save", halves],
        "fine-tuned without it": [*MODEL, "--finetune --load", whole, "--save", folder / "by loss"],
        "fine-tuned to it": [*balanced, "--finetune --load", folder / "by loss", "--save", folder / "again"],
        "skipped": [*balanced, "--fp16 --initial-loss-scale 1e30 --train-iters 2 --save", folder / "skipped"],
        "spikes": [*balanced, "--skip-spikes-above 5 --train-iters 7 --save-interval 5 --save", spikes],
        "dense": [TINY, MOCK, GPT_OSS, "--train-iters 1 --save", dense],
        "upcycled": [*MODEL, "--moe-use-upcycling --load", dense, "--save", folder / "upcycled"],
    }
    runs = pretrain_each(commands.values(), prepare=make_every_judged_step_a_spike, check=False)
    return folder, dict(zip(commands, runs, strict=True))


def test_a_run_resumes_bitwise_with_its_ema(jobs):
    folder, runs = jobs
    assert "balanced by quantiles" in runs["whole"].output and "aux-loss-coeff" not in runs["whole"].output
    assert runs["second half"].column("lm loss") == runs["whole"].column("lm loss")[2:]
    assert saved_beta(folder / "whole").any()
    assert torch.equal(saved_beta(folder / "halves"), saved_beta(folder / "whole"))


def test_only_fine_tuning_may_change_the_type_of_balancing(jobs):
    folder, runs = jobs
    refused = runs["resumed without it"]
    assert refused.status and "quantile_balancing" in refused.output and "--finetune" in refused.output
    for name in "fine-tuned without it", "fine-tuned to it":
        assert runs[name].status == 0 and "note: --moe-router-load-balancing-type" in runs[name].output
    assert "balanced by aux_loss 0.01" in runs["fine-tuned without it"].output
    assert saved_beta(folder / "again").any()


def test_skipped_steps_leave_beta_alone(jobs):
    folder, runs = jobs
    assert runs["skipped"].column("number of skipped iterations") == [1, 1], runs["skipped"].output
    assert not saved_beta(folder / "skipped").any()
    assert runs["spikes"].column("number of skipped iterations") == [0] * 5 + [1, 1], runs["spikes"].output
    before, after = (saved_beta(folder / "spikes", step) for step in (5, 7))
    assert before.any() and torch.equal(after, before)


def test_latent_experts_are_not_upcycled(jobs):
    _, runs = jobs
    assert runs["dense"].status == 0
    assert runs["upcycled"].status and "--moe-latent-size puts projections" in runs["upcycled"].output


def generate_and_see_the_routers(folder):
    seen = []

    def look(module, _):
        if getattr(module, "qb_beta", None) is not None:
            seen.append(module.qb_beta.clone())

    torch.nn.modules.module.register_module_forward_pre_hook(look)
    return run_here(words("generate --max-new-tokens 3 --ignore-eod --prompt 1 --load", folder)), seen


def test_generate_routes_with_the_saved_beta(jobs):
    folder, _ = jobs
    ((run, seen),) = launch(1, generate_and_see_the_routers, folder / "whole")
    assert run.status == 0, run.output
    assert torch.equal(seen[-1], saved_beta(folder / "whole"))
