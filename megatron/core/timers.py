"""Named timers, reported across ranks in Megatron's formats."""

from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter

import torch

from megatron.core._base.errors import UserError
from megatron.core._base.phases import event
from megatron.core._parallel import comm

__all__ = ["Timer", "Timers"]

_MAX_LEVEL = 2
_MAX_UNREAD_SPANS = 1024
_HEADINGS = {
    "max": "max time across ranks (ms):",
    "minmax": "(min, max) time across ranks (ms):",
    "all": "times across ranks (ms):",
}


class Timer:
    """Adds up the spans between `start` and `stop`.

    Once the process uses CUDA, a span is a pair of events on the current stream, and only `elapsed` waits
    for the device.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._seconds = 0.0
        self._started: float | torch.cuda.Event | None = None
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def start(self, barrier: bool = False) -> None:
        """Start a span. With `barrier`, first wait for all ranks."""
        if self._started is not None:
            raise RuntimeError(f"The timer {self.name} is already running.")
        if barrier:
            comm.barrier(comm.world())
        self._started = event() if torch.cuda.is_initialized() else perf_counter()

    def stop(self, barrier: bool = False) -> None:
        if self._started is None:
            raise RuntimeError(f"The timer {self.name} is not running.")
        if barrier:
            comm.barrier(comm.world())
        if isinstance(self._started, float):
            self._seconds += perf_counter() - self._started
        else:
            self._unread.append((self._started, event()))
            if len(self._unread) > _MAX_UNREAD_SPANS:  # A timer that nobody reports must not hoard events.
                self._read_oldest()
        self._started = None

    def reset(self) -> None:
        self._seconds, self._started = 0.0, None
        self._unread.clear()

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Return seconds since the last reset. A running timer counts up to now and keeps running."""
        running = self._started is not None
        if running:
            self.stop(barrier)
        for _ in range(len(self._unread)):
            self._read_oldest()
        seconds = self._seconds
        if reset:
            self.reset()
        if running:
            self.start()
        return seconds

    def _read_oldest(self) -> None:
        start, stop = self._unread.popleft()
        stop.synchronize()
        self._seconds += start.elapsed_time(stop) / 1000


class _IdleTimer(Timer):
    """Stands in for every timer above the log level. It makes no barrier and reads 0."""

    def start(self, barrier: bool = False) -> None:
        pass

    def stop(self, barrier: bool = False) -> None:
        pass


class Timers:
    """Keeps a rank's named timers, and reports them. For a report, every rank must ask for the same names."""

    def __init__(self, log_level: int, log_option: str) -> None:
        if log_option not in _HEADINGS:
            raise UserError(f"log_option {log_option} is not supported; choose from {', '.join(_HEADINGS)}.")
        self._log_level, self._log_option = log_level, log_option
        self._timers: dict[str, Timer] = {}
        self._idle = _IdleTimer("idle")

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        """Return the timer `name`.

        A new one measures only if `log_level` (2 if None) is within the chosen level.
        """
        if name not in self._timers:
            level = _MAX_LEVEL if log_level is None else log_level
            if level > self._log_level:
                return self._idle
            self._timers[name] = Timer(name)
        return self._timers[name]

    def get_all_timers_string(
        self,
        names: Sequence[str] | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> str | None:
        """Return a table of milliseconds divided by `normalizer`, or None if no rank measured anything."""
        if barrier:
            comm.barrier(comm.world())
        if names is None:
            names = sorted(set().union(*comm.all_gather_objects(list(self._timers), comm.world())))
        seconds = self.seconds_by_rank(names, normalizer, reset)
        return format_table(seconds, self._log_option) if seconds else None

    def log(
        self,
        names: Sequence[str],
        rank: int | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Print the table on `rank`, by default the last."""
        table = self.get_all_timers_string(names, normalizer, reset, barrier)
        if rank is None:
            rank = comm.size(comm.world()) - 1
        if table and comm.rank(comm.world()) == rank:
            print(table, flush=True)

    def seconds_by_rank(
        self, names: Sequence[str], normalizer: float = 1.0, reset: bool = True
    ) -> dict[str, list[float]]:
        """Gather each rank's seconds over `normalizer`, and drop the names that no rank measured."""
        if normalizer <= 0:
            raise UserError(f"normalizer {normalizer} is out of range; it must be above 0.")
        if not names:
            return {}
        world = comm.world()
        mine = [self._timers.get(name, self._idle).elapsed(reset) / normalizer for name in names]
        row = torch.tensor([mine], dtype=torch.float64, device=comm.device(world))
        everyone = comm.all_gather(row, world)
        return {name: times for name, times in zip(names, everyone.T.tolist(), strict=True) if any(times)}


def format_table(seconds: Mapping[str, list[float]], option: str) -> str:
    lines = [_HEADINGS[option]]
    for name, times in seconds.items():
        ms = {rank: 1000 * time for rank, time in enumerate(times) if time > 0}
        if option == "all":
            lines.append(f"  {name}:")
            lines += [f"     rank {rank:2d}: {time:.2f}" for rank, time in ms.items()]
        else:
            low, high = f"{min(ms.values()):.2f}", f"{max(ms.values()):.2f}"
            shown = high if option == "max" else f"({low}, {high})"
            lines.append(f"    {name + ' ':.<48}: {shown}")
    return "\n".join(lines)
