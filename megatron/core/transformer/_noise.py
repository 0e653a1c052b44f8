"""The places in a model that draw random numbers for each token."""

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._kernels.dropout import Dropout
from megatron.core._parallel import context_parallel
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer.transformer_config import TransformerConfig


class TokenNoise:
    """A key, and the global coordinates of the elements of a [s, b, channels] activation."""

    def __init__(self, label: str, groups: ProcessGroupCollection, sequence_parallel: bool) -> None:
        self._key = rng.new_key(label)
        self._key_for_the_compiler = torch.tensor(self._key, device="cpu")
        self._dp, self._cp = groups.dp, groups.cp
        self._tp = groups.tp if sequence_parallel else None
        self._samples = microbatches.SampleCounter()

    @property
    def key(self) -> int | Tensor:
        """Compiled code would be specialised on a number, and need a graph for each layer."""
        return self._key_for_the_compiler if torch.compiler.is_compiling() else self._key

    def positions(self, x: Tensor) -> Tensor:
        return context_parallel.positions(
            len(x), self._cp, self._tp, microbatches.current().boundaries, x.device
        )

    def first_sample(self, batch_size: int) -> int | Tensor:
        return self._samples.first_sample(batch_size, self._dp)

    def coordinates(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the global sample, position and channel of the elements of `x`."""
        _, batch_size, channels = x.shape
        samples = torch.arange(batch_size, device=x.device) + self.first_sample(batch_size)
        return samples[:, None], self.positions(x)[:, None, None], torch.arange(channels, device=x.device)


class HiddenDropout(ShardedModule):
    """Dropout on [s, b, h]."""

    def __init__(self, p: float, groups: ProcessGroupCollection, config: TransformerConfig) -> None:
        super().__init__()
        self.p = p
        self.kernel = _kernel_cases.choose(config, _kernel_cases.dropout(config)) if p else None
        self._noise = TokenNoise("hidden_dropout", groups, config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        kernel = "torch" if self.kernel is None else self.kernel.name_for(x)
        return Dropout(self.p, self._noise.key, self._noise.coordinates(x))(x, kernel)
