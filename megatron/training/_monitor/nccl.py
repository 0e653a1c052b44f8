"""What torch does when a collective of NCCL's fails, and how a run gets ahead of it.

`wait` only queues a wait on the device, so nothing is raised. A thread of torch's notices the timeout or the
broken link, and records an error on the group. It then sleeps for four times
TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC, a minute by default, and aborts the process. Of the values of
TORCH_NCCL_ASYNC_ERROR_HANDLING, 1 (torchrun's) and 3 (torch's) do that, 0 leaves the rank blocked, and 2 lets
it compute on with incomplete data. All four record the error first.
"""

import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from megatron.core._base.wording import rank_names
from megatron.core._parallel import comm

DUMP_SECONDS = 15
"""What torch allows for writing its record of the last collectives, once one has failed."""
_SLEEP_IN_DUMP_TIMES = 4
_LONGEST_SLEEP = 420
"""Seconds. After 480, the default TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC, another of torch's threads aborts."""


def delay_abort(seconds: float) -> None:
    """Have torch leave the process alive for this much longer. Call it before any group is made."""
    sleep = min(_SLEEP_IN_DUMP_TIMES * DUMP_SECONDS + seconds, _LONGEST_SLEEP)
    milliseconds = round(1000 * sleep / _SLEEP_IN_DUMP_TIMES)
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", str(milliseconds))


class Errors:
    """The errors that torch records on those of some groups that are NCCL's. Reading makes no CUDA call."""

    def __init__(self, groups: Iterable[comm.Group]) -> None:
        self._backends = []
        for group in dict.fromkeys(groups):
            if group is not None and "nccl" in dist.get_backend(group):
                backend = group._get_backend(torch.device("cuda"))
                if backend.name() == "nccl":
                    self._backends.append((backend, comm.members(group)))

    def first(self) -> str | None:
        for backend, members in self._backends:
            error = backend.get_error()
            if error != ErrorType.SUCCESS:
                how = "timed out" if error == ErrorType.TIMEOUT else "failed"
                return f"a collective of {rank_names(members)} has {how}"
        return None
