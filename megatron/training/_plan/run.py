"""A run to be planned: its flags, its sizes on one rank, and what each pipeline rank holds."""

from collections.abc import Sequence
from functools import cache, cached_property
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from megatron.core._base.sharding import Sharding
from megatron.core._parallel.layout import Layout
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core.distributed._buckets import default_bucket_size
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer._rule import UpdateRule
from megatron.core.optimizer._rules import RULES
from megatron.core.optimizer._shards import CPU_RUN, GPU_RUN, state_bytes
from megatron.core.transformer._costs.scenario import Scenario
from megatron.training._flags import command_line
from megatron.training._flags.args import Args
from megatron.training._flags.validation import model_config, rank_order
from megatron.training._plan.devices import Device
from megatron.training._plan.weights import Bucket, Inventory, Weight, count, fill_buckets


class Chunk(NamedTuple):
    """One virtual stage."""

    layers: tuple[int, ...]
    """The kind of each, as in the `Inventory`."""
    is_first: bool
    is_last: bool


def _spread(ranks: int, node_size: int, world: int) -> tuple[int, int]:
    """Count the most nodes that a group of consecutive `ranks` spans, and its ranks on each.

    A group that lies unevenly makes no second hop, as if all its ranks were on one node.
    """
    latest_start = node_size - gcd(ranks, node_size)
    spanned = ceil(min(latest_start + ranks, world) / node_size)
    return spanned, node_size if ranks % node_size == 0 else ranks


class Run:
    """Holds the sizes of a run on one rank. `args` are checked flags. Widths are in bytes.

    The routers are taken to give the busiest expert-parallel rank `imbalance` times the mean load.
    """

    def __init__(
        self,
        args: Args,
        vocab_size: int,
        device: Device,
        inventory: Inventory | None = None,
        imbalance: float = 1,
    ) -> None:
        self.args, self.device = args, device
        self.config = config = model_config(args, vocab_size)
        self.inventory = inventory or Inventory(config)
        self.tp, self.cp = tp, cp = config.tensor_model_parallel_size, config.context_parallel_size
        self.pp, self.ep = pp, ep = config.pipeline_model_parallel_size, config.expert_model_parallel_size
        self.etp = etp = config.expert_tensor_parallel_size
        layout = Layout(args.world_size, tp, cp, pp, ep, etp, rank_order(args))
        self.dp = dp = layout.dp
        self._imbalance, self.routed_imbalance = imbalance, min(imbalance, ep)
        self.virtual = config.virtual_pipeline_model_parallel_size or 1
        self.expert_nodes, ranks_per_node = _spread(etp * ep, device.node_size, args.world_size)
        self.groups = {
            "tp": tp,
            "cp": cp,
            "tp_cp": tp * cp,
            "pp": pp,
            "embd": min(pp, 2),
            "dp": dp,
            "dp_cp": dp * cp,
            "tp_dp_cp": tp * dp * cp,
            "ep": ep,
            "expt_tp": etp,
            "tp_ep": etp * ep,
            "expt_dp": layout.edp,
            "ep_in_node": ranks_per_node,
            "ep_across_nodes": etp * ep // ranks_per_node,
        }
        """The ranks in each."""
        self._strides = {
            "cp": tp,
            "dp_cp": tp,
            "dp": tp * cp,
            "pp": tp * cp * dp,
            "embd": tp * cp * dp * max(pp - 1, 1),
            "ep": etp,
            "expt_dp": etp * ep,
            "ep_across_nodes": device.node_size,
        }
        """How far apart a group's ranks are, where they are not neighbours."""
        self.microbatches = args.global_batch_size // (args.micro_batch_size * dp)
        self.width = config.params_dtype.itemsize
        self.grad_width = 4 if args.grad_reduce_in_fp32 else self.width
        self.scenario = Scenario(
            config=config,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            groups=self.groups,
            grad_width=self.grad_width,
            has_documents=args.reset_attention_mask or args.dataloader_inter_document_masking,
            is_cpu=device.is_cpu,
            is_blackwell=device.name == "b200",
        )
        self.layer_weights = cache(lambda kind: self._shares(self.inventory.of_layers[kind]))

    def changed(self, **flags: Any) -> "Run":
        args = Args(**vars(self.args) | flags)
        return Run(args, self.config.vocab_size, self.device, self.inventory, self._imbalance)

    def in_node(self, group: str) -> int:
        """Count the group's ranks on its first node, in the default order of ranks."""
        return min(ceil(self.device.node_size / self._strides.get(group, 1)), self.groups[group])

    @cached_property
    def stages(self) -> list[tuple[Chunk, ...]]:
        """List the chunks of each pipeline rank."""
        counts, chunks, start = layers_per_stage(self.config), [], 0
        for index, layers in enumerate(counts):
            kinds = self.inventory.kinds[start : start + layers]
            chunks.append(Chunk(kinds, is_first=index == 0, is_last=index == len(counts) - 1))
            start += layers
        return [tuple(chunks[rank :: self.pp]) for rank in range(self.pp)]

    @property
    def has_experts(self) -> bool:
        return any(self.config.moe_layer_pattern)

    @property
    def sends_tokens(self) -> bool:
        return self.has_experts and self.groups["tp_ep"] > 1

    @property
    def bucket_size(self) -> int:
        return self.args.bucket_size or default_bucket_size(self.device.is_cpu, self.groups["dp_cp"])

    @property
    def update_batch(self) -> int:
        """Give the most elements that the optimizer updates at once."""
        return CPU_RUN if self.device.is_cpu else GPU_RUN

    def embeds(self, chunk: Chunk) -> bool:
        """Say whether it holds the embeddings. Multi-token prediction needs them on the last stage too."""
        return chunk.is_first or (chunk.is_last and bool(self.config.mtp_num_layers))

    @cached_property
    def rule(self) -> UpdateRule:
        return RULES[self.args.optimizer](command_line.build(OptimizerConfig, self.args))

    def optimizer_widths(self, rule: UpdateRule) -> list[int]:
        """List the bytes of each kind of state for an element, with the fp32 copy of a 16-bit weight."""
        return list(state_bytes(rule, self.config.params_dtype).values())

    def weights(self, chunk: Chunk) -> list[Weight]:
        """List them in the model's order. The last stage has a copy of the embeddings that it needs."""
        inventory, is_split = self.inventory, chunk.is_first != chunk.is_last
        is_tied = not self.config.untie_embeddings_and_output_weights
        embeds_again = bool(self.config.mtp_num_layers)
        embeds = self.embeds(chunk)
        weights = []
        if embeds:
            for whole in inventory.of_embedding:
                has_a_copy = is_split and (embeds_again or (is_tied and whole.is_vocabulary))
                weights.append(self._share(whole, has_a_copy))
        for kind in chunk.layers:
            weights += self.layer_weights(kind)
        if chunk.is_last:
            weights += self._shares(inventory.of_head)
        if chunk.is_last and is_tied and not embeds:
            weights += [self._share(whole, True) for whole in inventory.of_embedding if whole.is_vocabulary]
        return weights

    def _shares(self, wholes: Sequence[Sharding]) -> list[Weight]:
        return [self._share(whole, has_a_copy=False) for whole in wholes]

    def _share(self, whole: Sharding, has_a_copy: bool) -> Weight:
        partial_over = set(whole.partial_over)
        if has_a_copy:
            partial_over.add("embd")
        if self.config.sequence_parallel and not whole.splits:
            partial_over.add("tp")
        if whole.is_vocabulary:
            size, unpadded = (rows * self.config.hidden_size for rows in self.scenario.vocabulary_rows)
        else:
            size = unpadded = prod(whole.shape) // prod(self.groups[split.axis] for split in whole.splits)
        return Weight(size, unpadded, whole.is_expert, frozenset(partial_over), whole)

    def buckets(self, chunk: Chunk) -> list[Bucket]:
        dense, experts = self.groups["dp_cp"], self.groups["expt_dp"]
        owners = (dense, experts) if self.args.use_distributed_optimizer else (1, 1)
        return list(fill_buckets(self.weights(chunk), self.bucket_size, owners))

    def parameters(self) -> tuple[int, int]:
        """Count those of the whole model, and of those the ones that a token meets."""
        total, routed = count(self.inventory.everything), count(self.inventory.everything, experts_only=True)
        chosen = routed * self.config.moe_router_topk // (self.config.num_moe_experts or 1)
        return total, total - routed + chosen
