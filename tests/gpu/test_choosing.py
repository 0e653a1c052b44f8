"""What `--moe-kernel` lets run."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

from megatron.core._errors import RunError, UserError
from megatron.core._kernels import _triton, backends
from megatron.core._kernels._experts_torch import GroupedMmGemms
from megatron.core._kernels._triton import operations, rope
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.rope import rotate
from support.expert_cases import CPU, SWIGLU, make_case
from support.trainer import MOCK, MOE, TINY, pretrain_each

pytestmark = [pytest.mark.usefixtures("first_use"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_auto_takes_no_kernel_that_has_not_met_a_gpu():
    assert (
        backends.choose_backend("auto", torch.device("cuda"), torch.bfloat16, SWIGLU, 64, 64) == "grouped_mm"
    )
    for backend in ("auto", "cpp", "grouped_mm", "torch"):
        assert backends.triton_kernel(backend, "RoPE", torch.empty(0)) is None


@pytest.mark.parametrize(
    "fault",
    [
        lambda total, product: total.copy_(product),
        lambda total, product: total.add_(product * 1.02),
        lambda total, product: total.add_(product)[0].fill_(torch.nan),
    ],
    ids=["overwrites", "is 2% off", "spoils an empty expert"],
)
def test_a_wrong_gemm_stops_the_run(monkeypatch, fault):
    def weight_grad(self, total, grad, rows, ends):
        fault(total, F.grouped_mm(grad.T, rows, offs=ends))

    monkeypatch.setattr(GroupedMmGemms, "weight_grad", weight_grad)
    with pytest.raises(RunError, match=r"triton_grouped_mm is wrong on this machine.*gradient of w1"):
        make_case(dtype=torch.bfloat16).forward("triton_grouped_mm")


def test_a_wrong_rotation_stops_the_run(monkeypatch):
    launch = rope._launch
    monkeypatch.setattr(rope, "_launch", lambda *inputs: launch(*inputs[:-1], abs(inputs[-1])))
    with pytest.raises(RunError, match="gradient of RoPE is off"):
        rotate(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 2), False, 1.0, "triton")


def test_the_check_runs_once_and_unseen():
    case, state = make_case(activation=Activation(F.relu, False), dtype=torch.bfloat16), torch.get_rng_state()
    output = checkpoint(lambda _: case.forward("triton_grouped_mm"), case.leaves[0], use_reentrant=False)
    assert_close(torch.autograd.grad(output, case.leaves, case.grad), case.run("triton_grouped_mm")[1:])
    assert backends.check_experts.cache_info().misses == 1
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.float16):
        make_case().forward("triton_grouped_mm")
        backends.triton_kernel("triton", "RoPE", torch.empty(0))
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unsuitable_back_end_says_why(monkeypatch):
    with pytest.raises(UserError, match="knows only the activations"):
        backends.choose_backend("triton", CPU, torch.float32, Activation(torch.tanh, True), 8, 8)
    with pytest.raises(UserError, match=r"for Sinkhorn, it does not take torch\.float64"):
        backends.triton_kernel("triton", "Sinkhorn", torch.empty(0, dtype=torch.float64))
    monkeypatch.setattr(_triton, "INTERPRETED", False)
    with pytest.raises(UserError, match="triton_fused cannot be used: it runs on a GPU, not on cpu"):
        make_case().forward("triton_fused")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith(_triton.__name__)]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(UserError, match="pip install triton"):
        make_case().forward("triton")
    with pytest.raises(UserError, match="pip install triton"):
        backends.triton_kernel("triton", "dropout", torch.empty(0))


def count_calls():
    def announced(name, kernel):
        return lambda *inputs: print(f"<{name}>") or kernel(*inputs)

    for name, (kernel, compare) in operations.OPERATIONS.items():
        operations.OPERATIONS[name] = announced(name, kernel), compare


def test_the_flag_reaches_every_kernel_and_changes_no_result():
    flags = f"""
        {TINY} {MOCK} {MOE} --num-layers 1 --train-iters 2 --seq-length 4 --global-batch-size 2 --swiglu
        --position-embedding-type rope --moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0
    """
    ours, plain = pretrain_each([[flags, "--moe-kernel triton_grouped_mm"], [flags]], prepare=count_calls)
    for name in operations.OPERATIONS:
        assert f"<{name}>" in ours.output and f"<{name}>" not in plain.output
    assert "experts: triton_grouped_mm" in ours.output
    assert_close(ours.column("lm loss"), plain.column("lm loss"), rtol=1e-5, atol=0)
    assert_close(ours.column("grad norm"), plain.column("grad norm"), rtol=0, atol=1.1e-3)  # As printed.
