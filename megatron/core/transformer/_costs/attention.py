"""What the core of attention costs, without its inputs and its output, which the caller counts."""

from typing import NamedTuple

from megatron.core._kernels._attention_cpp import CppAttention
from megatron.core._kernels._attention_torch import QUERIES_PER_BLOCK
from megatron.core._kernels._attention_types import UNLIMITED
from megatron.core._kernels.ring_attention import count_laps
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import (
    FLOPS,
    Cost,
    chain,
    counted,
    covering,
    kernel,
    sent,
    transfer,
)
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._settings.attention import watches_logits, window_of
from megatron.core.transformer._settings.context_exchange import ALL_GATHER, ALL_TO_ALL, RING, exchange_of


class _Sizes(NamedTuple):
    """The heads of a tensor-parallel rank, and the bytes of this rank's tokens."""

    heads: int
    groups: int
    queries: float
    keys: float
    """With the values."""
    output: float
    log_sums: float


def of_core(s: Scenario, layer_number: int) -> Cost:
    key_size, value_size = s.config.heads.key_size, s.config.heads.value_size
    heads, groups = s.config.num_attention_heads // s.tp, max(s.config.heads.groups // s.tp, 1)
    unit, width = s.tokens * s.width, key_size + value_size
    queries, output = unit * heads * key_size, unit * heads * value_size
    sizes = _Sizes(heads, groups, queries, unit * groups * width, output, 4 * s.tokens * heads)
    left, _ = window_of(s.config, layer_number)
    reach = s.seq_length if left < 0 else min(s.seq_length, 2 * (left + 1))
    flops_per_key = s.tokens * heads * width

    exchange = _exchange(s, layer_number)
    if exchange == RING:
        cost = _of_ring(s, sizes, flops_per_key * reach)
    elif exchange == ALL_TO_ALL:
        cost = _of_all_to_all(s, sizes, _of_one_call(s, sizes, left, flops_per_key * reach, exchange))
    else:
        gathering = pieces.gather(s, "cp", s.cp * sizes.keys)
        cost = chain(gathering, _of_one_call(s, sizes, left, flops_per_key * reach, exchange))
    if s.config.softmax_type == "learnable":  # Their gradient takes a product in fp32.
        cost = cost.beside(4 * s.tokens * heads * value_size)
    if watches_logits(s.config) and not s.has_cpp:
        cost = chain(cost, transfer({FLOPS: flops_per_key * reach}))
    return counted(cost, flops_per_key * s.seq_length)


def keeps_given_queries(s: Scenario, layer_number: int) -> bool:
    """Say whether backward keeps the caller's queries, and no copy of them."""
    return _exchange(s, layer_number) != ALL_TO_ALL


def keeps_given_keys(s: Scenario, layer_number: int) -> bool:
    """Say the same of the keys and values."""
    if exchange := _exchange(s, layer_number):
        return exchange == RING
    left, _ = window_of(s.config, layer_number)
    return not _lays_rows_end_to_end(s) and not _repeats_keys(s, left)


def _exchange(s: Scenario, layer_number: int) -> str | None:
    return None if s.cp == 1 else exchange_of(s.config, layer_number)


def _of_one_call(s: Scenario, sizes: _Sizes, left: int, flops: float, exchange: str | None) -> Cost:
    # Each of a rank's two chunks has a copy of the gathered keys up to its end.
    keys = sizes.keys * (s.cp + 0.5 if exchange == ALL_GATHER else 1)
    for_each_head = keys * sizes.heads / sizes.groups
    kept, passing = sizes.log_sums, 2 * sizes.output + sizes.queries + keys
    if _lays_rows_end_to_end(s):
        kept += sizes.output
    if exchange == ALL_GATHER or _lays_rows_end_to_end(s):
        kept += keys
        passing += keys
    if _is_flash(s):
        # Backward sums the queries' gradient in fp32, and has the keys' for each query head.
        passing += 2 * sizes.queries + (for_each_head if sizes.groups < sizes.heads else 0)
    elif _is_in_blocks(s, left):
        passing += _scores(s, sizes) * keys / sizes.keys
    elif _repeats_keys(s, left):
        kept += for_each_head
    return kernel(kept, passing, flops).beside(_copies_in_cpp(s, sizes, exchange) * keys * 4 / s.width)


def _copies_in_cpp(s: Scenario, sizes: _Sizes, exchange: str | None) -> int:
    """Count those of the keys' gradient, in fp32: with few key heads, several tasks share each."""
    if not s.has_cpp:
        return 0
    sharers = s.cp if exchange == ALL_TO_ALL else 1
    queries, heads, groups = s.seq_length // s.cp * sharers, sizes.heads // sharers, sizes.groups // sharers
    parts = CppAttention().count_parts(queries, s.micro_batch_size, heads, groups)
    return parts if parts > 1 else 0


def _of_all_to_all(s: Scenario, sizes: _Sizes, attending: Cost) -> Cost:
    """The traded heads are kept, and so is the output before it is traded back."""
    traded = sizes.queries + sizes.keys
    there, back = (pieces.exchanged(s, "cp", size) for size in (traded, sizes.output))
    copies = kernel(traded + sizes.output, 2 * traded, calls=6)
    return chain(transfer(there, there), copies, attending, transfer(back, back))


def _of_ring(s: Scenario, sizes: _Sizes, flops: float) -> Cost:
    """Backward sends the blocks again, and their gradients."""
    laps = count_laps(s.seq_length // s.cp, s.micro_batch_size, sizes.heads, sizes.groups, s.is_cpu)
    of_a_tile = (sizes.queries + sizes.keys) / 2
    if _is_flash(s):
        of_a_tile += sizes.queries + sizes.keys * sizes.heads / sizes.groups / 2
    elif not s.has_cpp:
        of_a_tile += _scores(s, sizes) / 2
    in_fp32 = 2 * sizes.queries if s.width == 2 else 0
    # A block, the next one, and three gradients: one being summed, one leaving and one arriving.
    blocks = min(2 * s.cp - 2, 5) * sizes.keys
    passing = 2 * sizes.output + sizes.queries + sizes.keys + (blocks + in_fp32 + of_a_tile) / laps
    attending = kernel(sizes.log_sums, passing, flops, calls=8 * (2 * s.cp + 1) * laps)
    hops = s.cp - 1
    forward, backward = (sent("cp", n * hops * sizes.keys, n * laps) for n in (1, 2))
    return chain(transfer(forward, backward), covering(attending, "cp", hops / s.cp))


def _scores(s: Scenario, sizes: _Sizes) -> float:
    """Count the four tensors of scores in torch's backward, for as many keys as this rank has tokens."""
    return 16 * sizes.heads * QUERIES_PER_BLOCK * s.tokens


def _is_flash(s: Scenario) -> bool:
    return not s.is_cpu and s.width == 2 and s.config.attention_kernel != "torch"


def _lays_rows_end_to_end(s: Scenario) -> bool:
    return _is_flash(s) and s.has_documents and s.micro_batch_size > 1


def _is_in_blocks(s: Scenario, left: int) -> bool:
    is_plain = not s.has_documents and left == UNLIMITED and s.cp == 1 and s.config.softmax_type == "vanilla"
    return not s.is_cpu and not _is_flash(s) and not is_plain


def _repeats_keys(s: Scenario, left: int) -> bool:
    """Torch's memory-efficient kernel has no grouped heads."""
    is_grouped = max(s.config.heads.groups // s.tp, 1) < s.config.num_attention_heads // s.tp
    return is_grouped and not s.is_cpu and not _is_flash(s) and not _is_in_blocks(s, left)
