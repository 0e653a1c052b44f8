"""Each `--cp-comm-type` trains the model of one process, and holds what it should."""

import pytest

from benchmarks import ring_memory
from support import rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, TINY, pretrain_each

SIZE = """--hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64 --num-layers 3
    --micro-batch-size 2 --global-batch-size 8 --position-embedding-type rope"""
TP, PP, CP, EP = (
    f"--{axis}-parallel-size" for axis in ("tensor-model", "pipeline-model", "context", "expert-model")
)
EACH_KIND = "--cp-comm-type p2p a2a allgather"
VARIANTS = "--softmax-type learnable --window-size 4,0 --qk-clip"
LATENT = "--multi-latent-attention --qk-layernorm --q-lora-rank 16"
GROUPS = "--group-query-attention --num-query-groups"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
PAIRED = f"""--num-experts 8 {EP} 2 --moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm
    --delay-wgrad-compute"""
LAYOUTS = {
    2: [
        f"{CP} 2 {EACH_KIND} {GROUPS} 2 {VARIANTS} --reset-attention-mask {FULL} --optimizer muon",
        f"{CP} 2 {EACH_KIND} {LATENT} {PAIRED} --mtp-num-layers 1",
    ],
    4: [
        f"{CP} 4 {EACH_KIND} {GROUPS} 4 {VARIANTS} --recompute-activations",
        f"{CP} 2 {TP} 2 {EACH_KIND} {LATENT} {VARIANTS} --sequence-parallel --reset-attention-mask",
        f"{CP} 2 {PP} 2 --num-layers 4 {PAIRED} {FULL}",
    ],
}


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_each_layout_equals_one_process(ranks):
    runs = [miniature(SIZE, layout, f"--world-size {ranks}") for layout in LAYOUTS[ranks]]
    assert_same_as_one_process(*runs, float32=True)


def test_a_rank_of_a_ring_of_four_holds_a_quarter():
    found = launch(4, ring_memory.bytes_by_kind, ring_memory.Sizes())[0]
    for whole, ring, gathered in zip(found["whole"], found["ring"], found["allgather"], strict=True):
        assert ring <= 1.2 * whole / 4 < gathered


def test_a_run_resumes_with_another_kind_and_is_told_of_one_that_cannot_apply(tmp_path):
    run = [TINY, MOCK, f"{CP} 2 {GROUPS} 1"]
    saved = ["--save", tmp_path, "--load", tmp_path]
    commands = [
        [*run, "--cp-comm-type all_gather"],
        [*run, *saved, "--exit-interval 2 --cp-comm-type a2a"],
        [*run, *saved, "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 1"],
    ]
    gathered, first, resumed = pretrain_each(commands, ranks=2)
    losses = first.column("lm loss") + resumed.column("lm loss")
    assert losses == pytest.approx(gathered.column("lm loss"), rel=1e-5)
    assert "--cp-comm-type" not in gathered.output
    assert first.output.count("--cp-comm-type a2a cannot split a rank's key heads (1)") == 1
    assert resumed.output.count("--cp-comm-type a2a+p2p is not implemented; the ring (p2p) runs") == 1


@pytest.mark.slow
def test_rehearsed_cards_train_alike_with_each_kind():
    quick = " ".join(f"--{name}-kernel torch" for name in ("norm", "rope", "activation", "dropout", "loss"))
    run = [TINY, MOCK, quick, VARIANTS, f"--bf16 --attention-dropout 0 --init-method-std 0.2 {CP} 2"]
    commands = [[*run, "--cp-comm-type", kind] for kind in ("all_gather", "p2p", "a2a")]
    gathered, *others = rehearsal.pretrain_each(commands, ranks=2, limits_waits=False)
    for other in others:
        assert other.attention == {"flash", "flash backward"}
        for name in "lm loss", "grad norm", "max_attention_logit":
            assert other.column(name) == pytest.approx(gathered.column(name), rel=0.03), name
