"""The fused and the plain cross-entropy against torch's own in float64."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.core._kernels import _cpp
from megatron.core._kernels.cross_entropy import cross_entropy, linear_cross_entropy
from megatron.core._parallel import comm
from support.loss_cases import TOLERANCE, assert_matches, expected_linear, expected_smoothed, make_inputs
from support.ranks import launch

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(params=["torch", "baseline", "avx2", "avx512"])
def row_kernel(request, monkeypatch, use_isa):
    if request.param == "torch":
        monkeypatch.setattr(_cpp, "unsuitable", lambda device, dtype: "switched off")
    else:
        use_isa(request.param)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("valid", "rows"), [(3, 3), (50, 64)])
def test_linear(row_kernel, dtype, valid, rows):
    hidden, weight, labels, grad = make_inputs(valid, rows, dtype)
    weight.data[valid:] = torch.nan
    loss = linear_cross_entropy(hidden, weight, labels, valid)
    assert loss.dtype == grad.dtype
    results = [loss, *torch.autograd.grad(loss, [hidden, weight], grad)]
    assert_matches(results, expected_linear(hidden, weight, labels, grad, valid), dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_large_vocabulary(row_kernel, dtype, monkeypatch):
    """On logits, since an fp32 GEMM that sums this many terms is less exact than the softmax."""
    monkeypatch.setattr("megatron.core._kernels.cross_entropy._BLOCK_ELEMENTS", 100_000)
    hidden, weight, labels, grad = make_inputs(20011, 20011, dtype)
    logits = hidden @ weight.T
    loss = cross_entropy(logits, labels)
    results = [loss, *torch.autograd.grad(loss, logits, grad)]
    assert_matches(results, expected_smoothed(logits, labels, grad, 0), dtype)


def multiply_in_float64(monkeypatch):
    """Make torch's products independent of strides, by which a BLAS may choose its order of summing."""
    monkeypatch.setattr(torch, "mm", lambda a, b, out: out.copy_(a.double() @ b.double()))
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, a, b: total.add_(a.double() @ b.double()))


@pytest.mark.parametrize(
    ("dtype", "in_cpp"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
@pytest.mark.parametrize("valid", [8192, 8189])
def test_logits_with_a_gap_between_their_rows(isa, dtype, in_cpp, valid, monkeypatch):
    monkeypatch.setattr(_cpp, "multiplies_faster", lambda *_: in_cpp)
    if not in_cpp and "avx512" in _cpp.extension().instruction_sets():  # Only AVX2 is known to repeat.
        multiply_in_float64(monkeypatch)
    hidden, weight, labels, grad = make_inputs(valid, 8192, dtype)

    def run(has_gap):
        loss = linear_cross_entropy(hidden, weight, labels, valid)
        assert loss.grad_fn.saved_tensors[-1].is_contiguous() != has_gap
        return [loss, *torch.autograd.grad(loss, [hidden, weight], grad)]

    results = run(has_gap=True)
    monkeypatch.setattr("megatron.core._kernels.cross_entropy._LINE_BYTES", 0)
    assert_close(results, run(has_gap=False), rtol=0, atol=0)
    if in_cpp:  # Torch's fp32 product is less exact over this many terms.
        assert_matches(results, expected_linear(hidden, weight, labels, grad, valid), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad_and_a_second_backward(dtype):
    hidden, weight, labels, grad = make_inputs(50, 64, dtype)
    weight.main_grad = torch.ones(weight.shape)
    loss = linear_cross_entropy(hidden, weight, labels, 50)
    loss.backward(grad, retain_graph=True)
    loss.backward(grad)
    _, d_hidden, d_weight = expected_linear(hidden, weight, labels, grad, 50)
    assert weight.grad is None
    assert_matches([hidden.grad, weight.main_grad], [2 * d_hidden, 1 + 2 * d_weight], dtype)


def test_autocast_with_a_frozen_weight():
    hidden, weight, labels, grad = make_inputs(50, 64, torch.float32)
    weight.requires_grad_(False).main_grad = torch.zeros(weight.shape)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = linear_cross_entropy(hidden, weight, labels, 50)
        loss.backward(grad)
    assert loss.dtype == torch.float32 and not weight.main_grad.any()
    assert_matches([loss, hidden.grad], expected_linear(hidden, weight, labels, grad, 50)[:2], torch.bfloat16)


def test_no_tokens(row_kernel):
    hidden, weight, labels, _ = make_inputs(50, 64, torch.float32, tokens=0)
    linear_cross_entropy(hidden, weight, labels, 50).sum().backward()
    assert_close(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_are_left_alone(row_kernel, smoothing):
    hidden, weight, labels, grad = make_inputs(50, 50, torch.float32)
    logits = (weight @ hidden.T).T
    before = logits.clone()
    loss = cross_entropy(logits, labels, label_smoothing=smoothing)
    results = [loss, *torch.autograd.grad(loss, logits, grad)]
    assert_matches(results, expected_smoothed(logits, labels, grad, smoothing), torch.float32)
    assert torch.equal(logits, before)


def test_extreme_logits(row_kernel):
    logits = torch.tensor([[1e4, -1e4, 0], [-torch.inf, 1, 2], [-1e4, -1e4, -2e4], [0, torch.nan, 0]])
    labels = torch.tensor([1, 2, 0, 0])
    expected = F.cross_entropy(logits, labels, reduction="none")
    assert_close(cross_entropy(logits, labels), expected, equal_nan=True)


def split_vocabulary():
    """Three ranks of 16 rows for 20 ids: the second is partly padding, the third wholly."""
    group = comm.world()
    first = 16 * comm.rank(group)
    mine = slice(first, first + 16)
    for dtype in (torch.float64, torch.float32):
        hidden, weight, labels, grad = make_inputs(20, 48, dtype)
        expected = expected_linear(hidden, weight, labels, grad, 20)
        loss = linear_cross_entropy(hidden, weight[mine], labels, min(max(20 - first, 0), 16), first, group)
        sums = [comm.all_reduce(g, group) for g in torch.autograd.grad(loss, [hidden, weight], grad)]
        assert_matches([loss, *sums], expected, dtype)

        logits = hidden @ weight.T
        masked = logits.masked_fill(torch.arange(48) >= 20, -torch.inf)
        assert_matches([cross_entropy(masked[:, mine], labels, first, group)], expected[:1], dtype)
        loss = cross_entropy(logits[:, mine], labels, first, group, label_smoothing=0.2)
        d_logits = comm.all_reduce(torch.autograd.grad(loss, logits, grad)[0], group)
        assert_matches([loss, d_logits], expected_smoothed(logits, labels, grad, 0.2), dtype)


def test_split_vocabulary():
    launch(3, split_vocabulary)


def test_never_reads_a_value_back():
    with FakeTensorMode():
        hidden, weight = (
            torch.empty(n, 8, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (23, 64)
        )
        labels = torch.zeros(23, dtype=torch.long, device="meta")
        smoothed = cross_entropy(hidden @ weight.T, labels, label_smoothing=0.1)
        (linear_cross_entropy(hidden, weight, labels, 50) + smoothed).sum().backward()
    assert weight.grad.shape == weight.shape


def in_chunks():
    """Two ranks, as a GPU would do it: chunks of 10, 10 and 3 tokens, of which the first is kept."""
    sys.modules[linear_cross_entropy.__module__]._chunk_tokens = lambda hidden, weight: 10
    group = comm.world()
    first = 32 * comm.rank(group)
    for dtype in (torch.float64, torch.bfloat16):
        hidden, weight, labels, grad = make_inputs(50, 64, dtype)
        rows = min(50 - first, 32)
        loss = linear_cross_entropy(hidden, weight[first : first + 32], labels, rows, first, group)
        assert loss.grad_fn.saved_tensors[-1].shape == (10, -(-rows // 8) * 8)
        sums = [comm.all_reduce(g, group) for g in torch.autograd.grad(loss, [hidden, weight], grad)]
        assert_matches([loss, *sums], expected_linear(hidden, weight, labels, grad, 50), dtype)


def test_in_chunks():
    launch(2, in_chunks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gpu_never_holds_all_logits(dtype):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            self.size = max(self.size, getattr(result, "nbytes", 0))
            return result

    hidden, weight = (
        torch.empty(n, 64, dtype=dtype, device="meta", requires_grad=True) for n in (8192, 150000)
    )
    with Largest() as largest:
        labels = torch.zeros(8192, dtype=torch.long, device="meta")
        linear_cross_entropy(hidden, weight, labels, 150000).sum().backward()
    assert 0.99 * 2**30 < largest.size <= 2**30
