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

from megatron.core._base import rng
from megatron.core._kernels._experts_types import ExpertWeights, Layer
from megatron.core._kernels._proof.experts import ExpertInputs
from megatron.core._kernels._triton.norm import widest
from megatron.core._kernels._triton.softmax import softmax_
from megatron.core._kernels.activation import FUNCTIONS, Activation, activate, quick_gelu
from megatron.core._kernels.dispatch import ExpertRanks, Message, new_route
from megatron.core._kernels.dropout import Dropout
from megatron.core._kernels.norm import NormWeights, add_and_normalize
from megatron.core._kernels.rope import rotate
from megatron.core._kernels.router import LOSSES, Rule, losses_and_slopes, route
from megatron.core._kernels.sinkhorn import balance

SWIGLU = Activation(F.silu, gated=True)
GPT_OSS = Activation(quick_gelu, gated=True, offset=1.0, limit=7.0)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts(hidden, ffn, count, topk, activation=SWIGLU, dtype=torch.bfloat16, bias=False):
    width = ffn * (1 + activation.gated)
    shapes = [(count, width, hidden), (count, hidden, ffn), *[(count, width), (count, hidden)] * bias]
    weights = ExpertWeights(*(meta(*shape, dtype=dtype) for shape in shapes))
    tokens = meta(8192, hidden, dtype=dtype)
    layer = Layer(tokens, meta(8192, topk, dtype=torch.float32), weights, activation)
    for backend in ("triton", "triton_fused"):
        ExpertInputs(layer, meta(8192, topk, dtype=torch.long), tokens).run(backend)


def others(dtype=torch.bfloat16, interleaved=False, turned=128, count=128, key=-(2**62)):
    x = meta(4096, 2, 2048, dtype=dtype).requires_grad_()
    Dropout(0.1, key, rng.grid((0, 0, 0), x.shape, x.device))(x, "triton")
    rotate(
        x.view(4096, 2, 16, 128), meta(4096, 1, 1, turned, dtype=torch.float32), interleaved, 1.0, "triton"
    )
    for tokens in (64, 1 << 20):
        balance(meta(tokens, count, dtype=torch.float32), 1e-3, 1, kernel="triton")
    softmax_(meta(4096, 151936, dtype=dtype))
    for activation in (SWIGLU, GPT_OSS):
        activate(x, activation, "triton").sum().backward()


def norm(width, dtype=torch.bfloat16, bias=False, branch=True):
    x, gain = meta(4096, width, dtype=dtype).requires_grad_(), meta(width, dtype=dtype)
    weights = NormWeights(gain, gain if bias else None, 1e-5, zero_centered=bias)
    total, normed = add_and_normalize(x, x if branch else None, weights, "triton")
    (total + normed).sum().backward()


def router(count, rule, dtype=torch.float32, extras=False, losses=LOSSES):
    logits = meta(4096, 2, count, dtype=dtype).requires_grad_()
    bias = meta(count, dtype=torch.float32) if extras else None
    padding = meta(8192, dtype=torch.bool) if extras else None
    _, weights, sums = route(logits, bias, padding, rule, list(losses), "triton")
    (weights.sum() + sums.sum() if losses else weights.sum()).backward()
    if losses:
        losses_and_slopes(sums, rule.topk, {LOSSES[0]: 0.01}, "triton")


def dispatcher(hidden, topk, ranks):
    ids, probs = meta(4096, topk, dtype=torch.long), meta(4096, topk, dtype=torch.float32)
    fields = (hidden, torch.bfloat16), (topk, torch.float32)
    outward, homeward, path = (
        Message(*fields, (topk, torch.int32)),
        Message(*fields),
        new_route(ids, ranks, "triton"),
    )
    path.place(6000)
    rows, weights, _ = path.unpack(outward, path.pack_tokens(outward, [meta(4096, hidden), probs, ids]), 16)
    path.pack(homeward, [rows, weights])
    path.combine(weights)


def launch_everything(thorough):
    router(128, Rule(8))
    dispatcher(2048, 8, ExpertRanks(16, 8))
    experts(2048, 768, 128, 8)
    others()
    norm(2048)
    if thorough:
        router(8, Rule(2), torch.bfloat16)
        router(3, Rule(1, pre_softmax=True), torch.float16, losses=())
        router(160, Rule(6, "softmax", True, 16.0, 8, 3, 1))
        router(256, Rule(8, "sigmoid", False, 2.5, 8, 4, 2), extras=True)
        router(1024, Rule(16, "sigmoid"), torch.bfloat16, extras=True)
        dispatcher(4096, 2, ExpertRanks(1, 8))
        dispatcher(7168, 1, ExpertRanks(4, 64, 2, False))
        dispatcher(2880, 6, ExpertRanks(5, 3, 2))
        for width in (128, 4096, 7168):
            norm(width, branch=width > 128)
            norm(width, torch.float32, bias=True)
        norm(widest(has_bias=False))
        norm(widest(has_bias=True), torch.float32, bias=True)
        experts(4096, 14336, 8, 2)
        experts(2880, 1440, 3, 1, dtype=torch.float16, bias=True)
        experts(2880, 2880, 32, 4, GPT_OSS, bias=True)
        experts(1024, 512, 64, 8, dtype=torch.float32)
        for function in FUNCTIONS.values():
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
