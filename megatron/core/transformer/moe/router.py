"""The router: which experts each token goes to, and with what weights."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._base.errors import UserError
from megatron.core._base.journal import Sealed
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels._operator import no_result, operator
from megatron.core._kernels.linear import wide_linear
from megatron.core._kernels.router import SEQUENCE_BALANCE, load_sums, route
from megatron.core._kernels.sinkhorn import NEGLIGIBLE, balance
from megatron.core._kernels.top_k import top_k
from megatron.core._parallel import comm
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._features import as_list
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe._capacity import drop_beyond_capacity, fill_to_capacity
from megatron.core.transformer.moe._router_losses import RouterLosses, loss_coefficients
from megatron.core.transformer.moe._routing import NOWHERE, DensePair, Routing
from megatron.core.transformer.moe.moe_utils import get_capacity
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["TopKRouter"]

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


def _uses_sinkhorn(config: TransformerConfig) -> bool:
    return "sinkhorn" in as_list(config.moe_router_load_balancing_type)


def _metric_names(config: TransformerConfig) -> list[str]:
    """What each router reports for a training micro-batch."""
    return [*loss_coefficients(config), *("sinkhorn_rounds", "sinkhorn_residual") * _uses_sinkhorn(config)]


class TopKRouter(MegatronModule):
    """The ranks of `tp_cp` each hold part of the sequence; losses, Sinkhorn and capacity span all of it.

    After a training forward pass, `losses` has the auxiliary losses, detached and without their
    coefficients. Their gradient needs no help: it rides on that of the returned weights.
    """

    expert_bias: Tensor | None
    local_tokens_per_expert: Tensor | None

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
        layer_number: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if not config.num_moe_experts:
            raise UserError("A router needs experts; set num_moe_experts in the config.")
        self.num_experts, self.topk = config.num_moe_experts, config.moe_router_topk
        self.layer_number = layer_number
        self._reports_as = Sealed(layer_number or 1)
        matrix = Sharding((self.num_experts, config.hidden_size), partial_over=("tp",))
        self.weight = add_parameter(self, "weight", matrix, config.init_method, config, "router")
        self.bias = None
        if config.add_bias_linear:
            vector = Sharding((self.num_experts,), partial_over=("tp",))
            self.bias = add_parameter(self, "bias", vector, config.init_method, config, "router")
        zeros = torch.zeros(self.num_experts, dtype=torch.float32, device=self.weight.device)
        biased = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", zeros if biased else None)
        # Not a buffer, which torch's DistributedDataParallel would overwrite with that of rank 0.
        self.local_tokens_per_expert = torch.zeros_like(zeros, dtype=torch.int64) if biased else None
        self.losses: dict[str, Tensor] = {}
        self._losses = RouterLosses(config, self.pg_collection)
        if _uses_sinkhorn(config):
            self.sinkhorn_kernel = _kernel_cases.choose(config, _kernel_cases.sinkhorn(config))
        else:
            self.kernel = _kernel_cases.choose(config, _kernel_cases.router(config))
        self._jitter = TokenNoise("jitter", self.pg_collection, sequence_parallel=True)
        self._random_logits = TokenNoise("random_logits", self.pg_collection, sequence_parallel=True)

    def forward(
        self, input: Tensor, padding_mask: Tensor | None = None, *, compact: bool = False
    ) -> tuple[Tensor, Tensor]:
        """[s, b, h] to weights and a boolean map, both [s x b, E]. `padding_mask` [s, b] marks padding.

        With `compact` it returns the experts and their weights, both [s x b, k], and does not call `routing`.
        """
        if input.ndim == 2:
            input = input[:, None]
        if self.training and (eps := self.config.moe_input_jitter_eps):
            noise = rng.symmetric(self._jitter.key, *self._jitter.coordinates(input))
            input = input * (1 + eps * noise).to(input.dtype)
        logits = self.gating(input)
        if self.config.moe_router_force_load_balancing:
            noise = rng.normal(self._random_logits.key, *self._random_logits.coordinates(logits))
            logits = logits - logits.detach() + noise.to(logits.dtype)
        if compact:
            return self._route(logits, padding_mask)
        return self.routing(logits) if padding_mask is None else self.routing(logits, padding_mask)

    def gating(self, input: Tensor) -> Tensor:
        """The logits, [..., E]."""
        asked = _DTYPES.get(self.config.moe_router_dtype or "")
        dtype = torch.promote_types(asked, input.dtype) if asked else autocast_input(input).dtype
        return wide_linear(input, self.weight, self.bias, dtype)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What `forward` returns, from logits [s, b, E]."""
        routing = self._route(logits, padding_mask)
        routing_map, factor = routing.as_map(self.num_experts), self.config.moe_expert_capacity_factor
        if self.config.moe_pad_expert_input_to_capacity and factor is not None:
            capacity = get_capacity(routing.experts.numel(), self.num_experts, factor)
            routing_map = fill_to_capacity(routing_map, capacity)
        pair = routing.as_probs(self.num_experts).to(logits.dtype), routing_map
        return pair if torch.compiler.is_compiling() else DensePair.of(pair, routing)

    def end_step(self) -> None:
        """Call once per optimizer step, on every rank, as `finalize_model_grads` does.

        Moves the expert bias towards even load, and restarts the counts of `global_aux_loss`.
        """
        self._losses.end_step()
        if self.expert_bias is not None and self.local_tokens_per_expert is not None:
            counts = comm.all_reduce(self.local_tokens_per_expert, self.pg_collection.tp_dp_cp)
            direction = (counts.sum() - counts * self.num_experts).sign()
            self.expert_bias += direction.float() * self.config.moe_router_bias_update_rate
            counts.zero_()

    def _route(self, logits: Tensor, padding_mask: Tensor | None) -> Routing:
        """Choose, drop what is beyond the capacity, attach the losses, and count."""
        logits = logits[:, None] if logits.ndim == 2 else logits
        padding = None if padding_mask is None else padding_mask.flatten().bool().contiguous()
        losses = list(loss_coefficients(self.config)) if self.training else []
        kernel = self._kernel_for(logits)
        routing, sums = self._choose(logits, padding, losses, kernel)
        if (factor := self.config.moe_expert_capacity_factor) is not None:
            routing = self._drop(routing, logits, padding, factor)
        values: dict[str, Tensor] = {}
        if sums is not None:
            weights, values = self._losses(routing.probs, sums, kernel)
            routing = Routing(routing.experts, weights)
            self._report(values)
        self.losses = values
        if self.training and self.local_tokens_per_expert is not None:
            _count_choices(self.local_tokens_per_expert, routing.experts, padding, factor is not None)
        return routing

    def _kernel_for(self, logits: Tensor) -> str:
        if _uses_sinkhorn(self.config) or logits.dtype == torch.float64:
            return "torch"
        return self.kernel.name_for(self.weight if self.config.moe_router_dtype else logits)

    def _choose(
        self, logits: Tensor, padding: Tensor | None, losses: list[str], kernel: str
    ) -> tuple[Routing, Tensor | None]:
        """The first choices, and the sums that `losses` need."""
        if SEQUENCE_BALANCE not in losses:  # The others see the micro-batch as one sequence.
            logits = logits.flatten(0, 1)[:, None]
        if not _uses_sinkhorn(self.config):
            rule = _kernel_cases.routing_rule(self.config)
            experts, weights, sums = route(logits, self.expert_bias, padding, rule, losses, kernel)
            return Routing(experts, weights), sums
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        routing = self._sinkhorn(logits.flatten(0, 1), padding)
        score = self.config.moe_router_score_function
        return routing, load_sums(logits, routing.experts, padding, score, losses) if losses else None

    def _sinkhorn(self, logits: Tensor, padding: Tensor | None) -> Routing:
        scores = logits.detach()
        if self.training:
            group = self.pg_collection.tp_cp
            everyone = comm.all_gather(torch.cat([scores, _mask(padding, scores)[:, None]], dim=1), group)
            limits = self.config.moe_sinkhorn_tol, self.config.moe_sinkhorn_max_iters
            result = balance(
                everyone[:, :-1], *limits, everyone[:, -1] > 0, self.sinkhorn_kernel.name_for(self.weight)
            )
            scores = result.scores.narrow(0, comm.rank(group) * len(scores), len(scores))
            self._report({"sinkhorn_rounds": result.rounds, "sinkhorn_residual": result.residual})
        experts = top_k(scores, self.topk)
        if self.topk == 1:
            return Routing(experts, logits.gather(1, experts).sigmoid())
        floor = logits.detach().amax(-1, keepdim=True) + NEGLIGIBLE
        return Routing(experts, logits.clamp(min=floor).softmax(-1).gather(1, experts))

    def _drop(self, routing: Routing, logits: Tensor, padding: Tensor | None, factor: float) -> Routing:
        samples = torch.arange(logits.shape[1], device=logits.device)
        numbers = (self._jitter.positions(logits)[:, None] * len(samples) + samples).flatten()
        policy, group = self.config.moe_token_drop_policy, self.pg_collection.tp_cp
        is_padding = _mask(padding, numbers)
        return drop_beyond_capacity(routing, numbers, is_padding, self.num_experts, factor, policy, group)

    def _report(self, values: dict[str, Tensor]) -> None:
        metrics = microbatches.current().metrics
        for name, value in values.items():
            metrics[name, self._reports_as] = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The expert bias follows moves but not casts: half precision would lose its small updates."""
        exact = self.expert_bias
        super()._apply(fn, recurse)
        if exact is not None and self.expert_bias is not None and self.local_tokens_per_expert is not None:
            if self.expert_bias.dtype != exact.dtype:
                self.expert_bias = exact.to(self.expert_bias.device)
            if self.local_tokens_per_expert.device != self.expert_bias.device:
                self.local_tokens_per_expert = torch.zeros_like(self.expert_bias, dtype=torch.int64)
        return self


def _mask(padding: Tensor | None, tokens: Tensor) -> Tensor:
    return tokens.new_zeros(len(tokens), dtype=torch.bool) if padding is None else padding


@operator(no_result, mutates=("totals",))
def _count_choices(totals: Tensor, experts: Tensor, padding: Tensor | None, some_dropped: bool) -> None:
    """Add each expert's real tokens to `totals`. As an operator, it sees a recomputation of compiled code."""
    if microbatches.is_recomputing():
        return
    counted = totals.new_ones(()) if padding is None else (~padding[:, None]).long()
    if some_dropped:
        counted, experts = counted * (experts != NOWHERE), experts.clamp(min=0)
    totals.scatter_add_(0, experts.flatten(), counted.expand_as(experts).flatten())
