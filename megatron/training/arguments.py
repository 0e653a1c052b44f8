"""The command line, for trainers of one's own."""

import dataclasses
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any

from megatron.core._base.errors import ConfigError
from megatron.core._base.options import Config, resolve
from megatron.core.timers import Timers
from megatron.core.transformer import TransformerConfig
from megatron.training import global_vars
from megatron.training._checkpoint import inheritance
from megatron.training._flags import script_flags, settings_file, validation
from megatron.training._flags.args import FIELD_OF, Args
from megatron.training.tokenizer import build_tokenizer

__all__ = ["core_transformer_config_from_args", "parse_and_validate_args", "parse_args", "validate_args"]

ExtraArgs = Callable[[ArgumentParser], ArgumentParser]


def parse_args(extra_args_provider: ExtraArgs | None = None, ignore_unknown_args: bool = False) -> Args:
    """Read the process's flags, not yet checked. `extra_args_provider` adds your own to its parser."""
    args = read(extra_args_provider, ignore_unknown_args)
    return checked(args) if args._line.problems else args


def validate_args(args: Args, defaults: Mapping[str, Any] | None = None) -> Args:
    """Check the flags and derive the rest. `defaults` apply to those that the command line left out."""
    return checked(args, defaults=defaults)


def parse_and_validate_args(
    extra_args_provider: ExtraArgs | None = None,
    ignore_unknown_args: bool = False,
    args_defaults: Mapping[str, Any] | None = None,
) -> Args:
    """Read and check the process's flags, for `get_args` and then `initialize_megatron` or `pretrain`.

    Flags that load a checkpoint and give no `--lr`, length or `--save` are taken to evaluate it.
    """
    args = checked(of_a_script(extra_args_provider, ignore_unknown_args, args_defaults))
    args._awaits_its_ranks = True
    share(args)
    return args


def of_a_script(
    extra_args_provider: ExtraArgs | None, ignore_unknown_args: bool, defaults: Mapping[str, Any] | None
) -> Args:
    """Read the flags of a script that builds its own model, and may only want to evaluate it."""
    args = read(extra_args_provider, ignore_unknown_args)
    _set_unless_given(args, defaults or {})
    of_training = args.lr, args.train_iters, args.train_samples, args.save
    if args.load and not args.skip_train and all(value is None for value in of_training):
        args._only_loads = args.skip_train = True
        if args.expert_model_parallel_size > 1 and "moe_token_dispatcher_type" not in args._set_by_script:
            # The ranks' prompts differ in length, which an all-gather cannot take.
            _set_unless_given(args, {"moe_token_dispatcher_type": "alltoall"})
    return args


def share(args: Args) -> None:
    """Make `get_args`, `get_tokenizer` and `get_timers` work."""
    tokenizer = build_tokenizer(args)
    args._vocab_size = tokenizer.vocab_size
    args.padded_vocab_size = validation.model_config(args).embedding_rows
    timers = Timers(args.timing_log_level, args.timing_log_option)
    global_vars.running.update(args=args, tokenizer=tokenizer, timers=timers)


def read(extra_args_provider: ExtraArgs | None, ignore_unknown_args: bool = False) -> Args:
    extra, argv, own_flags = Namespace(), sys.argv[1:], {}
    filed = settings_file.read(argv)
    if extra_args_provider is not None:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser = extra_args_provider(parser) or parser
        if "--help" in argv or "-h" in argv:
            parser.print_help()
        extra, argv = parser.parse_known_args([*script_flags.take_words(parser, filed), *argv])
        own_flags = script_flags.given(parser, extra)
    args = validation.read(argv, sys.argv[0], ignore_unknown_args, filed=filed)
    args._own_flags = own_flags
    _set_unless_given(args, vars(extra))
    args._line.given |= {name for name, value in vars(extra).items() if value is not None}
    return args


def _set_unless_given(args: Args, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if FIELD_OF.get(name, name) not in args._line.given:
            setattr(args, name, value)
            args._set_by_script.add(FIELD_OF.get(name, name))


def checked(args: Args, *more: type[Config], defaults: Mapping[str, Any] | None = None) -> Args:
    """Check the flags, also against the rules of `more`. Those that are validated already face only these."""
    if not args._is_validated:
        _set_unless_given(args, defaults or {})
        inheritance.complete(args)
        args._recorded["typed"] = sorted(args._line.given | args._set_by_script)
        validation.validate(args, *more)
    elif problems := resolve(args, more):
        raise ConfigError(problems)
    return args


def core_transformer_config_from_args(args: Args, config_class: type | None = None) -> TransformerConfig:
    """Make the model's config. Without latent attention, `config_class` may be a subclass of your own."""
    config = validation.model_config(args)
    if config_class is None or config.multi_latent_attention:
        return config
    shared = {field.name for field in dataclasses.fields(config_class)} & vars(config).keys()
    return config_class(**{name: getattr(config, name) for name in shared})
