"""Notices the weights that another program's loader has missed.

Loaders write into `state_dict()` or into parameters, where no list of missing keys is kept. So a model notes
a few starting values of each matrix, and compares them once, before its first forward pass or checkpoint.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core._base import valueless
from megatron.core._base.sharding import placed_tensors
from megatron.core._base.wording import some

_SAMPLES = 16
_MOST_NAMES_SHOWN = 8
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 2**-24
"""A cast to bf16 or fp16 is not a load."""


class Watch:
    """It is the `unreached_weights` of its model, and costs nothing once it has stopped."""

    def __init__(self, model: nn.Module, were_drawn: bool) -> None:
        self._start = _samples_of(model)
        self._were_drawn = were_drawn
        model.register_load_state_dict_post_hook(_stop_after_a_whole_load)

    def stop(self) -> None:
        self._start = {}

    def check(self, model: nn.Module, may_load_next: bool = False) -> None:
        """Warn once. If a load may follow, a model that nobody has written to is as it should be."""
        if self._start and not torch.compiler.is_compiling():
            start = self._start
            self.stop()
            _warn_of_unreached(model, start, self._were_drawn, may_load_next)


def _stop_after_a_whole_load(model: Any, keys: Any) -> None:
    """A weight that was frozen in a run with the same seed is loaded with the values it starts from."""
    if not keys.missing_keys:
        model.unreached_weights.stop()


def _samples_of(model: nn.Module) -> dict[str, Tensor]:
    """Copy a few values of each matrix: [1, samples] by name, or [experts, samples] for a stack."""
    samples = {}
    for placed in placed_tensors(model, must_be_complete=False):
        weight, is_stack = placed.tensor, placed.sharding.is_expert
        is_matrix = isinstance(weight, nn.Parameter) and weight.ndim - is_stack >= 2
        if is_matrix and not weight.is_meta and valueless.has_values(weight) and weight.numel():
            matrices = weight.detach().reshape(len(weight) if is_stack else 1, -1)
            spacing = max(matrices.shape[1] // _SAMPLES, 1)
            samples[placed.name] = matrices[:, ::spacing][:, :_SAMPLES].to(torch.float32, copy=True)
    return samples


def _warn_of_unreached(
    model: nn.Module, start: dict[str, Tensor], were_drawn: bool, may_load_next: bool
) -> None:
    """Name the matrices that still have their `start`, if most others were loaded or none was drawn."""
    unreached, reached = [], 0
    for name, now in _samples_of(model).items():
        if name not in start or start[name].shape != now.shape:  # The caller has put in a part of its own.
            continue
        is_close = torch.isclose(now, start[name].to(now.device), _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING)
        is_unchanged = is_close.all(dim=1).tolist()
        if all(is_unchanged):
            unreached.append(name)
        elif any(is_unchanged):
            experts = [expert for expert, unchanged in enumerate(is_unchanged) if unchanged]
            unreached.append(f"{name} of the local experts {experts}")
        else:
            reached += 1
    if not unreached or ((were_drawn or may_load_next) and reached < len(unreached)):
        return
    names = some(unreached, _MOST_NAMES_SHOWN)
    state = "zero, as perform_initialization is off"
    if were_drawn:
        state = "random, though the others were loaded"
    warnings.warn(
        f"These weights were never loaded and are still {state}: {names}. Unless that is meant, compare the "
        "loader's names with those of model.state_dict(), which depend on the layers' spec.",
        stacklevel=2,
    )
