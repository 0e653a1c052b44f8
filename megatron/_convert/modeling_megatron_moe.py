"""A model trained with megatron-moe, for `transformers`. It needs only that package (4.57 or 5) and torch.

Every export that fits no published family carries this file unchanged. The settings in `config.json` and the
modules within a layer have Megatron's names. Training minimises the cross-entropy alone: it neither balances
the experts nor runs multi-token prediction.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""Its name in this version of transformers."""


class MegatronMoeConfig(PretrainedConfig):
    """It has no defaults for the model: `config.json` gives every setting."""

    model_type = "megatron_moe"
    keys_to_ignore_at_inference: ClassVar = [_CACHE]

    def __init__(self, use_cache: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self.use_cache = use_cache


class Context(NamedTuple):
    """What the layers know of a pass beside its hidden states."""

    positions: Tensor
    """[b or 1, s]."""
    mask: Tensor | None
    """[b, past + s] and false for padding, or [b, 1, s, keys] and false where a query may not look."""
    past: int
    """Tokens in the cache before this pass."""
    cache: Cache | None


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Norm(nn.Module):
    def __init__(self, config: MegatronMoeConfig, width: int, eps: float | None = None) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon if eps is None else eps
        self.offset = float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.ones(width) - self.offset)
        self.bias = nn.Parameter(torch.zeros(width)) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        x, gain = widened(x), widened(self.weight) + self.offset
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.eps).to(self.weight.dtype)
        return F.layer_norm(x, gain.shape, gain, widened(self.bias), self.eps).to(self.weight.dtype)


def yarn_gain(config: MegatronMoeConfig, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(config.rotary_scaling_factor, 1))


def frequencies(c: MegatronMoeConfig, pairs: int, kind: str, device: torch.device) -> tuple[Tensor, float]:
    """Give each pair's radians per position, and the gain of the rotated channels."""
    pair = torch.arange(pairs, dtype=torch.float32, device=device)
    plain = 1.0 / c.rotary_base ** (pair / pairs)
    if c.use_rope_scaling:  # As Llama 3.1 does.
        unscaled_share = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
        return torch.lerp(plain / c.rope_scaling_factor, plain, unscaled_share), 1.0
    if kind != "yarn":
        return plain, 1.0
    first, last = (
        pairs * math.log(c.original_max_position_embeddings / (2 * math.pi * turns), c.rotary_base)
        for turns in (c.beta_fast, c.beta_slow)
    )
    if c.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed_share = ((pair - first) / (last - first or 1e-3)).clamp(0, 1)
    gain = yarn_gain(c, c.mscale or 1) / yarn_gain(c, c.mscale_all_dim)
    return torch.lerp(plain, plain / c.rotary_scaling_factor, slowed_share), gain


def rotate(x: Tensor, positions: Tensor, c: MegatronMoeConfig, kind: str, interleaved: bool) -> Tensor:
    """Turn the first channels of `x` [b, s, heads, d] in pairs: neighbours, or one from each half."""
    width = int(x.shape[-1] * c.rotary_percent)
    speeds, gain = frequencies(c, width // 2, kind, x.device)
    angles = positions[..., None, None].float() / (c.rotary_seq_len_interpolation_factor or 1) * speeds
    cos, sin = (gain * angles.cos()).to(x.dtype), (gain * angles.sin()).to(x.dtype)
    pair_dim = -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


def attention_scale(c: MegatronMoeConfig, head_size: int) -> float:
    if c.use_mup:
        return math.sqrt(c.mup_base_head_dim or 1) / head_size**c.mup_attn_scale_power
    return head_size**-0.5


def logit_scale(c: MegatronMoeConfig) -> float:
    """Under muP."""
    return c.mup_base_hidden_size / c.hidden_size if c.mup_output_mult == 1 else c.mup_output_mult


class CoreAttention(nn.Module):
    def __init__(self, config: MegatronMoeConfig, layer: int, scale: float) -> None:
        super().__init__()
        self.layer, self.scale, self.dropout = layer, scale, config.attention_dropout
        self.window = config.layer_windows[layer]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """[b, s, heads, d] to [b, s, heads x d]. Neighbouring query heads may share a key head."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        if context.cache is not None:
            places = context.past + torch.arange(key.shape[2], device=key.device)  # Version 4 needs them.
            key, value = context.cache.update(key, value, self.layer, {"cache_position": places})
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        is_plain = context.mask is None and self.window is None and query.shape[2] == key.shape[2]
        mask = None if is_plain else self.visible(query.shape[2], key.shape[2], context)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_plain, scale=self.scale)
        return mixed.transpose(1, 2).flatten(2)

    def visible(self, queries: int, keys: int, context: Context) -> Tensor:
        places = partial(torch.arange, device=context.positions.device)
        distance = context.past + places(queries)[:, None] - places(keys)
        visible = (distance >= 0) & (distance < (self.window or math.inf))
        if (mask := context.mask) is None:
            return visible
        mask = mask if mask.ndim == 4 else mask[:, None, None]
        # Padding sees itself, so that no row of the softmax is empty.
        return visible & F.pad(mask, (0, keys - mask.shape[-1])) | (distance == 0)


class SelfAttention(nn.Module):
    """The rows of `linear_qkv` go by query group: its query heads, its key head, its value head."""

    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        self.config = c = config
        heads, groups, size = c.num_attention_heads, c.num_key_value_heads, c.kv_channels
        has_bias = c.add_bias_linear or c.add_qkv_bias
        self.linear_qkv = nn.Linear(c.hidden_size, (heads + 2 * groups) * size, has_bias)
        self.q_layernorm: nn.Module = nn.Identity()
        self.k_layernorm: nn.Module = nn.Identity()
        if c.qk_layernorm_full_width:
            self.q_layernorm, self.k_layernorm = Norm(c, heads * size), Norm(c, groups * size)
        elif c.qk_layernorm:
            self.q_layernorm, self.k_layernorm = Norm(c, size), Norm(c, size)
        self.core_attention = CoreAttention(c, layer, attention_scale(c, size))
        self.linear_proj = nn.Linear(heads * size, c.hidden_size, c.add_bias_linear)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        c, kind = self.config, self.config.position_embedding_type
        by_group = self.linear_qkv(x).unflatten(-1, (c.num_key_value_heads, -1, c.kv_channels))
        shares = [c.num_attention_heads // c.num_key_value_heads, 1, 1]
        query, key, value = (part.flatten(2, 3) for part in by_group.split(shares, 3))
        normed_from = 2 if c.qk_layernorm_full_width else 3
        query = self.q_layernorm(query.flatten(normed_from)).view(query.shape)
        key = self.k_layernorm(key.flatten(normed_from)).view(key.shape)
        if kind in ("rope", "yarn"):
            query, key = (rotate(y, context.positions, c, kind, c.rotary_interleaved) for y in (query, key))
        return self.linear_proj(self.core_attention(query, key, value, context))


class LatentAttention(nn.Module):
    """A query or key head is its unrotated channels, then its rotated ones, which all key heads share."""

    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        self.config = c = config
        heads, key_size = c.num_attention_heads, c.qk_head_dim + c.qk_pos_emb_head_dim

        def norm(width: int) -> nn.Module:
            return Norm(c, width, c.latent_layernorm_epsilon) if c.qk_layernorm else nn.Identity()

        if c.q_lora_rank is None:
            self.linear_q_proj = nn.Linear(c.hidden_size, heads * key_size, False)
        else:
            self.linear_q_down_proj = nn.Linear(c.hidden_size, c.q_lora_rank, False)
            self.q_layernorm = norm(c.q_lora_rank)
            self.linear_q_up_proj = nn.Linear(c.q_lora_rank, heads * key_size, False)
        self.linear_kv_down_proj = nn.Linear(c.hidden_size, c.kv_lora_rank + c.qk_pos_emb_head_dim, False)
        self.kv_layernorm = norm(c.kv_lora_rank)
        self.linear_kv_up_proj = nn.Linear(c.kv_lora_rank, heads * (c.qk_head_dim + c.v_head_dim), False)
        sharpening = yarn_gain(c, c.mscale_all_dim) ** 2
        self.core_attention = CoreAttention(c, layer, sharpening * attention_scale(c, key_size))
        self.linear_proj = nn.Linear(heads * c.v_head_dim, c.hidden_size, c.add_bias_linear)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        c, by_head = self.config, (self.config.num_attention_heads, -1)
        if c.q_lora_rank is None:
            queries = self.linear_q_proj(x)
        else:
            queries = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(x)))
        query, q_rotary = queries.unflatten(-1, by_head).split([c.qk_head_dim, c.qk_pos_emb_head_dim], -1)
        latent, k_rotary = self.linear_kv_down_proj(x).split([c.kv_lora_rank, c.qk_pos_emb_head_dim], -1)
        expanded = self.linear_kv_up_proj(self.kv_layernorm(latent))
        key, value = expanded.unflatten(-1, by_head).split([c.qk_head_dim, c.v_head_dim], -1)
        q_rotary, k_rotary = (
            rotate(y, context.positions, c, c.rope_type, True) for y in (q_rotary, k_rotary[:, :, None])
        )
        query = torch.cat([query, q_rotary], -1)
        key = torch.cat([key, k_rotary.expand_as(q_rotary)], -1)
        return self.linear_proj(self.core_attention(query, key, value, context))


class MLP(nn.Module):
    """If gated, `linear_fc1` is the gate's rows over the others."""

    def __init__(self, config: MegatronMoeConfig, width: int) -> None:
        super().__init__()
        self.config = c = config
        self.linear_fc1 = nn.Linear(c.hidden_size, 2 * width if c.swiglu else width, c.add_bias_linear)
        self.linear_fc2 = nn.Linear(width, c.hidden_size, c.add_bias_linear)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(self.activate(self.linear_fc1(x)))

    def activate(self, x: Tensor) -> Tensor:
        c = self.config
        if c.swiglu:
            gate, up = x.chunk(2, -1)
            return F.silu(gate) * up
        if c.squared_relu:
            return F.relu(x).square()
        return F.gelu(x, approximate="tanh" if c.bias_gelu_fusion and c.add_bias_linear else "none")


class SharedExpert(MLP):
    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__(config, config.moe_shared_expert_intermediate_size)
        has_gate = config.moe_shared_expert_gate
        self.gate_weight = nn.Parameter(torch.zeros(1, config.hidden_size)) if has_gate else None

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return output if self.gate_weight is None else output * F.linear(x, self.gate_weight).sigmoid()


_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).clamp(min=1e-30).sqrt(),
}
_ROUTER_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


class Router(nn.Module):
    expert_bias: Tensor | None
    sinkhorn_offsets: Tensor | None

    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__()
        self.config = c = config
        self.weight = nn.Parameter(0.02 * torch.randn(c.num_moe_experts, c.hidden_size))
        self.bias = nn.Parameter(torch.zeros(c.num_moe_experts)) if c.add_bias_linear else None
        zeros = partial(torch.zeros, c.num_moe_experts, dtype=torch.float32)
        has_offsets = c.moe_router_load_balancing_type == "sinkhorn"
        self.register_buffer("expert_bias", zeros() if c.moe_router_enable_expert_bias else None)
        self.register_buffer("sinkhorn_offsets", zeros() if has_offsets else None)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[T, h] to each token's experts and their weights, both [T, k]."""
        c, topk = self.config, self.config.moe_router_topk
        dtype = _ROUTER_DTYPES[c.moe_router_dtype] if c.moe_router_dtype else tokens.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        logits = widened(F.linear(tokens.to(dtype), self.weight.to(dtype), bias))
        if self.sinkhorn_offsets is not None:
            experts = (logits + self.sinkhorn_offsets).topk(topk).indices
            return experts, _SCORES["sigmoid" if topk == 1 else "softmax"](logits).gather(1, experts)
        is_softmax = c.moe_router_score_function == "softmax"
        if is_softmax and not c.moe_router_pre_softmax:
            experts = self.best(logits)
            weights = logits.gather(1, experts).softmax(-1)
        else:
            scores = _SCORES[c.moe_router_score_function](logits)
            experts = self.best(scores if self.expert_bias is None else scores + self.expert_bias)
            weights = scores.gather(1, experts)
            if not is_softmax and topk > 1:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts, weights * (c.moe_router_topk_scaling_factor or 1)

    def best(self, scores: Tensor) -> Tensor:
        """Choose the top k within the best groups. A group scores the sum of its best few experts."""
        c = self.config
        if c.moe_router_num_groups and c.moe_router_group_topk:
            grouped = scores.unflatten(1, (c.moe_router_num_groups, -1))
            scored = c.moe_router_group_score_topk or c.moe_router_topk // c.moe_router_group_topk
            chosen = grouped.topk(scored).values.sum(-1).topk(c.moe_router_group_topk).indices
            is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, chosen, False)
            scores = grouped.masked_fill(is_out[..., None], -math.inf).flatten(1)
        return scores.topk(c.moe_router_topk).indices


class MoE(nn.Module):
    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__()
        c = config
        self.router = Router(c)
        self.experts = nn.ModuleList(MLP(c, c.moe_ffn_hidden_size) for _ in range(c.num_moe_experts))
        self.shared_experts = SharedExpert(c) if c.moe_shared_expert_intermediate_size else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        experts, weights = self.router(tokens)
        mixed = torch.zeros_like(tokens, dtype=weights.dtype)
        # In training idle experts run too, as data parallelism expects a gradient for each.
        for expert in range(len(self.experts)) if self.training else experts.unique().tolist():
            rows, ranks = torch.where(experts == expert)
            mixed.index_add_(0, rows, self.experts[expert](tokens[rows]) * weights[rows, ranks, None])
        output = mixed.to(x.dtype).view(x.shape)
        return output if self.shared_experts is None else output + self.shared_experts(x)


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        c = config
        attention = {"full_attention": LatentAttention if c.multi_latent_attention else SelfAttention}
        self.input_layernorm = Norm(c, c.hidden_size)
        self.self_attention = attention[c.layer_types[layer]](c, layer)
        self.pre_mlp_layernorm = Norm(c, c.hidden_size)
        self.mlp = MoE(c) if c.mlp_layer_types[layer] == "sparse" else MLP(c, c.ffn_hidden_size)
        self.dropout = nn.Dropout(c.hidden_dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.dropout(self.self_attention(self.input_layernorm(x), context))
        return x + self.dropout(self.mlp(self.pre_mlp_layernorm(x)))


def context_of(x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None) -> Context:
    """Unless positions are given, padding takes none. Without a mask, a jump in them starts a document."""
    length, past = x.shape[1], 0 if cache is None else int(cache.get_seq_length())
    if mask is not None:
        is_additive = mask.ndim == 4 and mask.is_floating_point()
        mask = mask == 0 if is_additive else mask.bool()
    if positions is None and mask is not None and mask.ndim == 2:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, past : past + length]
    elif positions is None:
        positions = torch.arange(past, past + length, device=x.device)[None]
    elif mask is None and not past and (jumps := positions.diff() != 1).any():
        documents = F.pad(jumps, (1, 0)).cumsum(-1)
        mask = documents[:, None, :, None] == documents[:, None, None]
    return Context(positions, None if mask is None or mask.all() else mask, past, cache)


class MegatronMoePreTrainedModel(PreTrainedModel):
    config_class = MegatronMoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["Layer"]
    _skip_keys_device_placement = _CACHE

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
        return CausalLMOutputWithPast(loss, logits, body.get(_CACHE), body.hidden_states)
