"""A forgotten hook in a loop of one's own is made unnecessary, or is an error."""

import pytest
import torch
from small_runs import flip_a_bit

from megatron.core import dist_checkpointing, parallel_state
from megatron.core._base.errors import UserError
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import VocabParallelEmbedding, model_parallel_cuda_manual_seed
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from support.ranks import launch
from support.trainer import pretrain

BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def layer_of(**fields):
    return MoELayer(
        TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1, num_moe_experts=4, **fields)
    )


def step_without_hooks(fp16=False):
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(1)
    layer = layer_of(**BIAS, fp16=fp16, params_dtype=torch.float16 if fp16 else torch.float32)
    chunk = DistributedDataParallel(layer.config, DistributedDataParallelConfig(), layer)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0.1, fp16=fp16, params_dtype=layer.config.params_dtype), [chunk]
    )
    chunk(torch.randn(9, 1, 16, dtype=layer.config.params_dtype))[0].sum().backward()
    try:
        optimizer.step()
    except UserError as error:
        return str(error)
    return layer.router.expert_bias.any().item()


def test_the_optimizer_refuses_gradients_that_were_not_reduced_or_scaled():
    assert all("finalize_model_grads_func" in message for message in launch(2, step_without_hooks))
    assert "grad_scale_func" in launch(1, step_without_hooks, True)[0]
    assert launch(1, step_without_hooks) == [True]


def weights_by_seed():
    found = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        found += [layer_of().router.weight.tolist() for _ in range(2)]
    model_parallel_cuda_manual_seed(1)
    return found


def wrap_with_a_seed_of_each_rank():
    parallel_state.initialize_model_parallel()
    torch.manual_seed(torch.distributed.get_rank())
    layer = layer_of()
    with pytest.raises(UserError, match="different seeds"):
        DistributedDataParallel(layer.config, DistributedDataParallelConfig(), layer)


def test_torchs_seed_counts_until_megatrons_is_set():
    ((first, next_layer, other, _, *again),) = launch(1, weights_by_seed)
    assert again == [first, next_layer] and other != first != next_layer
    launch(2, wrap_with_a_seed_of_each_rank)


def backward_in_fp16():
    layer = layer_of(moe_aux_loss_coeff=0.01)

    def backward():
        with torch.autocast("cpu", torch.float16):
            layer(torch.randn(8, 1, 16))[0].sum().backward()

    with pytest.raises(UserError, match="set_loss_scale"):
        backward()
    MoEAuxLossAutoScaler.set_loss_scale(1)
    backward()


def test_fp16_needs_the_loss_scale():
    launch(1, backward_in_fp16)


def train(layer, inputs, end_step):
    optimizer = torch.optim.SGD(layer.parameters(), 1e-6)
    for _ in range(3):
        layer(inputs)[0].sum().backward()
        optimizer.step()
        if end_step:
            layer.router.end_step()


def test_the_expert_bias_needs_end_step():
    model_parallel_cuda_manual_seed(1)
    train(layer_of(**BIAS), torch.randn(8, 1, 16), end_step=True)
    with pytest.raises(UserError, match="end_step"):
        train(layer_of(**BIAS), torch.randn(8, 1, 16), end_step=False)


@pytest.mark.parametrize("end_step", [True, False])
def test_sinkhorn_evaluates_as_it_trained(end_step):
    model_parallel_cuda_manual_seed(1)
    layer = layer_of(moe_router_load_balancing_type="sinkhorn", moe_router_topk=1, init_method_std=0.5)
    with torch.no_grad():
        layer.router.bias[0] += 8
    inputs = torch.randn(512, 1, 16, generator=torch.Generator().manual_seed(0))
    without_offsets = {
        name: value.clone() for name, value in layer.state_dict().items() if "offsets" not in name
    }
    train(layer, inputs, end_step)
    trained = layer.router(inputs)[1]
    assert (layer.eval().router(inputs)[1] == trained).all(1).float().mean() > 0.98
    layer.load_state_dict(without_offsets)
    assert layer.router(inputs)[1][:, 0].float().mean() > 0.9 > 0.4 > trained[:, 0].float().mean()


def test_loading_verifies_the_checksums(run, tmp_path):
    pretrain(run, "--save", tmp_path)
    dist_checkpointing.load({}, tmp_path / "iter_0000004")
    flip_a_bit(tmp_path, 4)
    with pytest.raises(UserError, match="does not match its checksum"):
        dist_checkpointing.load({}, tmp_path / "iter_0000004")


def table(rows):
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    module = MegatronModule(config)
    module.table = VocabParallelEmbedding(rows, 8, init_method=config.init_method, config=config)
    return module.sharded_state_dict()


def test_only_padding_may_differ_in_a_vocabulary(tmp_path):
    for rows in 250, 256:
        dist_checkpointing.save(table(rows), tmp_path / str(rows))
    assert not dist_checkpointing.load(table(256), tmp_path / "250")["table.weight"][250:].any()
    for rows in 128, 384:
        with pytest.raises(UserError, match=f"256 rows in the checkpoint and {rows} here"):
            dist_checkpointing.load(table(rows), tmp_path / "256")
