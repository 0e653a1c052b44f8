"""The flags that make a layout faster and leave the model as it is, for the search to choose among."""

from collections.abc import Callable
from itertools import product
from typing import Any

from megatron.core.transformer._moe_features import replica_obstacle
from megatron.core.transformer._settings.context_exchange import ALL_GATHER, ALL_TO_ALL, RING
from megatron.training._plan.plan import Plan

Change = dict[str, Any]
"""New values of flags, by field name."""

NONE: Change = {
    "overlap_moe_expert_parallel_comm": False,
    "delay_wgrad_compute": False,
    "pipeline_schedule": "1f1b",
    "moe_num_replica_experts": 0,
    "cp_comm_type": RING,
}
"""Where the search starts. The trainer's own defaults still apply."""


def _schedules(plan: Plan) -> list[Change]:
    """List the ways to pair and to split passes.

    They are tried together, as pairs lengthen the bubble that a split backward pass shortens.
    """
    pairings: list[Change] = [{}]
    splits: list[Change] = [{}]
    if plan.run.pp > 1 and not plan.run.args.use_megatron_fsdp:
        splits.append({"pipeline_schedule": "zero-bubble"})
    if plan.run.sends_tokens:
        splits.append({"delay_wgrad_compute": True})
        if plan.overlaps_by_default:
            pairings.append({"allow_moe_overlap": False})
        else:
            pairings.append({"overlap_moe_expert_parallel_comm": True})
    return [pairing | split for pairing, split in product(pairings, splits) if pairing or split]


def _replicas(plan: Plan) -> list[Change]:
    if plan.run.routed_imbalance == 1 or replica_obstacle(plan.run.config):
        return []
    return [{"moe_num_replica_experts": slots} for slots in (1, 2, 4, 8)]


def _context_exchanges(plan: Plan) -> list[Change]:
    return [{"cp_comm_type": [kind]} for kind in (ALL_TO_ALL, ALL_GATHER) if plan.run.cp > 1]


WAYS: tuple[Callable[[Plan], list[Change]], ...] = (_replicas, _context_exchanges, _schedules)
"""Each lists changes of which at most one is taken. Plainer ones come first."""
