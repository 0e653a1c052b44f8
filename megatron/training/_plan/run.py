"""A run to be planned: its flags, its sizes on one rank, and what each pipeline rank holds."""

from argparse import Namespace
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from megatron.core._base.sharding import Sharding
from megatron.core._kernels import _cpp
from megatron.core._parallel.layout import Layout
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core.transformer import TransformerConfig
from megatron.training._flags.validation import rank_order
from megatron.training._plan.devices import Device
from megatron.training._plan.weights import Bucket, Inventory, Weight, count, fill_buckets, read_inventory
from megatron.training.initialize import _padded_vocab_size

_MOMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


class Chunk(NamedTuple):
    """One virtual stage."""

    layers: tuple[str, ...]
    """Each is "dense" or "moe"."""
    is_first: bool
    is_last: bool


class Run:
    """`args` are checked flags. Tokens are those of one micro-batch, and widths are in bytes."""

    def __init__(
        self, args: Namespace, vocab_size: int, device: Device, inventory: Inventory | None = None
    ) -> None:
        self.args: Any = args
        self.vocab_size, self.device = vocab_size, device
        self.inventory = inventory or read_inventory(args, vocab_size)
        self.tp, self.cp = tp, cp = args.tensor_model_parallel_size, args.context_parallel_size
        self.pp, self.ep = pp, ep = args.pipeline_model_parallel_size, args.expert_model_parallel_size
        self.etp = etp = args.expert_tensor_parallel_size
        layout = Layout(args.world_size, tp, cp, pp, ep, etp, rank_order(args))
        self.dp = dp = layout.dp
        self.virtual = args.virtual_pipeline_model_parallel_size or 1
        self.groups = {"tp": tp, "cp": cp, "tp_cp": tp * cp, "pp": pp, "embd": min(pp, 2), "dp": dp}
        self.groups |= {"dp_cp": dp * cp, "tp_dp_cp": tp * dp * cp}
        self.groups |= {"ep": ep, "expt_tp": etp, "tp_ep": etp * ep, "expt_dp": layout.edp}
        self.microbatches = args.global_batch_size // (args.micro_batch_size * dp)
        self.tokens = args.seq_length * args.micro_batch_size // cp
        self.own_tokens = self.tokens // tp if args.sequence_parallel else self.tokens
        """Outside the tensor-parallel regions."""
        self.width = args.params_dtype.itemsize
        self.grad_width = 4 if args.grad_reduce_in_fp32 else self.width
        self.stream_width = 4 if args.fp32_residual_connection else self.width
        self.stream = self.own_tokens * args.hidden_size * self.stream_width
        """The bytes of the residual stream."""
        self.vocab_rows = _padded_vocab_size(args, vocab_size) // tp
        self.real_vocab_rows = min(self.vocab_rows, vocab_size)
        self.has_cpp = device.is_cpu and not _cpp.unsuitable(torch.device("cpu"), args.params_dtype)
        self.local = cache(self._local)

    def changed(self, **flags: Any) -> "Run":
        return Run(Namespace(**vars(self.args) | flags), self.vocab_size, self.device, self.inventory)

    @cached_property
    def layers(self) -> tuple[str, ...]:
        pattern = vars(TransformerConfig)["moe_layer_pattern"].fget(self.args)
        return tuple("moe" if is_moe else "dense" for is_moe in pattern)

    @cached_property
    def stages(self) -> list[tuple[Chunk, ...]]:
        """The chunks of each pipeline rank."""
        counts, chunks, start = layers_per_stage(self.args), [], 0
        for index, layers in enumerate(counts):
            chunks.append(Chunk(self.layers[start : start + layers], index == 0, index == len(counts) - 1))
            start += layers
        return [tuple(chunks[rank :: self.pp]) for rank in range(self.pp)]

    @property
    def moment_widths(self) -> list[int]:
        if self.args.optimizer == "adam":
            return [_MOMENT_BYTES[self.args.exp_avg_dtype], _MOMENT_BYTES[self.args.exp_avg_sq_dtype]]
        return [4] * bool(self.args.sgd_momentum)

    @property
    def optimizer_width(self) -> int:
        """Of the moments and, for a 16-bit weight, its fp32 copy."""
        return sum(self.moment_widths) + 4 * (self.width < 4)

    def parts(self, chunk: Chunk) -> list[str]:
        """Names in the inventory, in the model's order."""
        depths = (self.args.mtp_num_layers or 0) * chunk.is_last
        embeds = bool(chunk.is_first or depths)
        has_output = chunk.is_last and (self.args.untie_embeddings_and_output_weights or not embeds)
        return [
            *["words", "positions"] * embeds,
            *chunk.layers,
            *["norm"] * chunk.is_last,
            *["mtp", self.layers[-1], "norm"] * depths,
            *["output"] * has_output,
        ]

    def weights(self, chunk: Chunk) -> list[Weight]:
        tied: tuple[str, ...] = ()
        if chunk.is_first != chunk.is_last:
            shared = () if self.args.untie_embeddings_and_output_weights else ("words", "output")
            tied = ("words", "positions") if self.args.mtp_num_layers else shared
        return [weight for part in self.parts(chunk) for weight in self.local(part, part in tied)]

    def _local(self, part: str, is_tied: bool = False) -> list[Weight]:
        if part in ("words", "output"):
            size, unpadded = (
                rows * self.args.hidden_size for rows in (self.vocab_rows, self.real_vocab_rows)
            )
            return [Weight(size, unpadded, False, frozenset(["embd"] * is_tied))]
        return [self._share(whole, is_tied) for whole in self.inventory[part]]

    def _share(self, whole: Sharding, is_tied: bool) -> Weight:
        size = prod(whole.shape) // prod(self.groups[split.axis] for split in whole.splits)
        sees_own_tokens = self.args.sequence_parallel and not whole.splits
        partial_over = [*whole.partial_over, *["tp"] * sees_own_tokens, *["embd"] * is_tied]
        return Weight(size, size, whole.is_expert, frozenset(partial_over))

    def buckets(self, chunk: Chunk) -> list[Bucket]:
        dense, experts = self.groups["dp_cp"], self.groups["expt_dp"]
        target = self.args.bucket_size or max(4_000_000 if self.device.is_cpu else 40_000_000, 10**6 * dense)
        owners = (dense, experts) if self.args.use_distributed_optimizer else (1, 1)
        return list(fill_buckets(self.weights(chunk), target, owners))

    def parameters(self) -> tuple[int, int]:
        """In the whole model, and of those the ones that a token meets."""
        parts = self.parts(Chunk(self.layers, True, True))
        total, routed = (sum(count(self.inventory[p], only) for p in parts) for only in (False, True))
        return total, total - routed + routed * self.args.moe_router_topk // (self.args.num_moe_experts or 1)
