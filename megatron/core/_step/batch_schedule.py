"""The global batch size as a pure function of the samples consumed so far."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from megatron.core._base.errors import ConfigError

_MAX_RAMP_SIZES = 100_000
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = r"((?:\d{1,20}(?:\.\d*)?|\.\d+)(?:E\+?\d\d?)?)([KMBT]?)"


@dataclass(frozen=True)
class BatchSchedule:
    """A constant, ramped or stepped batch size. Raises ConfigError if any of its sizes cannot be run."""

    micro_batch_size: int
    data_parallel_size: int
    global_batch_size: int | None = None
    """None is one microbatch on each data-parallel rank."""
    rampup_batch_size: Sequence[int] | None = None
    """First size, increment, and the samples over which to reach `global_batch_size`."""
    step_batch_size_schedule: str | None = None
    """Such as "0:768 250B:1536". Thresholds count tokens if `seq_length` is given, else samples."""
    seq_length: int | None = None
    decrease_batch_size_if_needed: bool = False
    """Round each size down to whole microbatches, instead of refusing it."""
    _sizes: dict[int, int] = field(init=False, repr=False, compare=False)
    _starts: list[int] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if problems := list(self._setting_problems()):
            raise ConfigError(problems)
        if self.step_batch_size_schedule is not None:
            source = f'--step-batch-size-schedule "{self.step_batch_size_schedule}"'
            sizes = _stepped(source, self.step_batch_size_schedule, self.seq_length or 1)
        else:
            target = self.global_batch_size or self._unit
            source, sizes = f"--global-batch-size {target}", {0: target}
            if self.rampup_batch_size is not None:
                source = f"--rampup-batch-size {' '.join(map(str, self.rampup_batch_size))} with {source}"
                sizes = _ramped(source, self.rampup_batch_size, target)
        vars(self).update(_sizes=sizes, _starts=list(sizes))
        self._check_sizes(source)

    def nominal(self, consumed: int) -> int:
        """Return the size asked for, of the step that starts after `consumed` samples."""
        return self._sizes[self._starts[bisect_right(self._starts, consumed) - 1]]

    def microbatches(self, consumed: int) -> int:
        """Count how many microbatches each data-parallel rank runs in that step."""
        return self.nominal(consumed) // self._unit

    def running(self, consumed: int) -> int:
        """Count the samples which that step consumes."""
        return self.microbatches(consumed) * self._unit

    @property
    def final(self) -> int:
        """Return the running size once the schedule has ended."""
        return self.running(self._starts[-1])

    def iterations_for(self, samples: int, consumed: int = 0) -> int:
        """Count the whole steps that `samples` are enough for, of which `consumed` are gone already."""
        iterations, _ = self._advance(consumed, max_samples=max(samples, consumed))
        return iterations

    def samples_for(self, iterations: int, consumed: int = 0) -> int:
        """Return the total that `consumed` samples grow to in `iterations` more steps."""
        _, samples = self._advance(consumed, max_iterations=iterations)
        return samples

    @property
    def _unit(self) -> int:
        return self.micro_batch_size * self.data_parallel_size

    def _advance(
        self, consumed: int, max_iterations: float = inf, max_samples: float = inf
    ) -> tuple[int, int]:
        """Count the steps taken and the samples consumed when the next step would pass either limit."""
        iterations = 0
        for end in [*self._starts[1:], inf]:
            size = self.running(consumed)
            to_end = inf if end == inf else max(0, -((consumed - end) // size))
            affordable = inf if max_samples == inf else (max_samples - consumed) // size
            steps = int(min(to_end, affordable, max_iterations - iterations))
            iterations, consumed = iterations + steps, consumed + steps * size
        return iterations, consumed

    def _setting_problems(self) -> Iterator[str]:
        for name, value in [
            ("--micro-batch-size", self.micro_batch_size),
            ("data-parallel size", self.data_parallel_size),
            ("--global-batch-size", self.global_batch_size),
            ("--seq-length", self.seq_length),
        ]:
            if value is not None and value < 1:
                yield f"{name} {value} is out of range; it must be at least 1."
        if self.step_batch_size_schedule is not None:
            for flag, other in [
                ("--global-batch-size", self.global_batch_size),
                ("--rampup-batch-size", self.rampup_batch_size),
            ]:
                if other is not None:
                    yield f"--step-batch-size-schedule sets every batch size; remove it or {flag} {other}."

    def _check_sizes(self, source: str) -> None:
        unit = self._unit
        sizes = dict.fromkeys(self._sizes.values())
        if self.decrease_batch_size_if_needed:
            misfits = [size for size in sizes if size < unit]
        else:
            misfits = [size for size in sizes if size < unit or size % unit]
        if not misfits:
            return
        ways = []
        for size in misfits[:4]:
            below = size - size % unit
            nearest = f"{below} or {below + unit}" if below else str(unit)
            ways.append(f"for {size} use {nearest}")
        if len(misfits) > len(ways):
            ways.append(f"likewise for {len(misfits) - len(ways)} more")
        if self.rampup_batch_size is not None:
            ways.append(f"a start, increment and global size that are multiples of {unit} always work")
        raise ConfigError(
            [
                f"{source}: a batch must be a multiple of --micro-batch-size {self.micro_batch_size} x "
                f"data-parallel size {self.data_parallel_size} = {unit}; {'; '.join(ways)}."
            ]
        )


def _ramped(source: str, ramp: Sequence[int], target: int) -> dict[int, int]:
    """Return a ramp's sizes, by the sample count at which each starts."""
    numbers = [int(word) for word in ramp if str(word).isdecimal()]
    if len(ramp) != 3 or len(numbers) != 3 or 0 in numbers[:2] or numbers[2] >= 2**62:
        raise ConfigError([f"{source}: give a first size and an increment above 0, then a sample count."])
    first, increment, samples = numbers
    count, spare = divmod(target - first, increment)
    if count < 0:
        raise ConfigError([f"{source}: start at {target} or less, or raise --global-batch-size."])
    if spare:
        nearest = f"{target - spare} or {target - spare + increment}"
        raise ConfigError([f"{source}: the increments miss {target}; use --global-batch-size {nearest}."])
    if count > _MAX_RAMP_SIZES:
        raise ConfigError([f"{source}: at most {_MAX_RAMP_SIZES} increments are supported; use larger ones."])
    if not (count and samples):
        return {0: target}
    # Megatron's floating-point quotient decides, so that a size changes on the very same step.
    period, counts = samples / count, range(samples + 1)
    return {
        bisect_left(counts, n, key=lambda consumed: int(consumed / period)): first + n * increment
        for n in range(count + 1)
    }


def _stepped(source: str, schedule: str, tokens_per_sample: int) -> dict[int, int]:
    """Return a schedule's sizes, by the sample count at which each starts."""
    entries = []
    for word in schedule.replace(",", " ").split():
        if not (match := re.fullmatch(f"{_NUMBER}:{_NUMBER}", word.upper())):
            raise ConfigError([f'{source}: {word} is not THRESHOLD:SIZE, as in "0:768 250B:1536".'])
        threshold = int(float(match[1]) * _SUFFIXES[match[2]])
        size = int(float(match[3]) * _SUFFIXES[match[4]])
        entries.append((threshold // tokens_per_sample, size))
    entries.sort()
    if not entries or entries[0][0] != 0:
        raise ConfigError([f'{source}: give a size for threshold 0, as in "0:768 250B:1536".'])
    for (start, _), (following, _) in pairwise(entries):
        if start == following:
            raise ConfigError([f"{source}: two thresholds fall on sample {start}; move or remove one."])
    return dict(entries)
