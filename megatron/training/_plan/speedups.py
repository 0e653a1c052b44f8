"""The flags that make a layout faster and leave the model as it is, for the search to choose among."""

from collections.abc import Callable
from itertools import product
from typing import Any

from megatron.training._plan.plan import Plan

Change = dict[str, Any]
"""New values of flags, by field name."""

NONE: Change = {
    "overlap_moe_expert_parallel_comm": False,
    "delay_wgrad_compute": False,
    "pipeline_schedule": "1f1b",
}
"""Where the search starts. The trainer's own defaults still apply."""


def _schedules(plan: Plan) -> list[Change]:
    """They are tried together, as pairs lengthen the bubble that a split backward pass shortens."""
    pairings: list[Change] = [{}]
    splits: list[Change] = [{}]
    if plan.run.pp > 1:
        splits.append({"pipeline_schedule": "zero-bubble"})
    if plan.run.has_experts and plan.run.groups["tp_ep"] > 1:
        splits.append({"delay_wgrad_compute": True})
        if plan.overlaps_by_default:
            pairings.append({"allow_moe_overlap": False})
        else:
            pairings.append({"overlap_moe_expert_parallel_comm": True})
    return [pairing | split for pairing, split in product(pairings, splits) if pairing or split]


WAYS: tuple[Callable[[Plan], list[Change]], ...] = (_schedules,)
"""Each lists changes of which at most one is taken. Plainer ones come first."""
