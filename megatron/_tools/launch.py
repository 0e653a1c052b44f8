"""`megatron launch`: `megatron pretrain` on several ranks of this machine, which no other machine can reach.

torchrun's stores listen on all interfaces. These ranks meet through a file, and talk over loopback.
"""

import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron.core._base.errors import UserError
from megatron.training._launcher import STORE_FILE

_USAGE = "usage: megatron launch RANKS [the flags of megatron pretrain]"
_MOST_RANKS = 256
_SECONDS_TO_END = 30


def main(argv: Sequence[str]) -> None:
    count, *flags = argv or [""]
    if "--help" in argv or "-h" in argv:
        print(
            f"{_USAGE}\n\nA rank is one process, with a GPU if there are any. See megatron pretrain --help."
        )
        return
    if not count.isdecimal() or not 1 <= int(count) <= _MOST_RANKS:
        raise UserError(f"Give the number of ranks first, from 1 to {_MOST_RANKS}.\n{_USAGE}")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, f"{os.getpid()}.store")
        ranks = [_start(rank, int(count), store, flags) for rank in range(int(count))]
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: _tell(ranks, number))
        sys.exit(_wait(ranks))


def _start(rank: int, count: int, store: Path, flags: Sequence[str]) -> subprocess.Popen:
    loopback = "lo0" if platform.system() == "Darwin" else "lo"
    environment = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1))} | dict(os.environ)
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, STORE_FILE: str(store)}
    environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    environment |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    command = [sys.executable, "-u", "-m", "megatron.cli", "pretrain", *flags]
    # In a session of its own, a rank hears Ctrl-C only once: from this process.
    return subprocess.Popen(command, env=environment, start_new_session=True)


def _tell(ranks: Sequence[subprocess.Popen], number: int) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _wait(ranks: Sequence[subprocess.Popen]) -> int:
    """Return the status of the first rank that fails, once the others have ended too."""
    for _ in ranks:
        _, outcome = os.wait()
        if status := os.waitstatus_to_exitcode(outcome):
            signal.signal(signal.SIGALRM, lambda *_: _tell(ranks, signal.SIGKILL))
            signal.alarm(_SECONDS_TO_END)
            _tell(ranks, signal.SIGTERM)
            for rank in ranks:
                rank.wait()
            return status if status > 0 else 128 - status
    return 0
