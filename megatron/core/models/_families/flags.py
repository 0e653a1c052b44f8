"""The flags that travel with converted weights, and which of them decide the logits."""

import copy
from collections.abc import Mapping
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.options import Option, differing, options
from megatron.core._base.roles import OF_THE_MODEL, Role
from megatron.core.models._families.fields import layer_windows
from megatron.core.models.gpt._config import GPTConfig

_NUMBERS: dict[Any, Any] = {int: int, float: int | float, int | None: int, float | None: int | float}


def _is_kept(name: str, declared: Option) -> bool:
    """Say whether converted weights keep a flag of the run that trained them."""
    is_of_the_model = declared.role in (*OF_THE_MODEL, Role.OBJECTIVE, Role.SPELLING) or declared.inherited
    is_wanted = is_of_the_model or name == "fp32_residual_connection"
    return is_wanted and not declared.unsupported and not declared.names_code


def config_of(flags: Mapping[str, Any]) -> GPTConfig:
    """Check `flags`, by field name, and make the config of their model on one process."""
    kept = {}
    for option, declared in options(GPTConfig):
        if _is_kept(option.name, declared) and option.name in flags:
            kept[option.name] = value = flags[option.name]
            is_unset = value is None and option.default is None
            if not is_unset and not isinstance(value, _NUMBERS.get(option.type, object)):
                raise UserError(f"{option.name} = {value!r} is of the wrong type")
    return GPTConfig.from_flags(kept)


def naming_code(flags: Mapping[str, Any]) -> list[str]:
    """List the flags that bring in code of the user's own, which no converted model has."""
    named = (declared for field, declared in options(GPTConfig) if declared.names_code and flags[field.name])
    return [declared.flags[0] for declared in named]


def _at_inference(ours: GPTConfig) -> GPTConfig:
    """Copy the config, with one spelling for all the settings that give the same logits."""
    a = copy.copy(ours)
    a.moe_router_pre_softmax &= a.moe_router_score_function == "softmax"
    a.moe_router_topk_scaling_factor = a.moe_router_topk_scaling_factor or 1
    if a.moe_router_group_topk is None or a.moe_router_group_topk == a.moe_router_num_groups:
        a.moe_router_num_groups = a.moe_router_group_topk = a.moe_router_group_score_topk = None
    else:
        usually_scored = a.moe_router_topk // a.moe_router_group_topk
        a.moe_router_group_score_topk = a.moe_router_group_score_topk or usually_scored
    a.window_size = (a.window_size[0], 0) if a.window_size and any(layer_windows(a)) else None
    a.mscale = a.mscale or 1
    if a.rotary_scaling_factor == 1:
        a.rope_type = "rope"
    is_latent = a.multi_latent_attention and a.position_embedding_type != "learned_absolute"
    if is_latent or (a.position_embedding_type == "yarn" and a.rotary_scaling_factor == 1):
        a.position_embedding_type = "rope"
    return a


def differences(ours: GPTConfig, theirs: GPTConfig) -> dict[str, str]:
    """List the fields for which `theirs` gives other logits, each with what that model needs or lacks."""
    ours, theirs = _at_inference(ours), _at_inference(theirs)
    lines = {}
    for option, declared in differing(ours, theirs, OF_THE_MODEL, GPTConfig):
        flag, value, needed = declared.flags[0], getattr(ours, option.name), getattr(theirs, option.name)
        if isinstance(value, bool):
            lines[option.name] = f"needs {flag}" if value == option.default else f"has no {flag}"
        elif needed is None:
            lines[option.name] = f"has no {flag} {value}"
        elif value is None:
            lines[option.name] = f"needs {flag} {needed}"
        else:
            lines[option.name] = f"needs {flag} {needed}, not {value}"
    if _sharpens_without_yarn(ours) and not _sharpens_without_yarn(theirs):
        lines["mscale_all_dim"] = "has --mscale-all-dim only with --rope-type yarn"
    return lines


def _sharpens_without_yarn(a: GPTConfig) -> bool:
    sharpens = a.multi_latent_attention and a.mscale_all_dim > 0 and a.rotary_scaling_factor > 1
    return sharpens and a.rope_type == "rope"
