"""A model chunk whose gradients accumulate in flat buckets and are averaged over data-parallel ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from megatron.core import parallel_state
from megatron.core._base import rng, stack_rows, valueless
from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import Wrapper, inner
from megatron.core._base.sharding import Placed, placed_tensors, stored_parameters
from megatron.core._initialization import deferred_values
from megatron.core._parallel import comm, weight_pass
from megatron.core._step.replicas import ChunkReplicas
from megatron.core.distributed import _torch_optimizers
from megatron.core.distributed._buckets import Bucket, Entry, default_bucket_size, group_into_buckets
from megatron.core.distributed._loading import loading_by_unit
from megatron.core.distributed._passes import Passes, UnitBuckets
from megatron.core.distributed._unit_buckets import GradientBucket, WeightBucket, own_run, whole_weights
from megatron.core.distributed._units import Unit, find_units, has_known_layers, readers
from megatron.core.distributed.distributed_data_parallel_config import (
    DistributedDataParallelConfig,
    Sharded,
    asked_for,
)
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.process_groups_config import ProcessGroupCollection

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Wrapper):
    """Wraps a model, and averages its gradients over the data-parallel ranks, into each `main_grad`.

    Move and cast the model before wrapping it.

    Dense gradients are summed over `dp_cp` and expert gradients over `expt_dp`. Both are then divided by
    the size of `dp_cp`, since an expert has already seen the tokens of its whole expert-parallel group.

    Torch's own optimizers work too, without `use_distributed_optimizer`: until `get_megatron_optimizer` is
    given the chunk, the reduced gradients also appear as `.grad`, and the next forward pass clears them.

    With the FSDP fields, a rank keeps only its share of each layer between the layer's passes.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        ddp_config: DistributedDataParallelConfig,
        module: nn.Module,
        disable_bucketing: bool = False,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__()
        if pg_collection is None and comm.size(comm.world()) > 1 and not parallel_state.is_initialized():
            raise UserError("DistributedDataParallel needs its groups; call initialize_model_parallel first.")
        self.config = config
        self.ddp_config = ddp_config
        self.module = module
        self.pg_collection = pg_collection or parallel_state.default_groups()
        if rng.borrowed_seed() is not None:
            _require_one_seed(self.pg_collection)
        parameters = [placed for placed in placed_tensors(inner(module)) if placed.tensor.requires_grad]
        for placed in parameters:
            _refuse_split_by_hand(placed, self.pg_collection)
        _equalize_plain_parameters(inner(module), parameters, self.pg_collection)
        if ddp_config.use_distributed_optimizer:
            _torch_optimizers.refuse_for(parameters)
        self.replicas = ChunkReplicas(inner(module), self.pg_collection)
        units = self._sharded_units()
        self.buckets = list(self._make_buckets(parameters, units))
        self._resident = [bucket for bucket in self.buckets if not isinstance(bucket, GradientBucket)]
        self._passes = self._follow_passes(units)

        self._syncing = True
        self.has_megatron_optimizer = False
        self.grads_are_final = False
        """The gradients are those of a finished step, and the next step must clear them."""
        self.grads_are_zero = False
        """The optimizer has cleared them in passing."""
        self.undo: list[tuple[Tensor, Tensor]] = []
        """Buffers that `finalize_model_grads` changed, with the values that a skipped step restores."""
        self._accumulators: list[Node] = []  # Autograd holds them only weakly.
        self._hooks: list[RemovableHandle] = []
        self.renew_gradient_hooks()
        if ddp_config.overlap_param_gather:
            self._wait_for_weights_on_use()

    @staticmethod
    def deferred_weights() -> AbstractContextManager[None]:
        """Build a model inside, so that each weight gets its values only when it is sharded, or read."""
        return deferred_values()

    def _sharded_units(self) -> list[Unit]:
        if asked_for(self.ddp_config) < Sharded.GRADIENTS:
            return []
        if getattr(self.config, "fp8", None):
            reason = "FP8's layers keep views of them"
        elif has_known_layers(self.module):
            return find_units(inner(self.module))
        else:
            reason = "the model has no TransformerBlock, whose layers are what is sharded"
        if comm.rank(comm.world()) == 0:
            warnings.warn(f"Weights and gradients stay whole, as {reason}.", stacklevel=3)
        return []

    def _make_buckets(self, parameters: list[Placed], units: list[Unit]) -> Iterator[Bucket]:
        groups = self.pg_collection
        on_cpu = all(placed.tensor.is_cpu for placed in parameters)
        size = self.ddp_config.bucket_size or default_bucket_size(on_cpu, comm.size(groups.dp_cp))
        unit_of = {id(weight): number for number, unit in enumerate(units) for weight in unit.parameters}
        entries = []
        for placed in parameters:
            is_shared = comm.size(groups.data_parallel_group(placed.sharding)) > 1
            entries.append(Entry.of(placed, unit_of.get(id(placed.tensor)) if is_shared else None))
        of_units = WeightBucket if asked_for(self.ddp_config) is Sharded.WEIGHTS else GradientBucket
        for indices in group_into_buckets(entries, size):
            members = [parameters[index] for index in indices]
            grad_dtype = members[0].tensor.dtype
            if self.ddp_config.grad_reduce_in_fp32:
                grad_dtype = torch.promote_types(grad_dtype, torch.float32)
            group = groups.data_parallel_group(members[0].sharding)
            kind = Bucket if entries[indices[0]].unit is None else of_units
            yield kind(members, grad_dtype, group, sharded=self.ddp_config.use_distributed_optimizer)
        for parameter in self.module.parameters():
            if not parameter.requires_grad:
                valueless.require_values(parameter)

    def _follow_passes(self, units: list[Unit]) -> Passes | None:
        of_units = [bucket for bucket in self.buckets if isinstance(bucket, GradientBucket)]
        bucket_of = {id(member.tensor): bucket for bucket in of_units for member in bucket.members}
        followed = []
        for unit in units:
            buckets = dict.fromkeys(bucket_of[id(p)] for p in unit.parameters if id(p) in bucket_of)
            if buckets:
                followed.append(UnitBuckets(unit.modules, list(buckets)))
        return Passes(inner(self.module), followed, lambda: self._syncing) if followed else None

    def whole_weights(self, part: nn.Module | None = None) -> AbstractContextManager[None]:
        """Gather the sharded weights of `part`, or of the chunk. All ranks enter alike, and changes stay."""
        return whole_weights(stored_parameters(inner(self.module if part is None else part)))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Take sharded weights whole, or as `dist_checkpointing.load` returns them. All ranks call it."""
        with loading_by_unit(self._passes.units if self._passes else ()):
            return super().load_state_dict(state_dict, *args, **kwargs)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.grads_are_final and self._serves_torch_optimizer and torch.is_grad_enabled():
            self.zero_grad_buffer()
        return self.module(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the backward passes inside only accumulate. With overlap, all but a step's last belong here."""
        earlier, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = earlier

    def renew_gradient_hooks(self) -> None:
        """Make autograd accumulate on the stream that is current now, as a capture needs it to."""
        for hook in self._hooks:
            hook.remove()
        self._accumulators, self._hooks = [], []
        for bucket in self.buckets:
            for member in bucket.members:
                self._after_gradient_of(member.tensor, partial(self._on_gradient, member, bucket))
                for row in stack_rows.rows_of(member.tensor):  # A caller's own loss may read them.
                    if row.requires_grad:
                        self._after_gradient_of(row, partial(_add_to_main_grad, row, bucket))

    def _after_gradient_of(self, parameter: Tensor, hook: Callable[..., None]) -> None:
        with valueless.unguarded():
            accumulator = get_gradient_edge(parameter).node
        self._accumulators.append(accumulator)
        self._hooks.append(accumulator.register_hook(hook))

    def zero_grad_buffer(self) -> None:
        if self._passes:
            self._passes.abandon()
        for bucket in self.buckets:
            if bucket.is_reducing:
                bucket.finish_reduction(1)
            bucket.arrived.clear()
            if not self.grads_are_zero:
                bucket.grads.zero_()
        for parameter in self._shown_parameters():
            parameter.grad = None
        self.replicas.zero_grad()
        self.grads_are_final = self.grads_are_zero = False

    def start_grad_sync(self, *unused: Any) -> None:
        for bucket in self.buckets:
            bucket.start_reduction()

    def finish_grad_sync(self) -> None:
        self.start_grad_sync()
        scale = 1 if self.config.calculate_per_token_loss else 1 / comm.size(self.pg_collection.dp_cp)
        for bucket in self.buckets:
            bucket.finish_reduction(scale)
        self.grads_are_final = True
        self.show_grads()

    def scale_gradients(self, scaling_factor: Tensor | float) -> None:
        for bucket in self.buckets:
            bucket.grads *= scaling_factor
        self.show_grads()

    def start_param_sync(self, *unused: Any, force_sync: bool = False) -> None:
        """All-gather the weights that the distributed optimizer has updated, first layers first."""
        for bucket in reversed(self.buckets):
            bucket.start_gather()
        if force_sync or not self.ddp_config.overlap_param_gather:
            self.finish_param_sync()

    def finish_param_sync(self) -> None:
        """Wait for the weights. With overlap, only forward and `state_dict` do that by themselves."""
        _finish_gathers(self.buckets)

    def broadcast_params(self) -> None:
        """Give every data-parallel rank the weights of the first. Sharded ones have no copies."""
        self.finish_param_sync()
        for placed in placed_tensors(inner(self.module)):
            if own_run(placed.tensor) is None:
                group = self.pg_collection.data_parallel_group(placed.sharding)
                comm.broadcast(placed.tensor.detach(), group)

    def close_step(self, taken: bool) -> None:
        """Take note of the optimizer's decision. A skipped step restores the routers' buffers."""
        if taken and self._passes:
            self._passes.before_update()
        if not taken:
            for buffer, earlier in self.undo:
                buffer.copy_(earlier)
        self.undo = []
        self.grads_are_final = True

    @property
    def _serves_torch_optimizer(self) -> bool:
        return not (self.has_megatron_optimizer or self.ddp_config.use_distributed_optimizer)

    def show_grads(self) -> None:
        """Give torch's optimizers each `main_grad` as `.grad`: itself, or a copy if their dtypes differ."""
        if self.grads_are_final and self._serves_torch_optimizer:
            for parameter in self._shown_parameters():
                parameter.grad = vars(parameter)["main_grad"].to(parameter.dtype)

    def _shown_parameters(self) -> Iterator[Tensor]:
        for bucket in self.buckets:
            for member in bucket.members:
                yield from stack_rows.as_shown(member.tensor)

    def _on_gradient(self, member: Placed, bucket: Bucket, *_: Any) -> None:
        """Add a new gradient to `main_grad`, and start reducing the buckets that are complete.

        It runs once per backward pass, also when a kernel wrote `main_grad` and gave autograd nothing.
        """
        _add_to_main_grad(member.tensor, bucket)
        if self._syncing and self.ddp_config.overlap_grad_reduce and not isinstance(bucket, GradientBucket):
            weight_pass.afterwards(partial(self._on_complete_gradient, member, bucket))

    def _on_complete_gradient(self, member: Placed, bucket: Bucket) -> None:
        bucket.arrived.add(member.name)
        for ready in takewhile(lambda b: b.is_complete, self._resident):  # One order on all ranks.
            ready.start_reduction()

    def _wait_for_weights_on_use(self) -> None:
        bucket_of = {member.tensor: bucket for bucket in self.buckets for member in bucket.members}
        for unit, parameters in readers(inner(self.module)):
            needed = list(dict.fromkeys(bucket_of[p] for p in parameters if p in bucket_of))
            unit.register_forward_pre_hook(partial(_finish_gathers, needed))
            unit.register_state_dict_pre_hook(partial(_finish_gathers, needed))
            unit.register_load_state_dict_pre_hook(partial(_finish_gathers, needed))


def _add_to_main_grad(parameter: Any, bucket: Bucket, *_: Any) -> None:
    if bucket.is_reducing:
        raise UserError(
            "A gradient arrived after its reduction began; run all but the last backward under no_sync()."
        )
    if parameter.grad is not None and parameter.grad is not parameter.main_grad:
        weight_pass.settle(parameter.main_grad)
        parameter.main_grad += parameter.grad
    parameter.grad = None


def _require_one_seed(groups: ProcessGroupCollection) -> None:
    if len(set(comm.all_gather_objects(rng.borrowed_seed(), groups.tp_dp_cp))) > 1:
        raise UserError(
            "The ranks gave torch.manual_seed different seeds, so their copies of the model start "
            "differently; call model_parallel_cuda_manual_seed with one seed on all of them before building "
            "it."
        )


def _equalize_plain_parameters(
    root: nn.Module, parameters: list[Placed], groups: ProcessGroupCollection
) -> None:
    """Give every copy of a parameter that is not ours, such as a value head's, the first rank's values.

    Torch's generator drew them, and that differs between ranks which have only Megatron's seed.
    """
    for placed in parameters:
        path, _, attribute = placed.name.rpartition(".")
        if placed.tensor.is_meta or attribute in vars(root.get_submodule(path)).get("_shardings", {}):
            continue
        for group in groups.tp, groups.dp_cp:
            if comm.size(group) > 1:
                travelling = placed.tensor.detach().to(comm.device(group)).contiguous()
                comm.broadcast(travelling, group)
                placed.tensor.detach().copy_(travelling)


def _refuse_split_by_hand(placed: Placed, groups: ProcessGroupCollection) -> None:
    """Refuse a parameter that would be taken for a copy, and so be reduced, clipped and saved wrongly."""
    marks, sharding = vars(placed.tensor), placed.sharding
    if marks.get("tensor_model_parallel") and not sharding.splits and comm.size(groups.tp) > 1:
        raise UserError(
            f"{placed.name} is marked tensor_model_parallel by hand, which is not supported; "
            "use ColumnParallelLinear, RowParallelLinear or VocabParallelEmbedding."
        )
    if marks.get("allreduce") is False and not sharding.is_expert and comm.size(groups.tp_ep) > 1:
        raise UserError(
            f"{placed.name} is marked allreduce=False by hand, which is not supported; use MoELayer."
        )


def _finish_gathers(buckets: list[Bucket], *_: Any) -> None:
    for bucket in buckets:
        bucket.finish_gather()
