"""A step of a model from Transformer Engine's spec, over that of the same model from the local one.

The steps alternate in one process. The model has 64 small experts a layer, where a parameter for each expert
costs the most.
"""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F

from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

ROUNDS, BATCH, SEQUENCE, VOCABULARY = 15, 8, 256, 8192
SPECS = {"local": (False, False), "grouped": (True, True), "sequential": (True, False)}


def step_of(use_transformer_engine: bool, is_grouped: bool) -> Callable[[], float]:
    """Build a model, and return a function that trains it for a step and gives the loss."""
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=256,
        num_attention_heads=8,
        num_moe_experts=64,
        moe_router_topk=8,
        moe_ffn_hidden_size=128,
        moe_grouped_gemm=is_grouped,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine)
    model = GPTModel(config, spec, VOCABULARY, SEQUENCE, position_embedding_type="rope")
    chunk = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4), [chunk])
    ids = torch.randint(VOCABULARY, (BATCH, SEQUENCE + 1), generator=torch.Generator().manual_seed(0))

    def step() -> float:
        chunk.zero_grad_buffer()
        optimizer.zero_grad()
        loss = chunk(ids[:, :-1], None, None, labels=ids[:, 1:]).mean()
        loss.backward()
        finalize_model_grads([chunk])
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    steps = {name: step_of(*choice) for name, choice in SPECS.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    losses = {name: [step()] for name, step in steps.items()}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            losses[name].append(step())
            seconds[name].append(time.perf_counter() - start)
    for name, own in seconds.items():
        ratio = median(its / local for its, local in zip(own, seconds["local"], strict=True))
        verdict = "the same" if losses[name] == losses["local"] else "OTHER"
        print(f"{name:<11}{1e3 * median(own):7.1f} ms  {ratio:.3f} x local, {verdict} losses")


if __name__ == "__main__":
    main()
