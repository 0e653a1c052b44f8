"""Extra layers after the last, of which the nth predicts the token n places beyond the next."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base import rng
from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, checkpoint
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import Cost, chain, cost_of, counted, transfer
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._megatron_names import IN_A_PREDICTION_LAYER, rename_keys
from megatron.core.transformer._norm import Norm
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.spec_utils import ModuleSpec, build_part
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset, place_of_layer

__all__ = [
    "MultiTokenPredictionBlock",
    "MultiTokenPredictionBlockSubmodules",
    "get_mtp_ranks",
    "mtp_on_this_rank",
]


def get_mtp_ranks(pp_ranks: list[int], config: TransformerConfig) -> list[int]:
    """List the ranks of a pipeline that predict further tokens: the last, or none."""
    return pp_ranks[-1:] if config.mtp_num_layers else []


def mtp_on_this_rank(
    layout: Any = None,
    mtp_num_layers: int | None = None,
    ignore_virtual: bool = True,
    vp_stage: int | None = None,
) -> bool:
    """Say whether this stage predicts further tokens. Before 0.18, Megatron passes the config first."""
    if isinstance(layout, TransformerConfig):
        mtp_num_layers = layout.mtp_num_layers
    return bool(mtp_num_layers) and parallel_state.is_pipeline_last_stage(ignore_virtual, vp_stage)


def _metric_names(config: TransformerConfig) -> list[str]:
    """Name what the block reports for a training micro-batch, under layer number 0."""
    return [f"mtp_{depth} loss" for depth in range(1, (config.mtp_num_layers or 0) + 1)]


@dataclass
class MultiTokenPredictionBlockSubmodules:
    """Lists the specs from which a `MultiTokenPredictionBlock` builds its layers."""

    layer_specs: list[ModuleSpec]
    """A transformer layer for each depth."""


class _Depth(MegatronModule):
    """Predicts one token further on. Its transformer layer is numbered as if it followed the model's last."""

    def __init__(
        self,
        config: TransformerConfig,
        layer: ModuleSpec,
        depth: int,
        groups: ProcessGroupCollection,
        vp_stage: int | None,
    ) -> None:
        super().__init__(config, groups)
        hidden = config.hidden_size
        self.enorm, self.hnorm = (Norm(config, hidden, config.layernorm_epsilon) for _ in range(2))
        with rng.scope(f"mtp {depth}"):
            self.eh_proj = ColumnParallelLinear(
                2 * hidden,
                hidden,
                config=config,
                init_method=config.init_method,
                bias=False,
                gather_output=True,
                tp_group=groups.tp,
            )
        earlier = get_transformer_layer_offset(config, vp_stage, comm.rank(groups.pp))
        number = config.num_layers + depth - earlier
        with place_of_layer(config.num_layers + depth):
            self.mtp_model_layer = build_part(
                layer, config=config, layer_number=number, pg_collection=groups, vp_stage=vp_stage
            )
        self.final_layernorm = Norm(config, hidden, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, embedded: Tensor, **inputs: Any) -> Tensor:
        """Mix the previous depth's output with the embeddings of the next tokens, both [s, b, h]."""
        mixed, _ = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        mixed = transfers.split(mixed, self.pg_collection.tp if self.config.sequence_parallel else None)
        return self.final_layernorm(self.mtp_model_layer(mixed.to(embedded.dtype), **inputs)[0])

    def planned_cost(self, s: Scenario) -> Cost:
        hidden, norm = s.config.hidden_size, pieces.stream_norm(s)
        joined = pieces.exchanged(s, "tp", s.tokens * hidden * s.width)
        cost = chain(
            norm.repeated(2),
            pieces.column(s, 2 * hidden, hidden / s.tp),
            transfer(joined, joined if s.config.sequence_parallel else {}),
            cost_of(self.mtp_model_layer, s),
            counted(norm, 2 * s.tokens * 3 * hidden),
        )
        return cost.recomputed(2 * s.stream) if s.config.recompute_granularity == "full" else cost

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        rename_keys(state_dict, prefix, IN_A_PREDICTION_LAYER)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class MultiTokenPredictionBlock(MegatronModule):
    """Adds the losses of predicting tokens beyond the next, with one more layer for each.

    After a forward pass, `losses` has each depth's mean loss over the whole micro-batch, detached.
    """

    def __init__(
        self,
        config: TransformerConfig,
        spec: MultiTokenPredictionBlockSubmodules,
        pg_collection: ProcessGroupCollection | None = None,
        vp_stage: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        self.layers = nn.ModuleList(
            _Depth(config, layer, depth, self.pg_collection, vp_stage)
            for depth, layer in enumerate(spec.layer_specs, 1)
        )
        self.losses: dict[str, Tensor] = {}

    def forward(
        self,
        hidden: Tensor,
        batch: tuple[Tensor, Tensor, Tensor, Tensor],
        embed: Callable[[Tensor, Tensor], Tensor],
        token_losses: Callable[[Tensor, Tensor], Tensor],
        **inputs: Any,
    ) -> Tensor:
        """Return `hidden` [s, b, h], unchanged but carrying the gradient of the losses.

        `batch` is ids, positions, labels and loss mask, each [b, s]. `inputs` go to the layers.
        """
        config, cp, microbatch = self.config, self.pg_collection.cp, microbatches.current()
        columns = torch.stack([column.expand_as(batch[0]).T.double() for column in batch], dim=-1)
        shifts = context_parallel.shifts(columns, len(self.layers), cp, microbatch.boundaries)
        if microbatch.positions_left is not None:
            left = microbatch.positions_left.T[..., None]
            shifts = [shifted * (left >= depth) for depth, shifted in enumerate(shifts, 1)]
        state, sums = hidden, []
        _, _, _, main_mask = batch
        for layer, shifted in zip(self.layers, shifts, strict=True):
            ids, positions, labels, mask = shifted.permute(2, 1, 0)
            run = partial(layer, embedded=embed(ids.long(), positions.long()), **inputs)
            state = checkpoint(run, False, state) if config.recompute_granularity == "full" else run(state)
            each = token_losses(state, labels.long())
            sums.append(torch.stack([(each * mask).sum(), mask.sum(), main_mask.sum()]).to(each.dtype))
        totals, counts, tokens = transfers.total(torch.stack(sums), cp).T
        losses = totals / counts.detach().clamp(min=1)
        self.losses = dict(zip(_metric_names(config), losses.detach(), strict=True))
        microbatch.metrics.update({(name, 0): loss for name, loss in self.losses.items()})
        weighted = losses * tokens.detach() if config.calculate_per_token_loss else losses
        return MoEAuxLossAutoScaler.apply(hidden, config.mtp_loss_scaling_factor * weighted.mean())

    def planned_cost(self, s: Scenario, embedding: Cost, loss: Cost) -> Cost:
        shifts = pieces.exchanged(s, "cp", s.tokens * s.cp * 4 * 8 + 2 * len(self.layers) * 3 * 4)
        return chain(transfer(shifts), *(chain(embedding, cost_of(depth, s), loss) for depth in self.layers))
