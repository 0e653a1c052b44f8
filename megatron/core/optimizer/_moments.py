"""Running averages of the gradient, which may be stored in fewer bits than they are updated in."""

import torch
from torch import Tensor

_LARGEST_SCALED = 2.0**15 - 16
"""The last fp16 value below 2^15. Rounding up to 2^15 would give a reloaded moment another scale."""


class Moment:
    """Holds one kind of state of one shard. It is read and written by runs, always the same ones."""

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def read(self, run: slice) -> Tensor:
        """Return the stored values themselves, or an fp32 copy if they have 16 bits."""
        return self._data[run].to(torch.promote_types(self._data.dtype, torch.float32))

    def write(self, run: slice, values: Tensor) -> None:
        if values.data_ptr() != self._data[run].data_ptr():
            self._data[run].copy_(values)

    def values(self) -> Tensor:
        return self._data


class ScaledMoment(Moment):
    """In fp16 a squared gradient of 1e-4 is zero, so each run is scaled into range by a power of two."""

    def __init__(self, data: Tensor, runs: list[slice]) -> None:
        super().__init__(data)
        self._runs = runs
        self._scales = {run.start: data.new_ones((), dtype=torch.float32) for run in runs}

    def read(self, run: slice) -> Tensor:
        return super().read(run).div_(self._scales[run.start])

    def write(self, run: slice, values: Tensor) -> None:
        values = values.to(self._data.device, torch.float32)
        exponent = values.abs().max().frexp().exponent.clamp(min=-100)
        self._scales[run.start] = scale = (15.0 - exponent).exp2()
        self._data[run].copy_((values * scale).clamp_(-_LARGEST_SCALED, _LARGEST_SCALED))

    def values(self) -> Tensor:
        """Return a copy in fp32, which has no scales that would tie it to this layout."""
        return torch.cat([self.read(run) for run in self._runs])
