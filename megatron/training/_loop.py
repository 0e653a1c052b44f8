"""The training loop."""

import importlib
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron.core import num_microbatches_calculator as batches
from megatron.core._base.phases import phase
from megatron.core._parallel import comm
from megatron.core._step.microbatches import Metrics
from megatron.core._step.timing import timed
from megatron.core.optimizer._not_finite import NotFiniteError
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.training import checkpointing
from megatron.training._data.splitting import Split
from megatron.training._flags.args import Args
from megatron.training._graphs.step import StepGraph, is_possible
from megatron.training._monitor import audits, bad_steps, garbage, totals
from megatron.training._monitor.log import Log
from megatron.training._monitor.records import Step
from megatron.training._position import Position
from megatron.training.global_vars import get_timers
from megatron.training.utils import print_rank_0


@dataclass
class Trainer:
    args: Args
    model: list[Any]
    optimizer: Any
    scheduler: Any
    forward_step: Callable[..., Any]
    position: Position
    flops: float = 0
    """Of the whole run so far."""
    _started: float = field(default_factory=time.monotonic)
    _signalled: bool = False
    _graph: StepGraph | None = None

    def run(self, stack: ExitStack, train: Split | None, valid: Split | None, test: Split | None) -> None:
        args = self.args
        if args.save and not args.skip_train:  # It takes seconds, which would make the first save look slow.
            importlib.import_module("torch.distributed.checkpoint")
        if args.exit_signal_handler:
            earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        stack.enter_context(checkpointing.background_saves(args))
        log = Log(args, self.model, stack)
        if train and not args.skip_train and (reason := self._train(train, valid, log)):
            print_rank_0(f"exiting at iteration {self.position.iteration}: {reason}")
            return
        for split, name in ((valid, "validation"), (test, "test")):
            if split and args.eval_iters:
                log.evaluation(self.evaluate(split), f" on {name} set", write=name == "validation")

    def _train(self, train: Split, valid: Split | None, log: Log) -> str | None:
        """Returns why the run stopped early, if it did."""
        args = self.args
        self.optimizer.clear_grads_while_updating()
        if is_possible(args, self.forward_step, log.monitor.own_routers.classes):
            self._graph = StepGraph(args, self.model, self.optimizer, log.monitor.loads.counts)
        first_iteration = self.position.iteration + 1
        for iteration in range(first_iteration, args.train_iters + 1):
            try:
                step = self.train_step(train)
            except NotFiniteError as error:
                log.failed(str(error))
                raise
            except audits.KernelMismatchError as error:
                log.failed(str(error))
                if args.save and iteration > first_iteration:
                    self._save_before_this_step(log)
                raise
            self.flops += log.flops_per_sample * step.batch_size
            reason = self._reason_to_stop()
            validates = valid and args.eval_iters and _is_due(iteration, args.eval_interval)
            ends = reason is not None or iteration == args.train_iters
            saves = args.save and (ends or _is_due(iteration, args.save_interval))
            garbage.collect(args, before_evaluation=bool(validates))
            log.add(step, self.optimizer, flush=bool(validates or saves or ends))
            with log.paused():
                if valid and validates:
                    log.evaluation(self.evaluate(valid))
                    self.position.consumed_valid_samples += args.eval_iters * args.global_batch_size
                checkpointing.raise_if_a_save_failed()
                if saves:
                    self._save(log)
            if reason is not None and iteration < args.train_iters:
                return reason
        return None

    def _save_before_this_step(self, log: Log) -> None:
        for chunk in self.model:
            chunk.close_step(taken=False)
        self._save(log)

    @phase("save")
    def _save(self, log: Log) -> None:
        checkpointing.save_checkpoint(
            self.position.iteration, self.model, self.optimizer, self.scheduler, self.flops
        )
        log.saved(self.flops)

    def train_step(self, data: Split) -> Step:
        args, optimizer = self.args, self.optimizer
        batches.update_num_microbatches(self.position.consumed_train_samples)
        batch_size = batches.get_current_running_global_batch_size()
        for chunk in self.model:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        is_audited = audits.is_due(args)
        audited_layer = audits.begin(args, self.model) if is_audited else None
        reports, metrics = self._gradients(data, must_be_eager=is_audited)
        if is_audited:
            with phase("logging"):
                audits.finish(args, audited_layer)
        losses = totals.of_losses(reports)
        with timed(get_timers(), "optimizer", 1):
            applied, grad_norm, num_zeros, finding = bad_steps.guarded_step(
                args, optimizer, losses.get(("lm loss", 0)), batch_size
            )
        if applied:
            self.scheduler.step(increment=batch_size)
        self.position.iteration += 1
        self.position.consumed_train_samples += batch_size
        return Step(
            iteration=self.position.iteration,
            consumed_samples=self.position.consumed_train_samples,
            batch_size=batch_size,
            totals=losses | totals.of_metrics(metrics),
            applied=applied,
            learning_rate=self.scheduler.get_lr({}),
            loss_scale=optimizer.get_loss_scale().clone(),
            grad_norm=grad_norm,
            num_zeros=num_zeros,
            finding=finding,
        )

    def _gradients(self, data: Split, must_be_eager: bool) -> tuple[list[Any], list[Metrics]]:
        """Returns what the loss function and the routers reported."""
        microbatches, first_sample = batches.get_num_microbatches(), self.position.consumed_train_samples
        if self._graph and self._graph.takes_this_step and not must_be_eager:
            results = self._graph.forward_backward(data.iterators, microbatches)
            return results.reports, results.metrics
        metrics: list[Metrics] = []
        reports = self._forward_backward(data, microbatches, first_sample=first_sample, metrics=metrics)
        return reports, metrics

    @torch.no_grad()
    def evaluate(self, data: Split) -> dict[str, float]:
        """The losses over `--eval-iters` global batches, on every rank."""
        args = self.args
        microbatches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
        reports = []
        with timed(get_timers(), "evaluate", 0):
            self._set_training(False)
            for _ in range(args.eval_iters):
                reports += self._forward_backward(data, microbatches, forward_only=True)
            self._set_training(True)
        (losses,) = totals.averages([totals.of_losses(reports)])
        return {name: float(value) for (name, _), value in losses.items()}

    def _set_training(self, training: bool) -> None:
        for chunk in self.model:
            chunk.train(training)

    def _forward_backward(self, data: Split, microbatches: int, **keywords: Any) -> list[Any]:
        if self._graph:
            self._graph.release()
        return get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=data.iterators,
            model=self.model,
            num_microbatches=microbatches,
            seq_length=self.args.seq_length,
            micro_batch_size=self.args.micro_batch_size,
            **keywords,
        )

    def _reason_to_stop(self) -> str | None:
        """The same on all ranks."""
        args, minutes = self.args, self.args.exit_duration_in_mins
        if _is_due(self.position.iteration, args.exit_interval):
            return f"--exit-interval {args.exit_interval}"
        if minutes is None and not args.exit_signal_handler:
            return None
        own = [self._signalled, minutes is not None and time.monotonic() - self._started > 60 * minutes]
        flags = torch.tensor(own, dtype=torch.int32, device=comm.device(comm.world()))
        signalled, late = comm.all_reduce(flags, comm.world(), "max").tolist()
        return "received SIGTERM" if signalled else f"--exit-duration-in-mins {minutes}" if late else None


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)
