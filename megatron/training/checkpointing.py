"""What a run saves, and how it starts from a checkpoint."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core._base.errors import ConfigError, RunError, UserError
from megatron.core._base.options import options
from megatron.core._step.timing import timed
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing._format import sharded_leaves
from megatron.training import global_vars
from megatron.training._checkpoint import (
    fp8_scales,
    replica_loads,
    same_model,
    saved_flags,
    sources,
    store,
    upcycling,
    vocabulary,
)
from megatron.training._checkpoint.background import Writer
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import schedules, validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._messages import log
from megatron.training.utils import print_rank_0

__all__ = ["get_checkpoint_name", "get_checkpoint_tracker_filename", "load_checkpoint", "save_checkpoint"]

_MASTER = same_model.OPTIMIZER + "fp32_param."


def get_checkpoint_name(checkpoints_path: str, iteration: int, release: bool = False, **_: Any) -> str:
    """Give the checkpoint's folder, which all ranks share."""
    return os.path.join(checkpoints_path, "release" if release else store.folder_name(iteration))


def get_checkpoint_tracker_filename(checkpoints_path: str) -> str:
    return os.path.join(checkpoints_path, store.TRACKER)


def save_checkpoint(
    iteration: int,
    model: Sequence[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
    num_floating_point_operations_so_far: float = 0,
) -> None:
    """Save to `--save`, on all ranks. Only inside `pretrain` does `--async-save` make it return early."""
    args = global_vars.get_args()
    if missing := [field.name for field, _ in options(*FLAG_GROUPS) if not hasattr(args, field.name)]:
        raise UserError(
            f"A checkpoint records every flag, but the run's args lack {len(missing)}, such as {missing[0]}. "
            "Make them with parse_args, or save the weights alone with dist_checkpointing.save."
        )
    save(iteration, model, optimizer, opt_param_scheduler, num_floating_point_operations_so_far, iteration)


def save(
    iteration: int,
    model: Sequence[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
    flops: float,
    sound_up_to: int | None,
    passing: Collection[int] = (),
) -> None:
    """Save, and prune among the checkpoints up to the iteration `sound_up_to`. See `store.Retention`."""
    args, tokenizer = global_vars.get_args(), global_vars.running.get("tokenizer")
    if not args.save:
        raise UserError("save_checkpoint has no folder to save to; give --save.")
    root = Path(args.save)
    state = {
        "iteration": iteration,
        "consumed_train_samples": args.consumed_train_samples,
        "consumed_valid_samples": args.consumed_valid_samples,
        "recent_grad_norms": getattr(args, "recent_grad_norms", []),
        "num_floating_point_operations_so_far": flops,
        "args": validation.values(args),
        "vocab_size": tokenizer and tokenizer.vocab_size,
        "tokenizer": tokenizer.saved_paths if tokenizer else {},
        "vocabulary": tokenizer and tokenizer.checksum(),
        "model": weights_of(model),
        **getattr(args, "_recorded", {}),
        **OwnParts.of_model(model, validation.values(args)).as_state(),
    }
    if hasattr(args, "_kernels"):
        state["kernels"] = args._kernels.names
    if optimizer is not None and not args.no_save_optim:
        state["optimizer"] = optimizer.sharded_state_dict()
        if fp8_scales.are_kept(args):
            state["fp8_scales"] = fp8_scales.of(model)
    if args.moe_num_replica_experts:
        state[replica_loads.KEY] = replica_loads.of(model)
    if opt_param_scheduler is not None:
        state["opt_param_scheduler"] = opt_param_scheduler.state_dict()

    retention = store.Retention(args.keep_last_checkpoints, args.save_retain_interval, frozenset(passing))
    went_on_from = getattr(args, "_resumed", {}).pop("iteration_in_save", None)
    last_of_its_own = args.train_iters if args.finetune else math.inf  # Later ones may be what it tunes.

    def write(state: dict[str, Any]) -> None:
        if went_on_from is not None:
            store.abandon_after(root, went_on_from, last_of_its_own)
        if sound_up_to is not None and sound_up_to < iteration:
            retention.prune(root, sound_up_to)
        folder = store.save(root, iteration, state, tokenizer and tokenizer.save)
        if sound_up_to == iteration:
            retention.prune(root, iteration)
        print_rank_0(f"successfully saved checkpoint from iteration {iteration:7d} to {folder}")

    with timed(global_vars.running.get("timers"), "save-checkpoint", 0):
        if writer := global_vars.running.get("writer"):
            writer.start(write, state)
        else:
            write(state)


@contextmanager
def background_saves(args: Args) -> Iterator[None]:
    """Let the saves inside follow `--async-save`. Leaving waits for the last, even if the run has failed."""
    if not (args.async_save and args.save):
        yield
        return
    writer = global_vars.running["writer"] = Writer(args.distributed_timeout_minutes)
    try:
        yield
    except BaseException:
        try:
            writer.wait()
        except (RunError, UserError) as error:  # The run's own error is the one to raise.
            log.warning(str(error))
        raise
    else:
        writer.wait()
    finally:
        del global_vars.running["writer"]


def raise_if_a_save_failed() -> None:
    """Raise the error of a background save. All ranks call it, once a step."""
    if writer := global_vars.running.get("writer"):
        writer.poll()


def load_checkpoint(
    ddp_model: Sequence[Any], optimizer: Any, opt_param_scheduler: Any, *, strict: bool = True
) -> tuple[int, float]:
    """Load what the flags ask for, on all ranks. Returns the iteration and the FLOPs so far."""
    if not strict:
        raise UserError("load_checkpoint(strict=False) is not supported: no weight may be left random.")
    args = global_vars.get_args()
    args._source = source = sources.choose(args)
    if source is None:
        return 0, 0
    folder, weights = source.folder, weights_of(ddp_model)
    state = dist_checkpointing.load_common_state_dict(folder)
    own = OwnParts.of_model(ddp_model, validation.values(args))
    if state.get("hugging_face"):  # What an import has read, an export writes back.
        args._recorded["hugging_face"] = state["hugging_face"]
    with timed(global_vars.running.get("timers"), "load-checkpoint", 0):
        if not source.only_weights:
            request = same_model.loadable(args, state, folder, own, weights, new_run=False)
            _resume(args, state, source, request.weights, optimizer, opt_param_scheduler)
            if optimizer is not None and fp8_scales.are_kept(args):
                fp8_scales.restore(args, ddp_model, saved_flags.of(state, folder), folder)
            replica_loads.restore(ddp_model, state)
            print_rank_0(f"successfully loaded checkpoint from {folder} at iteration {state['iteration']}")
            return state["iteration"], state["num_floating_point_operations_so_far"]
        if args.moe_use_upcycling:
            _upcycle(args, state, folder, own, weights)
        else:
            _load_weights(same_model.loadable(args, state, folder, own, weights, new_run=True), folder)
    if optimizer is not None:
        optimizer.reload_model_params()
    verb = "upcycled" if args.moe_use_upcycling else "loaded"
    print_rank_0(f"successfully {verb} the weights of {folder}; starting at iteration 0")
    return 0, 0


def _load_weights(request: same_model.Request, folder: Path) -> None:
    dist_checkpointing.load({"model": request.weights}, folder)
    if request.first_new_row is not None:
        vocabulary.start_new_rows(request.weights, request.first_new_row)


def _upcycle(
    args: Args, state: dict[str, Any], folder: Path, own: OwnParts, weights: list[ShardedTensor]
) -> None:
    dense = saved_flags.of(state, folder)
    if problems := list(upcycling.problems(args, dense)):
        raise UserError(
            "\n  ".join([f"--moe-use-upcycling cannot start at the loss of {folder}:", *problems])
        )
    slices = dense["ffn_hidden_size"] // args.moe_ffn_hidden_size
    wanted = upcycling.request(weights, slices)
    _load_weights(same_model.loadable(args, state, folder, own, wanted, new_run=True), folder)
    upcycling.finish(args, weights, slices)


def _resume(
    args: Args,
    state: dict[str, Any],
    source: sources.Source,
    weights: list[ShardedTensor],
    optimizer: Any,
    scheduler: Any,
) -> None:
    folder = source.folder
    saved, request = saved_flags.of(state, folder), dict[str, Any](model=weights)
    continues = optimizer is not None and (source.is_restart or not args.no_load_optim)
    if continues and "optimizer" in state:
        if saved["optimizer"] != args.optimizer:
            raise UserError(
                f"--optimizer is {args.optimizer} now and {saved['optimizer']} in {folder}. "
                "Add --no-load-optim to go on with a fresh one."
            )
        request = _with_optimizer(weights, optimizer.sharded_state_dict(is_loading=True), folder)
    elif continues and (args.no_save_optim or args.no_load_optim):
        log.warning(f"{folder} was saved with --no-save-optim, so the optimizer's moments restart at 0.")
    elif continues:
        raise UserError(f"{folder} holds only weights. Add --no-load-optim to resume, or --finetune.")
    if scheduler is not None and continues and "opt_param_scheduler" in state:
        try:
            scheduler.load_state_dict(state["opt_param_scheduler"])
        except ConfigError as error:  # The schedule counts samples, so the batch size may be the cause.
            raise ConfigError(["\n".join([*saved_flags.data_changes(args, saved), str(error)])]) from None
    loaded = dist_checkpointing.load(request, folder)
    if "optimizer" in request:
        optimizer.load_state_dict(loaded["optimizer"])
    elif optimizer is not None:
        optimizer.reload_model_params()
    args.consumed_train_samples = state["consumed_train_samples"]
    args.consumed_valid_samples = state["consumed_valid_samples"]
    args.recent_grad_norms = state.get("recent_grad_norms", [])
    args._resumed["flops"] = state["num_floating_point_operations_so_far"]
    # The tokens so far are the samples x --seq-length, and these, if earlier samples had another length.
    longer_by = saved["seq_length"] - args.seq_length
    if extra_tokens := state.get("extra_tokens", 0) + args.consumed_train_samples * longer_by:
        args._recorded["extra_tokens"] = extra_tokens
    if args.train_samples is not None and not args.skip_train:  # The batch size may have changed.
        left = schedules.batch_schedule(args).iterations_for(args.train_samples, args.consumed_train_samples)
        if (last := state["iteration"] + left) != args.train_iters:
            log.warning(f"With the batch sizes so far, --train-samples is reached at iteration {last:,}.")
            args.train_iters = last
    if hasattr(args, "_kernels") and (change := args._kernels.changes_since(state.get("kernels", {}))):
        print_rank_0(f"note: {change}")
    if optimizer is not None:
        for change in saved_flags.changes_of_objective(validation.values(args), saved):
            print_rank_0(f"note: {change}")
        args._resumed.update(data=state.get("data"), data_changes=saved_flags.data_changes(args, saved))
        args._resumed["phase"] = state.get("phase")
    if sources.is_save(args, folder.parent):
        args._resumed["iteration_in_save"] = state["iteration"]
        args._recorded["saved_by_time"] = state.get("saved_by_time", [])[-2:]  # The others are gone.


def _with_optimizer(weights: list[ShardedTensor], optimizer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the request for weights and optimizer state.

    Only 16-bit runs store masters. After a change of precision, masters and weights fill each other.
    """
    stored = dist_checkpointing.load_tensors_metadata(folder)
    for tensor in sharded_leaves(optimizer):
        if tensor.key.startswith(_MASTER) and tensor.key not in stored:
            tensor.key = tensor.key.removeprefix(_MASTER)

    def most_exact(weight: ShardedTensor) -> ShardedTensor:
        master = _MASTER + weight.key
        if master in stored and weight.data.dtype != stored[weight.key].dtype:
            return replace(weight, key=master)
        return weight

    return {"model": list(map(most_exact, weights)), "optimizer": optimizer}


def weights_of(model: Sequence[Any]) -> list[ShardedTensor]:
    return [tensor for chunk in model for tensor in chunk.sharded_state_dict().values()]
