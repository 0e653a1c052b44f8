"""What makes a TransformerConfig impossible. Each message names the flags, their values and a way out.

The rules also run on a parsed command line, so they read only flags.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from megatron.core._base.divisors import divisor_list
from megatron.core._base.options import Rule
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core.transformer._features import as_list, has_capacity

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

AUX_LOSS_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}
"""Each balancing type's name in the log."""


def _indivisible(flag: str, value: int, by_flag: str, by: int) -> Iterator[str]:
    if value % by:
        yield f"{flag} {value} cannot be split over {by_flag} {by}; sizes that work: {divisor_list(value)}."


def _for_moe(rule: Rule) -> Callable[[Any], Iterator[str]]:
    return wraps(rule)(lambda c: rule(c) if c.num_moe_experts else iter(()))


def _heads(c: "TransformerConfig") -> Iterator[str]:
    heads, groups, tp = c.num_attention_heads, c.num_query_groups, c.tensor_model_parallel_size
    yield from _indivisible("--num-attention-heads", heads, "--num-query-groups", groups)
    yield from _indivisible("--num-attention-heads", heads, "--tensor-model-parallel-size", tp)
    if heads % tp == 0 and groups % tp and (tp % groups or 2 * groups * c.kv_channels % tp):
        yield (
            f"--num-query-groups {groups} must be a multiple or a divisor of --tensor-model-parallel-size "
            f"{tp} (and 2 x groups x --kv-channels a multiple of it); sizes that work: "
            f"{divisor_list(groups)}."
        )


def _head_size(c: "TransformerConfig") -> Iterator[str]:
    if not c.kv_channels:
        yield (
            f"--hidden-size {c.hidden_size} cannot be split over --num-attention-heads "
            f"{c.num_attention_heads}; give --kv-channels, or one of these head counts: "
            f"{divisor_list(c.hidden_size)}."
        )


def _window(c: "TransformerConfig") -> Iterator[str]:
    if c.window_size is not None and len(as_list(c.window_size)) != 2:
        yield f"--window-size {c.window_size} must be two numbers, left and right, as in 4095,0."


def _yarn(c: "TransformerConfig") -> Iterator[str]:
    if c.beta_fast < c.beta_slow:
        yield f"--yarn-beta-fast {c.beta_fast} is below --yarn-beta-slow {c.beta_slow}; swap them."


def latent_attention(c: "MLATransformerConfig") -> Iterator[str]:
    if not c.multi_latent_attention:
        return
    conflicts = {
        f"--group-query-attention with --num-query-groups {c.num_query_groups}": (
            c.num_query_groups != c.num_attention_heads
        ),
        "--rotary-interleaved": c.rotary_interleaved,
        "--add-qkv-bias": c.add_qkv_bias,
        "--qk-layernorm-full-width": c.qk_layernorm_full_width,
    }
    for flag in (flag for flag, conflict in conflicts.items() if conflict):
        yield f"{flag} does not combine with --multi-latent-attention; drop one of them."
    if c.qk_pos_emb_head_dim % 2:
        yield f"--qk-pos-emb-head-dim {c.qk_pos_emb_head_dim} must be even, since channels rotate in pairs."


def _dense_widths(c: "TransformerConfig") -> Iterator[str]:
    tp = ("--tensor-model-parallel-size", c.tensor_model_parallel_size)
    if not c.num_moe_experts or c.moe_layer_freq != 1:
        yield from _indivisible("--ffn-hidden-size", c.ffn_hidden_size, *tp)
    if c.mtp_num_layers:
        yield from _indivisible("With --mtp-num-layers, --hidden-size", c.hidden_size, *tp)
    if c.num_moe_experts and c.moe_shared_expert_intermediate_size:
        yield from _indivisible(
            "--moe-shared-expert-intermediate-size", c.moe_shared_expert_intermediate_size, *tp
        )


def _placement(c: "TransformerConfig") -> Iterator[str]:
    try:
        layers_per_stage(c)
    except ValueError as error:
        yield str(error)


def _recompute(c: "TransformerConfig") -> Iterator[str]:
    details = (c.recompute_method, c.recompute_num_layers)
    if c.recompute_granularity == "full" and None in details:
        yield (
            "--recompute-granularity full needs --recompute-method and --recompute-num-layers; "
            "try uniform and 1."
        )
    if c.recompute_granularity == "selective" and details != (None, None):
        yield (
            "--recompute-granularity selective takes no --recompute-method or --recompute-num-layers; "
            "drop them."
        )


def _experts(c: "TransformerConfig") -> Iterator[str]:
    experts, ep = c.num_moe_experts, c.expert_model_parallel_size
    if not experts:
        if ep > 1:
            yield f"--expert-model-parallel-size {ep} needs experts; give --num-experts, or set it to 1."
        return
    yield from _indivisible("--num-experts", experts, "--expert-model-parallel-size", ep)
    if c.moe_router_topk > experts:
        yield f"--moe-router-topk {c.moe_router_topk} is more than --num-experts {experts}; lower it."
    etp = c.expert_tensor_parallel_size
    yield from _indivisible(
        "--moe-ffn-hidden-size", c.moe_ffn_hidden_size, "--expert-tensor-parallel-size", etp
    )


@_for_moe
def _layer_freq(c: "TransformerConfig") -> Iterator[str]:
    freq = c.moe_layer_freq
    if isinstance(freq, int):
        if freq < 1:
            yield f"--moe-layer-freq {freq} is out of range; it must be at least 1."
    elif len(freq) != c.num_layers or not set(freq) <= {0, 1}:
        yield (
            f"--moe-layer-freq has {len(freq)} entries with values {sorted(set(freq))}; "
            f"give one 0 or 1 for each of --num-layers {c.num_layers}."
        )


@_for_moe
def _balancing(c: "TransformerConfig") -> Iterator[str]:
    types, coeffs = as_list(c.moe_router_load_balancing_type), as_list(c.moe_aux_loss_coeff)
    given = f"--moe-router-load-balancing-type {' '.join(types)}"
    if len(types) != len(coeffs):
        yield f"{given} needs one --moe-aux-loss-coeff for each type, but there are {len(coeffs)}."
    if len(set(types)) < len(types) or (len(types) > 1 and "sinkhorn" in types):
        yield f"{given}: give each type once, and sinkhorn alone."


@_for_moe
def _sinkhorn(c: "TransformerConfig") -> Iterator[str]:
    if as_list(c.moe_router_load_balancing_type) != ["sinkhorn"]:
        return
    implied_score = "sigmoid" if c.moe_router_topk == 1 else "softmax"
    conflicts = {
        f"--moe-aux-loss-coeff {as_list(c.moe_aux_loss_coeff)[0]}": any(as_list(c.moe_aux_loss_coeff)),
        f"--moe-expert-capacity-factor {c.moe_expert_capacity_factor}": has_capacity(c),
        f"--moe-router-group-topk {c.moe_router_group_topk}": c.moe_router_group_topk,
        "--moe-router-enable-expert-bias": c.moe_router_enable_expert_bias,
        f"--moe-router-topk-scaling-factor {c.moe_router_topk_scaling_factor}": (
            c.moe_router_topk_scaling_factor not in (None, 1)
        ),
        f"--moe-router-score-function {c.moe_router_score_function}": (
            c.moe_router_score_function not in ("softmax", implied_score)
        ),
    }
    for flag in (flag for flag, conflict in conflicts.items() if conflict):
        yield (
            f"{flag} does not combine with --moe-router-load-balancing-type sinkhorn; "
            "drop it, or use aux_loss."
        )


@_for_moe
def _scores(c: "TransformerConfig") -> Iterator[str]:
    if c.moe_router_score_function != "softmax" or "sinkhorn" in as_list(c.moe_router_load_balancing_type):
        return
    if c.moe_router_topk == 1 and not c.moe_router_pre_softmax:
        yield (
            "--moe-router-topk 1 with softmax makes every weight 1, so the router cannot learn; "
            "add --moe-router-pre-softmax."
        )
    if c.moe_router_enable_expert_bias:
        yield (
            "--moe-router-enable-expert-bias does not work with softmax; "
            "add --moe-router-score-function sigmoid."
        )


@_for_moe
def _groups(c: "TransformerConfig") -> Iterator[str]:
    groups, chosen, topk = c.moe_router_num_groups, c.moe_router_group_topk, c.moe_router_topk
    if (groups is None) != (chosen is None) and (groups or 2) > 1:
        yield "--moe-router-num-groups and --moe-router-group-topk go together; give both or neither."
    elif groups and chosen and c.num_moe_experts:
        yield from _indivisible("--num-experts", c.num_moe_experts, "--moe-router-num-groups", groups)
        fewest, most = -(-topk * groups // c.num_moe_experts), min(groups, topk)
        if not fewest <= chosen <= most:
            yield (
                f"--moe-router-group-topk {chosen} does not suit --moe-router-topk {topk} of --num-experts "
                f"{c.num_moe_experts} in --moe-router-num-groups {groups}; choose from {fewest} to {most}."
            )
        if (scored := c.moe_router_group_score_topk or 0) > (size := c.num_moe_experts // groups):
            yield f"--moe-router-group-score-topk {scored} is more than a group's {size} experts; lower it."


@_for_moe
def _dependent_flags(c: "TransformerConfig") -> Iterator[str]:
    if c.moe_pad_expert_input_to_capacity and not has_capacity(c):
        yield "--moe-pad-expert-input-to-capacity needs --moe-expert-capacity-factor; give one, or drop it."
    if c.moe_shared_expert_gate and not c.moe_shared_expert_intermediate_size:
        yield "--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size; give one, or drop it."


RULES: tuple[Rule, ...] = (
    _heads,
    _head_size,
    _window,
    _yarn,
    _dense_widths,
    _placement,
    _recompute,
    _experts,
    _layer_freq,
    _balancing,
    _sinkhorn,
    _scores,
    _groups,
    _dependent_flags,
)
