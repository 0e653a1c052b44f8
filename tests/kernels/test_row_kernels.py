"""The small C++ kernels, each against its plain reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from megatron.core._base import rng
from megatron.core._kernels import _cpp
from megatron.core._kernels._attention_types import Settings, Visibility
from megatron.core._kernels.activation import Activation, activate
from megatron.core._kernels.attention import attention
from megatron.core._kernels.dropout import Dropout
from megatron.core._kernels.embedding import embedding
from megatron.core._kernels.norm import NormWeights, add_and_normalize, normalize
from megatron.core._kernels.normal import normal
from megatron.core._kernels.product import add_product, affine, product
from megatron.core._kernels.rope import rotate
from megatron.core._kernels.top_k import top_k
from megatron.core.optimizer import _adamw
from megatron.core.optimizer._norms import squared_norms
from megatron.core.optimizer._rule import Batch

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Of the largest expected value.
TOLERANCE = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def rms_norm(x, gain, eps):
    return normalize(x, NormWeights(gain, None, eps))


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def both_ways(function, inputs, dtype=None):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = function(*leaves)
    grad = randn(*output.shape[::-1], dtype=inputs[0].dtype, seed=1).permute(*range(output.ndim)[::-1])
    return [output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))]


def check(function, *inputs):
    """float64 takes the reference path."""
    results, expected = both_ways(function, inputs), both_ways(function, inputs, torch.float64)
    is_ours = [
        isinstance(y.grad_fn, torch.autograd.function.BackwardCFunction) for y in (results[0], expected[0])
    ]
    assert is_ours == [True, False]
    for got, want in zip(results, expected, strict=True):
        assert got.dtype == inputs[0].dtype
        assert_close(got.double(), want, rtol=0, atol=TOLERANCE[got.dtype] * want.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_frugal_swiglu_is_swiglu_and_keeps_only_its_input(dtype):
    swiglu, x = Activation(F.silu, True), randn(5, 3, 67, dtype=dtype)[..., 1:]
    results = both_ways(lambda x: activate(x, swiglu, "torch"), [x])
    assert_close(results, both_ways(swiglu, [x]))
    result = activate(x.requires_grad_(), swiglu, "torch")
    (kept,) = result.grad_fn.saved_tensors
    assert kept.shape == x.shape


@each_dtype
def test_rms_norm(isa, dtype):
    for *rows, width in [(3,), (5, 2), (3, 7, 33), (2100, 17), (2, 4100)]:
        check(
            partial(rms_norm, eps=0.1),
            randn(*rows, width + 1, dtype=dtype)[..., 1:],
            randn(width, dtype=dtype),
        )


@each_dtype
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["sum", "norm", "both"])
@pytest.mark.parametrize("has_branch", [False, True])
def test_rms_norm_with_the_residual_sum(isa, dtype, used, has_branch):
    def run(kernel, *inputs):
        stream, branch, gain = leaves = [x.detach().requires_grad_() for x in inputs]
        weights = NormWeights(gain, None, 0.1)
        outputs = add_and_normalize(stream, branch if has_branch else None, weights, kernel)
        grads = [randn(*stream.shape, dtype=dtype, seed=i).to(stream.dtype) for i in used]
        return [*outputs, *torch.autograd.grad([outputs[i] for i in used], leaves, grads, allow_unused=True)]

    for *rows, width in [(3,), (3, 7, 33), (2100, 17)]:
        stream, branch = randn(2, *rows, width + 1, dtype=dtype)[..., 1:]
        inputs = stream, branch, randn(width, dtype=dtype)
        results, expected = run("cpp", *inputs), run("torch", *(x.double() for x in inputs))
        assert torch.equal(results[0], stream + branch if has_branch else stream)
        for got, want in zip(results, expected, strict=True):
            atol = 0 if want is None else TOLERANCE[dtype] * want.abs().max().item()
            assert_close(got, want, rtol=0, atol=atol, check_dtype=False)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_residual_that_is_not_finite_spoils_only_its_own_row(isa, special):
    stream, branch = randn(2, 5, 19)
    branch[3, 18] = special
    weights = NormWeights(randn(19), None, 1e-5)
    results = [add_and_normalize(stream, branch, weights, kernel) for kernel in ("cpp", "torch")]
    assert_close(*results, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation(isa, dtype, interleaved):
    for size, width in [(2, 2), (7, 6), (32, 32), (80, 36), (130, 130)]:
        angles = 50 * randn(9, 1, 1, width // 2).double()
        angles = torch.stack([angles, angles], -1 if interleaved else -2).flatten(3).float()

        def turn(x, angles=angles):
            return rotate(x, angles.to(torch.promote_types(x.dtype, torch.float32)), interleaved, 1.3)

        check(turn, randn(3, 9, 5, size + 2, dtype=dtype).transpose(0, 1)[:, :, ::2, 2:])


@each_dtype
def test_dropout_gives_the_bits_of_the_reference(isa, dtype):
    for shape, p in [((1,), 0.5), ((5, 3), 0.1), ((7, 2, 45), 0.9), ((300, 2, 64), 0.1)]:
        dropout = Dropout(p, -(2**62) - 5, rng.grid([2**40, 3, 7][: len(shape)], shape, "cpu"))
        inputs = [randn(*shape, dtype=dtype)]
        check(dropout, *inputs)
        assert_close(both_ways(dropout, inputs), both_ways(dropout.reference, inputs), rtol=0, atol=0)


def test_initial_weights_are_the_bits_of_the_reference(isa):
    for shape in [(1,), (13,), (3, 5, 37), (600, 64), (0, 4)]:
        origin, device = [2**33, 9, 1][: len(shape)], torch.device("cpu")
        assert torch.equal(
            normal(11, origin, shape, device), rng.normal(11, *rng.grid(origin, shape, device))
        )


def test_top_k(isa, monkeypatch):
    cases = [(randn(*shape)[:, 1:], k) for *shape, k in [(1, 2, 1), (17, 4, 3), (700, 71, 8), (5, 300, 32)]]
    expected = [scores.topk(k).indices for scores, k in cases]
    monkeypatch.setattr(torch.Tensor, "topk", None, raising=False)
    assert_close([top_k(*case) for case in cases], expected)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, 9.0])
def test_top_k_leaves_ties_nan_and_long_lists_to_torch(isa, special):
    for count, k in [(1, 2), (3, 2), (39, 2), (40, 1), (0, 33)]:
        scores = randn(20, 40)
        scores[18, 40 - count :] = special
        assert torch.equal(top_k(scores, k), scores.topk(k).indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_round_once(isa, dtype, monkeypatch, set_threads):
    """Small whole numbers make the fp32 sums exact."""
    set_threads(2)  # So that the last tiles of the tallest product are halved.
    monkeypatch.setattr(_cpp, "multiplies_faster", lambda *_: True)
    for m, n, k in [(1, 1, 1), (7, 70, 3), (400, 17, 130), (50, 300, 600), (101, 48, 259), (1700, 270, 5)]:
        left, right, start = ((3 * randn(*shape)).round() for shape in [(m, k), (k, n), (m, n)])
        exact = left @ right
        layouts = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: torch.stack([x, x], -1)[..., 0]]
        for a, b in [
            (first(left.to(dtype)), second(right.to(dtype))) for first in layouts for second in layouts
        ]:
            assert torch.equal(product(a, b), exact.to(dtype))
            assert torch.equal(affine(a[None], b.T, start[0].to(dtype))[0], (exact + start[0]).to(dtype))
            for total in (start.clone(), start.to(dtype, copy=True)):
                add_product(total, a, b)
                assert torch.equal(total, (start + exact).to(total.dtype))
    with pytest.raises(ValueError, match="times"):
        product(a, b[1:])


@each_dtype
def test_sums_of_squares(isa, dtype):
    tensors = [randn(n, dtype=dtype) for n in (0, 1, 67, 2048, 700_001)]
    tensors.append(torch.full((9,), torch.inf, dtype=dtype))
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    assert_close(squared_norms(tensors, torch.device("cpu")), expected, rtol=3e-7, atol=0)


ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1, "eps": 1e-3}


def adam_batch(weights, grads, means, squares, **step):
    return Batch([], weights, {"exp_avg": means, "exp_avg_sq": squares}, grads, **step)


@pytest.mark.parametrize("clear", [False, True])
def test_adamw(isa, clear):
    weights, grads, means, squares = ([randn(n, seed=seed) for n in (1, 37, 70001)] for seed in range(4))
    ours = [weights, grads, means, [square.abs() for square in squares]]
    exact = [[tensor.double() for tensor in kind] for kind in ours]
    _adamw.in_cpp(adam_batch(*ours, step=3, divisor=4.0, clear_gradients=clear), ADAM)
    torch._foreach_div_(exact[1], 4.0)
    _adamw.in_torch(adam_batch(*exact, step=3, divisor=1.0), ADAM)
    torch._foreach_mul_(exact[1], int(not clear))
    assert_close(ours, exact, rtol=1e-6, atol=1e-6, check_dtype=False)


def test_adamw_lets_idle_moments_reach_zero(isa):
    weight, grad, mean, square = torch.ones(4, 5)
    for step in range(1, 200):
        batch = adam_batch([weight], [grad], [mean], [square], step=step, divisor=1.0, clear_gradients=True)
        _adamw.in_cpp(batch, ADAM | {"betas": (0.6, 0.6)})
    assert not mean.any() and not square.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embedding_adds_to_main_grad(dtype):
    table, ids = randn(9, 5, dtype=dtype).requires_grad_(), torch.tensor([[3, 0, 3], [8, 3, 1]]).T
    table.main_grad, grad = torch.ones(9, 5), randn(3, 2, 5, dtype=dtype)
    rows = embedding(ids, table)
    rows.backward(grad)
    assert table.grad is None and torch.equal(rows, table[ids])
    assert_close(table.main_grad, 1 + F.one_hot(ids.flatten(), 9).T.float() @ grad.flatten(0, 1).float())


def test_the_same_bits_on_any_number_of_threads(set_threads):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(both_ways(partial(rms_norm, eps=1e-5), [randn(3000, 40), randn(40)]))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fake", "meta", "empty"])
def test_tensors_without_memory_never_reach_native_code(kind, monkeypatch):
    monkeypatch.setattr(_cpp, "run", None)
    with FakeTensorMode() if kind == "fake" else torch.device("meta" if kind == "meta" else "cpu"):
        x = torch.ones(4, 2 * (kind != "empty"), 2, 8, requires_grad=True)
        y = rotate(rms_norm(x, torch.ones(8), 1e-5), torch.ones(4, 1, 1, 8), False)
        y = Dropout(0.1, 1, rng.grid((0,) * 4, y.shape, y.device))(y)
        assert (
            torch.autograd.grad(attention(y, y, y, Settings(1.0, Visibility()), "cpp").sum(), x)[0].shape
            == x.shape
        )
        assert top_k(x.flatten(0, 2), 3).shape == (x.numel() // 8, 3)
        assert normal(1, (0,) * 4, x.shape, x.device).shape == x.shape
