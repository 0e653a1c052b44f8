"""A Mixture-of-Experts feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.core._base import phases
from megatron.core._kernels._experts_types import Assignments
from megatron.core._parallel import comm, transfers
from megatron.core._step.replicas import eagerly
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._costs.cost import Cost
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._moe_features import spare_slots
from megatron.core.transformer._recompute import selectively
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import _costs
from megatron.core.transformer.moe._any_router import route_with
from megatron.core.transformer.moe._experts import RoutedExperts
from megatron.core.transformer.moe._latent import LatentProjection, config_of_experts
from megatron.core.transformer.moe._own_parameters import sum_gradients_over_tp
from megatron.core.transformer.moe._router_class import place_router, router_spec
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.moe_utils import require_a_scale_in_fp16
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.moe.token_dispatcher import dispatcher_class
from megatron.core.transformer.spec_utils import ModuleSpec, build_part
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MoELayer", "MoESubmodules"]


@dataclass
class MoESubmodules:
    """Names the classes or specs from which a `MoELayer` builds its router and its experts."""

    experts: ModuleSpec | type = RoutedExperts
    shared_experts: ModuleSpec | type = SharedExpertMLP
    router: ModuleSpec | type = TopKRouter
    expert_names: str = "stacked"
    """Or "grouped" for `linear_fc1.weight0`, or "sequential" for `local_experts.0.linear_fc1.weight`."""


class MoELayer(MegatronModule):
    """Routes tokens to experts and mixes their results. It also works as a plain module in any model."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MoESubmodules | None = None,
        layer_number: int | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        self._require_groups(ep="expert_model_parallel_size", expt_tp="expert_tensor_parallel_size")
        submodules, groups = submodules or MoESubmodules(), self.pg_collection
        place = {"config": config, "pg_collection": groups, "layer_number": layer_number}
        self.layer_number = layer_number
        self.router = build_part(router_spec(config, submodules.router), **place)
        place_router(self.router, layer_number, groups)
        self.fc1_latent_proj = self.fc2_latent_proj = None
        if latent := config.moe_latent_size:
            hidden = config.hidden_size
            self.fc1_latent_proj = LatentProjection(hidden, latent, config.init_method, config)
            self.fc2_latent_proj = LatentProjection(latent, hidden, config.output_layer_init_method, config)
        self.experts = build_part(submodules.experts, **place | {"config": config_of_experts(config)})
        sum_gradients_over_tp(self.experts)
        self.shared_experts = None
        if config.moe_shared_expert_intermediate_size:
            self.shared_experts = build_part(
                submodules.shared_experts, gate=config.moe_shared_expert_gate, **place
            )
        self.num_local_experts = (config.num_moe_experts or 0) // comm.size(groups.ep)
        first_expert = comm.rank(groups.ep) * self.num_local_experts
        self.local_expert_indices = list(range(first_expert, first_expert + self.num_local_experts))
        has_our_experts = type(self.experts).forward is RoutedExperts.forward
        if has_our_experts and submodules.expert_names != "stacked":
            self.experts.name_each_expert(submodules.expert_names)
        self.spare_slots = spare_slots(config, comm.size(groups.ep)) if has_our_experts else 0
        if self.spare_slots:
            self.experts.add_replicas(self.spare_slots)
        places = self.num_local_experts + self.spare_slots  # To the dispatcher, a slot is one more expert.
        own_places = range(comm.rank(groups.ep) * places, (comm.rank(groups.ep) + 1) * places)
        self.token_dispatcher = dispatcher_class(config)(places, own_places, config, groups)
        self.on_routing: Callable[[Routing, Tensor | None], None] | None = None
        """Shown the choices that the experts get, and the padding mask [s, b], in every forward pass."""
        self.count_routing: Callable[[Routing, Tensor | None], None] | None = None
        """The same, for the trainer's own use."""
        self.count_ranks: Callable[[Tensor, Tensor | None], None] | None = None
        """With spare slots, it is shown the expert-parallel rank that serves each choice, or -1."""

    def set_layer_number(self, layer_number: int) -> None:
        """Say under which layer, counted from 1, the router reports."""
        self.layer_number = layer_number
        if isinstance(self.router, TopKRouter):
            self.router.set_layer_number(layer_number)

    def forward(self, hidden_states: Tensor, *, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """Mix each token's top-k experts: [s, b, h] to the same. `padding_mask` [b, s] marks padding."""
        # Without sequence parallelism the TP ranks hold the same tokens, so each routes its own slice.
        copies = None if self.config.sequence_parallel else self.pg_collection.tp
        length = len(hidden_states)
        if not self.training and (missing := -length % comm.size(copies)):  # A prompt has any length.
            longer, padding_mask = _lengthened(hidden_states, padding_mask, missing)
            return MoELayer.forward(self, longer, padding_mask=padding_mask)[0][:length], None
        hidden = transfers.split(hidden_states, copies)
        padding = None if padding_mask is None else transfers.split(padding_mask.t(), copies)
        with phases.phase("router"):
            routing = route_with(self.router, hidden, padding, self.config, self.pg_collection.tp_ep)
            if getattr(self.router, "losses", None) and not torch.compiler.is_compiling():
                require_a_scale_in_fp16(routing.probs, hidden)
            for observer in (self.count_routing, self.on_routing):
                if observer is not None:
                    observer(routing, padding)
        tokens = _projected(hidden.flatten(0, -2), self.fc1_latent_proj)
        with phases.phase("dispatch"):
            if self.spare_slots:
                routing = Routing(eagerly(self._places)(routing.experts, padding), routing.probs)
            finish = self.token_dispatcher(tokens, routing)
        shared = None
        if self.shared_experts is not None:
            shared = selectively(self.config, "shared_experts", self.shared_experts, hidden_states)
        with phases.phase("dispatch"):
            mixed = finish(self._timed_experts)
        mixed = _projected(mixed, self.fc2_latent_proj)
        with phases.phase("dispatch"):
            output = transfers.join(mixed.view(hidden.shape), copies)
        if shared is not None:
            output = output + shared
        return output, None

    def planned_cost(self, s: Scenario) -> Cost:
        return _costs.of_block(s, self.experts, self.shared_experts)

    miniature_settings = staticmethod(_costs.miniature_settings)

    def _places(self, expert_ids: Tensor, padding: Tensor | None) -> Tensor:
        places = self.experts.replicas.route(expert_ids)
        if self.count_ranks is not None:
            self.count_ranks(places // (self.num_local_experts + self.spare_slots), padding)
        return places

    def _timed_experts(self, tokens: Tensor, routing: Routing, assignments: Assignments) -> Tensor:
        phases.switch("experts")
        results = self.experts(tokens, routing, assignments)
        phases.in_backward("experts", results, tokens)
        phases.switch("combine")
        return results


def _lengthened(hidden: Tensor, padding_mask: Tensor | None, tokens: int) -> tuple[Tensor, Tensor]:
    """Add this many tokens of padding to each row."""
    length, rows, width = hidden.shape
    if padding_mask is None:
        padding_mask = hidden.new_zeros(rows, length, dtype=torch.bool)
    longer = torch.cat([hidden, hidden.new_zeros(tokens, rows, width)])
    return longer, torch.cat([padding_mask, padding_mask.new_ones(rows, tokens)], dim=1)


def _projected(tokens: Tensor, projection: LatentProjection | None) -> Tensor:
    return tokens if projection is None else projection(tokens)[0]
