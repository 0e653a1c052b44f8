"""Losses and metrics, kept as sums on the device until a report needs their means over all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._parallel import comm
from megatron.core._step.microbatches import Metrics

Key = tuple[str, int]
"""A name and a layer number, which is 0 for a value of the whole model."""
Totals = dict[Key, Tensor]
"""Each is a flat sum, followed by the count to divide it by."""


def of_losses(reports: Iterable[Mapping[str, Any]]) -> Totals:
    """From what a loss function reported for each micro-batch: a value, or a sum and its token count."""
    rows = defaultdict(list)
    for name, value in (item for report in reports for item in report.items()):
        parts = value if isinstance(value, list | tuple) else [value]
        row = torch.cat(
            [torch.as_tensor(part).detach().flatten().to(hardware.accelerator()).double() for part in parts]
        )
        rows[name, 0].append(row if len(row) == 2 else torch.cat([row, row.new_ones(1)]))
    return {key: torch.stack(values).sum(0) for key, values in rows.items()}


def of_metrics(microbatches: Sequence[Metrics]) -> Totals:
    sums = {key: torch.stack([each[key] for each in microbatches]).double().sum(0) for key in microbatches[0]}
    return {key: torch.cat([x.flatten(), x.new_full((1,), len(microbatches))]) for key, x in sums.items()}


def averages(steps: Sequence[Totals]) -> list[dict[Key, np.ndarray]]:
    """Each step's means over the data-parallel ranks, from all stages, on every rank. Two collectives."""
    groups = parallel_state.default_groups()
    tensors = [tensor for step in steps for tensor in step.values()]
    rows = iter(
        comm.all_reduce(torch.cat(tensors), groups.dp_cp).cpu().split([*map(len, tensors)]) if tensors else ()
    )
    own = [{key: _mean(next(rows).numpy()) for key in step} for step in steps]
    stages = comm.all_gather_objects(own, groups.pp)[::-1]  # The last stage's loss comes first.
    return [
        {key: value for stage in step for key, value in stage.items()} for step in zip(*stages, strict=True)
    ]


def _mean(total: np.ndarray) -> np.ndarray:
    return total[:-1].squeeze() / (total[-1] or 1)
