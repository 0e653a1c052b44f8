"""One pre-norm layer: attention, then a dense or Mixture-of-Experts MLP."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import rng
from megatron.core._base.errors import UserError
from megatron.core._initialization import seeded_by_place
from megatron.core._parallel import comm
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core._step import microbatches
from megatron.core._step.microbatches import Microbatch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import Cost, chain, cost_of
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._features import linear_layers
from megatron.core.transformer._hosted_norms import HostedNorms
from megatron.core.transformer._megatron_names import IN_A_LAYER, rename_keys
from megatron.core.transformer._noise import HiddenDropout
from megatron.core.transformer._norm import add_then_normalize
from megatron.core.transformer._recompute import selectively
from megatron.core.transformer._rotary import Rotation
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import build_module, build_part
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["TransformerLayer", "TransformerLayerSubmodules", "get_transformer_layer_offset"]


def stage_number(config: TransformerConfig, vp_stage: int | None, pp_rank: int | None) -> int:
    if vp_stage is None and (config.virtual_pipeline_model_parallel_size or 1) > 1:
        vp_stage = parallel_state.get_virtual_pipeline_model_parallel_rank()
        if vp_stage is None:
            raise UserError("With virtual pipeline stages, pass vp_stage to say which chunk is meant.")
    rank = parallel_state.get_pipeline_model_parallel_rank() if pp_rank is None else pp_rank
    return (vp_stage or 0) * config.pipeline_model_parallel_size + rank


def get_transformer_layer_offset(
    config: TransformerConfig, vp_stage: int | None = None, pp_rank: int | None = None
) -> int:
    """Count the layers that come before this pipeline stage's."""
    return sum(layers_per_stage(config)[: stage_number(config, vp_stage, pp_rank)])


@contextmanager
def place_of_layer(number: int) -> Iterator[None]:
    """Inside, a user's own layer starts from values that depend on its number, and not on the layout."""
    with rng.scope(f"own layer {number}"), seeded_by_place("plain modules"):
        yield


@dataclass(kw_only=True)
class TransformerLayerSubmodules:
    """Names the classes or specs from which a `TransformerLayer` builds its parts."""

    input_layernorm: Any = IdentityOp
    self_attention: Any = None
    pre_mlp_layernorm: Any = IdentityOp
    mlp: Any = None
    norms_in_linears: bool = False
    """A norm's weight is the `layer_norm_weight` of the linear layer after it, as in Transformer Engine."""


class TransformerLayer(MegatronModule):
    """Runs attention and then an MLP or experts, each after a norm and added to the residual stream.

    `layer_number` is given from 1 within the chunk; the attribute counts from 1 across the pipeline.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        layer_number: int = 1,
        hidden_dropout: float | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        vp_stage: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        groups = self.pg_collection
        self.layer_number = layer_number + get_transformer_layer_offset(
            config, vp_stage, comm.rank(groups.pp)
        )
        self.hidden_dropout = config.hidden_dropout if hidden_dropout is None else hidden_dropout
        norm = {"config": config, "hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        place = {"config": config, "layer_number": self.layer_number, "pg_collection": groups}
        with rng.scope(f"layer {self.layer_number}"):
            self.input_layernorm = build_module(submodules.input_layernorm, **norm)
            self.self_attention = build_part(submodules.self_attention, **place)
            self.self_attention_dropout = HiddenDropout(self.hidden_dropout, groups, config)
            self.pre_mlp_layernorm = build_module(submodules.pre_mlp_layernorm, **norm)
            self.mlp = build_part(submodules.mlp, **place)
            self.mlp_dropout = HiddenDropout(self.hidden_dropout, groups, config)
        self._require_the_configs_attention()
        self._hosted_norms = HostedNorms(self) if submodules.norms_in_linears else None

    @property
    def is_moe_layer(self) -> bool:
        return isinstance(self.mlp, MoELayer)

    def _require_the_configs_attention(self) -> None:
        """Refuse full attention where the config has linear, and the reverse.

        Multi-token prediction follows the last layer. Attention of the user's own may be of any kind.
        """
        attention, pattern = self.self_attention, linear_layers(self.config)
        wants_linear = pattern[min(self.layer_number, len(pattern)) - 1]
        is_full = isinstance(attention, SelfAttention | MLASelfAttention)
        is_linear = getattr(attention, "is_linear_attention", False)
        if (wants_linear and is_full) or (is_linear and not wants_linear):
            raise UserError(
                f"The spec gives layer {self.layer_number} {type(attention).__name__}, but "
                f"--linear-attention-freq gives it {'linear' if wants_linear else 'full'} attention. Start "
                "from the layers of get_gpt_decoder_block_spec(config), which follows that flag."
            )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        rotary_pos_emb: Tensor | Rotation | None = None,
        padding_mask: Tensor | None = None,
        microbatch: Microbatch | None = None,
    ) -> tuple[Tensor, None]:
        """Turn [s, b, h] into the same. The None stands where Megatron returns a cross-attention context."""
        if self._hosted_norms is not None and not torch.compiler.is_compiling():
            self._hosted_norms.require_in(self)
        with (microbatch or microbatches.current()).active():
            hidden_states, normed = add_then_normalize(self.input_layernorm, hidden_states)
            attended = self.self_attention(
                normed, attention_mask=attention_mask, rotary_pos_emb=rotary_pos_emb
            )
            branch = self.self_attention_dropout(_with_bias(*attended))
            hidden_states, normed = add_then_normalize(self.pre_mlp_layernorm, hidden_states, branch)
            del branch
            if isinstance(self.mlp, MoELayer):
                mixed = selectively(self.config, "moe", partial(self.mlp, padding_mask=padding_mask), normed)
            else:
                mixed = selectively(self.config, "mlp", self.mlp, normed)
            return hidden_states + self.mlp_dropout(_with_bias(*mixed)), None

    def planned_cost(self, s: Scenario) -> Cost:
        norm, dropout = pieces.stream_norm(s), pieces.dropout(s)
        name = "moe" if isinstance(self.mlp, MoELayer) else "mlp"
        normed = s.own_tokens * s.config.hidden_size * s.width
        mlp = pieces.selectively(s, (name,), cost_of(self.mlp, s), normed)
        return chain(norm, cost_of(self.self_attention, s), dropout, norm, mlp, dropout).beside(s.stream)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        rename_keys(state_dict, prefix, IN_A_LAYER)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self._hosted_norms is not None:  # After the hooks, which know the stored names.
            self._hosted_norms.rename_for_loading(state_dict, prefix)


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias
