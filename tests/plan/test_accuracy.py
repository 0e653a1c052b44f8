"""The plan against the real trainer on CPU ranks: exact state and traffic, and the peak within 10%."""

import gc

import pytest
import torch
import torch.distributed as dist
from measuring import measure, measure_and_plan, metered, start

from megatron._tools import plan as tool
from megatron.core import parallel_state
from megatron.core._kernels import router
from megatron.core.transformer._costs.cost import FLOPS
from megatron.training._loop import Trainer
from megatron.training._monitor import slow_steps
from megatron.training._plan import traffic
from support.ranks import launch
from support.trainer import run_here, words

BASE = """
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 256 --max-position-embeddings 256
    --micro-batch-size 2 --lr 1e-3 --train-iters 2 --tokenizer-type NullTokenizer --vocab-size 500
"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
LLAMA = f"""
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear {NO_DROPOUT}
    --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2
"""
MOE = "--num-experts 8 --moe-ffn-hidden-size 64 --moe-aux-loss-coeff 0.01 --moe-router-force-load-balancing"
DEEPSEEK = f"""
    {LLAMA.replace("--group-query-attention --num-query-groups 2", "")}
    {MOE} --multi-latent-attention --qk-layernorm
    --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16
    --moe-layer-freq [0,1,1,1] --moe-shared-expert-intermediate-size 64 --moe-router-topk 4
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-num-groups 4 --moe-router-group-topk 2 --mtp-num-layers 1
"""
LATENT = "--moe-latent-size 24"
QUANTILES = "--moe-router-load-balancing-type quantile_balancing --moe-aux-loss-coeff 0"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
ALL_TO_ALL, ZERO = "--moe-token-dispatcher-type alltoall", "--use-distributed-optimizer"
TP, PP, CP, EP = (
    f"--{a}-parallel-size" for a in ("tensor-model", "pipeline-model", "context", "expert-model")
)
SP = f"{TP} 2 --sequence-parallel"
WIDE_MUON = f"{LLAMA} {MOE} --optimizer muon --hidden-size 256 --seq-length 16 --num-layers 2"

CASES = {
    1: {
        "GPT-2, dropout": "--num-layers 2",
        "Llama": LLAMA,
        "Llama, bf16, head norms": f"{LLAMA} --bf16 --qk-layernorm",
        "MoE, full recomputation": f"{LLAMA} {MOE} {FULL} 1",
        "latent experts, gpt_oss's activation": f"""{NO_DROPOUT} {MOE} {LATENT} --quick-geglu
            --glu-linear-offset 1 --activation-func-clamp-value 7 --moe-layer-freq 2""",
        "mostly state, bf16 moments": f"""{LLAMA} {MOE} --hidden-size 256 --seq-length 16 --num-layers 2
            --bf16 --grad-reduce-in-bf16 --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16""",
        "mostly logits, SGD": f"{NO_DROPOUT} --vocab-size 8000 --num-layers 1 --optimizer sgd --squared-relu",
        "mostly Muon": f"{WIDE_MUON} --num-layers 1",
    },
    2: {
        "EP, all-to-all, ZeRO": f"{LLAMA} {MOE} {EP} 2 {ALL_TO_ALL} {ZERO} --ddp-bucket-size 50000",
        "EP, latent experts, quantiles": f"{LLAMA} {MOE} {EP} 2 {ALL_TO_ALL} {LATENT} {QUANTILES}",
        "PP, tied": f"{NO_DROPOUT} {PP} 2 --global-batch-size 8",
        "TP with SP, selective": f"{LLAMA} {MOE} {SP} {SELECTIVE} moe",
        "CP": f"{LLAMA} {CP} 2 {ZERO}",
    },
    4: {
        "DeepSeek, PP x EP, virtual stages": f"""{DEEPSEEK} {PP} 2 {EP} 2 {ALL_TO_ALL} {ZERO}
            --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 8 --micro-batch-size 1""",
    },
}  # fmt: skip
MORE_CASES = {
    1: {
        "GPT-2, recomputed attention": "--recompute-activations",
        "GPT-2, fp16, block recomputation": f"--fp16 --loss-scale 128 {FULL} 2 --recompute-method block",
        "DeepSeek, bf16": f"{DEEPSEEK} --bf16",
        "DeepSeek, recomputed latents": f"{DEEPSEEK} {SELECTIVE} mla_up_proj mlp",
        "the experts of a GPU": f"{LLAMA} {MOE} --moe-kernel grouped_mm --moe-router-topk 4 --bf16 {FULL} 1",
        "document masks": f"{LLAMA} --reset-attention-mask",
        "sliding window": f"{LLAMA} --window-size 100,0 --seq-length 1024 --max-position-embeddings 1024",
        "sinks, alternating windows": f"""{LLAMA} --softmax-type learnable --window-size 31,0
            --window-attn-skip-freq 2 --bf16""",
        "gated attention": f"{LLAMA} --attention-output-gate --qk-layernorm --kv-channels 64",
        "gated attention, recomputed": f"""{LLAMA} --attention-output-gate --kv-channels 64
            {SELECTIVE} core_attn""",
        "fp32 stream, gated shared expert": f"""{LLAMA} {MOE} --bf16 --fp32-residual-connection
            --moe-shared-expert-intermediate-size 128 --moe-shared-expert-gate --moe-input-jitter-eps 0.01""",
        "Llama, runs of two recomputed": f"{LLAMA} {FULL} 2",
    },
    2: {
        "EP, all-gather, capacity": f"{NO_DROPOUT} {MOE} {EP} 2 --moe-expert-capacity-factor 1 {FULL} 1",
        "TP without SP, Sinkhorn": f"""{LLAMA} --num-experts 4 {TP} 2 {FULL} 2 --qk-layernorm-full-width
            --moe-router-load-balancing-type sinkhorn""",
        "TP, latent experts, quantiles": f"{LLAMA} {MOE} {TP} 2 {LATENT} {QUANTILES} {SELECTIVE} moe",
        "TP above the groups, bf16": f"{LLAMA} --num-query-groups 1 {SP} --bf16",
        "DP, global balance": f"{LLAMA} {MOE} --moe-router-load-balancing-type global_aux_loss",
    },
    4: {
        "PP 4, uneven, bf16": f"""{LLAMA} {PP} 4 --pipeline-model-parallel-layout E|tt|t|tL
            --global-batch-size 12 --bf16""",
        "DeepSeek, TP x CP, recomputed": f"{DEEPSEEK} {SP} {CP} 2 {EP} 2 {FULL} 1 {ZERO}",
        "GPT-2, TP x PP, dropout": f"{SP} {PP} 2 --global-batch-size 6 {FULL} 1 {ZERO} --bf16",
        "EP 4, top-4, bf16": f"{LLAMA} {MOE} {EP} 4 {ALL_TO_ALL} --moe-router-topk 4 --bf16 {ZERO}",
    },
}  # fmt: skip


def _plan(flags, ranks):
    return tool.read(words(BASE, flags, f"--world-size {ranks} --device cpu"))


def compare(cases):
    """On the first rank of each stage: the measured and the planned figures."""
    found = {}
    for name, flags in cases.items():
        figures = measure_and_plan(BASE, flags)
        stages = parallel_state.get_pipeline_model_parallel_world_size()
        if dist.get_rank() % (dist.get_world_size() // stages) == 0:
            found[name] = figures
    return found


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        *(pytest.param(n, cases, id=f"{n}") for n, cases in CASES.items()),
        *(pytest.param(n, cases, id=f"{n}-more", marks=pytest.mark.slow) for n, cases in MORE_CASES.items()),
    ],
)
def test_the_plan_is_what_the_trainer_allocates_and_sends(ranks, cases):
    """`pytest -s` prints the table behind docs/planner.md."""
    by_rank = launch(ranks, compare, cases, timeout=280)
    results = [(name, *found[name]) for name in cases for found in by_rank if name in found]
    for name, measured, planned, _ in results:
        print(
            f"\n{name:<36}{measured.peak:>12,}{planned.peak:>12,}{planned.peak / measured.peak - 1:>+8.1%}",
            end="",
        )
    for name, measured, planned, sent in results:
        assert planned.state == (measured.weights, measured.gradients, measured.optimizer), name
        # How many ranks a token visits is a matter of chance.
        assert sent == pytest.approx(measured.sent, rel=0.02 if ALL_TO_ALL in cases[name] else 1e-4), name
    for name, measured, planned, _ in results:
        assert planned.peak == pytest.approx(measured.peak, rel=0.1), name


@pytest.mark.more
def test_the_plan_knows_what_muon_keeps_and_sends_and_covers_its_temporaries():
    """The plan does not follow which ZeRO rank holds a matrix's run."""
    cases = {"TP": f"{WIDE_MUON} {SP}", "DP": f"{WIDE_MUON} --bf16", "ZeRO": f"{WIDE_MUON} {ZERO}"}
    for name, (measured, planned, sent) in launch(2, compare, cases)[0].items():
        assert planned.state == (measured.weights, measured.gradients, measured.optimizer), name
        assert sent == pytest.approx(measured.sent, rel=0.1 if name == "ZeRO" else 1e-4), name
        assert 0.9 * measured.peak < planned.peak < 1.3 * measured.peak, name


def test_the_plan_counts_muons_flops_once_over_the_ranks():
    """Five rounds on a matrix of m x n cost 20 m^2 n + 10 m^3."""
    attention, experts = [(256, 256), (128, 256), (128, 256), (256, 256)], [(128, 256), (64, 256)] * 8
    whole = 2 * sum(20 * m**2 * n + 10 * m**3 for m, n in [*attention, (8, 256), *experts])
    for ranks, layout in (1, ""), (4, ""), (8, f"{SP} {EP} 2 {ZERO}"):
        run = _plan(f"{WIDE_MUON} {layout}", ranks).run
        assert traffic.after_backward(run, run.stages[0])[FLOPS] == whole / ranks


SKEWED = f"{LLAMA} --num-experts 8 --moe-ffn-hidden-size 256 --num-layers 2 {EP} 2 {ALL_TO_ALL}"


def _route_everything_to_the_first_rank():
    best = router.top_k
    router.top_k = lambda scores, k: best(scores - 1e4 * (torch.arange(8) >= 4), k)


def _balanced_then_skewed():
    args = start(words(BASE, SKEWED, "--moe-router-force-load-balancing"))
    balanced = measure(args).peak
    _route_everything_to_the_first_rank()
    return balanced, measure(args).peak


def test_the_worst_case_covers_all_tokens_on_one_rank():
    (balanced, skewed), (_, starved) = launch(2, _balanced_then_skewed)
    [usual], [worst] = (_plan(SKEWED, 2).stages(worst) for worst in (False, True))
    assert starved < balanced < 0.9 * skewed
    assert usual.peak < skewed <= worst.peak < 1.1 * skewed


def _held_at_steps(steps):
    """Through the whole loop, a few steps after each line of its log."""
    _route_everything_to_the_first_rank()
    slow_steps.HISTORY = 10  # So that this bounded record of timings fills early.
    held, step = [], Trainer.train_step

    def counted(trainer, data):
        if trainer.args.iteration % 10 == 5:
            gc.collect()
            held.append(meter.held)
        return step(trainer, data)

    Trainer.train_step = counted
    small = f"--hidden-size 16 --moe-ffn-hidden-size 8 --num-layers 1 --seq-length 16 --train-iters {steps}"
    with metered() as meter:
        run = run_here(words("pretrain", BASE, SKEWED, small, "--mock-data --eval-iters 0 --log-interval 10"))
    return run, held


@pytest.mark.parametrize("steps", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_skewed_routing_is_logged_and_leaves_no_tensors_behind(steps):
    by_rank = launch(2, _held_at_steps, steps)
    assert {step["rank imbalance"] for run, _ in by_rank for step in run.steps} == {2.0}
    for _, held in by_rank:
        assert held[1:] == [held[1]] * (steps // 10 - 1)
