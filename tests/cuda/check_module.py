"""The compiled module and its machine code. `make cuda-check` builds it and runs this; no GPU is needed."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from megatron import _cuda_kernels

# In the order of the enum in csrc/cuda/groups.h, with the operands that each must read transposed.
PRODUCTS = {"forward": "", "input_grad": ".tnspB", "weight_grad": ".tnspA.tnspB"}
GOOD = dict(a=16, b=16, d=16, ends=4, experts=2, rows=3, outputs=8, inputs=8, device=0, stream=0, space=128)  # noqa: C408


def cuobjdump(option):
    tools = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin")
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = ["cuobjdump", option, _cuda_kernels.__file__]
    return subprocess.check_output(command, text=True, env=environment, timeout=120)


@pytest.fixture(scope="module")
def machine_code():
    """By product: its GEMM's instructions. Each product is an object of its own, with two kernels."""
    found = {}
    for unit in cuobjdump("-sass").split("Fatbin elf code"):
        if number := re.search(r"Function : \S*fill_table\S*?ProductE(\d)", unit):
            assert "arch = sm_90a" in unit
            (gemm,) = (code for code in unit.split("Function : ") if "GemmUniversal" in code.split("\n")[0])
            found[list(PRODUCTS)[int(number[1])]] = gemm
    return found


@pytest.mark.parametrize("product", PRODUCTS)
def test_tensor_cores_read_the_right_layout_and_overlap(machine_code, product):
    code = machine_code[product]
    products = re.findall(r"HGMMA\.64x128x16\.F32\.BF16 R\d+, gdesc\[UR\d+\]([.\w]*),", code)
    assert set(products) == {PRODUCTS[product]}
    # When ptxas cannot keep them in flight, it waits after each one.
    assert 4 * code.count("WARPGROUP.DEPBAR") <= len(products)


@pytest.mark.parametrize("product", PRODUCTS)
def test_tma_moves_the_data(machine_code, product):
    for instruction in ("UTMALDG.2D ", "UTMALDG.2D.MULTICAST", "UTMASTG.2D"):
        assert instruction in machine_code[product]


def test_only_the_weight_gradient_adds_to_its_output(machine_code):
    assert {name for name, code in machine_code.items() if "FFMA" in code} == {"weight_grad"}


def test_nothing_spills(machine_code):
    kernels = re.findall(r"REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage"))
    assert kernels == [("0", "0")] * 2 * len(PRODUCTS)
    assert not re.search(r"\b(STL|LDL)\b", "".join(machine_code.values()))


def test_it_needs_and_exports_nothing_of_cuda_or_torch():
    def binutils(*command):
        return subprocess.check_output([*command, _cuda_kernels.__file__], text=True, timeout=60)

    needed = re.findall(r"NEEDED.*\[(.*)\]", binutils("readelf", "-d"))
    assert needed and not [name for name in needed if re.search("cuda|torch|c10", name)]
    assert not re.search("cutlass|cuda[A-Z]|megatron", binutils("nm", "-D", "--defined-only"))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: 24}, "aligned to 16") for name in "abd"),
        ({"a": 0}, "aligned to 16"),
        ({"ends": 2}, "aligned to 4"),
        ({"space": 64}, "aligned to 128"),
        ({"experts": 0}, "from 1 to 1024"),
        ({"experts": _cuda_kernels.MAX_EXPERTS + 1}, "from 1 to 1024"),
        ({"rows": -1}, "negative"),
        ({"inputs": 12}, "multiples of 8"),
        ({"outputs": 0}, "multiples of 8"),
    ],
)
def test_bad_arguments_never_reach_the_gpu(product, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(_cuda_kernels, product)(*(GOOD | change).values())


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_missing_device_or_driver_is_an_exception(product):
    with pytest.raises(RuntimeError, match="cudaError"):
        getattr(_cuda_kernels, product)(*(GOOD | {"device": 9999}).values())
