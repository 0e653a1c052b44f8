"""How far a run had come at each step: in steps, tokens and FLOPs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.options import defaults
from megatron.core._base.roles import OF_THE_MODEL
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.models.gpt._flops import flops_per_token

AXES = {"steps": "steps", "tokens": "tokens", "flops": "FLOPs"}
"""Their labels, by name."""


@dataclass
class Progress:
    """Each job of a run has its own sequence length, and a branch begins where another run was."""

    places: dict[str, dict[int, float]] = field(default_factory=lambda: {axis: {} for axis in AXES})
    """By axis and iteration. An axis is empty if the file does not tell."""
    _samples: float = 0
    _so_far: dict[str, float] = field(default_factory=lambda: {"tokens": 0, "flops": 0})
    _per_sample: dict[str, float] = field(default_factory=dict)

    def begin_job(self, run: Mapping[str, Any]) -> None:
        """Take the `run` record of a job's first line. Before 0.3 it had no `start`."""
        flags = run.get("flags", {})
        if start := run.get("start"):
            self._samples, flops_per_sample = float(start["samples"]), start["flops per sample"]
            self._so_far = {axis: float(start[axis]) for axis in self._so_far}
        else:
            flops_per_sample = _flops_per_sample(flags)
        rates = {"tokens": flags.get("seq_length"), "flops": flops_per_sample}
        self._per_sample = {axis: float(rate) for axis, rate in rates.items() if rate}

    def add(self, iteration: int, samples: float | None) -> None:
        self.places["steps"][iteration] = iteration
        if samples is None:
            return
        for axis, rate in self._per_sample.items():
            self._so_far[axis] += (samples - self._samples) * rate
            self.places[axis][iteration] = self._so_far[axis]
        if self._per_sample:
            self._samples = samples


def _flops_per_sample(flags: Mapping[str, Any]) -> int | None:
    """Count as the trainer does. A metrics file never causes an import, so layers of --spec stay unknown."""
    length, vocabulary = flags.get("seq_length"), flags.get("padded_vocab_size")
    if flags.get("spec") or not (length and vocabulary):
        return None
    model = {name: flags[name] for name in defaults(OF_THE_MODEL, GPTConfig) if name in flags}
    return _count(json.dumps(model | {"moe_router_class": None}), length, vocabulary)


@cache
def _count(model: str, length: int, vocabulary: int) -> int | None:
    try:
        return length * flops_per_token(GPTConfig.from_flags(json.loads(model)), length, vocabulary)
    except UserError:  # These flags build no model of ours.
        return None
