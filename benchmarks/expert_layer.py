"""Time one layer's routed experts, forward and backward, on each back end that suits the device.

The back ends take turns, so that drift in the machine's speed reaches all of them alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from megatron.core._base.errors import UserError
from megatron.core._kernels._proof.choice import Request, decide_here
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._kernels.activation import Activation, quick_gelu
from megatron.core._kernels.backends import BACKENDS
from megatron.core._kernels.experts import ExpertWeights, routed_experts

SWIGLU = Activation(F.silu, gated=True)
GPT_OSS = Activation(quick_gelu, gated=True, offset=1.0, limit=7.0)
SHAPES = {  # tokens, hidden, ffn, experts, top-k
    "coarse": (2048, 256, 896, 8, 2),
    "fine": (2048, 256, 128, 64, 8),
    "sparse": (2048, 256, 128, 128, 4),
    "large": (4096, 1024, 512, 64, 8),
}


def make_step(
    shape: str, skew: float, device: torch.device, dtype: torch.dtype, like_gpt_oss: bool
) -> Callable[[str], float]:
    """Make a function that runs the layer once on a back end and returns the seconds it took."""
    count, hidden, ffn, experts, top_k = SHAPES[shape]
    generator = torch.Generator().manual_seed(0)

    def random(*size: int, std: float = 1.0) -> torch.Tensor:
        return (torch.randn(size, generator=generator) * std).to(device, dtype)

    probs, ids = (random(count, experts) + random(experts, std=skew)).float().softmax(1).topk(top_k)
    tokens, grad = random(count, hidden), random(count, hidden)
    matrices = [random(experts, 2 * ffn, hidden, std=0.02), random(experts, hidden, ffn, std=0.02)]
    if like_gpt_oss:
        matrices += random(experts, 2 * ffn), random(experts, hidden)
    activation = GPT_OSS if like_gpt_oss else SWIGLU
    for matrix in matrices:
        vars(matrix.requires_grad_())["main_grad"] = torch.zeros_like(matrix, dtype=torch.float32)

    def step(backend: str) -> float:
        x, p = tokens.detach().requires_grad_(), probs.detach().requires_grad_()
        start = time.perf_counter()
        routed_experts(x, ids, p, ExpertWeights(*matrices), activation, backend).backward(grad)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    return step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["coarse", "fine", "sparse"])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS[1:], help="default: all that can run")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--skew", type=float, default=0.0, help="spread of the experts' mean router logits")
    parser.add_argument("--gpt-oss", action="store_true", help="also time its biases and clamped activation")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args(argv)
    dtype = getattr(torch, args.dtype)
    for shape in args.shapes:
        count, hidden, ffn, experts, top_k = SHAPES[shape]
        case = ExpertsCase(
            dtype=dtype, experts=experts, hidden=hidden, ffn=ffn, topk=top_k, function="silu", gated=True
        )
        backends = []
        for backend in args.backends or BACKENDS[1:]:
            try:
                backends.append(decide_here([Request(case, backend)], args.device)[0].require())
            except UserError as error:
                if args.backends:
                    parser.error(str(error))
        steps = {"SwiGLU": make_step(shape, args.skew, args.device, dtype, like_gpt_oss=False)}
        if args.gpt_oss:
            steps["gpt_oss"] = make_step(shape, args.skew, args.device, dtype, like_gpt_oss=True)
        seconds: dict[tuple[str, str], list[float]] = {(b, kind): [] for b in backends for kind in steps}
        for _ in range(1 + args.repeats):
            for (backend, kind), times in seconds.items():
                times.append(steps[kind](backend))
        for (backend, kind), (_, *times) in seconds.items():
            median = statistics.median(times)
            rate = 18 * count * top_k * hidden * ffn / median / 1e9
            print(
                f"{shape:7} {backend:11} {kind:7} median {median * 1e3:7.1f} ms ({rate:5.0f} GFLOP/s), "
                f"best {min(times) * 1e3:7.1f} ms"
            )


if __name__ == "__main__":
    main()
