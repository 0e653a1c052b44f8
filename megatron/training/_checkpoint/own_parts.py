"""How a model differs from what its flags say: the user's own classes, and settings that a script changed.

Checkpoints record this. Their import paths are compared and shown, and never imported.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch.nn.functional as F
from torch import nn

from megatron.core._base.options import options
from megatron.core._base.roles import OF_THE_MODEL
from megatron.core._kernels.activation import quick_gelu, squared_relu
from megatron.core._parallel import comm
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter

_KEY = "own_parts"
_SCRIPT = "__main__"


@dataclass(frozen=True)
class OwnParts:
    code: Sequence[str] = ()
    """As MODULE:NAME."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """By field name."""
    hooks: Sequence[str] = ()
    """Seen changing the routing. That shows only once a model has run, so a load does not compare them."""

    @classmethod
    def of_model(cls, model: Sequence[nn.Module], flags: Mapping[str, Any]) -> Self:
        """Look at the chunks of all ranks. It is a collective."""
        modules = [module for chunk in model for module in chunk.modules()]
        code = {_path(type(module)) for module in modules if not _is_from_a_library(type(module))}
        code.update(path for module in modules for path in _replaced_methods(module))
        is_rerouted = any(isinstance(module, TopKRouter) and module.is_rerouted for module in modules)
        settings: dict[str, Any] = {}
        for gpt in (module for module in modules if isinstance(module, GPTModel)):
            code.update(_beyond_the_flags(gpt.config))
            settings |= {name: value for name, value in _settings(gpt).items() if value != flags[name]}
        everyone = comm.all_gather_objects((code, settings, is_rerouted), comm.world())
        for their_code, their_settings, theirs_is_rerouted in everyone:
            code |= their_code
            settings |= their_settings
            is_rerouted |= theirs_is_rerouted
        return cls(sorted(code), settings, ["a hook on the router"] if is_rerouted else [])

    @classmethod
    def in_checkpoint(cls, state: Mapping[str, Any]) -> Self | None:
        """Read them. A checkpoint of release 0.1 does not say."""
        return cls(**state[_KEY]) if _KEY in state else None

    def as_state(self) -> dict[str, Any]:
        return {_KEY: {"code": list(self.code), "settings": dict(self.settings), "hooks": list(self.hooks)}}

    def code_that_is_not_in(self, other: "OwnParts") -> list[str]:
        return [path for path in self.code if not any(_is_same(path, theirs) for theirs in other.code)]


def _is_from_a_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("megatron", "torch", "transformer_engine")


def _replaced_methods(module: nn.Module) -> Iterator[str]:
    """Name the functions that were set on one router, in place of those of its class."""
    if isinstance(module, TopKRouter):
        for name, value in vars(module).items():
            if callable(value) and callable(getattr(type(module), name, None)):
                yield _path(value)


def _path(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def _is_same(first: str, second: str) -> bool:
    """Say whether two import paths name the same code.

    A class of the script that runs has another module's name when that script is imported.
    """
    first_module, _, first_name = first.partition(":")
    second_module, _, second_name = second.partition(":")
    is_same_module = first_module == second_module or _SCRIPT in (first_module, second_module)
    return is_same_module and first_name == second_name


def _beyond_the_flags(config: TransformerConfig) -> Iterator[str]:
    """Name what the config has that no flag can say."""
    usual = (F.silu, quick_gelu) if config.gated_linear_unit else (F.gelu, squared_relu)
    if config.activation_func not in usual:
        yield _path(config.activation_func)
    if config.softmax_scale is not None:
        yield f"config:softmax_scale={config.softmax_scale}"


def _settings(model: GPTModel) -> dict[str, Any]:
    """Give the flags that would build this model."""
    config = model.config
    of_the_model = (field.name for field, declared in options(type(config)) if declared.role in OF_THE_MODEL)
    settings = {name: getattr(config, name) for name in of_the_model} | model.built_with
    settings["quick_geglu"] = config.gated_linear_unit and config.activation_func is quick_gelu
    settings["swiglu"] = config.gated_linear_unit and not settings["quick_geglu"]
    settings["squared_relu"] = config.activation_func is squared_relu
    settings["bias_gelu_fusion"] = config.bias_activation_fusion
    if config.num_query_groups != config.num_attention_heads:
        settings["group_query_attention"] = True
    return settings
