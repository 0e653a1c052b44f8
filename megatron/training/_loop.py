"""The training loop."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core import num_microbatches_calculator as batches
from megatron.core._base import hardware
from megatron.core._base.errors import RunError, UserError
from megatron.core._base.phases import phase
from megatron.core._step.microbatches import Metrics
from megatron.core._step.timing import timed
from megatron.core.optimizer._not_finite import NotFiniteError
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe._capacity import dropless
from megatron.training import checkpointing
from megatron.training._data.failures import DataError, Failures
from megatron.training._data.splitting import Split
from megatron.training._flags.args import Args
from megatron.training._flags.run import validates
from megatron.training._graphs.step import StepGraph, is_possible
from megatron.training._monitor import audits, bad_steps, garbage, largest_logit, totals
from megatron.training._monitor.log import Log
from megatron.training._monitor.records import Step
from megatron.training._position import Position
from megatron.training._stopping import GivenUp, Stopping
from megatron.training.global_vars import get_timers
from megatron.training.utils import print_rank_0

_ON_ALL_RANKS = NotFiniteError, DataError, audits.KernelMismatchError
_MICROBATCHES_IN_A_PASS = 64
"""Over a whole set. They keep a pipeline full, and a run can stop between two passes."""


class Evaluation(NamedTuple):
    losses: dict[str, float]
    tokens: int | None
    """That "lm loss" is the mean of, if they are those of a whole set."""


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
    failures: Failures = field(default_factory=Failures)
    _graph: StepGraph | None = None
    _is_in_a_pass: bool = False
    _saved_at: int = 0

    def __post_init__(self) -> None:
        self._stopping = Stopping(self.args)

    def run(self, stack: ExitStack, train: Split | None, valid: Split | None, test: Split | None) -> None:
        args = self.args
        if args.save and not args.skip_train:  # It takes seconds, which would make the first save look slow.
            importlib.import_module("torch.distributed.checkpoint")
        self._saved_at = self.position.iteration
        self._saved_by_time = args._recorded.setdefault("saved_by_time", [])
        stack.enter_context(self._stopping)
        stack.enter_context(checkpointing.background_saves(args))
        log = Log(args, self.model, stack)
        try:
            reason = self._train(train, valid, log) if train and not args.skip_train else None
            if reason is None:
                self._evaluate_at_the_end(valid, test, log)
        except GivenUp:
            reason = self._stopping.reason
            log.flush()
            self._save_the_last_good_step(log)
        except (UserError, RunError) as error:
            if isinstance(error, bad_steps.BrokenWeightsError):
                log.failed(str(error))
            # One rank cannot save alone, so all must have met the error at the same place.
            if isinstance(error, _ON_ALL_RANKS) or (args.world_size == 1 and self._is_in_a_pass):
                self._save_the_last_good_step(log)
                log.failed(str(error))
            raise
        if reason:
            print_rank_0(f"exiting at iteration {self.position.iteration}: {reason}")

    def _train(self, train: Split, valid: Split | None, log: Log) -> str | None:
        """Take the remaining steps. Return why the run stopped early, if it did."""
        args, stopping, skips = self.args, self._stopping, bad_steps.Skips()
        self.optimizer.clear_grads_while_updating()
        if is_possible(args, self.forward_step, log.monitor.own_routers.classes):
            self._graph = StepGraph(args, self.model, self.optimizer, log.monitor.loads.counts)
        for iteration in range(self.position.iteration + 1, args.train_iters + 1):
            step = self.train_step(train)
            self.flops += log.flops_per_sample * step.batch_size
            stopping.end_pass()
            reason = stopping.reason
            if _is_due(iteration, args.exit_interval):
                reason = reason or f"--exit-interval {args.exit_interval}"
            if iteration in (args.phase_transition_iterations or ()):
                reason = reason or "a phase of --phase-transition-iterations ends"
            ends = reason is not None or iteration == args.train_iters
            is_validated = valid and validates(args) and _is_due(iteration, args.eval_interval)
            is_asked_for = ends or _is_due(iteration, args.save_interval)
            saves = args.save and (is_asked_for or stopping.is_time_to_save)
            garbage.collect(args, before_evaluation=bool(is_validated))
            log.add(step, self.optimizer, flush=bool(is_validated or saves or ends))
            skips.add(step, is_last=iteration == args.train_iters)
            with log.paused():
                if valid and is_validated:
                    if not args.full_validation:
                        self.position.consumed_valid_samples += args.eval_iters * args.global_batch_size
                    self._report(valid, log)
                checkpointing.raise_if_a_save_failed()
                if saves and (ends or not skips.may_be_broken):
                    if not is_asked_for:
                        self._saved_by_time.append(iteration)
                    # Only a later step shows that these weights are sound, so the last checkpoint stays.
                    sound_up_to = iteration if ends else iteration - 1
                    self._save(log, None if skips.may_be_broken else sound_up_to)
            if stopping.reason or (reason and iteration < args.train_iters):
                return reason or stopping.reason
        return None

    def _evaluate_at_the_end(self, valid: Split | None, test: Split | None, log: Log) -> None:
        if valid and validates(self.args):
            self._report(valid, log, " on validation set")
        if test and self.args.eval_iters:
            self._report(test, log, " on test set", write=False)

    def _report(self, split: Split, log: Log, suffix: str = "", write: bool = True) -> None:
        for label, data in (split.sets or {"": split}).items():
            losses, tokens = self.evaluate(data)
            log.evaluation(losses, suffix, write, label, tokens)

    def _save_the_last_good_step(self, log: Log) -> None:
        """Save as things were before the unfinished step, and delete nothing."""
        if not (self.args.save and self.position.iteration > self._saved_at):
            return
        for chunk in self.model:
            chunk.close_step(taken=False)
        with suppress(bad_steps.BrokenWeightsError):
            self._save(log, sound_up_to=None)

    @phase("save")
    def _save(self, log: Log, sound_up_to: int | None) -> None:
        iteration = self.position.iteration
        bad_steps.require_finite_weights(self.optimizer, iteration)
        state = self.model, self.optimizer, self.scheduler, self.flops
        checkpointing.save(iteration, *state, sound_up_to, self._saved_by_time)
        self._saved_at = iteration
        self._stopping.saved()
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
        applied, grad_norm, num_zeros, finding = self._update(losses.get(("lm loss", 0)), batch_size)
        if applied:
            self.scheduler.step(increment=batch_size)
        self.position.iteration += 1
        self.position.consumed_train_samples += batch_size
        return Step(
            iteration=self.position.iteration,
            consumed_samples=self.position.consumed_train_samples,
            batch_size=batch_size,
            totals=losses | totals.of_metrics(metrics) | largest_logit.as_totals(self.model),
            applied=applied,
            learning_rate=self.scheduler.get_lr({}),
            loss_scale=optimizer.get_loss_scale().clone(),
            grad_norm=grad_norm,
            num_zeros=num_zeros,
            finding=finding,
        )

    def _update(self, loss: Tensor | None, batch_size: int) -> tuple[bool, float, int | None, str | None]:
        if self.failures.error:  # No rank takes a step for which one has a loss that is not finite.
            loss = torch.full((), torch.nan, device=hardware.accelerator())
        scale = self.optimizer.loss_scaler.state_dict()
        try:
            with timed(get_timers(), "optimizer", 1):
                result = bad_steps.guarded_step(self.args, self.optimizer, loss, batch_size)
        except NotFiniteError:
            self.failures.raise_on_all_ranks()
            raise
        applied, *_ = result
        if not applied:
            try:
                self.failures.raise_on_all_ranks()
            except DataError:  # It was no overflow.
                self.optimizer.loss_scaler.load_state_dict(scale)
                raise
        return result

    def _gradients(self, data: Split, must_be_eager: bool) -> tuple[list[Any], list[Metrics]]:
        """Run a step's passes, and return what the loss function and the routers reported."""
        microbatches, first_sample = batches.get_num_microbatches(), self.position.consumed_train_samples
        if self._graph and self._graph.takes_this_step and not must_be_eager:
            self._require_admission(microbatches)
            results = self._graph.forward_backward(data.iterators, microbatches)
            return results.reports, results.metrics
        metrics: list[Metrics] = []
        reports = self._forward_backward(data, microbatches, first_sample=first_sample, metrics=metrics)
        return reports, metrics

    @torch.no_grad()
    def evaluate(self, data: Split, keeps_capacity: bool = False) -> Evaluation:
        """Give every rank the losses over a whole set, or else over `--eval-iters` global batches.

        On a whole set experts drop no tokens, as the loss would then depend on the micro-batch size.
        """
        own: totals.Totals = {}
        capacity = dropless(self.model) if data.is_whole and not keeps_capacity else nullcontext()
        with timed(get_timers(), "evaluate", 0), capacity:
            self._set_training(False)
            for microbatches in self._passes(data):
                reports = self._forward_backward(data, microbatches, forward_only=True)
                if data.is_whole:
                    totals.require_counts(reports)
                own = totals.added(own, totals.of_losses(reports))
                self._stopping.end_pass()
            self._set_training(True)
        self.failures.raise_on_all_ranks()
        (sums,) = totals.of_all_ranks([own])
        losses = {name: float(totals.mean(total)) for (name, _), total in sums.items()}
        is_counted = data.is_whole and "lm loss" in losses
        return Evaluation(losses, round(sums["lm loss", 0][-1]) if is_counted else None)

    def _passes(self, data: Split) -> Iterator[int]:
        """Yield the number of micro-batches in each pass of an evaluation."""
        args = self.args
        samples_at_once = args.micro_batch_size * args.data_parallel_size
        if not data.is_whole:
            yield from repeat(args.global_batch_size // samples_at_once, args.eval_iters)
            return
        assert data.length
        for left in range(-(-data.length // samples_at_once), 0, -_MICROBATCHES_IN_A_PASS):
            yield min(left, _MICROBATCHES_IN_A_PASS)

    def _set_training(self, training: bool) -> None:
        for chunk in self.model:
            chunk.train(training)

    def _forward_backward(self, data: Split, microbatches: int, **keywords: Any) -> list[Any]:
        if self._graph:
            self._graph.release()
        if self._stopping.reason:
            raise GivenUp
        self._is_in_a_pass = True
        reports = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=data.iterators,
            model=self.model,
            num_microbatches=microbatches,
            seq_length=self.args.seq_length,
            micro_batch_size=self.args.micro_batch_size,
            admits=self._stopping.admits,
            **keywords,
        )
        self._is_in_a_pass = False
        self._require_admission(microbatches)
        return reports

    def _require_admission(self, microbatches: int) -> None:
        if not self._stopping.admits(microbatches - 1):
            raise GivenUp


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)
