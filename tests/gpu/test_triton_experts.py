"""The experts' Triton kernels in the interpreter, against float64. Every fresh buffer starts as NaN."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from megatron.core._kernels._proof.experts import ids_for
from megatron.core._kernels._triton import tiles
from megatron.core._kernels._triton.gemms import TritonGemms
from megatron.core._kernels._triton.plan import plan
from megatron.core._kernels.activation import Activation
from support.expert_cases import FUNCTIONS, Case, assert_matches, make_case

pytestmark = [
    pytest.mark.usefixtures("nan_buffers"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # From numpy, about lanes that are masked.
]
CPU = torch.device("cpu")
BOTH = pytest.mark.parametrize("backend", ["triton", "triton_fused"])


def with_groups(sizes, k=2, **options):
    ids = ids_for(sizes, k, CPU)
    return replace(make_case(len(ids), experts=len(sizes), k=k, **options), ids=ids)


@pytest.mark.parametrize(("tokens", "k", "experts"), [(1, 1, 1), (64, 2, 3), (150, 3, 200)])
@pytest.mark.parametrize("counted", [False, True])
def test_the_plan_is_a_stable_sort(tokens, k, experts, counted):
    ids = torch.randint(-2, experts + 2, (tokens, k), generator=torch.Generator().manual_seed(k))
    ids[-1, -1] = 2**32 * (k > 1)  # Valid only if it were cut to 32 bits.
    flat = ids.flatten().tolist()
    pairs = sorted((p for p, e in enumerate(flat) if 0 <= e < experts), key=flat.__getitem__)
    spare = len(pairs) if counted else len(flat)
    result = plan(ids, experts, spare if counted else None)
    assert result.pair.tolist() == pairs + [0] * (spare + 1 - len(pairs))
    assert result.row.flatten().tolist() == [
        pairs.index(p) if p in pairs else spare for p in range(len(flat))
    ]
    assert result.ends.tolist() == list(accumulate(flat.count(e) for e in range(experts)))


@BOTH
def test_groups_around_a_tile_and_sizes_beyond_one(backend):
    """In Hopper's own tiles. fp16 is exact enough to show one wrong row."""
    with_groups([0, 1, 127, 0, 129, 0], hidden=264, ffn=136, dtype=torch.float16, bias=False).check(backend)


@pytest.mark.parametrize("backend", ["triton_grouped_mm", "triton", "triton_fused"])
def test_bf16_with_biases_adds_to_main_grad(backend):
    case = with_groups([9, 0, 1], dtype=torch.bfloat16)
    weights = case.leaves[2:]
    for weight in weights:
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    output = case.forward(backend, assignments=10)
    output.backward(case.grad)
    results = [output, *(leaf.grad for leaf in case.leaves[:2]), *(w.main_grad - 1 for w in weights)]
    assert_matches(results, case.expected(), torch.bfloat16)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations(function, gated):
    """The two kinds of kernel share the activations' code, so they take turns."""
    backend = ["triton_grouped_mm", "triton_fused"][(FUNCTIONS.index(function) + gated) % 2]
    with_groups([11], activation=Activation(function, gated), bias=not gated).check(backend)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_over_their_whole_range(function):
    x = torch.cat([torch.linspace(-12, 12, 93), torch.tensor([0.0, 1e-20, -90, 90, -1e4, 1e4, torch.nan])])
    x, eye = x[:, None].repeat(1, 4), torch.eye(4)[None]
    leaves = [t.clone().requires_grad_() for t in (x, torch.ones(100, 1), eye, eye)]
    case = Case(
        torch.zeros(100, 1, dtype=torch.long), torch.ones_like(x), leaves, Activation(function, False)
    )
    (output, slope, *_), (value, expected_slope, *_) = case.run("triton_grouped_mm"), case.expected()
    assert_close(output.double(), value, rtol=2e-6, atol=1e-6, equal_nan=True)
    assert_close(slope[:-1].double(), expected_slope[:-1], rtol=2e-6, atol=1e-6)


@BOTH
def test_all_groups_empty(backend):
    case = with_groups([0, 0], bias=False)
    results = case.run(backend, assignments=0)
    assert_close(results, [torch.zeros_like(t) for t in (case.grad, *case.leaves)], rtol=0, atol=0)


@BOTH
def test_odd_sizes_and_a_token_that_goes_nowhere(backend):
    case = with_groups([0, 7], k=3, hidden=19, ffn=5, bias=False)
    case.ids[0] = 99
    expected = case.expected()
    case.leaves[0].data[0] = case.leaves[1].data[0] = case.grad[0] = torch.nan
    assert_matches(case.run(backend), expected)


def test_bands_of_tiles_cover_every_product_once():
    """Over eight tiles down, so that the last band is short. The unused rows are NaN."""
    sizes, generator = [64, 0, 400, 1], torch.Generator().manual_seed(0)
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32)
    rows, weights = torch.randn(470, 16, generator=generator), torch.randn(4, 70, 16, generator=generator)
    rows[465:] = torch.nan
    result = TritonGemms().forward(rows, weights, ends)
    spans = [slice(*span) for span in pairwise([0, *ends.tolist()])]
    assert_close(result[:465], torch.cat([rows[span] @ w.T for span, w in zip(spans, weights, strict=True)]))
    assert result[465:].isnan().all()

    grad, total = torch.randn(3, 600, generator=generator), torch.ones(1, 16, 600).mT
    TritonGemms().weight_grad(total, grad, rows[:3], torch.tensor([2], dtype=torch.int32))
    assert_close(total[0], 1 + grad[:2].T @ rows[:2])


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("table", [tiles.HOPPER, tiles.AMPERE], ids=["hopper", "ampere"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ragged_groups_in_every_tile(backend, table, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "table", lambda device: table)
    with_groups([128, 0, 1, 257, 63], k=3, hidden=136, ffn=264, dtype=dtype).check(backend)
