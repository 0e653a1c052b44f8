"""A rank's ties to the program that started it."""

import ctypes
import os
import platform
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from megatron.core._base.errors import RunError

STORE_FILE = "MEGATRON_STORE_FILE"
"""The variable in which `megatron launch` names the file through which its ranks meet."""
_PR_SET_PDEATHSIG = 1
_START_TIME = 19
"""Its place in /proc/PID/stat, counted from the field after the program's name."""


def _has_a_launcher() -> bool:
    return dist.is_torchelastic_launched() or STORE_FILE in os.environ


def end_with_the_launcher() -> None:
    """Keep a rank from outliving a launcher that gets SIGKILL, and saving beside the run that resumes it."""
    if not _has_a_launcher() or platform.system() != "Linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if _was_gone_already():
        raise RunError("The launcher has ended while this rank was starting.")


def _was_gone_already() -> bool:
    """Say whether the launcher ended before this rank could be tied to it.

    Importing torch takes seconds. torchrun's store is there from before it starts a rank until it ends.
    """
    if STORE_FILE in os.environ:
        return os.getppid() != int(Path(os.environ[STORE_FILE]).stem)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or dist.is_initialized():
        return False
    try:
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def seconds_since_launch(flags_read_at: float) -> float:
    """Count from the start of the launcher, if there is one, since it may have restarted this rank."""
    if _has_a_launcher():
        with suppress(OSError):
            fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
            started = int(fields[_START_TIME]) / os.sysconf("SC_CLK_TCK")
            return float(Path("/proc/uptime").read_text().split()[0]) - started
    return time.monotonic() - flags_read_at
