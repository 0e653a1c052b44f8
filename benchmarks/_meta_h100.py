"""Makes the meta device pass for an H100: the library takes a GPU's branches, and nothing is launched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime.jit import KernelInterface

from benchmarks._operations import Recorder
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._kernels import _experts_cuda, _triton
from megatron.core._kernels._proof import choice, prover
from megatron.core._kernels._triton import tiles

META, _GPU = torch.device("meta"), torch.device("cuda")
SETUPS = {"cuda": "Triton and the CUDA module", "triton": "Triton", "fallback": "torch alone"}
_IN_PLACE = {"_softmax": [0]}
"""By Triton kernel, the arguments that it both reads and writes."""


@contextmanager
def h100(setup: str, recorder: Recorder) -> Iterator[dict[str, str]]:
    """Let `auto` choose as if every proof passed. Yield its choices by operation, as they are made."""
    chosen: dict[str, str] = {}
    stand_ins: list[tuple[Any, str, Any]] = [
        (hardware, "capability", lambda device: (9, 0)),
        (hardware, "card", lambda device: "H100"),
        (tiles, "table", lambda device: tiles.HOPPER),
        (prover, "prove", lambda jobs, device, workload: [prover.Outcome(None)] * len(jobs)),
        (choice, "_decided", {}),
        (choice, "decide_here", partial(_decide, choice.decide_here, chosen)),
        (KernelInterface, "__getitem__", lambda kernel, grid: partial(_launch_triton, recorder, kernel)),
        (_experts_cuda, "_native", _cuda_module if setup == "cuda" else _missing),
        (_experts_cuda, "_run", partial(_launch_cutlass, recorder)),
        (F, "rms_norm", partial(_rms_norm, recorder)),
    ]
    if setup == "fallback":
        stand_ins.append((_triton, "unsuitable", _missing))
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(patch.object(owner, name, stand_in))
        yield chosen


def _decide(
    decide: Callable[..., list[choice.Decision]],
    chosen: dict[str, str],
    requests: Sequence[choice.Request],
    device: torch.device,
) -> list[choice.Decision]:
    decisions = decide(requests, _GPU)
    for decision in decisions:
        chosen[decision.request.case.operation] = decision.require()
    return decisions


def _missing(*_: Any) -> None:
    raise UserError("it is not installed")


def _cuda_module() -> SimpleNamespace:
    return SimpleNamespace(forward="forward", input_grad="input_grad", weight_grad="weight_grad")


def _launch_cutlass(recorder: Recorder, name: str, *arguments: Any) -> None:
    recorder.add_launch(name, "CUTLASS", [value for value in arguments if isinstance(value, Tensor)])


def _launch_triton(recorder: Recorder, kernel: Any, *arguments: Any, **keywords: Any) -> None:
    name = kernel.fn.__name__
    values = [*arguments, *keywords.values(), *(arguments[index] for index in _IN_PLACE.get(name, []))]
    recorder.add_launch(name, "Triton", [value for value in values if isinstance(value, Tensor)])


def _rms_norm(recorder: Recorder, x: Tensor, shape: Any, gain: Tensor, eps: float) -> Tensor:
    return _FusedNorm.apply(x.contiguous(), gain, recorder)


class _FusedNorm(torch.autograd.Function):
    """On a GPU torch's RMSNorm is one operation each way, on contiguous tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, recorder: Recorder) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.recorder, normed = recorder, torch.empty_like(x)
        recorder.add_launch("_fused_rms_norm", "torch", [x, gain, normed])
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        d_x, d_gain = torch.empty_like(x), torch.empty_like(gain)
        ctx.recorder.add_launch(
            "_fused_rms_norm_backward", "torch", [grad.contiguous(), x, gain, d_x, d_gain]
        )
        return d_x, d_gain, None
