"""Copies of hot experts on other ranks, which last for one step.

The plan comes from the last step's counts. A layer copies its weights in its first training pass. The copies
add up their gradients over all micro-batches, and `DistributedDataParallel` has them returned to the owners
before it reduces theirs. Nothing is copied in a layer that it does not wrap, nor in an evaluation.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm, weight_pass
from megatron.core._parallel.nodes import Nodes
from megatron.core._parallel.replica_plan import POSITIONS, Plan, choose_copies
from megatron.core._step.microbatches import is_recomputing
from megatron.core.process_groups_config import ProcessGroupCollection

T = TypeVar("T")
_RETURNS = "return_gradient"
"""The attribute that marks a parameter whose gradient other ranks may hold a part of."""


class Lent(NamedTuple):
    """A stack of this rank's experts. The experts compute with `parameter / divisor`."""

    parameter: Tensor
    divisor: int = 1


def return_gradient(parameter: Tensor) -> None:
    """Add to `main_grad` what the parameter's copies have added up, if it has any. It is a collective."""
    if collect := vars(parameter).get(_RETURNS):
        collect()


def eagerly(function: Callable[..., T]) -> Callable[..., T]:
    """Keep it out of compiled code, which would be specialised on state such as each step's plan."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def price_of_a_copy(is_cpu: bool, crosses_nodes: bool) -> int:
    """Count the tokens that an expert computes in the time of sending it out and its gradient back.

    A weight costs 6 FLOPs a token, and 6 or 8 bytes a copy. That gives these figures at 400 TFLOP/s with
    50 GB/s between nodes or 200 GB/s inside one, and at 50 GFLOP/s with 1 GB/s.
    """
    if is_cpu:
        return 64
    return 8000 if crosses_nodes else 2000


class Replicas(nn.Module):
    """The spare slots of one layer. All ranks of its expert-parallel group make the same calls.

    `lend` lists the layer's weights. `price` replaces `price_of_a_copy`.
    """

    def __init__(
        self,
        experts: int,
        slots: int,
        lend: Callable[[], list[Lent]],
        price: int | None,
        groups: ProcessGroupCollection,
        nodes: Nodes,
    ) -> None:
        super().__init__()
        self.experts, self.slots, self.lend = experts, slots, lend
        self.local = experts // comm.size(groups.ep)
        self._price, self._groups, self._nodes = price, groups, nodes
        self._stacks: list[Lent] = []
        self._counts: Tensor | None = None
        self._make_plans: Callable[[], None] | None = None
        self._plan: Plan | None = None
        self._destinations: Tensor | None = None
        self._weights: list[Tensor] = []
        self._are_current = False
        self._gradients: list[Tensor] = []
        self._owed: set[int] = set()

    def attach(self, counts: Tensor, make_plans: Callable[[], None]) -> None:
        """Start counting into `counts` [1 + experts], and copying."""
        self.release()
        self._stacks, self._counts, self._make_plans = self.lend(), counts, make_plans
        for index, stack in enumerate(self._stacks):
            vars(stack.parameter)[_RETURNS] = partial(self._return_gradient, index)

    def route(self, expert_ids: Tensor) -> Tensor:
        """Renumber choices [T, k] as `Plan` does, and send some of them to copies. -1 stays."""
        if self.training and self._counts is not None and not is_recomputing():
            places = expert_ids.flatten() + 1
            self._counts.scatter_add_(0, places, self._counts.new_ones(()).expand_as(places))
        if self._make_plans and self._is_in_a_step:
            self._make_plans()
            if self._destinations is not None:
                positions = torch.arange(len(expert_ids), device=expert_ids.device) % POSITIONS
                return self._destinations[expert_ids, positions[:, None]]
        return expert_ids + expert_ids.clamp(min=0) // self.local * self.slots

    def weights(self) -> list[Tensor]:
        """Return this rank's copies, as stacks of `slots`. There are none if it has no slot in use."""
        if self._plan is None or not self._is_in_a_step:
            return []
        if not self._are_current and not (self._weights and is_recomputing()):
            self._copy(self._plan)
        return self._weights if any(self._plan.borrowed_by(comm.rank(self._groups.ep))) else []

    def watch(self, output: Tensor) -> None:
        """Take note of what the copies have computed, so that its gradient cannot be lost."""
        if output.requires_grad:
            output.register_hook(partial(self._before_backward, self._plan))

    def plan(self, loads: Sequence[int]) -> None:
        """`loads` are those of all expert-parallel groups together."""
        groups, device = self._groups, self._stacks[0].parameter.device
        ranks, price = comm.size(groups.ep), self._price
        if price is None:
            price = price_of_a_copy(device.type == "cpu", any(self._nodes_of(groups.tp_ep)))
        if copies := choose_copies(loads, ranks, self.slots, price * comm.size(groups.expt_dp)):
            self._plan = Plan(loads, ranks, self.slots, copies)
            table = self._plan.destinations(comm.rank(groups.ep), self._nodes_of(groups.ep))
            self._destinations = hardware.upload(torch.from_numpy(table), device)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The plan stays, since a pass may be waiting for its backward. The weights may have changed."""
        self._are_current = False
        self._owed.clear()
        for gradient in self._gradients:
            gradient.zero_()

    def release(self) -> None:
        """End the step, and free the copies."""
        if self._owed:
            raise UserError(
                "Replicas of experts hold gradients that were never returned to their owners. Finish every "
                "backward pass before the gradients are reduced, or drop --moe-num-replica-experts."
            )
        self._plan = self._destinations = None
        self._weights, self._gradients, self._are_current = [], [], False

    def _nodes_of(self, group: comm.Group) -> Sequence[int]:
        return self._nodes.of_members(comm.members(group))

    @property
    def _is_in_a_step(self) -> bool:
        is_attached = _RETURNS in vars(self._stacks[0].parameter)  # That of a copied model is not.
        return is_attached and self.training and torch.is_grad_enabled()

    @torch.no_grad()
    def _copy(self, plan: Plan) -> None:
        group = self._groups.ep
        experts, lent = plan.lent_by(comm.rank(group))
        borrowed = plan.borrowed_by(comm.rank(group))
        arriving = []
        for parameter, _ in self._stacks:
            rows = torch.stack([parameter[expert] for expert in experts]) if experts else parameter[:0]
            arriving.append(comm.start_all_to_all(rows, lent, borrowed, group))
        slots = self.slots if any(borrowed) else 0
        self._weights = [
            _filled_up(pending.wait(), slots, stack.divisor).requires_grad_(stack.parameter.requires_grad)
            for pending, stack in zip(arriving, self._stacks, strict=True)
        ]
        self._gradients = self._gradients or [
            torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            for weight in self._weights
        ]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            vars(weight)["main_grad"] = gradient
        self._are_current = True

    def _before_backward(self, plan: Plan | None, _: Tensor) -> None:
        if plan is not self._plan:
            raise UserError(
                "A backward pass came after the finalize_model_grads of its forward pass's step, when that "
                "step's replicas of experts are gone. Run it before, or drop --moe-num-replica-experts."
            )
        self._owed = {index for index, stack in enumerate(self._stacks) if stack.parameter.requires_grad}

    @torch.no_grad()
    def _return_gradient(self, index: int) -> None:
        if self._plan is None or not self._gradients:
            return
        group = self._groups.ep
        parameter, divisor = self._stacks[index]
        experts, lent = self._plan.lent_by(comm.rank(group))
        borrowed = self._plan.borrowed_by(comm.rank(group))
        gradient, total = self._gradients[index], vars(parameter)["main_grad"]
        weight_pass.settle(gradient)
        weight_pass.settle(total)
        held = gradient[: sum(borrowed)]
        returned = comm.start_all_to_all(held, borrowed, lent, group).wait()
        for expert, addend in zip(experts, returned, strict=True):  # One by one, so in a fixed order.
            total[expert].add_(addend, alpha=1 / divisor)
        held.zero_()
        self._owed.discard(index)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._are_current = False
        super()._load_from_state_dict(*arguments)


def _filled_up(rows: Tensor, slots: int, divisor: int) -> Tensor:
    """Always as many experts, for which the kernel has been proved and compiled."""
    if len(rows) < slots:
        rows = torch.cat([rows, rows.new_zeros(slots - len(rows), *rows.shape[1:])])
    return rows if divisor == 1 else rows.div_(divisor)


class ChunkReplicas(nn.Module):
    """Counts and plans for all layers of a model chunk, with one collective and one host read a step."""

    loads: Tensor
    """Each layer's dropped choices and experts' tokens in the last step, over all ranks. A skipped step takes
    it back, like a router's buffers."""

    def __init__(self, model: nn.Module, groups: ProcessGroupCollection) -> None:
        super().__init__()
        self._groups, self._has_plans = groups, False
        layers = [module for module in model.modules() if isinstance(module, Replicas)]
        keys = {id(placed.tensor): placed.key for placed in placed_tensors(model)} if layers else {}
        self._layers = {
            keys[id(layer.lend()[0].parameter)]: layer
            for layer in layers
            if all(id(stack.parameter) in keys for stack in layer.lend())
        }
        if self._layers:
            self._sizes = [1 + layer.experts for layer in self._layers.values()]
            device = layers[0].lend()[0].parameter.device
            self._counts = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
            self.register_buffer("loads", torch.zeros_like(self._counts), persistent=False)
            for layer, counts in zip(self._layers.values(), self._counts.split(self._sizes), strict=True):
                layer.attach(counts, self._make_plans)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for layer in self._layers.values():
            layer.zero_grad()

    def end_step(self) -> None:
        """`finalize_model_grads` calls it, once the gradients have been returned and reduced."""
        if self._layers:
            self._release()
            self.loads.copy_(comm.all_reduce(self._counts, self._groups.tp_dp_cp))
            self._counts.zero_()

    def last_loads(self) -> dict[str, list[int]]:
        """Read all that the next plans depend on, by the key of each layer's first expert weight."""
        if not self._layers:
            return {}
        rows = self.loads.cpu().split(self._sizes)
        return {key: row[1:].tolist() for key, row in zip(self._layers, rows, strict=True)}

    def restore(self, loads: Mapping[str, Sequence[int]]) -> None:
        """Take the `last_loads` of any layout. A layer that they lack starts without copies."""
        if self._layers:
            self.zero_grad()
            self._release()
            rows = [[0, *loads.get(key, [0] * layer.experts)] for key, layer in self._layers.items()]
            self.loads.copy_(torch.tensor([count for row in rows for count in row], device="cpu"))

    def _make_plans(self) -> None:
        if not self._has_plans:
            self._has_plans = True
            for key, loads in self.last_loads().items():
                self._layers[key].plan(loads)

    def _release(self) -> None:
        self._has_plans = False
        for layer in self._layers.values():
            layer.release()
