"""Joining the other ranks, also after `torchrun --max-restarts` has replaced them.

torchrun keeps one store for all attempts, so a restarted rank would read a dead rank's address from it. Each
attempt therefore gets a prefix. The restart count cannot serve, since machines may count differently.
"""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from megatron.core._base.errors import RunError
from megatron.training._launcher import STORE_FILE

_PAUSE_SECONDS = 0.02


def init_process_group(backend: str, timeout: timedelta) -> None:
    store, rank, world_size = next(dist.rendezvous(_address(), timeout=timeout))
    store.set_timeout(timeout)
    own = dist.PrefixStore(fresh_prefix(store, rank, world_size, timeout), store)
    dist.init_process_group(backend, timeout=timeout, store=own, rank=rank, world_size=world_size)


def _address() -> str:
    if file := os.environ.get(STORE_FILE):
        return f"file://{file}?rank={os.environ['RANK']}&world_size={os.environ['WORLD_SIZE']}"
    return "env://"


def fresh_prefix(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """Return rank 0's random word.

    Each rank asks for it under a word of its own, to which no old answer exists.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"asks/{rank}", word)
        prefix = store.get(f"answers/{word}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    while (missing := world_size - 1 - store.add(f"{word}/joined", 0)) > 0:
        if time.monotonic() > deadline:
            raise RunError(f"{missing} of {world_size} ranks did not start in {timeout}; see their logs.")
        asking = store.multi_get([f"asks/{other}" for other in range(1, world_size)])
        answers = [f"answers/{theirs.decode()}" for theirs in asking]
        store.multi_set(answers, [word] * len(answers))  # type: ignore[attr-defined]
        time.sleep(_PAUSE_SECONDS)
    return word
