"""The router: which experts each token goes to, and with what weights."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core import _comm, _microbatch, _rng
from megatron.core._errors import UserError
from megatron.core._initialization import add_parameter
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.linear import wide_linear
from megatron.core._kernels.sinkhorn import NEGLIGIBLE, balance
from megatron.core._kernels.top_k import top_k
from megatron.core._sharding import Sharding
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._config_rules import as_list
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe._capacity import drop_beyond_capacity, fill_to_capacity
from megatron.core.transformer.moe._router_losses import RouterLosses, loss_coefficients
from megatron.core.transformer.moe._routing import RouterOutput, Routing
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler, get_capacity, group_limited_topk
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["TopKRouter"]

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).clamp(min=1e-30).sqrt(),
}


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
        self._jitter = TokenNoise("jitter", self.pg_collection, sequence_parallel=True)
        self._random_logits = TokenNoise("random_logits", self.pg_collection, sequence_parallel=True)

    def forward(self, input: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[s, b, h] to weights and a boolean map, both [s x b, E]. `padding_mask` [s, b] marks padding."""
        if input.ndim == 2:
            input = input[:, None]
        if self.training and (eps := self.config.moe_input_jitter_eps):
            noise = _rng.symmetric(self._jitter.key, *self._jitter.coordinates(input))
            input = input * (1 + eps * noise).to(input.dtype)
        logits = self.gating(input)
        if self.config.moe_router_force_load_balancing:
            noise = _rng.normal(self._random_logits.key, *self._random_logits.coordinates(logits))
            logits = logits - logits.detach() + noise.to(logits.dtype)
        return self.routing(logits) if padding_mask is None else self.routing(logits, padding_mask)

    def gating(self, input: Tensor) -> Tensor:
        """The logits, [..., E]."""
        asked = _DTYPES.get(self.config.moe_router_dtype or "")
        dtype = torch.promote_types(asked, input.dtype) if asked else autocast_input(input).dtype
        return wide_linear(input, self.weight, self.bias, dtype)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What `forward` returns, from logits [s, b, E]."""
        config, dtype = self.config, logits.dtype
        logits = logits.reshape(len(logits), 1, self.num_experts) if logits.ndim == 2 else logits
        logits = logits.to(torch.promote_types(dtype, torch.float32))
        tokens = logits.flatten(0, 1)
        padding = None if padding_mask is None else padding_mask.flatten().bool()
        first_choice = self._sinkhorn(tokens, padding) if _uses_sinkhorn(config) else self._top_k(tokens)
        factor = config.moe_expert_capacity_factor
        routing = first_choice if factor is None else self._drop(first_choice, logits, padding, factor)
        self.losses = {}
        if self.training and loss_coefficients(config):
            weights = self._with_losses(routing.probs, logits, first_choice.experts, padding)
            routing = Routing(routing.experts, weights)
        routing_map = routing.as_map(self.num_experts)
        if self.training and self.local_tokens_per_expert is not None and not _microbatch.is_recomputing():
            counted = routing_map if padding is None else routing_map & ~padding[:, None]
            self.local_tokens_per_expert += counted.sum(0)
        if config.moe_pad_expert_input_to_capacity and factor is not None:
            capacity = get_capacity(len(tokens) * self.topk, self.num_experts, factor)
            routing_map = fill_to_capacity(routing_map, capacity)
        return RouterOutput.make(routing.as_probs(self.num_experts).to(dtype), routing_map, routing)

    def end_step(self) -> None:
        """Call once per optimizer step, on every rank, as `finalize_model_grads` does.

        Moves the expert bias towards even load, and restarts the counts of `global_aux_loss`.
        """
        self._losses.end_step()
        if self.expert_bias is not None and self.local_tokens_per_expert is not None:
            counts = _comm.all_reduce(self.local_tokens_per_expert, self.pg_collection.tp_dp_cp)
            direction = (counts.sum() - counts * self.num_experts).sign()
            self.expert_bias += direction.float() * self.config.moe_router_bias_update_rate
            counts.zero_()

    def _top_k(self, logits: Tensor) -> Routing:
        config = self.config
        if config.moe_router_score_function == "softmax" and not config.moe_router_pre_softmax:
            experts = self._best(logits)
            probs = logits.gather(1, experts).softmax(-1)
        else:
            scores = _SCORES[config.moe_router_score_function](logits)
            experts = self._best(scores if self.expert_bias is None else scores + self.expert_bias)
            probs = scores.gather(1, experts)
            if config.moe_router_score_function != "softmax" and self.topk > 1:
                probs = _normalized(probs)
        factor = config.moe_router_topk_scaling_factor
        return Routing(experts, probs * factor if factor else probs)

    def _best(self, scores: Tensor) -> Tensor:
        groups, group_topk = self.config.moe_router_num_groups, self.config.moe_router_group_topk
        if groups and group_topk:
            sizes = self.topk, len(scores), self.num_experts, groups, group_topk
            return group_limited_topk(scores.detach(), *sizes, self.config.moe_router_group_score_topk)[1]
        return top_k(scores, self.topk)

    def _sinkhorn(self, logits: Tensor, padding: Tensor | None) -> Routing:
        scores = logits.detach()
        if self.training:
            group = self.pg_collection.tp_cp
            everyone = _comm.all_gather(torch.cat([scores, _mask(padding, scores)[:, None]], dim=1), group)
            limits = self.config.moe_sinkhorn_tol, self.config.moe_sinkhorn_max_iters
            result = balance(
                everyone[:, :-1], *limits, everyone[:, -1] > 0, self.sinkhorn_kernel.name_for(self.weight)
            )
            scores = result.scores.narrow(0, _comm.rank(group) * len(scores), len(scores))
            self._report({"sinkhorn_rounds": result.rounds, "sinkhorn_residual": result.residual})
        experts = top_k(scores, self.topk)
        if self.topk == 1:
            return Routing(experts, logits.gather(1, experts).sigmoid())
        floor = logits.detach().amax(-1, keepdim=True) + NEGLIGIBLE
        return Routing(experts, logits.clamp(min=floor).softmax(-1).gather(1, experts))

    def _drop(self, routing: Routing, logits: Tensor, padding: Tensor | None, factor: float) -> Routing:
        samples = torch.arange(logits.shape[1], device=logits.device)
        numbers = (self._jitter.positions(logits)[:, None] * len(samples) + samples).flatten()
        rule = self.num_experts, factor, self.config.moe_token_drop_policy, self.pg_collection.tp_cp
        return drop_beyond_capacity(routing, numbers, _mask(padding, numbers), *rule)

    def _with_losses(
        self, weights: Tensor, logits: Tensor, experts: Tensor, padding: Tensor | None
    ) -> Tensor:
        """`weights`, carrying the losses' gradient. Load is plain top-k's: no bias, groups or dropping."""
        config = self.config
        probs = _SCORES[config.moe_router_score_function](logits)
        if config.moe_router_score_function != "softmax":
            probs = _normalized(probs)
        if self.expert_bias is not None or config.moe_router_group_topk:
            experts = top_k(logits.flatten(0, 1), self.topk)
        shape = logits.shape[:2]
        padding = None if padding is None else padding.view(*shape, 1)
        losses, tokens = self._losses(logits, probs, experts.view(*shape, self.topk), padding)
        self.losses = {name: loss.detach() for name, loss in losses.items()}
        self._report(self.losses)
        total = torch.stack([coeff * losses[name] for name, coeff in loss_coefficients(config).items()]).sum()
        return MoEAuxLossAutoScaler.apply(
            weights, total * tokens if config.calculate_per_token_loss else total
        )

    def _report(self, values: dict[str, Tensor]) -> None:
        _microbatch.current().metrics.update(
            {(name, self.layer_number or 1): v for name, v in values.items()}
        )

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


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
