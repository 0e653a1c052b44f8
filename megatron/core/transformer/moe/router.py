"""The router: which experts each token goes to, and with what weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from megatron.core._base import hardware, rng
from megatron.core._base.errors import UserError
from megatron.core._base.journal import Sealed
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter, seeded_by_place
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.linear import wide_linear
from megatron.core._kernels.router import SEQUENCE_BALANCE, load_sums, route, weights_of
from megatron.core._kernels.sinkhorn import NEGLIGIBLE, balance
from megatron.core._kernels.top_k import top_k
from megatron.core._step import microbatches
from megatron.core._step.replicas import eagerly
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases, _token_order
from megatron.core.transformer._features import uses_sinkhorn
from megatron.core.transformer._moe_features import balanced_choice, uses_quantiles
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer.moe import _own_parameters, _quantiles, _sinkhorn_offsets
from megatron.core.transformer.moe._balancing_state import BalancingState, count_choices
from megatron.core.transformer.moe._capacity import drop_beyond_capacity, fill_to_capacity
from megatron.core.transformer.moe._choice_checks import ChoiceGuard, Guard
from megatron.core.transformer.moe._router_losses import loss_coefficients
from megatron.core.transformer.moe._routing import DensePair, Routing
from megatron.core.transformer.moe._routing_pass import SINKHORN_METRICS, RoutingPass
from megatron.core.transformer.moe.moe_utils import get_capacity
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["Router", "TopKRouter"]

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


class TopKRouter(BalancingState):
    """Sends each token to k experts. A subclass overrides `choose`, and may have plain torch parameters.

    The ranks of `tp_cp` each hold part of the sequence; all balancing, and the capacity, span all of it.
    After a training forward pass, `losses` has the auxiliary losses, detached and without their
    coefficients, and `metrics` the other values for the log. The losses' gradient needs no help: it rides on
    that of the returned weights.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
        layer_number: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        self.topk = config.moe_router_topk
        self.router_replay = RouterReplay() if config.moe_enable_routing_replay else None
        self.set_layer_number(layer_number)
        matrix = Sharding((self.num_experts, config.hidden_size), partial_over=("tp",))
        self.weight = add_parameter(self, "weight", matrix, config.init_method, config, "router")
        self.bias = None
        if config.add_bias_linear:
            vector = Sharding((self.num_experts,), partial_over=("tp",))
            self.bias = add_parameter(self, "bias", vector, config.init_method, config, "router")
        self.losses: dict[str, Tensor] = {}
        self.metrics: dict[str, Tensor] = {}
        if uses_sinkhorn(config):
            self.sinkhorn_kernel = _kernel_cases.choose(config, _kernel_cases.sinkhorn(config))
        elif not uses_quantiles(config):
            self.kernel = _kernel_cases.choose(config, _kernel_cases.router(config))
        self._jitter = TokenNoise("jitter", self.pg_collection, sequence_parallel=True)
        self._random_logits = TokenNoise("random_logits", self.pg_collection, sequence_parallel=True)
        self._pass: RoutingPass | None = None
        self.is_rerouted = False
        """Whether a hook has changed what it returned."""
        self._class_name = owner = type(self).__name__
        self._choice_guard = ChoiceGuard(owner, self.num_experts, self.topk)
        self._loss_guard = Guard([f"{owner}.add_loss got values that are not finite; a loss must be finite."])

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Make the parameters that a subclass creates start, move and get their gradients as ours do."""
        super().__init_subclass__(**keywords)
        construct = cls.__init__

        @wraps(construct)
        def construct_and_adopt(self: TopKRouter, *arguments: Any, **keywords: Any) -> None:
            if type(self) is not cls:  # A further subclass is calling, and does this for all of them.
                construct(self, *arguments, **keywords)
                return
            with seeded_by_place("own router"):
                construct(self, *arguments, **keywords)
            if "_pass" not in vars(self):
                raise UserError(f"{cls.__name__}.__init__ must call super().__init__(config, **place).")
            self.to(hardware.for_new_weights(self.config.use_cpu_initialization), self.config.params_dtype)
            _own_parameters.sum_gradients_over_tp(self)

        cls.__init__ = construct_and_adopt  # type: ignore[method-assign]

    def set_layer_number(self, layer_number: int | None) -> None:
        """Say under which layer, counted from 1, the losses and metrics are reported."""
        self.layer_number = layer_number
        self._reports_as = Sealed(layer_number or 1)
        if self.router_replay is not None:
            self.router_replay.layer_number = layer_number

    def gating(self, input: Tensor) -> Tensor:
        """Compute the logits [s, b, E] of `input` [s, b, h]."""
        asked = _DTYPES.get(self.config.moe_router_dtype or "")
        dtype = torch.promote_types(asked, input.dtype) if asked else autocast_input(input).dtype
        return wide_linear(input, self.weight, self.bias, dtype)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights, both [T, k].

        `logits` [T, E] are those of this rank's tokens, in at least fp32.
        """
        if uses_sinkhorn(self.config):
            return self._choose_by_sinkhorn(logits)
        if self.qb_beta is not None:
            return self._choose_by_quantiles(logits, self.qb_beta)
        rule = _kernel_cases.routing_rule(self.config)
        experts, weights, _ = route(
            logits[:, None], self.expert_bias, None, rule, [], self._kernel_for(logits)
        )
        replayed = self.replayed(experts)
        return replayed, weights if replayed is experts else weights_of(logits, replayed, rule)

    def replayed(self, experts: Tensor) -> Tensor:
        """Return the experts [T, k] that router replay prescribes for this pass, or else `experts`."""
        return experts if self._pass is None else self._pass.replayed_for(experts)

    def add_loss(self, name: str, per_token_values: Tensor, coefficient: Tensor | float = 1.0) -> None:
        """In training, minimise `coefficient` times the micro-batch's mean of the values [T], and log it."""
        if self.training and self._pass is not None:
            self._pass.add_loss(name, per_token_values, coefficient)

    def add_metric(self, name: str, values: Tensor | float) -> None:
        """In training, log the micro-batch's mean of `values`, which are [T] or a single one."""
        if self.training and self._pass is not None:
            self._pass.add_metric(name, values)

    def all_tokens(self, values: Tensor) -> Tensor:
        """Gather `values` [T, ...] of the whole micro-batch, differentiably and in one process's order."""
        batch_size = 1 if self._pass is None else self._pass.batch_size
        return _token_order.all_tokens(values, self.pg_collection.tp_cp, self.pg_collection.cp, batch_size)

    def own_tokens(self, values: Tensor) -> Tensor:
        """Pick this rank's T rows out of `values`, which are in the order of `all_tokens`."""
        batch_size = 1 if self._pass is None else self._pass.batch_size
        return _token_order.own_tokens(values, self.pg_collection.tp, self.pg_collection.cp, batch_size)

    def is_padding(self, logits: Tensor) -> Tensor:
        """Mark the rows of `logits` [T, E] that the padding mask covers, as [T]."""
        if self._pass is None or self._pass.padding is None:
            return logits.new_zeros(len(logits), dtype=torch.bool)
        return self._pass.padding

    def check_choices(self) -> None:
        """Raise if `choose` or `add_loss` has broken a rule. On a GPU, that may be why a loss is NaN."""
        self._choice_guard.check()
        self._loss_guard.check()

    def forward(
        self, input: Tensor, padding_mask: Tensor | None = None, *, compact: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Turn [s, b, h] into weights and a boolean map, both [T, E]. `padding_mask` [s, b] marks padding.

        With `compact` it returns the experts and their weights, both [T, k], and does not call `routing`.
        """
        if input.ndim == 2:
            input = input[:, None]
        if not torch.compiler.is_compiling():
            self.notice_a_step(self.weight)
        with self.routing_pass(input, padding_mask) as current:
            logits = self._noisy_logits(input)
            if compact:
                return self._route(logits, current)
            pair = self.routing(logits) if padding_mask is None else self.routing(logits, padding_mask)
            if current.added:
                return self.with_added_losses(pair[0], current), pair[1]
            return pair

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute what `forward` returns from logits [s, b, E]."""
        if logits.ndim == 2:
            logits = logits[:, None]
        with self.routing_pass(logits, padding_mask) as current:
            routing = self._route(logits, current)
        routing_map, factor = routing.as_map(self.num_experts), self.config.moe_expert_capacity_factor
        if self.config.moe_pad_expert_input_to_capacity and factor is not None:
            capacity = get_capacity(routing.experts.numel(), self.num_experts, factor)
            routing_map = fill_to_capacity(routing_map, capacity)
        pair = routing.as_probs(self.num_experts).to(logits.dtype), routing_map
        return pair if torch.compiler.is_compiling() else DensePair.of(pair, routing)

    @contextmanager
    def routing_pass(self, tokens: Tensor, padding_mask: Tensor | None) -> Iterator[RoutingPass]:
        """Begin a pass over `tokens` [s, b, channels], or join the one that a caller has begun."""
        outer = self._pass
        if outer is None:
            current = RoutingPass(self._class_name, tokens, padding_mask)
            self.losses, self.metrics = current.losses, current.metrics
        else:
            current = outer
            current.see(tokens, padding_mask)
        self._pass = current
        try:
            yield current
        finally:
            self._pass = outer

    def with_added_losses(self, weights: Tensor, current: RoutingPass) -> Tensor:
        """Report the pass so far, and return `weights` with the gradient of what `add_loss` was given."""
        if current.added:
            per_token_loss = self.config.calculate_per_token_loss
            weights = current.settle(weights, self.pg_collection.tp_cp, self._loss_guard, per_token_loss)
        reported = microbatches.current().metrics
        for values in (current.metrics, current.losses):
            for name, value in values.items():
                reported[name, self._reports_as] = value
        return weights

    def _noisy_logits(self, input: Tensor) -> Tensor:
        """Call `gating`, with the jitter before it and the random logits of benchmarks after it."""
        if self.training and (eps := self.config.moe_input_jitter_eps):
            samples, positions, channels = self._jitter.coordinates(input)
            noise = rng.symmetric(self._jitter.key, samples, positions, channels)
            input = input * (1 + eps * noise).to(input.dtype)
        logits = self.gating(input)
        if self.config.moe_router_force_load_balancing:
            samples, positions, channels = self._random_logits.coordinates(logits)
            noise = rng.normal(self._random_logits.key, samples, positions, channels)
            logits = logits - logits.detach() + noise.to(logits.dtype)
        return logits

    def _route(self, logits: Tensor, current: RoutingPass) -> Routing:
        """Choose, drop what is beyond the capacity, attach the losses, and count."""
        if logits.ndim == 2:  # An override of `gating` may have flattened them.
            logits = logits.unflatten(0, (-1, current.batch_size))
        current.see(logits, None)
        losses = list(loss_coefficients(self.config)) if self.training else []
        # Only the sequence loss needs the sequences apart. The others see the micro-batch as one.
        by_sequence = logits if SEQUENCE_BALANCE in losses else logits.flatten(0, 1)[:, None]
        if self.router_replay is not None:
            find_experts = eagerly(self.router_replay.replayed_experts)
            current.replayed = find_experts(logits.detach().flatten(0, 1), self.topk, current.padding)
        if self._has_own_choose() or balanced_choice(self.config) or current.replayed is not None:
            kernel = "torch"
            routing, sums = self._call_choose(by_sequence, current, losses)
        else:  # The same choices as `choose` makes, in one kernel with the sums.
            kernel, rule = self._kernel_for(logits), _kernel_cases.routing_rule(self.config)
            experts, weights, sums = route(
                by_sequence, self.expert_bias, current.padding, rule, losses, kernel
            )
            routing = Routing(experts, weights)
        if self.router_replay is not None:
            eagerly(self.router_replay.notice_choice)(routing.experts)
        factor = self.config.moe_expert_capacity_factor
        if factor is not None:
            routing = self._drop(routing, logits, factor)
        weights = routing.probs
        if sums is not None:
            weights, values = self._losses(weights, sums, kernel)
            current.losses.update(values)
        if self.training and self.local_tokens_per_expert is not None:
            count_choices(self.local_tokens_per_expert, routing.experts, current.padding, factor is not None)
        current.is_balanced = True
        return Routing(routing.experts, self.with_added_losses(weights, current))

    def _has_own_choose(self) -> bool:
        return type(self).choose is not _OUR_CHOOSE or "choose" in vars(self)

    def _kernel_for(self, logits: Tensor) -> str:
        if logits.dtype == torch.float64:
            return "torch"
        return self.kernel.name_for(self.weight if self.config.moe_router_dtype else logits)

    def _call_choose(
        self, logits: Tensor, current: RoutingPass, losses: list[str]
    ) -> tuple[Routing, Tensor | None]:
        """Return the choices for `logits` [s, b, E], and the sums that `losses` need."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        by_token = logits.flatten(0, 1)
        if self._has_own_choose():
            with _own_parameters.parameters_as(self, logits.dtype):
                result = self.choose(by_token)
            routing = self._choice_guard.checked(result, by_token)
            current.require_replayed(routing.experts)
        else:
            experts, weights = self.choose(by_token)
            routing = Routing(experts, weights)
        kind = balanced_choice(self.config)
        if self.training and kind and not current.has_balanced_choice:
            raise UserError(
                f"{self._class_name}.choose bypasses --moe-router-load-balancing-type {kind}; "
                "call super().choose(logits), or drop the flag."
            )
        if not losses:
            return routing, None
        score = self.config.moe_router_score_function
        load = routing.experts
        if current.replayed is not None and not self._has_own_choose():
            load = top_k(by_token, self.topk)  # As without replay, the losses count the plain top k.
        return routing, load_sums(logits, load, current.padding, score, losses)

    def _choose_by_sinkhorn(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.detach()
        if self.training:
            whole, padding = self._gather_with_padding(scores)
            result = balance(
                whole,
                tol=self.config.moe_sinkhorn_tol,
                max_iters=self.config.moe_sinkhorn_max_iters,
                padding=padding,
                kernel=self.sinkhorn_kernel.name_for(self.weight),
            )
            scores = self.own_tokens(result.scores)
            _sinkhorn_offsets.add_offsets(self._step_totals, result.offsets)
            if self._pass is not None:
                rounds, residual = SINKHORN_METRICS
                self._pass.metrics.update({rounds: result.rounds, residual: result.residual})
                self._pass.has_balanced_choice = True
        elif self.sinkhorn_offsets is not None:
            scores = scores + self.sinkhorn_offsets
        experts = self.replayed(top_k(scores, self.topk))
        if self.topk == 1:
            return experts, logits.gather(1, experts).sigmoid()
        floor = logits.detach().amax(-1, keepdim=True) + NEGLIGIBLE
        return experts, logits.clamp(min=floor).softmax(-1).gather(1, experts)

    def _choose_by_quantiles(self, logits: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.detach() - beta
        best = top_k(scores, self.topk + 1)
        experts, runner_up = self.replayed(best[:, :-1].contiguous()), best[:, -1:]
        if self.training:
            margins, padding = self._gather_with_padding(logits.detach() - scores.gather(1, runner_up))
            _quantiles.add_quantiles(self._step_totals, margins, padding, self.topk)
            if self._pass is not None:
                self._pass.has_balanced_choice = True
        return experts, weights_of(logits, experts, _kernel_cases.routing_rule(self.config))

    def _gather_with_padding(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Gather `values` [T, E] and the marks of their padding, in one collective."""
        whole = self.all_tokens(torch.cat([values, self.is_padding(values)[:, None]], dim=1))
        return whole[:, :-1], whole[:, -1] > 0

    def _drop(self, routing: Routing, logits: Tensor, factor: float) -> Routing:
        samples = torch.arange(logits.shape[1], device=logits.device)
        numbers = (self._jitter.positions(logits)[:, None] * len(samples) + samples).flatten()
        policy, group = self.config.moe_token_drop_policy, self.pg_collection.tp_cp
        is_padding = self.is_padding(routing.probs)
        return drop_beyond_capacity(routing, numbers, is_padding, self.num_experts, factor, policy, group)


_OUR_CHOOSE = TopKRouter.choose
Router = TopKRouter
"""Megatron's name for the base class of routers."""
