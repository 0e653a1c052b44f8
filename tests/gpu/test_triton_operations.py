"""The Triton kernels other than the experts' and the router's, interpreted, each against its torch form."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytest.importorskip("triton")

from megatron.core._base import rng
from megatron.core._kernels._triton import sinkhorn, softmax
from megatron.core._kernels.activation import FUNCTIONS, Activation, activate
from megatron.core._kernels.cross_entropy import linear_cross_entropy
from megatron.core._kernels.dropout import Dropout
from megatron.core._kernels.norm import NormWeights, add_and_normalize
from megatron.core._kernels.rope import rotate
from megatron.core._kernels.sinkhorn import balance
from support.loss_cases import assert_matches, expected_linear, make_inputs

pytestmark = [
    pytest.mark.usefixtures("nan_buffers"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # From numpy, about lanes that are masked.
]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, normal(*y.shape).to(y.dtype))[0]


@pytest.mark.parametrize(
    ("key", "probability", "dtype"),
    [
        (rng.derive_key("a"), 0.1, torch.float32),
        (-(2**63), 0.5, torch.bfloat16),
        (2**63 - 1, 0.9, torch.float16),
        (-1, 0.3, torch.float32),
    ],
)
def test_dropout_has_the_masks_of_the_keyed_hash(key, probability, dtype):
    samples, positions = torch.tensor([[2**33], [5]]), torch.tensor([7, 0, 90]).view(3, 1, 1)
    coordinates = samples, positions, torch.arange(515) + 3
    dropout, x = (
        Dropout(probability, key, coordinates),
        (normal(2, 3, 515).abs() + 1).to(dtype).transpose(0, 1),
    )
    results = with_gradient(lambda x: dropout(x, "triton"), x)
    assert torch.equal(results[0] == 0, rng.bernoulli(probability, key, *coordinates))
    assert_close(results, with_gradient(dropout, x))


@pytest.mark.parametrize(
    ("heads", "channels", "turned", "interleaved", "dtype"),
    [
        (33, 16, 16, False, torch.float32),
        (1, 23, 12, True, torch.float32),
        (3, 80, 20, False, torch.bfloat16),
    ],
)
def test_rope(heads, channels, turned, interleaved, dtype):
    x = normal(2, 2, heads, 2, channels).to(dtype)[..., 1, :]
    by_pair = 1000 * normal(2, 1, 1, turned // 2)
    angles = torch.stack([by_pair, by_pair], dim=-1 if interleaved else -2).flatten(-2)
    results = with_gradient(lambda x: rotate(x, angles, interleaved, 1.5, "triton"), x)
    expected = with_gradient(lambda x: rotate(x, angles.double(), interleaved, 1.5), x.double())
    assert_matches(results, expected, dtype)


@pytest.mark.parametrize("used", ["both results", "the sum", "the norm"])
@pytest.mark.parametrize(
    ("width", "has_bias", "zero_centered", "dtype", "gain_dtype"),
    [
        (1, False, False, torch.float32, torch.float32),
        (37, True, True, torch.float32, torch.float32),
        (130, False, True, torch.bfloat16, torch.bfloat16),
        (16, True, False, torch.float32, torch.float16),
    ],
)
def test_a_residual_sum_and_its_norm(used, width, has_bias, zero_centered, dtype, gain_dtype):
    stream, branch = (
        (normal(2, 5, width) + 3).to(dtype).transpose(0, 1),
        normal(5, 2, width).flip(0).to(dtype),
    )
    gain, bias = normal(width).to(gain_dtype), normal(width).cos().to(gain_dtype)

    def fused(stream, branch, gain, bias=None):
        return add_and_normalize(stream, branch, NormWeights(gain, bias, 0.5, zero_centered), "triton")

    def plain(stream, branch, gain, bias=None):
        total, factor = stream + branch, gain + zero_centered
        if bias is None:
            return total, F.rms_norm(total, [width], factor, 0.5)
        return total, F.layer_norm(total, [width], factor, bias, 0.5)

    def results(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        total, normed = function(*leaves)
        outputs = {"both results": [total, normed], "the sum": [total], "the norm": [normed]}[used]
        objective = sum((output * normal(5, 2, width)).sum() for output in outputs)
        return [total, normed, *torch.autograd.grad(objective, leaves, materialize_grads=True)]

    inputs = [stream, branch, gain, bias][: 3 + has_bias]
    assert_matches(results(fused, inputs), results(plain, [x.double() for x in inputs]), gain_dtype)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_dense_activation(name, gated):
    x, activation = 3 * normal(3, 2, 70).transpose(0, 1), Activation(FUNCTIONS[name], gated)
    results = with_gradient(lambda x: activate(x, activation, "triton"), x)
    assert_matches(results, with_gradient(activation, x.double()), torch.float32)


def test_no_tokens():
    x, nowhere = torch.empty(0, 2, 3, 8), torch.arange(0).view(0, 1, 1)
    assert rotate(x, torch.empty(0, 1, 1, 8), False, 1.0, "triton").shape == x.shape
    assert Dropout(0.5, 1, (nowhere, torch.arange(8)))(x[:, 0], "triton").shape == (0, 3, 8)
    assert balance(torch.empty(0, 4), 1e-3, 5, None, "triton").rounds == 0


@pytest.mark.parametrize("shared_out", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "scale", "tol", "limit"),
    [(70, 100, 1, 0.05, 6), (37, 5, 4, 0, 3), (1, 1, 1, 1e-3, 2), (9, 4, 1e30, 1e-3, 2)],
)
def test_sinkhorn(monkeypatch, shared_out, tokens, experts, scale, tol, limit):
    """With 100 experts a program takes 32 tokens at a time. Those of the second are all padding."""
    monkeypatch.setattr(sinkhorn, "_ONE_PROGRAM", 0 if shared_out else 1 << 20)
    monkeypatch.setattr(sinkhorn, "_PROGRAMS", 2)
    logits = scale * (normal(tokens, experts) + normal(experts))
    padding = torch.arange(tokens) // 32 == 1
    got, want = (balance(logits, tol, limit, padding, backend) for backend in ("triton", "torch"))
    assert got.rounds == want.rounds and (tokens != 70 or 1 < want.rounds < limit)
    assert_close((got.scores, got.residual), (want.scores, want.residual))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss(dtype):
    hidden, weight, labels, grad = make_inputs(50, 64, dtype, tokens=5)
    loss = linear_cross_entropy(hidden, weight, labels, 50, kernel="triton")
    results = [loss, *torch.autograd.grad(loss, [hidden, weight], grad)]
    assert_matches(results, expected_linear(hidden, weight, labels, grad, 50), dtype)


def test_softmax_of_long_and_extreme_rows():
    logits = 5 * normal(4, 20011)
    logits[1, -1], logits[2, :9000], logits[3] = 1e4, -torch.inf, -torch.inf
    expected = logits.double().softmax(1).nan_to_num(), logits.double().logsumexp(1)
    peak, total = softmax.softmax_(logits).unbind(1)
    assert peak.isfinite().all()
    assert_close((logits.double(), (peak + total.log()).double()), expected, rtol=1e-5, atol=1e-12)
