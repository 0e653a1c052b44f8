"""Makes a user's parts train alike in every layout, or says why they would not."""

import re
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding, placed_tensors
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer._core_checks import is_own
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_config import TransformerConfig


def place_plain_parameters(model: nn.Module, config: TransformerConfig) -> None:
    """Give each one the model's dtype, and sum its gradient over TP if it sees only part of the work."""
    model.to(config.params_dtype)
    if config.sequence_parallel:
        _sum_over_tp(model)
    for module in model.modules():
        for name in getattr(module, "parts_that_see_own_heads", ()):
            if isinstance(part := getattr(module, name, None), nn.Module):
                _sum_over_tp(part)


def _sum_over_tp(part: nn.Module) -> None:
    """Mark the gradient of each plain parameter as a partial sum, unless its `sequence_parallel` is False."""
    for module in part.modules():
        for name, parameter in module.named_parameters(recurse=False):
            shardings = vars(module).setdefault("_shardings", {})
            if name not in shardings and getattr(parameter, "sequence_parallel", True):
                shardings[name] = Sharding(tuple(parameter.shape), partial_over=("tp",))


def refuse_unclear_gradients(model: nn.Module) -> None:
    """Without sequence parallelism, a parameter beside a split layer may see all channels or this rank's."""
    for module in model.modules():
        if not any(isinstance(child, ColumnParallelLinear) for child in module.children()):
            continue
        for part in module.modules():
            for name, parameter in part.named_parameters(recurse=False):
                is_plain = name not in vars(part).get("_shardings", {})
                if is_plain and not hasattr(parameter, "sequence_parallel"):
                    raise UserError(
                        f"{type(module).__name__} has the plain parameter {name} beside a split layer, so "
                        "its gradient may be only this rank's share. Add --sequence-parallel; or, if it sees "
                        "the same values on all TP ranks, set its sequence_parallel = False."
                    )


def refuse_split_by_hand(model: nn.Module, whole: nn.Module) -> None:
    """Compare this rank's layers with those of one process. A plain parameter must be whole in both."""
    shapes = {placed.key: placed.sharding.shape for placed in placed_tensors(model)}
    layers = {_layer_of(key) for key in shapes} - {None}
    for placed in placed_tensors(whole):
        if _layer_of(placed.key) in layers and shapes.get(placed.key) != placed.sharding.shape:
            owner = whole.get_submodule(".".join(placed.name.split(".")[:4]))
            raise UserError(
                f"{placed.key}, in {type(owner).__name__}, is absent or has another shape in this layout, "
                "but a plain parameter is taken to be the same on every rank. Make experts' weights with "
                "Experts.add_stack, and split others with ColumnParallelLinear and RowParallelLinear."
            )


def refuse_unread_attention_settings(whole: nn.Module, config: TransformerConfig) -> None:
    """Refuse a setting of attention that no part of the whole model implements."""
    parts = list(whole.modules())

    def any_has(attribute: str) -> bool:
        return any(hasattr(part, attribute) for part in parts)

    is_gated = any(isinstance(part, SelfAttention) for part in parts)
    has_sinks = config.softmax_type != "vanilla"
    unread = {
        f"--softmax-type {config.softmax_type}": has_sinks and not any_has("softmax_offset"),
        "--attention-output-gate": config.attention_output_gate and not is_gated,
        "--qk-clip": config.qk_clip and not any_has("row_factors"),
        "--log-max-attention-logit": config.log_max_attention_logit and not any_has("largest_logits"),
    }
    if flags := [flag for flag, is_unread in unread.items() if is_unread]:
        raise UserError(
            f"No attention in --spec implements {' or '.join(flags)}. Drop that, or subclass SelfAttention."
        )


def _layer_of(key: str) -> str | None:
    match = re.match(r"\w+\.layers\.\d+\.", key)
    return match[0] if match else None


def check_results(layer: nn.Module) -> None:
    """Have a part that returns something else than its caller needs named in the error."""
    parts = {
        layer: "(hidden_states, None)",
        getattr(layer, "self_attention", None): "(output, bias or None)",
        getattr(layer, "mlp", None): "(output, bias or None)",
    }
    for part, wanted in parts.items():
        if isinstance(part, nn.Module) and is_own(part):
            part.register_forward_hook(partial(_require_a_pair, wanted))
    experts = getattr(getattr(layer, "mlp", None), "experts", None)
    if isinstance(experts, nn.Module) and is_own(experts):
        experts.register_forward_hook(_require_a_tensor)


def _require_a_pair(wanted: str, part: nn.Module, _: Any, result: Any) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise UserError(f"{type(part).__name__}.forward must return {wanted}, not a {type(result).__name__}.")


def _require_a_tensor(part: nn.Module, _: Any, result: Any) -> None:
    if not isinstance(result, Tensor):
        raise UserError(
            f"{type(part).__name__}.forward must return one tensor. Subclass Experts, and override expert."
        )
