"""One micro-batch on one rank, for which the parts of a model state their costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from megatron.core._kernels import _cpp
from megatron.core.transformer.transformer_config import TransformerConfig


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Widths are in bytes. The parts are built for one rank, so they read the layout from this `config`."""

    config: TransformerConfig
    seq_length: int
    micro_batch_size: int = 1
    groups: Mapping[str, int]
    """The ranks in each field of `ProcessGroupCollection`."""
    grad_width: int = 4
    has_documents: bool = False
    """Whether attention stops at their ends."""
    is_cpu: bool = False
    is_blackwell: bool = False
    worst_routing: bool = False
    """Every layer at once routes as is worst for this rank. Otherwise the choices are uniformly random."""
    imbalance: float = 1
    """This rank's experts are chosen that many times as often as the mean rank's."""

    @cached_property
    def tp(self) -> int:
        return self.groups["tp"]

    @cached_property
    def cp(self) -> int:
        return self.groups["cp"]

    @cached_property
    def tokens(self) -> int:
        return self.seq_length * self.micro_batch_size // self.cp

    @cached_property
    def own_tokens(self) -> int:
        """Count the tokens outside the tensor-parallel regions."""
        return self.tokens // self.tp if self.config.sequence_parallel else self.tokens

    @cached_property
    def width(self) -> int:
        return self.config.params_dtype.itemsize

    @cached_property
    def stream_width(self) -> int:
        return 4 if self.config.fp32_residual_connection else self.width

    @cached_property
    def stream(self) -> int:
        """Count the bytes of the residual stream."""
        return self.own_tokens * self.config.hidden_size * self.stream_width

    @cached_property
    def keys_in_a_row(self) -> int:
        """Count a row's keys. Each of a CP rank's two chunks has a copy of those up to its end."""
        return self.seq_length if self.cp == 1 else self.seq_length + self.seq_length // (2 * self.cp)

    @cached_property
    def has_cpp(self) -> bool:
        return self.is_cpu and not _cpp.unsuitable(torch.device("cpu"), self.config.params_dtype)

    @cached_property
    def vocabulary_rows(self) -> tuple[int, int]:
        """Count the first rank's rows of the embedding, with and without padding."""
        assert self.config._padded_vocabulary
        padded, tokens = self.config._padded_vocabulary
        return padded // self.tp, min(padded // self.tp, tokens)
