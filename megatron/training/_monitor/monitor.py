"""The diagnostics of one run, started and read together. Every rank makes the same calls."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from megatron.core._base.phases import Lap, Recorder
from megatron.core.utils import get_model_config
from megatron.training._flags.args import Args
from megatron.training._monitor import garbage, routers, slow_steps, timings
from megatron.training._monitor.profiler import Profiler
from megatron.training._monitor.watchdog import Watchdog


@dataclass
class Diagnosis:
    """Of one step, for all ranks."""

    seconds: np.ndarray
    """[ranks, phases, kinds]"""
    layers: list[int]
    """Those with experts, numbered from 0."""
    expert_load: np.ndarray
    """[layers, experts]"""
    health: dict[str, np.ndarray]
    """By layer."""
    findings: list[str] = field(default_factory=list)


class Monitor:
    def __init__(self, args: Args, model: Sequence[Any], stack: ExitStack) -> None:
        self._args, config = args, get_model_config(model[0])
        stack.enter_context(garbage.scheduled(args))
        self.loads = stack.enter_context(closing(routers.LoadCounter(config, model)))
        self.own_routers = routers.OwnRouters(model)
        self._collapse = routers.CollapseWatch(config.moe_router_topk)
        self._recorder = stack.enter_context(Recorder().active())
        self._profiler = stack.enter_context(closing(Profiler(args, self._recorder)))
        stack.enter_context(Watchdog(args, self._recorder))
        self._unread: list[tuple[int, Lap, Tensor]] = []
        self._history: deque[np.ndarray] = deque(maxlen=slow_steps.HISTORY)
        self._batch_size = 0
        self._batch_changes: set[int] = set()
        self._profiler.between_steps()

    def end_step(self, batch_size: int) -> None:
        """Note the step's timings and loads.

        A step's time runs from here to here, so a save counts towards the step that it delays.
        """
        if batch_size != self._batch_size:
            self._batch_size = batch_size
            self._batch_changes.add(self._args.iteration)
        self._unread.append((self._args.iteration, self._recorder.end_lap(), self.loads.take()))
        self._profiler.between_steps()

    def read(self) -> list[Diagnosis]:
        """Diagnose the steps since the last call.

        It makes a few small collectives, and waits for the device.
        """
        iterations, laps, counts = zip(*self._unread, strict=True)
        self._unread = []
        self._recorder.read(wait=True)
        loads = routers.start_sum(counts)
        steps = zip(iterations, timings.gather(laps), loads.wait().cpu().numpy(), strict=True)
        return [self._diagnose(*step) for step in steps]

    def _diagnose(self, iteration: int, seconds: np.ndarray, counts: np.ndarray) -> Diagnosis:
        counts, served = self.loads.split(counts)
        args, layers = self._args, np.flatnonzero(counts.any(1))
        health = routers.health(counts[layers], args.expert_model_parallel_size) if len(layers) else {}
        health |= routers.with_replicas(counts[layers], served[layers])
        found = Diagnosis(seconds, layers.tolist(), counts[layers, 1:], health)
        if iteration in self._batch_changes:
            self._history.clear()
        is_traced = iteration in self._profiler.steps or iteration - 1 in self._profiler.steps
        if not is_traced and (cause := slow_steps.alarm(self._history, seconds)):
            found.findings.append(f"slow step {iteration}: {cause}")
        self._history.append(seconds)
        if health and (warning := self._collapse.add(iteration, counts, iteration == args.train_iters)):
            found.findings.append(warning)
        return found
