"""Hugging Face's names and shapes of a model's tensors, in rows that serve both directions."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core.models.gpt._config import GPTConfig


class Row(NamedTuple):
    """One of our modules or tensors is `theirs`, one below the other."""

    theirs: tuple[str, ...]
    by_group: bool = False
    """We order the rows by query group: its query heads, its key head, its value head."""
    transposed: bool = False
    """GPT-2 stores [in, out], with queries, keys and values side by side in one tensor."""

    def split(self, ours: Tensor, config: GPTConfig) -> Sequence[Tensor]:
        if self.by_group:
            queries = config.num_attention_heads // config.num_query_groups
            heads = ours.unflatten(0, (config.num_query_groups, queries + 2, -1)).split(
                [queries, 1, 1], dim=1
            )
            parts = tuple(part.flatten(0, 2) for part in heads)
        else:
            parts = ours.chunk(len(self.theirs))
        return [_stacked(parts).t()] if self.transposed else parts

    def join(self, theirs: Sequence[Tensor], config: GPTConfig) -> Tensor:
        parts = theirs[0].t().chunk(3 if self.by_group else 1) if self.transposed else theirs
        if self.by_group:
            groups = [part.unflatten(0, (config.num_query_groups, -1)) for part in parts]
            return torch.cat(groups, 1).flatten(0, 1)
        return _stacked(parts)


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """A single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _rows(table: Mapping[str, str]) -> dict[str, Row]:
    return {ours: Row(tuple(theirs.split())) for ours, theirs in table.items()}


def _mlp(ours: str, theirs: str, names: str = "gate_proj up_proj down_proj") -> dict[str, Row]:
    gate, up, down = (f"{theirs}.{name}" for name in names.split())
    return {f"{ours}.linear_fc1": Row((gate, up)), f"{ours}.linear_fc2": Row((down,))}


# A name that starts with a dot lies within a layer. `{}` stands for an expert's number.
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
    ".self_attention.linear_qkv": Row(tuple(f".self_attn.{x}_proj" for x in "qkv"), by_group=True),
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
    ".self_attention.linear_qkv": Row((".attn.c_attn",), by_group=True, transposed=True),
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
    """With whole names. Multi-token prediction's layers are numbered on from the model's last."""
    layer = ""
    if match := re.fullmatch(r"(decoder|mtp)\.layers\.(\d+)(?:\.mtp_model_layer)?(\..+)", key):
        key, layer = match[3], f"{layers}.{int(match[2]) + num_layers * (match[1] == 'mtp')}"
    module = key if key in rows else key.rpartition(".")[0]
    names = (layer + name.format(expert) + key.removeprefix(module) for name in rows[module].theirs)
    return rows[module]._replace(theirs=tuple(names))
