"""`torch.compile` keeps a whole layer in one graph, and changes no result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from megatron.core._base.errors import UserError
from megatron.core._kernels._proof import choice
from megatron.core._kernels._proof.case import Workload
from megatron.core._parallel.weight_pass import Backlog
from megatron.core._step.microbatches import Microbatch
from megatron.core.activations import quick_gelu
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import checkpoint, model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, build_module

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
QUIET = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
LLAMA = {
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "normalization": "RMSNorm",
}
MOE = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.01}
CLAMPED = {
    "gated_linear_unit": True,
    "activation_func": quick_gelu,
    "glu_linear_offset": 1,
    "activation_func_clamp_value": 0.5,
}
QUANTILES = {"num_moe_experts": 4, "moe_router_load_balancing_type": "quantile_balancing"}
TRITON = {f"{name}_kernel": "triton" for name in ("norm", "rope", "activation", "dropout")}
LAYERS = {
    "dense": QUIET | LLAMA,
    "Qwen3": QUIET | LLAMA | MOE | {"num_query_groups": 2, "qk_layernorm": True, "moe_router_dtype": "fp32"},
    "defaults": MOE,
    "latent experts, quantiles": QUIET | LLAMA | QUANTILES | {"moe_latent_size": 16},
    "clamped": QUIET | MOE | CLAMPED | {"moe_shared_expert_intermediate_size": 16},
    "latent": QUIET | LLAMA | MOE | {"multi_latent_attention": True, "recompute_granularity": "selective"},
    "Triton": LLAMA
    | MOE
    | TRITON
    | {"attention_dropout": 0.0, "moe_kernel": "triton_fused", "moe_shared_expert_intermediate_size": 16},
}


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(choice, "Workload", lambda: Workload(8, 2))  # The proofs, at these tests' size.


def make_layers(settings, count=1):
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    config = kind(
        num_layers=count,
        hidden_size=32,
        num_attention_heads=4,
        ffn_hidden_size=16,
        init_method_std=0.2,
        **settings,
    )
    model_parallel_cuda_manual_seed(1)
    specs = get_gpt_decoder_block_spec(config).layer_specs
    return [build_module(spec, config=config, layer_number=number) for number, spec in enumerate(specs, 1)]


def give_main_grads(layer):
    """Views of one buffer, as `DistributedDataParallel` makes them."""
    sizes = [parameter.numel() for parameter in layer.parameters()]
    for parameter, part in zip(layer.parameters(), torch.ones(sum(sizes)).split(sizes), strict=True):
        parameter.main_grad = part.view(parameter.shape)


def passes(layer, run, count=2):
    """All forward passes come first, as in a pipeline. Returns the outputs and every gradient."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(8, 2, 32, generator=generator, requires_grad=True) for _ in range(count)]
    angles = None if layer.config.multi_latent_attention else RotaryEmbedding(8, 1.0)(8)
    outputs = [run(x, None, rotary_pos_emb=angles)[0] for x in inputs]
    for output in outputs:
        output.square().sum().backward()
    weights = {name: (p.grad, getattr(p, "main_grad", None)) for name, p in layer.named_parameters()}
    return outputs, [x.grad for x in inputs], weights


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "Qwen3" else pytest.mark.more) for name in LAYERS]
)
def test_a_layer_is_one_graph_with_the_same_results(name):
    (plain,), (layer,) = make_layers(LAYERS[name]), make_layers(LAYERS[name])
    if name != "defaults":
        give_main_grads(plain)
        give_main_grads(layer)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    assert_close(passes(layer, compiled), passes(plain, plain), rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.more
@pytest.mark.parametrize(
    "settings",
    [LAYERS["Qwen3"], QUIET | MOE | {"norm_kernel": "triton", "moe_kernel": "torch"}],
    ids=["Qwen3", "biases, and products that can be postponed"],
)
def test_inductor_adds_to_main_grad_too(settings):
    (plain,), (layer,) = make_layers(settings), make_layers(settings)
    give_main_grads(plain)
    give_main_grads(layer)
    backlog = Backlog()
    with backlog.collecting("all", fills_waits=False):
        results = passes(layer, torch.compile(layer, fullgraph=True))
    backlog.work_off("all")
    assert_close(results, passes(plain, plain), rtol=1e-4, atol=1e-4)


def test_all_layers_share_the_graph_and_report_under_their_own_numbers():
    layers, counter = make_layers(LAYERS["Qwen3"], 4), CompileCounterWithBackend("aot_eager")
    x, metrics = torch.randn(8, 2, 32, requires_grad=True), []
    compiled = [torch.compile(layer, fullgraph=True, backend=counter) for layer in copy.deepcopy(layers)]
    for stack in (layers, compiled):
        microbatch = Microbatch(first_sample=0)
        for layer in stack:
            layer(x, microbatch=microbatch)
        metrics.append(dict(microbatch.metrics))
    assert counter.frame_count == 1 and len(metrics[0]) == 4
    assert_close(metrics[1], metrics[0])


@pytest.mark.more
def test_with_dropout_too_and_only_the_sample_number_needs_a_second_graph():
    layers, counter = make_layers(LAYERS["defaults"], 3), CompileCounterWithBackend("eager")
    x = torch.randn(8, 2, 32)
    for first_sample in (2, 4, 6):
        for layer in layers:
            compiled = torch.compile(layer, fullgraph=True, backend=counter)
            outputs = [run(x, microbatch=Microbatch(first_sample))[0] for run in (compiled, layer)]
            assert_close(*outputs)
    assert counter.frame_count == 2


@pytest.mark.more
def test_recomputation_around_a_compiled_layer():
    (plain,), (layer,) = make_layers(LAYERS["defaults"]), make_layers(LAYERS["defaults"])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def ours(x, mask, **inputs):
        with Microbatch().active():
            return checkpoint(lambda x: compiled(x, mask, **inputs), False, x)

    def torchs(x, mask, **inputs):
        return torch.utils.checkpoint.checkpoint(compiled, x, mask, use_reentrant=False, **inputs)

    assert_close(passes(layer, ours), passes(plain, plain), rtol=1e-4, atol=1e-4)
    with pytest.raises(UserError, match="torch's own checkpoint"):
        passes(layer, torchs)
