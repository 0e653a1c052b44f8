"""Which checkpoint a launch starts from, and whether its --save folder is its own to write in."""

from pathlib import Path
from typing import NamedTuple

from megatron.core._base.errors import UserError
from megatron.core._base.wording import some
from megatron.core.dist_checkpointing._loading import load_json_state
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


def adopt_if_asked(args: Args) -> Args:
    """There is no process group yet to share the hashing, so the tensors are left for `choose` to verify."""
    if args.use_checkpoint_args and (source := _named(args, only_flags=True)):
        saved_flags.adopt(args, source.folder)
    return args


def unverified(args: Args) -> Path | None:
    """Find the checkpoint that the run would start from, without reading all of it to check its sums."""
    for root in map(Path, filter(None, (args.load, args.pretrained_checkpoint))):
        if store.candidates(root, None)[0]:
            return store.candidates(root, args.ckpt_step)[0][0]
    return None


def choose(args: Args) -> Source | None:
    """On all ranks. None is a start from random weights.

    Flags such as --finetune say how a run begins. Its restarts have them too, and must not begin again.
    """
    if args.save is None or args.skip_train:
        return _named(args)
    begins_anew = args.finetune or args.no_load_optim or args.ckpt_step is not None
    latest = store.find(Path(args.save)) if begins_anew or not _is_save(args, args.load) else None
    changed = saved_flags.changed_since(args, latest) if latest else []
    if latest and not changed:
        print_rank_0(f"note: this command wrote {latest}, so it resumes there. To start over, change --save.")
        return Source(latest, only_weights=False, is_restart=True)
    source = _named(args)
    if _endangers_others(args, source, latest):
        difference = f" (that run differs in {some(changed)})" if changed else ""
        to_continue = f"--load {args.save} without --finetune" if args.finetune else f"--load {args.save}"
        raise UserError(
            f"--save {args.save} holds another run's checkpoints, which this run would overwrite"
            f"{difference}. Give another --save folder; or, to continue that run, give {to_continue}."
        )
    return source


def _named(args: Args, only_flags: bool = False) -> Source | None:
    """The checkpoint that the load flags name."""
    load, pretrained = args.load, args.pretrained_checkpoint
    may_be_empty = load is None or _is_save(args, load) or (pretrained is not None and Path(load).is_dir())
    # While --load is empty, --ckpt-step is about the pretrained checkpoint.
    step = args.ckpt_step if pretrained is None or (load and store.saved(Path(load))) else None
    if load is not None and (folder := store.find(Path(load), step, only_flags)):
        return Source(folder, args.finetune or _is_new_beginning(args, folder))
    if not may_be_empty:
        raise UserError(
            f"--load {load} holds no checkpoint; check the path. "
            "To start afresh, drop --load or make it the --save folder."
        )
    if pretrained is not None:
        if folder := store.find(Path(pretrained), args.ckpt_step, only_flags):
            return Source(folder, only_weights=True)
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path.")
    if load is not None:
        for flag in ("exit_on_missing_checkpoint", "use_checkpoint_args", "moe_use_upcycling", "skip_train"):
            if getattr(args, flag):
                raise UserError(
                    f"--load {load} holds no checkpoint, and {flag_of(flag)} needs one; check the path."
                )
        print_rank_0(f"note: --load {load} holds no checkpoint yet; starting from random weights.")
    return None


def _is_new_beginning(args: Args, folder: Path) -> bool:
    """Imported weights have no run to resume, and neither has a dense model that becomes an MoE."""
    state = load_json_state(folder)
    is_import = folder.name == "release" or (state.get("iteration") == 0 and "optimizer" not in state)
    return is_import or (args.moe_use_upcycling and not saved_flags.of(state, folder)["num_moe_experts"])


def _endangers_others(args: Args, source: Source | None, latest: Path | None) -> bool:
    assert args.save
    held = store.saved(Path(args.save))
    if source is None or not (_is_save(args, source.folder.parent) or _is_save(args, source.folder)):
        return bool(held or latest)
    # Beside the weights it starts from, a new run writes and prunes only its own iterations.
    return source.only_weights and any(0 < iteration <= args.train_iters for iteration in held)


def _is_save(args: Args, path: str | Path | None) -> bool:
    return path is not None and args.save is not None and Path(path).resolve() == Path(args.save).resolve()
