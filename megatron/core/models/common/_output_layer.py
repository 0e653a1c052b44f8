"""The last hidden states to logits or to a loss, over a split and padded vocabulary."""

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import shows_its_output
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
from megatron.core.transformer._costs.cost import FLOPS, Cost, chain, counted, kernel, scaled, total, transfer
from megatron.core.transformer._costs.scenario import Scenario

_PADDING_GAP, _PADDING_GAP_IN_FP16 = 2.0**14, 2.0**9
"""How far padding lies below a token's largest logit. In fp16, 100 times that must still be finite."""


class OutputLayer(MegatronModule):
    """Turns hidden states into logits or a loss. With `init` None, it is given the embedding's weight."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        sharding: Sharding,
        init: InitMethod | float | None,
        gather_output: bool = False,
    ) -> None:
        super().__init__(config, groups)
        self.gather_output, self.bias = gather_output, None
        rows, self._is_padded = sharding.local_shape[0], sharding.padding_rows > 0
        self._first_row, self._vocabulary = comm.rank(groups.tp) * rows, sharding.shape[0]
        self._real_rows = min(max(sharding.shape[0] - self._first_row, 0), rows)
        self.kernel = _kernel_cases.choose(config, _kernel_cases.loss(config, rows))
        self.weight = None
        if init is not None:
            self.weight = add_parameter(self, "weight", sharding, init, config, "output")

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        *,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """Turn [s, b, h] into logits [s, b, V / TP] and no bias, or with `labels` into their loss [b, s]."""
        weight = self.weight if weight is None else weight
        if weight is None:
            raise UserError(
                "This output layer is tied; pass weight=model.shared_embedding_or_output_weight()."
            )
        if labels is not None:
            return self._fused_loss(input_, weight, labels), None
        tp = self.pg_collection.tp
        logits = linear(input_, weight, None, tp, self.config.sequence_parallel)
        if self._is_padded:
            logits = self._with_improbable_padding(logits)
        gathers = self.gather_output if runtime_gather_output is None else runtime_gather_output
        return transfers.join(logits, tp if gathers else None, dim=-1), None

    @property
    def may_fuse_the_loss(self) -> bool:
        """Say whether nobody waits for the logits, which the fused loss never holds."""
        return not shows_its_output(self, OutputLayer.forward)

    def _fused_loss(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        tp, is_split = self.pg_collection.tp, self.config.sequence_parallel
        # A negative label is the usual mark of a token whose loss the caller will mask.
        check_ids(labels.clamp(min=0), self._vocabulary, "label", "vocabulary")
        to_all_ranks = transfers.all_gather if is_split else transfers.share
        hidden = autocast_input(to_all_ranks(hidden, tp))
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

    def _with_improbable_padding(self, logits: Tensor) -> Tensor:
        """Put padding so far below each token's largest logit that its probability is zero.

        No constant would do in fp16, and -inf makes an entropy NaN. One all-reduce on the TP group.
        """
        lowest = torch.finfo(logits.dtype).min
        if self._real_rows:
            peak = logits.detach()[..., : self._real_rows].amax(-1, keepdim=True)
        else:
            peak = logits.new_full((*logits.shape[:-1], 1), lowest)
        peak = comm.all_reduce(peak, self.pg_collection.tp, "max")
        if self._real_rows == logits.shape[-1]:
            return logits
        least_gap = _PADDING_GAP_IN_FP16 if logits.dtype == torch.float16 else _PADDING_GAP
        gap = (peak.abs() / 32).clamp(min=least_gap)  # Rounding would swallow a fixed one.
        is_padding = torch.arange(logits.shape[-1], device=logits.device) >= self._real_rows
        return torch.where(is_padding, (peak - gap).clamp(min=lowest), logits)

    def planned_cost(self, s: Scenario) -> Cost:
        """The logits become their own gradient in place. One chunk is kept, and the rest computed again."""
        hidden = s.config.hidden_size
        padded_rows, real_rows = s.vocabulary_rows
        rows = real_rows if s.is_cpu else padded_rows
        limit = CPU_CHUNK_BYTES if s.is_cpu else GPU_CHUNK_BYTES
        chunk = min(s.tokens, max(limit // (padded_rows * s.width), 1))
        logits, inputs = chunk * rows, s.tokens * hidden
        again = 1 - chunk / s.tokens
        passing = chunk * hidden * 4 + pieces.weight_gradient(s, rows * hidden)
        passing += (inputs + min(chunk, s.tokens - chunk) * rows) * s.width
        flops, sums = 2 * inputs * rows, pieces.exchanged(s, "tp", s.tp * 3 * s.tokens * 4)
        products = kernel((inputs + logits) * s.width, passing, flops, s.tokens * rows * s.width, calls=20)
        return chain(
            pieces.enter_tp(s, inputs * s.width),
            transfer(sums, scaled(total(sums, {FLOPS: flops}), again)),
            counted(products, 2 * inputs * real_rows),
        )
