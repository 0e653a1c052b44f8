"""When and where a run's steps are reported. Every rank makes the same calls; the last one prints."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from megatron.core._base.phases import phase
from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.timers import format_table
from megatron.core.transformer.moe._routing_pass import SINKHORN_METRICS
from megatron.core.utils import get_model_config
from megatron.training._flags import command_line, validation
from megatron.training._flags.args import Args
from megatron.training._flags.logs import LoggingConfig
from megatron.training._messages import only_a_warning
from megatron.training._monitor import (
    details,
    lines,
    links,
    metrics_file,
    records,
    routers,
    summary,
    timings,
    totals,
)
from megatron.training._monitor.metrics_file import MetricsFile
from megatron.training._monitor.monitor import Diagnosis, Monitor
from megatron.training._monitor.own_names import own_names
from megatron.training._monitor.records import Step
from megatron.training._monitor.writers import ScalarWriters
from megatron.training.global_vars import get_timers
from megatron.training.utils import is_last_rank, print_rank_0, print_rank_last

_MAX_UNREAD_STEPS = 100
_STEP_TIMERS = """
    forward-backward forward-compute backward-compute batch-generator forward-recv forward-send backward-recv
    backward-send forward-send-forward-recv forward-send-backward-recv backward-send-forward-recv
    backward-send-backward-recv forward-backward-send-forward-backward-recv layernorm-grads-all-reduce
    embedding-grads-all-reduce all-grads-sync params-all-gather optimizer-copy-to-main-grad
    optimizer-unscale-and-check-inf optimizer-clip-main-grad optimizer-count-zeros optimizer-inner-step
    optimizer-copy-main-to-model-params optimizer-muon optimizer
""".split()  # noqa: SIM905


class Log:
    def __init__(self, args: Args, model: Sequence[Any], stack: ExitStack) -> None:
        self._args, self._first_iteration = args, args.iteration + 1
        config = get_model_config(model[0])
        self.flops_per_sample = args.seq_length * flops_per_token(
            config, args.seq_length, args.padded_vocab_size
        )
        settings = command_line.build(LoggingConfig, args) if is_last_rank() else LoggingConfig()
        self._metrics: MetricsFile | None = None
        self._opening: dict[str, Any] = {}
        """For the line of this job's first step."""
        if not args.skip_train:
            self._check_links_and_open_metrics(model, stack)
        # Without a metrics file, nothing says whether a run went on past this checkpoint.
        went_back = args.iteration and not args.skip_train and (not self._metrics or self._metrics.went_back)
        writers = ScalarWriters(settings, validation.values(args), args.iteration if went_back else None)
        self._writers = stack.enter_context(closing(writers))
        self._unread: list[Step] = []
        self._interval: list[Step] = []
        self._seconds: np.ndarray | float = 0
        """By rank, phase and kind, since the last log line."""
        self._progress(f"Starting job at iteration {args.iteration}")
        self.monitor = Monitor(args, model, stack)
        self._clock = time.perf_counter()

    def _check_links_and_open_metrics(self, model: Sequence[Any], stack: ExitStack) -> None:
        args = self._args
        checked = links.check(args, model, self.flops_per_sample * args.global_batch_size)
        self._peak_flops = checked.peak_flops
        findings = [checked.warning] if checked.warning else []
        print_rank_0("\n".join([checked.speed, *findings]))
        described = "\n".join([summary.describe(args, model), checked.speed])
        details.report(args, described, checked.links)
        about = "\n".join([described, *checked.links])
        start = records.start(args, self.flops_per_sample)
        run = {"summary": about, "flags": validation.values(args), "start": start}
        self._opening = {"run": run, "findings": findings}
        path = args.metrics_file
        if not path and args.save:
            path = str(Path(args.save, metrics_file.NAME))
        if path and is_last_rank():
            self._metrics = stack.enter_context(closing(MetricsFile(Path(path), args.iteration)))

    @phase("logging")
    def add(self, step: Step, optimizer: Any, flush: bool) -> None:
        """Note a step.

        Values are read from the device only for a log line, on `flush`, or when many steps wait.
        """
        args, now = self._args, time.perf_counter()
        step.seconds = now - self._clock
        self._clock = now
        self.monitor.end_step(step.batch_size)
        if not step.applied:
            self.monitor.own_routers.check()
        if step.finding:
            print_rank_last(f"warning: {step.finding}")
        prints = step.iteration % args.log_interval == 0 or step.iteration == self._first_iteration
        has_writers = args.tensorboard_dir or args.wandb_project
        writes = has_writers and step.iteration % args.tensorboard_log_interval == 0
        if args.log_params_norm and (prints or writes):
            step.params_norm = optimizer.params_norm()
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

    def evaluation(
        self,
        losses: Mapping[str, float],
        suffix: str = "",
        write: bool = True,
        label: str = "",
        tokens: int | None = None,
    ) -> None:
        """Report an evaluation.

        `label` tells one of several validation sets from the others, as "-wiki" does.
        """
        args = self._args
        self.monitor.own_routers.check()
        print_rank_last(lines.evaluation_block(f"iteration {args.iteration}{suffix}", losses, label))
        get_timers().log(["evaluate"] if args.timing_log_level else [])
        if write:
            for name, loss in losses.items():
                title = f"{name} validation{label}"
                scalars = {title: loss, f"{title} ppl": lines.perplexity(loss)}
                self._writers.write(scalars, args.iteration, args.consumed_train_samples)
        if self._metrics:
            record = dict(losses) if tokens is None else {**losses, "tokens": tokens}
            self._metrics.write(args.iteration, {f"validation{label}" if write else "test": record})

    def flush(self) -> None:
        if self._unread:
            self._read()

    def failed(self, finding: str) -> None:
        """Record why the run ends here, on all ranks alike."""
        self.flush()
        if self._metrics:
            self._metrics.write(self._args.iteration, {"findings": [finding]})
        self.monitor.own_routers.check()

    def saved(self, flops: float) -> None:
        args = self._args
        get_timers().log(["save-checkpoint"] if args.timing_log_level else [])
        tokens = args.consumed_train_samples * args.seq_length
        event = "Saving async checkpoint" if args.async_save else "Saved checkpoint"
        self._progress(f"{event}\tIteration: {args.iteration}\tFLOPs: {flops:.2e}\tTokens: {tokens}")

    def _progress(self, event: str) -> None:
        args = self._args
        if args.log_progress and args.save and is_last_rank():
            line = f"{datetime.now():%Y-%m-%d %H:%M:%S}\t# ranks: {args.world_size}\t{event}\n"
            with only_a_warning("progress.txt"), Path(args.save, "progress.txt").open("a") as file:
                file.write(line)

    def _read(self) -> None:
        steps, self._unread = self._unread, []
        own_routers = self.monitor.own_routers.classes
        sums = [step.totals for step in steps]
        if own_routers:  # What they report may depend on the data.
            sums = totals.with_the_same_keys(sums)
        averages = totals.averages(sums)
        for step, means, found in zip(steps, averages, self.monitor.read(), strict=True):
            by_name, layers = defaultdict(list), defaultdict(dict, records.by_layer(found))
            for (name, layer), value in means.items():
                by_name[name].append(float(value))
                if layer:
                    layers[name][layer - 1] = float(value)
            step.values = {name: fmean(values) for name, values in by_name.items()}
            step.totals = {}
            step.health = routers.worst(found.health)
            step.health |= {name: step.values.pop(name) for name in SINKHORN_METRICS if name in step.values}
            if own_routers:
                step.own = {name: step.values.pop(name) for name in own_names(means, own_routers)}
            self._seconds = self._seconds + found.seconds
            for finding in found.findings:
                print_rank_last(finding)
            self._record(step, found, layers)
        self._interval += steps

    def _record(self, step: Step, found: Diagnosis, layers: Mapping[str, Mapping[int, float]]) -> None:
        args = self._args
        if step.iteration % args.tensorboard_log_interval == 0:
            each = {f"moe/{name}_layer_{n}": x for name, values in layers.items() for n, x in values.items()}
            scalars = records.scalars(step) | {"world-size": args.world_size} | each
            self._writers.write(scalars, step.iteration, step.consumed_samples)
        if self._metrics:
            opening, self._opening = self._opening, {}
            speed = self._speed([step])
            record = records.of_step(step) | {"tokens per second": speed.tokens_per_second}
            record |= {"MFU (%)": speed.mfu, "layers": layers} | opening
            skipped = [step.finding] if step.finding else []
            record["findings"] = [*opening.get("findings", ()), *skipped, *found.findings]
            count = step.iteration - self._first_iteration
            tables = records.tables(found, args.expert_model_parallel_size, count)
            self._metrics.write(step.iteration, record | tables)

    def _speed(self, steps: Sequence[Step]) -> lines.Speed:
        args, seconds = self._args, fmean(step.seconds for step in steps)
        samples_per_second = fmean(step.batch_size for step in steps) / seconds
        flops = samples_per_second * self.flops_per_sample / args.world_size
        return lines.Speed(
            seconds, flops / 1e12, samples_per_second * args.seq_length, 100 * flops / self._peak_flops
        )

    def _print(self) -> None:
        args, steps = self._args, self._interval
        last, speed = steps[-1], self._speed(steps)
        print_rank_last(lines.log_line(datetime.now(), steps, args.train_iters, speed, args.log_throughput))
        scalars = {"iteration-time": speed.seconds_per_step, "throughput": speed.tflops_per_device}
        ends = last.iteration % args.log_interval == 0  # The extra line after the first step ends nothing.
        scalars |= _device_memory() | self._timer_table(len(steps), reset=ends)
        self._writers.write(scalars, last.iteration, last.consumed_samples)
        self._interval = [] if ends else steps

    def _timer_table(self, steps: int, reset: bool) -> dict[str, float]:
        """Print it, and return each timer's seconds per step on its slowest rank."""
        by_phase = np.asarray(self._seconds) / steps
        if reset:
            self._seconds = 0
        if not self._args.timing_log_level:
            return {}
        seconds = get_timers().seconds_by_rank(_STEP_TIMERS, steps, reset) | timings.as_timers(by_phase)
        print_rank_last(format_table(seconds, self._args.timing_log_option))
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
