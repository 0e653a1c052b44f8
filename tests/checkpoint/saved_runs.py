"""What the tests of saving and loading through the trainer share."""

import numpy as np
import torch

from support import checkpoints, token_files
from support.trainer import MOE, NULL_TOKENIZER, TINY

# Dropout is on by default.
HARDEST = f"""
    {MOE} --swiglu --disable-bias-linear --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-input-jitter-eps 0.01 --lr-decay-style cosine --lr-warmup-iters 2 --use-distributed-optimizer
"""
_FIELDS = (
    "iteration",
    "consumed samples",
    "learning rate",
    "lm loss",
    "load_balancing_loss",
    "grad norm",
    "loss scale",
)
EP2 = "--expert-model-parallel-size 2"


def write_corpus(prefix, seed=0):
    """Returns the flags of a tiny model that trains on it. It is indexed far sooner than the mock data."""
    token_files.write(prefix, np.random.default_rng(seed).integers(0, 100, (100, 40)))
    return f"{TINY} {NULL_TOKENIZER} --data-path {prefix} --split 8,1,1"


def stored(root, iteration):
    """A checkpoint's tensors, and its other state without the flags."""
    state = checkpoints.state(root, iteration)
    del state["args"]
    state.pop("typed", None)
    return state.pop("tensors"), state


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == theirs[1]


def curve(*runs):
    """The fields of the log lines that do not depend on the clock, as text so that NaN equals NaN."""
    return [{name: str(step.get(name)) for name in _FIELDS} for run in runs for step in run.steps]
