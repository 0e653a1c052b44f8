"""A run's checkpoints, in Megatron's directory convention, safe against a crash at any instant.

A checkpoint is written as `.iter_N.partial` and renamed to `iter_N` once it is whole. A folder cannot be
renamed over another, so an earlier `iter_N` waits as `.iter_N.old` in between, and stands in for it there.
A folder to be deleted becomes `.iter_N.deleted` first, so that half of it is never taken for a checkpoint.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing._draft import Draft, remove, sync
from megatron.core.dist_checkpointing._format import MARKER_FILE, read_json, refuse_other_formats
from megatron.core.dist_checkpointing._ranks import is_first_rank, on_every_rank, on_first_rank
from megatron.core.dist_checkpointing._saving import write_state
from megatron.training._messages import log

TRACKER = "latest_checkpointed_iteration.txt"
_CHECKSUMS = "checksums.json"
_SIGNS_OF_A_CHECKPOINT = (_CHECKSUMS, ".metadata", "*.distcp", "mp_rank_*")

ExtraFiles = Callable[[Path], None]


def save(
    root: Path,
    iteration: int,
    state: dict[str, Any],
    extra_files: ExtraFiles | None = None,
    keep_last: int | None = None,
) -> Path:
    """Save the sharded `state`, on all ranks, and return its folder. Rank 0 calls `extra_files(folder)`."""
    if iteration < 0 or (keep_last is not None and keep_last < 1):
        raise UserError(f"Cannot save iteration {iteration} and keep the last {keep_last} checkpoints.")
    folder = root / folder_name(iteration)
    draft, failure = Draft.beside(folder), f"Cannot save {folder} (earlier checkpoints are kept)"
    on_first_rank(failure, lambda: _prepare(folder))
    try:
        _fill(draft.path, iteration, state, extra_files, failure)
        on_first_rank(failure, lambda: _publish(draft, iteration))
    finally:
        if is_first_rank():
            draft.discard()
    on_first_rank(failure, lambda: _prune(root, iteration, keep_last))
    return folder


def write(root: Path, iteration: int, state: dict[str, Any], extra_files: ExtraFiles) -> Path:
    """Write what `save` would, but in place, for one process whose empty `root` is itself a draft."""
    folder = root / folder_name(iteration)
    _fill(folder, iteration, state, extra_files, f"Cannot save {folder}")
    (root / TRACKER).write_text(str(iteration), "utf-8")
    return folder


def find(root: Path, iteration: int | None = None, only_flags: bool = False) -> Path | None:
    """Choose and verify the folder to resume from, alike on all ranks. None means that `root` holds none.

    That is `iteration` if given, else the one the tracker names or the newest whole one before it. `root`
    may also be one checkpoint's own folder. Nothing on disk is changed.

    `only_flags` is for a first look, before a full `find`: it hashes no tensors and prints no warning.
    """
    failure = f"Cannot load from {root}"
    folders, faults = candidates(root, iteration)
    for folder in folders:
        # What was passed over belongs in the message too, should this folder be in another format.
        found = damage(folder, "; ".join([failure, *faults]), hash_tensors=not only_flags)
        if not found:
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


def damage(folder: Path, failure: str, hash_tensors: bool = True) -> list[str]:
    """List what is wrong with the files of one checkpoint. The ranks share the reading."""
    files, found = on_first_rank(failure, partial(_inspect, folder))
    files = {name: sha for name, sha in files.items() if hash_tensors or not name.endswith(".distcp")}
    if found:
        return found
    shares = on_every_rank(failure, partial(_mismatches, folder, files))
    return [problem for share in shares for problem in share]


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


def _my_share(names: Iterable[str]) -> list[str]:
    """Pick the files this rank reads: its own shard, if the layout is the same. Rank 0 takes the rest."""
    world = comm.world()
    writers = {name: int(m[1]) if (m := re.match(r"__(\d+)_", name)) else 0 for name in names}
    return [name for name, writer in writers.items() if writer % comm.size(world) == comm.rank(world)]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "sha256": _sha256(path)}


def _fill(
    folder: Path, iteration: int, state: dict[str, Any], extra_files: ExtraFiles | None, failure: str
) -> None:
    """Write all the files of one checkpoint, and last their checksums."""

    def add_extra_files() -> list[str]:
        if extra_files:
            extra_files(folder)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def add_checksums() -> None:
        files = {name: record for share in shares for name, record in share.items()}
        text = json.dumps({"iteration": iteration, "files": files}, indent=1, sort_keys=True)
        (folder / _CHECKSUMS).write_text(text, "utf-8")

    write_state(state, folder, failure)
    names = on_first_rank(failure, add_extra_files)
    shares = on_every_rank(failure, lambda: {name: _record(folder / name) for name in _my_share(names)})
    on_first_rank(failure, add_checksums)


def _publish(draft: Draft, iteration: int) -> None:
    """Everything that needs disk space comes before the first rename."""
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


def _prune(root: Path, iteration: int, keep_last: int | None) -> None:
    """Delete old checkpoints. Later, visibly damaged and foreign ones, and iteration 0, do not count."""
    try:
        doomed = {iteration: _aside(root / folder_name(iteration), "old")}
        if keep_last is not None:
            earlier = [
                (n, path) for n, path in _saved(root).items() if 0 < n < iteration and _looks_whole(path)
            ]
            doomed.update(earlier[keep_last - 1 :])
        for number, path in doomed.items():
            if os.path.lexists(path):
                remove(path.rename(_aside(root / folder_name(number), "deleted")))
    except OSError as error:
        log.warning(f"iteration {iteration} is saved, but an old checkpoint could not be deleted ({error}).")


def _looks_whole(folder: Path) -> bool:
    try:
        return not _inspect(folder)[1]
    except UserError:
        return False


def _candidates(root: Path, iteration: int | None) -> tuple[list[Path], list[str]]:
    if root.exists() and not root.is_dir():
        raise UserError(f"it is a file. Give the folder that holds {TRACKER}, or an iter_* folder.")
    saved, tracker = _saved(root) if root.exists() else {}, root / TRACKER
    if not saved and any(any(root.glob(sign)) for sign in _SIGNS_OF_A_CHECKPOINT):
        if iteration is None or not _looks_whole(root):
            return [root], []
        saved = {read_json(root / _CHECKSUMS).get("iteration", 0): root}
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
    absent = (
        [] if int(text) in saved else [f"{tracker} names {folder_name(int(text))}, which is missing ({held})"]
    )
    return [path for number, path in saved.items() if number <= int(text)], absent


def _inspect(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Return each file's expected checksum, and the damage that shows without reading the files."""
    refuse_other_formats(folder)
    try:
        records = read_json(folder / _CHECKSUMS)["files"]
        files = {name: (record["size"], record["sha256"]) for name, record in records.items()}
    except UserError as error:
        return {}, [str(error)]
    except (KeyError, TypeError, AttributeError):
        files = {}
    leads_outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in files)
    if MARKER_FILE not in files or leads_outside:
        return {}, [f"{_CHECKSUMS} is not a list of this folder's files"]
    damage = []
    for name, (expected, _) in files.items():
        if not os.path.isfile(folder / name):
            damage.append(f"{name} is missing")
        elif (size := (folder / name).stat().st_size) != expected:
            damage.append(f"{name} has {size} bytes, not {expected}")
    return {name: checksum for name, (_, checksum) in files.items()}, damage


def _mismatches(folder: Path, files: dict[str, str]) -> list[str]:
    damage = []
    for name in _my_share(files):
        try:
            if _sha256(folder / name) != files[name]:
                damage.append(f"{name} does not match its checksum")
        except OSError as error:
            damage.append(f"{name} is unreadable: {error.strerror}")
    return damage
