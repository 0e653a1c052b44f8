"""Faults planted in the use of collectives, which gloo alone would let pass or hang on."""

import pytest
import torch

from megatron.core import _comm
from support.ranks import launch


def other_collective(rank, group):
    (_comm.all_reduce if rank else _comm.all_gather)(torch.ones(2), group)


def other_order(rank, group):
    tensors = [torch.ones(2, 3), torch.ones(3, 2)]
    for tensor in reversed(tensors) if rank else tensors:
        _comm.all_reduce(tensor, group)


def other_dtype(rank, group):
    _comm.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32), group)


def other_reduction(rank, group):
    _comm.all_reduce(torch.ones(2), group, "max" if rank else "sum")


def other_row_counts(rank, group):
    _comm.start_all_to_all(torch.ones(2), [1, 1], [1 + rank, 1], group).wait()


def other_shape_received(rank, group):
    sends, receives = ({0: torch.ones(2, 3)}, {}) if rank else ({}, {1: torch.ones(3, 2)})
    _comm.start_point_to_point(sends, receives, group).wait()


def one_collective_too_many(rank, group):
    _comm.barrier(group)
    if rank:
        _comm.start_all_reduce(torch.ones(2), group)


@pytest.mark.parametrize(
    "fault",
    [
        other_collective,
        other_order,
        other_dtype,
        other_reduction,
        other_row_counts,
        other_shape_received,
        one_collective_too_many,
    ],
)
def test_ranks_that_disagree_fail_at_once(fault):
    with pytest.raises(AssertionError, match="Ranks disagree on group"):
        launch(2, on_the_world, fault, timeout=30)


def on_the_world(function):
    return function(_comm.rank(_comm.world()), _comm.world())


def send_before_any_collective(rank, group):
    if rank < 2:
        _comm.start_point_to_point({1 - rank: torch.ones(1)}, {1 - rank: torch.ones(1)}, group).wait()


def test_a_group_cannot_begin_with_a_send():
    with pytest.raises(AssertionError, match="must involve all its ranks"):
        launch(3, on_the_world, send_before_any_collective, timeout=30)


def starters(rank, group):
    """Each starts a collective on input `x`, [4], and may use `out`, [8]."""
    return {
        "all-reduce": lambda x, out: _comm.start_all_reduce(x, group),
        "all-gather": lambda x, out: _comm.start_all_gather(x, group),
        "all-gather into": lambda x, out: _comm.start_all_gather(x, group, out),
        "reduce-scatter": lambda x, out: _comm.start_reduce_scatter(x, group),
        "reduce-scatter in place": lambda x, out: _comm.start_reduce_scatter(x, group, in_place=True),
        "all-to-all": lambda x, out: _comm.start_all_to_all(x, [1, 3], [1 + 2 * rank] * 2, group),
        "send": lambda x, out: _comm.start_point_to_point({1 - rank: x}, {1 - rank: out[:4]}, group),
    }


def read_early(rank, group):
    """Which collectives show NaN before their wait, and what each returns."""
    poisoned, results = set(), []
    for name, start in starters(rank, group).items():
        x, out = torch.arange(4.0) + 10 * rank, torch.zeros(8)
        pending = start(x, out)
        if x.isnan().all() or out[:4].isnan().all():
            poisoned.add(name)
        results += [pending.wait(), pending.wait()]
    return poisoned, results


def test_results_are_nan_until_the_wait_and_right_after_it():
    strict, plain = (launch(2, on_the_world, read_early, strict=strict) for strict in (True, False))
    for (poisoned, results), (unpoisoned, expected) in zip(strict, plain, strict=True):
        assert poisoned == {"all-reduce", "all-gather into", "reduce-scatter in place", "send"}
        assert not unpoisoned
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def write_early(rank, group):
    for dtype in torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64:
        for start in starters(rank, group).values():
            x = torch.ones(4, dtype=dtype)
            pending = start(x, torch.zeros(8, dtype=dtype))
            x.data[3] += 1
            with pytest.raises(AssertionError, match="modified before its wait"):
                pending.wait()


def test_writing_to_an_input_before_the_wait_fails():
    launch(2, on_the_world, write_early)
