"""What RL trainers do around a model: add a head, and load it after its optimizer is built."""

import pytest
import torch

from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from support.ranks import launch


def new_model(**settings):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "num_moe_experts": 4}
    config = TransformerConfig(**sizes, moe_grouped_gemm=True, add_bias_linear=False, **settings)
    return GPTModel(config, get_gpt_decoder_block_spec(config, True), 32, 8)


def wrapped(model):
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)


def add_a_head():
    mpu.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    model = new_model(tensor_model_parallel_size=2)
    torch.manual_seed(torch.distributed.get_rank())  # As if nobody had seeded it.
    model.output_layer = head = torch.nn.Linear(16, 1)
    drawn = head.weight.tolist(), head.bias.tolist()
    wrapped(model)
    return drawn, (head.weight.tolist(), head.bias.tolist())


def test_a_new_head_starts_equal_on_all_ranks():
    drawn, kept = zip(*launch(4, add_a_head), strict=True)
    assert drawn[0] != drawn[1] and all(head == drawn[0] for head in kept)


@pytest.mark.parametrize("method", ["state_dict", "sharded_state_dict"])
def test_weights_loaded_after_the_optimizer_was_built_are_those_it_saves(method):
    model = new_model(bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, bf16=True), [wrapped(model)])
    for weight in model.state_dict().values():
        weight.fill_(0.5)
    states = getattr(optimizer, method)()["state"].values()
    masters = [state["fp32_param"].data for state in states]
    assert masters and all((master == 0.5).all() for master in masters)
