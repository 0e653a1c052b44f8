"""Miniature runs in a layout against the same runs on one process, as `verify-layout` compares them."""

import os

import torch.distributed as dist

from megatron._tools import _miniature, _replay, _world
from megatron._tools.verify_layout import VerifyFlags
from support.ranks import launch
from support.trainer import words

_TOLERANCES = 1e-9, 1e-4
"""Of float64 and of float32."""


def miniature(*flags):
    """The settings of a command line's miniature. It has as many ranks as `--world-size` says."""
    argv = words(*flags)
    small, ranks = _miniature.shrink(_world.read(argv, "test", VerifyFlags))
    assert ranks == int(argv[argv.index("--world-size") + 1])
    return small, ranks


def recorded(runs, float32=False):
    """Each run's tensors by name on one process: in float64, and then in float32 if that is asked for."""
    return launch(1, _record_each, runs, 1 + float32)[0]


def compare(flags, records, nodes=1):
    """On each rank: how far a run is from each of its records."""
    os.environ["GROUP_RANK"] = str(dist.get_rank() * nodes // dist.get_world_size())
    _replay.TRIALS = _replay.TRIALS[: len(records)]
    return _replay.compare(flags, records)


def assert_same_as_one_process(*miniatures, float32=False, compare=compare, launcher=launch, **settings):
    """All share one launch, to which `settings` go. Returns each one's tensors by name, in float64."""
    runs, sizes = zip(*miniatures, strict=True)
    (ranks,) = set(sizes)
    records = recorded(runs, float32)
    found = launcher(ranks, _compare_each, compare, runs, records, timeout=280, **settings)[0]
    for number, comparisons in enumerate(found):
        assert comparisons[0].tensors > 50
        for comparison, tolerance in zip(comparisons, _TOLERANCES[: 1 + float32], strict=True):
            assert comparison.tensors > 10  # In float32 they are only the gradients of one step.
            assert comparison.worst <= tolerance, f"layout {number}: {comparison.first_failure}"
    return [in_float64 for in_float64, *_ in records]


def _record_each(runs, trials):
    _replay.TRIALS = _replay.TRIALS[:trials]
    return [_replay.record(flags) for flags in runs]


def _compare_each(compare, runs, records):
    return [compare(*both) for both in zip(runs, records, strict=True)]
