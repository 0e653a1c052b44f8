"""Where a step waits for the card, feature by feature, against "Waiting for the GPU" in docs/kernels.md."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from rehearsed_runs import PACKED, RECOMPUTED, SPLIT_OPTIMIZER, TORCH_KERNELS

from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._monitor.log import Log
from support import rehearsal
from support.trainer import MOCK, MOE, TINY

more = pytest.mark.more

BASE = (
    f"{TINY} {MOCK} {MOE} --bf16 --micro-batch-size 1 --global-batch-size 2 --train-iters 3 --log-interval 3"
)
LLAMA = "--position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear"
FALLBACK = f"{TORCH_KERNELS} --moe-kernel grouped_mm"
"""What `auto` comes to on a card without Triton."""
ONE_PASS = "--global-batch-size 1 --num-layers 1"
SINKHORN = "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0 --moe-sinkhorn-max-iters 2"
FEATURES = {
    "jitter, z-loss": "--moe-z-loss-coeff 0.01 --moe-input-jitter-eps 0.01 --log-num-zeros-in-grad",
    "Sinkhorn": f"{SINKHORN} {LLAMA} {RECOMPUTED}",
    "DeepSeek": """--moe-router-load-balancing-type seq_aux_loss --moe-router-dtype fp32
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 2
        --moe-router-group-topk 1 --calculate-per-token-loss --multi-latent-attention --mtp-num-layers 1
        --position-embedding-type rope --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 8
        --v-head-dim 8 --moe-shared-expert-intermediate-size 32""",
    "capacity, documents": f"""--moe-router-load-balancing-type global_aux_loss --moe-expert-capacity-factor 1
        --moe-pad-expert-input-to-capacity {PACKED} --window-size 5,0""",
    "reports": "--timing-log-level 2 --moe-per-layer-logging --skip-spikes-above 10",
    "ways to stop": "--exit-signal-handler --exit-duration-in-mins 60 --optimizer sgd",
}


def waits_by_file(run):
    """In the last step, for each rank."""
    return [dict(Counter(wait.file for wait in steps[-1])) for steps in run.waits]


def each_feature(kernels):
    runs = rehearsal.pretrain_each([[BASE, ONE_PASS, kernels, flags] for flags in FEATURES.values()])
    return dict(zip(FEATURES, map(waits_by_file, runs), strict=True))


@more
@pytest.mark.parametrize("kernels", ["", FALLBACK], ids=["auto", "fallback"])
def test_a_step_waits_only_for_the_gradient_norm(kernels):
    assert each_feature(kernels) == {feature: [{"optimizer.py": 1}] for feature in FEATURES}


@more
@pytest.mark.parametrize("kernels", ["", FALLBACK], ids=["auto", "fallback"])
def test_split_experts_add_one_wait_for_each_layer(kernels):
    layouts = [
        f"--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall {SPLIT_OPTIMIZER}",
        "--expert-model-parallel-size 2 --context-parallel-size 2 --global-batch-size 1",
    ]
    for run in rehearsal.pretrain_each([[BASE, kernels, flags] for flags in layouts], ranks=2):
        assert waits_by_file(run) == [{"token_dispatcher.py": 2, "optimizer.py": 1}] * 2


@more
def test_a_large_layout_adds_no_more():
    layout = f"""
        --num-layers 4 --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
        --num-layers-per-virtual-pipeline-stage 1 --expert-model-parallel-size 2 {SPLIT_OPTIMIZER}
        --expert-tensor-parallel-size 1 --moe-token-dispatcher-type alltoall
    """
    run = rehearsal.pretrain(BASE, FALLBACK, SINKHORN, LLAMA, layout, ranks=4)
    assert waits_by_file(run) == [{"token_dispatcher.py": 4, "optimizer.py": 1}] * 4


def test_a_step_that_reads_its_row_counts_fails():
    with pytest.raises(AssertionError, match=r"a step waits .* the table allows 1: .* at _experts_torch"):
        rehearsal.pretrain(BASE, ONE_PASS, TORCH_KERNELS)


def read(module):
    next(module.parameters()).sum().item()


def read_in_another_thread(module):
    with ThreadPoolExecutor() as pool:
        pool.submit(read, module).result(60)


def in_each_layer(action):
    forward = MoELayer.forward
    MoELayer.forward = lambda layer, *args, **kwargs: action(layer) or forward(layer, *args, **kwargs)


def between_steps(action):
    add = Log.add
    Log.add = lambda log, step, optimizer, flush: (
        action(optimizer.model_chunks[0]) or add(log, step, optimizer, flush)
    )


@more
@pytest.mark.parametrize(
    ("plant", "ranks", "message"),
    [
        (partial(between_steps, read), 1, "between two steps waits for the device 1 times; .* allows 0"),
        (partial(between_steps, read_in_another_thread), 1, "another thread waits .* allows 0"),
        (partial(in_each_layer, read), 2, "a step waits for the device 5 times; the table allows 3"),
    ],
    ids=["between steps", "in another thread", "a second in a split layer"],
)
def test_so_does_any_other_read(plant, ranks, message):
    with pytest.raises(AssertionError, match=rf"{message}: .*test_host_reads"):
        rehearsal.pretrain(
            BASE, FALLBACK, f"--expert-model-parallel-size {ranks}", ranks=ranks, prepare=plant
        )
