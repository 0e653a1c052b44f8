"""Shows a user's attention whole sequences, where the layout gives each rank only a part of them.

Every rank then computes the attention of all tokens and keeps its own. That is slow, but the same model.
"""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm, transfers
from megatron.core._parallel.comm import Group
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import _token_order
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_config import TransformerConfig


def show_to(layer: nn.Module, groups: ProcessGroupCollection, config: TransformerConfig) -> None:
    """Gather tokens for the attention of `layer`, over each axis that it does not gather over itself."""
    part = getattr(layer, "self_attention", layer)
    if any(getattr(module, "gathers_its_sequence", False) for module in part.modules()):
        return
    for core in part.modules():
        if isinstance(core, DotProductAttention) and type(core).forward is not DotProductAttention.forward:
            # It may or may not call the forward that gathers, so that one is told of no other rank.
            core.pg_collection = copy.copy(groups)
            core.pg_collection.cp = None
            _Gatherer(cp=groups.cp, tp=None, part_spans_tp=False).wrap(core)
            _warn_of_gathering(core, groups, config)
            _put_window_into_mask(core, config, ranks=1)
    tp = groups.tp if config.sequence_parallel else None
    spans_tp = comm.size(tp) == 1 or _holds(part, ColumnParallelLinear)
    spans_cp = comm.size(groups.cp) == 1 or _holds(part, DotProductAttention)
    has_core = spans_tp and "core_attention" in getattr(part, "parts_that_see_own_heads", ())
    attention = part.get_submodule("core_attention") if has_core else part
    if not (spans_tp and spans_cp):
        if part is layer:
            raise UserError(
                f"{type(layer).__name__} would see only part of each sequence in this layout. Make its "
                "attention the attribute self_attention; or gather the tokens in it, and set "
                "gathers_its_sequence = True."
            )
        gatherer = _Gatherer(
            cp=None if spans_cp else groups.cp, tp=None if has_core else tp, part_spans_tp=spans_tp
        )
        gatherer.wrap(attention)
    if not spans_cp:
        _warn_of_gathering(attention, groups, config)
    if not _holds(part, DotProductAttention):
        sees_a_slice = spans_tp and not has_core
        _put_window_into_mask(attention, config, ranks=comm.size(tp) if sees_a_slice else 1)


def _warn_of_gathering(part: nn.Module, groups: ProcessGroupCollection, config: TransformerConfig) -> None:
    if comm.size(groups.cp) > 1 and comm.rank(groups.tp_dp_cp) == 0:
        warnings.warn(
            f"--cp-comm-type does not apply to {type(part).__name__}, which has a forward of its own: each "
            f"of the {config.context_parallel_size} context-parallel ranks gives it whole sequences.",
            stacklevel=1,
        )


def _put_window_into_mask(attention: nn.Module, config: TransformerConfig, ranks: int) -> None:
    """Give `attention` the window as a mask. Its input has one of `ranks` slices of the sequence."""
    if config.window_size is None or (left := config.window_size[0]) < 0:
        return

    def narrow(_: nn.Module, inputs: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        is_named = "attention_mask" in keywords
        mask = keywords["attention_mask"] if is_named else inputs[-1]
        positions = torch.arange(len(inputs[0]) * ranks, device=inputs[0].device)
        distance = (positions[:, None] - positions)[None, None]
        hidden = (distance > left) | (distance < 0 if mask is None else mask)
        if is_named:
            return inputs, keywords | {"attention_mask": hidden}
        return (*inputs[:-1], hidden), keywords

    attention.register_forward_pre_hook(narrow, with_kwargs=True)


def _holds(part: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in part.modules())


@dataclass(frozen=True)
class _Gatherer:
    """Hooks into a part, to gather its inputs from the ranks and to keep this rank's tokens of its output."""

    cp: Group
    tp: Group
    """None unless the part's input is split over it."""
    part_spans_tp: bool
    """The part takes and returns this TP rank's slice of the sequence."""

    def wrap(self, part: nn.Module) -> None:
        part.register_forward_pre_hook(self._gather, with_kwargs=True)
        part.register_forward_hook(self._keep_own)

    def _gather(self, _: nn.Module, inputs: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        hidden = self._across_cp(transfers.all_gather(inputs[0], self.tp))
        if self.part_spans_tp:
            hidden = _token_order.own_tokens(hidden, self.tp, None)
        # The other inputs, such as keys, masks and rotary angles, are never split over TP.
        others, keywords = tree_map_only(Tensor, self._across_cp, (inputs[1:], keywords))
        return (hidden, *others), keywords

    def _keep_own(self, _: nn.Module, inputs: tuple, result: Any) -> Any:
        if isinstance(result, tuple):
            output, *bias = result
            return self._own_tokens(output), *bias
        return self._own_tokens(result)

    def _across_cp(self, tensor: Tensor) -> Tensor:
        if comm.size(self.cp) == 1:
            return tensor
        is_mask = not tensor.is_floating_point()
        by_token = tensor.transpose(0, 2).contiguous() if is_mask else tensor
        whole = _token_order.all_tokens(by_token, self.cp, self.cp)
        return whole.transpose(0, 2) if is_mask else whole

    def _own_tokens(self, output: Tensor) -> Tensor:
        if self.part_spans_tp:
            output = transfers.all_gather(output, self.tp)
        return _token_order.own_tokens(output, self.tp, self.cp)
