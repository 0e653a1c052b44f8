"""From a command line to checked settings: one flat namespace, with every problem reported at once."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import Config, options, resolve
from megatron.core._parallel.layout import DEFAULT_ORDER, layout_problems
from megatron.core._step.batch_schedule import BatchSchedule
from megatron.core.models.gpt._config import GPTConfig, has_own_code
from megatron.core.transformer.moe._router_class import router_class
from megatron.core.transformer.spec_utils import import_module
from megatron.training._flags import (
    absent,
    chat,
    command_line,
    schedules,
    settings_file,
    sharded_weights,
    spellings,
    unread,
)
from megatron.training._flags.args import ALL_GROUPS, FLAG_GROUPS, Args
from megatron.training._flags.data import DEFAULT_SPLIT
from megatron.training._flags.no_effect import NoEffectFlags, RefusedFlags
from megatron.training._position import Position


def rank_order(c: Args) -> str:
    return "tp-cp-ep-pp-dp" if c.use_tp_pp_dp_mapping else DEFAULT_ORDER


def _model_ranks(c: Args) -> int:
    return c.tensor_model_parallel_size * c.context_parallel_size * c.pipeline_model_parallel_size


def _check_layout(c: Args) -> Iterator[str]:
    tp, etp = c.tensor_model_parallel_size, c.expert_tensor_parallel_size
    sizes = tp, c.context_parallel_size, c.pipeline_model_parallel_size, c.expert_model_parallel_size
    for problem in layout_problems(c.world_size, *sizes, None if etp == tp else etp, rank_order(c)):
        if c.world_size == 1:
            problem += " The world size is torchrun's --nproc-per-node x --nnodes."
        yield problem


def _check_schedules(c: Args) -> Iterator[str]:
    replicas = 1 if c.world_size % _model_ranks(c) else c.world_size // _model_ranks(c)
    batch_size = c.global_batch_size or 1
    try:
        # It is refused beside a stepped schedule.
        given: dict[str, Any] = {"global_batch_size": c.global_batch_size}
        batches = BatchSchedule(**schedules.batch_settings(c, replicas) | given)
    except ConfigError as error:
        yield from error.problems
    else:
        batch_size = batches.final
        if c.train_samples and not batches.iterations_for(c.train_samples):
            yield f"--train-samples {c.train_samples} is less than one batch; raise it."
    ends = c.start_weight_decay, c.end_weight_decay
    if c.lr is not None and (c.weight_decay_incr_style == "constant" or None not in ends):
        try:
            schedules.learning_rate_schedule(c, SimpleNamespace(param_groups=[]), batch_size)
        except ConfigError as error:
            yield from error.problems


def _check_rope_type(c: Args) -> Iterator[str]:
    if "rope_type" in c._line.given and c.rope_type == "yarn" and not c.multi_latent_attention:
        yield "--rope-type yarn is for --multi-latent-attention; use --position-embedding-type yarn."


def _check_own_code(c: Args) -> Iterator[str]:
    try:
        if c.spec and len(c.spec) == 2:
            import_module(c.spec)
        if c.num_moe_experts:
            router_class(c)
    except UserError as error:
        yield str(error)


def _check_unread(c: Args) -> Iterator[str]:
    if not has_own_code(c):
        yield from unread.problems(c, FLAG_GROUPS)


@dataclass
class BuiltInModel(Config):
    """Rules that hold only if this library builds the model, and not a script's own function."""

    _rules = (_check_own_code, _check_unread)


@dataclass
class _WholeRun(Config):
    """Rules that span the groups of flags."""

    _rules = (_check_layout, _check_schedules, _check_rope_type)


_FLAG_OF = {field.name: declared.flags[0] for field, declared in options(*ALL_GROUPS)}
_SWITCHED_OFF = """
    allow_ambiguous_pad_tokens check_for_spiky_loss dataloader_defer_npy_index_mmap dataloader_fast_cache_load
    fim_data fp16_lm_cross_entropy hybrid_context_parallel legacy_tokenizer qk_l2_norm record_memory_history
    renormalize_blend_weights"""
_UNSET = """
    heterogeneous_layers_config_path logits_load_dir object_storage_cache_path per_dataset_sequences_path
    s3_cache_path yaml_cfg"""
_WITHOUT_A_FLAG = dict.fromkeys(_SWITCHED_OFF.split(), False) | dict.fromkeys(_UNSET.split())
"""Settings that Megatron's scripts read. Their flags are refused."""
_DESCRIPTION = "Train a GPT or Mixture-of-Experts model. Start several ranks with torchrun."


def read(
    argv: Sequence[str],
    prog: str = "pretrain_gpt.py",
    ignore_unknown: bool = False,
    tool: type[Config] | None = None,
    filed: settings_file.Settings | None = None,
) -> Args:
    """Read the flags as given. What could not be read waits in `_line` for `validate` to report.

    `tool` has the further flags of a tool that takes the trainer's, and its docstring describes that tool.
    `filed` stands for the settings files, if the caller has read them.
    """
    groups, description = ((tool, *ALL_GROUPS), tool.__doc__ or "") if tool else (ALL_GROUPS, _DESCRIPTION)
    filed = filed or settings_file.read(argv)
    line = command_line.read(argv, groups, prog, description, ignore_unknown, absent.WAY_OUT, filed)
    if filed.problems:  # All that the file would have given is missing too.
        raise ConfigError(line.problems)
    line.problems += resolve(line.values, [NoEffectFlags, RefusedFlags], line.unreadable)
    args = Args(_line=line, _is_validated=False, _position=Position(), **_WITHOUT_A_FLAG, **vars(line.values))
    args._read_at = time.monotonic()
    args._notes, args._set_by_script, args._own_flags = list(filed.notes), set(), {}
    args._recorded, args._resumed = {}, {}
    args.rank = 0 if tool else int(os.environ.get("RANK", 0))
    vars(args).setdefault("world_size", int(os.environ.get("WORLD_SIZE", 1)))
    args.local_rank = int(os.environ.get("LOCAL_RANK", args.local_rank or 0))
    return args


def validate(
    args: Args,
    *more: type[Config],
    first: Sequence[type[Config]] = (),
    skip: Sequence[type[Config]] = (),
) -> Args:
    """Check `args` against the rules of all groups and of `more`, and add the derived settings."""
    spellings.translate(args)
    chat.imply(args)
    groups = [group for group in (*first, *FLAG_GROUPS, _WholeRun, *more) if group not in skip]
    if problems := args._line.problems + resolve(args, groups, args._line.unreadable):
        raise ConfigError(list(dict.fromkeys(problems)))
    batches = BatchSchedule(**schedules.batch_settings(args, args.world_size // _model_ranks(args)))
    args.data_parallel_size, args.global_batch_size = batches.data_parallel_size, batches.final
    if args.train_samples is not None:
        args.train_iters = batches.iterations_for(args.train_samples)
    args.train_iters = args.train_iters or 0
    args.params_dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    args.grad_reduce_in_fp32 |= args.bf16 and not args.grad_reduce_in_bf16 and args.main_grads_dtype == "fp32"
    args.check_for_nan_in_loss_and_grad &= not args.fp16 or bool(args.loss_scale)
    args.gated_linear_unit = args.swiglu or args.quick_geglu
    if args.split is None and (args.data_path or args.data_args_path):
        args.split = DEFAULT_SPLIT
    sharded_weights.settle_the_schedule(args)
    args._is_validated = True
    return args


def values(args: Args) -> dict[str, Any]:
    """Give every flag's value, by field name."""
    return {field.name: getattr(args, field.name) for field, _ in options(*FLAG_GROUPS)}


def flag_of(name: str) -> str:
    return _FLAG_OF[name]


def without_effect(args: Args) -> dict[str, list[str]]:
    """List the typed flags that change nothing here, by the reason why."""
    flags: dict[str, list[str]] = {}
    for field, declared in options(NoEffectFlags):
        is_switched_off = field.type is bool and getattr(args, field.name) == field.default
        if field.name in args._line.given and not is_switched_off:
            flags.setdefault(declared.help, []).append(declared.flags[0])
    return flags


def model_config(args: Args, vocab_size: int | None = None) -> GPTConfig:
    """Make the model's config from checked flags. By default its vocabulary is the running tokenizer's."""
    return GPTConfig.from_flags(vars(args), vocab_size or getattr(args, "_vocab_size", None))
