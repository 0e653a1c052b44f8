"""The experts' products by AMX and AVX-512 BF16: emulated on every CPU, and for real on one that has them."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core._base.errors import UserError
from megatron.core._kernels import _cpp
from megatron.core._kernels.activation import Activation
from support.expert_cases import FUNCTIONS, make_case

pytestmark = pytest.mark.usefixtures("poisoned_memory")
NN, NT, TN = range(3)


@pytest.fixture
def ask_for(monkeypatch):
    def ask(name):
        monkeypatch.setenv("MEGATRON_BF16_INSTRUCTIONS", name)
        _cpp.bf16_instructions.cache_clear()

    yield ask
    _cpp.bf16_instructions.cache_clear()


@pytest.fixture(params=["emulated_amx", "emulated_avx512_bf16", "amx", "avx512_bf16"])
def instructions(request, ask_for):
    if not request.param.startswith("emulated") and not _cpp.extension().can_run(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    ask_for(request.param)
    return request.param


def among_nan(matrix):
    """A view of the same values, so that a read past any of its edges shows."""
    return F.pad(matrix, (3, 3, 1, 1), value=torch.nan)[1:-1, 3:-3]


def add_product(instructions, form, total, left, right):
    stored = left.T if form == TN else left, right.T if form == NT else right
    matrices = [_cpp.strided(x) for x in (*(among_nan(x.contiguous()) for x in stored), total)]
    product = form, *matrices, *total.shape, len(right), True
    _cpp.run("multiply", product, workspace=_cpp.workspace_for("multiply"), instructions=instructions)


@pytest.mark.parametrize("form", [NN, NT, TN])
def test_whole_numbers_multiply_exactly_and_nothing_else_is_touched(instructions, form):
    generator = torch.Generator().manual_seed(0)
    for m, n, k in [(1, 1, 1), (7, 17, 3), (32, 32, 32), (33, 15, 49), (9, 290, 18), (17, 48, 515)]:
        left, right, start = (
            torch.randint(-99, 100, shape, generator=generator).float() for shape in [(m, k), (k, n), (m, n)]
        )
        for dtypes in [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]:
            framed = F.pad(start, (1, 1, 1, 1), value=0.5)
            add_product(instructions, form, framed[1:-1, 1:-1], left.to(dtypes[0]), right.to(dtypes[1]))
            assert torch.equal(framed, F.pad(start + left @ right, (1, 1, 1, 1), value=0.5))


@pytest.mark.parametrize("form", [NN, NT, TN])
def test_fp32_operands_are_rounded_as_torch_does(instructions, form):
    x = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties.
    for operands in [(x, torch.eye(40)), (torch.eye(40), x)]:
        total = torch.zeros(40, 40)
        add_product(instructions, form, total, *operands)
        assert torch.equal(total, x.bfloat16().float())


@pytest.mark.parametrize("seed", range(6))
def test_experts_of_any_shape(instructions, seed):
    pick = random.Random(seed).choice
    hidden, ffn = [(3, 17), (33, 15), (257, 20), (20, 300), (64, 32), (17, 33)][seed]
    activation = Activation(FUNCTIONS[seed % 3], gated=seed % 2 == 0)
    tokens = 400 if seed == 5 else pick([5, 50])
    case = make_case(tokens, hidden, ffn, 3, 2, activation, bias=seed % 3 > 0, dtype=torch.bfloat16)
    case.check("cpp")


def test_any_number_of_threads_gives_the_same_bits(instructions, set_threads):
    case, results = make_case(tokens=150, dtype=torch.bfloat16), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(case.run("cpp"))
    assert_close(*results, rtol=0, atol=0)


def test_nan_reaches_only_its_own_token(instructions):
    case = make_case(dtype=torch.bfloat16)
    case.ids[4] = 0
    case.leaves[0].data[4, 2] = torch.nan
    assert case.forward("cpp").isnan().any(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_bf16_experts_use_them(instructions, ask_for, dtype):
    case = make_case(dtype=dtype)
    with_them = case.forward("cpp")
    ask_for("none")
    assert torch.equal(with_them, case.forward("cpp")) == (dtype != torch.bfloat16)


@pytest.mark.parametrize(
    ("is_amd", "present", "chosen"),
    [
        (False, {"amx", "avx512_bf16"}, "amx"),
        (False, {"avx512_bf16"}, None),
        (True, {"avx512_bf16"}, "avx512_bf16"),
        (True, set(), None),
    ],
)
def test_auto_takes_the_fastest_and_none_turns_all_off(is_amd, present, chosen, ask_for, monkeypatch):
    cpu = SimpleNamespace(can_run=present.__contains__, is_amd=lambda: is_amd, has_bfloat16=lambda: present)
    monkeypatch.setattr(_cpp, "extension", lambda: cpu)
    ask_for("auto")
    assert _cpp.bf16_instructions() == chosen
    assert _cpp.multiplies_faster(torch.bfloat16, 64, 64) == (not present)
    ask_for("none")
    assert _cpp.bf16_instructions() is None and _cpp.multiplies_faster(torch.bfloat16, 64, 64)


@pytest.mark.parametrize("name", ["off", "avx2"])
def test_another_name_is_refused_with_the_choices(name, ask_for):
    ask_for(name)
    with pytest.raises(UserError, match=r"MEGATRON_BF16_INSTRUCTIONS is .* auto, none"):
        make_case(dtype=torch.bfloat16).forward("cpp")
