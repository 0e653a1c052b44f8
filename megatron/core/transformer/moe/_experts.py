"""This rank's routed experts, stacked in one tensor per projection."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding, Split
from megatron.core._initialization import InitMethod, add_parameter
from megatron.core._kernels._adapters.fp8 import Fp8Experts
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels._experts_types import Assignments, Layer
from megatron.core._kernels._proof.audit import Recording
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from megatron.core._parallel import comm
from megatron.core._step.replicas import Lent, Replicas, eagerly
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._costs.cost import (
    Cost,
)
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._moe_features import expert_channels
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import _costs
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.transformer_config import TransformerConfig


class _Projection(ShardedModule):
    """A weight [E, out, in] and perhaps a bias [E, out], with `width` split over expert-tensor ranks."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        by_expert: Split,
        width: Split,
        init: InitMethod,
        config: TransformerConfig,
    ) -> None:
        super().__init__()
        self.weight = add_parameter(
            self, "weight", Sharding(shape, (by_expert, width), is_expert=True), init, config, "experts"
        )
        if width.dim == 1:
            bias = Sharding(shape[:2], (by_expert, width), is_expert=True)
        else:
            bias = Sharding(shape[:2], (by_expert,), is_expert=True, partial_over=("expt_tp",))
        self.bias = add_parameter(self, "bias", bias, 0.0, config) if config.add_bias_linear else None


class RoutedExperts(MegatronModule):
    """The weights are [E/EP, f/ETP (twice that if gated), h] and [E/EP, h, f/ETP]."""

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        super().__init__(config, pg_collection)
        assert config.num_moe_experts
        ep, etp = pg_collection.ep, pg_collection.expt_tp
        experts, hidden, width = config.num_moe_experts, expert_channels(config), config.moe_ffn_hidden_size
        halves = 2 if config.gated_linear_unit else 1
        by_expert = Split("ep", 0, comm.rank(ep), comm.size(ep))
        rows = Split("expt_tp", 1, comm.rank(etp), comm.size(etp), halves)
        columns = Split("expt_tp", 2, comm.rank(etp), comm.size(etp))
        self.activation = config.mlp_activation
        self.linear_fc1 = _Projection(
            (experts, halves * width, hidden), by_expert, rows, config.init_method, config
        )
        self.linear_fc2 = _Projection(
            (experts, hidden, width), by_expert, columns, config.output_layer_init_method, config
        )
        local_experts, _, own_width = self.linear_fc2.weight.shape
        self.kernel = _kernel_cases.choose(config, _kernel_cases.experts(config, local_experts, own_width))
        self._turn_to_record: int | None = None
        self._recording: Recording | None = None
        self._run: Callable[..., Tensor] = routed_experts
        if config.fp8:
            self._run = Fp8Experts(config, self.linear_fc1.weight.shape, self.linear_fc2.weight.shape)
        self.replicas: Replicas | None = None

    def add_replicas(self, slots: int) -> None:
        """Take tokens for so many copies of other ranks' experts too, which are numbered after its own."""
        config, own_width = self.config, self.linear_fc2.weight.shape[2]
        assert config.num_moe_experts
        place = self.pg_collection, parallel_state.nodes()
        self.replicas = Replicas(config.num_moe_experts, slots, self._lend, config.moe_replica_price, *place)
        self.replica_kernel = _kernel_cases.choose(config, _kernel_cases.experts(config, slots, own_width))

    def forward(self, tokens: Tensor, routing: Routing, assignments: Assignments) -> Tensor:
        """Turn [T, h] into the weighted sum of this rank's experts. `routing` numbers them from 0."""
        tokens = autocast_input(tokens)
        if self.replicas is None:
            return self._own(tokens, routing, assignments)
        of_own = of_copies = assignments  # Their sum will do as a bound for each.
        if isinstance(assignments, list):
            local = self.replicas.local
            of_own, of_copies = sum(assignments[:local]), sum(assignments[local:])
        output = self._own(tokens, routing, of_own)
        # Being later, the copies' pass comes first in backward: before the owners' gradients count as done.
        return eagerly(self._add_copies)(output, tokens, routing, of_copies)

    def _own(self, tokens: Tensor, routing: Routing, assignments: Assignments) -> Tensor:
        first, second = self.linear_fc1, self.linear_fc2
        sharers = comm.size(self.pg_collection.expt_tp)
        output_bias: Tensor | None = second.bias
        if output_bias is not None and sharers > 1:  # Each of them adds it to a partial sum.
            output_bias = output_bias / sharers
        weights = ExpertWeights(first.weight, second.weight, first.bias, output_bias)
        ids, kernel = routing.experts, self.kernel.name_for(tokens)
        output = self._run(tokens, ids, routing.probs, weights, self.activation, kernel, assignments)
        if not torch.compiler.is_compiling() and self._turn_to_record is not None:
            layer = Layer(tokens, routing.probs, weights, self.activation)
            self._recording = Recording(layer, ids, output, self._turn_to_record)
            self._turn_to_record = None
        return output

    def _add_copies(self, own: Tensor, tokens: Tensor, routing: Routing, assignments: int | None) -> Tensor:
        assert self.replicas is not None
        copies = self.replicas.weights()
        if not copies:
            return own
        ids, kernel = routing.experts - self.replicas.local, self.replica_kernel.name_for(tokens)
        weights = ExpertWeights(*copies)
        output = routed_experts(tokens, ids, routing.probs, weights, self.activation, kernel, assignments)
        self.replicas.watch(output)
        return own + output

    def _lend(self) -> list[Lent]:
        """List the weights in the order of `ExpertWeights`."""
        first, second = self.linear_fc1, self.linear_fc2
        stacks = [Lent(first.weight), Lent(second.weight)]
        if first.bias is not None and second.bias is not None:
            stacks += [Lent(first.bias), Lent(second.bias, comm.size(self.pg_collection.expt_tp))]
        return stacks

    def planned_cost(self, s: Scenario) -> Cost:
        return _costs.of_experts(s)

    def record_next_pass(self, turn: int) -> None:
        self._turn_to_record = turn

    def audit(self) -> str | None:
        """Say how the recorded pass differs from the reference, if it does."""
        recording = self._recording
        self._recording = self._turn_to_record = None
        return None if recording is None else recording.problem()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Stacks the weights of each of Megatron's three expert implementations."""
        for key in [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]:
            del state_dict[key]
        for projection, legacy in (("linear_fc1", "weight1"), ("linear_fc2", "weight2")):
            if prefix + legacy in state_dict:
                experts, rows, columns = getattr(self, projection).weight.shape
                stacked = state_dict.pop(prefix + legacy).reshape(experts, columns, rows).mT
                state_dict[f"{prefix}{projection}.weight"] = stacked
            for name in (f"{projection}.weight", f"{projection}.bias"):
                for pattern in (f"local_experts.{{}}.{name}", f"{name}{{}}"):
                    keys = [
                        prefix + pattern.format(expert) for expert in range(self.config.num_moe_experts or 0)
                    ]
                    present = list(takewhile(state_dict.__contains__, keys))
                    if present:
                        state_dict[prefix + name] = torch.stack([state_dict.pop(key) for key in present])
        super()._load_from_state_dict(state_dict, prefix, *arguments)
