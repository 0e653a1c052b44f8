"""Runs a model over samples, and keeps the experts that each token went to."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from megatron._tools._trained import Trained
from megatron._tools.experts.samples import Data, Sample
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._config import has_own_code
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter

_TOKENS_IN_A_PASS = 4096


class Choices(NamedTuple):
    """One layer's, for all samples end to end."""

    experts: np.ndarray
    """[tokens, k], with NOWHERE in the slots that a token does not use."""
    is_routed: np.ndarray
    """[tokens]. A prediction layer never gets the first tokens of a sequence."""


class _Observer:
    """Collects a layer's choices. The prediction layer at `depth` reads the token so many places ahead."""

    def __init__(self, layer: MoELayer, number: int, depth: int, tokens: int) -> None:
        self._number, self._depth, self._filled = number, depth, 0
        self._calls: list[Tensor] = []
        dtype = np.min_scalar_type(-(layer.config.num_moe_experts or 0))
        self.choices = Choices(np.empty((tokens, 0), dtype), np.zeros(tokens, bool))
        layer.on_routing = self._see

    def _see(self, routing: Routing, padding: Tensor | None) -> None:
        self._calls.append(routing.experts)

    def end_pass(self, places: np.ndarray) -> None:
        """Keep the pass's choices.

        `places` [b, s] counts from the first token that attention lets each one see.
        """
        calls, self._calls = self._calls, []
        if [len(experts) for experts in calls] != [places.size]:
            raise UserError(
                f"The experts of layer {self._number} do not get each token exactly once, so their choices "
                "cannot be matched with tokens. MoELayer.on_routing shows them to code of your own."
            )
        by_position = calls[0].cpu().numpy().reshape(*places.T.shape, -1)
        experts = np.roll(by_position, self._depth, 0).swapaxes(0, 1).reshape(places.size, -1)
        if (more := experts.shape[1] - self.choices.experts.shape[1]) > 0:  # An own router's k may vary.
            wider = np.pad(self.choices.experts, [(0, 0), (0, more)], constant_values=NOWHERE)
            self.choices = self.choices._replace(experts=wider)
        rows = slice(self._filled, self._filled + places.size)
        self.choices.experts[rows, : experts.shape[1]] = experts
        self.choices.is_routed[rows] = places.flatten() >= self._depth
        self._filled = rows.stop


@torch.no_grad()
def of(trained: Trained, data: Data, micro_batch_size: int | None) -> dict[int, Choices]:
    """Give the choices of each layer that has experts, by its number from 0. It routes as in validation."""
    model, device = trained.load_model(), hardware.accelerator()
    tokens = sum(data_set.tokens for data_set in data.sets)
    observers = {
        number: _Observer(layer, number, max(number + 1 - trained.config.num_layers, 0), tokens)
        for number, layer in _moe_layers(model, trained)
    }
    model.post_process = False  # No logits are needed.
    model.training = model.mtp_process  # The prediction layers run only so. All parts stay in evaluation.
    if micro_batch_size is None and has_own_code(trained.config):  # It may look across the micro-batch.
        micro_batch_size = trained.saved["micro_batch_size"]
    with tqdm(total=tokens, unit=" tokens", unit_scale=True, disable=None, leave=False) as progress:
        for batch in _batches(data.samples, micro_batch_size):
            ids = torch.from_numpy(np.stack([sample.ids for sample in batch])).to(device)
            visible_from, counted_from = _document_starts(batch, trained)
            places = np.arange(ids.shape[1])
            mask = DocumentMask(torch.from_numpy(visible_from), None, device) if visible_from.any() else None
            model(ids, torch.from_numpy(places - counted_from).to(device), mask, labels=ids)
            for observer in observers.values():
                observer.end_pass(places - visible_from)
            progress.update(ids.numel())
    for router in model.modules():
        if isinstance(router, TopKRouter):
            router.check_choices()
    return {number: observer.choices for number, observer in observers.items()}


def _moe_layers(model: GPTModel, trained: Trained) -> list[tuple[int, MoELayer]]:
    found = [
        (number, part)
        for number, layer in enumerate(model.all_layers())
        for part in layer.modules()
        if isinstance(part, MoELayer)
    ]
    if not found:
        raise UserError(f"No layer of the model in {trained.folder} has an MoELayer, so it has no routers.")
    experts = {layer.config.num_moe_experts for _, layer in found}
    if len(dict(found)) < len(found) or experts != {trained.config.num_moe_experts}:
        raise UserError(
            f"The model in {trained.folder} has a layer with several MoELayers, or with other than "
            "--num-experts experts. MoELayer.on_routing shows their choices to code of your own."
        )
    return found


def _batches(samples: Sequence[Sample], size: int | None) -> Iterator[list[Sample]]:
    """Group samples of one length and one data set, so that nothing is padded."""
    for (_, length), alike in groupby(samples, lambda sample: (sample.data_set, len(sample.ids))):
        group, step = list(alike), size or max(_TOKENS_IN_A_PASS // length, 1)
        yield from (group[first : first + step] for first in range(0, len(group), step))


def _document_starts(batch: Sequence[Sample], trained: Trained) -> tuple[np.ndarray, np.ndarray]:
    """Give for each token [b, s] where its attention begins, and where its position counts from."""
    flags = trained.saved
    stored = (
        np.stack([sample.begins_sequence for sample in batch]) & flags["dataloader_inter_document_masking"]
    )
    after_eod = np.zeros_like(stored)
    if flags["reset_attention_mask"] or flags["reset_position_ids"]:
        after_eod[:, 1:] = np.stack([sample.ids[:-1] for sample in batch]) == trained.tokenizer.eod

    def starts(resets: bool) -> np.ndarray:
        begins = stored | (after_eod & resets)
        return np.maximum.accumulate(begins * np.arange(begins.shape[1]), axis=1)

    return starts(flags["reset_attention_mask"]), starts(flags["reset_position_ids"])
