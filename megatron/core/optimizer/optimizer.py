"""One optimizer step: measure the gradient, decide on all ranks alike, update."""

from collections.abc import Mapping, Sequence
from math import isfinite, sqrt
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import RunError, UserError
from megatron.core._base.sharding import Placed
from megatron.core._parallel import comm
from megatron.core._step.timing import timed
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer._loss_scale import LossScale
from megatron.core.optimizer._norms import squared_norms
from megatron.core.optimizer._shards import Shard, owned_shards
from megatron.core.optimizer._update import can_clear, update
from megatron.core.optimizer.optimizer_config import OptimizerConfig

__all__ = ["MegatronOptimizer"]

_VOCABULARY_MATRICES = ("embedding.word_embeddings.weight", "output_layer.weight")
_NAMED = 3
"""Parameters or ranks that an error lists before it counts the rest."""


class MegatronOptimizer:
    """Updates the chunks' weights from their `main_grad`, through fp32 masters where they have 16 bits.

    Every rank has the same `param_groups`: with weight decay, without, and with `decoupled_lr` a third.
    """

    def __init__(self, config: OptimizerConfig, model_chunks: Sequence[DistributedDataParallel]) -> None:
        self.config, self.model_chunks = config, list(model_chunks)
        if {isinstance(chunk, DistributedDataParallel) for chunk in self.model_chunks} != {True}:
            raise UserError(
                "The optimizer needs a list of model chunks, each wrapped in "
                "megatron.core.distributed.DistributedDataParallel."
            )
        for chunk in self.model_chunks:
            chunk.has_megatron_optimizer = True
        groups = self.model_chunks[0].pg_collection
        self._axes = groups.tp, groups.dp_cp, groups.pp
        self._wait_for_weights()
        self.shards = list(owned_shards(config, self.model_chunks))
        self._device = self.shards[0].weight.device if self.shards else comm.device(comm.world())
        self._counted = torch.tensor([not shard.replica for shard in self.shards], device=self._device)
        self._loss_scale = LossScale(config)
        self._steps = 0
        self._clears_grads = False
        self.param_groups = _param_groups(config)
        self._members: list[list[Shard]] = [[] for _ in self.param_groups]
        for shard in self.shards:
            number = _group_number(config, shard.placed)
            self._members[number].append(shard)
            self.param_groups[number]["params"].append(shard.master)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the last step's gradients, unless `zero_grad_buffer` has already."""
        for chunk in self.model_chunks:
            if chunk.grads_are_final:
                chunk.zero_grad_buffer()

    def get_loss_scale(self) -> Tensor:
        return torch.full((1,), self._loss_scale.scale, dtype=torch.float32, device=self._device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self._loss_scale.scale

    @torch.no_grad()
    def step(
        self, max_grad_norm: float | None = None, loss: Tensor | None = None
    ) -> tuple[bool, float, int | None]:
        """Returns whether the step was taken, the gradient's norm before clipping, and its zeros if logged.

        All ranks call it, and all skip a gradient that is not finite or whose norm is above `max_grad_norm`.
        They do the same if the `loss` that any of them gives is not finite.
        A skipped step leaves weights, moments and expert biases as they were.
        """
        if any(group["lr"] is None for group in self.param_groups):
            raise UserError("The optimizer has no learning rate; set lr in OptimizerConfig.")
        scale = self._loss_scale.scale
        norm, zeros = self._measure(self.config.log_num_zeros_in_grad, loss)
        taken = isfinite(norm) and not (max_grad_norm is not None and norm > max_grad_norm)
        for chunk in self.model_chunks:
            chunk.close_step(taken)
        if taken:
            clip = self.config.clip_grad
            self._apply(scale * max(1.0, (norm + 1e-6) / clip) if clip else scale)
            self._loss_scale.update(overflowed=False)
        elif not isfinite(norm):
            if self.model_chunks[0].ddp_config.check_for_nan_in_grad and not self._loss_scale.is_dynamic:
                raise self._non_finite_error()
            self._loss_scale.update(overflowed=True)
        return taken, norm, zeros

    def get_grad_norm(self) -> float:
        """The whole gradient's L2 norm, without the loss scale. All ranks call it, before `step`."""
        return self._measure(count_zeros=False)[0]

    def reload_model_params(self) -> None:
        """Take the master weights from the model, after its weights alone were loaded or changed."""
        self._wait_for_weights()
        for shard in self.shards:
            shard.master.copy_(shard.weight)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It loads only into the same layout; `sharded_state_dict` loads into any."""
        return self._common_state() | {"state": {shard.name: shard.state() for shard in self.shards}}

    def sharded_state_dict(
        self, model_sharded_state_dict: Any = None, is_loading: bool = False, metadata: Any = None
    ) -> dict[str, Any]:
        """The state for `dist_checkpointing`, in the parameters' own shapes. The arguments have no effect."""
        return self._common_state() | {"state": {shard.name: shard.sharded_state() for shard in self.shards}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a `state_dict`, or what `dist_checkpointing.load` made of a `sharded_state_dict`."""
        given = state_dict.get("state", {})
        for shard in self.shards:
            for kind in shard.kinds:
                if getattr(given.get(shard.name, {}).get(kind), "shape", None) != shard.weight.shape:
                    raise UserError(
                        f"The given state has no {kind} of {len(shard.span)} values for {shard.placed.key}. "
                        "To change the layout, save and load sharded_state_dict() with dist_checkpointing."
                    )
        for shard in self.shards:
            shard.load_state(given.get(shard.name, {}))
        self._steps = state_dict["step"]
        self._loss_scale.load_state_dict(state_dict["grad_scaler"])

    def _common_state(self) -> dict[str, Any]:
        return {"step": self._steps, "grad_scaler": self._loss_scale.state_dict()}

    def params_norm(self) -> float:
        """The L2 norm of the whole model's master weights. All ranks call it."""
        self._wait_for_weights()
        return sqrt(self._total(self._sum_of_squares([shard.master for shard in self.shards])).item())

    def _wait_for_weights(self) -> None:
        for chunk in self.model_chunks:
            chunk.finish_param_sync()

    def _measure(self, count_zeros: bool, loss: Tensor | None = None) -> tuple[float, int | None]:
        """The gradient's norm and zeros, in the step's only read from the device."""
        timers = self.config.timers
        if any(bucket.is_reducing for chunk in self.model_chunks for bucket in chunk.buckets):
            raise UserError(
                "Gradients are still being reduced; call finalize_model_grads before the optimizer."
            )
        with timed(timers, "optimizer-unscale-and-check-inf", 1):
            squares = self._sum_of_squares([shard.grad for shard in self.shards])
            squares += 0 if loss is None else (0 * loss).sum()
        with timed(timers, "optimizer-count-zeros", 1):
            grads = [shard.grad for shard in self.shards if count_zeros and not shard.replica]
            zeros = sum((len(grad) - grad.count_nonzero() for grad in grads), torch.zeros_like(squares))
        with timed(timers, "optimizer-clip-main-grad", 1):
            total_squares, total_zeros = self._total(torch.stack([squares, zeros])).tolist()
        return sqrt(total_squares) / self._loss_scale.scale, int(total_zeros) if count_zeros else None

    def _sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        """This rank's term. A copy counts 0 times, which still lets its NaN or infinity through."""
        return (squared_norms(tensors, self._device) * self._counted).sum()

    def _total(self, terms: Tensor) -> Tensor:
        for group in self._axes:
            comm.all_reduce(terms, group)
        return terms

    def _apply(self, divisor: float) -> None:
        self._wait_for_weights()  # Those that no forward pass has used may still be arriving.
        self._steps += 1
        for group, shards in zip(self.param_groups, self._members, strict=True):
            update(self.config, group, shards, self._steps, divisor, self._clears_grads)
        for chunk in self.model_chunks:
            chunk.grads_are_zero = self._clears_grads

    def clear_grads_while_updating(self) -> None:
        """For a caller that leaves the gradients alone from `step` to `zero_grad_buffer`."""
        buckets = (bucket for chunk in self.model_chunks for bucket in chunk.buckets)
        is_whole = not any(bucket.sharded and comm.size(bucket.group) > 1 for bucket in buckets)
        self._clears_grads = is_whole and can_clear(self.config, self.shards)

    def _non_finite_places(self) -> str:
        """Parameters and their ranks. All ranks call it."""
        finite = squared_norms([shard.grad for shard in self.shards], self._device).isfinite().tolist()
        rank = comm.rank(comm.world())
        found = [(shard.placed.key, rank) for shard, ok in zip(self.shards, finite, strict=True) if not ok]
        for group in self._axes:
            found = [pair for pairs in comm.all_gather_objects(found, group) for pair in pairs]
        ranks: dict[str, list[str]] = {}
        for key, rank in found:
            ranks.setdefault(key, []).append(f"rank {rank}")
        return _some([f"{key} ({_some(holders)})" for key, holders in ranks.items()])

    def _non_finite_error(self) -> RunError:
        places = self._non_finite_places() or "the loss"
        return RunError(
            f"Optimizer step {self._steps + 1} was not taken: the gradient is not finite in {places}. "
            "To skip such steps and go on, pass --no-check-for-nan-in-loss-and-grad."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _param_groups(config: OptimizerConfig) -> list[dict[str, Any]]:
    common: dict[str, Any] = {"lr": config.lr, "lr_mult": 1.0, "is_decoupled_lr": False}
    if config.optimizer == "adam":
        common |= {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}
    else:
        common |= {"momentum": config.sgd_momentum}
    groups: list[dict[str, Any]] = [{"wd_mult": 1.0}, {"wd_mult": 0.0}]
    if (lr := config.decoupled_lr) is not None:
        floor = {} if config.decoupled_min_lr is None else {"min_lr": config.decoupled_min_lr}
        groups.append({"wd_mult": 1.0, "is_decoupled_lr": True, "lr": lr, "max_lr": lr} | floor)
    return [common | g | {"params": [], "weight_decay": config.weight_decay * g["wd_mult"]} for g in groups]


def _group_number(config: OptimizerConfig, placed: Placed) -> int:
    """Biases go by name as well as by shape, since those of stacked experts are matrices."""
    if placed.tensor.ndim <= 1 or placed.key.endswith(".bias"):
        return 1
    is_marked = getattr(placed.tensor, "is_embedding_or_output_parameter", False)
    return (
        2
        if config.decoupled_lr is not None and (is_marked or placed.key.endswith(_VOCABULARY_MATRICES))
        else 0
    )
