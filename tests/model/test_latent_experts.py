"""`--moe-latent-size`: the routed experts work between two projections."""

import pytest
import torch
import torch.nn.functional as F
from model_runs import make_config
from torch.testing import assert_close

from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from support.own_parts import TanhExperts

HIDDEN, LATENT, EXPERTS = 24, 10, 5
X = torch.randn(9, 2, HIDDEN, generator=torch.Generator().manual_seed(0))


def config_with(**fields):
    sizes = {"num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 1, "ffn_hidden_size": 16}
    return make_config(**sizes | {"num_moe_experts": EXPERTS, "moe_latent_size": LATENT} | fields)


@torch.no_grad()
def make_layer(submodules=None, **fields):
    layer = MoELayer(config_with(**fields), submodules)
    for number, parameter in enumerate(layer.parameters()):
        parameter.normal_(std=0.3, generator=torch.Generator().manual_seed(number))
    return layer


def affine(x, projection):
    return F.linear(x, projection.weight, projection.bias)


def plain_loop(layer, x, expert):
    probs = layer.router(x)[0].view(9, 2, EXPERTS, 1)
    latent = affine(x, layer.fc1_latent_proj)
    mixed = sum(probs[:, :, e] * expert(e, latent) for e in range(EXPERTS))
    shared = 0 if layer.shared_experts is None else layer.shared_experts(x)
    return affine(mixed, layer.fc2_latent_proj) + shared


def assert_equals_the_loop(layer, expert):
    x = X.clone().requires_grad_()
    leaves = [x, *layer.parameters()]
    got, wanted = (
        [y, *torch.autograd.grad(y, leaves, X)] for y in (layer(x)[0], plain_loop(layer, x, expert))
    )
    assert_close(got, wanted, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("kernel", ["cpp", "torch"])
@pytest.mark.parametrize(
    "fields", [{}, {"moe_shared_expert_intermediate_size": 12, "moe_expert_capacity_factor": 0.5}]
)
def test_the_layer_equals_a_plain_loop(kernel, fields):
    layer = make_layer(moe_kernel=kernel, **fields)
    first, second = layer.experts.linear_fc1, layer.experts.linear_fc2
    assert first.weight.shape == (EXPERTS, 16, LATENT) and layer.router.weight.shape == (EXPERTS, HIDDEN)

    def expert(e, x):
        return F.linear(F.gelu(F.linear(x, first.weight[e], first.bias[e])), second.weight[e], second.bias[e])

    assert_equals_the_loop(layer, expert)


def test_own_experts_that_know_only_the_hidden_size_get_the_latent():
    layer = make_layer(MoESubmodules(experts=TanhExperts))
    assert layer.experts.up.shape == (EXPERTS, 16, LATENT) and layer.config.hidden_size == HIDDEN
    assert_equals_the_loop(layer, layer.experts.expert)


def test_identity_projections_give_the_usual_layer():
    usual = make_layer(moe_latent_size=None, add_bias_linear=False)
    latent = make_layer(moe_latent_size=HIDDEN, add_bias_linear=False)
    identities = {f"fc{n}_latent_proj.weight": torch.eye(HIDDEN) for n in (1, 2)}
    latent.load_state_dict(usual.state_dict() | identities)
    assert torch.equal(latent(X)[0], usual(X)[0])


def test_the_flop_count_is_megatrons():
    """Its formula counts the experts at the latent width, and both projections once for each token."""
    wide, narrow = (flops_per_token(config_with(moe_latent_size=size), 16, 128) for size in (None, LATENT))
    topk, ffn = 2, 16
    assert wide - narrow == 6 * (2 * topk * ffn * (HIDDEN - LATENT) - 2 * HIDDEN * LATENT)


def test_kernels_are_proved_at_the_latent_width():
    config = config_with(
        num_moe_experts=4, expert_model_parallel_size=2, moe_token_dispatcher_type="alltoall"
    )
    cases = {type(request.case).__name__: request.case for request in _kernel_cases.of_model(config, 128)}
    assert cases["ExpertsCase"].hidden == cases["DispatchCase"].hidden == LATENT
    assert cases["LossCase"].hidden == HIDDEN


def test_the_audit_sees_a_fault_at_the_latent_width():
    layer = make_layer()
    for fault in (0, 1):
        layer.experts.record_next_pass(0)
        layer(X)[0].sum().backward()
        layer.experts.linear_fc2.bias.data += fault
        assert (layer.experts.audit() is not None) == fault
