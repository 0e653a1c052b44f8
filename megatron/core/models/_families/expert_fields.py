"""Fields of `config.json` that describe experts and routers: how to read each, and how to write it."""

from megatron.core._base.errors import UserError
from megatron.core.models._families.fields import Translation, Values, require
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list


def _as_freq(pattern: list[bool]) -> Values:
    return {"moe_layer_freq": 1 if all(pattern) else [int(is_moe) for is_moe in pattern]}


ONE_WIDTH = Translation(
    lambda c: dict.fromkeys(("ffn_hidden_size", "moe_ffn_hidden_size"), c["intermediate_size"]),
    lambda a: {"intermediate_size": a.moe_ffn_hidden_size or a.ffn_hidden_size},
)
RENORMALISED = Translation(
    lambda c: {"moe_router_pre_softmax": not c.get("norm_topk_prob")},
    lambda a: {"norm_topk_prob": not a.moe_router_pre_softmax},
)
CLAMP = Translation(
    lambda c: {"activation_func_clamp_value": float(c["swiglu_limit"])},
    lambda a: {"swiglu_limit": float(a.activation_func_clamp_value or 7)},
)


def _read_qwen_layers(c: Values) -> Values:
    dense, step = c.get("mlp_only_layers") or [], c.get("decoder_sparse_step", 1)
    return _as_freq([i not in dense and (i + 1) % step == 0 for i in range(c["num_hidden_layers"])])


def _write_qwen_layers(a: GPTConfig) -> Values:
    dense = [i for i, is_moe in enumerate(a.moe_layer_pattern) if not is_moe]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


QWEN_LAYERS = Translation(_read_qwen_layers, _write_qwen_layers)


def _read_first_dense(c: Values) -> Values:
    return _as_freq([i >= c["first_k_dense_replace"] for i in range(c["num_hidden_layers"])])


def _write_first_dense(a: GPTConfig) -> Values:
    return {"first_k_dense_replace": [*a.moe_layer_pattern, True].index(True)}


def _read_layer_types(c: Values) -> Values:
    kinds = c.get("mlp_layer_types") or ["dense"] + ["sparse"] * (c["num_hidden_layers"] - 1)
    if len(kinds) != c["num_hidden_layers"] or not set(kinds) <= {"dense", "sparse"}:
        raise UserError("mlp_layer_types must give dense or sparse for each layer")
    return _as_freq([kind == "sparse" for kind in kinds])


def _write_layer_types(a: GPTConfig) -> Values:
    return {"mlp_layer_types": ["sparse" if is_moe else "dense" for is_moe in a.moe_layer_pattern]}


FIRST_DENSE = Translation(_read_first_dense, _write_first_dense)
LAYER_TYPES = Translation(_read_layer_types, _write_layer_types)


def _read_deepseek_experts(c: Values) -> Values:
    shared = (c["n_shared_experts"] or 0) * c["moe_intermediate_size"]
    if not shared:
        raise UserError(f"n_shared_experts = {c['n_shared_experts']} is not supported, only 1 or more")
    factor = c["routed_scaling_factor"]
    return {
        "moe_shared_expert_intermediate_size": shared,
        "moe_router_topk_scaling_factor": None if factor == 1 else factor,
    }


def _write_deepseek_experts(a: GPTConfig) -> Values:
    shared = (a.moe_shared_expert_intermediate_size or 0) // (a.moe_ffn_hidden_size or 1)
    return {
        "n_shared_experts": max(shared, 1),
        "routed_scaling_factor": float(a.moe_router_topk_scaling_factor or 1),
    }


DEEPSEEK_EXPERTS = Translation(_read_deepseek_experts, _write_deepseek_experts)


def _read_groups(c: Values, scored_by: int) -> Values:
    """A group's score is the sum of its best `scored_by` experts; Megatron's number follows from top-k."""
    groups, chosen = c["n_group"], c["topk_group"]
    flags = {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
    if groups == chosen:
        return flags if (groups or 1) > 1 and groups <= c["num_experts_per_tok"] else {}
    is_usual = c["num_experts_per_tok"] // chosen == scored_by
    return flags | ({} if is_usual else {"moe_router_group_score_topk": scored_by})


def _write_groups(a: GPTConfig) -> Values:
    return {"n_group": a.moe_router_num_groups or 1, "topk_group": a.moe_router_group_topk or 1}


def _read_v2_router(c: Values) -> Values:
    if c["topk_method"] == "greedy":
        return {}
    require(c, topk_method="group_limited_greedy")
    return _read_groups(c, scored_by=1)


def _write_v2_router(a: GPTConfig) -> Values:
    method = "group_limited_greedy" if a.moe_router_group_topk else "greedy"
    return _write_groups(a) | {"topk_method": method, "norm_topk_prob": False}


def _read_v3_router(c: Values) -> Values:
    """Sigmoid weights are normalised here exactly when a token has several."""
    require(c, norm_topk_prob=c["num_experts_per_tok"] > 1)
    return _read_groups(c, scored_by=2)


V2_ROUTER = Translation(_read_v2_router, _write_v2_router)
V3_ROUTER = Translation(
    _read_v3_router, lambda a: _write_groups(a) | {"norm_topk_prob": a.moe_router_topk > 1}
)


def _read_several_experts(c: Values) -> Values:
    if c["num_experts_per_tok"] == 1:
        raise UserError("num_experts_per_tok = 1 is not supported, as the family then makes every weight 1")
    return {}


SEVERAL_EXPERTS = Translation(_read_several_experts, lambda _: {})


def _read_balancing(c: Values) -> Values:
    flags = {"moe_aux_loss_coeff": c["router_aux_loss_coef"] or 0.0}
    return flags | {"moe_input_jitter_eps": c.get("router_jitter_noise") or None}


def _balancing_weight(a: GPTConfig) -> float:
    return float(sum(as_list(a.moe_aux_loss_coeff)))


def _read_deepseek_balancing(c: Values) -> Values:
    kind = "seq_aux_loss" if c.get("seq_aux", True) else "aux_loss"
    return {"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": c.get("aux_loss_alpha") or 0.0}


def _write_deepseek_balancing(a: GPTConfig) -> Values:
    by_sequence = "seq_aux_loss" in as_list(a.moe_router_load_balancing_type)
    return {"aux_loss_alpha": _balancing_weight(a), "seq_aux": by_sequence}


BALANCING = Translation(_read_balancing, lambda a: {"router_aux_loss_coef": _balancing_weight(a)})
DEEPSEEK_BALANCING = Translation(_read_deepseek_balancing, _write_deepseek_balancing)
