"""Sinks and each head's largest score, on every back end, against float64 with every score stored."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from megatron.core._kernels import attention as kernels
from megatron.core._kernels._attention_flash import CudnnAttention, TorchFlash
from megatron.core._kernels._attention_types import ScoreDropout, Settings, Visibility
from megatron.core._kernels._proof.attention import AttentionCase
from megatron.core._kernels._proof.case import Workload, normal, with_gradients
from megatron.core._kernels._proof.comparison import fault
from megatron.core._kernels.attention import GPU_KERNELS, attention
from megatron.core._parallel import packing
from support import flash
from support.attention_cases import (
    dense_attention,
    document_starts,
    keyed_mask,
    other_documents,
    outside_window,
)

CPU = torch.device("cpu")
LENGTH, HEADS, GROUPS, SCALE = 150, 4, 2, 0.3
TOLERANCE = {torch.float64: 1e-13, torch.float32: 3e-6, torch.float16: 2e-3}
BACK_ENDS = [
    ("torch", torch.float64),
    ("cpp", torch.float32),
    *((name, torch.float16) for name in GPU_KERNELS),
]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    flash.install()
    flash.calls.clear()
    monkeypatch.setitem(kernels.KERNELS, "cudnn", CudnnAttention())
    with flash.packages():
        yield


def make_heads(rows, dtype):
    shapes = {"query": (HEADS, 16), "key": (GROUPS, 16), "value": (GROUPS, 24)}
    return {
        name: normal((LENGTH, rows, *shape), CPU, dtype, seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def sight(kind, rows):
    """A description for the kernels, and the mask that it stands for."""
    left = 20 if "window" in kind else -1
    hidden = outside_window(LENGTH, LENGTH, left)[None, None]
    if "documents" in kind:
        starts = document_starts(
            LENGTH, *(random.Random(row).sample(range(LENGTH), 4) for row in range(rows))
        )
        spans = packing.of_documents(starts.numpy(), 1, 0, CPU).spans
        return Visibility(left, spans=spans), hidden | other_documents(starts)
    if kind == "mask":
        mask = torch.rand(rows, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.5
        mask[0, 0, 7] = True  # This query has only the sink.
        return Visibility(-1, -1, hidden=mask), mask
    return Visibility(left), hidden


def check_sinks(kernel, dtype, kind, sinks, dropout=None):
    visibility, hidden = sight(kind, rows=2)
    inputs = make_heads(2, dtype) | {"sinks": torch.tensor(sinks, dtype=dtype)}
    upstream = {"output": normal((LENGTH, 2, HEADS, 24), CPU, dtype, seed=9)}
    drops = (keyed_mask(dropout, 2, HEADS), dropout.probability) if dropout else ()

    def ours(query, key, value, sinks):
        return attention(query, key, value, Settings(SCALE, visibility, dropout), kernel, sinks)

    def dense(query, key, value, sinks):
        return dense_attention(query, key, value, hidden, SCALE, *drops, sinks=sinks)[0]

    got = with_gradients(ours, inputs, upstream)
    expected = with_gradients(dense, {name: x.double() for name, x in inputs.items()}, upstream)
    for name, want in expected.items():
        limit = TOLERANCE[dtype] * want.abs().max().item()
        assert_close(got[name].double(), want, rtol=0, atol=limit, msg=name)


@pytest.mark.parametrize("kind", ["plain", "window", "documents", "window and documents", "mask"])
@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
def test_sinks_and_all_four_gradients(kernel, dtype, kind):
    check_sinks(kernel, dtype, kind, [3.0, -1.0, 0.0, 5.0])
    assert len(flash.calls) == (2 if kernel in GPU_KERNELS and kind != "mask" else 0)


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS[:2])
def test_sinks_with_dropout(kernel, dtype):
    positions = torch.arange(LENGTH)
    check_sinks(
        kernel, dtype, "window", [3.0, -1.0, 0.0, 5.0], ScoreDropout(0.3, 5, 2, 0, 0, positions, positions)
    )


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
def test_a_sink_may_take_everything_or_nothing(kernel, dtype):
    check_sinks(kernel, dtype, "plain", [2000.0, -2000.0, 1.0, 200.0])


@pytest.mark.parametrize("kind", ["plain", "window and documents", "mask"])
@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
def test_the_largest_score_is_among_the_visible_pairs(kernel, dtype, kind):
    visibility, hidden = sight(kind, rows=2)
    query, key, value = make_heads(2, dtype).values()
    key[-1] = 3 * query[0, :, ::2]  # The largest score of all, in a pair that causality hides.
    scores = torch.einsum("qbhd,kbhd->bhqk", query.double(), key.double().repeat_interleave(2, 2)) * SCALE
    expected = scores.masked_fill(hidden, -torch.inf).amax((0, 2, 3))
    largest = torch.tensor([0.0, 0.0, 0.0, 500.0], dtype=torch.float64)
    expected[3] = 500  # An earlier micro-batch's.

    attend = partial(attention, query, key, value, Settings(SCALE, visibility), kernel)
    assert torch.equal(attend(largest=largest), attend())
    assert_close(largest, expected, rtol=1e-13 if dtype == torch.float64 else 1e-6, atol=0)


def case_of(**fields):
    return AttentionCase(dtype=torch.bfloat16, heads=4, groups=2, key_size=16, value_size=16, **fields)


@pytest.mark.parametrize(
    ("kernel", "fields"), [("cudnn", {}), ("flash", {"window": 40, "context_ranks": 2, "dropout": 0.2})]
)
def test_a_right_kernel_passes_the_proof_of_both(kernel, fields):
    case = case_of(has_sinks=True, notes_largest=True, **fields)
    assert fault(case, kernel, CPU, Workload(150, 2)) is None


class RenormalisesInBackward(TorchFlash):
    """It is right without sinks, where the saved denominator is that of the keys."""

    def differentiate(self, heads, call, attended, grad):
        return super().differentiate(heads, call, self.attend(heads, call), grad)


class ClampsItsScale(TorchFlash):
    def attend(self, heads, call):
        return super().attend(heads, call._replace(scale=min(call.scale, 1.0)))


@pytest.mark.parametrize(
    ("planted", "field", "named"),
    [
        (RenormalisesInBackward(), "has_sinks", "gradient"),
        (ClampsItsScale(), "notes_largest", "largest score"),
    ],
)
def test_the_proof_finds_a_kernel_that_is_wrong_only_there(planted, field, named, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "flash", planted)
    assert fault(case_of(), "flash", CPU, Workload(64, 1)) is None
    assert named in fault(case_of(**{field: True}), "flash", CPU, Workload(64, 1))
