"""Sinks, alternating windows, the output gate and QK-clip train the same model in every layout."""

import json

import pytest

from support import rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, TINY, pretrain_each, run_here, words

SIZE = """--hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64 --num-layers 4
    --micro-batch-size 2 --global-batch-size 16 --position-embedding-type rope --qk-clip"""
SINKS = "--softmax-type learnable --window-size 4,0 --window-attn-skip-freq"
GATE = "--attention-output-gate --group-query-attention --num-query-groups"
LATENT = "--multi-latent-attention --qk-layernorm --latent-norm-epsilon 0.01 --q-lora-rank 16"
TP, PP, CP = (f"--{axis}-parallel-size" for axis in ("tensor-model", "pipeline-model", "context"))
SPLIT_OPTIMIZER = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
LAYOUTS = {
    2: [
        f"{TP} 2 {GATE} 1 {SINKS} 2 --sequence-parallel --recompute-activations --optimizer muon",
        f"{CP} 2 {GATE} 2 {SINKS} [1,1,0,1] --reset-attention-mask {SPLIT_OPTIMIZER}",
        f"{PP} 2 {SINKS} 3 --mtp-num-layers 1 {FULL}",
        f"{TP} 2 {LATENT} --softmax-type off-by-one",
    ],
    4: [
        f"{TP} 4 {GATE} 2 {SINKS} 2",
        f"{TP} 2 {CP} 2 {LATENT} {SINKS} 2 --sequence-parallel {SPLIT_OPTIMIZER} --recompute-activations",
        f"{PP} 2 {GATE} 2 {SINKS} [0,1,1,1] --num-virtual-stages-per-pipeline-rank 2 {SPLIT_OPTIMIZER}",
        f"{PP} 2 {CP} 2 {GATE} 2 {SINKS} 3 --num-experts 4 --spec support.own_parts all_own",
    ],
}


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_each_layout_equals_one_process(ranks):
    runs = [miniature(SIZE, layout, f"--world-size {ranks}") for layout in LAYOUTS[ranks]]
    assert_same_as_one_process(*runs, float32=True)


RUN = f"""{TINY} {MOCK} --position-embedding-type rope --disable-bias-linear --init-method-std 0.2
    --hidden-dropout 0 --attention-dropout 0 {GATE} 2 {SINKS} 2"""
CLIP = "--qk-clip --qk-clip-threshold 0.5"


def test_the_log_has_the_whole_models_largest_logit_and_a_clipped_run_resumes_and_samples(tmp_path):
    saved = ["--save", tmp_path, "--load", tmp_path]
    commands = [
        [],
        ["--log-max-attention-logit"],
        [CLIP],
        [CLIP, *saved, "--exit-interval 2"],
        [CLIP, *saved],
    ]
    plain, logged, clipped, _, resumed = pretrain_each([[RUN, *flags] for flags in commands])
    assert logged.column("lm loss") == plain.column("lm loss") and "max_attention_logit" not in plain.steps[0]
    free, held = logged.column("max_attention_logit"), clipped.column("max_attention_logit")
    assert held[0] == free[0] and min(free) > 3 and max(held[1:]) < 1.5
    for name in "lm loss", "max_attention_logit":
        assert resumed.column(name) == clipped.column(name)[2:]

    for run in pretrain_each([[RUN, CLIP, axis, "2"] for axis in (PP, TP)] + [[RUN, CLIP]], ranks=2):
        assert run.column("max_attention_logit") == pytest.approx(held, rel=1e-4)
    (sampled,) = launch(1, run_here, words("generate --max-new-tokens 8 --ignore-eod --load", tmp_path))
    assert sampled.status == 0 and "8 tokens in" in sampled.output, sampled.output


@pytest.mark.more
def test_rehearsed_cards_clip_alike_with_and_without_a_graph_and_wait_no_more(tmp_path):
    quick = " ".join(f"--{name}-kernel torch" for name in ("norm", "rope", "activation", "dropout", "loss"))
    run = [RUN, CLIP, quick, f"--bf16 --log-interval 100 {CP} 2 {SPLIT_OPTIMIZER} --metrics-file"]
    paths = [tmp_path / f"{name}.jsonl" for name in ("cpu", "eager", "graph")]
    pretrain_each([[*run, paths[0]]], ranks=2)
    commands = [*run, paths[1]], [*run, paths[2], "--cuda-graph-impl local --cuda-graph-warmup-steps 0"]
    _, replayed = runs = rehearsal.pretrain_each(commands, ranks=2, limits_waits=False)
    assert "CUDA graph: from iteration 2," in replayed.output, replayed.output
    assert all(len(waits[-1]) == 1 for each in runs for waits in each.waits)  # For the gradient's norm.
    steps = ([json.loads(line) for line in path.read_text().splitlines()] for path in paths)
    cpu, eager, graph = ([step["max_attention_logit"] for step in each] for each in steps)
    assert graph == eager and eager == pytest.approx(cpu, rel=0.03)
