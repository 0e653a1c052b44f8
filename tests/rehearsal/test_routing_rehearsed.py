"""Where Triton is missing, torch routes and dispatches, and the order of atomics still changes no bit."""

import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from support import rehearsal
from support.rehearsal import atomics

RANKS = 3


def results_of_a_layer(dispatcher, seed):
    atomics.seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=1,
        num_moe_experts=12,
        moe_router_topk=6,
        moe_aux_loss_coeff=0.1,
        moe_z_loss_coeff=0.1,
        moe_expert_capacity_factor=1.0,
        expert_model_parallel_size=RANKS,
        moe_token_dispatcher_type=dispatcher,
        router_kernel="torch",
        moe_kernel="torch",
    )
    generator = torch.Generator("cuda").manual_seed(torch.distributed.get_rank())
    layer, x = MoELayer(config), torch.randn(20, 2, 16, generator=generator, device="cuda").requires_grad_()
    output, _ = layer(x)
    gradients = torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])
    assert output.is_cuda and all(gradient.any() for gradient in gradients)
    return output, gradients, layer.router.losses


def compare_two_orders():
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
    for dispatcher in ("alltoall", "allgather"):
        first, second = (results_of_a_layer(dispatcher, seed) for seed in (1, 2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_both_dispatchers_repeat_in_plain_torch():
    rehearsal.launch(RANKS, compare_two_orders)
