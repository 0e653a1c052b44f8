"""Faults for the experts' kernels. Each function plants its own in the process that calls it."""

import ctypes
import os
import time

from megatron.core._kernels._experts_torch import GroupedMmGemms, TorchExperts
from megatron.core._kernels.backends import load_backend

OTHER_MACHINE = "PLANTED_ON_THIS_MACHINE"
"""An environment variable, which the processes for proofs inherit from their rank."""


def replace_forward(kernel, function):
    """`function` gets the layer and the true output, and returns the one to use."""
    backend = load_backend(kernel)

    def forward(layer, *arguments):
        output, saved = TorchExperts.forward(backend, layer, *arguments)
        return function(layer, output), saved

    backend.forward = forward


def _slightly_wrong(layer, output):
    return output * 1.03


def _crash(layer, output):
    ctypes.string_at(0)


def _hang(layer, output):
    time.sleep(3600)


def _without_a_compiler(layer, output):
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def wrong_crashing_and_hanging():
    """The best three candidates on a Hopper card with no CUDA module."""
    replace_forward("triton_fused", _slightly_wrong)
    replace_forward("triton", _crash)
    replace_forward("triton_grouped_mm", _hang)


def wrong():
    replace_forward("triton_fused", _slightly_wrong)


def wrong_on_the_other_machine():
    if os.environ.get(OTHER_MACHINE):
        wrong()


def no_compiler():
    for kernel in ("triton_fused", "triton", "triton_grouped_mm"):
        replace_forward(kernel, _without_a_compiler)


def wrong_grouped_mm():
    forward = GroupedMmGemms.forward
    GroupedMmGemms.forward = lambda *arguments: forward(*arguments) * 1.03
