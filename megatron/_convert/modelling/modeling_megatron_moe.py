"""A model trained with megatron-moe, for `transformers`. It needs only that package (version 5) and torch.

Every export that fits no published family carries this file and those it imports, unchanged. The settings in
`config.json` and the modules within a layer have Megatron's names. Training minimises the cross-entropy
alone: it neither balances the experts nor runs multi-token prediction.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

# Version 4 finds only the files that this one imports itself.
from .attention_megatron_moe import LatentAttention, SelfAttention
from .common_megatron_moe import Context, Norm, context_of, widened
from .configuration_megatron_moe import CACHE, MegatronMoeConfig
from .delta_net_megatron_moe import GatedDeltaNet
from .mlp_megatron_moe import MLP, MoE


def logit_scale(c: MegatronMoeConfig) -> float:
    """Under muP."""
    return c.mup_base_hidden_size / c.hidden_size if c.mup_output_mult == 1 else c.mup_output_mult


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        c = config
        attention = {
            "full_attention": LatentAttention if c.multi_latent_attention else SelfAttention,
            "linear_attention": GatedDeltaNet,
        }
        self.input_layernorm = Norm(c, c.hidden_size)
        self.self_attention = attention[c.layer_types[layer]](c, layer)
        self.pre_mlp_layernorm = Norm(c, c.hidden_size)
        self.mlp = MoE(c) if c.mlp_layer_types[layer] == "sparse" else MLP(c, c.ffn_hidden_size)
        self.dropout = nn.Dropout(c.hidden_dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.dropout(self.self_attention(self.input_layernorm(x), context))
        return x + self.dropout(self.mlp(self.pre_mlp_layernorm(x)))


class MegatronMoePreTrainedModel(PreTrainedModel):
    config_class = MegatronMoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["Layer"]
    _skip_keys_device_placement = CACHE

    def post_init(self) -> None:
        """Keep the routers' buffers in fp32, and pass over the layers of multi-token prediction."""
        first = self.config.num_hidden_layers
        unused = range(first, first + self.config.num_nextn_predict_layers)
        self._keys_to_ignore_on_load_unexpected = [rf"layers\.{layer}\." for layer in unused]
        super().post_init()  # Before the buffers are named, as version 4 accepts only parameters.
        self._keep_in_fp32_modules_strict = [*{name.rpartition(".")[2] for name, _ in self.named_buffers()}]


class MegatronMoeModel(MegatronMoePreTrainedModel):
    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__(config)
        c = config
        self.embed_tokens = nn.Embedding(c.vocab_size, c.hidden_size)
        is_learned = c.position_embedding_type == "learned_absolute"
        self.embed_positions = nn.Embedding(c.max_position_embeddings, c.hidden_size) if is_learned else None
        self.dropout = nn.Dropout(c.hidden_dropout)
        self.layers = nn.ModuleList(Layer(c, layer) for layer in range(c.num_hidden_layers))
        self.norm = Norm(c, c.hidden_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        c = self.config
        if kwargs.get("output_attentions"):
            raise ValueError("This model does not return attention weights; drop output_attentions.")
        cache = kwargs.get("past_key_values") if cache is None else cache
        use_cache = c.use_cache if use_cache is None else use_cache
        if cache is None and use_cache and not (self.training and torch.is_grad_enabled()):
            cache = DynamicCache(config=c)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        context = context_of(x, attention_mask, position_ids, cache)
        if self.embed_positions is not None:
            x = x + self.embed_positions(context.positions)
        if c.use_mup:
            x = x * c.mup_embedding_mult
        x = self.dropout(widened(x) if c.fp32_residual_connection else x)
        keeps_states = c.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = []
        for layer in self.layers:
            states += [x] if keeps_states else []
            x = layer(x, context)
        x = self.norm(x)
        return BaseModelOutputWithPast(x, cache, (*states, x) if keeps_states else None)


class MegatronMoeForCausalLM(MegatronMoePreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__(config)
        self.model = MegatronMoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, False)
        self.post_init()

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """The layers make their own masks from that of the padding, with a static cache too."""
        return attention_mask

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        body = self.model(*inputs, **kwargs, return_dict=True)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, kept])
        if self.config.use_mup:
            logits = logits * logit_scale(self.config)
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss, logits, body.get(CACHE), body.hidden_states)
