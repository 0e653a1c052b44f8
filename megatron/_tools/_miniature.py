"""A run's flags shrunk to laptop size, with every kind of parallelism and every feature kept."""

from math import lcm
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core.models.gpt._builder import outline
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._costs.miniature import at_least
from megatron.core.transformer._layer_pattern import parse_layer_freq
from megatron.training._flags import validation
from megatron.training._flags.args import Args

COMFORTABLE_RANKS, MOST_RANKS = 16, 128
VOCABULARY = 67
"""A prime, so that every layout pads it."""
_SHRINKABLE = [f"{a}_parallel_size" for a in ("expert_model", "context", "tensor_model", "expert_tensor")]
_LONGEST_PRIME_CHAIN = 64
_MOST_MUON_ROUNDS = 5
"""Each multiplies the rounding error in a matrix of low rank by about 3.5."""


def shrink(args: Args) -> tuple[dict[str, Any], int]:
    """Return the values of all flags, and the number of ranks."""
    c = Args(**validation.values(args))
    ranks = _shrink_layout(c, args.world_size)
    _shrink_depth(c)
    _shrink_widths(c)
    tp, cp, pp = c.tensor_model_parallel_size, c.context_parallel_size, c.pipeline_model_parallel_size
    accumulated = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    c.micro_batch_size = min(c.micro_batch_size, 2)
    enough = 2 * pp if c.overlap_moe_expert_parallel_comm else pp + 1  # For the first rank to alternate.
    c.global_batch_size = c.micro_batch_size * ranks // (tp * cp * pp) * min(accumulated, enough)
    c.seq_length = c.max_position_embeddings = at_least(16, 2 * cp * tp)
    c.make_vocab_size_divisible_by = min(c.make_vocab_size_divisible_by, 8)
    c.bucket_size = 2000  # Several buckets, as in the real run.
    c.muon_num_ns_steps = min(c.muon_num_ns_steps, _MOST_MUON_ROUNDS)
    _shrink_parts(c)
    return vars(c) | {"padded_vocab_size": None}, ranks


def _shrink_layout(c: Args, ranks: int) -> int:
    """Divide replicas, then the longest axis, by a prime, and never down to 1. The pipeline stays whole."""
    if ranks <= COMFORTABLE_RANKS:
        return ranks
    dp, expert_dp = (min(ranks // grid, 2) for grid in _grids(c))
    for _ in range(_LONGEST_PRIME_CHAIN):
        attention, experts = _grids(c)
        ranks = at_least(max(attention * dp, experts * expert_dp), lcm(attention, experts))
        sizes = {name: getattr(c, name) for name in _SHRINKABLE}
        factors = {name: next((p for p in range(2, n) if n % p == 0), 0) for name, n in sizes.items()}
        if ranks <= COMFORTABLE_RANKS or not any(factors.values()):
            break
        longest = max((name for name in sizes if factors[name]), key=sizes.__getitem__)
        setattr(c, longest, sizes[longest] // factors[longest])
    if ranks > MOST_RANKS:
        raise UserError(
            f"The layout needs {ranks} processes even when shrunk, and the limit is {MOST_RANKS}; "
            "verify it with a smaller --pipeline-model-parallel-size."
        )
    return ranks


def _grids(c: Args) -> tuple[int, int]:
    """Count the ranks of one replica of attention, and of one of the experts."""
    attention = c.tensor_model_parallel_size * c.context_parallel_size
    experts = c.expert_tensor_parallel_size * c.expert_model_parallel_size
    return attention * c.pipeline_model_parallel_size, experts * c.pipeline_model_parallel_size


def _shrink_depth(c: Args) -> None:
    placement = (
        c.pipeline_model_parallel_layout,
        c.num_layers_in_first_pipeline_stage,
        c.num_layers_in_last_pipeline_stage,
    )
    if placement != (None, None, None):
        return
    stages = c.pipeline_model_parallel_size * (c.virtual_pipeline_model_parallel_size or 1)
    counted = c.account_for_embedding_in_pipeline_split + c.account_for_loss_in_pipeline_split
    layers = min(c.num_layers, at_least(3 + counted, stages) - counted)
    for field, declared in options(GPTConfig):
        if declared.parse is parse_layer_freq and declared.effect and declared.is_read(c):
            setattr(c, field.name, _shortened(declared.effect(c), layers))
    c.num_layers, c.num_layers_per_virtual_pipeline_stage = layers, None


def _shortened(pattern: list[bool], layers: int) -> list[int]:
    """Thin out the pattern to `layers`. Both kinds of layer stay, if the pattern has both."""
    short = [int(pattern[i * len(pattern) // layers]) for i in range(layers)]
    if len(set(short)) < len(set(pattern)):
        short[-1] = 1 - short[-1]
    return short


def _shrink_widths(c: Args) -> None:
    """Shrink what every model has."""
    tp, is_grouped = c.tensor_model_parallel_size, c.num_query_groups < c.num_attention_heads
    groups = min(c.num_query_groups, at_least(2, tp))
    groups = groups if tp % groups == 0 or groups % tp == 0 else tp
    c.num_query_groups, c.num_attention_heads = groups, lcm(2 * groups if is_grouped else groups, tp)
    c.hidden_size, c.ffn_hidden_size = at_least(32, tp), at_least(24, tp)
    if c.use_mup:
        c.mup_base_hidden_size = c.hidden_size // 2
    c.kv_channels = at_least(8, 2 * tp if groups < tp else 2)
    rotated_pairs = max(int(c.rotary_percent * c.kv_channels / 2), 1)
    c.rotary_percent = min(2 * rotated_pairs / c.kv_channels + 1e-9, 1.0)


def _shrink_parts(c: Args) -> None:
    """Take the small sizes that each kind of part states. One that states none keeps the real run's."""
    config = GPTConfig.from_flags(vars(c), VOCABULARY)
    for kind in dict.fromkeys(type(module) for module in outline(config).modules()):
        if hasattr(kind, "miniature_settings"):
            vars(c).update(kind.miniature_settings(config))
