"""Every back end of the routed experts against a float64 loop over experts in plain autograd."""

import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from megatron.core._base.errors import UserError
from megatron.core._kernels import _cpp
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from support.expert_cases import CPU, FUNCTIONS, SWIGLU, Case, assert_matches, choose_backend, make_case

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(params=["cpp", "grouped_mm", "torch"])
def backend(request):
    return request.param


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations(backend, function, gated):
    make_case(activation=Activation(function, gated), bias=gated).check(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit(backend, dtype):
    case = make_case(dtype=dtype)
    case.check(backend)
    assert case.forward(backend).dtype == dtype


def test_float64_and_any_callable_run_on_torch():
    make_case(hidden=7, ffn=5, dtype=torch.float64).check("torch")
    make_case(activation=Activation(torch.tanh, gated=True)).check("torch")


@pytest.mark.parametrize("seed", range(12))
def test_cpp_on_any_shape(isa, seed):
    """Sizes fall on both sides of the vector, panel, tile and depth boundaries."""
    pick = random.Random(seed).choice
    sizes = [1, 3, 15, 17, 33, 127, 130, 257, 300]
    activation = Activation(FUNCTIONS[seed % 3], gated=pick([False, True]))
    dtype = [torch.float32, torch.bfloat16, torch.float32, torch.float16][seed % 4]
    shape = pick([5, 50, 450]), pick(sizes), pick(sizes), pick([1, 3, 6]), pick([1, 2, 4])
    make_case(*shape, activation, bias=pick([False, True]), dtype=dtype).check("cpp")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_cpp_activations_over_their_whole_range(isa, function):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([0.0, 1e-20, -90, 90, -1e4, 1e4])])[:, None]
    one = torch.ones(1, 1, 1)
    ids, activation = torch.zeros(x.shape, dtype=torch.long), Activation(function, gated=False)
    case = Case(
        ids, torch.ones_like(x), [t.clone().requires_grad_() for t in (x, x * 0 + 1, one, one)], activation
    )
    for got, want in zip(case.run("cpp")[:2], case.expected(), strict=False):
        assert_close(got.double(), want, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cpp_reads_and_rounds_16_bit_numbers_as_torch_does(isa, dtype):
    """The saved first GEMM is one product for each bit pattern, subnormals, infinities and NaN included."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None].requires_grad_()
    w1 = torch.tensor([1, 1.5, 0.3, 3], dtype=dtype).view(1, 4, 1)
    ids, weights = torch.zeros(x.shape, dtype=torch.long), ExpertWeights(w1, w1.mT)
    output = routed_experts(x, ids, torch.ones(x.shape), weights, Activation(F.relu, False), "cpp")
    expected = (x.float() * w1.float().flatten()).to(dtype)
    assert_close(output.grad_fn.saved_tensors[-1], expected, rtol=0, atol=0, equal_nan=True)


def test_cpp_gives_the_same_bits_on_any_number_of_threads(set_threads):
    """One expert has more rows than a wave, so it is split."""
    case = make_case(tokens=9500, hidden=40, ffn=300, experts=4, k=2)
    case.ids[:9000, 0] = 2
    results = []
    for threads in (1, 2, 2, 7):
        set_threads(threads)
        results.append(case.run("cpp"))
    assert_matches(results[0], case.expected())
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


def test_cpp_workspace_grows_with_neither_tokens_nor_tokens_times_threads():
    def size(tokens, threads):
        return 4 * _cpp.extension().experts_workspace((tokens, 8, 64, 1024, 512, True), threads)

    assert size(1 << 20, 1) == size(1 << 12, 1) < 32 << 20
    assert size(1 << 20, 129) - size(1 << 20, 1) <= 128 << 20


@pytest.mark.parametrize("tokens", [0, 9])
def test_no_work_stays_in_the_graph_with_zero_gradients(backend, tokens):
    case = make_case(tokens=tokens)
    case.ids.fill_(-1)
    for assignments in (None, 0):
        results = case.run(backend, assignments=assignments)
        assert_close(results, [torch.zeros_like(t) for t in (case.grad, *case.leaves)], rtol=0, atol=0)


def test_an_invalid_pair_is_not_even_read(backend):
    case = make_case()
    case.ids[0] = 99
    expected = case.expected()
    case.leaves[0].data[0] = case.leaves[1].data[0] = case.grad[0] = torch.nan
    assert_matches(case.run(backend), expected)


def test_nan_reaches_the_output(backend):
    case = make_case(activation=Activation(F.relu, gated=False))
    case.ids[4] = 0
    case.leaves[0].data[4, 2] = torch.nan
    assert case.forward(backend).isnan().any(1).nonzero().tolist() == [[4]]


def test_saves_only_inputs_plan_and_first_gemm(backend):
    case = make_case()
    valid = int(((case.ids >= 0) & (case.ids < 5)).sum())
    case.check(backend, assignments=valid)
    output = case.forward(backend, assignments=valid)
    inputs = {leaf.data_ptr() for leaf in case.leaves}
    (pre,) = [t for t in output.grad_fn.saved_tensors if t.is_floating_point() and t.data_ptr() not in inputs]
    assert pre.shape in [(valid, 32), (valid + 1, 32)]


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(torch.float32, torch.float32), (torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16)],
)
def test_main_grad_accumulates_in_place(backend, dtype, grad_dtype):
    case = make_case(dtype=dtype)
    weights = case.leaves[2:]
    for weight in weights:
        weight.main_grad = torch.ones_like(weight, dtype=grad_dtype)
    buffers = [weight.main_grad for weight in weights]
    output = case.forward(backend)
    output.backward(case.grad, retain_graph=True)
    output.backward(case.grad)
    assert [weight.grad for weight in weights] == [None] * 4
    assert_matches(buffers, [1 + 2 * grad for grad in case.expected()[3:]], dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_main_grad_survives_recomputation(backend, reentrant):
    case = make_case()
    w1 = case.leaves[2]
    w1.main_grad = torch.zeros_like(w1)
    checkpoint(lambda _: case.forward(backend), case.leaves[0], use_reentrant=reentrant).backward(case.grad)
    assert w1.grad is None
    assert_matches([w1.main_grad], [case.expected()[3]])


def test_frozen_weights_get_no_gradient(backend):
    case = make_case()
    _, _, w1, w2, b1, b2 = case.leaves
    w1.requires_grad_(False).main_grad = torch.zeros_like(w1)
    b2.requires_grad_(False)
    case.forward(backend).backward(case.grad)
    assert not w1.main_grad.any() and b2.grad is None
    assert_matches([w2.grad, b1.grad], case.expected()[4:6])


def test_no_grad_and_inference_mode(backend):
    case = make_case()
    expected = case.expected()
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert_matches([case.forward(backend)], expected[:1])


def test_strided_and_unaligned_tensors(backend):
    case = make_case()
    strided = [torch.stack([leaf, leaf], -1)[..., 0] for leaf in case.leaves]
    shifted = [F.pad(leaf.flatten(), (1, 0))[1:].view_as(leaf) for leaf in case.leaves]
    replace(case, ids=case.ids.T.contiguous().T, leaves=strided, grad=case.grad.T.contiguous().T).check(
        backend
    )
    replace(case, leaves=shifted, grad=torch.ones(()).expand_as(case.grad)).check(backend)


def test_autocast(backend):
    case = make_case()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        results = case.run(backend)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * 6
    assert_matches(results, case.expected(), torch.bfloat16)


@pytest.mark.parametrize("assignments", [None, 50])
def test_the_gpu_default_never_reads_a_value_back(assignments):
    """Fake tensors raise on any host read and on any operand left on the CPU."""
    real = make_case(dtype=torch.bfloat16)
    with FakeTensorMode():
        ids, grad, *leaves = [
            torch.empty(t.shape, dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
            for t in (real.ids, real.grad, *real.leaves)
        ]
        results = Case(ids, grad, leaves, SWIGLU).run("grouped_mm", assignments=assignments)
    assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in (grad, *leaves)]


def test_auto_takes_the_cpp_where_it_can():
    assert choose_backend("auto", CPU, torch.float32, SWIGLU, 7, 5) == "cpp"
    assert choose_backend("auto", CPU, torch.float64, SWIGLU, 7, 5) == "torch"
    assert choose_backend("auto", CPU, torch.float32, Activation(torch.tanh, True), 7, 5) == "torch"


@pytest.mark.parametrize(
    ("name", "device", "dtype", "function", "reason"),
    [
        ("cpp", "meta", torch.float32, F.silu, "runs on the CPU"),
        ("cpp", "cpu", torch.float64, F.silu, "float64"),
        ("cpp", "cpu", torch.float32, torch.tanh, "knows only"),
        ("grouped_mm", "cpu", torch.bfloat16, F.silu, "multiples of 8"),
    ],
)
def test_an_unsuitable_back_end_says_why(name, device, dtype, function, reason):
    with pytest.raises(UserError, match=reason):
        choose_backend(name, torch.device(device), dtype, Activation(function, True), 8, 12)


@pytest.mark.parametrize("module", [None, SimpleNamespace(__file__="old.so", __spec__=None)])
def test_a_missing_or_outdated_extension(module, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "megatron._cpu_kernels", module)
    for cached in (_cpp.extension, _cpp.unsuitable):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    assert choose_backend("auto", CPU, torch.float32, SWIGLU, 8, 8) == "torch"
    with pytest.raises(UserError, match="pip install"):
        choose_backend("cpp", CPU, torch.float32, SWIGLU, 8, 8)


def test_wrong_shapes_never_reach_native_code():
    case = make_case()
    with pytest.raises(ValueError, match="w1 is"):
        replace(case, activation=Activation(F.silu, gated=False)).forward("cpp")
    case.leaves[2].main_grad = torch.zeros(3)
    with pytest.raises(ValueError, match="main_grad"):
        case.forward("cpp").sum().backward()
