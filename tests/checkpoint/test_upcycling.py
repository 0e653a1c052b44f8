"""The oracle is the dense model's loss on the first batch."""

import pytest

from support.trainer import pretrain_each

BASE = "--hidden-dropout 0 --attention-dropout 0 --init-method-std 0.3 --train-iters 2"
MLPS = {"gelu": "", "swiglu": "--swiglu --disable-bias-linear --position-embedding-type rope"}
UPCYCLE = "--moe-use-upcycling --num-experts 4"
ROUTERS = [
    "",
    "--moe-layer-freq [0,1] --moe-router-topk-scaling-factor 2.5",
    "--moe-shared-expert-intermediate-size 24 --moe-shared-expert-gate",
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    "--moe-router-pre-softmax --moe-router-topk 4",
    "--moe-ffn-hidden-size 16",
    "--num-experts 16 --moe-ffn-hidden-size 8 --moe-router-topk 8 --moe-router-topk-scaling-factor 3"
    " --moe-router-num-groups 4 --moe-router-group-topk 2",
]
LAYOUTS = [
    "--expert-model-parallel-size 2 --use-distributed-optimizer",
    "--tensor-model-parallel-size 2 --sequence-parallel --moe-shared-expert-intermediate-size 24",
    "--pipeline-model-parallel-size 2 --moe-layer-freq [0,1]",
]


@pytest.fixture(scope="module")
def dense(tiny, tmp_path_factory):
    """By kind of MLP: the checkpoint, and the losses of fine-tuning it as it is."""
    root, commands = tmp_path_factory.mktemp("dense"), []
    for name, flags in MLPS.items():
        commands += [
            (tiny, BASE, flags, "--save", root / name),
            (tiny, BASE, flags, "--finetune --load", root / name),
        ]
    runs = pretrain_each(commands)
    return {name: (root / name, run.column("lm loss")) for name, run in zip(MLPS, runs[1::2], strict=True)}


@pytest.mark.parametrize("mlp", MLPS)
def test_it_starts_at_the_dense_loss(mlp, tiny, dense):
    folder, losses = dense[mlp]
    common = tiny, BASE, MLPS[mlp], UPCYCLE, "--load", folder
    for flags, run in zip(ROUTERS, pretrain_each([(*common, flags) for flags in ROUTERS]), strict=True):
        assert run.column("iteration") == [1, 2]
        assert run.column("lm loss")[0] == pytest.approx(losses[0], rel=1e-6), flags
    sliced = [(*common, "--moe-ffn-hidden-size 16", layout) for layout in LAYOUTS]
    for flags, run in zip(LAYOUTS, pretrain_each(sliced, ranks=2), strict=True):
        assert run.column("lm loss")[0] == pytest.approx(losses[0], rel=1e-6), flags


def test_a_restart_resumes_and_flags_come_from_the_checkpoint(tiny, dense, tmp_path):
    folder, losses = dense["swiglu"]
    common = tiny, BASE, UPCYCLE, "--use-checkpoint-args --bf16 --train-iters 3"
    by_load = *common, "--load", folder, "--save", tmp_path / "a"
    by_pretrained = (
        *common,
        "--pretrained-checkpoint",
        folder,
        "--load",
        tmp_path / "b",
        "--save",
        tmp_path / "b",
    )
    whole, *parts = pretrain_each(
        [
            (*common, "--pretrained-checkpoint", folder),
            *[(*command, stop) for command in (by_load, by_pretrained) for stop in ("--exit-interval 2", "")],
        ]
    )
    assert whole.column("lm loss")[0] == pytest.approx(losses[0], rel=1e-2)
    for first, second in parts[:2], parts[2:]:
        assert second.column("iteration") == [3] and "upcycled" not in second.output
        assert first.column("lm loss") + second.column("lm loss") == whole.column("lm loss")


def test_what_could_not_start_at_the_dense_loss_is_refused_by_name(tiny, dense, tmp_path):
    source = "--load", dense["gelu"][0]
    cases = {
        "--moe-upcycling-granularity 4 does not cut": (
            *source,
            "--moe-upcycling-granularity 4 --moe-ffn-hidden-size 16",
        ),
        "--moe-ffn-hidden-size 24 does not divide": (*source, "--moe-ffn-hidden-size 24"),
        "--moe-router-topk 2 must be a multiple of 4": (*source, "--moe-ffn-hidden-size 8"),
        "(num_layers) is 1 now and 2": (*source, "--num-layers 1"),
        "(ffn_hidden_size) is 16 now and 32": (*source, "--ffn-hidden-size 16 --moe-layer-freq 2"),
        "give --num-experts": (*source, "--num-experts 0"),
        "--moe-use-upcycling needs a checkpoint": (),
        "--moe-use-upcycling needs one": ("--load", tmp_path / "new", "--save", tmp_path / "new"),
        "already has 4 experts": ("--pretrained-checkpoint", tmp_path / "moe"),
    }
    commands = [(*source, "--save", tmp_path / "moe"), *cases.values()]
    _, *runs = pretrain_each([(tiny, BASE, UPCYCLE, *flags) for flags in commands], check=False)
    for message, run in zip(cases, runs, strict=True):
        assert run.status and message in run.output and not run.steps, run.output
