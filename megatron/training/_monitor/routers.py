"""How evenly the routers deal out tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._base.wording import some
from megatron.core._parallel import comm
from megatron.core._step.microbatches import is_recomputing
from megatron.core.transformer._moe_features import replica_obstacle, spare_slots
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

_WINDOW = 10
"""Steps whose load is summed to judge a collapse."""
STARVED = 0.05
"""Of an even share."""
LEAST_EVEN_SHARE = 10
"""Tokens. With fewer, an expert can starve by chance."""


class OwnRouters:
    """The routers of classes that the user wrote. Every rank makes the same calls."""

    def __init__(self, model: Sequence[nn.Module]) -> None:
        self._here = [
            module
            for chunk in model
            for module in chunk.modules()
            if isinstance(module, TopKRouter) and type(module) is not TopKRouter
        ]
        names = {type(router).__name__ for router in self._here}
        stages = comm.all_gather_objects(names, parallel_state.default_groups().pp)
        self.classes = sorted({name for stage in stages for name in stage})
        """Their names, from all pipeline stages."""

    def check(self) -> None:
        """Raise on all ranks if one has broken a rule, of which a GPU shows only a loss that is NaN."""
        if not self.classes:
            return
        problem = None
        try:
            for router in self._here:
                router.check_choices()
        except UserError as error:
            problem = str(error)
        for problem_of_a_rank in comm.all_gather_objects(problem, comm.world()):
            if problem_of_a_rank:
                raise UserError(problem_of_a_rank)


class LoadCounter:
    """Counts the choices that reach the experts in training, so a router of the user's own is counted too."""

    def __init__(self, config: TransformerConfig, model: Sequence[nn.Module]) -> None:
        rows, experts = config.num_layers + (config.mtp_num_layers or 0), config.num_moe_experts or 0
        self._routed = 1 + experts
        served = 1 + config.expert_model_parallel_size if spare_slots(config) else 0
        device = hardware.accelerator()
        self.counts = torch.zeros(rows, self._routed + served, dtype=torch.int64, device=device)
        self._one = self.counts.new_ones(())
        layers = [module for chunk in model for module in chunk.modules() if isinstance(module, MoELayer)]
        numbered = [layer for layer in layers if 0 < (layer.layer_number or 0) <= rows]
        self._layers = [layer for layer in numbered if layer.config.num_moe_experts == experts]
        for layer in self._layers:
            row = self.counts[(layer.layer_number or 0) - 1]
            layer.count_routing = partial(self._count_experts, layer.router, row[: self._routed])
            layer.count_ranks = partial(self._count, layer.router, row[self._routed :]) if served else None

    def take(self) -> Tensor:
        """Return the counts since the last call, a row for each layer."""
        counts = self.counts.clone()
        self.counts.zero_()
        return counts

    def split(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cut them into [layers, 1 + experts], with dropped choices first, and what each rank has served.

        Only a layer with replicas counts the latter.
        """
        return counts[:, : self._routed], counts[:, self._routed + 1 :]

    def close(self) -> None:
        for layer in self._layers:
            layer.count_routing = layer.count_ranks = None

    def _count_experts(
        self, router: nn.Module, row: Tensor, routing: Routing, padding: Tensor | None
    ) -> None:
        self._count(router, row, routing.experts, padding)

    def _count(self, router: nn.Module, row: Tensor, choices: Tensor, padding: Tensor | None) -> None:
        if router.training and not is_recomputing():
            slots = choices - NOWHERE
            is_real = self._one if padding is None else (padding.reshape(-1, 1) == 0).long()
            row.scatter_add_(0, slots.flatten(), is_real.expand_as(slots).flatten())


def start_sum(steps: Sequence[Tensor]) -> comm.Pending:
    """Start summing all ranks' counts, [steps, layers, columns]. Each token is routed on exactly one."""
    counts = torch.stack(list(steps))
    return comm.start_all_reduce(counts, comm.world() if counts.shape[2] > 1 else None)


def health(counts: np.ndarray, expert_ranks: int) -> dict[str, np.ndarray]:
    """Measure the balance of each layer of `counts` [layers, 1 + experts]."""
    load = counts[:, 1:]
    shares = load / load.sum(1, keepdims=True).clip(min=1)
    entropy = -(shares * np.log(shares.clip(min=1e-300))).sum(1)
    experts = load.shape[1]
    # Adding 0 turns the -0 of a full collapse into 0. A single expert is as even as it can be.
    evenness = entropy / np.log(experts) + 0.0 if experts > 1 else np.ones_like(entropy)
    return {
        "max over mean load": shares.max(1) * experts,
        "idle experts": (load == 0).sum(1),
        "dropped share": counts[:, 0] / counts.sum(1),
        "load entropy": evenness,
        "rank imbalance": rank_load(shares, expert_ranks).max(1) * expert_ranks,
    }


def with_replicas(counts: np.ndarray, served: np.ndarray) -> dict[str, np.ndarray]:
    """Measure the imbalance that replicas have left, from the two parts of `LoadCounter.split`."""
    if not served.any():
        return {}
    ranks = served.shape[1]
    load = np.where(served.any(1, keepdims=True), served, rank_load(counts[:, 1:], ranks))
    return {"rank imbalance with replicas": load.max(1) / load.sum(1).clip(min=1) * ranks}


def replica_notes(config: TransformerConfig, model: Sequence[nn.Module]) -> Iterator[str]:
    """Say why replicas that are asked for cannot be had. It is a collective."""
    if not config.moe_num_replica_experts:
        return
    reason = replica_obstacle(config)
    if reason is None:
        layers = [module for chunk in model for module in chunk.modules() if isinstance(module, MoELayer)]
        here = {type(layer.experts).__name__ for layer in layers if not layer.spare_slots}
        stages = comm.all_gather_objects(here, parallel_state.default_groups().pp)
        if names := sorted(set().union(*stages)):
            reason = f"experts of your own ({some(names)}) are not copied"
    if reason:
        yield f"--moe-num-replica-experts has no effect here: {reason}"


def rank_load(load: np.ndarray, expert_ranks: int) -> np.ndarray:
    return load.reshape(len(load), expert_ranks, -1).sum(2)


def worst(by_layer: dict[str, np.ndarray]) -> dict[str, float]:
    """Take each measure of `health` from the layer in which it is least even."""
    return {name: float(x.min() if name == "load entropy" else x.max()) for name, x in by_layer.items()}


def collapse(load: np.ndarray, topk: int) -> str | None:
    """Say how a layer whose experts got `load` has collapsed, if it has."""
    experts, even = len(load), load.mean()
    if even < LEAST_EVEN_SHARE:
        return None
    starved = int((load < STARVED * even).sum())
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
        ends_unjudged = is_last and self._collapsed is None
        if len(self._window) < _WINDOW and not ends_unjudged:
            return None
        loads = np.sum(self._window, axis=0)
        first = iteration + 1 - len(self._window)
        self._window = []
        earlier = self._collapsed or {}
        self._collapsed = {
            layer: how for layer, load in enumerate(loads) if (how := collapse(load, self._topk))
        }
        new = [f"layer {layer} ({how})" for layer, how in self._collapsed.items() if layer not in earlier]
        if not new:
            return None
        return (
            f"warning: router collapse in steps {first} to {iteration}: {some(new)}. If it lasts, raise "
            "--moe-aux-loss-coeff, use --moe-router-enable-expert-bias, or warm up for longer."
        )
