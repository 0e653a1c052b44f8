"""The command line, for trainers of one's own."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F

from megatron.core._base.errors import ConfigError
from megatron.core._base.options import Config, resolve
from megatron.core._kernels.activation import squared_relu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.training._checkpoint import sources
from megatron.training._flags import command_line, validation

__all__ = ["core_transformer_config_from_args", "parse_args", "validate_args"]

_ExtraArgs = Callable[[ArgumentParser], ArgumentParser]


def parse_args(extra_args_provider: _ExtraArgs | None = None, ignore_unknown_args: bool = False) -> Namespace:
    """The process's flags, not yet checked. `extra_args_provider` adds your own to the parser it gets."""
    args = _read(extra_args_provider, ignore_unknown_args)
    return _checked(args) if args._line.problems else args


def validate_args(args: Namespace, defaults: Mapping[str, Any] | None = None) -> Namespace:
    """Check the flags and derive the rest. `defaults` apply to those that the command line left out."""
    return _checked(args, defaults=defaults)


def _read(extra_args_provider: _ExtraArgs | None, ignore_unknown_args: bool = False) -> Namespace:
    extra, argv = Namespace(), sys.argv[1:]
    if extra_args_provider is not None:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser = extra_args_provider(parser) or parser
        if "--help" in argv or "-h" in argv:
            parser.print_help()
        extra, argv = parser.parse_known_args(argv)
    args = validation.read(argv, sys.argv[0], ignore_unknown_args)
    _set_unless_given(args, vars(extra))
    args._line.given |= {name for name, value in vars(extra).items() if value is not None}
    return args


def _set_unless_given(args: Namespace, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if validation.FIELD_OF.get(name, name) not in args._line.given:
            setattr(args, name, value)


def _checked(args: Namespace, *more: type[Config], defaults: Mapping[str, Any] | None = None) -> Namespace:
    """Also against the rules of `more`. Flags that are validated already face only those."""
    if not args._is_validated:
        _set_unless_given(args, defaults or {})
        validation.validate(sources.adopt_if_asked(args), *more)
    elif problems := resolve(args, more):
        raise ConfigError(problems)
    return args


def core_transformer_config_from_args(args: Namespace, config_class: type | None = None) -> TransformerConfig:
    is_latent = args.multi_latent_attention
    rotary = {"rotary_base": args.rotary_base, "rotary_percent": args.rotary_percent} if is_latent else {}
    return command_line.build(
        MLATransformerConfig if is_latent else config_class or TransformerConfig,
        args,
        activation_func=F.silu if args.swiglu else squared_relu if args.squared_relu else F.gelu,
        gated_linear_unit=args.swiglu,
        bias_activation_fusion=args.bias_gelu_fusion,
        params_dtype=args.params_dtype,
        _padded_vocabulary=getattr(args, "_padded_vocabulary", None),
        **rotary,
    )
