"""The cost of an MoE block, which follows how the routers spread the tokens."""

from math import ceil, comb
from typing import NamedTuple

import torch

from megatron.core._kernels._adapters.fp8 import size_multiple
from megatron.core._kernels.dispatch import Message
from megatron.core._kernels.router import FUSED_SCORES, SEQUENCE_BALANCE
from megatron.core.transformer._features import as_list
from megatron.core.transformer.moe._router_losses import loss_coefficients
from megatron.training._plan import pieces
from megatron.training._plan.costs import Cost, Work, chain, kernel, transfer
from megatron.training._plan.run import Run


class Load(NamedTuple):
    """Of one rank, in one layer."""

    sent: float
    """Tokens that it sends, to itself too."""
    received: float
    assignments: float
    """Pairs of a token and one of its experts."""


def load(run: Run, worst: bool) -> Load:
    """Balanced is what uniformly random choices give. At worst, every token makes all it can of them here."""
    c, tokens, ranks = run.args, run.tokens // run.tp, run.groups["tp_ep"]
    topk, local = c.moe_router_topk, c.num_moe_experts // run.ep
    assignments = tokens * ranks * (min(topk, local) if worst else topk / run.ep)
    if c.moe_expert_capacity_factor is not None:
        capacity = ceil(run.tokens * run.cp * topk / c.num_moe_experts * c.moe_expert_capacity_factor)
        assignments = min(assignments, capacity * local * ceil(ranks / run.groups["tp_cp"]))
    if ranks == 1 or c.moe_token_dispatcher_type == "allgather":
        return Load(tokens, tokens * ranks, assignments)
    if worst:
        return Load(tokens * min(topk, run.ep) * run.etp, min(tokens * ranks, assignments), assignments)
    rows = min(round(tokens * _chance_of_a_visit(run)) * ranks, assignments)
    return Load(rows, rows, assignments)


def _chance_of_a_visit(run: Run) -> float:
    """That a token chooses any of a rank's experts. It then travels there once."""
    c = run.args
    groups, chosen = (c.moe_router_num_groups, c.moe_router_group_topk) if c.moe_router_group_topk else (1, 1)
    size, local, topk = c.num_moe_experts // groups, c.num_moe_experts // run.ep, c.moe_router_topk
    spanned, pool = ceil(local / size), chosen * size
    chance = 0.0
    for open_here in range(1, min(spanned, chosen) + 1):
        ways = comb(spanned, open_here) * comb(groups - spanned, chosen - open_here)
        missed = comb(pool - open_here * local // spanned, topk) / comb(pool, topk)
        chance += ways / comb(groups, chosen) * (1 - missed)
    return chance


def moe(run: Run, worst: bool) -> Cost:
    c, rows = run.args, load(run, worst)
    row, whole = c.hidden_size * run.width, run.tokens * c.hidden_size * run.width
    own, is_local = whole / run.tp, run.groups["tp_ep"] == 1
    is_split = run.tp > 1 and not c.sequence_parallel
    router, keeps_input = _router(run)
    keeps_input |= is_local
    shared = Cost()
    if c.moe_shared_expert_intermediate_size:
        has_own_input = is_split or not keeps_input
        shared = pieces.mlp(run, c.moe_shared_expert_intermediate_size, has_own_input)
        if c.moe_shared_expert_gate:
            shared = chain(shared, kernel(run.own_tokens * row, 2 * run.own_tokens * row))
        shared = pieces.selectively(run, ("shared_experts",), shared, run.own_tokens * row * has_own_input)
    there, back = _dispatch(run, rows)
    return chain(
        transfer(backward=pieces.exchanged(run, "tp", whole * is_split)),
        Cost(own * keeps_input, own),
        router,
        there,
        shared,
        _experts(run, rows, rows.received * row * (not is_local)),
        back,
        transfer(pieces.exchanged(run, "tp", whole * is_split)),
    )


def _score_width(run: Run) -> int:
    return 8 if run.args.moe_router_dtype == "fp64" else 4


def _fuses_router(run: Run) -> bool:
    """The Triton router keeps only the logits and the choices."""
    c = run.args
    is_chosen = c.router_kernel == "triton" or (c.router_kernel == "auto" and not run.device.is_cpu)
    suits = c.moe_router_score_function in FUSED_SCORES and c.moe_router_dtype != "fp64"
    return is_chosen and suits and "sinkhorn" not in as_list(c.moe_router_load_balancing_type)


def _router(run: Run) -> tuple[Cost, bool]:
    """Its cost, and whether it keeps the input as given."""
    c, tokens, wide = run.args, run.tokens // run.tp, _score_width(run)
    experts, topk, losses = c.num_moe_experts, c.moe_router_topk, loss_coefficients(c)
    width = wide if c.moe_router_dtype else run.width
    inputs = tokens * c.hidden_size
    copies = 2 * inputs * run.width * bool(c.moe_input_jitter_eps)
    copies += experts * c.hidden_size * width * (width != run.width)
    scores = tokens * experts * wide
    if _fuses_router(run):
        kept = tokens * experts * width
        passing, calls = kept, 10
    else:
        kept = scores * (1 + bool(losses) * (1 + (c.moe_router_score_function != "softmax")))
        passing, calls = 3 * scores, 30
    everyone = run.tokens * run.cp
    gathered = everyone * (experts + 1) * wide * ("sinkhorn" in as_list(c.moe_router_load_balancing_type))
    gathered += everyone * (topk * (8 + wide) + 16) * (c.moe_expert_capacity_factor is not None)
    sequences = c.micro_batch_size if SEQUENCE_BALANCE in losses else 1
    sums = sequences * (2 * experts + 2) * wide * bool(losses)
    cost = chain(
        transfer(pieces.exchanged(run, "tp_cp", gathered + 2 * sums)),
        transfer(pieces.summed(run, "dp", experts * wide * ("global_load_balancing_loss" in losses))),
        kernel(copies + kept, 2 * inputs * width + passing + 3 * gathered, 2 * inputs * experts, calls=calls),
    )
    return cost, not c.moe_input_jitter_eps


def _dispatch(run: Run, rows: Load) -> tuple[Cost, Cost]:
    """To the experts, and back."""
    c, ranks = run.args, run.groups["tp_ep"]
    if ranks == 1:
        return Cost(), Cost()
    row = c.hidden_size * run.width
    bare_rows = pieces.gather(run, "tp_ep", rows.received * row)
    tokens, ids = (c.hidden_size, c.params_dtype), (c.moe_router_topk, torch.int32)
    weights = c.moe_router_topk, torch.float64 if c.moe_router_dtype == "fp64" else torch.float32

    def exchange(row_bytes: int) -> Work:
        return pieces.exchanged(run, "tp_ep", rows.received * row_bytes)

    if c.moe_token_dispatcher_type == "allgather":
        d_weights = c.moe_router_topk * _score_width(run)
        choices = transfer(exchange(Message(weights, ids).row_bytes), exchange(d_weights))
        return chain(choices, bare_rows), bare_rows
    numbers = 2 + (c.num_moe_experts // run.ep if c.fp8 else 0)
    counts = transfer(pieces.exchanged(run, "tp_ep", 8 * numbers * ranks))
    outward, homeward = Message(tokens, weights, ids).row_bytes, Message(tokens, weights).row_bytes
    there = transfer(exchange(outward), exchange(homeward))
    route = 16 * rows.sent + 8 * run.tokens // run.tp
    messages = kernel(route, (rows.sent + 2 * rows.received) * outward, calls=5)
    results = kernel(0, (rows.sent + rows.received) * row, calls=1)
    return chain(counts, messages, there), chain(results, bare_rows)


def _experts(run: Run, rows: Load, inputs: float) -> Cost:
    """They keep their `inputs` bytes and the output of the first product, and gather their rows again."""
    c, hidden = run.args, run.args.hidden_size
    ffn, local = c.moe_ffn_hidden_size // run.etp, c.num_moe_experts // run.ep
    first, both = ((1 + c.swiglu + more) * ffn for more in (0, 1))
    size, tokens = local * both * hidden, rows.received * hidden
    kept = inputs + rows.assignments * first * run.width + rows.received * c.moe_router_topk * 16
    if c.fp8:  # In place of the inputs, each product keeps its own operands in FP8.
        padded = rows.assignments + local * size_multiple(c.fp8_recipe) / 2
        kept = pieces.fp8_copies(run) * size + padded * (hidden + ffn + first * run.width + 12)
    if uses_cpp(run):
        passing = tokens * (4 + run.width + run.width * (run.width < 4)) + 4 * size * (run.grad_width < 4)
    else:
        around_activation = rows.assignments * (hidden + ffn * (4 + 4 * c.swiglu)) * run.width
        around_product = (rows.assignments * (hidden + first) + local * first * hidden) * run.width
        passing = tokens * run.width + max(around_activation, around_product)
    return kernel(kept, passing, 2 * rows.assignments * both * hidden, size * run.grad_width, calls=20)


def uses_cpp(run: Run) -> bool:
    return run.has_cpp and run.args.moe_kernel in ("auto", "cpp") and not run.args.fp8
