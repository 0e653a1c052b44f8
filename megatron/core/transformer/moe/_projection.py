"""One projection of all of a rank's experts: as a stack, or with a parameter for each expert."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron.core._base import stack_rows
from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding, Split, StoredTensors
from megatron.core._initialization import InitMethod, add_parameter
from megatron.core.transformer.transformer_config import TransformerConfig


class Projection(ShardedModule):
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

    @property
    def stacks(self) -> dict[str, Tensor]:
        """Give the parameters as they are stored."""
        return {"weight": self.weight} if self.bias is None else {"weight": self.weight, "bias": self.bias}

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """Give the stacked weight and bias to compute with."""
        return self.weight, self.bias


class ProjectionByExpert(ShardedModule):
    """Keeps the stacks of `stacked`, but shows their rows as the parameters.

    They are its own `weight0`, `weight1` and so on, or else the `weight` of each of `holders`.
    """

    def __init__(self, stacked: Projection, holders: list[nn.Module] | None = None) -> None:
        super().__init__()
        self.stacks, self.holders = stacked.stacks, holders
        self._shardings = vars(stacked)["_shardings"]
        for name, stack in self.stacks.items():
            for (holder, attribute), row in zip(self._places(name), stack_rows.make_rows(stack), strict=True):
                vars(row).update(_attributes_of_a_row(stack))
                holder.register_parameter(attribute, row)

    def _places(self, name: str) -> list[tuple[nn.Module, str]]:
        if self.holders is not None:
            return [(holder, name) for holder in self.holders]
        return [(self, f"{name}{expert}") for expert in range(len(self.stacks[name]))]

    def _shown(self, name: str) -> list[Tensor]:
        return [getattr(holder, attribute) for holder, attribute in self._places(name)]

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """Give the stacked weight and bias to compute with."""
        return self._operand("weight"), self._operand("bias") if "bias" in self.stacks else None

    def _operand(self, name: str) -> Tensor:
        stack, rows = self.stacks[name], self._shown(name)
        is_compiling = torch.compiler.is_compiling()  # Compiled code cannot see addresses.
        if not hasattr(stack, "main_grad"):
            if is_compiling or not stack_rows.are_in_place(stack, rows):
                return torch.stack(rows)
            return stack_rows.through_rows(stack)
        if not is_compiling:
            _require_in_place(stack, rows)
        if any(row.requires_grad != rows[0].requires_grad for row in rows):
            raise UserError(
                "DistributedDataParallel trains a layer's experts as one stack, so it cannot freeze only "
                "some of them. Give them all the same requires_grad, or train without it."
            )
        if stack.requires_grad != rows[0].requires_grad:
            stack.requires_grad_(rows[0].requires_grad)
        return stack

    def stacks_in_place(self) -> list[str]:
        """Name the stacks that hold the values of the parameters."""
        return [
            name for name, stack in self.stacks.items() if stack_rows.are_in_place(stack, self._shown(name))
        ]

    def stacks_replaced(self) -> list[str]:
        """Name the stacks for whose rows other parameters have been put in."""
        stacks = self.stacks.items()
        return [name for name, stack in stacks if not stack_rows.are_its_rows(stack, self._shown(name))]

    def restack(self, name: str) -> None:
        """Bring parameters that were moved, cast or copied one by one into one stack again."""
        stack, rows = self.stacks[name], self._shown(name)
        with torch.no_grad():
            values = torch.stack(rows)
        if not hasattr(stack, "main_grad"):
            self.stacks[name] = stack = nn.Parameter(values)
        elif stack_rows.are_its_rows(stack, rows):
            stack.data = values
        else:
            raise UserError(
                "Experts' parameters were replaced under DistributedDataParallel; do that before."
            )
        stack_rows.adopt(stack, rows)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`deepcopy` gives each parameter memory of its own, and drops its attributes."""
        super().__setstate__(state)
        for name in [name for name, stack in self.stacks.items() if not stack_rows.rows_of(stack)]:
            self.restack(name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not isinstance(destination, StoredTensors):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        for name in self.stacks if destination.must_be_complete else self.stacks_in_place():
            stack, rows = self.stacks[name], self._shown(name)
            _require_in_place(stack, rows)
            destination[prefix + name] = stack.requires_grad_(any(row.requires_grad for row in rows))
            destination.stood_for.update(id(row) for row in rows)


def _require_in_place(stack: Tensor, rows: list[Tensor]) -> None:
    if not stack_rows.are_in_place(stack, rows):
        raise UserError(
            "An expert's parameter was replaced or given other memory, so it is no longer part of the stack "
            "that is reduced and saved. Write to it with copy_, and move or cast the whole model with to()."
        )


def _attributes_of_a_row(stack: Tensor) -> dict[str, Any]:
    """Give Megatron's attributes of one expert's parameter, which lacks the stack's first dimension."""
    attributes = {name: value for name, value in vars(stack).items() if not name.startswith("_")}
    if attributes["tensor_model_parallel"]:
        attributes["partition_dim"] -= 1
    return attributes
