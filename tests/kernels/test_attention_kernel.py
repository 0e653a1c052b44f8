"""Attention in C++ and in blocks of plain torch, against float64 with every score stored."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core._kernels import _cpp
from megatron.core._kernels._attention_types import ScoreDropout, Settings, Visibility
from megatron.core._kernels.attention import attention, attention_and_log_sum_exp
from megatron.core._parallel import packing
from support.attention_cases import (
    dense_attention,
    document_starts,
    keyed_mask,
    other_documents,
    outside_window,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Of the largest value in any expected result, as the scores' gradient is a difference that can cancel.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CPU = torch.device("cpu")


@dataclass
class Case:
    leaves: list
    grad: torch.Tensor
    hidden: torch.Tensor | None = None
    dropout: ScoreDropout | None = None
    starts: torch.Tensor | None = None
    window: tuple[int, int] = (-1, -1)

    @property
    def scale(self):
        return self.leaves[0].shape[3] ** -0.5

    def settings(self):
        spans = None if self.starts is None else packing.of_documents(self.starts.numpy(), 1, 0, CPU).spans
        left, right = self.window
        return Settings(
            self.scale,
            Visibility(left, 0 if self.hidden is None else right, spans, self.hidden),
            self.dropout,
        )

    def dense(self, query, key, value):
        left, right = self.window
        hidden = outside_window(len(query), len(key), left, 0 if self.hidden is None else right)
        if self.hidden is not None:
            hidden = hidden | self.hidden
        if self.starts is not None:
            hidden = hidden | other_documents(self.starts)
        if self.dropout is None:
            return dense_attention(query, key, value, hidden, self.scale)
        dropped = keyed_mask(self.dropout, *query.shape[1:3])
        return dense_attention(query, key, value, hidden, self.scale, dropped, self.dropout.probability)

    def differentiate(self, function, dtype=None):
        """The output, the three gradients, and the log-sum-exp."""
        leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in self.leaves]
        output, log_sums = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, self.grad.to(output.dtype)), log_sums]

    def run(self, kernel="cpp"):
        def attend(*heads):
            output, log_sums = attention_and_log_sum_exp(*heads, self.settings(), kernel)
            assert output.grad_fn.kernel == kernel
            return output, log_sums

        return self.differentiate(attend)

    def check(self, kernel="cpp"):
        *expected, expected_sums = self.differentiate(self.dense, torch.float64)
        *results, log_sums = self.run(kernel)
        limit = TOLERANCE[self.grad.dtype] * max(want.abs().max().item() for want in expected)
        for got, want in zip(results, expected, strict=True):
            assert got.dtype == self.grad.dtype
            assert_close(got.double(), want, rtol=0, atol=limit)
        assert_close(log_sums.double(), expected_sums, rtol=1e-5, atol=1e-5)


def make_case(
    batch=2, groups=2, sharers=2, queries=70, keys=70, size=20, value_size=20, dtype=torch.float32, p=0.0
):
    """The values lie as in a model: with gaps."""
    generator = torch.Generator().manual_seed(queries + size)

    def normal(length, heads, width):
        return torch.randn(length, batch, heads, width, generator=generator).to(dtype)

    heads = groups * sharers
    leaves = [
        normal(queries, heads, size),
        normal(keys, groups, size),
        normal(keys, groups, value_size + 3)[..., 3:],
    ]
    dropout = (
        ScoreDropout(p, -77, 5, 2, 0, torch.arange(queries) + 1000, torch.arange(keys) + 3) if p else None
    )
    return Case(leaves, normal(queries, heads, value_size), dropout=dropout)


def random_mask(*shape, share):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < share


def random_case(seed, dtypes):
    """Sizes fall on both sides of the vector and block boundaries; keys may be more or fewer than queries."""
    chance = random.Random(seed)
    pick = chance.choice
    sizes, queries = [1, 5, 16, 31, 32, 80, 130], pick([1, 7, 33, 64, 65, 200, 300])
    keys = queries if seed % 3 == 1 else max(1, queries + pick([0, 0, 0, 1, 97, -5]))
    heads = pick([1, 3]), pick([1, 2, 6]), pick([1, 3])
    case = make_case(*heads, queries, keys, pick(sizes), pick(sizes), dtypes[seed % 4], pick([0, 0.3]))
    case.window = pick([-1, -1, 0, 5, 100]), pick([-1, 0, 9])
    if seed % 3 == 0:
        case.hidden = random_mask(pick([1, heads[0]]), 1, queries, keys, share=0.6)
    if seed % 3 == 1:
        cuts = [chance.choices(range(keys), k=pick([0, 1, 3, 40])) for _ in range(heads[0])]
        case.starts = document_starts(keys, *cuts)
    return case


@pytest.mark.parametrize("seed", range(36))
def test_any_shape(isa, seed):
    random_case(seed, [torch.float32, torch.bfloat16, torch.float32, torch.float16]).check()


@pytest.mark.parametrize("seed", range(36))
def test_any_shape_in_plain_torch(seed):
    random_case(seed, [torch.float64, torch.bfloat16, torch.float32, torch.float64]).check("torch")


def test_masks_that_hide_whole_blocks_and_whole_rows(isa):
    case = make_case(queries=300, keys=300)
    case.hidden = other_documents(document_starts(300, [110, 220], [250]))
    case.hidden[0, 0, 128:200] = True
    for kernel in "cpp", "torch":
        case.check(kernel)
        assert not case.run(kernel)[0][128:200, 0].any()


def test_documents_give_the_same_bits_as_their_mask(isa):
    described, masked = (make_case(queries=300, keys=300, p=0.1) for _ in range(2))
    described.starts = document_starts(300, [1, 110, 220], [250, 299])
    masked.hidden = other_documents(described.starts)
    assert_close(described.run(), masked.run(), rtol=0, atol=0)


def test_blocks_of_other_documents_are_never_read(isa):
    """A weight of zero would not stop a NaN."""
    case = make_case(queries=320, keys=320)
    case.starts = document_starts(320, [128], [128])
    case.leaves[2][:128] = torch.nan
    output, *gradients, _ = case.run()
    assert all(x[128:].isfinite().all() for x in (output, *gradients))


def test_it_agrees_with_torch():
    def torchs(*heads):
        by_row = [x.permute(1, 2, 0, 3) for x in heads]
        output = F.scaled_dot_product_attention(*by_row, is_causal=True, enable_gqa=True)
        return output.permute(2, 0, 1, 3), None

    case = make_case()
    assert_close(case.run()[:4], case.differentiate(torchs)[:4])


@pytest.mark.parametrize("masked", [False, True])
def test_the_torch_kernel_without_a_log_sum_exp(masked):
    case = make_case(dtype=torch.float64)
    case.hidden = random_mask(2, 1, 70, 70, share=0.95) if masked else None
    results = case.differentiate(lambda *heads: (attention(*heads, case.settings(), "torch"), None))
    assert_close(results[:4], case.differentiate(case.dense)[:4])


def test_huge_scores_pick_one_key(isa):
    case = make_case(queries=200, keys=200)
    case.leaves[0] *= 1e12
    output, *gradients, _ = case.run()
    assert_close(output, case.dense(*case.leaves)[0])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_nan_in_a_key_reaches_the_later_queries_only(isa):
    case = make_case()
    case.leaves[1][40, 1, 0, 3] = torch.nan
    expected = torch.zeros(70, 2, 4, dtype=torch.bool)
    expected[40:, 1, :2] = True
    assert torch.equal(case.run()[0].isnan().any(-1), expected)


def test_the_same_bits_on_any_number_of_threads(set_threads):
    case, results = make_case(batch=1, groups=1, queries=300, keys=300, p=0.1), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(case.run())
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_no_strides_are_assumed():
    case = make_case()
    case.leaves = [leaf.mT.contiguous().mT for leaf in case.leaves]
    case.grad = torch.ones(()).expand_as(case.grad)
    case.hidden = random_mask(70, share=0.5).expand(2, 1, 70, 70)
    case.check()


@pytest.mark.parametrize("kernel", ["cpp", "torch"])
def test_dropout_saves_no_scores(kernel):
    case = make_case(size=4, value_size=4, p=0.1)
    leaves = [leaf.requires_grad_() for leaf in case.leaves]
    output = attention(*leaves, case.settings(), kernel)
    saved = output.grad_fn.saved_tensors
    assert max(tensor.numel() for tensor in saved if tensor is not None) == leaves[0].numel()


def test_mismatched_shapes_never_reach_native_code(monkeypatch):
    monkeypatch.setattr(_cpp, "run", None)
    query, key, value = make_case().leaves
    three_rows = packing.of_documents(document_starts(70, [], [], []).numpy(), 1, 0, CPU).spans
    wrong = [
        (key[..., 1:], value, Visibility()),
        (key, value[1:], Visibility()),
        (key, value, Visibility(hidden=random_mask(2, 1, 70, 9, share=0.5))),
        (key, value, Visibility(hidden=random_mask(3, 1, 70, 70, share=0.5))),
        (key, value, Visibility(spans=three_rows)),
    ]
    for keys, values, visibility in wrong:
        with pytest.raises(ValueError):
            attention(query, keys, values, Settings(1.0, visibility), "cpp")
