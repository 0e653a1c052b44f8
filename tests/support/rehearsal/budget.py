"""Holds training to the table "Waiting for the GPU" in docs/kernels.md.

Exempt are a run's first step, which moves constants to the device, and log lines, audits, evaluations
and saves.
"""

import threading

from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._loop import Trainer
from support.rehearsal import faults, waits

steps = []
"""The waits of each step so far, from its forward pass to its update."""


class _Watch:
    """Of one run."""

    def __init__(self, trainer, enforce):
        self._args, self._enforce = trainer.args, enforce
        self._first_iteration = trainer.args.iteration + 1
        self._layer_passes = 0
        self._checked = len(waits.log)
        for chunk in trainer.model:
            for module in chunk.modules():
                if isinstance(module, MoELayer):
                    module.register_forward_pre_hook(self._count_a_pass)

    def _count_a_pass(self, layer, inputs):
        self._layer_passes += 1

    def before_a_step(self):
        args, found = self._args, self._new_waits()
        writes_norm = args.log_params_norm and (args.tensorboard_dir or args.wandb_project)
        is_paused = self._is_due(
            args.log_interval,
            args.eval_iters and args.eval_interval,
            args.save and args.save_interval,
            writes_norm and args.tensorboard_log_interval,
        )
        if not is_paused:
            # A background save uploads a flag, and reads what all ranks make of it.
            self._require("the time between two steps", found, 2 * args.async_save)
        self._layer_passes = 0

    def after_a_step(self):
        args, found = self._args, self._new_waits()
        steps.append(found)
        splits_experts = args.expert_model_parallel_size * args.expert_tensor_parallel_size > 1
        if not self._is_due(args.kernel_audit_interval):
            row_counts = self._layer_passes if splits_experts else 0
            plans = (args.virtual_pipeline_model_parallel_size or 1) if args.moe_num_replica_experts else 0
            self._require("a step", found, 1 + row_counts + plans)

    def _is_due(self, *intervals):
        return any(interval and self._args.iteration % interval == 0 for interval in intervals)

    def _new_waits(self):
        found = waits.log[self._checked :]
        self._checked += len(found)
        own = threading.current_thread().name
        self._require("another thread", [wait for wait in found if wait.thread != own], 0)
        return [wait for wait in found if wait.thread == own]

    def _require(self, who, found, allowed):
        if self._enforce and self._args.iteration > self._first_iteration and len(found) > allowed:
            places = "; ".join(dict.fromkeys(f"{wait.why} at {wait.file}:{wait.line}" for wait in found))
            faults.fail(
                f"{who} waits for the device {len(found)} times; the table allows {allowed}: {places}"
            )


def install(enforce):
    train_step = Trainer.train_step

    def watched(trainer, data):
        if not hasattr(trainer, "watch"):
            trainer.watch = _Watch(trainer, enforce)
        trainer.watch.before_a_step()
        step = train_step(trainer, data)
        trainer.watch.after_a_step()
        return step

    Trainer.train_step = watched
