"""How two passes take turns, and what a weight pass postpones, in one process."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, nullcontext

import pytest
import torch

from megatron.core._base import phases
from megatron.core._base.errors import UserError
from megatron.core._kernels.linear import linear
from megatron.core._parallel import baton, weight_pass
from megatron.core._parallel.comm import Pending
from megatron.core._parallel.transfers import Transfer


def stay(tensor, _):
    return Pending(lambda: tensor)


def transfer(**options):
    return Transfer(torch.ones(1), None, stay, stay, **options)


def alternate(backward, forward):
    baton.alternate(baton.Side(backward, nullcontext), baton.Side(forward, nullcontext), nullcontext)


def steps(log, name, count, error=None):
    def work():
        try:
            for number in range(count):
                log.append(f"{name}{number}")
                transfer().wait()
            if error:
                raise error
        finally:
            log.append(f"{name}.")

    return work


@pytest.mark.parametrize(
    ("backward", "forward", "order"),
    [(2, 2, "b0 f0 b1 f1 b. f."), (4, 1, "b0 f0 b1 f. b2 b3 b."), (0, 2, "b. f0 f1 f.")],
)
def test_the_side_with_transfers_left_runs_on_alone(backward, forward, order):
    log = []
    alternate(steps(log, "b", backward), steps(log, "f", forward))
    assert log == order.split()


def test_transfers_that_travel_together_or_do_not_overlap_make_one_turn():
    log = []

    def backward():
        for started in [transfer(), transfer(), transfer(overlaps=False)]:
            started.wait()
            log.append("b")

    alternate(backward, steps(log, "f", 2))
    assert log == ["f0", "b", "b", "b", "f1", "f."]


@pytest.mark.parametrize(("failing", "order"), [("b", "b0 f0 b. f."), ("f", "b0 f0 b1 f. b.")])
def test_one_sides_error_ends_the_other_and_the_next_pair_still_runs(failing, order):
    log = []
    sides = [steps(log, name, 1, KeyError(name)) if name == failing else steps(log, name, 9) for name in "bf"]
    with pytest.raises(KeyError, match=failing):
        alternate(*sides)
    assert log == order.split()
    alternate(steps(log, "b", 0), steps(log, "f", 0))
    assert log[-2:] == ["b.", "f."] and not baton.is_shared()


def wait_until_the_main_thread_waits():
    """It has woken this one, but may not yet have come to its own wait."""
    for _ in range(3000):
        if sys._current_frames()[threading.main_thread().ident].f_code is threading.Condition.wait.__code__:
            return
        time.sleep(0.01)
    raise TimeoutError


def test_an_interrupt_during_the_other_sides_turn_ends_both():
    log = []

    def backward():
        wait_until_the_main_thread_waits()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
        steps(log, "b", 9)()

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            alternate(backward, steps(log, "f", 9))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert log == ["b0", "b."]


def test_each_side_keeps_its_turn_its_phases_its_generator_and_the_callers_autocast():
    holder, drawn = [], {}

    def side(name, seed):
        @contextmanager
        def turn():
            holder.append(name)
            with phases.phase(name):
                yield
            holder.remove(name)

        def work():
            torch.manual_seed(seed)
            with phases.phase(f"in {name}"):
                transfer().wait()
                assert holder == [name] and recorder.host_place().path == (name, f"in {name}")
                assert recorder.thread == threading.get_ident() and torch.is_autocast_enabled("cpu")
            drawn[seed] = torch.rand(3)

        return baton.Side(work, turn)

    with phases.Recorder().active() as recorder, torch.autocast("cpu"), torch.random.fork_rng():
        baton.alternate(side("backward", 1), side("forward", 2), nullcontext)
        drawn_next = torch.rand(3)
    assert recorder.host_place().path == () and not holder
    for seed in 1, 2:
        generator = torch.Generator().manual_seed(seed)
        assert torch.equal(drawn[seed], torch.rand(3, generator=generator))
    assert torch.equal(drawn_next, torch.rand(3, generator=generator))


def postponed_backward(backlog, x, weight):
    with backlog.collecting("pass", fills_waits=False):
        linear(x, weight, None).sum().backward()


def test_a_weights_gradient_waits_only_if_it_has_a_buffer_to_go_to():
    x, backlog = torch.ones(3, 2), weight_pass.Backlog()
    plain, buffered = (torch.ones(4, 2, requires_grad=True) for _ in range(2))
    buffered.main_grad = torch.zeros(4, 2)
    for weight in plain, buffered:
        postponed_backward(backlog, x, weight)
    assert (plain.grad == 3).all() and not buffered.main_grad.any()
    backlog.work_off("pass")
    assert (plain.grad == 3).all() and (buffered.main_grad == 3).all()


def test_an_input_that_changes_before_the_weight_pass_is_an_error():
    x, weight, backlog = torch.ones(3, 2), torch.ones(4, 2, requires_grad=True), weight_pass.Backlog()
    weight.main_grad = torch.zeros(4, 2)
    postponed_backward(backlog, x, weight)
    x.zero_()
    with pytest.raises(UserError, match="changed in place"):
        backlog.work_off("pass")
