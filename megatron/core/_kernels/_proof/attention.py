"""The trials of attention. Their reference works in fp32, a block of queries at a time, so that it fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._kernels._adapters.flash_attention import FlashAttention2, FlashAttention3
from megatron.core._kernels._attention_flash import LARGEST_HEAD
from megatron.core._kernels._attention_types import UNLIMITED, ScoreDropout, Settings, Visibility
from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, normal, widened, with_gradients
from megatron.core._kernels.attention import GPU_KERNELS, attention, attention_and_log_sum_exp
from megatron.core._parallel import packing
from megatron.core._parallel.packing import Boundaries

_DOCUMENT_LENGTHS = 1, 127, 128, 129, 2, 517
"""Around a tile of the kernels. One more document takes the rest of the row."""
_PROMPT_LENGTHS = 1, 77


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    operation: ClassVar[str] = "attention"
    flag: ClassVar[str] = "--attention-kernel"

    heads: int
    groups: int
    key_size: int
    value_size: int
    window: int = UNLIMITED
    context_ranks: int = 1
    dropout: float = 0.0
    deterministic: bool = False
    has_sinks: bool = False
    notes_largest: bool = False

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("cpp", "torch") if device.type == "cpu" else (*GPU_KERNELS, "torch")

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel not in GPU_KERNELS:
            return super().unsuitable(kernel, device)
        if device.type == "cpu":
            return "it runs on a GPU, not on the CPU"
        if self.dtype not in (torch.bfloat16, torch.float16):
            return f"it takes bf16 and fp16, not {self.dtype}"
        if (widest := max(self.key_size, self.value_size)) > LARGEST_HEAD:
            return f"it takes heads of up to {LARGEST_HEAD} values, not {widest}"
        generation, _ = hardware.capability(device)
        if generation < 8:
            return "it needs an Ampere card or a later one"
        if kernel == "cudnn":
            return self._against_cudnn(generation)
        if kernel == "flash_attn_3":
            return self._against_flash_attn_3(generation)
        if kernel == "flash_attn_2":
            FlashAttention2().load()
        return None

    def _against_cudnn(self, generation: int) -> str | None:
        if generation not in (9, 10):
            return "it is ahead of flash only on Hopper and on data-centre Blackwell"
        if self.deterministic:
            return "its gradients may differ from run to run, which --deterministic-mode forbids"
        if self.window != UNLIMITED or self.context_ranks > 1 or self.dropout:
            return "it is used only without a window, context parallelism or attention dropout"
        is_usual = self.key_size == self.value_size <= 128 and self.key_size % 8 == 0
        if not is_usual and (self.key_size, self.value_size) != (192, 128):
            return f"it does not take keys of {self.key_size} with values of {self.value_size}"
        return None

    def _against_flash_attn_3(self, generation: int) -> str | None:
        if generation != 9:
            return "it is for Hopper"
        if self.dropout:
            return "it has no dropout"
        FlashAttention3().load()
        return None

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        ranks, sinks = self.context_ranks, self._sinks(device)
        length = workload.length
        whole_rows = None
        if ranks > 1:
            length = (length + length % 2) * ranks
            whole_rows = packing.of_sequences((0, length), ranks, 0, device)
        starts = _document_starts(workload.batch, length)
        documents = packing.of_documents(starts, ranks, ranks - 1, device)
        for name, boundaries in ("whole rows", whole_rows), ("documents", documents):
            keys = length if boundaries is None else len(boundaries.keys)
            inputs = self._inputs(length // ranks, keys, workload.batch, device)
            settings = self._settings(boundaries)
            yield _forward_trial(name, inputs, settings, sinks)
            for_a_replay = () if boundaries is documents else list(inputs.values())
            yield _backward_trial(name, inputs, settings, sinks)._replace(inputs=for_a_replay)
            if self.notes_largest:
                yield _trial_of_largest(name, inputs, settings)
        if ranks > 1:
            yield from self._trials_of_tiles(device, workload)
        for tokens in _PROMPT_LENGTHS:
            inputs = self._inputs(tokens, tokens, 1, device)
            yield _forward_trial(f"a prompt of {tokens}", inputs, self._settings(None), sinks)
        if self.dropout:
            inputs = self._inputs(self.value_size, self.value_size, workload.batch, device)
            positions = torch.arange(self.value_size, device=device)
            dropout = ScoreDropout(
                self.dropout,
                key=7,
                first_sample=0,
                first_head=0,
                context_rank=0,
                query_positions=positions,
                key_positions=positions,
            )
            settings = Settings(self.key_size**-0.5, Visibility(), dropout, self.deterministic)
            trial = _DropoutTrial(inputs, settings, self.dropout, sinks)
            yield Trial("dropout", trial.run, trial.expected, repeats=self.deterministic)

    def _trials_of_tiles(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        """Try a ring's calls: a chunk with itself, and with an earlier one, of which it sees every key."""
        chunk = max(workload.length // 2, 2)
        spans = packing.of_sequences((0, chunk // 3, chunk), 1, 0, device).spans
        tiles = {
            "a chunk": (chunk, Visibility(self.window)),
            "an earlier chunk": (chunk - chunk // 3, Visibility(right=UNLIMITED)),
            "earlier chunks of packed sequences": (chunk, Visibility(right=UNLIMITED, spans=spans)),
        }
        for name, (keys, visibility) in tiles.items():
            inputs = self._inputs(chunk, keys, workload.batch, device)
            settings = Settings(self.key_size**-0.5, visibility, deterministic=self.deterministic)
            yield _forward_trial(name, inputs, settings, None)
            yield _backward_trial(name, inputs, settings, None)

    def _settings(self, boundaries: Boundaries | None) -> Settings:
        visibility = Visibility(self.window, spans=None if boundaries is None else boundaries.spans)
        return Settings(self.key_size**-0.5, visibility, deterministic=self.deterministic)

    def _sinks(self, device: torch.device) -> Tensor | None:
        """Make sinks that take most of a short row. Their gradient is torch's work, and is not tried."""
        return torch.linspace(2, -1, self.heads, device=device) if self.has_sinks else None

    def _inputs(self, queries: int, keys: int, rows: int, device: torch.device) -> dict[str, Tensor]:
        """Draw the heads. The values have gaps, as a view of a projection's output does."""
        wider_values = normal((keys, rows, self.groups, 2 * self.value_size), device, self.dtype, seed=2)
        return {
            "query": normal((queries, rows, self.heads, self.key_size), device, self.dtype, seed=0),
            "key": normal((keys, rows, self.groups, self.key_size), device, self.dtype, seed=1),
            "value": wider_values[..., self.value_size :],
        }


def _document_starts(rows: int, length: int) -> np.ndarray:
    """Return where each token's document begins, [rows, length], in another order for each row."""
    starts = np.zeros((rows, length), np.int64)
    for row in range(rows):
        cuts = np.roll(_DOCUMENT_LENGTHS, row).cumsum()
        starts[row, cuts[cuts < length]] = cuts[cuts < length]
    return np.maximum.accumulate(starts, axis=1)


def _forward_trial(name: str, inputs: Results, settings: Settings, sinks: Tensor | None) -> Trial:
    """Try the forward pass, which in every kernel gives the same bits twice."""

    def forward(query: Tensor, key: Tensor, value: Tensor, kernel: str) -> Results:
        output, log_sums = attention_and_log_sum_exp(query, key, value, settings, kernel, sinks)
        return {"output": output, "log-sum-exp": log_sums}

    query, key, value = inputs.values()
    return Trial(
        name,
        run=partial(forward, query, key, value),
        expected=lambda: forward(widened(query), widened(key), widened(value), "torch"),
    )


def _backward_trial(name: str, inputs: Results, settings: Settings, sinks: Tensor | None) -> Trial:
    """Try the backward pass, which adds with atomics unless it is asked not to."""
    upstream = _upstream(inputs)

    def run(kernel: str) -> Results:
        # The allocator hands these out again, so a gradient that is never written shows.
        poison = [torch.full_like(upstream["output"], torch.nan) for _ in range(6)]
        poison.clear()
        attend = partial(attention, settings=settings, kernel=kernel, sinks=sinks)
        return with_gradients(attend, inputs, upstream)

    def in_blocks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention_and_log_sum_exp(query, key, value, settings, "torch", sinks)[0]

    def expected() -> Results:
        return with_gradients(in_blocks, {key: widened(x) for key, x in inputs.items()}, upstream)

    return Trial(name, run, expected, repeats=settings.deterministic)


def _trial_of_largest(name: str, inputs: Results, settings: Settings) -> Trial:
    def find(query: Tensor, key: Tensor, value: Tensor, kernel: str) -> Results:
        largest = query.new_zeros(query.shape[2], dtype=torch.float64)
        attention(query, key, value, settings, kernel, largest=largest)
        return {"largest score": largest}

    query, key, value = inputs.values()
    return Trial(
        name,
        run=partial(find, query, key, value),
        expected=lambda: find(widened(query), widened(key), widened(value), "torch"),
    )


def _upstream(inputs: Results) -> Results:
    query, value = inputs["query"], inputs["value"]
    return {"output": normal((*query.shape[:3], value.shape[3]), query.device, query.dtype, seed=3)}


class _DropoutTrial:
    """A kernel draws its own mask, so the reference borrows it. There are as many keys as a value is wide.

    Zero queries and the rows of the identity as values then make the output show which scores were kept.
    """

    def __init__(self, inputs: Results, settings: Settings, probability: float, sinks: Tensor | None) -> None:
        self._inputs, self._settings, self._probability, self._sinks = inputs, settings, probability, sinks
        keys = len(inputs["key"])
        self._visible = inputs["key"].new_ones(keys, keys, dtype=torch.bool).tril()
        self._kept = self._visible

    def run(self, kernel: str) -> Results:
        query, key, value = self._inputs.values()
        identity = torch.eye(len(value), dtype=value.dtype, device=value.device)[:, None, None]
        shown = attention(torch.zeros_like(query), key, identity.expand_as(value), self._settings, kernel)
        self._kept = shown.permute(1, 2, 0, 3) > 0
        attend = partial(attention, settings=self._settings, kernel=kernel, sinks=self._sinks)
        results = with_gradients(attend, self._inputs, _upstream(self._inputs))
        return results | {"share of kept scores": 1 + self._unexplained_share()}

    def expected(self) -> Results:
        wide = {name: widened(x) for name, x in self._inputs.items()}
        results = with_gradients(self._with_the_kernels_mask, wide, _upstream(self._inputs))
        return results | {"share of kept scores": wide["key"].new_ones(1)}

    def _unexplained_share(self) -> Tensor:
        """Measure how much further off the share is than chance and the kernels' 8 random bits explain."""
        draws = self._visible.expand_as(self._kept).sum()
        allowed = 2.5 / draws.sqrt() + 1 / 128
        return ((self._kept.sum() / draws - (1 - self._probability)).abs() - allowed).clamp(min=0)[None]

    def _with_the_kernels_mask(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sharers = query.shape[2] // key.shape[2]
        key, value = key.repeat_interleave(sharers, dim=2), value.repeat_interleave(sharers, dim=2)
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * self._settings.scale
        scores = scores.masked_fill(~self._visible, -torch.inf)
        if self._sinks is not None:
            sinks = self._sinks[:, None, None].expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : len(key)]
        return torch.einsum("bhqk,kbhd->qbhd", weights * self._kept / (1 - self._probability), value)
