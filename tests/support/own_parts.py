"""Parts of a model as a researcher would write them, for `--spec support.own_parts NAME`."""

from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import nn

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLP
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


class ParallelMean(nn.Module):
    """The same, between the library's split layers."""

    def __init__(self, config):
        super().__init__()
        sizes, made = (config.hidden_size,) * 2, {"config": config, "init_method": config.init_method}
        self.mix = ColumnParallelLinear(*sizes, **made, bias=False)
        self.out = RowParallelLinear(*sizes, **made, bias=False, input_is_parallel=True, skip_bias_add=True)

    def forward(self, hidden_states, attention_mask, rotary_pos_emb=None):
        return self.out(self.mix(hidden_states)[0].cumsum(0) * rotary_pos_emb.angles[:, 0, :, :1].cos())


class PlainCore(nn.Module):
    def __init__(self, config, **place):
        super().__init__()
        self.temperature = nn.Parameter(1 + torch.rand(()))

    def forward(self, query, key, value, attention_mask):
        heads = (x.permute(1, 2, 0, 3) for x in (query / self.temperature, key, value))
        seen = None if attention_mask is None else ~attention_mask
        context = F.scaled_dot_product_attention(*heads, seen, is_causal=seen is None, enable_gqa=True)
        return context.permute(2, 0, 1, 3).flatten(2)


class PlainLayer(MeanOfThePast):
    def forward(self, hidden_states, attention_mask, **inputs):
        return hidden_states + super().forward(hidden_states, attention_mask)[0], None


class OwnCore(PlainCore, DotProductAttention):
    """A subclass that never calls the forward that gathers."""

    def __init__(self, config, **place):
        DotProductAttention.__init__(self, config, **place)
        self.temperature = nn.Parameter(torch.ones(()))


class Swish(MLP):
    def __init__(self, config, submodules):
        super().__init__(config, submodules)
        self.beta = nn.Parameter(torch.ones(()))


class ListedExperts(Experts):
    def __init__(self, config, pg_collection):
        super().__init__(config, pg_collection)
        sizes = config.hidden_size, config.hidden_size
        self.each = nn.ModuleList(nn.Linear(*sizes) for _ in range(self.num_local_experts))

    def expert(self, index, tokens):
        return self.each[index](tokens)


class NoPair(MeanOfThePast):
    def forward(self, hidden_states):
        return hidden_states


class Noisy(MeanOfThePast):
    def forward(self, hidden_states):
        return F.dropout(self.mix(hidden_states), 0.5), None


def _with(path, part):
    def layers(config):
        block = get_gpt_decoder_block_spec(config)
        for layer in block.layer_specs:
            owner, _, name = f"submodules.{path}".rpartition(".")
            setattr(attrgetter(owner)(layer), name, part)
        return block

    return layers


toy_attention = _with("self_attention", MeanOfThePast)
parallel_toy = _with("self_attention", ParallelMean)
plain_core = _with("self_attention.submodules.core_attention", PlainCore)
own_core = _with("self_attention.submodules.core_attention", OwnCore)
swish = _with("mlp.module", Swish)
listed_experts = _with("mlp.submodules.experts", ListedExperts)
no_pair = _with("mlp", NoPair)
noisy = _with("mlp", Noisy)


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
usual_dense_layer = get_gpt_layer_local_spec()
plain_layer = ModuleSpec(PlainLayer)
a_number = 3
