"""Losses and metrics, kept as sums on the device until a report needs their means over all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core._step.microbatches import Metrics

Key = tuple[str, int]
"""A name and a layer number, which is 0 for a value of the whole model."""
Totals = dict[Key, Tensor]
"""Each is a flat sum, followed by the count to divide it by."""


def of_losses(reports: Iterable[Mapping[str, Any]]) -> Totals:
    """Add up what a loss function reported for each micro-batch: a value, or a sum and its token count."""
    rows = defaultdict(list)
    for report in reports:
        for name, value in report.items():
            rows[name, 0].append(_sum_and_count(value))
    return {key: torch.stack(values).sum(0) for key, values in rows.items()}


def added(earlier: Totals, later: Totals) -> Totals:
    return earlier | {key: total + earlier.get(key, 0) for key, total in later.items()}


def require_counts(reports: Iterable[Mapping[str, Any]]) -> None:
    """Refuse a mean, since it does not say how much of its micro-batch was padding."""
    for report in reports:
        for name, value in report.items():
            if not isinstance(value, list | tuple) and torch.as_tensor(value).numel() != 2:
                raise UserError(
                    f"--full-validation cannot weigh {name!r}, which the loss function reports as one "
                    "number. Report its sum over the tokens of loss_mask, and their count."
                )


def _sum_and_count(value: Any) -> Tensor:
    parts = value if isinstance(value, list | tuple) else [value]
    device = hardware.accelerator()
    row = torch.cat([torch.as_tensor(part).detach().flatten().to(device).double() for part in parts])
    if len(row) == 2:
        return row
    return torch.cat([row, row.new_ones(1)])


def of_metrics(microbatches: Sequence[Metrics]) -> Totals:
    """Add up each of the layers' values over the micro-batches that have it."""
    reported = defaultdict(list)
    for metrics in microbatches:
        for key, value in metrics.items():
            reported[key].append(value)
    totals = {}
    for key, values in reported.items():
        total = torch.stack(values).double().sum(0).flatten()
        totals[key] = torch.cat([total, total.new_full((1,), len(values))])
    return totals


def with_the_same_keys(steps: Sequence[Totals]) -> list[Totals]:
    """Add an empty total for each scalar that only other data-parallel ranks have. One collective."""
    group = parallel_state.default_groups().dp_cp
    keys_by_rank = comm.all_gather_objects([list(step) for step in steps], group)
    nothing = torch.zeros(2, dtype=torch.float64, device=hardware.accelerator())
    return [
        {key: step.get(key, nothing) for keys in keys_by_rank for key in keys[index]}
        for index, step in enumerate(steps)
    ]


def averages(steps: Sequence[Totals]) -> list[dict[Key, np.ndarray]]:
    """Give every rank each step's means over the data-parallel ranks, from all stages. Two collectives."""
    return [{key: mean(total) for key, total in step.items()} for step in of_all_ranks(steps)]


def of_all_ranks(steps: Sequence[Totals]) -> list[dict[Key, np.ndarray]]:
    """Give every rank each step's totals, which are not yet divided."""
    groups = parallel_state.default_groups()
    tensors = [tensor for step in steps for tensor in step.values()]
    summed: Sequence[Tensor] = []
    if tensors:
        flat = comm.all_reduce(torch.cat(tensors), groups.dp_cp).cpu()
        summed = flat.split([len(tensor) for tensor in tensors])
    rows = iter(summed)
    own = [{key: next(rows).numpy() for key in step} for step in steps]
    sums: list[dict[Key, np.ndarray]] = [{} for _ in steps]
    for stage in reversed(comm.all_gather_objects(own, groups.pp)):  # The last stage's loss comes first.
        for of_all_stages, of_this_stage in zip(sums, stage, strict=True):
            of_all_stages.update(of_this_stage)
    return sums


def mean(total: np.ndarray) -> np.ndarray:
    return total[:-1].squeeze() / (total[-1] or 1)
