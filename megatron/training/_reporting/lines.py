"""Megatron's log line and evaluation block, which other people's scripts parse."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from math import exp


@dataclass(frozen=True)
class Throughput:
    tflops_per_device: float
    tokens_per_second: float
    """Of all ranks together."""
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class Interval:
    """The steps since the last log line. A field at None is not printed."""

    time: datetime
    iteration: int
    train_iters: int
    consumed_samples: int
    seconds_per_iteration: float
    learning_rate: float
    global_batch_size: int
    lm_loss: float | None
    """None if every step was skipped."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Printed in this order after the loss."""
    loss_scale: float = 1.0
    grad_norm: float | None = None
    num_zeros: int | None = None
    params_norm: float | None = None
    skipped_iterations: int = 0
    nan_iterations: int = 0
    throughput: Throughput | None = None
    mfu: float | None = None
    """In percent."""
    health: Mapping[str, float] = field(default_factory=dict)
    """Of the routers."""


def log_line(interval: Interval) -> str:
    """Megatron's fields in Megatron's order. Ours come after them all."""
    speed = interval.throughput
    fields = [
        ("consumed samples", interval.consumed_samples, "12d"),
        ("elapsed time per iteration (ms)", 1000 * interval.seconds_per_iteration, ".1f"),
        ("throughput per GPU (TFLOP/s/GPU)", speed and speed.tflops_per_device, ".1f"),
        ("learning rate", interval.learning_rate, ".6E"),
        ("global batch size", interval.global_batch_size, "5d"),
        ("lm loss", interval.lm_loss, ".6E"),
        *((name, value, ".6E") for name, value in interval.metrics.items()),
        ("loss scale", interval.loss_scale, ".1f"),
        ("grad norm", interval.grad_norm, ".3f"),
        ("num zeros", interval.num_zeros, ""),
        ("params norm", interval.params_norm, ".3f"),
        ("number of skipped iterations", interval.skipped_iterations, "3d"),
        ("number of nan iterations", interval.nan_iterations, "3d"),
        ("tokens per second", speed and speed.tokens_per_second, ".1f"),
        ("time left", speed and _duration(speed.seconds_left), ""),
        ("MFU (%)", interval.mfu, ".3g"),
        *((name, value, ".4g") for name, value in interval.health.items()),
    ]
    head = f" [{interval.time:%Y-%m-%d %H:%M:%S.%f}]"
    head += f" iteration {interval.iteration:8d}/{interval.train_iters:8d} |"
    return head + "".join(f" {name}: {value:{spec}} |" for name, value, spec in fields if value is not None)


def evaluation_block(when: str, losses: Mapping[str, float]) -> str:
    """`when` is such as "iteration 1000" or "iteration 1000 on test set"."""
    line = f" validation loss at {when} | "
    for name, loss in losses.items():
        line += f"{name} value: {loss:.6E} | {name} PPL: {perplexity(loss):.6E} | "
    dashes = "-" * (len(line) + 1)
    return f"{dashes}\n{line}\n{dashes}"


def perplexity(loss: float) -> float:
    return exp(min(loss, 20))


def _duration(seconds: float) -> str:
    """Without colons, at which parsers split a field into its name and value."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m{seconds:02d}s"
