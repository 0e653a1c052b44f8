"""The process groups that a rank belongs to, as one value that modules take explicitly."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import ClassVar

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group
from megatron.core._parallel.layout import Layout
from megatron.core._parallel.nodes import Nodes, hops

__all__ = ["ProcessGroupCollection"]

_AXES = {
    "tp": ("tp",),
    "cp": ("cp",),
    "pp": ("pp",),
    "dp": ("dp",),
    "dp_cp": ("dp", "cp"),
    "tp_cp": ("tp", "cp"),
    "tp_dp": ("tp", "dp"),
    "tp_dp_cp": ("tp", "dp", "cp"),
    "mp": ("tp", "pp"),
    "ep": ("ep",),
    "expt_tp": ("etp",),
    "expt_dp": ("edp",),
    "tp_ep": ("etp", "ep"),
    "tp_ep_pp": ("etp", "ep", "pp"),
}
_LANES = {"dp_cp": "gradients", "expt_dp": "gradients", "tp_ep": "tokens", "pp": "stages"}
_LANES |= {"ep_across_nodes": "tokens", "ep_in_node": "tokens"}


@dataclass
class ProcessGroupCollection:
    """Holds this rank's process groups, each under the axes that it spans. None is this rank alone."""

    tp: Group = None
    cp: Group = None
    pp: Group = None
    dp: Group = None
    dp_cp: Group = None
    tp_cp: Group = None
    tp_dp_cp: Group = None
    mp: Group = None
    """tp x pp."""
    embd: Group = None
    """The first and last stage of a pipeline; None on the stages between."""
    pos_embd: Group = None
    """The first stage of a pipeline; None on the others."""
    ep: Group = None
    expt_tp: Group = None
    expt_dp: Group = None
    tp_ep: Group = None
    """expt_tp x ep."""
    tp_ep_pp: Group = None
    """expt_tp x ep x pp."""
    ep_in_node: Group = None
    """The ranks of `tp_ep` on this node. None unless it has equally many, and several, on several nodes."""
    ep_across_nodes: Group = None
    """The ranks of `tp_ep` that have this rank's place in their `ep_in_node`. None where that is."""
    tp_dp: Group = None

    default: ClassVar["ProcessGroupCollection | None"] = None
    """Set by `parallel_state`. It lives here so that this module need not import that one."""

    @classmethod
    def use_mpu_process_groups(cls, required_pgs: Iterable[str] | None = None) -> "ProcessGroupCollection":
        """Return a copy of the groups made by `initialize_model_parallel`; all None before that call.

        Every field is filled whatever `required_pgs` names, since a field left at None would silently
        skip its collectives.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in required_pgs or () if name not in names]:
            raise UserError(
                f"There is no process group {', '.join(unknown)}; choose from {', '.join(names)}."
            )
        return cls(**vars(cls.default)) if cls.default else cls()

    def replica(self, sharding: Sharding, count_data_parallel: bool = True) -> int:
        """Return a number that is 0 on exactly one of the ranks that hold the same part of a tensor."""
        tensor_axis = "expt_tp" if sharding.is_expert else "tp"
        is_split = any(split.axis == tensor_axis for split in sharding.splits)
        tensor_rank = 0 if is_split else comm.rank(self.tensor_parallel_group(sharding))
        data_rank = comm.rank(self.data_parallel_group(sharding)) if count_data_parallel else 0
        stage_rank = 0 if sharding.copy_of is None else 1
        return tensor_rank + data_rank + stage_rank

    def data_parallel_group(self, sharding: Sharding) -> Group:
        """Return the ranks that hold the same part of a tensor and see other tokens."""
        return self.expt_dp if sharding.is_expert else self.dp_cp

    def tensor_parallel_group(self, sharding: Sharding) -> Group:
        """Return the ranks that split a tensor, or one expert's, among them, or else all hold it whole."""
        return self.expt_tp if sharding.is_expert else self.tp

    def __deepcopy__(self, _: object) -> "ProcessGroupCollection":
        """Return these very groups, so that a copied model runs on them."""
        return self

    @classmethod
    def from_layout(cls, layout: Layout, nodes: Nodes, timeout: timedelta) -> "ProcessGroupCollection":
        """Create the groups. Every rank must call this alike.

        Equal partitions share one communicator, which runs its collectives one after another. So those
        whose traffic should overlap with the model's own get theirs to themselves.
        """
        partitions = {name: layout.ranks(*axes) for name, axes in _AXES.items()}
        partitions["embd"] = [sorted({stages[0], stages[-1]}) for stages in partitions["pp"]]
        partitions["pos_embd"] = [stages[:1] for stages in partitions["pp"]]
        spread = nodes.spread_of(partitions["tp_ep"])
        if spread and spread.nodes > 1 and spread.ranks_per_node > 1:
            partitions["ep_across_nodes"], partitions["ep_in_node"] = hops(partitions["tp_ep"], spread)
        create = cache(lambda partition, lane: comm.new_groups(partition, timeout))
        groups = {}
        for name, ranks in partitions.items():
            lane = _LANES.get(name) if len(ranks[0]) > 1 else None
            groups[name] = create(tuple(map(tuple, ranks)), lane)
        return cls(**groups)
