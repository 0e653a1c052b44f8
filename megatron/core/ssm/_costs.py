"""What Gated DeltaNet costs the planner. The delta rule is counted in its torch form."""

from megatron.core._kernels._delta_rule_chunks import chunk_length
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import CALLS, Cost, chain, counted, kernel, total, transfer
from megatron.core.transformer._costs.scenario import Scenario


def of_gated_delta_net(s: Scenario) -> Cost:
    c, unit = s.config, s.tokens * s.width
    heads = c.linear_num_value_heads // s.tp
    keys = c.linear_num_key_heads // s.tp * c.linear_key_head_dim
    values = heads * c.linear_value_head_dim
    convolved = 2 * keys + values
    projected = convolved + values + 2 * heads

    mixing = chain(_convolution(s, convolved), _delta_rule(s, keys, heads).beside(unit * convolved))
    if s.cp > 1:
        traded = unit * (convolved + 2 * heads)
        there, back = (pieces.exchanged(s, "cp", size) for size in (traded, unit * values))
        mixing = chain(transfer(there, there), kernel(traded, 2 * traded), mixing, transfer(back, back))
    # The gate's gradient waits while the mixing runs backward.
    mixing = pieces.selectively(s, ("core_attn",), mixing, 0).beside(unit * values)
    gating = chain(pieces.norm(s, s.tokens * values), kernel(2 * unit * values, 3 * unit * values, calls=2))
    return chain(
        pieces.column(s, c.hidden_size, projected),
        kernel(unit * projected, 0, calls=0),  # Views of it are kept.
        mixing,
        pieces.selectively(s, ("gdn_norm_out",), gating, unit * values),
        pieces.row(s, values),
    )


def _convolution(s: Scenario, channels: int) -> Cost:
    taps, elements = s.config.linear_conv_kernel_dim, s.tokens * channels
    cost = kernel(elements * s.width, 4 * elements * max(s.width, 4), calls=taps + 3)
    return counted(cost, 2 * taps * elements)


def _delta_rule(s: Scenario, keys: int, heads: int) -> Cost:
    """`keys` are the channels of this tensor-parallel rank's key heads, and `heads` its value heads."""
    key_size, value_size = s.config.linear_key_head_dim, s.config.linear_value_head_dim
    chunk = chunk_length(s.seq_length, key_size)
    chunks = -(-s.seq_length // chunk)
    tokens, state = chunks * chunk * s.micro_batch_size / s.cp, key_size * value_size
    unit = tokens * max(s.width, 4)

    kept = 2 * keys + heads * (chunk + value_size + state / chunk + 4)
    by_key_head = keys // key_size * chunk + keys
    passing = by_key_head + heads * (2 * chunk + 2 * key_size + 3 * value_size + state / chunk)
    flops = 2 * tokens * (2 * keys * chunk + heads * (3 * state + 2 * chunk * value_size + chunk**2 / 2))
    cost = kernel(unit * kept, unit * passing, flops, calls=50)
    scan = {CALLS: 4 * chunks}
    cost = cost._replace(forward=total(cost.forward, scan), backward=total(cost.backward, scan))
    return counted(cost, 2 * s.tokens * heads * 4 * value_size**2)
