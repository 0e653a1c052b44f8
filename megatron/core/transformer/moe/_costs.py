"""The cost of an MoE block, which follows how the routers spread the tokens."""

from math import ceil, comb, lcm
from typing import Any, NamedTuple

import torch
from torch import nn

from megatron.core._base.sharding import stored_parameters
from megatron.core._kernels._adapters.fp8 import size_multiple
from megatron.core._kernels.dispatch import ExpertRanks, Message
from megatron.core._kernels.router import FUSED_SCORES, SEQUENCE_BALANCE
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import (
    EXPERTS,
    Cost,
    Work,
    chain,
    cost_of,
    counted,
    covering,
    kernel,
    marked,
    states_its_cost,
    transfer,
    with_weight_pass,
)
from megatron.core.transformer._costs.miniature import at_least
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._features import uses_sinkhorn
from megatron.core.transformer._kernel_cases import gathers_tokens
from megatron.core.transformer._moe_features import (
    balanced_choice,
    expert_channels,
    spare_slots,
    uses_quantiles,
)
from megatron.core.transformer.moe._router_losses import loss_coefficients
from megatron.core.transformer.transformer_config import TransformerConfig


class Load(NamedTuple):
    """Counts the rows of one rank, in one layer."""

    sent: float
    """Tokens that it sends, to itself too."""
    received: float
    assignments: float
    """Pairs of a token and one of its experts."""


def load(s: Scenario) -> Load:
    """Count this rank's rows, for uniformly random choices, or at worst if all make all they can here."""
    c, tokens, ranks = s.config, s.tokens // s.tp, s.groups["tp_ep"]
    topk, local = c.moe_router_topk, _expert_count(c) // s.groups["ep"]
    chosen_here = topk if s.worst_routing else s.imbalance * topk / s.groups["ep"]
    assignments = tokens * ranks * min(chosen_here, topk, local)
    if c.moe_expert_capacity_factor is not None:
        capacity = ceil(s.tokens * s.cp * topk / _expert_count(c) * c.moe_expert_capacity_factor)
        assignments = min(assignments, capacity * local * ceil(ranks / s.groups["tp_cp"]))
    if ranks == 1 or gathers_tokens(c):
        return Load(tokens, tokens * ranks, assignments)
    if s.worst_routing:
        return Load(
            tokens * min(topk, s.groups["ep"]) * s.groups["expt_tp"],
            min(tokens * ranks, assignments),
            assignments,
        )
    rows = min(round(tokens * _chance_of_a_visit(s, local)) * ranks, assignments)
    return Load(rows, rows, assignments)


def _chance_of_a_visit(s: Scenario, local: int) -> float:
    """Return the chance that a token chooses any `local` expert of a rank or a node, and so travels there."""
    c = s.config
    chosen = c.moe_router_group_topk or 1
    groups = (c.moe_router_num_groups or 1) if c.moe_router_group_topk else 1
    size, topk = _expert_count(c) // groups, c.moe_router_topk
    spanned, pool = ceil(local / size), chosen * size
    chance = 0.0
    for open_here in range(1, min(spanned, chosen) + 1):
        ways = comb(spanned, open_here) * comb(groups - spanned, chosen - open_here)
        missed = comb(pool - open_here * local // spanned, topk) / comb(pool, topk)
        chance += ways / comb(groups, chosen) * (1 - missed)
    return chance


def of_block(s: Scenario, experts: nn.Module, shared_experts: nn.Module | None) -> Cost:
    c, rows = s.config, load(s)
    row = c.hidden_size * s.width
    whole, is_local = s.tokens * row, s.groups["tp_ep"] == 1
    own, is_split = whole / s.tp, s.tp > 1 and not c.sequence_parallel
    joined = pieces.exchanged(s, "tp", whole if is_split else 0)
    router, keeps_input = _router(s)
    keeps_input |= is_local or bool(c.moe_latent_size)
    shared = Cost()
    if shared_experts is not None:
        has_own_input = is_split or not keeps_input
        shared = cost_of(shared_experts, s, keeps_input=has_own_input)
        shared = covering(shared, "ep_across_nodes" if _experts_by_node(s) else "tp_ep")
        shared = pieces.selectively(
            s, ("shared_experts",), shared, s.own_tokens * row if has_own_input else 0
        )
    weights = sum(weight.numel() for weight in stored_parameters(experts) if weight.ndim > 2)
    model_flops = 2 * s.tokens * c.moe_router_topk * weights // _expert_count(c)
    routed = cost_of(experts, s) if states_its_cost(experts) else Cost(unknown=cost_of(experts, s).unknown)
    there, back = _dispatch(s, rows)
    narrow, widen = _latent_projections(s)
    return chain(
        transfer(backward=joined),
        Cost(own if keeps_input else 0, own),
        router,
        narrow,
        there,
        shared,
        counted(routed, model_flops),
        back,
        widen,
        transfer(joined),
    )


def at_step_end(s: Scenario) -> Work:
    """Count what one router sends to move its buffers."""
    c, experts = s.config, _expert_count(s.config)
    if c.moe_router_enable_expert_bias:
        return pieces.summed(s, "tp_dp_cp", 8 * experts)
    if uses_quantiles(c):
        return pieces.summed(s, "dp", 4 * 2 * experts)
    return pieces.summed(s, "dp", 4 * (experts + 1) if uses_sinkhorn(c) else 0)


def miniature_settings(c: TransformerConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"moe_ffn_hidden_size": at_least(16, c.expert_tensor_parallel_size)}
    if c.moe_latent_size:
        settings["moe_latent_size"] = 12
    if c.moe_num_replica_experts:  # So few tokens would never pay for a copy.
        settings["moe_replica_price"] = 0
    if _expert_count(c) > 16:
        settings["num_moe_experts"] = at_least(16, lcm(c.expert_model_parallel_size, 4))
        settings["moe_router_topk"] = min(c.moe_router_topk, 4)
        if c.moe_router_group_topk:
            settings |= {"moe_router_num_groups": 4, "moe_router_group_topk": min(c.moe_router_group_topk, 2)}
    return settings


def _expert_count(c: TransformerConfig) -> int:
    assert c.num_moe_experts
    return c.num_moe_experts


def _score_width(s: Scenario) -> int:
    return 8 if s.config.moe_router_dtype == "fp64" else 4


def _fuses_router(s: Scenario) -> bool:
    """Say whether the Triton router runs, which keeps only the logits and the choices."""
    c = s.config
    is_chosen = c.router_kernel == "triton" or (c.router_kernel == "auto" and not s.is_cpu)
    suits = c.moe_router_score_function in FUSED_SCORES and c.moe_router_dtype != "fp64"
    return is_chosen and suits and not balanced_choice(c)


def _router(s: Scenario) -> tuple[Cost, bool]:
    """Return the router's cost, and whether it keeps the input as given."""
    c, tokens, wide = s.config, s.tokens // s.tp, _score_width(s)
    experts, topk, losses = _expert_count(c), c.moe_router_topk, loss_coefficients(c)
    width = wide if c.moe_router_dtype else s.width
    inputs = tokens * c.hidden_size
    copies = 2 * inputs * s.width if c.moe_input_jitter_eps else 0
    if width != s.width:
        copies += experts * c.hidden_size * width
    scores = tokens * experts * wide
    if _fuses_router(s):
        kept = tokens * experts * width
        passing, calls = kept, 10
    else:
        kept = scores
        if losses:
            kept += scores if c.moe_router_score_function == "softmax" else 2 * scores
        passing, calls = 3 * scores, 30
    everyone = s.tokens * s.cp
    gathered = everyone * (experts + 1) * wide if balanced_choice(c) else 0
    if c.moe_expert_capacity_factor is not None:
        gathered += everyone * (topk * (8 + wide) + 16)
    sequences = s.micro_batch_size if SEQUENCE_BALANCE in losses else 1
    sums = sequences * (2 * experts + 2) * wide if losses else 0
    global_counts = experts * wide if "global_load_balancing_loss" in losses else 0
    cost = chain(
        transfer(pieces.exchanged(s, "tp_cp", gathered + 2 * sums)),
        transfer(pieces.summed(s, "dp", global_counts)),
        kernel(copies + kept, 2 * inputs * width + passing + 3 * gathered, 2 * inputs * experts, calls=calls),
    )
    return cost, not c.moe_input_jitter_eps


def _latent_projections(s: Scenario) -> tuple[Cost, Cost]:
    """State their costs before the dispatch and after the combination. The block counts the first's input."""
    tokens, hidden, latent = s.tokens // s.tp, s.config.hidden_size, s.config.moe_latent_size
    if not latent:
        return Cost(), Cost()
    kept_by_local_experts = tokens * latent * s.width if s.groups["tp_ep"] == 1 else 0
    narrow = pieces.linear(s, tokens, hidden, latent, kept=kept_by_local_experts)
    return narrow, pieces.linear(s, tokens, latent, hidden)


def _experts_by_node(s: Scenario) -> ExpertRanks | None:
    """Say how they lie on the nodes, if the rows make two hops."""
    c, owners = s.config, s.groups["ep"]
    if gathers_tokens(c) or not c.moe_one_copy_per_node:
        return None
    ranks = ExpertRanks(_expert_count(c) // owners, owners, s.groups["expt_tp"])
    split = ranks.by_node(s.groups.get("ep_in_node", 1))
    return split[0] if split else None


def _dispatch(s: Scenario, rows: Load) -> tuple[Cost, Cost]:
    """State the costs of the way to the experts, and of the way back."""
    c, ranks, tokens = s.config, s.groups["tp_ep"], s.tokens // s.tp
    if ranks == 1:
        return Cost(), Cost()
    if gathers_tokens(c):
        _, weights, ids = _fields(s)
        sizes = Message(weights, ids).row_bytes, c.moe_router_topk * _score_width(s)
        choices = transfer(*(pieces.exchanged(s, "tp_ep", rows.received * size) for size in sizes))
        bare_rows = pieces.gather(s, "tp_ep", rows.received * expert_channels(c) * s.width)
        return chain(choices, bare_rows), bare_rows
    nodes = _experts_by_node(s)
    numbers = 2
    if c.fp8 or spare_slots(c):
        numbers += _expert_count(c) // s.groups["ep"] + spare_slots(c)
    if nodes:
        numbers += 1 + s.groups["ep_in_node"]
    counts = transfer(pieces.exchanged(s, "tp_ep", 8 * numbers * ranks))
    if nodes is None:
        there, back = _hop(s, "tp_ep", tokens, rows.sent, rows.received)
        return chain(counts, there), back
    chance = 1 if s.worst_routing else _chance_of_a_visit(s, nodes.local_experts)
    relayed = round(tokens * chance) * nodes.size
    if not s.worst_routing:
        relayed = min(relayed, ceil(rows.sent))  # Capacity drops choices before they travel.
    passed_on = min(rows.sent * nodes.size, tokens * ranks) if s.worst_routing else rows.sent
    to_nodes, from_nodes = _hop(s, "ep_across_nodes", tokens, relayed, relayed)
    to_owners, from_owners = _hop(s, "ep_in_node", relayed, passed_on, rows.received)
    return chain(counts, to_nodes, to_owners), chain(from_owners, from_nodes)


def _fields(s: Scenario) -> list[tuple[int, torch.dtype]]:
    """List the fields of a row on its way to the experts: the token, its routing weights and its experts."""
    c = s.config
    weights = torch.float64 if c.moe_router_dtype == "fp64" else torch.float32
    return [
        (expert_channels(c), c.params_dtype),
        (c.moe_router_topk, weights),
        (c.moe_router_topk, torch.int32),
    ]


def _hop(s: Scenario, group: str, tokens: float, sent: float, received: float) -> tuple[Cost, Cost]:
    """State the costs of one all-to-all there and one back. This rank makes `sent` rows of its `tokens`."""
    row, fields = expert_channels(s.config) * s.width, _fields(s)
    outward, homeward = Message(*fields).row_bytes, Message(*fields[:2]).row_bytes
    there = transfer(*(pieces.exchanged(s, group, received * size) for size in (outward, homeward)))
    messages = kernel(16 * sent + 8 * tokens, (sent + 2 * received) * outward, calls=5)
    results = kernel(0, (sent + received) * row, calls=1)
    return chain(messages, there), chain(results, pieces.gather(s, group, received * row))


def of_experts(s: Scenario) -> Cost:
    """State the experts' cost. They keep the received rows and the first product, and gather rows again."""
    c, hidden, rows = s.config, expert_channels(s.config), load(s)
    inputs = rows.received * hidden * s.width if s.groups["tp_ep"] > 1 else 0
    ffn, local = c.moe_ffn_hidden_size // s.groups["expt_tp"], _expert_count(c) // s.groups["ep"]
    halves = 2 if c.gated_linear_unit else 1
    first, both = halves * ffn, (halves + 1) * ffn
    size, tokens = local * both * hidden, rows.received * hidden
    kept = inputs + rows.assignments * first * s.width + rows.received * c.moe_router_topk * 16
    if c.fp8:  # In place of the inputs, each product keeps its own operands in FP8.
        padded = rows.assignments + local * size_multiple(c.fp8_recipe) / 2
        kept = pieces.fp8_copies(s) * size + padded * (hidden + ffn + first * s.width + 12)
    if uses_cpp(s):
        passing = tokens * (4 + s.width + s.width * (s.width < 4)) + 4 * size * (s.grad_width < 4)
    else:
        copies = 4 * halves + (pieces.activation_copies(s) if s.is_cpu else 0)
        around_activation = rows.assignments * (hidden + ffn * copies) * s.width
        around_product = (rows.assignments * (hidden + first) + local * first * hidden) * s.width
        passing = tokens * s.width + max(around_activation, around_product)
    products = kernel(kept, passing, 2 * rows.assignments * both * hidden, size * s.grad_width, calls=20)
    if not uses_cpp(s):  # That kernel computes both gradients at once.
        products = with_weight_pass(products, (tokens + rows.assignments * (hidden + both)) * s.width)
    return marked(products, EXPERTS)


def uses_cpp(s: Scenario) -> bool:
    return s.has_cpp and s.config.moe_kernel in ("auto", "cpp") and not s.config.fp8
