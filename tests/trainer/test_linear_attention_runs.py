"""Gated DeltaNet in the real trainer: every layout, checkpoints, sampling, and the rehearsal of a GPU."""

import pytest

from support import rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, TINY, pretrain, pretrain_each, run_here, words

LINEAR = "--experimental-attention-variant gated_delta_net --linear-attention-freq"
SMALL = (
    "--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 6 --linear-value-head-dim 4"
)
MODEL = f"""--num-layers 4 --hidden-size 64 --num-attention-heads 8 --ffn-hidden-size 64 --seq-length 64
    --max-position-embeddings 64 --micro-batch-size 2 --position-embedding-type rope {LINEAR} 4"""
TP, PP, CP, EP = (
    f"--{a}-parallel-size" for a in ("tensor-model", "pipeline-model", "context", "expert-model")
)
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn gdn_norm_out"
QWEN = "--num-experts 4 --swiglu --normalization RMSNorm --apply-layernorm-1p --qk-layernorm"
TORCH_KERNELS = " ".join(
    f"--{operation}-kernel torch"
    for operation in ("attention", "norm", "rope", "activation", "dropout", "loss")
)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (
            2,
            [
                f"{TP} 2 --optimizer muon",
                f"{CP} 2 {DOCUMENTS} {SELECTIVE}",
                f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2 --qk-clip",
            ],
        ),
        pytest.param(
            4,
            [
                f"{TP} 2 --sequence-parallel {CP} 2 {EP} 2 {QWEN} {FULL} --use-distributed-optimizer",
                f"{CP} 4 {DOCUMENTS} --linear-attention-freq [1,0,1,1] --num-layers 4 --mtp-num-layers 1",
                f"{TP} 2 {CP} 2 {DOCUMENTS} --spec support.own_parts plain_core",
            ],
            marks=pytest.mark.more,
        ),
    ],
    ids=["2", "4"],
)
def test_every_layout_trains_the_same_model(ranks, layouts):
    runs = [miniature(MODEL, layout, f"--world-size {ranks}") for layout in layouts]
    for small, _ in runs:
        small.update(seq_length=40, max_position_embeddings=40)  # More than one chunk.
    records = assert_same_as_one_process(*runs, float32=True)
    assert all(any("A_log" in name for name in record) for record in records)


@pytest.mark.parametrize("freq", ["4", "([1]*3+[0])*12"])
def test_a_miniature_keeps_both_kinds_of_attention(freq):
    small, _ = miniature(MODEL, f"--num-layers 48 --linear-attention-freq {freq} --world-size 2")
    assert small["num_layers"] == 3 and set(small["linear_attention_freq"]) == {0, 1}


def test_a_checkpoint_resumes_in_another_layout_and_samples(corpus, tmp_path):
    common, saved = (TINY, corpus, LINEAR, "2", SMALL, DOCUMENTS, "--attention-dropout 0"), tmp_path / "saved"
    again = *common, "--experimental-attention-variant gdn --ckpt-step 2 --load", saved
    whole, same, other, refused = pretrain_each(
        [
            (*common, TP, "2 --save-interval 2 --save", saved),
            (*again, TP, "2"),
            (*again, CP, "2 --linear-attention-freq [1,0]"),
            (*again, "--linear-attention-freq [0,1]"),
        ],
        ranks=2,
        check=False,
    )
    assert len(whole.steps) == 4 and "Gated DeltaNet in 1 of the layers" in whole.output, whole.output
    for column in ("lm loss", "grad norm"):
        assert same.column(column) == whole.column(column)[2:], same.output
        assert other.column(column) == pytest.approx(whole.column(column)[2:], rel=1e-5), other.output
    assert refused.status and "--linear-attention-freq" in refused.output
    (sampled,) = launch(1, run_here, words("generate --max-new-tokens 5 --ignore-eod --load", saved))
    assert not sampled.status and "5 tokens in" in sampled.output, sampled.output


def test_its_sizes_alone_are_refused():
    run = pretrain(TINY, MOCK, "--linear-attention-freq 2", check=False)
    assert run.status and "no effect, as --experimental-attention-variant is not given" in run.output


ON_A_CARD = f"""{TINY} {LINEAR} 2 {SMALL} {TORCH_KERNELS} --bf16 --attention-dropout 0 --log-interval 4
    --seq-length 40 --max-position-embeddings 40 --global-batch-size 2"""


@pytest.mark.more
def test_on_rehearsed_cards_documents_cost_no_wait(corpus):
    split = rehearsal.pretrain(ON_A_CARD, corpus, DOCUMENTS, CP, "2", ranks=2)
    assert "passed over fla for linear attention" in split.output
    assert all(len(steps[-1]) == 1 for steps in split.waits)  # For the gradient's norm.
    losses = pretrain(ON_A_CARD, corpus, DOCUMENTS).column("lm loss")
    assert losses and split.column("lm loss") == pytest.approx(losses, rel=1e-2)


@pytest.mark.slow
def test_a_rehearsed_cuda_graph_replays_it(corpus):
    graph = "--cuda-graph-impl local --cuda-graph-warmup-steps 1"
    eager, replayed = rehearsal.pretrain_each(
        [(ON_A_CARD, corpus, x) for x in ("", graph)], limits_waits=False
    )
    assert "its replays matched the eager passes" in replayed.output, replayed.output
    assert eager.steps and replayed.column("grad norm") == eager.column("grad norm")


def test_flags_of_full_attention_are_named_if_no_layer_has_it():
    linear = "--experimental-attention-variant gdn --linear-num-key-heads 2 --linear-num-value-heads 2"
    flags = TINY, MOCK, linear, "--train-iters 1 --qk-clip --softmax-type learnable --linear-attention-freq"
    none, one = (" ".join(run.output.split()) for run in pretrain_each([(*flags, 4), (*flags, 2)]))
    assert "makes every layer linear): --qk-clip --softmax-type" in none
    assert "makes every layer linear" not in one
