"""Megatron's log line and evaluation block, which other people's scripts parse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import exp
from statistics import fmean

from megatron.training._monitor.records import Step


@dataclass(frozen=True)
class Speed:
    seconds_per_step: float
    tflops_per_device: float
    tokens_per_second: float
    """Of all ranks together."""
    mfu: float
    """In percent."""


def log_line(now: datetime, steps: Sequence[Step], train_iters: int, speed: Speed, throughput: bool) -> str:
    """Describe the `steps` since the last line: Megatron's fields in its order, then ours and the user's."""
    last, applied = steps[-1], [step for step in steps if step.applied]
    values = _means([step.values for step in applied])
    time_left = _duration((train_iters - last.iteration) * speed.seconds_per_step)
    fields = [
        ("consumed samples", last.consumed_samples, "12d"),
        ("elapsed time per iteration (ms)", 1000 * speed.seconds_per_step, ".1f"),
        ("throughput per GPU (TFLOP/s/GPU)", speed.tflops_per_device if throughput else None, ".1f"),
        ("learning rate", last.learning_rate, ".6E"),
        ("global batch size", last.batch_size, "5d"),
        ("lm loss", values.pop("lm loss", None), ".6E"),
        *((name, value, ".6E") for name, value in values.items()),
        ("loss scale", float(last.loss_scale), ".1f"),
        ("grad norm", last.grad_norm, ".3f"),
        ("num zeros", last.num_zeros, ""),
        ("params norm", last.params_norm, ".3f"),
        ("number of skipped iterations", len(steps) - len(applied), "3d"),
        ("number of nan iterations", sum(not step.is_finite for step in steps), "3d"),
        ("tokens per second", speed.tokens_per_second if throughput else None, ".1f"),
        ("time left", time_left if throughput else None, ""),
        ("MFU (%)", speed.mfu, ".3g"),
        *((name, value, ".4g") for name, value in _means([step.health for step in steps]).items()),
        *((name, value, ".6E") for name, value in _means([step.own for step in applied]).items()),
    ]
    head = f" [{now:%Y-%m-%d %H:%M:%S.%f}] iteration {last.iteration:8d}/{train_iters:8d} |"
    return head + "".join(f" {name}: {value:{spec}} |" for name, value, spec in fields if value is not None)


def _means(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each value over the steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: fmean(step[name] for step in steps if name in step) for name in names}


def evaluation_block(when: str, losses: Mapping[str, float], label: str = "") -> str:
    """Describe an evaluation. `when` is such as "iteration 1000 on test set", and `label` "-wiki"."""
    line = f" validation{label} loss at {when} | "
    for name, loss in losses.items():
        line += f"{name} value: {loss:.6E} | {name} PPL: {perplexity(loss):.6E} | "
    dashes = "-" * (len(line) + 1)
    return f"{dashes}\n{line}\n{dashes}"


def perplexity(loss: float) -> float:
    return exp(min(loss, 20))


def _duration(seconds: float) -> str:
    """Write a duration without colons, at which parsers split a field into its name and value."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m{seconds:02d}s"
