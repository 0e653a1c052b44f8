"""What a run saves, and how it starts from a checkpoint."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core import _comm, dist_checkpointing
from megatron.core._errors import UserError
from megatron.core._timing import timed
from megatron.training import _checkpoint_store, _saved_flags, global_vars
from megatron.training._flags import validation
from megatron.training.utils import print_rank_0

__all__ = ["get_checkpoint_name", "get_checkpoint_tracker_filename", "load_checkpoint", "save_checkpoint"]


def get_checkpoint_name(checkpoints_path: str, iteration: int, release: bool = False, **_: Any) -> str:
    """The checkpoint's folder: all ranks share it."""
    return os.path.join(checkpoints_path, "release" if release else _checkpoint_store._name(iteration))


def get_checkpoint_tracker_filename(checkpoints_path: str) -> str:
    return os.path.join(checkpoints_path, _checkpoint_store._TRACKER)


def save_checkpoint(
    iteration: int,
    model: Sequence[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
    num_floating_point_operations_so_far: float = 0,
) -> None:
    """Save to `--save`, on all ranks."""
    args, tokenizer = global_vars.get_args(), global_vars._state.get("tokenizer")
    state = {
        "iteration": iteration,
        "consumed_train_samples": args.consumed_train_samples,
        "consumed_valid_samples": args.consumed_valid_samples,
        "num_floating_point_operations_so_far": num_floating_point_operations_so_far,
        "args": validation.values(args),
        "vocab_size": tokenizer and tokenizer.vocab_size,
        "tokenizer": tokenizer.saved_paths if tokenizer else {},
        "model": _weights(model),
    }
    if optimizer is not None and not args.no_save_optim:
        state["optimizer"] = optimizer.sharded_state_dict()
    if opt_param_scheduler is not None:
        state["opt_param_scheduler"] = opt_param_scheduler.state_dict()
    with timed(global_vars._state.get("timers"), "save-checkpoint", 0):
        folder = _checkpoint_store.save(
            Path(args.save), iteration, state, tokenizer and tokenizer.save, args.keep_last_checkpoints
        )
    print_rank_0(f"successfully saved checkpoint from iteration {iteration:7d} to {folder}")


def load_checkpoint(ddp_model: Sequence[Any], optimizer: Any, opt_param_scheduler: Any) -> tuple[int, float]:
    """Load what the flags ask for, on all ranks. Returns the iteration and the FLOPs so far."""
    args = global_vars.get_args()
    if (found := _saved_flags.source(args)) is None:
        return 0, 0
    folder, only_weights = found
    state = dist_checkpointing.load_common_state_dict(folder)
    request: dict[str, Any] = {"model": _weights(ddp_model)}
    _require_same_model(args, state, folder, only_weights, request["model"])
    with_optimizer = optimizer is not None and not (only_weights or args.no_load_optim)
    if with_optimizer:
        if "optimizer" not in state:
            raise UserError(f"{folder} holds only weights. Add --no-load-optim to resume, or --finetune.")
        request["optimizer"] = optimizer.sharded_state_dict(is_loading=True)
    if opt_param_scheduler is not None and with_optimizer:
        opt_param_scheduler.load_state_dict(state["opt_param_scheduler"])
    with timed(global_vars._state.get("timers"), "load-checkpoint", 0):
        loaded = dist_checkpointing.load(request, folder)
    if with_optimizer:
        optimizer.load_state_dict(loaded["optimizer"])
    elif optimizer is not None:
        optimizer.reload_model_params()
    if only_weights:
        print_rank_0(f"successfully loaded the weights of {folder}; starting at iteration 0")
        return 0, 0
    if opt_param_scheduler is not None:
        opt_param_scheduler.step(0)
    args.consumed_train_samples = state["consumed_train_samples"]
    args.consumed_valid_samples = state["consumed_valid_samples"]
    print_rank_0(f"successfully loaded checkpoint from {folder} at iteration {state['iteration']}")
    return state["iteration"], state["num_floating_point_operations_so_far"]


def _weights(model: Sequence[Any]) -> list[Any]:
    return [tensor for chunk in model for tensor in chunk.sharded_state_dict().values()]


def _require_same_model(
    args: Namespace, state: dict[str, Any], folder: Path, only_weights: bool, weights: list[Any]
) -> None:
    problems = list(_saved_flags.differences(args, state, folder, _saved_flags.SHAPE))
    changes = list(_saved_flags.differences(args, state, folder, _saved_flags.BEHAVIOUR))
    ours = getattr(global_vars._state.get("tokenizer"), "vocab_size", None)
    if ours and state["vocab_size"] and ours != state["vocab_size"]:
        problems.append(f"The vocabulary has {ours} tokens now and {state['vocab_size']} in the checkpoint.")
    everyone = _comm.all_gather_objects([tensor.key for tensor in weights], _comm.world())
    stored = {
        key for key in dist_checkpointing.load_tensors_metadata(folder) if "optimizer.state." not in key
    }
    if not problems and (surplus := sorted(stored.difference(*everyone))):
        problems.append(f"The model has no place for {len(surplus)} of its tensors, such as {surplus[0]}.")
    if problems or (changes and not only_weights):
        way_out = "Give the checkpoint's values, or --use-checkpoint-args"
        way_out += "." if problems else "; --finetune starts a new run with the new ones."
        raise UserError(
            "\n  ".join([f"The model differs from that in {folder}:", *problems, *changes, way_out])
        )
    for change in changes:
        print_rank_0(f"note: {change}")
