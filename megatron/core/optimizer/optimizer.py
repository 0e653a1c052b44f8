"""One optimizer step: measure the gradient, decide on all ranks alike, update."""

import warnings
from collections.abc import Mapping, Sequence
from math import isfinite, sqrt
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core._step.timing import timed
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.optimizer._groups import Groups
from megatron.core.optimizer._loss_scale import LossScale
from megatron.core.optimizer._matrix_rounds import plan_rounds
from megatron.core.optimizer._norms import squared_norms
from megatron.core.optimizer._not_finite import NotFiniteError, find_cause
from megatron.core.optimizer._shards import owned_shards
from megatron.core.optimizer._update import can_clear_gradients, update
from megatron.core.optimizer.optimizer_config import OptimizerConfig
from megatron.core.optimizer.qk_clip import modules_with

__all__ = ["MegatronOptimizer"]


class MegatronOptimizer:
    """Updates the chunks' weights from their `main_grad`, through fp32 masters where they have 16 bits.

    Every rank has the same `param_groups`, and each group has an `UpdateRule`.
    """

    def __init__(self, config: OptimizerConfig, model_chunks: Sequence[DistributedDataParallel]) -> None:
        self.config = config
        self.model_chunks = list(model_chunks)
        are_wrapped = all(isinstance(chunk, DistributedDataParallel) for chunk in self.model_chunks)
        if not self.model_chunks or not are_wrapped:
            raise UserError(
                "The optimizer needs a list of model chunks, each wrapped in "
                "megatron.core.distributed.DistributedDataParallel."
            )
        groups = _groups_for(config, self.model_chunks[0].config)
        for chunk in self.model_chunks:
            chunk.has_megatron_optimizer = True
        self._wait_for_weights()

        self.shards = list(owned_shards(groups, self.model_chunks))
        for shard in self.shards:
            shard.group.settings["params"].append(shard.master)
        self.param_groups = [group.settings for group in groups.all()]
        self._shard_of = {id(shard.placed.tensor): shard for shard in self.shards}
        self._members = [
            (
                group.rule,
                [shard for shard in self.shards if shard.group is group],
                plan_rounds(group, groups, self.model_chunks, self._shard_of),
            )
            for group in groups.all()
        ]
        """The rule, the shards and the rounds of whole matrices of each of `param_groups`."""
        self._row_scalers = modules_with("row_factors", self.model_chunks)
        self._largest_logits = modules_with("close_logits", self.model_chunks)
        for logits in self._largest_logits:
            logits.has_megatron_optimizer = True

        ranks = self.model_chunks[0].pg_collection
        self._axes = ranks.tp, ranks.dp_cp, ranks.pp
        """Together these process groups span all ranks."""
        self._device = self.shards[0].weight.device if self.shards else comm.device(comm.world())
        self._counted = torch.tensor([shard.replica == 0 for shard in self.shards], device=self._device)
        self.loss_scaler = LossScale(config)
        self._steps = 0
        self._masters_may_be_stale = True
        """Until the first step, or a load of its own state: a client may still be loading the model."""
        self._clears_grads = False
        self._has_given_its_scale = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the last step's gradients, unless `zero_grad_buffer` has already."""
        for chunk in self.model_chunks:
            if chunk.grads_are_final:
                chunk.zero_grad_buffer()

    def get_loss_scale(self) -> Tensor:
        self._has_given_its_scale = True
        return torch.full((1,), self.loss_scaler.scale, dtype=torch.float32, device=self._device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        self._has_given_its_scale = True
        return loss * self.loss_scaler.scale

    @torch.no_grad()
    def step(
        self, max_grad_norm: float | None = None, loss: Tensor | None = None
    ) -> tuple[bool, float, int | None]:
        """Update the weights. Return whether that was done, the gradient's norm, and its zeros if logged.

        The norm is that before clipping.
        All ranks call it, and all skip a gradient that is not finite or whose norm is above `max_grad_norm`.
        They do the same if the `loss` that any of them gives is not finite.
        A skipped step leaves weights, moments and expert biases as they were.
        """
        if any(group["lr"] is None for group in self.param_groups):
            raise UserError("The optimizer has no learning rate; set lr in OptimizerConfig.")
        self._require_hooks()
        norm, zeros = self._measure(self.config.log_num_zeros_in_grad, loss)
        is_spike = max_grad_norm is not None and norm > max_grad_norm
        taken = isfinite(norm) and not is_spike
        for chunk in self.model_chunks:
            chunk.close_step(taken)
        for logits in self._largest_logits:
            logits.close_logits()
        if taken:
            self._apply(self._divisor(norm))
            self.loss_scaler.update(overflowed=False)
        elif not isfinite(norm):
            must_raise = self.model_chunks[0].ddp_config.check_for_nan_in_grad
            if must_raise and not self.loss_scaler.is_dynamic:
                raise NotFiniteError(f"Optimizer step {self._steps + 1}", str(self.what_is_not_finite(loss)))
            self.loss_scaler.update(overflowed=True)
        return taken, norm, zeros

    def what_is_not_finite(self, loss: Tensor | None) -> str | None:
        """Say why the last step's norm is not finite. All ranks call it, with the `loss` they gave `step`.

        The answer is None for an overflow, which is how a dynamic loss scale finds its level.
        """
        return find_cause(self.shards, loss, self._axes, overflow_is_usual=self.loss_scaler.is_dynamic)

    def get_grad_norm(self) -> float:
        """Return the whole gradient's L2 norm, without the loss scale. All ranks call it, before `step`."""
        norm, _ = self._measure(count_zeros=False)
        return norm

    def params_norm(self) -> float:
        """Return the L2 norm of the whole model's master weights. All ranks call it."""
        self._wait_for_weights()
        squares = self._sum_of_squares([shard.master for shard in self.shards])
        return sqrt(self._total(squares).item())

    def clear_grads_while_updating(self) -> None:
        """Let the update zero the gradients, for a caller that ignores them from `step` to `zero_grad`."""
        updates_every_element = all(
            bucket.owners == 1 for chunk in self.model_chunks for bucket in chunk.buckets
        )
        self._clears_grads = updates_every_element and all(map(can_clear_gradients, self.shards))

    def reload_model_params(self) -> None:
        """Take the master weights from the model, after its weights alone were loaded or changed."""
        self._wait_for_weights()
        for shard in self.shards:
            shard.master.copy_(shard.weight)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, for the same layout only. `sharded_state_dict` loads into any."""
        self._refresh_masters()
        return self._common_state() | {"state": {shard.name: shard.state() for shard in self.shards}}

    def sharded_state_dict(
        self, model_sharded_state_dict: Any = None, is_loading: bool = False, metadata: Any = None
    ) -> dict[str, Any]:
        """Return the state for `dist_checkpointing`, in the parameters' shapes. No argument has an effect."""
        self._refresh_masters()
        return self._common_state() | {"state": {shard.name: shard.sharded_state() for shard in self.shards}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a `state_dict`, or what `dist_checkpointing.load` made of a `sharded_state_dict`."""
        if others := set(state_dict.get("rule", ())) - {self.config.optimizer}:
            raise UserError(
                f"The given state is that of {others.pop()}, but the optimizer is {self.config.optimizer}. "
                "To go on with a fresh one, load only the weights and call reload_model_params()."
            )
        given = state_dict.get("state", {})
        for shard in self.shards:
            for kind in shard.kinds:
                tensor = given.get(shard.name, {}).get(kind)
                if getattr(tensor, "shape", None) != shard.weight.shape:
                    raise UserError(
                        f"The given state has no {kind} of {len(shard.span)} values for {shard.placed.key}. "
                        "To change the layout, save and load sharded_state_dict() with dist_checkpointing."
                    )
        for shard in self.shards:
            shard.load_state(given.get(shard.name, {}))
        self._masters_may_be_stale = False
        self._steps = state_dict["step"]
        self.loss_scaler.load_state_dict(state_dict["grad_scaler"])

    def _refresh_masters(self) -> None:
        if self._masters_may_be_stale:
            with torch.no_grad():
                self.reload_model_params()

    def _require_hooks(self) -> None:
        """Refuse gradients that were not scaled or not reduced. One replica's are completed here."""
        if self.loss_scaler.scale != 1 and not self._has_given_its_scale:
            raise UserError(
                f"The optimizer divides gradients by the loss scale {self.loss_scaler.scale:g}, but no loss "
                "was multiplied by it; set config.grad_scale_func = optimizer.scale_loss."
            )
        first = self.model_chunks[0]
        if all(chunk.grads_are_final for chunk in self.model_chunks):
            return
        if comm.size(first.pg_collection.dp_cp) > 1 or first.config.calculate_per_token_loss:
            raise UserError(
                "The gradients were never reduced; set config.finalize_model_grads_func = "
                "finalize_model_grads, or call finalize_model_grads before optimizer.step."
            )
        finalize_model_grads(self.model_chunks)

    def _common_state(self) -> dict[str, Any]:
        """The rule's name is a key, so that every value is a number, as `assert_close` and the like need."""
        return {
            "rule": {self.config.optimizer: True},
            "step": self._steps,
            "grad_scaler": self.loss_scaler.state_dict(),
        }

    def _wait_for_weights(self) -> None:
        for chunk in self.model_chunks:
            chunk.finish_param_sync()

    def _measure(self, count_zeros: bool, loss: Tensor | None = None) -> tuple[float, int | None]:
        """Measure the gradient's norm and zeros, in the step's only read from the device."""
        timers = self.config.timers
        if any(bucket.is_reducing for chunk in self.model_chunks for bucket in chunk.buckets):
            raise UserError(
                "Gradients are still being reduced; call finalize_model_grads before the optimizer."
            )
        with timed(timers, "optimizer-unscale-and-check-inf", 1):
            squares = self._sum_of_squares([shard.grad for shard in self.shards])
            if loss is not None:
                squares += (0 * loss).sum()  # NaN, unless the loss is finite.
        with timed(timers, "optimizer-count-zeros", 1):
            zeros = torch.zeros_like(squares)
            for shard in self.shards:
                if count_zeros and shard.replica == 0:
                    zeros += len(shard.grad) - shard.grad.count_nonzero()
        with timed(timers, "optimizer-clip-main-grad", 1):
            total_squares, total_zeros = self._total(torch.stack([squares, zeros])).tolist()
        norm = sqrt(total_squares) / self.loss_scaler.scale
        return norm, int(total_zeros) if count_zeros else None

    def _sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        """Return this rank's term. A copy counts 0 times, which still lets its NaN or infinity through."""
        return (squared_norms(tensors, self._device) * self._counted).sum()

    def _total(self, terms: Tensor) -> Tensor:
        for group in self._axes:
            comm.all_reduce(terms, group)
        return terms

    def _divisor(self, norm: float) -> float:
        """Return the number that both removes the loss scale from a gradient and clips it."""
        if not self.config.clip_grad:
            return self.loss_scaler.scale
        return self.loss_scaler.scale * max(1.0, (norm + 1e-6) / self.config.clip_grad)

    def _apply(self, divisor: float) -> None:
        self._wait_for_weights()  # Those that no forward pass has used may still be arriving.
        self._refresh_masters()
        self._masters_may_be_stale = False
        self._steps += 1
        for settings, (rule, shards, rounds) in zip(self.param_groups, self._members, strict=True):
            update(
                rule,
                settings,
                shards,
                step=self._steps,
                divisor=divisor,
                clear_gradients=self._clears_grads,
                timers=self.config.timers,
            )
            for matrices in rounds:
                with timed(self.config.timers, f"optimizer-{settings['rule']}", 1):
                    matrices.run(settings, self._steps, divisor)
        self._scale_rows()
        for chunk in self.model_chunks:
            chunk.grads_are_zero = self._clears_grads

    def _scale_rows(self) -> None:
        """Let modules shrink their updated weights, as QK-clip does.

        A module's `row_factors()` yields parameters, each with a factor for every row that this rank holds.
        """
        for module in self._row_scalers:
            for parameter, factors in module.row_factors():
                if shard := self._shard_of.get(id(parameter)):
                    shard.scale_rows(factors)


def _groups_for(config: OptimizerConfig, model_config: ModelParallelConfig) -> Groups:
    """Make the groups, under the model's muP if it has that. The first rank gives the rule's warnings."""
    groups = Groups(config, getattr(model_config, "mup_width_mult", 1.0))
    if comm.rank(comm.world()) == 0:
        for caution in groups.rule.cautions(uses_mup=getattr(model_config, "use_mup", False)):
            warnings.warn(caution, stacklevel=4)
    return groups
