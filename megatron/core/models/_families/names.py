"""Hugging Face's names and shapes of a model's tensors, in rows that serve both directions."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core.models._families import cuts
from megatron.core.models.gpt._config import GPTConfig


class Row(NamedTuple):
    """One of our modules or tensors is `theirs`."""

    theirs: tuple[str, ...]
    cut: cuts.Cut | None = None
    """Without one, they are of one size and lie one below the other."""
    transposed: bool = False
    """They store [in, out]."""

    def split(self, ours: Tensor, config: GPTConfig) -> Sequence[Tensor]:
        parts = self.cut(ours, config) if self.cut else ours.chunk(len(self.theirs))
        return [part.t() for part in parts] if self.transposed else parts

    def join(self, theirs: Sequence[Tensor], config: GPTConfig) -> Tensor:
        parts = [part.t() for part in theirs] if self.transposed else list(theirs)
        stacked = parts[0] if len(parts) == 1 else torch.cat(parts)  # A single part is not copied.
        if self.cut is None:
            return stacked
        our_rows = torch.cat(list(self.cut(torch.arange(len(stacked)), config)))
        return stacked[our_rows.argsort()]


def _rows(table: Mapping[str, str]) -> dict[str, Row]:
    return {ours: Row(tuple(theirs.split())) for ours, theirs in table.items()}


def _mlp(ours: str, theirs: str, names: str = "gate_proj up_proj down_proj") -> dict[str, Row]:
    gate, up, down = (f"{theirs}.{name}" for name in names.split())
    return {f"{ours}.linear_fc1": Row((gate, up)), f"{ours}.linear_fc2": Row((down,))}


# A name that starts with a dot lies within a layer. `{}` stands for an expert's number, and `[{}]` for its
# place in a tensor of all experts.
LLAMA = _rows(
    {
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
        ".input_layernorm": ".input_layernorm",
        ".self_attention.q_layernorm": ".self_attn.q_norm",
        ".self_attention.k_layernorm": ".self_attn.k_norm",
        ".self_attention.linear_proj": ".self_attn.o_proj",
        ".pre_mlp_layernorm": ".post_attention_layernorm",
    }
) | {
    ".self_attention.linear_qkv": Row(tuple(f".self_attn.{x}_proj" for x in "qkv"), cuts.queries_keys_values),
    **_mlp(".mlp", ".mlp"),
}
MIXTRAL = (
    LLAMA
    | _rows({".mlp.router": ".block_sparse_moe.gate"})
    | _mlp(".mlp.experts", ".block_sparse_moe.experts.{}", "w1 w3 w2")
)
MINIMAX = MIXTRAL | _rows({".mlp.router.expert_bias": ".block_sparse_moe.e_score_correction_bias"})
QWEN = (
    LLAMA
    | _rows({".mlp.router": ".mlp.gate", ".mlp.shared_experts.gate_weight": ".mlp.shared_expert_gate.weight"})
    | _mlp(".mlp.experts", ".mlp.experts.{}")
    | _mlp(".mlp.shared_experts", ".mlp.shared_expert")
)
GLM = (
    QWEN
    | _mlp(".mlp.shared_experts", ".mlp.shared_experts")
    | _rows(
        {
            ".mlp.router.expert_bias": ".mlp.gate.e_score_correction_bias",
            ".enorm": ".enorm",
            ".hnorm": ".hnorm",
            ".eh_proj": ".eh_proj",
            ".final_layernorm": ".shared_head.norm",
        }
    )
)
DEEPSEEK = GLM | _rows(
    {
        ".self_attention.linear_q_proj": ".self_attn.q_proj",
        ".self_attention.linear_q_down_proj": ".self_attn.q_a_proj",
        ".self_attention.q_layernorm": ".self_attn.q_a_layernorm",
        ".self_attention.linear_q_up_proj": ".self_attn.q_b_proj",
        ".self_attention.linear_kv_down_proj": ".self_attn.kv_a_proj_with_mqa",
        ".self_attention.kv_layernorm": ".self_attn.kv_a_layernorm",
        ".self_attention.linear_kv_up_proj": ".self_attn.kv_b_proj",
    }
)
GPT_OSS = (
    LLAMA
    | _rows(
        {
            ".self_attention.core_attention.softmax_offset": ".self_attn.sinks",
            ".mlp.router": ".mlp.router",
            ".mlp.experts.linear_fc2.bias": ".mlp.experts.down_proj_bias[{}]",
        }
    )
    | {
        ".mlp.experts.linear_fc1.weight": Row(
            (".mlp.experts.gate_up_proj[{}]",), cuts.gate_and_up_in_turns, transposed=True
        ),
        ".mlp.experts.linear_fc1.bias": Row(
            (".mlp.experts.gate_up_proj_bias[{}]",), cuts.gate_and_up_in_turns
        ),
        ".mlp.experts.linear_fc2.weight": Row((".mlp.experts.down_proj[{}]",), transposed=True),
    }
)


def _with_delta_net(projections: str, cut: cuts.Cut) -> dict[str, Row]:
    in_proj = Row(tuple(f".linear_attn.in_proj_{name}" for name in projections.split()), cut)
    others = {
        ".self_attention.conv1d": ".linear_attn.conv1d",
        ".self_attention.dt_bias": ".linear_attn.dt_bias",
        ".self_attention.A_log": ".linear_attn.A_log",
        ".self_attention.out_norm": ".linear_attn.norm",
        ".self_attention.out_proj": ".linear_attn.out_proj",
    }
    return QWEN | _rows(others) | {".self_attention.in_proj": in_proj}


QWEN3_NEXT = _with_delta_net("qkvz ba", cuts.qkvz_ba_by_key_head)
QWEN3_5 = _with_delta_net("qkv z b a", cuts.qkv_z_b_a)
GPT2 = _rows(
    {
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
        ".input_layernorm": ".ln_1",
        ".pre_mlp_layernorm": ".ln_2",
    }
) | {
    ".self_attention.linear_qkv": Row((".attn.c_attn",), cuts.queries_keys_values_as_one, transposed=True),
    ".self_attention.linear_proj": Row((".attn.c_proj",), transposed=True),
    ".mlp.linear_fc1": Row((".mlp.c_fc",), transposed=True),
    ".mlp.linear_fc2": Row((".mlp.c_proj",), transposed=True),
}


class _OthersAsOurs(dict[str, Row]):
    def __missing__(self, module: str) -> Row:
        return Row((module,))


OWN = _OthersAsOurs(
    _rows(
        {
            "embedding.word_embeddings": "model.embed_tokens",
            "embedding.position_embeddings": "model.embed_positions",
            "decoder.final_layernorm": "model.norm",
            "output_layer": "lm_head",
            ".mlp.experts.linear_fc1": ".mlp.experts.{}.linear_fc1",
            ".mlp.experts.linear_fc2": ".mlp.experts.{}.linear_fc2",
        }
    )
)
"""Of our own modelling file. A new module of a layer needs no row."""


def row_of(key: str, expert: int | None, rows: Mapping[str, Row], layers: str, num_layers: int) -> Row:
    """Return the row of `key`, with whole names. Multi-token prediction's layers follow the model's last."""
    layer = ""
    if match := re.fullmatch(r"(decoder|mtp)\.layers\.(\d+)(?:\.mtp_model_layer)?(\..+)", key):
        block, number, key = match.groups()
        earlier_layers = num_layers if block == "mtp" else 0
        layer = f"{layers}.{earlier_layers + int(number)}"
    module = key if key in rows else key.rpartition(".")[0]
    names = (layer + name.format(expert) + key.removeprefix(module) for name in rows[module].theirs)
    return rows[module]._replace(theirs=tuple(names))
