"""The last hidden states to logits or to a loss, over a split and padded vocabulary."""

import math

import torch
from torch import Tensor

from megatron.core._base.sharding import Sharding
from megatron.core._initialization import InitMethod, add_parameter
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.cross_entropy import CPU_CHUNK_BYTES, GPU_CHUNK_BYTES, linear_cross_entropy
from megatron.core._kernels.linear import linear
from megatron.core._parallel import comm, transfers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.layers import check_ids
from megatron.core.transformer import MegatronModule, TransformerConfig, _kernel_cases
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import (
    FLOPS,
    Cost,
    chain,
    counted,
    kernel,
    scaled,
    total,
    transfer,
)
from megatron.core.transformer._costs.scenario import Scenario


class OutputLayer(MegatronModule):
    """With `init` None it has no weight of its own and is given the embedding's."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        sharding: Sharding,
        init: InitMethod | float | None,
    ) -> None:
        super().__init__(config, groups)
        rows = sharding.local_shape[0]
        self._first_row, self._vocabulary = comm.rank(groups.tp) * rows, sharding.shape[0]
        self._real_rows = min(max(sharding.shape[0] - self._first_row, 0), rows)
        self.kernel = _kernel_cases.choose(config, _kernel_cases.loss(config, rows))
        self.weight = (
            None if init is None else add_parameter(self, "weight", sharding, init, config, "output")
        )

    def forward(
        self, hidden: Tensor, weight: Tensor, labels: Tensor | None = None, gather: bool = False
    ) -> Tensor:
        """From [s, b, h], the loss [b, s] of `labels`, or else logits [b, s, V / TP] with padding at -inf."""
        tp, is_split = self.pg_collection.tp, self.config.sequence_parallel
        if self.config.logit_multiplier != 1:  # On the input, as the fused loss never holds all the logits.
            hidden = hidden * self.config.logit_multiplier
        if labels is not None:
            # A negative label is the usual mark of a token whose loss the caller will mask.
            check_ids(labels.clamp(min=0), self._vocabulary, "label", "vocabulary")
            hidden = autocast_input((transfers.all_gather if is_split else transfers.share)(hidden, tp))
            losses = linear_cross_entropy(
                hidden.flatten(0, 1),
                weight,
                labels.T.flatten(),
                self._real_rows,
                self._first_row,
                tp,
                self.kernel.name_for(hidden),
            )
            return losses.view(hidden.shape[:2]).T.contiguous()
        logits = linear(hidden, weight, None, tp, is_split).transpose(0, 1).contiguous()
        if self._real_rows < len(weight):
            logits = logits.masked_fill(
                torch.arange(len(weight), device=logits.device) >= self._real_rows, -math.inf
            )
        return transfers.join(logits, tp if gather else None, dim=-1)

    def planned_cost(self, s: Scenario) -> Cost:
        """The logits become their own gradient in place. One chunk is kept, and the rest computed again."""
        hidden, (padded_rows, real_rows) = s.config.hidden_size, s.vocabulary_rows
        rows = real_rows if s.is_cpu else padded_rows
        limit = CPU_CHUNK_BYTES if s.is_cpu else GPU_CHUNK_BYTES
        chunk = min(s.tokens, max(limit // (padded_rows * s.width), 1))
        logits, inputs, again = chunk * rows, s.tokens * hidden, 1 - chunk / s.tokens
        passing = chunk * hidden * 4 + pieces.weight_gradient(s, rows * hidden)
        passing += (inputs + min(chunk, s.tokens - chunk) * rows) * s.width
        flops, sums = 2 * inputs * rows, pieces.exchanged(s, "tp", s.tp * 3 * s.tokens * 4)
        products = kernel((inputs + logits) * s.width, passing, flops, s.tokens * rows * s.width, calls=20)
        return chain(
            pieces.enter_tp(s, inputs * s.width),
            transfer(sums, scaled(total(sums, {FLOPS: flops}), again)),
            counted(products, 2 * inputs * real_rows),
        )
