"""What makes the settings of experts and routers impossible."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

from megatron.core._base.divisors import indivisible
from megatron.core._base.options import Rule
from megatron.core.transformer._features import as_list, has_capacity, uses_sinkhorn
from megatron.core.transformer._layer_pattern import list_problems
from megatron.core.transformer._moe_features import QUANTILES, balanced_choice

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig

AUX_LOSS_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}
"""Each balancing type's name in the log."""


def _for_moe(rule: Rule) -> Callable[[Any], Iterator[str]]:
    return wraps(rule)(lambda c: rule(c) if c.num_moe_experts else iter(()))


def _experts(c: "TransformerConfig") -> Iterator[str]:
    experts, ep = c.num_moe_experts, c.expert_model_parallel_size
    if not experts:
        if ep > 1:
            yield f"--expert-model-parallel-size {ep} needs experts; give --num-experts, or set it to 1."
        return
    yield from indivisible("--num-experts", experts, "--expert-model-parallel-size", ep)
    if c.moe_router_topk > experts:
        yield f"--moe-router-topk {c.moe_router_topk} is more than --num-experts {experts}; lower it."
    etp = c.expert_tensor_parallel_size
    yield from indivisible(
        "--moe-ffn-hidden-size", c.moe_ffn_hidden_size, "--expert-tensor-parallel-size", etp
    )


@_for_moe
def _layer_freq(c: "TransformerConfig") -> Iterator[str]:
    freq = c.moe_layer_freq
    if isinstance(freq, int):
        if freq < 1:
            yield f"--moe-layer-freq {freq} is out of range; it must be at least 1."
    else:
        yield from list_problems("--moe-layer-freq", freq, c.num_layers)


@_for_moe
def _balancing(c: "TransformerConfig") -> Iterator[str]:
    types, coeffs = as_list(c.moe_router_load_balancing_type), as_list(c.moe_aux_loss_coeff)
    given = f"--moe-router-load-balancing-type {' '.join(types)}"
    if len(types) != len(coeffs):
        yield f"{given} needs one --moe-aux-loss-coeff for each type, but there are {len(coeffs)}."
    alone = balanced_choice(c)
    if len(set(types)) < len(types) or (len(types) > 1 and alone):
        yield f"{given}: give each type once, and {alone or 'sinkhorn'} alone."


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
    yield from _not_with("sinkhorn", conflicts)


@_for_moe
def _quantiles(c: "TransformerConfig") -> Iterator[str]:
    if as_list(c.moe_router_load_balancing_type) != [QUANTILES]:
        return
    conflicts = {
        f"--moe-aux-loss-coeff {as_list(c.moe_aux_loss_coeff)[0]}": any(as_list(c.moe_aux_loss_coeff)),
        f"--moe-router-num-groups {c.moe_router_num_groups}": (c.moe_router_num_groups or 1) > 1,
        "--moe-router-enable-expert-bias": c.moe_router_enable_expert_bias,
    }
    yield from _not_with(QUANTILES, conflicts)
    if c.moe_router_topk == c.num_moe_experts:
        yield (
            f"With --moe-router-topk {c.moe_router_topk} every token takes all experts, which leaves "
            f"{QUANTILES} nothing to balance; lower it, or use --moe-router-load-balancing-type none."
        )


def _not_with(kind: str, conflicts: Mapping[str, Any]) -> Iterator[str]:
    for flag in (flag for flag, conflict in conflicts.items() if conflict):
        yield (
            f"{flag} does not combine with --moe-router-load-balancing-type {kind}; drop it, or use aux_loss."
        )


@_for_moe
def _scores(c: "TransformerConfig") -> Iterator[str]:
    if c.moe_router_score_function != "softmax" or uses_sinkhorn(c):
        return
    if c.moe_router_topk == 1 and not c.moe_router_pre_softmax:
        yield (
            "--moe-router-topk 1 with softmax makes every weight 1, so the router cannot learn; "
            "add --moe-router-pre-softmax."
        )
    if c.moe_router_enable_expert_bias and not balanced_choice(c):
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
        yield from indivisible("--num-experts", c.num_moe_experts, "--moe-router-num-groups", groups)
        fewest, most = -(-topk * groups // c.num_moe_experts), min(groups, topk)
        if not fewest <= chosen <= most:
            yield (
                f"--moe-router-group-topk {chosen} does not suit --moe-router-topk {topk} of --num-experts "
                f"{c.num_moe_experts} in --moe-router-num-groups {groups}; choose from {fewest} to {most}."
            )
        scored, size = c.moe_router_group_score_topk or 0, c.num_moe_experts // groups
        if scored > size:
            yield f"--moe-router-group-score-topk {scored} is more than a group's {size} experts; lower it."


@_for_moe
def _dependent_flags(c: "TransformerConfig") -> Iterator[str]:
    if c.moe_pad_expert_input_to_capacity and not has_capacity(c):
        yield "--moe-pad-expert-input-to-capacity needs --moe-expert-capacity-factor; give one, or drop it."
    if c.moe_shared_expert_gate and not c.moe_shared_expert_intermediate_size:
        yield "--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size; give one, or drop it."


RULES: tuple[Rule, ...] = (
    _experts,
    _layer_freq,
    _balancing,
    _sinkhorn,
    _quantiles,
    _scores,
    _groups,
    _dependent_flags,
)
