"""Replicas of hot experts in the real trainer: the same model in each layout, the log, and checkpoints."""

import json

import pytest

from megatron.core._parallel import comm
from megatron.core._step.replicas import Replicas
from support import own_routers
from support.layouts import assert_same_as_one_process, compare, miniature
from support.trainer import MOCK, TINY, pretrain_each

LOPSIDED = f"--num-experts 8 {own_routers.flag('Lopsided')}"
SIZE = f"""{LOPSIDED} --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 1 --global-batch-size 64 --num-layers 2 --moe-num-replica-experts 2"""
EP2 = "--expert-model-parallel-size 2"
ALLTOALL = "--moe-token-dispatcher-type alltoall"
OVERLAPPED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
PAIRED = "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"
LAYOUTS = {
    "expert DP, overlapped reduction, Muon": f"{EP2} {ALLTOALL} {OVERLAPPED} {RECOMPUTED} --optimizer muon",
    "ETP, biases, latent experts, capacity, MTP": f"""{EP2} --tensor-model-parallel-size 2 --sequence-parallel
        --moe-latent-size 16 --moe-expert-capacity-factor 2 --mtp-num-layers 1 --swiglu""",
    "paired passes, delayed weight gradients": f"""--expert-model-parallel-size 4 {ALLTOALL} {PAIRED}
        --overlap-grad-reduce --disable-bias-linear --recompute-activations --recompute-modules moe""",
    "sharded weights, paired": f"{EP2} {ALLTOALL} {PAIRED} {RECOMPUTED} --use-megatron-fsdp",
    "zero bubble": f"""{EP2} {OVERLAPPED} --pipeline-model-parallel-size 2 --pipeline-schedule zero-bubble""",
    "interleaved, paired": f"""{EP2} {ALLTOALL} {PAIRED} {RECOMPUTED} --pipeline-model-parallel-size 2
        --num-layers 4 --num-virtual-stages-per-pipeline-rank 2 --overlap-grad-reduce""",
}
QUICK = 2


def compare_and_count_the_passes_of_copies(flags, records):
    passes, watch = [], Replicas.watch
    Replicas.watch = lambda self, output: passes.append(watch(self, output))
    found = compare(flags, records)
    assert sum(comm.all_gather_objects(len(passes), comm.world())) >= 4
    return found


@pytest.mark.parametrize(
    "name", [*[*LAYOUTS][:QUICK], *(pytest.param(n, marks=pytest.mark.more) for n in [*LAYOUTS][QUICK:])]
)
def test_a_layout_with_replicas_trains_the_model_of_one_process(name):
    run = miniature("--world-size 4", SIZE, LAYOUTS[name])
    assert_same_as_one_process(run, compare=compare_and_count_the_passes_of_copies)


def steps_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_log_checkpoints_and_the_line_that_says_why_not(tmp_path):
    base = TINY, MOCK, LOPSIDED, ALLTOALL, "--seq-length 64 --max-position-embeddings 64 --train-iters 5"
    steady_skew = "--moe-router-force-load-balancing"  # Random logits, which training does not move.
    plain = *base, EP2, steady_skew, "--eval-iters 1 --eval-interval 2"
    copied = *plain, "--moe-num-replica-experts 2 --moe-replica-price 1"
    whole, half, resumed, without, back = (tmp_path / name for name in "abcde")
    asked = "--moe-num-replica-experts 1 --train-iters 1"
    runs = pretrain_each(
        [
            (*copied, "--save", whole),
            (*copied, "--exit-interval 2 --save", half),
            (*copied, "--load", half, "--save", resumed),
            (*plain, "--exit-interval 3 --load", half, "--save", without),
            (*copied, "--load", without, "--save", back),
            (*base, asked),
            (TINY, MOCK, EP2, "--num-experts 4 --spec support.own_parts all_own", asked),
        ],
        ranks=2,
    )
    before, after = (runs[0].column(f"rank imbalance{words}") for words in ("", " with replicas"))
    assert after[0] == before[0] and min(before) > 1.4 and max(after[1:]) < 1.2, (before, after)
    expected = steps_in(whole)
    assert [step["rank imbalance with replicas"] for step in expected] == pytest.approx(after, rel=1e-3)
    assert len(expected[-1]["layers"]["rank imbalance with replicas"]) == 2

    def figures(steps, *names):
        return [step[name] for step in steps for name in ("lm loss", "grad norm", *names)]

    exact = "rank imbalance with replicas"
    assert figures(steps_in(resumed), exact) == figures(expected[2:], exact)
    assert figures(steps_in(without) + steps_in(back)) == pytest.approx(figures(expected[2:]), rel=1e-4)
    assert exact not in runs[3].output and "no effect" not in runs[0].output
    evaluated = runs[4].evaluations
    assert evaluated == pytest.approx({when: runs[0].evaluations[when] for when in evaluated}, rel=1e-4)
    assert "iteration 4" in evaluated
    for run, reason in zip(runs[5:], ("every rank has all experts", "experts of your own"), strict=True):
        assert run.output.count(f"--moe-num-replica-experts has no effect here: {reason}") == 1, run.output
