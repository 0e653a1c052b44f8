"""Each `cp_comm_type` against attention with every score stored, on real ranks."""

import random
import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch

from megatron.core import parallel_state
from megatron.core._kernels import ring_attention
from megatron.core._kernels._attention_types import UNLIMITED, ScoreDropout, Visibility
from megatron.core._parallel import comm, packing, ring_tiles
from megatron.core._step.microbatches import Microbatch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer._settings import context_exchange
from megatron.core.transformer.dot_product_attention import DotProductAttention
from support import flash
from support.attention_cases import (
    dense_attention,
    document_starts,
    keyed_mask,
    other_documents,
    outside_window,
)
from support.ranks import launch
from support.reference import relative_error

CPU = torch.device("cpu")
LENGTH, ROWS, SIZE = 96, 2, 8


def hidden_scores(starts, left):
    return other_documents(starts) | outside_window(starts.shape[1], starts.shape[1], left)


def times_seen(rows, left, positions):
    """[b, this rank's queries, s]: how many tiles show each key to each query."""
    seen, tokens = torch.zeros(ROWS, len(positions[0]), rows.length), torch.arange(len(positions[0]))
    for step, tiles in enumerate(ring_tiles.by_step(rows, left)):
        for tile in tiles:
            queries, keys = tokens[tile.queries], positions[rows.rank - step][tile.keys]
            visibility = Visibility(left if tile.has_window else -1, 0 if tile.is_causal else -1, tile.spans)
            firsts, ends = (x[0, :, None] for x in visibility.key_ranges(len(queries), len(keys), CPU))
            shown = (firsts <= torch.arange(len(keys))) & (torch.arange(len(keys)) < ends)
            assert shown.any(0).all() and shown.any(1).all(), "a tile has a query or a key with nothing to do"
            assert len(queries.unique()) == len(queries) and len(keys.unique()) == len(keys)
            seen[tile.rows, queries[:, None], keys] += shown
    return seen


def test_the_tiles_show_each_visible_key_once_and_no_other():
    for seed in range(150):
        draw = random.Random(seed)
        ranks = draw.randint(2, 4)
        cuts = 2 * ranks * np.cumsum([0, *(draw.randint(1, 6) for _ in range(draw.randint(1, 3)))])
        length = int(cuts[-1])
        left = draw.choice([UNLIMITED, 0, draw.randrange(8), draw.randrange(2 * length)])
        if seed % 2:
            starts = document_starts(length, *(draw.sample(range(length), draw.randrange(4)) for _ in "ab"))
            everyone = [packing.of_documents(starts.numpy(), ranks, rank, CPU) for rank in range(ranks)]
        else:
            starts = document_starts(length, cuts[:-1].tolist())
            everyone = [packing.of_sequences(cuts, ranks, rank, CPU) for rank in range(ranks)]
        positions, visible = [own.positions for own in everyone], ~hidden_scores(starts, left)[:, 0]
        for own in everyone:
            assert (times_seen(own.rows, left, positions) == visible[:, own.positions]).all(), seed


class Case(NamedTuple):
    left: int = UNLIMITED
    documents: tuple = ()
    sequences: tuple = ()
    dropout: float = 0.0
    softmax: str = "vanilla"
    value_size: int = SIZE
    has_laps: bool = False
    has_mask: bool = False
    gain: float = 1.0


CASES = [
    Case(),
    Case(left=0, softmax="off-by-one"),
    Case(left=29, dropout=0.3, softmax="learnable", value_size=16, has_laps=True),
    Case(documents=([5, 48], [1, 2, 40, 95]), dropout=0.3, has_laps=True),
    Case(documents=([70], [13, 24]), left=17, softmax="learnable"),
    Case(sequences=(0, 24, 72, 96), dropout=0.3),
    Case(sequences=(0, 72, 96), left=10, value_size=16, has_laps=True),
    Case(has_mask=True, left=40),
    Case(gain=40.0),
]
KERNELS = {
    "torch": (torch.float64, 1e-12),
    "cpp": (torch.float32, 2e-5),
    "cpp in bf16": (torch.bfloat16, 2**-6),
    "flash": (torch.bfloat16, 2**-6),
    "flash_attn_2": (torch.bfloat16, 2**-6),
    "flash_attn_3": (torch.bfloat16, 2**-6),
}


def build(case, kind, kernel, dtype, ranks):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=2 * ranks * SIZE,
        num_attention_heads=2 * ranks,
        num_query_groups=ranks,
        context_parallel_size=ranks,
        cp_comm_type=kind,
        window_size=(case.left, 0),
        attention_dropout=case.dropout,
        softmax_type=case.softmax,
        log_max_attention_logit=True,
        init_method_std=1.0,
        params_dtype=torch.promote_types(dtype, torch.float32),
    )
    module = DotProductAttention(config, 1)
    module.kernel.name_for = lambda _: kernel.split()[0]
    return module


def errors(case, kind, kernel):
    """Of the output, the heads' gradients, the largest logits and the sinks' gradient."""
    cp, (dtype, _) = parallel_state.get_context_parallel_group(), KERNELS[kernel]
    ranks, rank = comm.size(cp), comm.rank(cp)
    ring_attention._LEAST_SCORES_ON_A_CPU = 1 if case.has_laps else 2**30
    module, generator = build(case, kind, kernel, dtype, ranks), torch.Generator().manual_seed(0)
    shapes = (2 * ranks, SIZE), (ranks, SIZE), (ranks, case.value_size), (2 * ranks, case.value_size)
    query, *others = (torch.randn(LENGTH, ROWS, *shape, generator=generator) for shape in shapes)
    *whole, grad = (x.to(dtype).double().requires_grad_() for x in (query * case.gain, *others))

    cuts = case.sequences or (0, LENGTH)
    starts = document_starts(LENGTH, *(case.documents or [cuts[:-1]]))
    boundaries = packing.of_sequences(cuts, ranks, rank, CPU)
    if case.documents:
        boundaries = packing.of_documents(starts.numpy(), ranks, rank, CPU)
    own, hidden = boundaries.positions, hidden_scores(starts, case.left)
    heads = [x.detach()[own].to(dtype).requires_grad_() for x in whole]
    with Microbatch(first_sample=3, boundaries=None if case.has_mask else boundaries).active():
        output = module(*heads, other_documents(starts)[:, :, own] if case.has_mask else None)
    output.backward(grad.detach()[own].to(dtype).flatten(2))

    places = torch.cat([torch.arange(end - start) for start, end in pairwise(cuts)])
    dropout = ScoreDropout(case.dropout, module._noise.key, 3, 0, 0, torch.arange(LENGTH), places)
    dropped = keyed_mask(dropout, ROWS, 2 * ranks) if case.dropout else None
    sinks = torch.zeros(2 * ranks).double() if case.softmax == "off-by-one" else None
    if case.softmax == "learnable":
        sinks = module.softmax_offset.detach().double().requires_grad_()
    wanted, _ = dense_attention(*whole, hidden, SIZE**-0.5, dropped, case.dropout, sinks)
    wanted.backward(grad)
    pairs = [(output, wanted[own].flatten(2))]
    pairs += [(ours.grad, theirs.grad[own]) for ours, theirs in zip(heads, whole, strict=True)]
    scores = torch.einsum("qbhd,kbhd->bhqk", whole[0], whole[1].repeat_interleave(2, dim=2)) * SIZE**-0.5
    largest = comm.all_reduce(module.largest_logits.so_far, cp, "max")
    pairs.append((largest, scores.masked_fill(hidden, 0).amax((0, 2, 3))))
    if case.softmax == "learnable":
        pairs.append((comm.all_reduce(module.softmax_offset.grad, cp), sinks.grad))
    return [float(relative_error(ours.detach().double(), theirs.detach())) for ours, theirs in pairs]


def compare_all():
    parallel_state.initialize_model_parallel(context_parallel_size=comm.size(comm.world()))
    model_parallel_cuda_manual_seed(0)
    flash.install()
    runs = [("p2p", kernel) for kernel in KERNELS] + [
        ("a2a", "torch"),
        ("a2a", "flash"),
        ("allgather", "torch"),
    ]
    with flash.packages(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind, kernel in runs:
            dtype, limit = KERNELS[kernel]
            for case in CASES:
                draws_its_own = case.dropout and "flash" in kernel
                if not draws_its_own and (case.gain == 1 or dtype != torch.bfloat16):
                    found = errors(case, kind, kernel)
                    assert all(error < limit * case.gain for error in found), (kind, kernel, case, found)
    return {str(warning.message).split(",")[0] for warning in caught if "--cp-comm" in str(warning.message)}


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.more), 3])
def test_each_kind_and_kernel_gives_whole_attention(ranks):
    first, *others = launch(ranks, compare_all)
    assert first == {f"--cp-comm-type {kind} takes no attention_mask" for kind in ("p2p", "a2a")}
    assert not any(others)


def drop_in_a_flash_kernel():
    """With zero queries and the identity as values, the output is the weights, so it shows the mask."""
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    model_parallel_cuda_manual_seed(0)
    flash.install()
    cp, length = parallel_state.get_context_parallel_group(), 64
    module = build(Case(dropout=0.5), "p2p", "flash", torch.bfloat16, 2)
    own = packing.of_whole_rows(length, 2, comm.rank(cp), CPU).positions
    value = torch.eye(length)[own, None, None].repeat(1, 1, 2, 1).bfloat16().requires_grad_()
    query, key = (value.new_zeros(len(own), 1, heads, SIZE) for heads in (4, 2))
    weights = module(query, key, value, None).view(len(own), 2, 2, length)
    weights.sum().backward()
    of_each_key = comm.all_reduce(weights.detach().float().sum((0, 2)), cp).T[own]
    assert relative_error(value.grad[:, 0, :, 0].float(), of_each_key) < 2**-6, "backward drew other masks"
    return (weights[-16:, 0, 0, :32] > 0).split(16, dim=-1)


def test_a_kernel_that_draws_its_own_dropout_repeats_it_in_backward_and_not_between_tiles():
    masks = [mask for of_rank in launch(2, drop_in_a_flash_kernel) for mask in of_rank]
    assert len({mask.numpy().tobytes() for mask in masks}) == 4
    assert all(0.35 < mask.float().mean() < 0.65 for mask in masks)


@pytest.mark.parametrize(
    ("asked", "groups", "kinds", "note"),
    [
        (None, 2, "p2p p2p p2p", None),
        (["a2a", "allgather", "all_gather"], 2, "a2a all_gather all_gather", None),
        ("a2a", 1, "p2p p2p p2p", "a2a cannot split a rank's key heads (1) over --context-parallel-size 2"),
        (["a2a+p2p"], 2, "p2p p2p p2p", "a2a+p2p is not implemented; the ring (p2p) runs instead"),
        ("ring", 2, "p2p p2p p2p", "ring is none of p2p, a2a and all_gather"),
        (["a2a", "p2p"], 2, "a2a p2p a2a", "has 2 values for 3 layers; the list is repeated"),
    ],
)
def test_what_cannot_apply_gets_one_line_and_the_ring(asked, groups, kinds, note):
    sizes = {"num_layers": 3, "hidden_size": 16, "num_attention_heads": 4, "num_query_groups": groups}
    config = TransformerConfig(**sizes, context_parallel_size=2, cp_comm_type=asked)
    assert [context_exchange.exchange_of(config, layer) for layer in (1, 2, 3)] == kinds.split()
    assert [note in line for line in context_exchange.notes(config)] == ([True] if note else [])
    assert not list(context_exchange.notes(TransformerConfig(**sizes, cp_comm_type=asked)))


def compile_each_kind():
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    model_parallel_cuda_manual_seed(0)
    boundaries = packing.of_sequences((0, 8, 24), 2, comm.rank(comm.world()), CPU)
    heads = [torch.randn(12, ROWS, count, SIZE, requires_grad=True) for count in (4, 2, 2)]
    for kind in "p2p", "a2a":
        module, results = build(Case(left=5, dropout=0.2), kind, "cpp", torch.float32, 2), []
        for attend in torch.compile(module, backend="aot_eager"), module:
            with Microbatch(first_sample=0, boundaries=boundaries).active():
                output = attend(*heads, None)
            results.append([output, *torch.autograd.grad(output.square().sum(), heads)])
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_compiled_attention_gives_the_same():
    launch(2, compile_each_kind, timeout=60)
