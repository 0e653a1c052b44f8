"""A Mixture-of-Experts feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron.core import _comm, _phases, _transfers
from megatron.core._kernels._experts_types import Assignments
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._kernel_cases import gathers_tokens
from megatron.core.transformer._recompute import selectively
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe._any_router import route_with
from megatron.core.transformer.moe._experts import RoutedExperts
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
)
from megatron.core.transformer.spec_utils import _build_part
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MoELayer", "MoESubmodules"]


@dataclass
class MoESubmodules:
    experts: Any = RoutedExperts
    shared_experts: Any = SharedExpertMLP
    router: Any = TopKRouter


class MoELayer(MegatronModule):
    """It also works as a plain module in any model, with no process group and ordinary gradients."""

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
        self.router = _build_part(submodules.router, **place)
        self.experts = _build_part(submodules.experts, **place)
        self.shared_experts = None
        if config.moe_shared_expert_intermediate_size:
            self.shared_experts = _build_part(
                submodules.shared_experts, gate=config.moe_shared_expert_gate, **place
            )
        self.num_local_experts = count = (config.num_moe_experts or 0) // _comm.size(groups.ep)
        self.local_expert_indices = [_comm.rank(groups.ep) * count + index for index in range(count)]
        gathers = gathers_tokens(config)
        dispatcher = MoEAllGatherTokenDispatcher if gathers else MoEAlltoAllTokenDispatcher
        self.token_dispatcher = dispatcher(count, self.local_expert_indices, config, groups)
        self.on_routing: Callable[[Routing, Tensor | None], None] | None = None
        """Shown the choices that the experts get, and the padding mask [s, b], in every forward pass."""
        self.count_routing: Callable[[Routing, Tensor | None], None] | None = None
        """The same, for the trainer's own use."""

    def forward(self, hidden_states: Tensor, *, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """Mix each token's top-k experts: [s, b, h] to the same. `padding_mask` [b, s] marks padding."""
        # Without sequence parallelism the TP ranks hold the same tokens, so each routes its own slice.
        copies = None if self.config.sequence_parallel else self.pg_collection.tp
        hidden = _transfers.split(hidden_states, copies)
        padding = None if padding_mask is None else _transfers.split(padding_mask.t(), copies)
        with _phases.phase("router"):
            routing = route_with(self.router, hidden, padding, self.config, self.pg_collection.tp_ep)
            for observer in (self.count_routing, self.on_routing):
                if observer is not None:
                    observer(routing, padding)
        with _phases.phase("dispatch"):
            finish = self.token_dispatcher(hidden.flatten(0, -2), routing)
        shared = None
        if self.shared_experts is not None:
            shared = selectively(self.config, "shared_experts", self.shared_experts, hidden_states)
        with _phases.phase("dispatch"):
            output = _transfers.join(finish(self._timed_experts).view(hidden.shape), copies)
        return output if shared is None else output + shared, None

    def _timed_experts(self, tokens: Tensor, routing: Routing, assignments: Assignments) -> Tensor:
        _phases.switch("experts")
        results = self.experts(tokens, routing, assignments)
        _phases.in_backward("experts", results, tokens)
        _phases.switch("combine")
        return results
