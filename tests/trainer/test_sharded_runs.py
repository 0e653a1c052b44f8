"""Runs with sharded weights train the model of one process, in a quarter of the memory."""

import pytest
import torch

from benchmarks import sharded_memory
from megatron.training._flags import validation
from support.checkpoints import tensors
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, MOE, TINY, pretrain_each, words

FSDP = "--use-megatron-fsdp"
GRADIENTS = f"{FSDP} --data-parallel-sharding-strategy optim_grads"
TP, PP, CP, EP = (
    f"--{axis}-parallel-size 2" for axis in ("tensor-model", "pipeline-model", "context", "expert-model")
)
SIZE = """--hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64 --num-layers 4
    --ffn-hidden-size 64 --num-experts 8 --micro-batch-size 1 --global-batch-size 16
    --moe-aux-loss-coeff 0.1"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
EMPTY_EXPERTS = "--num-experts 32 --moe-router-topk 1 --moe-router-pre-softmax"
PAIRED = "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm --delay-wgrad-compute"
REPLICAS = "--moe-num-replica-experts 2 --moe-replica-price 0"
more = pytest.mark.more


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(
            2, f"{FSDP} --mtp-num-layers 2 --optimizer muon --qk-clip --qk-clip-threshold 0.01", id="Muon"
        ),
        pytest.param(
            4, f"{FSDP} {EP} {PAIRED} {REPLICAS} {EMPTY_EXPERTS} {FULL} 1", id="paired passes", marks=more
        ),
        pytest.param(
            4,
            f"{FSDP} {PP} {CP} --num-virtual-stages-per-pipeline-rank 2 --calculate-per-token-loss",
            id="tied across stages",
            marks=more,
        ),
        pytest.param(
            4,
            f"""--use-torch-fsdp2 {TP} --sequence-parallel --spec support.own_parts all_own
            --recompute-granularity selective --recompute-modules moe core_attn""",
            id="own parts",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            2,
            f"""{GRADIENTS} {EP} --overlap-grad-reduce --overlap-param-gather
            --untie-embeddings-and-output-weights""",
            id="only gradients",
            marks=more,
        ),
        pytest.param(
            3, f"{FSDP} {FULL} 3 --global-batch-size 6", id="runs recomputed", marks=pytest.mark.slow
        ),
    ],
)
def test_a_sharded_layout_trains_the_model_of_one_process(ranks, flags):
    assert_same_as_one_process(miniature(SIZE, flags, f"--world-size {ranks}"))


@pytest.mark.parametrize(
    ("precision", "layout"),
    [("", ""), pytest.param("--bf16", EP, marks=pytest.mark.slow)],
    ids=["fp32", "EP"],
)
def test_a_rank_of_four_never_holds_more_than_a_quarter_and_two_layers(precision, layout, tmp_path):
    found = launch(4, sharded_memory.on_each_rank, tmp_path, precision, layout)[0]
    assert found["whole"] / 4 < found["sharded"] <= 1.1 * found["whole"] / 4 + 2 * found["layer"]


def test_a_resume_has_the_same_bits_and_checkpoints_move_between_sharded_and_plain_runs(tmp_path):
    """With one micro-batch on two ranks, and no tied weight, the plain run adds in the same order too."""
    common = f"""{TINY} {MOE} {MOCK} --bf16 --untie-embeddings-and-output-weights --log-params-norm
        --eval-iters 1 --eval-interval 2 --clip-grad 0"""
    unbroken, broken, plain = (tmp_path / name for name in ("unbroken", "broken", "plain"))
    moved = "--save", broken, "--load", broken
    runs = pretrain_each(
        [
            (common, FSDP, "--save", unbroken),
            (common, "--save", plain),
            (common, FSDP, *moved, "--exit-interval 1 --async-save"),
            (common, FSDP, *moved, "--exit-interval 2"),
            (common, *moved, "--exit-interval 3"),
            (common, FSDP, *moved),
        ],
        ranks=2,
    )
    assert [run.column("iteration") for run in runs[2:]] == [[1], [2], [3], [4]]
    for other in (broken, plain):
        torch.testing.assert_close(tensors(other, 4), tensors(unbroken, 4), rtol=0, atol=0)
    assert runs[0].evaluations == runs[1].evaluations != {}
    for name in ("lm loss", "grad norm", "params norm"):
        assert runs[0].column(name) == runs[1].column(name)


@more
def test_upcycling_and_new_tokens_start_from_the_weights_of_a_plain_run(tmp_path):
    dense, plain, sharded = (tmp_path / name for name in ("dense", "plain", "sharded"))
    tuned = f"""{TINY} {MOCK} {MOE} --vocab-size 110 --moe-use-upcycling --moe-ffn-hidden-size 16 --fp16
        --moe-shared-expert-intermediate-size 16 --train-iters 1 --lr 0 --loss-scale 128 --finetune"""
    batch = "--global-batch-size 6"
    pretrain_each(
        [
            (TINY, MOCK, batch, "--train-iters 1 --save", dense),
            (tuned, batch, "--no-save-optim --load", dense, "--save", plain),
            (tuned, batch, FSDP, "--no-save-optim --load", dense, "--save", sharded),
        ],
        ranks=3,
    )
    torch.testing.assert_close(tensors(sharded, 1), tensors(plain, 1), rtol=0, atol=0)


@more
def test_one_line_says_why_weights_stay_whole():
    lines = {
        f"{FSDP} {TP}": "stay whole, as no two ranks hold the same ones",
        f"{FSDP} --cuda-graph-impl local --attention-dropout 0": "stay whole, as a CUDA graph needs them",
        f"{FSDP} --data-parallel-sharding-strategy zero3": "zero3 is none of no_shard, optim, ",
        "--data-parallel-sharding-strategy optim": "has no effect without --use-megatron-fsdp",
    }
    runs = pretrain_each([(TINY, MOCK, "--train-iters 1", flags) for flags in lines], ranks=2)
    for run, line in zip(runs, lines.values(), strict=True):
        assert run.output.count(line) == 1 and len(run.steps) == 1, run.output


@pytest.mark.parametrize(("ranks", "schedule"), [(2, "zero-bubble"), (4, "1f1b")])
def test_zero_bubble_gives_way_only_to_gradients_that_are_sharded(ranks, schedule):
    args = validation.read(words(TINY, MOCK, FSDP, PP, "--pipeline-schedule zero-bubble"))
    args.world_size = ranks
    assert validation.validate(args).pipeline_schedule == schedule
    assert any("runs 1F1B" in note for note in args._notes) == (schedule == "1f1b")
