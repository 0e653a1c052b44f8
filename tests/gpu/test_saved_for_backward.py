"""What an MoE layer keeps for backward on a GPU, at real sizes. Meta tensors take a GPU's branches."""

import pytest
import torch
import torch.nn.functional as F

from megatron.core._kernels.linear import wide_linear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

META = torch.device("meta")
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "perform_initialization": False}
SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}


@pytest.fixture(params=["auto", "grouped_mm"])
def backend(request, monkeypatch):
    """Triton's launch code runs, and only the kernels do not."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *arguments, **keywords: None)
    return request.param


@pytest.mark.parametrize(
    ("hidden", "ffn", "count", "topk", "router"),
    [(4096, 14336, 8, 2, None), (2048, 1024, 64, 8, None), (2048, 768, 128, 8, "fp32")],
    ids=["Mixtral", "OLMoE", "Qwen3-30B-A3B"],
)
def test_a_layer_saves_its_input_and_the_first_product(backend, hidden, ffn, count, topk, router):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=4,
        num_moe_experts=count,
        moe_ffn_hidden_size=ffn,
        moe_router_topk=topk,
        moe_router_dtype=router,
        moe_aux_loss_coeff=0.01,
        moe_kernel=backend,
        **BF16,
        **SWIGLU,
    )
    with META:
        layer, x = MoELayer(config), torch.empty(8192, 1, hidden, dtype=torch.bfloat16, requires_grad=True)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.untyped_storage()) or t, lambda t: t):
        layer(x)
    saved -= {parameter.untyped_storage() for parameter in layer.parameters()}
    assert 1 <= sum(s.nbytes() for s in saved) / 8192 / (2 * hidden + 4 * topk * ffn) < 1.15


def test_a_wide_router_has_the_gradients_of_a_cast():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, grad = (
        torch.randn(s, generator=generator) for s in [(5, 2, 8), (3, 8), (3,), (5, 2, 3)]
    )
    leaves = [t.requires_grad_() for t in (x.bfloat16(), weight, bias)]
    got, want = wide_linear(*leaves, torch.float32), F.linear(leaves[0].float(), weight, bias)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, grad)] for y in (got, want)))
