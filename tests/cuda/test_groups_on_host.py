"""The CUDA back end with everything real but CUTLASS: its Python, and the C++ that makes each expert's GEMM.

In CUTLASS's place, torch multiplies whatever lies at the addresses and strides that it would have been given.
"""

import contextlib
import ctypes
import os
import random
import shlex
import subprocess
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core._base.errors import UserError
from megatron.core._kernels import _experts_cuda
from megatron.core._kernels._experts_torch import TorchExperts
from megatron.core._kernels._proof import experts as trials
from megatron.core._kernels._proof.comparison import disagreement
from megatron.core._kernels.activation import Activation
from support.expert_cases import choose_backend, trial_inputs
from support.reference import ROOT

PRODUCTS = "forward", "input_grad", "weight_grad"
FIELDS = "m", "n", "k", "a", "b", "d", "a_stride", "b_stride", "d_stride", "a_k_major", "b_k_major", "adds"
SIZES = [[0, 1, 127, 128, 129], [3, 0, 0, 5, 0], [0, 0, 0], [0, 70, 0], [9]]
SWIGLU = Activation(F.silu, True)


@pytest.fixture(scope="module")
def describe(tmp_path_factory):
    library = tmp_path_factory.mktemp("groups") / "groups.so"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-shared", "-fPIC"]
    source = ROOT / "tests/cuda/host_groups.cpp"
    subprocess.run([*compiler, f"-I{ROOT}/csrc/cuda", source, "-o", library], check=True, timeout=120)
    function = ctypes.CDLL(str(library)).describe

    def describe(product, *operands):
        groups = []
        for expert in range(operands[4]):
            out = (ctypes.c_int64 * len(FIELDS))()
            function(PRODUCTS.index(product), (ctypes.c_int64 * 8)(*operands), expert, out)
            groups.append(SimpleNamespace(**dict(zip(FIELDS, out, strict=True))))
        return groups

    return describe


def matrix_at(address, rows, columns, stride, dtype):
    assert address % 16 == 0 and stride * dtype.itemsize % 16 == 0 and columns <= stride, "TMA would refuse"
    memory = (ctypes.c_char * (((rows - 1) * stride + columns) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (stride, 1))


def multiply(g):
    def operand(address, size, stride, k_major):
        if k_major:
            return matrix_at(address, size, g.k, stride, torch.bfloat16).float()
        return matrix_at(address, g.k, size, stride, torch.bfloat16).float().T

    if g.m and g.n:  # Otherwise the scheduler has no tile for the group.
        assert g.k > 0, "a TMA descriptor cannot have an extent of 0"
        product = operand(g.a, g.m, g.a_stride, g.a_k_major) @ operand(g.b, g.n, g.b_stride, g.b_k_major).T
        d = matrix_at(g.d, g.m, g.n, g.d_stride, torch.float32 if g.adds else torch.bfloat16)
        d.copy_(d + product if g.adds else product)


@pytest.fixture
def gemms(describe, monkeypatch):
    def kernel(product):
        def run(a, b, d, ends, experts, rows, outputs, inputs, device, stream, workspace, /):
            assert stream == 77 and workspace
            for group in describe(product, a, b, d, ends, experts, rows, outputs, inputs):
                multiply(group)

        return run

    native = SimpleNamespace(MAX_EXPERTS=8, WORKSPACE_BYTES=128, **{name: kernel(name) for name in PRODUCTS})
    monkeypatch.setattr(_experts_cuda, "_native", lambda: native)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=77))
    return _experts_cuda.CudaGemms()


def whole_numbers(generator, *shape, dtype=torch.bfloat16, offset=0):
    """Their products are exact. The tensor starts `offset` elements into its buffer."""
    values = torch.randint(-1, 2, (torch.Size(shape).numel() + offset,), generator=generator)
    return values.to(dtype)[offset:].view(shape)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    ("offset", "sum_dtype"), [(0, torch.float32), (1, torch.float32), (0, torch.bfloat16)]
)
def test_the_three_products_are_exact(gemms, sizes, offset, sum_dtype):
    generator, ends = torch.Generator().manual_seed(0), torch.tensor(sizes).cumsum(0).int()
    x, dy = (whole_numbers(generator, sum(sizes) + 2, width) for width in (24, 40))
    x[-2:], dy[-2:] = torch.nan, torch.nan
    w = whole_numbers(generator, len(sizes), 40, 24, offset=offset)
    total = whole_numbers(generator, *w.shape, dtype=sum_dtype, offset=offset)
    before = total.clone()
    y, dx = gemms.forward(x, w, ends), gemms.input_grad(dy, w, ends)
    gemms.weight_grad(total, dy, x, ends)
    for e, (start, end) in enumerate(pairwise([0, *accumulate(sizes)])):
        rows, grads = x[start:end].float(), dy[start:end].float()
        assert_close(y[start:end].float(), rows @ w[e].float().T, rtol=0, atol=0)
        assert_close(dx[start:end].float(), grads @ w[e].float(), rtol=0, atol=0)
        assert_close(total[e].float(), before[e] + grads.T @ rows, rtol=0, atol=0)


def test_a_whole_layer_with_biases(gemms, monkeypatch):
    case = trial_inputs(SIZES[0])
    monkeypatch.setattr(trials, "load_backend", lambda name: TorchExperts(gemms))
    assert disagreement(case.run("cuda"), case.expected(), torch.bfloat16) is None


@pytest.mark.parametrize("product", PRODUCTS)
def test_offsets_beyond_32_bits(describe, product):
    out, inputs, first = 57344, 40960, 2**20 + 1
    ends = torch.tensor([7, first, first + 5], dtype=torch.int32)
    last = describe(product, 0, 2**50, 2**51, ends.data_ptr(), 3, first + 6, out, inputs)[-1]
    x, y, w = first * inputs * 2, first * out * 2, 2 * out * inputs * 2
    wanted = {"forward": (x, w, y), "input_grad": (y, w, x), "weight_grad": (y, x, 2 * w)}[product]
    assert min(wanted) > 2**32
    assert (last.a, last.b - 2**50, last.d - 2**51) == wanted


@pytest.mark.parametrize("product", PRODUCTS)
def test_wrong_offsets_stay_inside_the_tensors(describe, product):
    draw = random.Random(0)
    for _ in range(50):
        ends = torch.tensor([draw.choice([-(2**31), 2**31 - 1, *range(-3, 14)]) for _ in range(4)]).int()
        for g in describe(product, 0, 0, 0, ends.data_ptr(), 4, 10, 8, 8):
            first, count = g.a // 16, g.k if product == "weight_grad" else g.m
            assert 0 <= first <= first + count <= 10


def test_too_many_experts(gemms):
    x, w = torch.zeros(1, 8).bfloat16(), torch.zeros(9, 8, 8).bfloat16()
    with pytest.raises(UserError, match="up to 8 experts on a rank, not 9"):
        gemms.forward(x, w, torch.zeros(9, dtype=torch.int32))


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "hidden", "reason"),
    [
        ("cpu", None, torch.bfloat16, 64, "Hopper GPUs, not on cpu"),
        ("cuda", (8, 0), torch.bfloat16, 64, "Hopper GPUs, not on sm_80"),
        ("cuda", (10, 0), torch.bfloat16, 64, "Hopper GPUs, not on sm_100"),
        ("cuda", (9, 0), torch.float16, 64, "does not take torch.float16"),
        ("cuda", (9, 0), torch.bfloat16, 60, "multiples of 8"),
    ],
)
def test_an_unsuitable_layer_is_refused(gemms, monkeypatch, device, capability, dtype, hidden, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "some card")
    with pytest.raises(UserError, match=f"--moe-kernel cuda cannot be used: .*{reason}"):
        choose_backend("cuda", torch.device(device), dtype, SWIGLU, hidden, 64)
