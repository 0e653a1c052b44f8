"""Megatron's getters over one default `ProcessGroupCollection`.

Before `initialize_model_parallel`, sizes are 1 and ranks 0. In a process without `torch.distributed`,
every group is None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group
from megatron.core._parallel.layout import DEFAULT_ORDER, Layout, full_order, layout_problems, partition
from megatron.core._parallel.nodes import Nodes
from megatron.core.process_groups_config import ProcessGroupCollection

__all__ = [
    "RankGenerator", "create_group", "destroy_model_parallel", "get_amax_reduction_group",
    "get_context_parallel_group", "get_context_parallel_rank", "get_context_parallel_world_size",
    "get_data_parallel_group", "get_data_parallel_rank", "get_data_parallel_src_rank",
    "get_data_parallel_world_size", "get_embedding_group",
    "get_expert_data_parallel_group", "get_expert_data_parallel_rank", "get_expert_data_parallel_world_size",
    "get_expert_model_parallel_group", "get_expert_model_parallel_rank",
    "get_expert_model_parallel_world_size",
    "get_expert_tensor_and_model_parallel_group", "get_expert_tensor_and_model_parallel_rank",
    "get_expert_tensor_and_model_parallel_world_size", "get_expert_tensor_model_pipeline_parallel_group",
    "get_expert_tensor_parallel_group", "get_expert_tensor_parallel_rank",
    "get_expert_tensor_parallel_world_size", "get_model_parallel_group",
    "get_pipeline_model_parallel_first_rank", "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_last_rank", "get_pipeline_model_parallel_next_rank",
    "get_pipeline_model_parallel_prev_rank", "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_world_size", "get_position_embedding_group",
    "get_tensor_and_context_parallel_group", "get_tensor_and_context_parallel_rank",
    "get_tensor_and_context_parallel_world_size", "get_tensor_and_data_parallel_group",
    "get_tensor_model_parallel_group", "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_src_rank", "get_tensor_model_parallel_world_size",
    "get_virtual_pipeline_model_parallel_rank", "get_virtual_pipeline_model_parallel_world_size",
    "initialize_model_parallel", "is_initialized", "is_pipeline_first_stage", "is_pipeline_last_stage",
    "model_parallel_is_initialized", "set_expert_model_parallel_rank", "set_expert_model_parallel_world_size",
    "set_expert_tensor_parallel_rank", "set_expert_tensor_parallel_world_size",
    "set_pipeline_model_parallel_rank", "set_pipeline_model_parallel_world_size",
    "set_tensor_model_parallel_rank", "set_tensor_model_parallel_world_size",
    "set_virtual_pipeline_model_parallel_rank", "set_virtual_pipeline_model_parallel_world_size",
]  # fmt: skip

_SPEED_HINTS = {
    "create_gloo_process_groups",
    "hierarchical_context_parallel_sizes",
    "high_priority_stream_groups",
    "nccl_communicator_config_path",
    "num_distributed_optimizer_instances",
    "pipeline_model_parallel_comm_backend",
    "sharp_enabled_group",
    "use_sharp",
}
_GROUP_NAMES = {
    "tp": "tensor-parallel (TP) group",
    "pp": "pipeline-parallel (PP) group",
    "cp": "context-parallel (CP) group",
    "dp": "data-parallel (DP) group",
    "ep": "expert-parallel (EP) group",
    "expt_tp": "group that splits each expert (ETP)",
    "expt_dp": "group that holds copies of the same experts",
    "dp_cp": "group of DP x CP",
    "tp_cp": "group of TP x CP",
    "tp_dp": "group of TP x DP",
    "tp_dp_cp": "group of TP x DP x CP",
    "tp_ep": "group of ETP x EP",
    "tp_ep_pp": "group of ETP x EP x PP",
    "mp": "group of TP x PP",
    "embd": "group of the first and last pipeline stage, or None on the stages between",
    "pos_embd": "group of the first pipeline stage, or None on the others",
}
"""For the getters' docstrings, by the fields of `ProcessGroupCollection`."""


@dataclass
class _VirtualPipeline:
    size: int | None = None
    rank: int | None = None


_virtual = _VirtualPipeline()
_nodes: list[Nodes] = []
"""Those of the default groups, once there are any."""


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    expert_tensor_parallel_size: int | None = None,
    distributed_timeout_minutes: float = 30,
    order: str = DEFAULT_ORDER,
    **others: Any,
) -> None:
    """Create the default groups. Every rank must call this alike.

    Of Megatron's other keywords, those that only tune communication have no effect and the rest are refused.
    """
    if is_initialized():
        raise UserError("Model parallelism is already initialized; call destroy_model_parallel() first.")
    world = comm.size(comm.world())
    tp = tensor_model_parallel_size
    cp = context_parallel_size
    pp = pipeline_model_parallel_size
    ep = expert_model_parallel_size
    chunks = virtual_pipeline_model_parallel_size
    problems = list(layout_problems(world, tp, cp, pp, ep, expert_tensor_parallel_size, order))
    problems += [
        f"initialize_model_parallel does not support {name}={value!r}; leave it out."
        for name, value in others.items()
        if value and name not in _SPEED_HINTS
    ]
    if chunks is not None and (chunks < 1 or pp < 2):
        problems.append(
            f"virtual_pipeline_model_parallel_size={chunks} with pipeline_model_parallel_size={pp}: "
            "interleaving needs at least 1 chunk on each of at least 2 stages; None turns it off."
        )
    if problems:
        raise ConfigError(problems)
    layout = Layout(world, tp, cp, pp, ep, expert_tensor_parallel_size, order)
    timeout = timedelta(minutes=distributed_timeout_minutes)
    _nodes[:] = [Nodes.of_this_run()]
    ProcessGroupCollection.default = ProcessGroupCollection.from_layout(layout, nodes(), timeout)
    _virtual.size = chunks
    _virtual.rank = None if chunks is None else 0


def destroy_model_parallel() -> None:
    """Forget the default groups, if any. Modules that hold one can still use it."""
    ProcessGroupCollection.default = _virtual.size = _virtual.rank = None
    _nodes.clear()


def is_initialized() -> bool:
    """Say whether `initialize_model_parallel` has made the default groups."""
    return ProcessGroupCollection.default is not None


model_parallel_is_initialized = is_initialized


def default_groups() -> ProcessGroupCollection:
    """Return the groups that a module uses when it is given `pg_collection=None`."""
    return ProcessGroupCollection.default or ProcessGroupCollection()


def nodes() -> Nodes:
    """Say which ranks share a node. Before `initialize_model_parallel`, all do."""
    return _nodes[0] if _nodes else Nodes((0,) * comm.size(comm.world()))


def _group_getter(field: str) -> Callable[..., Group]:
    def get_group(check_initialized: bool = True) -> Group:
        if check_initialized and not is_initialized():
            raise UserError(f"The {field} group does not exist yet; call initialize_model_parallel() first.")
        return getattr(default_groups(), field)

    get_group.__doc__ = f"Return this rank's {_GROUP_NAMES[field]}."
    return get_group


def _size_getter(field: str) -> Callable[[], int]:
    def get_size() -> int:
        return comm.size(getattr(default_groups(), field))

    get_size.__doc__ = f"Count the ranks of the {_GROUP_NAMES[field]}."
    return get_size


def _rank_getter(field: str) -> Callable[[], int]:
    def get_rank() -> int:
        return comm.rank(getattr(default_groups(), field))

    get_rank.__doc__ = f"Return this rank's place in its {_GROUP_NAMES[field]}."
    return get_rank


get_tensor_model_parallel_group = _group_getter("tp")
get_tensor_model_parallel_world_size = _size_getter("tp")
get_tensor_model_parallel_rank = _rank_getter("tp")
get_pipeline_model_parallel_group = _group_getter("pp")
get_pipeline_model_parallel_world_size = _size_getter("pp")
get_pipeline_model_parallel_rank = _rank_getter("pp")
get_context_parallel_group = _group_getter("cp")
get_context_parallel_world_size = _size_getter("cp")
get_context_parallel_rank = _rank_getter("cp")
get_tensor_and_context_parallel_group = _group_getter("tp_cp")
get_tensor_and_context_parallel_world_size = _size_getter("tp_cp")
get_tensor_and_context_parallel_rank = _rank_getter("tp_cp")
get_expert_model_parallel_group = _group_getter("ep")
get_expert_model_parallel_world_size = _size_getter("ep")
get_expert_model_parallel_rank = _rank_getter("ep")
get_expert_tensor_parallel_group = _group_getter("expt_tp")
get_expert_tensor_parallel_world_size = _size_getter("expt_tp")
get_expert_tensor_parallel_rank = _rank_getter("expt_tp")
get_expert_data_parallel_group = _group_getter("expt_dp")
get_expert_data_parallel_world_size = _size_getter("expt_dp")
get_expert_data_parallel_rank = _rank_getter("expt_dp")
get_expert_tensor_and_model_parallel_group = _group_getter("tp_ep")
get_expert_tensor_and_model_parallel_world_size = _size_getter("tp_ep")
get_expert_tensor_and_model_parallel_rank = _rank_getter("tp_ep")
get_expert_tensor_model_pipeline_parallel_group = _group_getter("tp_ep_pp")
get_model_parallel_group = _group_getter("mp")
get_embedding_group = _group_getter("embd")
get_position_embedding_group = _group_getter("pos_embd")


def _setter(subject: str, getter: Callable[[], int]) -> Callable[..., None]:
    def set_value(value: int | None = None, **by_name: int | None) -> None:
        given = next(iter(by_name.values()), value)
        if given not in (None, getter()):
            raise UserError(
                f"The {subject} is {getter()}, and cannot be set to {given}: it follows from the process "
                "groups. Give the sizes to initialize_model_parallel; a checkpoint loads in any layout."
            )

    set_value.__doc__ = (
        f"Accept None or the true {subject}, and refuse any other, which Megatron would feign."
    )
    return set_value


set_tensor_model_parallel_world_size = _setter("TP size", get_tensor_model_parallel_world_size)
set_tensor_model_parallel_rank = _setter("TP rank", get_tensor_model_parallel_rank)
set_pipeline_model_parallel_world_size = _setter("PP size", get_pipeline_model_parallel_world_size)
set_pipeline_model_parallel_rank = _setter("PP rank", get_pipeline_model_parallel_rank)
set_expert_model_parallel_world_size = _setter("EP size", get_expert_model_parallel_world_size)
set_expert_model_parallel_rank = _setter("EP rank", get_expert_model_parallel_rank)
set_expert_tensor_parallel_world_size = _setter("ETP size", get_expert_tensor_parallel_world_size)
set_expert_tensor_parallel_rank = _setter("ETP rank", get_expert_tensor_parallel_rank)


def get_tensor_and_data_parallel_group(with_context_parallel: bool = False) -> Group:
    """Return this rank's group of TP x DP, or of TP x DP x CP."""
    return _group_getter("tp_dp_cp" if with_context_parallel else "tp_dp")()


def get_amax_reduction_group(with_context_parallel: bool = False, tp_only_amax_red: bool = False) -> Group:
    """Return the ranks that would share FP8's scales."""
    if tp_only_amax_red:
        return _group_getter("tp_cp" if with_context_parallel else "tp")()
    return get_tensor_and_data_parallel_group(with_context_parallel)


def get_data_parallel_group(with_context_parallel: bool = False) -> Group:
    """Return this rank's data-parallel group, or that of DP x CP."""
    return _group_getter("dp_cp" if with_context_parallel else "dp")()


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    """Count the ranks of the data-parallel group, or of DP x CP."""
    return _size_getter("dp_cp" if with_context_parallel else "dp")()


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    """Return this rank's place in its data-parallel group, or in that of DP x CP."""
    return _rank_getter("dp_cp" if with_context_parallel else "dp")()


def _global_rank(group: Group, index: int) -> int:
    """Return the world rank of the group's member `index`, counted cyclically."""
    return comm.members(group)[index % comm.size(group)]


def get_data_parallel_src_rank(with_context_parallel: bool = False) -> int:
    """Return the world rank of the first member of this rank's data-parallel group, or of DP x CP."""
    groups = default_groups()
    return _global_rank(groups.dp_cp if with_context_parallel else groups.dp, 0)


def get_tensor_model_parallel_src_rank() -> int:
    """Return the world rank of the first member of this rank's tensor-parallel group."""
    return _global_rank(default_groups().tp, 0)


def get_pipeline_model_parallel_first_rank() -> int:
    """Return the world rank that has the first stage of this rank's pipeline."""
    return _global_rank(default_groups().pp, 0)


def get_pipeline_model_parallel_last_rank() -> int:
    """Return the world rank that has the last stage of this rank's pipeline."""
    return _global_rank(default_groups().pp, -1)


def get_pipeline_model_parallel_next_rank() -> int:
    """Return the world rank that has the next pipeline stage. After the last comes the first."""
    return _global_rank(default_groups().pp, get_pipeline_model_parallel_rank() + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    """Return the world rank that has the previous pipeline stage. Before the first comes the last."""
    return _global_rank(default_groups().pp, get_pipeline_model_parallel_rank() - 1)


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """Count the model chunks on each pipeline rank, or return None without interleaving."""
    return _virtual.size


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """Return the number of the current model chunk, or None without interleaving."""
    return _virtual.rank


def set_virtual_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    """Set the number of model chunks on each pipeline rank."""
    _virtual.size = world_size


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Make a model chunk the current one. The schedules do so for each pass."""
    _virtual.rank = rank


def is_pipeline_first_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """Say whether this is the first pipeline rank; without `ignore_virtual`, also its first chunk."""
    return _is_stage(0, ignore_virtual, vp_stage)


def is_pipeline_last_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """Say whether this is the last pipeline rank; without `ignore_virtual`, also its last chunk."""
    return _is_stage(-1, ignore_virtual, vp_stage)


def _is_stage(end: int, ignore_virtual: bool, vp_stage: int | None) -> bool:
    """Say whether this is the stage at `end`, which is 0 or -1."""
    chunk = _virtual.rank if vp_stage is None else vp_stage
    if not ignore_virtual and _virtual.size is not None and chunk != end % _virtual.size:
        return False
    return get_pipeline_model_parallel_rank() == end % get_pipeline_model_parallel_world_size()


class RankGenerator:
    """Lists the groups of a grid of ranks, and creates none. The first axis of `order` is the fastest."""

    def __init__(self, tp: int, ep: int, dp: int, pp: int, cp: int, order: str, rank_offset: int = 0) -> None:
        self.tp, self.ep, self.dp, self.pp, self.cp = tp, ep, dp, pp, cp
        self.world_size = tp * ep * dp * pp * cp
        self.rank_offset = rank_offset
        sizes = {"tp": tp, "ep": ep, "dp": dp, "pp": pp, "cp": cp}
        in_use = {axis for axis, size in sizes.items() if size > 1}
        named = set(order.lower().split("-"))
        if not in_use <= named <= set(sizes):
            raise UserError(
                f"The rank order {order!r} must name each axis in use, as {DEFAULT_ORDER!r} does."
            )
        self._grid = {axis: sizes[axis] for axis in full_order(order)}
        self.order = "-".join(self._grid)

    def get_ranks(self, token: str) -> list[list[int]]:
        """List every group that spans the axes in `token`, such as "tp-dp"."""
        groups = partition(self._grid, token.split("-"))
        return [[self.rank_offset + rank for rank in group] for group in groups]


def create_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
) -> Group:
    """Call `torch.distributed.new_group`, or return None in a process without `torch.distributed`."""
    if not dist.is_initialized():
        return None
    return dist.new_group(ranks, timeout, backend, pg_options, use_local_synchronization, group_desc)
