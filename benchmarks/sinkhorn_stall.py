"""Time an MoE layer on logits that stall Megatron's Sinkhorn loop, in turn with healthy ones.

Only the layer's forward and backward passes are timed: the rest of a training step would hide a slow router.
Exits non-zero if any kind of logits takes over 1.2 times as long as healthy ones.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron.core._base import hardware
from megatron.core._step.microbatches import Microbatch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

HIDDEN, LIMIT = 256, 1.2
SHAPES = {"8 experts": (4096, 8, 2, 896), "64 experts": (2048, 64, 8, 128)}  # tokens, experts, top-k, ffn


@dataclass(frozen=True)
class Recipe:
    """Describes Gaussian logits, and what is added to them."""

    scale: float = 1
    offset: float = 0
    spread: float = 0
    first_expert: float = 0
    first_token: float = 0

    def logits(self, tokens: int, experts: int) -> torch.Tensor:
        logits = self.scale * torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0))
        logits += self.offset + torch.linspace(-self.spread, self.spread, experts)
        logits[:, 0] += self.first_expert
        logits[0] += self.first_token
        return logits


RECIPES = {
    "healthy": Recipe(),
    "one expert -7": Recipe(first_expert=-7),
    "one token -25": Recipe(first_token=-25),
    "all -12": Recipe(offset=-12),
    "std 2, experts +-5": Recipe(scale=2, spread=5),
    "std 5, experts +-15": Recipe(scale=5, spread=15),
    "std 3, all +80": Recipe(scale=3, offset=80),
    "std 30": Recipe(scale=30),
}


def make_layer(experts: int, topk: int, ffn: int) -> MoELayer:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        num_moe_experts=experts,
        moe_ffn_hidden_size=ffn,
        moe_router_topk=topk,
        moe_router_load_balancing_type="sinkhorn",
    )
    return MoELayer(config)


def step(layer: MoELayer, x: torch.Tensor, logits: torch.Tensor) -> tuple[float, int]:
    """Time a step in which the router's product comes to `logits`, and count its Sinkhorn rounds."""
    gating = type(layer.router).gating
    layer.router.gating = lambda x: (own := gating(layer.router, x)) - own.detach() + logits[:, None]
    layer.zero_grad()
    microbatch = Microbatch()
    start = time.perf_counter()
    with microbatch.active():
        layer(x.detach().requires_grad_())[0].backward(x)
    torch.get_device_module(x.device).synchronize()
    return time.perf_counter() - start, int(microbatch.metrics["sinkhorn_rounds", 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    device = hardware.accelerator()
    worst = 0.0
    for shape, (tokens, experts, topk, ffn) in SHAPES.items():
        layer = make_layer(experts, topk, ffn)
        x = torch.randn(tokens, 1, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)
        logits = {name: recipe.logits(tokens, experts).to(device) for name, recipe in RECIPES.items()}
        _, *turns = [{name: step(layer, x, z) for name, z in logits.items()} for _ in range(1 + repeats)]
        for name in RECIPES:
            seconds = statistics.median(turn[name][0] for turn in turns)
            ratio = statistics.median(turn[name][0] / turn["healthy"][0] for turn in turns)
            worst = max(worst, ratio)
            print(f"{shape:11} {name:20} {turns[0][name][1]:2d} rounds {seconds * 1e3:7.1f} ms {ratio:5.2f}x")
    if worst > LIMIT:
        sys.exit(f"The slowest logits take {worst:.2f} times as long as healthy ones; the limit is {LIMIT}.")


if __name__ == "__main__":
    main()
