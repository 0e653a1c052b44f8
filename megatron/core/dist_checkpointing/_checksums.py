"""The sizes and checksums of a checkpoint's files. All ranks share the reading."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing._format import MARKER_FILE, read_json, refuse_other_formats
from megatron.core.dist_checkpointing._ranks import GROUP, on_every_rank, on_first_rank

FILE = "checksums.json"


def write(folder: Path, names: Sequence[str], iteration: int, failure: str) -> None:
    def add_file() -> None:
        files = {name: record for share in shares for name, record in share.items()}
        text = json.dumps({"iteration": iteration, "files": files}, indent=1, sort_keys=True)
        (folder / FILE).write_text(text, "utf-8")

    shares = on_every_rank(failure, lambda: {name: _record(folder / name) for name in _my_share(names)})
    on_first_rank(failure, add_file)


def require_whole(folder: Path, failure: str) -> None:
    """Verify a checkpoint, if it has checksums."""
    if on_first_rank(failure, (folder / FILE).exists) and (found := damage(folder, failure)):
        raise UserError(f"{failure}: it is damaged ({'; '.join(found)}). Restore it from a copy.")


def damage(folder: Path, failure: str, hash_tensors: bool = True) -> list[str]:
    """List what is wrong with the files of one checkpoint. The ranks share the reading."""
    files, found = on_first_rank(failure, partial(inspect, folder))
    files = {name: sha for name, sha in files.items() if hash_tensors or not name.endswith(".distcp")}
    if found:
        return found
    shares = on_every_rank(failure, partial(_mismatches, folder, files))
    return [problem for share in shares for problem in share]


def _my_share(names: Iterable[str]) -> list[str]:
    """Pick the files this rank reads: its own shard, if the layout is the same. Rank 0 takes the rest."""
    world = GROUP.get(comm.world())
    writers = {name: int(m[1]) if (m := re.match(r"__(\d+)_", name)) else 0 for name in names}
    return [name for name, writer in writers.items() if writer % comm.size(world) == comm.rank(world)]


def _sha256(path: Path) -> str:
    """Hash a file, once for as long as it stays as it is: choosing a checkpoint and loading it both check."""
    found = path.stat()
    return _hash(path.absolute(), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@lru_cache(maxsize=4096)
def _hash(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "sha256": _sha256(path)}


def inspect(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Return each file's expected checksum, and the damage that shows without reading the files."""
    refuse_other_formats(folder)
    try:
        records = read_json(folder / FILE)["files"]
        files = {name: (record["size"], record["sha256"]) for name, record in records.items()}
    except UserError as error:
        return {}, [str(error)]
    except (KeyError, TypeError, AttributeError):
        files = {}
    leads_outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in files)
    if MARKER_FILE not in files or leads_outside:
        return {}, [f"{FILE} is not a list of this folder's files"]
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
