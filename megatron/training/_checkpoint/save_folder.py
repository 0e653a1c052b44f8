"""What a run makes sure of before its first step: that `--save` is its alone, shared, and large enough."""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.wording import rank_names, size
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing._format import is_main_copy, sharded_leaves
from megatron.core.dist_checkpointing._ranks import on_first_rank
from megatron.core.dist_checkpointing.mapping import ShardedTensor

_LOCK = ".lock"
_SECONDS_TO_APPEAR = 5
"""For a new file, on the other machines of a network file system."""


@contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Hold `root` on all ranks. The system frees the lock of a run that is killed."""
    failure = f"Cannot use --save {root}"
    with ExitStack() as stack:
        on_first_rank(failure, lambda: stack.enter_context(_locked(root)))
        if comm.size(comm.world()) > 1:
            _require_shared(root, failure)
        yield


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    is_new = not root.exists()
    root.mkdir(parents=True, exist_ok=True)
    path = root / _LOCK
    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its holder has just left.
        except OSError as error:  # Some network file systems have no locks.
            is_taken = error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT)
        if is_taken:
            raise UserError("another run is saving there. Wait until it has ended, or give another folder.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            if is_new and not any(root.iterdir()):
                root.rmdir()


def _require_shared(root: Path, failure: str) -> None:
    def leave_a_sign() -> str:
        for earlier in root.glob(".shared-*"):
            earlier.unlink()
        sign = root / f".shared-{uuid.uuid4().hex}"
        sign.touch()
        return sign.name

    sign = root / on_first_rank(failure, leave_a_sign)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not sign.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    sees_it = comm.all_gather_objects(sign.exists(), comm.world())
    on_first_rank(failure, sign.unlink)
    if blind := [rank for rank, sees in enumerate(sees_it) if not sees]:
        raise UserError(
            f"{failure}: it is another folder on {rank_names(blind)} than on rank 0. Give one that all "
            "machines share."
        )


def require_room(root: Path, state: Mapping[str, Any]) -> None:
    """Refuse a disk on which the tensors of `state` do not fit once. It is a collective."""
    tensors = (leaf for leaf in sharded_leaves(state) if isinstance(leaf, ShardedTensor))
    own = sum(tensor.data.nbytes for tensor in tensors if is_main_copy(tensor))
    needed = sum(comm.all_gather_objects(own, comm.world()))
    total, _, free = on_first_rank(f"Cannot use --save {root}", lambda: tuple(shutil.disk_usage(root)))
    if total and free < needed:  # Some file systems report no size.
        raise UserError(
            f"--save {root} has {size(free)} free, and a checkpoint takes {size(needed)}. Make room, or give "
            "another folder."
        )
