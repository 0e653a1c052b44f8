"""How evenly the routers deal out tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.core import _comm, _device
from megatron.core._microbatch import is_recomputing
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._diagnostics.wording import some

_WINDOW = 10
"""Steps whose load is summed to judge a collapse."""
_STARVED = 0.05
"""Of an even share."""
_LEAST_EVEN_SHARE = 10
"""Tokens. With fewer, an expert can starve by chance."""


class LoadCounter:
    """Counts the choices that reach the experts in training, so a router of the user's own is counted too."""

    def __init__(self, config: Any, model: Sequence[Any]) -> None:
        rows, experts = config.num_layers + (config.mtp_num_layers or 0), config.num_moe_experts or 0
        self.counts = torch.zeros(rows, 1 + experts, dtype=torch.int64, device=_device.accelerator())
        self._one = self.counts.new_ones(())
        self._layers = [
            layer
            for chunk in model
            for layer in chunk.modules()
            if isinstance(layer, MoELayer)
            and layer.config.num_moe_experts == experts
            and 0 < (layer.layer_number or 0) <= rows
        ]
        for layer in self._layers:
            layer.count_routing = partial(
                self._count, layer.router, self.counts[(layer.layer_number or 0) - 1]
            )

    def take(self) -> Tensor:
        """[layers, 1 + experts]: dropped choices, then each expert's tokens, since the last call."""
        counts = self.counts.clone()
        self.counts.zero_()
        return counts

    def close(self) -> None:
        for layer in self._layers:
            layer.count_routing = None

    def _count(self, router: torch.nn.Module, row: Tensor, routing: Routing, padding: Tensor | None) -> None:
        if router.training and not is_recomputing():
            slots = routing.experts - NOWHERE
            is_real = self._one if padding is None else (padding.reshape(-1, 1) == 0).long()
            row.scatter_add_(0, slots.flatten(), is_real.expand_as(slots).flatten())


def start_sum(steps: Sequence[Tensor]) -> _comm.Pending:
    """The counts of all ranks, [steps, layers, 1 + experts]. Each token is routed on exactly one."""
    counts = torch.stack(list(steps))
    return _comm.start_all_reduce(counts, _comm.world() if counts.shape[2] > 1 else None)


def health(counts: np.ndarray, expert_ranks: int) -> dict[str, np.ndarray]:
    """For each layer of `counts` [layers, 1 + experts]."""
    load = counts[:, 1:]
    shares = load / load.sum(1, keepdims=True).clip(min=1)
    entropy = -(shares * np.log(shares.clip(min=1e-300))).sum(1)
    return {
        "max over mean load": shares.max(1) * load.shape[1],
        "idle experts": (load == 0).sum(1),
        "dropped share": counts[:, 0] / counts.sum(1),
        "load entropy": entropy / np.log(load.shape[1]) + 0.0 if load.shape[1] > 1 else entropy + 1,
        "rank imbalance": rank_load(shares, expert_ranks).max(1) * expert_ranks,
    }


def rank_load(load: np.ndarray, expert_ranks: int) -> np.ndarray:
    return load.reshape(len(load), expert_ranks, -1).sum(2)


def worst(by_layer: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(x.min() if name == "load entropy" else x.max()) for name, x in by_layer.items()}


def collapse(load: np.ndarray, topk: int) -> str | None:
    """How a layer whose experts got `load` has collapsed, if it has."""
    experts, even = len(load), load.mean()
    if even < _LEAST_EVEN_SHARE:
        return None
    starved = int((load < _STARVED * even).sum())
    if starved >= max(experts / 2, 0.75 * (experts - topk)):
        return f"{starved} of {experts} experts get almost no tokens"
    if 4 * topk <= experts and load.max() >= 0.99 * load.sum() / topk:
        return f"expert {load.argmax()} is chosen by almost every token"
    return None


class CollapseWatch:
    """Warns once for a layer, and again only after it has recovered."""

    def __init__(self, topk: int) -> None:
        self._topk = topk
        self._window: list[np.ndarray] = []
        self._collapsed: dict[int, str] | None = None

    def add(self, iteration: int, counts: np.ndarray, is_last: bool) -> str | None:
        self._window.append(counts[:, 1:])
        if len(self._window) < _WINDOW and not (is_last and self._collapsed is None):
            return None
        loads, first, self._window = sum(self._window), iteration + 1 - len(self._window), []
        earlier = self._collapsed or {}
        self._collapsed = {
            layer: how for layer, load in enumerate(np.asarray(loads)) if (how := collapse(load, self._topk))
        }
        new = [f"layer {layer} ({how})" for layer, how in self._collapsed.items() if layer not in earlier]
        if not new:
            return None
        return (
            f"warning: router collapse in steps {first} to {iteration}: {some(new)}. If it lasts, raise "
            "--moe-aux-loss-coeff, use --moe-router-enable-expert-bias, or warm up for longer."
        )
