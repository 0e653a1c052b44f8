"""When and where a run's steps are reported. Every rank makes the same calls; the last one prints."""

import math
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from megatron.core.utils import get_model_config
from megatron.training import _command_line
from megatron.training._flags import validation
from megatron.training._reporting import lines, totals
from megatron.training._reporting.config import LoggingConfig
from megatron.training._reporting.flops import flops_per_token
from megatron.training._reporting.writers import ScalarWriters
from megatron.training.global_vars import get_timers
from megatron.training.utils import is_last_rank, print_rank_last

_MAX_UNREAD_STEPS = 100
_STEP_TIMERS = """
    forward-backward forward-compute backward-compute batch-generator forward-recv forward-send backward-recv
    backward-send forward-send-forward-recv forward-send-backward-recv backward-send-forward-recv
    backward-send-backward-recv forward-backward-send-forward-backward-recv layernorm-grads-all-reduce
    embedding-grads-all-reduce all-grads-sync params-all-gather optimizer-copy-to-main-grad
    optimizer-unscale-and-check-inf optimizer-clip-main-grad optimizer-count-zeros optimizer-inner-step
    optimizer-copy-main-to-model-params optimizer
""".split()  # noqa: SIM905


@dataclass(kw_only=True)
class Step:
    iteration: int
    consumed_samples: int
    batch_size: int
    totals: totals.Totals
    applied: bool
    learning_rate: float
    """For the next step, as in Megatron's log."""
    loss_scale: Tensor
    grad_norm: float | None
    num_zeros: int | None
    params_norm: float | None = None
    seconds: float = 0.0
    values: dict[str, float] = field(default_factory=dict)
    """The losses and the metrics' means over layers, once `totals` have been read."""


class Log:
    def __init__(self, args: Namespace, model: Sequence[Any]) -> None:
        self._args, self._first_iteration = args, args.iteration + 1
        config = get_model_config(model[0])
        self.flops_per_sample = args.seq_length * flops_per_token(
            config, args.seq_length, args.padded_vocab_size
        )
        settings = _command_line.build(LoggingConfig, args) if is_last_rank() else LoggingConfig()
        self._writers = ScalarWriters(settings, validation.values(args))
        self._unread: list[Step] = []
        self._interval: list[Step] = []
        self._progress(f"Starting job at iteration {args.iteration}")
        self._clock = time.perf_counter()

    def add(self, step: Step, optimizer: Any, flush: bool) -> None:
        """Values are read from the device only for a log line, on `flush`, or when many steps wait."""
        args, earlier, self._clock = self._args, self._clock, time.perf_counter()
        step.seconds = self._clock - earlier
        prints = step.iteration % args.log_interval == 0 or step.iteration == self._first_iteration
        writes = (
            args.tensorboard_dir or args.wandb_project
        ) and step.iteration % args.tensorboard_log_interval == 0
        if args.log_params_norm and (prints or writes):
            step.params_norm = optimizer._params_norm()
        self._unread.append(step)
        if prints or flush or len(self._unread) >= _MAX_UNREAD_STEPS:
            self._read()
        if prints:
            self._print()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent inside belongs to no step."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def evaluation(self, losses: Mapping[str, float], suffix: str = "", write: bool = True) -> None:
        args = self._args
        print_rank_last(lines.evaluation_block(f"iteration {args.iteration}{suffix}", losses))
        get_timers().log(["evaluate"] if args.timing_log_level else [])
        for name, loss in losses.items() if write else ():
            scalars = {f"{name} validation": loss, f"{name} validation ppl": lines.perplexity(loss)}
            self._writers.write(scalars, args.iteration, args.consumed_train_samples)

    def saved(self, flops: float) -> None:
        args = self._args
        get_timers().log(["save-checkpoint"] if args.timing_log_level else [])
        tokens = args.consumed_train_samples * args.seq_length
        self._progress(f"Saved checkpoint\tIteration: {args.iteration}\tFLOPs: {flops:.2e}\tTokens: {tokens}")

    def close(self) -> None:
        self._writers.close()

    def _progress(self, event: str) -> None:
        args = self._args
        if args.log_progress and args.save and is_last_rank():
            Path(args.save).mkdir(parents=True, exist_ok=True)
            with Path(args.save, "progress.txt").open("a") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}\t# ranks: {args.world_size}\t{event}\n")

    def _read(self) -> None:
        steps, self._unread = self._unread, []
        for step, means in zip(steps, totals.averages([step.totals for step in steps]), strict=True):
            by_name = defaultdict(list)
            for (name, _), value in means.items():
                by_name[name].append(float(value))
            step.values, step.totals = {name: fmean(values) for name, values in by_name.items()}, {}
            if step.iteration % self._args.tensorboard_log_interval == 0:
                layers = {
                    f"moe/{name}_layer_{layer - 1}": float(x) for (name, layer), x in means.items() if layer
                }
                self._writers.write(self._scalars(step) | layers, step.iteration, step.consumed_samples)
        self._interval += steps

    def _scalars(self, step: Step) -> dict[str, float]:
        scalars = {
            "learning-rate": step.learning_rate,
            "batch-size": step.batch_size,
            "loss-scale": float(step.loss_scale),
            "world-size": self._args.world_size,
            "grad-norm": step.grad_norm,
            "num-zeros": step.num_zeros,
            "params-norm": step.params_norm,
        }
        return step.values | {name: value for name, value in scalars.items() if value is not None}

    def _print(self) -> None:
        args, steps, self._interval = self._args, self._interval, []
        last, applied = steps[-1], [step for step in steps if step.applied]
        values = {
            name: fmean(step.values[name] for step in applied) for name in (last.values if applied else ())
        }
        seconds = fmean(step.seconds for step in steps)
        samples_per_second = fmean(step.batch_size for step in steps) / seconds
        speed = lines.Throughput(
            samples_per_second * self.flops_per_sample / args.world_size / 1e12,
            samples_per_second * args.seq_length,
            (args.train_iters - last.iteration) * seconds,
        )
        interval = lines.Interval(
            time=datetime.now(),
            iteration=last.iteration,
            train_iters=args.train_iters,
            consumed_samples=last.consumed_samples,
            seconds_per_iteration=seconds,
            learning_rate=last.learning_rate,
            global_batch_size=last.batch_size,
            lm_loss=values.pop("lm loss", None),
            metrics=values,
            loss_scale=float(last.loss_scale),
            grad_norm=last.grad_norm,
            num_zeros=last.num_zeros,
            params_norm=last.params_norm,
            skipped_iterations=len(steps) - len(applied),
            nan_iterations=sum(not all(map(math.isfinite, step.values.values())) for step in steps),
            throughput=speed if args.log_throughput else None,
        )
        print_rank_last(lines.log_line(interval))
        scalars = {"iteration-time": seconds, "throughput": speed.tflops_per_device} | _device_memory()
        self._writers.write(scalars | self._timer_table(len(steps)), last.iteration, last.consumed_samples)

    def _timer_table(self, steps: int) -> dict[str, float]:
        """Print it, and return each timer's seconds per step on its slowest rank."""
        if not self._args.timing_log_level:
            return {}
        seconds = get_timers()._seconds_by_rank(_STEP_TIMERS, steps, reset=False)
        get_timers().log(_STEP_TIMERS, normalizer=steps)
        return {f"{name}-time": max(times) for name, times in seconds.items()}


def _device_memory() -> dict[str, float]:
    if not torch.cuda.is_initialized():
        return {}
    stats = torch.cuda.memory_stats()
    return {
        "mem-reserved-bytes": stats["reserved_bytes.all.current"],
        "mem-allocated-bytes": stats["allocated_bytes.all.current"],
        "mem-max-allocated-bytes": stats["allocated_bytes.all.peak"],
        "mem-allocated-count": stats["allocation.all.current"],
    }
