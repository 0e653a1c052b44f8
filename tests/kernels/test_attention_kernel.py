"""The C++ attention against the float64 reference, which stores every score."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core import _rng
from megatron.core._kernels.attention import attention, reference_attention
from megatron.core._kernels.dropout import Dropout

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Of the largest value in any expected result, as the scores' gradient is a difference that can cancel.
TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass
class Case:
    leaves: list
    grad: torch.Tensor
    hidden: torch.Tensor | None = None
    dropout: Dropout | None = None

    def run(self, function=attention, dtype=None):
        leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in self.leaves]
        output = function(*leaves, self.hidden, leaves[0].shape[3] ** -0.5, self.dropout)
        assert function is not attention or "Cpp" in output.grad_fn.name()
        return [output, *torch.autograd.grad(output, leaves, self.grad.to(output.dtype))]

    def check(self):
        expected = self.run(reference_attention, torch.float64)
        limit = TOLERANCE[self.grad.dtype] * max(want.abs().max().item() for want in expected)
        for got, want in zip(self.run(), expected, strict=True):
            assert got.dtype == self.grad.dtype
            assert_close(got.double(), want, rtol=0, atol=limit)


def make_case(
    batch=2, groups=2, sharers=2, queries=70, keys=70, size=20, value_size=20, dtype=torch.float32, p=0.0
):
    """The tensors lie as in a model: [s, b, heads, d], and the values with gaps."""
    generator = torch.Generator().manual_seed(queries + size)

    def normal(length, heads, width):
        return torch.randn(length, batch, heads, width, generator=generator).to(dtype).permute(1, 2, 0, 3)

    heads = groups * sharers
    leaves = [
        normal(queries, heads, size),
        normal(keys, groups, size),
        normal(keys, groups, value_size + 3)[..., 3:],
    ]
    dropout = Dropout(p, -77, _rng.grid((5, 2, 1000, 3), (batch, heads, queries, keys), "cpu")) if p else None
    return Case(leaves, normal(queries, heads, value_size), dropout=dropout)


def random_mask(*shape, share):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < share


@pytest.mark.parametrize("seed", range(24))
def test_any_shape(isa, seed):
    """Sizes fall on both sides of the vector and block boundaries; keys may be more or fewer than queries."""
    pick = random.Random(seed).choice
    sizes, queries = [1, 5, 16, 31, 32, 80, 130], pick([1, 7, 33, 64, 65, 200])
    keys = max(1, queries + pick([0, 0, 0, 1, 97, -5]))
    dtype = [torch.float32, torch.bfloat16, torch.float32, torch.float16][seed % 4]
    heads = pick([1, 3]), pick([1, 2, 6]), pick([1, 3])
    case = make_case(*heads, queries, keys, pick(sizes), pick(sizes), dtype, pick([0, 0.3]))
    if seed % 3 == 0:
        case.hidden = random_mask(pick([1, heads[0]]), 1, queries, keys, share=0.6)
    case.check()


def test_masks_that_hide_whole_blocks_and_whole_rows(isa):
    case = make_case(queries=300, keys=300)
    document = torch.stack([torch.arange(300) // 110, torch.arange(300) // 250])[:, None]
    case.hidden = (document[..., None] != document[..., None, :]) | torch.ones(300, 300).triu(1).bool()
    case.hidden[0, 0, 128:200] = True
    case.check()
    assert not case.run()[0][0, :, 128:200].any()


def test_it_agrees_with_torch():
    case = make_case()

    def torchs(query, key, value, *_):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    assert_close(case.run(), case.run(torchs))


def test_huge_scores_pick_one_key(isa):
    case = make_case(queries=200, keys=200)
    case.leaves[0] *= 1e12
    output, *gradients = case.run()
    assert_close(output, case.run(reference_attention)[0])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_nan_in_a_key_reaches_the_later_queries_only(isa):
    case = make_case()
    case.leaves[1][1, 0, 40, 3] = torch.nan
    expected = torch.zeros(2, 4, 70, dtype=torch.bool)
    expected[1, :2, 40:] = True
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


def test_dropout_saves_no_scores():
    case = make_case(size=4, value_size=4, p=0.1)
    leaves = [leaf.requires_grad_() for leaf in case.leaves]
    output = attention(*leaves, None, 0.5, case.dropout)
    saved = output.grad_fn.saved_tensors
    assert max(tensor.numel() for tensor in saved if tensor is not None) == leaves[0].numel()


def test_mismatched_shapes_never_reach_native_code():
    query, key, value = make_case().leaves
    for arguments in [(key[..., 1:], value, None), (key, value, random_mask(2, 1, 70, 9, share=0.5))]:
        with pytest.raises(RuntimeError):
            attention(query, *arguments, 1.0, None)
