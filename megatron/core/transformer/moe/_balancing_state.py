"""What a router adds up during a step, and the buffers that it moves by that when the step ends."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding
from megatron.core._kernels._operator import no_result, operator
from megatron.core._parallel import comm
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._features import as_list, uses_sinkhorn
from megatron.core.transformer._moe_features import uses_quantiles
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import _quantiles, _sinkhorn_offsets
from megatron.core.transformer.moe._router_losses import RouterLosses
from megatron.core.transformer.moe._routing import NOWHERE
from megatron.core.transformer.moe.moe_utils import moved_bias
from megatron.core.transformer.transformer_config import TransformerConfig

OPTIONAL_BUFFERS = _sinkhorn_offsets.NAME, _quantiles.NAME
"""They start at zero if a checkpoint lacks them, and another type of balancing leaves them behind."""


class BalancingState(MegatronModule):
    """The base of `TopKRouter`.

    The step's totals are no buffers, which torch's DistributedDataParallel would overwrite with rank 0's.
    """

    expert_bias: Tensor | None
    sinkhorn_offsets: Tensor | None
    qb_beta: Tensor | None
    local_tokens_per_expert: Tensor | None

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection | None) -> None:
        super().__init__(config, pg_collection)
        if not config.num_moe_experts:
            raise UserError("A router needs experts; set num_moe_experts in the config.")
        self.num_experts = config.num_moe_experts
        for name in ("expert_bias", *OPTIONAL_BUFFERS):
            self.register_buffer(name, None)
        self.local_tokens_per_expert = None
        if config.moe_router_enable_expert_bias:
            self.expert_bias = self._zeros(torch.float32)
            self.local_tokens_per_expert = self._zeros(torch.int64)
        if uses_sinkhorn(config):
            self._add_optional_buffer(_sinkhorn_offsets.NAME)
        if uses_quantiles(config):
            self._add_optional_buffer(_quantiles.NAME)
        self._make_totals()
        self._losses = RouterLosses(config, self.pg_collection)
        self._version_in_step: tuple[int, int] | None = None
        """The weight's identity and version, from a step's first training pass until `end_step`."""

    def end_step(self) -> None:
        """Move the expert bias, `qb_beta` or the mean of Sinkhorn's offsets, and restart `global_aux_loss`.

        Call it once per optimizer step, on every rank, as `finalize_model_grads` does.
        """
        groups, config = self.pg_collection, self.config
        self._losses.end_step()
        self._version_in_step = None
        if self.sinkhorn_offsets is not None:
            _sinkhorn_offsets.end_step(self.sinkhorn_offsets, self._step_totals, groups.dp)
        if self.qb_beta is not None:
            _quantiles.end_step(
                self.qb_beta, self._step_totals, config.moe_router_quantile_balancing_ema, groups.dp
            )
        if self.expert_bias is not None and self.local_tokens_per_expert is not None:
            counts = comm.all_reduce(self.local_tokens_per_expert, groups.tp_dp_cp)
            self.expert_bias.copy_(moved_bias(self.expert_bias, counts, config.moe_router_bias_update_rate))
            counts.zero_()

    def forget_step(self) -> None:
        """Take back what the passes have added up since the last `end_step`. No buffer moves."""
        self._losses.end_step()
        self._version_in_step = None
        if self.sinkhorn_offsets is not None or self.qb_beta is not None:
            self._step_totals.zero_()
        if self.local_tokens_per_expert is not None:
            self.local_tokens_per_expert.zero_()

    def notice_a_step(self, weight: Tensor) -> None:
        """Before a pass, deal with an update of the router's `weight` that came without `end_step`."""
        now, earlier = (id(weight), weight._version), self._version_in_step
        if earlier is not None and earlier[0] == now[0] and earlier != now:
            has_moving_bias = self.expert_bias is not None and self.config.moe_router_bias_update_rate
            if has_moving_bias or self.qb_beta is not None:
                buffer = "expert bias" if has_moving_bias else _quantiles.NAME
                raise UserError(
                    f"The router's weights have changed, but its {buffer} never moves without end_step; "
                    "call layer.router.end_step() after each optimizer step."
                )
            self.end_step()
        if self.training and torch.is_grad_enabled() and self._counts_over_a_step:
            self._version_in_step = now

    @property
    def _counts_over_a_step(self) -> bool:
        buffers = self.expert_bias, self.sinkhorn_offsets, self.qb_beta
        is_global = "global_aux_loss" in as_list(self.config.moe_router_load_balancing_type)
        return is_global or any(buffer is not None for buffer in buffers)

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        device = hardware.for_new_weights(self.config.use_cpu_initialization)
        return torch.zeros(self.num_experts, dtype=dtype, device=device)

    def _add_optional_buffer(self, name: str) -> None:
        setattr(self, name, self._zeros(torch.promote_types(self.config.params_dtype, torch.float32)))
        vars(self).setdefault("_shardings", {})[name] = Sharding((self.num_experts,), is_optional=True)

    def _make_totals(self) -> None:
        if self.sinkhorn_offsets is not None:
            self._step_totals = self.sinkhorn_offsets.new_zeros(self.num_experts + 1)
        if self.qb_beta is not None:
            self._step_totals = self.qb_beta.new_zeros(2, self.num_experts)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._version_in_step = None
        super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the buffers in at least fp32, since half precision would lose their small updates."""
        earlier = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, exact in earlier.items():
            moved = getattr(self, name)
            if moved.dtype != exact.dtype and moved.is_floating_point():
                at_least_fp32 = torch.promote_types(moved.dtype, torch.float32)
                dtype = exact.dtype if name == "expert_bias" else at_least_fp32
                setattr(self, name, exact.to(moved.device, dtype))
        self._version_in_step = None
        self._make_totals()
        counts = self.local_tokens_per_expert
        if self.expert_bias is not None and counts is not None and counts.device != self.expert_bias.device:
            self.local_tokens_per_expert = torch.zeros_like(self.expert_bias, dtype=torch.int64)
        return self


@operator(no_result, mutates=("totals",))
def count_choices(totals: Tensor, experts: Tensor, padding: Tensor | None, some_dropped: bool) -> None:
    """Add each expert's real tokens to `totals`. As an operator, it sees a recomputation of compiled code."""
    if microbatches.is_recomputing():
        return
    counted = totals.new_ones(()) if padding is None else (~padding[:, None]).long()
    if some_dropped:
        counted, experts = counted * (experts != NOWHERE), experts.clamp(min=0)
    totals.scatter_add_(0, experts.flatten(), counted.expand_as(experts).flatten())
