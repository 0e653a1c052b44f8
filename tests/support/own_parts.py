"""Parts of a model as a researcher would write them, for `--spec support.own_parts NAME`."""

import torch
from torch import nn

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe.experts import Experts
from megatron.core.transformer.moe.moe_layer import MoELayer


class MeanOfThePast(nn.Module):
    """A toy attention in plain torch: each token gets a projection of the mean of those up to it."""

    def __init__(self, config):
        super().__init__()
        self.mix = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states, attention_mask, rotary_pos_emb=None):
        counts = torch.arange(1, len(hidden_states) + 1, device=hidden_states.device)
        return self.mix(hidden_states.cumsum(0) / counts[:, None, None]), None


class Tempered(DotProductAttention):
    """Its parameters see only this rank's heads."""

    def __init__(self, config, **place):
        super().__init__(config, **place)
        self.temperature = nn.Parameter(1 + torch.rand(()))

    def forward(self, query, key, value, attention_mask):
        return super().forward(query / self.temperature, key, value, attention_mask)


class Rescaled(TransformerLayer):
    def __init__(self, config, **place):
        super().__init__(config, **place)
        self.gain = nn.Parameter(1 + torch.rand(config.hidden_size))

    def forward(self, hidden_states, attention_mask=None, **inputs):
        return super().forward(hidden_states, attention_mask, **inputs)[0] * self.gain, None


class TanhExperts(Experts):
    def __init__(self, config, pg_collection):
        super().__init__(config, pg_collection)
        self.add_stack("up", (config.moe_ffn_hidden_size, config.hidden_size))
        self.add_stack("down", (config.hidden_size, config.moe_ffn_hidden_size))
        self.for_all = nn.Parameter(1 + torch.rand(config.hidden_size))

    def expert(self, index, tokens):
        return torch.tanh(tokens @ self.up[index].T) @ self.down[index].T * self.for_all


def toy_attention(config):
    block = get_gpt_decoder_block_spec(config)
    for layer in block.layer_specs:
        layer.submodules.self_attention = MeanOfThePast
    return block


def all_own(config):
    block = get_gpt_decoder_block_spec(config)
    for layer in block.layer_specs:
        layer.module = Rescaled
        layer.submodules.self_attention.submodules.core_attention = Tempered
        if layer.submodules.mlp.module is MoELayer:
            layer.submodules.mlp.submodules.experts = TanhExperts
    return block


def too_few(config):
    block = get_gpt_decoder_block_spec(config)
    block.layer_specs.pop()
    return block


usual_moe_layer = get_gpt_layer_local_spec(num_experts=4)
only_attention = ModuleSpec(MeanOfThePast)
a_number = 3
