"""Every layout trains the same model as one process, and `verify_layout.py` notices when one does not."""

import random
import subprocess
import sys
from functools import partial

import pytest

from megatron._tools import _miniature, _replay, _world
from megatron._tools.verify_layout import VerifyFlags
from megatron.core._base.errors import ConfigError
from megatron.training._flags import validation
from support import own_routers, rehearsal
from support.layouts import assert_same_as_one_process, compare, miniature, recorded
from support.ranks import launch
from support.reference import ROOT
from support.trainer import words

SIZE = """--hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64
    --ffn-hidden-size 64 --num-experts 8"""
ROUTING = [
    "--moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01",
    "--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.1 --moe-router-pre-softmax",
    "--moe-router-load-balancing-type sinkhorn",
    "--moe-router-load-balancing-type sinkhorn --moe-router-topk 1",
    "--moe-aux-loss-coeff 0.1 --moe-expert-capacity-factor 0.9",
    "--moe-expert-capacity-factor 1 --moe-token-drop-policy position --moe-input-jitter-eps 0.1",
    """--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-router-topk 3 --moe-router-topk-scaling-factor 2.5
    --moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.1 0.05""",
    "--moe-router-load-balancing-type quantile_balancing --moe-router-quantile-balancing-ema 0.5",
]
GATE = "--attention-output-gate"
ATTENTION = [
    "",
    "--position-embedding-type rope --group-query-attention --num-query-groups 2 --qk-layernorm",
    "--position-embedding-type rope --group-query-attention --rotary-percent 0.5 --window-size 4,0",
    "--position-embedding-type yarn --rotary-scaling-factor 4 --qk-layernorm-full-width",
    "--position-embedding-type rope --multi-latent-attention --q-lora-rank 16 --qk-layernorm",
    """--position-embedding-type rope --multi-latent-attention --qk-layernorm --latent-norm-epsilon 0.01
    --softmax-type off-by-one""",
    f"--position-embedding-type rope --group-query-attention --num-query-groups 2 {GATE}",
    """--position-embedding-type yarn --rotary-scaling-factor 4 --no-yarn-correction-range-round-to-int
    --softmax-type learnable --window-size 4,0 --window-attn-skip-freq 2""",
    "--position-embedding-type rope --experimental-attention-variant gdn --linear-attention-freq 2",
    f"--experimental-attention-variant gdn --linear-attention-freq 2 --apply-layernorm-1p {GATE}",
]
ACTIVATION = [
    "",
    "--swiglu --normalization RMSNorm",
    "--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.1",
]
MUP = "--use-mup --mup-base-hidden-size 16 --mup-embedding-mult 3 --mup-base-head-dim 4"
MUON = [
    "--optimizer muon",
    "--optimizer muon --muon-nesterov --muon-coefficient-type simple --muon-extra-scale-factor 0.2",
    "--optimizer muon --muon-no-split-qkv --muon-scale-mode shape_scaling --apply-wd-to-qk-layernorm",
    f"--optimizer muon --muon-scale-mode unit_rms_norm {MUP}",
]
UPDATE = ["", "", "", MUP, *MUON]
RECOMPUTE = [
    "",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
    "--recompute-granularity selective --recompute-modules core_attn moe mlp shared_experts",
]
OPTIMIZER = [
    "",
    "--overlap-grad-reduce",
    "--use-distributed-optimizer",
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    "--use-megatron-fsdp",
    "--use-megatron-fsdp --overlap-grad-reduce --overlap-param-gather",
    "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads",
]
CONTEXT = ["", "", "--cp-comm-type a2a", "--cp-comm-type allgather"]
SCHEDULE = ["", "--pipeline-schedule zero-bubble"]
SWITCHES = [
    "--sequence-parallel",
    "--moe-token-dispatcher-type alltoall",
    "--disable-bias-linear",
    "--untie-embeddings-and-output-weights",
    "--hidden-dropout 0",
    "--attention-dropout 0",
    "--calculate-per-token-loss",
    "--reset-attention-mask --reset-position-ids --eod-mask-loss",
    "--moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate",
    "--moe-layer-freq 2",
    "--clip-grad 0.01",
    "--moe-latent-size 16",
    "--qk-clip",
    "--overlap-moe-expert-parallel-comm",
    "--delay-wgrad-compute",
    "--moe-num-replica-experts 1 --moe-replica-price 0",
]


def draw(seed):
    """A valid command line. Every eighth has 16 ranks."""
    lottery = random.Random(seed)
    world = 16 if seed % 8 == 7 else lottery.choice([2, 2, 3, 4, 4, 4, 6, 8, 8])
    for _ in range(1000):
        tp, cp, etp = (lottery.choice([1, 1, 2, 2, 4]) for _ in range(3))
        pp, ep = lottery.choice([1, 1, 2, 2, 3, 4]), lottery.choice([1, 2, 2, 4, 8])
        chunks, micro = lottery.choice([1, 2]) if pp > 1 else 1, lottery.choice([1, 2])
        if world % (tp * cp * pp) == 0 and world % (etp * ep * pp) == 0:
            break
    argv = words(
        f"""--world-size {world} --tensor-model-parallel-size {tp} --context-parallel-size {cp}
        --pipeline-model-parallel-size {pp} --expert-model-parallel-size {ep}
        --expert-tensor-parallel-size {etp} --num-virtual-stages-per-pipeline-rank {chunks}
        --num-layers {max(pp * chunks, 2)} --micro-batch-size {micro} --seed {seed + 1}
        --global-batch-size {micro * world // (tp * cp * pp) * lottery.choice([1, 2, 3, 2 * pp])}""",
        SIZE,
        *map(
            lottery.choice, (ROUTING, ATTENTION, ACTIVATION, RECOMPUTE, UPDATE, OPTIMIZER, CONTEXT, SCHEDULE)
        ),
        *(flags for flags in SWITCHES if lottery.random() < 0.5),
        "--mtp-num-layers 1" * (lottery.random() < 0.2),
    )
    if lottery.random() < 0.4 and not {"sinkhorn", "quantile_balancing"} & set(argv):
        router = lottery.choice(["Everything", "Lopsided"])  # The second starves experts.
        argv += words(own_routers.flag(router))
    if lottery.random() < 0.25:
        needs_our_attention = {"--softmax-type", "--qk-clip", GATE, "gdn"} & set(argv)
        specs = ["all_own"] if needs_our_attention else ["all_own", "plain_core", "toy_attention"]
        argv += words("--spec support.own_parts", lottery.choice(specs))
    if lottery.random() < 0.3 and "--moe-router-class" not in argv:
        argv += words("--moe-enable-routing-replay", own_routers.flag("Replaying"))
    return argv


@pytest.mark.parametrize(
    "seed",
    [
        *range(7),
        *(pytest.param(seed, marks=pytest.mark.more) for seed in range(7, 40)),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 300)),
    ],
)
def test_a_random_layout_trains_the_same_model(seed):
    print(*draw(seed))
    on_nodes = partial(compare, nodes=random.Random(f"nodes {seed}").choice([1, 2, 2, 4]))
    assert_same_as_one_process(miniature(*draw(seed)), float32=True, compare=on_nodes)


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, marks=pytest.mark.more) for seed in range(7)),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 100)),
    ],
)
def test_so_does_it_on_rehearsed_cards(seed):
    """float64 has only torch's kernels, which read the experts' row counts."""
    print(*draw(seed))
    assert_same_as_one_process(miniature(*draw(seed)), launcher=rehearsal.launch, limits_waits=False)


@pytest.mark.parametrize("seed", range(30))
def test_a_huge_layout_shrinks_to_a_valid_one_with_the_same_axes(seed):
    lottery = random.Random(seed)
    names = ["tensor_model", "context", "pipeline_model", "expert_model", "expert_tensor"]
    sizes = dict(zip(names, (lottery.choice([1, 2, 4, 8]) for _ in names), strict=True))
    argv = words(
        "--world-size 1024 --num-layers 48 --hidden-size 4096 --num-attention-heads 32 --num-experts 128",
        "--seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 4096",
        *(f"--{name.replace('_', '-')}-parallel-size {size}" for name, size in sizes.items()),
        lottery.choice(ROUTING),
        lottery.choice(ATTENTION),
    )
    argv += words("--linear-num-key-heads 64 --linear-num-value-heads 64") if "gdn" in argv else []
    flags, ranks = _miniature.shrink(_world.read(argv, "test", VerifyFlags))
    small = validation.read(words("--lr 1"))
    vars(small).update(flags, world_size=ranks, tokenizer_type="NullTokenizer", vocab_size=9)
    validation.validate(small)
    assert small.data_parallel_size > 1 and ranks <= 64
    assert {name: flags[f"{name}_parallel_size"] > 1 for name in names} == {
        n: s > 1 for n, s in sizes.items()
    }


def test_an_impossible_layout_is_refused_with_ones_that_work():
    argv = words(SIZE, "--num-layers 2 --micro-batch-size 1 --world-size 6 --tensor-model-parallel-size 4")
    with pytest.raises(ConfigError, match=r"Nearest layouts that work: .*--tensor-model-parallel-size [23]"):
        _world.read(argv, "test", VerifyFlags)


PLANTED = """
import sys
from megatron.cli import main
from megatron.core._parallel import comm
from megatron.core.distributed import _buckets

finish = _buckets.Bucket.finish_reduction

def finish_and_double_the_experts(bucket, scale):
    is_split = comm.size(comm.world()) > 1
    finish(bucket, scale * (2 if is_split and bucket.members[0].sharding.is_expert else 1))

_buckets.Bucket.finish_reduction = finish_and_double_the_experts
if __name__ == "__main__":
    main(["verify-layout", *sys.argv[1:]])
"""


@pytest.mark.parametrize(
    "planted", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.more)]
)
def test_the_tool_passes_a_sound_layout_and_names_a_doubled_expert_gradient(planted, tmp_path, monkeypatch):
    script = tmp_path / "planted.py" if planted else ROOT / "tools/verify_layout.py"
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = words(SIZE, "--num-layers 32 --micro-batch-size 4 --world-size 2 --expert-model-parallel-size 2")
    done = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, timeout=280)
    assert done.returncode == planted, done.stderr
    assert "Traceback" not in done.stderr
    assert ("step 1: gradient of decoder.layers.2.mlp.experts." in done.stderr) == planted
    assert ("OK" in done.stdout) != planted


def with_fault(fault, flags, records):
    from megatron.core._base import rng
    from megatron.core.distributed import _buckets

    if fault == "no sum over TP":
        sys.modules["megatron.core.distributed.finalize_model_grads"]._sum = lambda grads, group: None
    elif fault == "stale weights":
        _buckets.Bucket.start_gather = lambda bucket: None
    else:
        rng.set_seed = lambda seed: setattr(rng._root, "seed", seed + _replay.comm.rank(_replay.comm.world()))
    return _replay.compare(flags, records)


@pytest.mark.parametrize(
    ("fault", "layout", "named"),
    [
        (
            "no sum over TP",
            "--tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1",
            "step 1: gradient of decoder.final",
        ),
        ("stale weights", "--use-distributed-optimizer", "step 1: updated embedding."),
        ("seeds by rank", "--expert-model-parallel-size 2", "initial embedding."),
    ],
)
def test_the_comparison_names_the_first_tensor_that_a_fault_touches(fault, layout, named):
    flags, _ = miniature(SIZE, "--num-layers 1 --micro-batch-size 1 --world-size 2", layout)
    (records,) = recorded([flags], float32=True)
    assert launch(2, with_fault, fault, flags, records)[0][0].first_failure.startswith(named)
