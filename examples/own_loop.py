"""`megatron.core` inside a training loop of your own: a pipelined MoE with the distributed optimizer.

    torchrun --nproc-per-node 4 examples/own_loop.py CHECKPOINT_FOLDER

Four ranks make two pipeline stages of two expert-parallel ranks; two ranks make only the stages.
"""

import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.core import dist_checkpointing, mpu, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, MICRO_BATCH, MICROBATCHES, STEPS = 64, 32, 4, 2, 20


def build_model(experts_split: int) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_moe_experts=8,
        moe_aux_loss_coeff=0.01,
        pipeline_model_parallel_size=2,
        expert_model_parallel_size=experts_split,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config),
        VOCABULARY,
        LENGTH,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
    )
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    return DistributedDataParallel(config, ddp_config, model)


def counting_batches(device: torch.device) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(mpu.get_data_parallel_rank())
    for _ in range(STEPS * MICROBATCHES):
        starts = torch.randint(VOCABULARY, (MICRO_BATCH, 1), generator=generator)
        yield ((starts + torch.arange(LENGTH + 1)) % VOCABULARY).to(device)


def forward_step(batches: Iterator[Tensor], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    text = next(batches)
    positions = torch.arange(LENGTH, device=text.device).expand(MICRO_BATCH, -1)
    output = model(text[:, :-1], positions, None, labels=text[:, 1:])
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    torch.cuda.set_device(device.index if device.type == "cuda" else -1)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=5))
    experts_split = dist.get_world_size() // 2
    mpu.initialize_model_parallel(pipeline_model_parallel_size=2, expert_model_parallel_size=experts_split)
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    model = build_model(experts_split)
    batches = counting_batches(device)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, use_distributed_optimizer=True), [model])
    for step in range(1, STEPS + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        _, grad_norm, _ = optimizer.step()
        if reports and mpu.get_data_parallel_rank() == 0:
            print(f"step {step}: loss {reports[-1]['loss']:.3f}, gradient norm {grad_norm:.2f}", flush=True)
    state = {"model": model.sharded_state_dict(), "optimizer": optimizer.sharded_state_dict()}
    dist_checkpointing.save(state, sys.argv[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
