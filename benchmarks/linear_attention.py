"""Time one Gated DeltaNet layer, forward and backward in fp32 on the CPU, against that of transformers.

The two take turns in one process, so that drift in the machine's speed reaches both alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer import TransformerConfig

SHAPES = {  # hidden, key heads, value heads, head size, sequence, rows
    "32": (256, 4, 8, 32, 256, 4),
    "64": (256, 4, 8, 64, 512, 4),
    "128": (512, 4, 8, 128, 512, 2),
}


def seconds_of(layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    start = time.perf_counter()
    layer(x.detach().requires_grad_()).backward(x)
    return time.perf_counter() - start


def compare(shape: str, repeats: int) -> str:
    hidden, key_heads, value_heads, head_size, length, rows = SHAPES[shape]
    sizes: dict[str, Any] = {
        "hidden_size": hidden,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
    }
    linear: dict[str, Any] = {"experimental_attention_variant": "gdn", "linear_attention_freq": [1]}
    torch.manual_seed(0)
    ours = GatedDeltaNet(TransformerConfig(num_layers=1, num_attention_heads=1, **linear, **sizes))
    theirs = Qwen3NextGatedDeltaNet(Qwen3NextConfig(**sizes), layer_idx=0)
    tokens = torch.randn(length, rows, hidden)
    by_row = tokens.transpose(0, 1).contiguous()
    _, *rounds = [
        (seconds_of(lambda x: ours(x)[0], tokens), seconds_of(theirs, by_row)) for _ in range(1 + repeats)
    ]
    own, peer = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = [their_time / our_time for our_time, their_time in rounds]
    return (
        f"heads of {shape}: {own:.0f} ms, transformers {peer:.0f} ms: "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="by head size")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args(argv)
    for shape in args.shapes:
        print(compare(shape, args.repeats), flush=True)


if __name__ == "__main__":
    main()
