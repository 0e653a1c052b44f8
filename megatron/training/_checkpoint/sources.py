"""Which checkpoint a launch starts from, and whether its --save folder is its own to write in."""

import shlex
from pathlib import Path
from typing import NamedTuple

from megatron.core._base.errors import UserError
from megatron.core._base.wording import some
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.core.dist_checkpointing._ranks import alone
from megatron.training._checkpoint import saved_flags, store
from megatron.training._flags.args import Args
from megatron.training._flags.validation import flag_of
from megatron.training.utils import print_rank_0


class Source(NamedTuple):
    folder: Path
    """`choose` has verified it against its checksums."""
    only_weights: bool
    """A new run starts from it, at iteration 0."""
    is_restart: bool = False
    """The same command wrote it."""


@alone()
def peek(args: Args) -> Source | None:
    """Guess what `choose` will, before the flags are checked.

    The ranks have not met yet to share the hashing, so the tensors are left for `choose` to verify.
    """
    try:
        may_restart = not is_save(args, args.load) and not (args.skip_train and _names_a_source(args))
        if args.save and may_restart and (latest := store.find(Path(args.save), only_flags=True)):
            return Source(latest, only_weights=False, is_restart=True)
        if is_save(args, args.load) and (latest := _after_going_back(args)):
            return Source(latest, only_weights=False, is_restart=True)
        return _named(args, only_flags=True)
    except UserError:
        if args.use_checkpoint_args:
            raise
        return None  # `choose` reports it, after any problems with the flags.


def _after_going_back(args: Args) -> Path | None:
    """Find the latest checkpoint if a run with this --ckpt-step wrote it. That step may be pruned by now."""
    if args.ckpt_step is None or args.skip_train or not args.save:
        return None
    latest = store.find(Path(args.save), only_flags=True)
    is_its_own = latest and saved_flags.of(load_json_state(latest), latest)["ckpt_step"] == args.ckpt_step
    return latest if is_its_own else None


def _names_a_source(args: Args) -> bool:
    return args.load is not None or args.pretrained_checkpoint is not None


def unverified(args: Args) -> Path | None:
    """Find the checkpoint that the run would start from, without reading all of it to check its sums."""
    for root in map(Path, filter(None, (args.load, args.pretrained_checkpoint))):
        if store.candidates(root, None)[0]:
            return store.candidates(root, args.ckpt_step)[0][0]
    return None


def choose(args: Args) -> Source | None:
    """Choose the checkpoint to start from, alike on all ranks. None is a start from random weights.

    Flags such as --finetune say how a run begins. Its restarts have them too, and must not begin again.
    """
    if args.skip_train:
        return _to_evaluate(args)
    if args.save is None:
        return _named(args)
    begins_anew = args.finetune or args.no_load_optim or args.ckpt_step is not None
    latest = store.find(Path(args.save)) if begins_anew or not is_save(args, args.load) else None
    changed = saved_flags.changed_since(args, latest) if latest else []
    if latest and not changed:
        print_rank_0(f"note: this command wrote {latest}, so it resumes there. To start over, change --save.")
        return Source(latest, only_weights=False, is_restart=True)
    source = _named(args)
    if _endangers_others(args, source, latest):
        difference = f" (that run differs in {some(changed)})" if changed else ""
        to_continue = shlex.join(["--load", args.save]) + (" without --finetune" if args.finetune else "")
        raise UserError(
            f"--save {args.save} holds another run's checkpoints, which this run would overwrite"
            f"{difference}. Give another --save folder; or, to continue that run, give {to_continue}."
        )
    return source


def _to_evaluate(args: Args) -> Source:
    """Choose the run's own latest checkpoint, as a restart does, or else the one that the flags name."""
    is_named = is_save(args, args.load) or args.ckpt_step is not None
    latest = store.find(Path(args.save), falls_back=False) if args.save and not is_named else None
    if latest and not (_names_a_source(args) and saved_flags.changed_since(args, latest)):
        return Source(latest, _is_new_beginning(args, latest))
    if source := _named(args):
        return source
    raise UserError("--skip-train has no checkpoint to evaluate, only random weights; give --load.")


def _named(args: Args, only_flags: bool = False) -> Source | None:
    """Find the checkpoint that the load flags name."""
    load, pretrained = args.load, args.pretrained_checkpoint
    may_be_empty = load is None or is_save(args, load) or (pretrained is not None and Path(load).is_dir())
    # While --load is empty, --ckpt-step is about the pretrained checkpoint.
    step = args.ckpt_step if pretrained is None or (load and store.saved(Path(load))) else None
    falls_back = not (args.skip_train or args.finetune) or (is_save(args, load) and not args.skip_train)
    if load is not None and (folder := store.find(Path(load), step, only_flags, falls_back)):
        return Source(folder, args.finetune or _is_new_beginning(args, folder))
    if not may_be_empty:
        raise UserError(
            f"--load {load} holds no checkpoint; check the path. "
            "To start afresh, drop --load or make it the --save folder."
        )
    if pretrained is not None:
        if folder := store.find(Path(pretrained), args.ckpt_step, only_flags, falls_back=False):
            return Source(folder, only_weights=True)
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path.")
    if load is not None:
        for flag in ("exit_on_missing_checkpoint", "use_checkpoint_args", "moe_use_upcycling", "skip_train"):
            if getattr(args, flag):
                raise UserError(
                    f"--load {load} holds no checkpoint, and {flag_of(flag)} needs one; check the path."
                )
        if not only_flags:
            print_rank_0(f"note: --load {load} holds no checkpoint yet; starting from random weights.")
    return None


def _is_new_beginning(args: Args, folder: Path) -> bool:
    """Say whether there is no run to resume: the weights are imported, or a dense model becomes an MoE."""
    state = load_json_state(folder)
    is_import = folder.name == "release" or (state.get("iteration") == 0 and "optimizer" not in state)
    return is_import or (args.moe_use_upcycling and not saved_flags.of(state, folder)["num_moe_experts"])


def _endangers_others(args: Args, source: Source | None, latest: Path | None) -> bool:
    assert args.save
    held = store.saved(Path(args.save))
    if source is None or not (is_save(args, source.folder.parent) or is_save(args, source.folder)):
        return bool(held or latest)
    # Beside the weights it starts from, a new run writes and prunes only its own iterations.
    return source.only_weights and any(0 < iteration <= args.train_iters for iteration in held)


def is_save(args: Args, path: str | Path | None) -> bool:
    return path is not None and args.save is not None and Path(path).resolve() == Path(args.save).resolve()
