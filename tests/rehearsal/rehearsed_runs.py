"""Short bf16 runs of `pretrain_gpt.py`, on rehearsed cards and in plain torch on one CPU process."""

import json
from typing import NamedTuple

from support import checkpoints, rehearsal, trainer

STEPS = 3
# It names no kernel. The weights start large, so that attention is far from uniform and a wrong one shows.
MODEL = f"""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear --num-experts 4
    --ffn-hidden-size 32 --moe-shared-expert-intermediate-size 32 --moe-aux-loss-coeff 0.01
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 1 --global-batch-size 2
    --init-method-std 0.15 --lr 1e-3 --train-iters {STEPS} --log-interval {STEPS} --eval-iters 0
"""
OPERATIONS = "moe", "router", "attention", "norm", "rope", "activation", "dropout", "loss"
TORCH_KERNELS = " ".join(f"--{operation}-kernel torch" for operation in OPERATIONS)
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SPLIT_OPTIMIZER = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"


class Outcome(NamedTuple):
    run: trainer.Run
    figures: dict
    """Each step's losses and gradient norm, to the last bit."""
    tensors: dict
    """The last checkpoint's, whole: the weights and Adam's state."""


def rehearsed(folder, *flags, **options):
    return outcome(folder, rehearsal.pretrain(MODEL, "--bf16", *flags, *outputs(folder), **options))


def reference(folder, *flags, precision="--bf16"):
    return outcome(folder, trainer.pretrain(MODEL, precision, *flags, TORCH_KERNELS, *outputs(folder)))


def outputs(folder):
    folder.mkdir(exist_ok=True)
    return "--metrics-file", folder / "metrics.jsonl", "--save", folder


def outcome(folder, run):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    names = "lm loss", "load_balancing_loss", "grad norm"
    figures = {name: [record[name] for record in records if name in record] for name in names}
    return Outcome(run, figures, checkpoints.tensors(folder, checkpoints.iterations(folder)[-1]))
