"""Paired and split passes give every bit of the plain path's gradients."""

import hashlib
from collections import Counter

import pytest
import torch.nn.functional as F
from test_layouts import SIZE
from torch import nn

from megatron.core._parallel import baton, weight_pass
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import _choice
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.core.tensor_parallel import ColumnParallelLinear, get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from support import own_routers
from support.layouts import assert_same_as_one_process, miniature
from support.ranks import launch
from support.trainer import MOCK, MOE, TINY, pretrain_each, run_here, words

OVERLAP, DELAY = "--overlap-moe-expert-parallel-comm", "--delay-wgrad-compute"
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"
BASE = f"{TINY} {MOCK} {MOE} --train-iters 2 --micro-batch-size 1 --global-batch-size 8"
EP = "--expert-model-parallel-size 2"
ALL_TO_ALL = "--moe-token-dispatcher-type alltoall"
PP = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers 4 --num-virtual-stages-per-pipeline-rank 2"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
BUCKETS = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
SHARED = "--moe-shared-expert-intermediate-size 32 --moe-shared-expert-overlap"
# With one choice and a capacity of one token, some experts and at times a whole rank get no row.
SPARSE = "--moe-router-topk 1 --moe-router-pre-softmax --seq-length 2 --moe-expert-capacity-factor 0.1"


class Restless(nn.Module):
    """Draws from torch's generator and from a named stream, and also uses its layer's weight directly."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.mix = ColumnParallelLinear(size, size, config=config, init_method=config.init_method)

    def forward(self, hidden_states, attention_mask, rotary_pos_emb=None):
        with get_cuda_rng_tracker().fork():
            hidden_states = F.dropout(hidden_states, 0.3)
        return F.dropout(self.mix(hidden_states)[0] @ self.mix.weight, 0.3), None


def restless(config):
    block = get_gpt_decoder_block_spec(config)
    for layer in block.layer_specs:
        layer.submodules.self_attention = Restless
    return block


def watched_runs(commands):
    """Give each run's gradients as digests, and how often the baton moved and a product was postponed."""
    digests, counts = [], Counter()
    finish = DistributedDataParallel.finish_grad_sync

    def finish_and_digest(chunk):
        finish(chunk)
        for bucket in chunk.buckets:
            for member, own in zip(bucket.members, bucket.owned_ranges(), strict=True):
                gradient = member.tensor.main_grad.flatten()[own.start : own.stop]
                assert gradient.isfinite().all()
                digests.append((member.name, hashlib.sha1(gradient.double().numpy()).hexdigest()))

    def counted(owner, name):
        method = getattr(owner, name)
        setattr(owner, name, lambda *given: (counts.update([owner.__name__]), method(*given))[1])

    DistributedDataParallel.finish_grad_sync = finish_and_digest
    counted(baton._Runner, "let_the_other_run")
    counted(weight_pass._Product, "__init__")
    results = []
    for argv in commands:
        run = run_here(["pretrain", *argv])
        assert run.status == 0, run.output
        results.append((digests.copy(), counts["_Runner"], counts["_Product"]))
        digests.clear()
        counts.clear()
    return results


def assert_bitwise_equal(ranks, cases):
    commands = [words(BASE, layout, extra) for layout, feature in cases for extra in ("", feature)]
    for results in launch(ranks, watched_runs, commands):
        for (layout, feature), plain, got in zip(cases, results[::2], results[1::2], strict=True):
            assert plain[0] and plain[1:] == (0, 0)
            assert got[0] == plain[0], (layout, feature)
            assert (got[1] > 0) == (OVERLAP in feature), (layout, feature)
            assert (got[2] > 0) == (DELAY in feature or ZERO_BUBBLE in feature), (layout, feature)


def test_two_ranks_give_the_plain_bits():
    own = f"--spec {__name__} restless {own_routers.flag('Everything')}"
    assert_bitwise_equal(
        2,
        [
            (f"{EP} {ALL_TO_ALL} {SHARED} --moe-layer-freq 2 --num-layers 3 --mtp-num-layers 1", OVERLAP),
            (f"{EP} {RECOMPUTED} {BUCKETS} {own} --moe-kernel torch", f"{OVERLAP} {DELAY}"),
            (f"{EP} {ALL_TO_ALL} {SPARSE} {BUCKETS} --bf16 --moe-kernel torch", f"{OVERLAP} {DELAY}"),
            (f"{EP} {SHARED} --fp16 --loss-scale 128 --spec support.own_parts all_own", f"{OVERLAP} {DELAY}"),
            (f"{EP} {ALL_TO_ALL} {BUCKETS} --moe-kernel grouped_mm --kernel-audit-interval 1", DELAY),
            (f"{PP} --moe-kernel torch --mtp-num-layers 1 --bf16", ZERO_BUBBLE),
            (f"{INTERLEAVED} {RECOMPUTED} {own}", ZERO_BUBBLE),
        ],
    )


@pytest.mark.more
def test_so_do_four():
    split = "--tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1"
    routing = "--moe-router-load-balancing-type global_aux_loss --calculate-per-token-loss"
    assert_bitwise_equal(
        4,
        [
            (f"{EP} {PP} {ALL_TO_ALL} {BUCKETS} {RECOMPUTED} {routing} --global-batch-size 10", OVERLAP),
            (f"{EP} {INTERLEAVED} {BUCKETS} --moe-kernel torch", f"{OVERLAP} {ZERO_BUBBLE}"),
            (
                f"{EP} {split} --context-parallel-size 2 {ALL_TO_ALL} {BUCKETS} --global-batch-size 3",
                f"{OVERLAP} {DELAY}",
            ),
        ],
    )


def test_where_a_feature_cannot_apply_one_line_says_why():
    every = f"{BASE} --train-iters 1 {OVERLAP} {DELAY} {ZERO_BUBBLE}"
    off = "--no-overlap-moe-expert-parallel-comm"
    commands = [(every,), (every, EP, "--global-batch-size 2"), (every, EP, off)]
    alone, short, refused = (" ".join(run.output.split()) for run in pretrain_each(commands, ranks=2))
    for flag in OVERLAP, DELAY:
        assert f"{flag} has no effect here: no token leaves its rank" in alone
    assert f"{ZERO_BUBBLE} has no effect here: there is no pipeline" in alone
    assert f"{OVERLAP} has no effect here: too few micro-batches" in short and DELAY not in short
    assert f"{OVERLAP} has no effect here: {off}" in refused


def test_fp8_runs_the_plain_path_and_says_so():
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        num_moe_experts=4,
        expert_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        overlap_moe_expert_parallel_comm=True,
        delay_wgrad_compute=True,
        pipeline_schedule="zero-bubble",
    )
    assert _choice.schedule_of(config, 2, 1, 4) == Schedule(2, 1, 4, paired=True, split=True)
    config.fp8 = "hybrid"
    assert _choice.schedule_of(config, 2, 1, 4) == Schedule(2, 1, 4)
    assert not _choice.delays_weight_gradients(config)
    assert ["FP8" in line for line in _choice.notes(config, 4)] == [True] * 3


@pytest.mark.more
def test_all_three_train_the_model_of_one_process():
    layout = f"--world-size 4 {EP} {INTERLEAVED} {ALL_TO_ALL} {BUCKETS} {RECOMPUTED} {OVERLAP} {DELAY}"
    batch = "--micro-batch-size 1 --global-batch-size 6 --optimizer muon --moe-expert-capacity-factor 0.5"
    flags, ranks = miniature(SIZE, layout, ZERO_BUBBLE, batch)
    assert flags["overlap_moe_expert_parallel_comm"] and flags["pipeline_schedule"] == "zero-bubble"
    assert_same_as_one_process((flags, ranks))
