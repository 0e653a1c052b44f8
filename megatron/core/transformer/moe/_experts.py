"""This rank's routed experts, stacked in one tensor per projection."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Split
from megatron.core._kernels._adapters.fp8 import Fp8Experts
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels._experts_types import Assignments, Layer
from megatron.core._kernels._proof.audit import Recording
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from megatron.core._parallel import comm
from megatron.core._step.replicas import Lent, Replicas, eagerly
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._costs.cost import Cost
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._moe_features import expert_channels
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import _costs
from megatron.core.transformer.moe._projection import Projection, ProjectionByExpert
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.transformer_config import TransformerConfig

_PROJECTIONS = ("linear_fc1", "linear_fc2")
_KEYS_OF_AN_EXPERT = {
    "grouped": "{projection}.{name}{expert}",
    "sequential": "local_experts.{expert}.{projection}.{name}",
}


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
        self.linear_fc1: Any = Projection(
            (experts, halves * width, hidden), by_expert, rows, config.init_method, config
        )
        self.linear_fc2: Any = Projection(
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
        self._names = "stacked"

    def name_each_expert(self, names: str) -> None:
        """Show a parameter for each expert, with Megatron's "grouped" or "sequential" names."""
        if names not in _KEYS_OF_AN_EXPERT:
            raise UserError(f"expert_names is {names!r}; give 'stacked', 'grouped' or 'sequential'.")
        self._names = names
        if names == "sequential":
            self.local_experts = nn.ModuleList(
                nn.ModuleDict({projection: ShardedModule() for projection in _PROJECTIONS})
                for _ in range(len(self.linear_fc1.weight))
            )
        for projection in _PROJECTIONS:
            by_expert = ProjectionByExpert(getattr(self, projection), self._holders(projection))
            setattr(self, projection, by_expert)
        self.register_load_state_dict_post_hook(_restack_assigned)

    def _holders(self, projection: str) -> list[nn.Module] | None:
        if self._names != "sequential":
            return None
        return [getattr(expert, projection) for expert in self.local_experts]

    def add_replicas(self, slots: int) -> None:
        """Take tokens for so many copies of other ranks' experts too, which are numbered after its own."""
        config, own_width = self.config, self.linear_fc2.stacks["weight"].shape[2]
        assert config.num_moe_experts
        price, nodes = config.moe_replica_price, parallel_state.nodes()
        self.replicas = Replicas(config.num_moe_experts, slots, self._lend, price, self.pg_collection, nodes)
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
        if self._names == "sequential":
            self._require_the_same_holders()
        first, first_bias = self.linear_fc1.operands()
        second, output_bias = self.linear_fc2.operands()
        sharers = comm.size(self.pg_collection.expt_tp)
        if output_bias is not None and sharers > 1:  # Each of them adds it to a partial sum.
            output_bias = output_bias / sharers
        weights = ExpertWeights(first, second, first_bias, output_bias)
        ids, kernel = routing.experts, self.kernel.name_for(tokens)
        output = self._run(tokens, ids, routing.probs, weights, self.activation, kernel, assignments)
        if not torch.compiler.is_compiling() and self._turn_to_record is not None:
            layer = Layer(tokens, routing.probs, weights, self.activation)
            self._recording = Recording(layer, ids, output, self._turn_to_record)
            self._turn_to_record = None
        return output

    def _require_the_same_holders(self) -> None:
        if any(getattr(self, name).holders != self._holders(name) for name in _PROJECTIONS):
            raise UserError(
                "A module in local_experts was replaced, but those only hold weights and are never called. "
                "For experts of your own, subclass Experts."
            )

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
        first, second = self.linear_fc1.stacks, self.linear_fc2.stacks
        stacks = [Lent(first["weight"]), Lent(second["weight"])]
        if "bias" in first:
            stacks += [Lent(first["bias"]), Lent(second["bias"], comm.size(self.pg_collection.expt_tp))]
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch moves and casts each expert's parameters, which then have to be stacked again."""
        parts = [part for part in self.children() if isinstance(part, ProjectionByExpert)]
        were_in_place = [(part, name) for part in parts for name in part.stacks_in_place()]
        super()._apply(fn, recurse)
        for part, name in were_in_place:
            if name not in part.stacks_in_place():
                part.restack(name)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Take stacks, or the weights of any of Megatron's three expert implementations."""
        for key in [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]:
            del state_dict[key]
        for projection, legacy in zip(_PROJECTIONS, ("weight1", "weight2"), strict=True):
            stacks = getattr(self, projection).stacks
            if prefix + legacy in state_dict:
                experts, rows, columns = stacks["weight"].shape
                stacked = state_dict.pop(prefix + legacy).reshape(experts, columns, rows).mT
                state_dict[f"{prefix}{projection}.weight"] = stacked
            for name in stacks:
                self._rename(state_dict, prefix, projection, name)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _rename(self, state_dict: dict[str, Any], prefix: str, projection: str, name: str) -> None:
        """Bring one stack's entries into the form that this module shows."""
        part, stack_key = getattr(self, projection), f"{prefix}{projection}.{name}"
        shape, all_experts = part.stacks[name].shape, range(self.config.num_moe_experts or 0)
        keys = {
            names: [prefix + key.format(projection=projection, name=name, expert=e) for e in all_experts]
            for names, key in _KEYS_OF_AN_EXPERT.items()
        }
        for names, candidates in keys.items():
            given = {e: state_dict[key] for e, key in enumerate(candidates) if key in state_dict}
            are_this_ranks = all(e < shape[0] and row.shape == shape[1:] for e, row in given.items())
            present = list(takewhile(state_dict.__contains__, candidates))
            if present and not (names == self._names and are_this_ranks):
                state_dict[stack_key] = torch.stack([state_dict.pop(key) for key in present])
        if self._names == "stacked" or stack_key not in state_dict:
            return
        stack, sharding = state_dict.pop(stack_key), vars(part)["_shardings"][name]
        if stack.shape != shape and not sharding.is_whole(stack):
            raise UserError(
                f"{stack_key} is given with the shape {tuple(stack.shape)}. Give this rank's {tuple(shape)}, "
                f"or the whole {sharding.shape}."
            )
        own = stack if stack.shape == shape else sharding.local_part(stack)
        state_dict.update(zip(keys[self._names], own.detach(), strict=False))


def _restack_assigned(experts: RoutedExperts, _: Any) -> None:
    """`load_state_dict(assign=True)` puts in parameters of its own."""
    for part in experts.linear_fc1, experts.linear_fc2:
        for name in part.stacks_replaced():
            part.restack(name)
