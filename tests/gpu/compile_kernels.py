"""`compile_kernels.py SM [all]`: compile what a real launch would, with no GPU; print each kernel as JSON.

The product's own launch code runs on meta tensors of real sizes. Triton keeps its compiled kernels under a
hash of their source, options and compiler, so only the first run is slow.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

from megatron.core import _rng
from megatron.core._kernels._agreement import ExpertCase
from megatron.core._kernels._experts_types import ExpertWeights, Layer
from megatron.core._kernels._triton.common import FUNCTIONS
from megatron.core._kernels._triton.operations import OPERATIONS
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.backends import load_backend

SWIGLU = Activation(F.silu, gated=True)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts(hidden, ffn, count, topk, activation=SWIGLU, dtype=torch.bfloat16, bias=False):
    width = ffn * (1 + activation.gated)
    shapes = [(count, width, hidden), (count, hidden, ffn), *[(count, width), (count, hidden)] * bias]
    weights = ExpertWeights(*(meta(*shape, dtype=dtype) for shape in shapes))
    tokens = meta(8192, hidden, dtype=dtype)
    layer = Layer(tokens, meta(8192, topk, dtype=torch.float32), weights, activation)
    for backend in ("triton", "triton_fused"):
        ExpertCase(layer, meta(8192, topk, dtype=torch.long), tokens).run(load_backend(backend))


def others(dtype=torch.bfloat16, interleaved=False, turned=128, count=128, key=-(2**62)):
    dropout, rotate, sinkhorn, softmax = (kernel for kernel, _ in OPERATIONS.values())
    x = meta(4096, 2, 2048, dtype=dtype)
    dropout(x, 0.1, key, _rng.grid((0, 0, 0), x.shape, x.device))
    rotate(x.view(4096, 2, 16, 128), meta(4096, 1, 1, turned, dtype=torch.float32), interleaved, 1.0)
    for tokens in (64, 1 << 20):
        sinkhorn(meta(tokens, count, dtype=torch.float32), meta(tokens, dtype=torch.float32), 1e-3, 1)
    softmax(meta(4096, 151936, dtype=dtype))


def launch_everything(thorough):
    experts(2048, 768, 128, 8)
    others()
    if thorough:
        experts(4096, 14336, 8, 2)
        experts(2880, 1440, 3, 1, dtype=torch.float16, bias=True)
        experts(1024, 512, 64, 8, dtype=torch.float32)
        for function in FUNCTIONS:
            for gated in (False, True):
                experts(2048, 768, 128, 8, Activation(function, gated))
        others(torch.float16, interleaved=True, turned=48, count=6, key=1)
        others(torch.float32, count=512)


def describe(kernel, dtype):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output([tools.nvdisasm.path, "-c", "-ndf", file.name], text=True)
    return {
        "name": kernel.name,
        "dtype": str(dtype),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(HGMMA|HMMA|LDGSTS|UTMALDG|LDG\.E\.128)\b", code))),
    }


def main(sm, thorough=False):
    target, compiled, run = GPUTarget("cuda", int(sm), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = describe(kernel, arguments[self.__name__ == "_weight_grad"].dtype)

    triton.JITFunction.run = compile_only
    launch_everything(thorough)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
