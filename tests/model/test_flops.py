"""The FLOPs behind --log-throughput, against published values and the matrix products that really run."""

import pytest
import torch
from model_runs import MLA, ROPE, SWIGLU, TINY, call, make_batch, make_config, make_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from megatron.core.models.gpt._flops import flops_per_token

MIXED = {
    "num_layers": 3,
    "num_moe_experts": 8,
    "moe_layer_freq": [0, 1, 1],
    "moe_router_topk": 3,
    "moe_ffn_hidden_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "moe_kernel": "torch",
}
EQUAL_HEADS = MLA | {"v_head_dim": 12}  # On a CPU, narrower values are padded.


def test_deepseek_v2_lite():
    config = make_config(
        **SWIGLU,
        multi_latent_attention=True,
        num_layers=27,
        hidden_size=2048,
        num_attention_heads=16,
        ffn_hidden_size=10944,
        q_lora_rank=None,
        num_moe_experts=64,
        moe_layer_freq=[0] + [1] * 26,
        moe_ffn_hidden_size=1408,
        moe_shared_expert_intermediate_size=2816,
        moe_router_topk=6,
    )
    assert flops_per_token(config, 4096, 102400) == 16_386_180_096


def _in_place_product(_, left, right, **__):
    return 2 * left[0] * left[1] * right[1]


@pytest.mark.parametrize(
    ("fields", "norm_weights"),
    [
        ({"mtp_num_layers": 2}, 2 * 3 * 32),
        (SWIGLU | MIXED | {"num_query_groups": 2, "kv_channels": 12}, 0),
        (SWIGLU | MIXED | EQUAL_HEADS | {"mtp_num_layers": 1}, 4 * (16 + 12) + 3 * 32),
        (MIXED | EQUAL_HEADS | {"q_lora_rank": None, "add_bias_linear": False}, 3 * 12),
    ],
)
def test_flops_equal_the_products_run(fields, norm_weights):
    """Megatron's count has half of attention's products, some norms' weights, and no router."""
    model = make_model(make_config(**TINY | fields), **ROPE).double()  # Keeps attention out of the C++.
    batch = make_batch()
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _in_place_product})
    with counter, sdpa_kernel(SDPBackend.MATH):
        call(model, batch).sum().backward()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    routers = sum(weight.numel() for name, weight in model.named_parameters() if "router.weight" in name)
    per_token = (counter.get_total_flops() - attention / 2) / batch["tokens"].numel()
    assert flops_per_token(model.config, 16, 64) == per_token + 6 * (norm_weights - routers)
