"""A run's checkpoints, in Megatron's directory convention, safe against a crash at any instant.

A checkpoint is written as `.iter_N.partial` and renamed to `iter_N` once it is whole. A folder cannot be
renamed over another, so an earlier `iter_N` waits as `.iter_N.old` in between, and stands in for it there.
A folder to be deleted becomes `.iter_N.deleted` first, so that half of it is never taken for a checkpoint.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing import _checksums
from megatron.core.dist_checkpointing._draft import Draft, remove, sync
from megatron.core.dist_checkpointing._format import read_json, refuse_other_formats
from megatron.core.dist_checkpointing._ranks import is_first_rank, on_first_rank
from megatron.core.dist_checkpointing._saving import write_state
from megatron.training._messages import log

TRACKER = "latest_checkpointed_iteration.txt"
_SIGNS_OF_A_CHECKPOINT = (_checksums.FILE, ".metadata", "*.distcp", "mp_rank_*")

ExtraFiles = Callable[[Path], None]


def save(
    root: Path,
    iteration: int,
    state: dict[str, Any],
    extra_files: ExtraFiles | None = None,
) -> Path:
    """Save the sharded `state`, on all ranks, and return its folder. Rank 0 calls `extra_files(folder)`."""
    if iteration < 0:
        raise UserError(f"Cannot save iteration {iteration}.")
    folder = root / folder_name(iteration)
    draft, failure = Draft.beside(folder), f"Cannot save {folder} (earlier checkpoints are kept)"
    on_first_rank(failure, lambda: _prepare(folder))
    try:
        _fill(draft.path, iteration, state, extra_files, failure)
        on_first_rank(failure, lambda: _publish(draft, iteration))
    finally:
        if is_first_rank():
            draft.discard()
    on_first_rank(failure, lambda: _delete(root, {iteration: _aside(folder, "old")}))
    return folder


def write(root: Path, iteration: int, state: dict[str, Any], extra_files: ExtraFiles) -> Path:
    """Write what `save` would, but in place, for one process whose empty `root` is itself a draft."""
    folder = root / folder_name(iteration)
    _fill(folder, iteration, state, extra_files, f"Cannot save {folder}")
    (root / TRACKER).write_text(str(iteration), "utf-8")
    return folder


def find(
    root: Path, iteration: int | None = None, only_flags: bool = False, falls_back: bool = True
) -> Path | None:
    """Choose and verify the folder to resume from, alike on all ranks. None means that `root` holds none.

    That is `iteration` if given, else the one the tracker names or the newest whole one before it. `root`
    may also be one checkpoint's own folder. Nothing on disk is changed. Only a resume `falls_back`, since it
    trains the lost steps again.

    `only_flags` is for a first look, before a full `find`: it hashes no tensors and prints no warning.
    """
    failure = f"Cannot load from {root}"
    folders, faults = candidates(root, iteration)
    for folder in folders:
        # What was passed over belongs in the message too, should this folder be in another format.
        found = _checksums.damage(folder, "; ".join([failure, *faults]), hash_tensors=not only_flags)
        if not found:
            if faults and not falls_back:
                earlier = read_json(folder / _checksums.FILE).get("iteration")
                raise UserError(
                    f"{failure}: {'; '.join(faults)}. Restore it from a copy, or give --ckpt-step {earlier} "
                    "to use that earlier one."
                )
            if faults and not only_flags:
                log.warning(f"{'; '.join(faults)}. Using {folder} instead.")
            return folder
        faults.append(f"{folder} is damaged ({'; '.join(found)})")
    if faults:
        raise UserError(
            f"{failure}: {'; '.join(faults)}. Restore it from a copy, or load another checkpoint."
        )
    return None


def candidates(root: Path, iteration: int | None) -> tuple[list[Path], list[str]]:
    """List the folders that `find` tries, in order, and what is already known to be wrong."""
    return on_first_rank(f"Cannot load from {root}", lambda: _candidates(root, iteration))


def saved(root: Path) -> dict[int, Path]:
    """List the folders under `root` by iteration, whole or not, newest first, alike on all ranks."""
    return on_first_rank(f"Cannot list {root}", lambda: _saved(root) if root.is_dir() else {})


def folder_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def _aside(folder: Path, why: str) -> Path:
    return folder.with_name(f".{folder.name}.{why}")


def _saved(root: Path) -> dict[int, Path]:
    """List the checkpoints, newest first. `iter_N` sorts after `.iter_N.old` and so overrides it."""
    matches = (re.fullmatch(r"iter_(\d{7,})|\.iter_(\d{7,})\.old", name) for name in sorted(os.listdir(root)))
    found = {int(match[1] or match[2]): root / match[0] for match in matches if match}
    return dict(sorted(found.items(), reverse=True))


def _prepare(folder: Path) -> None:
    """Clear up after a save that was killed."""
    root = folder.parent
    root.mkdir(parents=True, exist_ok=True)
    for iteration, path in _saved(root).items():
        if path.suffix == ".old":
            path.rename(root / folder_name(iteration))
    for name in os.listdir(root):
        if re.fullmatch(r"\.iter_\d{7,}\.(partial|old|deleted)", name):
            remove(root / name)
    refuse_other_formats(folder)


def _fill(
    folder: Path, iteration: int, state: dict[str, Any], extra_files: ExtraFiles | None, failure: str
) -> None:
    """Write all the files of one checkpoint, and last their checksums."""

    def add_extra_files() -> list[str]:
        if extra_files:
            extra_files(folder)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    write_state(state, folder, failure)
    _checksums.write(folder, on_first_rank(failure, add_extra_files), iteration, failure)


def _publish(draft: Draft, iteration: int) -> None:
    """Put the checkpoint in place and move the tracker.

    Everything that needs disk space comes before the first rename.
    """
    folder, root = draft.target, draft.target.parent
    tracker = _aside(root / TRACKER, "partial")
    tracker.write_text(str(iteration), "utf-8")
    sync(tracker)

    def set_earlier_aside() -> None:
        if os.path.lexists(folder):
            folder.rename(_aside(folder, "old"))

    draft.publish(set_earlier_aside)
    tracker.replace(root / TRACKER)
    sync(root)


@dataclass(frozen=True)
class Retention:
    """Says what a run deletes: never a later, visibly damaged or foreign checkpoint, or iteration 0."""

    keep_last: int | None = None
    keep_multiples_of: int | None = None
    passing: Collection[int] = ()
    """Saved only because time had passed, and so replaced by the next."""

    def prune(self, root: Path, newest: int) -> None:
        """Delete what is not to be kept once the checkpoints up to `newest` are there. All ranks call it."""
        on_first_rank(f"Cannot list {root}", lambda: _delete(root, self._doomed(root, newest)))

    def _doomed(self, root: Path, newest: int) -> dict[int, Path]:
        keep_last = self.keep_last or (1 if self.keep_multiples_of else None)
        if not (root.is_dir() and (keep_last or self.passing)):
            return {}
        own = {n: path for n, path in _saved(root).items() if 0 < n <= newest and _looks_whole(path)}
        doomed = [n for n in list(own)[1:] if n in self.passing]
        if keep_last:
            doomed += [n for n in own if n not in doomed][keep_last:]
        every = self.keep_multiples_of
        return {n: own[n] for n in doomed if not (every and n % every == 0)}


def _delete(root: Path, doomed: Mapping[int, Path]) -> None:
    try:
        for number, path in doomed.items():
            if os.path.lexists(path):
                remove(path.rename(_aside(root / folder_name(number), "deleted")))
    except OSError as error:
        log.warning(f"an old checkpoint could not be deleted ({error}).")


def abandon_after(root: Path, iteration: int, up_to: float) -> None:
    """Move the checkpoints after `iteration` to a folder of their own, as the run goes on another way."""

    def move() -> None:
        later = {n: path for n, path in _saved(root).items() if iteration < n <= up_to}
        tracker = _aside(root / TRACKER, "partial")
        if tracker.exists() and [tracker.read_text("utf-8")] == list(map(str, later)):
            return  # This run's own save, killed just before the tracker moved.
        if not later:
            return
        tracker.write_text(str(iteration), "utf-8")
        tracker.replace(root / TRACKER)
        names = (root / f"abandoned-{n}" for n in range(1, len(os.listdir(root)) + 1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        for number, path in later.items():
            path.rename(aside / folder_name(number))
        numbers = ", ".join(map(str, sorted(later)))
        log.info(f"The run went back to iteration {iteration}, so iterations {numbers} are moved to {aside}.")

    on_first_rank(f"Cannot move the later checkpoints of {root} aside", move)


def _looks_whole(folder: Path) -> bool:
    try:
        return not _checksums.inspect(folder)[1]
    except UserError:
        return False


def _candidates(root: Path, iteration: int | None) -> tuple[list[Path], list[str]]:
    if root.exists() and not root.is_dir():
        raise UserError(f"it is a file. Give the folder that holds {TRACKER}, or an iter_* folder.")
    saved = _saved(root) if root.exists() else {}
    tracker = root / TRACKER
    if not saved and any(any(root.glob(sign)) for sign in _SIGNS_OF_A_CHECKPOINT):
        if iteration is None or not _looks_whole(root):
            return [root], []
        saved = {read_json(root / _checksums.FILE).get("iteration", 0): root}
    held = f"the folder holds {', '.join(map(str, sorted(saved))) or 'no checkpoint'}"
    if iteration is not None:
        if iteration not in saved:
            raise UserError(f"there is no checkpoint of iteration {iteration} ({held}).")
        return [saved[iteration]], []
    if not tracker.exists():  # The first save was killed just before it wrote one, or folders were copied.
        return [*saved.values(), *root.glob("release")], []
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if text == "release":
        return [root / text], []
    if not re.fullmatch(r"[0-9]{1,18}", text):
        return list(saved.values()), [f"{tracker} holds {text[:40]!r}, not an iteration"]
    latest = int(text)
    faults = []
    if latest not in saved:
        faults.append(f"{tracker} names {folder_name(latest)}, which is missing ({held})")
    return [path for number, path in saved.items() if number <= latest], faults
