"""gpt_oss's MoE: biases everywhere, and a gated activation with a clamp and an offset."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._kernels import _cpp
from megatron.core._kernels._proof.activated import ActivatedCase
from megatron.core._kernels._proof.case import Case, Workload
from megatron.core._kernels._proof.comparison import fault
from megatron.core._kernels._proof.padded_experts import PaddedExpertsCase
from megatron.core._kernels.activation import Activation, activate
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from megatron.core.activations import quick_gelu
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer import TransformerConfig, _kernel_cases
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._flags import validation
from support.expert_cases import CPU, make_case, plain_activation
from support.trainer import MOCK, TINY, words

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From numpy, in Triton's interpreter.
LIMIT = 0.75
GPT_OSS = Activation(quick_gelu, gated=True, offset=1.0, limit=LIMIT)
ACTIVATIONS = {
    "gpt_oss": GPT_OSS,
    "clamp": Activation(F.silu, gated=True, limit=LIMIT),
    "offset": Activation(F.silu, gated=True, offset=-0.5),
}
BACKENDS = ["cpp", "torch", "grouped_mm", "triton_grouped_mm", "triton_fused"]


def make_config(**fields):
    sizes = {"hidden_size": 24, "ffn_hidden_size": 16, "num_moe_experts": 5, "moe_router_topk": 3}
    activation = {"activation_func": quick_gelu, "gated_linear_unit": True, "glu_linear_offset": 1}
    activation["activation_func_clamp_value"] = LIMIT
    return TransformerConfig(num_layers=1, num_attention_heads=1, **sizes | activation | fields)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@torch.no_grad()
def with_noise(module):
    for number, parameter in enumerate(module.parameters()):
        parameter.normal_(std=0.3, generator=torch.Generator().manual_seed(number))
    return module


def skip_without_triton(kernel):
    if "triton" in kernel:
        pytest.importorskip("triton")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_experts_equal_a_float64_loop(backend, name):
    skip_without_triton(backend)
    make_case(tokens=11, experts=3, activation=ACTIVATIONS[name]).check(backend)


@pytest.mark.parametrize("kernel", ["torch", "triton", "avx512", "avx2", "baseline"])
def test_the_clamp_at_its_edges_and_beyond_all_range(kernel, monkeypatch):
    """As torch's own: the limit itself has a slope, an infinity is cut, and NaN is not hidden."""
    skip_without_triton(kernel)
    edges = torch.tensor([-50, -LIMIT - 1e-3, -LIMIT, 0, 0.3, LIMIT, LIMIT + 1e-3, torch.inf, torch.nan])
    x = torch.cartesian_prod(edges, edges)
    wide = x.double().requires_grad_()
    expected = plain_activation(wide, GPT_OSS)
    (slopes,) = torch.autograd.grad(expected.sum(), wide)
    if kernel in ("torch", "triton"):
        output = activate(x.requires_grad_(), GPT_OSS, kernel)
    else:
        if kernel not in _cpp.extension().instruction_sets():
            pytest.skip(f"this CPU has no {kernel}")
        monkeypatch.setattr(_cpp, "instruction_set", lambda: kernel)
        count = len(x)  # One expert for each pair, which is its first bias.
        weights = ExpertWeights(torch.zeros(count, 2, 1), torch.ones(count, 1, 1), x.requires_grad_())
        ids, ones = torch.arange(count)[:, None], torch.ones(count, 1)
        output = routed_experts(ones, ids, ones, weights, GPT_OSS, "cpp")
    is_number = ~x.isnan().any(1)
    assert_close(output.double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    (gradient,) = torch.autograd.grad(output.sum(), x)
    assert_close(gradient[is_number].double(), slopes[is_number], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kernel", ["cpp", "torch"])
def test_the_layer_equals_that_of_transformers(kernel):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_local_experts": 5, "num_experts_per_tok": 3}
    config = gpt_oss.GptOssConfig(**sizes, swiglu_limit=LIMIT, experts_implementation="eager")
    theirs, ours = with_noise(gpt_oss.GptOssMLP(config)).double(), MoELayer(make_config(moe_kernel=kernel))

    def as_ours(tensors):
        first, first_bias = tensors["experts.gate_up_proj"].mT, tensors["experts.gate_up_proj_bias"]
        return {
            "router.weight": tensors["router.weight"],
            "router.bias": tensors["router.bias"],
            "experts.linear_fc1.weight": torch.cat([first[:, ::2], first[:, 1::2]], dim=1),
            "experts.linear_fc1.bias": torch.cat([first_bias[:, ::2], first_bias[:, 1::2]], dim=1),
            "experts.linear_fc2.weight": tensors["experts.down_proj"].mT,
            "experts.linear_fc2.bias": tensors["experts.down_proj_bias"],
        }

    ours.load_state_dict(as_ours(theirs.state_dict()))
    x, wide, grad = normal(9, 2, 24).requires_grad_(), normal(9, 2, 24).double().requires_grad_(), normal(24)
    (output, _), (expected, _) = ours(x), theirs(wide)
    (output * grad).sum().backward()
    (expected * grad).sum().backward()
    got = {name: weight.grad for name, weight in ours.named_parameters()} | {"x": x.grad, "output": output}
    wanted = as_ours({name: weight.grad for name, weight in theirs.named_parameters()})
    assert_close(got, wanted | {"x": wide.grad, "output": expected}, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_dense_mlps_and_shared_experts_have_the_same_activation():
    config = make_config(params_dtype=torch.float64, moe_shared_expert_intermediate_size=8)
    dense, shared = with_noise(MLP(config)), with_noise(MoELayer(config).shared_experts)
    x = normal(7, 2, 24).double().requires_grad_()
    for mlp, output in (dense, sum(dense(x))), (shared, shared(x)):
        gate, up = F.linear(x, mlp.linear_fc1.weight, mlp.linear_fc1.bias).chunk(2, dim=-1)
        assert (gate > LIMIT).any() and (up > LIMIT).any() and (up < -LIMIT).any()
        gate, up = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
        active = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        expected = F.linear(active, mlp.linear_fc2.weight, mlp.linear_fc2.bias)
        leaves = [x, *mlp.parameters()]
        got, wanted = ([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in (output, expected))
        assert_close(got, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "kernel", ["cpp", "grouped_mm", "triton", pytest.param("triton_fused", marks=pytest.mark.more)]
)
def test_the_proof_finds_a_kernel_that_forgets_the_clamp_or_the_offset(kernel, monkeypatch):
    """The trials' values stay far below the model's own limit of 7."""
    skip_without_triton(kernel)
    config = make_config(activation_func_clamp_value=7, params_dtype=torch.bfloat16, bf16=True)
    if kernel == "triton":
        request = _kernel_cases.activation(config, ffn=16)
    else:
        request = _kernel_cases.experts(config, local_experts=4, ffn=16)
    case = Case.from_json(request.case.to_json())
    assert isinstance(case, ActivatedCase)
    assert fault(case, kernel, CPU, Workload(8, 1)) is None
    for forgotten in {"limit": None}, {"offset": 0.0}:
        with monkeypatch.context() as patch:
            plant(patch, kernel, forgotten)
            assert "is off by" in fault(case, kernel, CPU, Workload(8, 1))


def test_the_steps_between_fp8_products_pass_that_proof_too():
    case = _kernel_cases.experts(make_config(), local_experts=4, ffn=16).case
    assert fault(PaddedExpertsCase(**vars(case), multiple=16), "torch", CPU, Workload(8, 1)) is None


def plant(patch, kernel, forgotten):
    from megatron.core._kernels.backends import load_backend

    def faulty(activation):
        return dataclasses.replace(activation, **forgotten)

    if kernel == "triton":
        from megatron.core._kernels._triton import activation as kernels

        gradient = kernels.gradient
        patch.setattr(kernels, "gradient", lambda x, grad, activation: gradient(x, grad, faulty(activation)))
        return
    backend = load_backend(kernel)
    backward = backend.backward

    def wrong(layer, *others):
        return backward(layer._replace(activation=faulty(layer.activation)), *others)

    patch.setattr(backend, "backward", wrong)


def config_of(flags):
    args = validation.read(words(TINY.replace("--ffn-hidden-size 32", ""), MOCK, flags))
    return GPTConfig.from_flags(vars(validation.validate(args, validation.BuiltInModel)), 100)


def test_the_flags():
    config = config_of(f"--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value {LIMIT}")
    assert config.mlp_activation == GPT_OSS
    assert config.ffn_hidden_size == 4 * config.hidden_size  # As in Megatron.
    assert config_of(f"--swiglu --activation-func-clamp-value {LIMIT}").mlp_activation == ACTIVATIONS["clamp"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quick-geglu --swiglu", "--swiglu and --quick-geglu exclude each other"),
        ("--quick-geglu --squared-relu", "exclude each other"),
        ("--glu-linear-offset 1", "no effect, as --swiglu is not given and --quick-geglu is not given"),
        ("--squared-relu --activation-func-clamp-value 7", "would have no effect"),
        ("--swiglu --activation-func-clamp-value 0", "must be above 0"),
        ("--swiglu --activation-func-clamp-value inf", "must be finite"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        config_of(flags)


def test_a_config_without_a_gate_is_refused_too():
    with pytest.raises(UserError, match="act on a gated activation"):
        MLP(make_config(gated_linear_unit=False))
