"""A small MoE model in any layout, its wrapper and optimizer, and a step of training."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron.core import parallel_state
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank

VOCABULARY, LENGTH, MICROBATCHES = 29, 8, 4
ADAM = {"lr": 0.01, "weight_decay": 0.1, "adam_eps": 1e-6, "clip_grad": 0.01}


@dataclass(frozen=True)
class Run:
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sharded: bool = False
    overlap: bool = False
    bucket_size: int = 1500
    dispatcher: str = "alltoall"
    dtype: torch.dtype = torch.float64
    idle_experts: bool = False
    raises: bool = False


def make_model(run, **more):
    parallel_state.destroy_model_parallel()
    sizes = {
        "tensor_model_parallel_size": run.tp,
        "pipeline_model_parallel_size": run.pp,
        "context_parallel_size": run.cp,
        "expert_model_parallel_size": run.ep,
        "expert_tensor_parallel_size": run.etp,
    }
    if comm.world() is not None:
        parallel_state.initialize_model_parallel(**sizes)
    model_parallel_cuda_manual_seed(7)
    settings = {
        "num_layers": 2,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "ffn_hidden_size": 12,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "num_moe_experts": 4,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": run.dispatcher,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.2,
        "params_dtype": run.dtype,
        "pipeline_dtype": run.dtype,
        "bf16": run.dtype == torch.bfloat16,
        "sequence_parallel": run.tp > 1,
    }
    config = TransformerConfig(**sizes | settings | more)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False),
        32 * run.tp,  # With TP, the second rank holds nothing but padding.
        LENGTH,
        pre_process=stage == 0,
        post_process=stage == run.pp - 1,
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
        unpadded_vocab_size=VOCABULARY,
    )
    for name, buffer in model.named_buffers():
        if run.idle_experts and name.endswith("expert_bias"):
            buffer[:2] = 10
    return model


def wrap(run, net, **adam):
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=run.sharded,
        overlap_grad_reduce=run.overlap,
        overlap_param_gather=run.overlap and run.sharded,
        bucket_size=run.bucket_size,
        grad_reduce_in_fp32=True,
        check_for_nan_in_grad=run.raises,
    )
    model = DistributedDataParallel(net.config, ddp_config, net)
    config = OptimizerConfig(use_distributed_optimizer=run.sharded, log_num_zeros_in_grad=True, **ADAM | adam)
    return model, get_megatron_optimizer(config, [model])


def forward_step(texts, model):
    text = next(texts)
    positions = torch.arange(text.shape[1] - 1).expand(len(text), -1)
    batch = get_batch_on_this_cp_rank({"tokens": text[:, :-1], "labels": text[:, 1:], "positions": positions})
    output = model(batch["tokens"], batch["positions"], None, labels=batch["labels"])
    return output, lambda losses: (losses.sum(), torch.tensor(losses.numel()), losses.mean().item())


def texts_of(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (MICROBATCHES, 2, LENGTH + 1), generator=generator)


def backward(model, texts):
    own = texts[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(own),
        model=model,
        num_microbatches=len(own),
        seq_length=texts.shape[2] - 1,
        micro_batch_size=texts.shape[1],
    )


def train(model, optimizer, step):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    backward(model, texts_of(step))
    finalize_model_grads([model])
    return optimizer.step()


def plain_backward(net, step):
    """Leave a step's gradients in an unwrapped model, by autograd alone."""
    net.zero_grad()
    texts = iter(texts_of(step))
    losses = [forward_step(texts, net)[0].mean() for _ in range(MICROBATCHES)]
    (sum(losses) / MICROBATCHES).backward()


def end_the_routers_step(net):
    for layer in net.decoder.layers:
        layer.mlp.router.end_step()


def assert_part(got, whole, sharding, span, what):
    expected = sharding.local_part(whole).flatten()[span.start : span.stop]
    slack = 1e-9 * whole.abs().max().item() + 1e-30
    assert ((got.flatten() - expected).abs() <= slack).all(), what


def assert_weights(model, expected, what):
    """Compare this rank's parts with the whole tensors in `expected`."""
    for placed in placed_tensors(model.module):
        span = range(placed.tensor.numel())
        assert_part(placed.tensor, expected[placed.key], placed.sharding, span, (what, placed.key))
