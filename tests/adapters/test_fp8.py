"""`--fp8-format`, against a stand-in for Transformer Engine that rounds to FP8."""

from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from adapter_support import install, uninstall

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from support.ranks import launch
from support.reference import relative_error
from support.trainer import pretrain_each, run_here, words

SMALL = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 64}
SMALL |= {"num_moe_experts": 4, "moe_layer_freq": [0, 1], "hidden_dropout": 0.0, "attention_dropout": 0.0}
TENSORWISE = "--fp8-format hybrid --fp8-recipe tensorwise"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def engine():
    return import_module("transformer_engine.pytorch")


def stop_rounding():
    """The adapter's own arithmetic can then be held to fp32's tolerance."""
    install()
    engine()._Quantizer.__call__ = lambda self, x, recipe, backward=False: x.float()


def make_model(**fields):
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(**SMALL | fields)
    return GPTModel(config, get_gpt_decoder_block_spec(config, False), 64, 16)


def forward(model):
    tokens = torch.randint(64, (3, 13), generator=torch.Generator().manual_seed(0))  # No multiple of 16.
    return model(tokens, torch.arange(13).expand(3, 13), None, labels=tokens.roll(1, 1)).mean()


def gradients(model):
    model.zero_grad()
    forward(model).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def output_and_gradients(layer, x, grad, main_grad):
    """A `main_grad` starts as ones, which shows a kernel that overwrites it."""
    if main_grad:
        for parameter in layer.parameters():
            parameter.main_grad = torch.ones_like(parameter)
    x = x.clone().requires_grad_()
    output, _ = layer(x)
    (output * grad).sum().backward()
    found = {"x": x.grad, "output": output.detach()}
    for name, parameter in layer.named_parameters():
        added = parameter.main_grad - 1 if main_grad else 0
        found[name] = added if parameter.grad is None else added + parameter.grad
    return found


def _same_layer(main_grad, fields):
    stop_rounding()
    x, grad = torch.randn(2, 19, 2, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for fp8 in (None, "e4m3"):
        model_parallel_cuda_manual_seed(1)
        layer = MoELayer(TransformerConfig(**SMALL | fields, fp8=fp8, init_method_std=0.2))
        with torch.no_grad():
            for bias in (p for name, p in layer.named_parameters() if name.endswith("bias")):
                bias.copy_(grad.flatten()[: bias.numel()].view_as(bias))
            if layer.router.bias is not None:
                layer.router.bias[1] = -50  # An idle expert.
        results.append(output_and_gradients(layer, x, grad, main_grad))
    assert engine().seen.products["GroupedLinear"] == 1 + 2  # The check, then the layer.
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("main_grad", "fields"),
    [
        (True, {"moe_expert_capacity_factor": 0.6}),
        (False, {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}),
    ],
)
def test_padded_experts_compute_the_same_layer(main_grad, fields):
    launch(1, _same_layer, main_grad, fields)


def _same_layer_on_four_ranks():
    stop_rounding()
    x, grad = torch.randn(2, 18, 2, 32, generator=torch.Generator().manual_seed(dist.get_rank()))
    sizes = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 2}
    for order in ("tp-cp-ep-dp-pp", "ep-tp-cp-dp-pp"):
        parallel_state.initialize_model_parallel(**sizes, order=order)
        for dispatcher in ("alltoall", "allgather"):
            fields = sizes | {"moe_token_dispatcher_type": dispatcher, "moe_expert_capacity_factor": 0.8}
            results = []
            for fp8 in (None, "e4m3"):
                model_parallel_cuda_manual_seed(1)
                config = TransformerConfig(**SMALL | fields, fp8=fp8, init_method_std=0.2)
                results.append(output_and_gradients(MoELayer(config), x, grad, main_grad=True))
            torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
        parallel_state.destroy_model_parallel()


def test_the_dispatchers_count_each_experts_rows():
    launch(4, _same_layer_on_four_ranks)


def _each_recipe():
    install()
    plain = make_model()
    wanted = gradients(plain)
    for recipe, fp8, kind in [
        ("delayed", "hybrid", "DelayedScaling"),
        ("tensorwise", "e4m3", "Float8CurrentScaling"),
        ("blockwise", "hybrid", "Float8BlockScaling"),
        ("mxfp8", "e4m3", "MXFP8BlockScaling"),
    ]:
        model = make_model(fp8=fp8, fp8_recipe=recipe)
        forward(model).backward()  # Delayed scales start at 1.
        got = gradients(model)
        used = engine().seen.recipes[-1]
        assert (type(used).__name__, used.fp8_format.name) == (kind, fp8.upper())
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        for name in (name for name in wanted if "linear_" in name and name.endswith("weight")):
            assert 1e-2 < relative_error(got[name], wanted[name]) < 0.25, (recipe, name)


def test_each_recipe_rounds_every_linear_layer_and_keeps_the_parameters():
    launch(1, _each_recipe)


def _delayed_history(tiny_run):
    install()
    flags = "--fp8-format hybrid --fp8-margin 2 --fp8-amax-history-len 7 --fp8-amax-compute-algo max"
    run = run_here(["pretrain", *words(tiny_run, "--bf16", flags)])
    assert not run.status and "FP8 by Transformer Engine: hybrid, delayed" in run.output, run.output
    recipe, passes = engine().seen.recipes[-1], 2 + 4 * 2  # The checks, then steps x micro-batches.
    assert (recipe.margin, recipe.amax_history_len, recipe.amax_compute_algo) == (2, 7, "max")
    assert engine().seen.updates == {"forward": passes, "backward": passes}


def test_delayed_scales_move_once_for_each_micro_batch(tiny_run):
    launch(1, _delayed_history, tiny_run)


def test_parallel_layouts_and_recomputation_train_the_same_model(tiny_run):
    layouts = [
        "--tensor-model-parallel-size 2 --sequence-parallel --overlap-grad-reduce",
        f"--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --overlap-grad-reduce {FULL}",
        "--tensor-model-parallel-size 2 --num-experts 0 --moe-aux-loss-coeff 0",
    ]
    commands = [(tiny_run, "--train-iters 2", layout, fp8) for layout in layouts for fp8 in ("", TENSORWISE)]
    runs = pretrain_each(commands, ranks=2, prepare=stop_rounding)
    for plain, fp8 in zip(runs[::2], runs[1::2], strict=True):
        assert len(fp8.steps) == 2
        for column in ("lm loss", "grad norm"):
            assert fp8.column(column) == pytest.approx(plain.column(column), rel=1e-3)


def test_a_resumed_run_goes_on_bit_for_bit_and_checkpoints_serve_both_precisions(tiny_run, tmp_path):
    common, first, plain = (tiny_run, "--bf16"), tmp_path / "first", tmp_path / "plain"
    commands = [
        (*common, TENSORWISE),
        (*common, TENSORWISE, "--exit-interval 2 --save", first),
        (*common, TENSORWISE, "--load", first),
        (*common, "--load", first, "--exit-interval 3 --save", plain),
        (*common, "--fp8-format hybrid --load", plain),
    ]
    whole, _, resumed, in_bf16, delayed = pretrain_each(commands, prepare=install)
    assert resumed.column("lm loss") == whole.column("lm loss")[2:]
    mixed = in_bf16.column("lm loss") + delayed.column("lm loss")
    assert mixed == pytest.approx(resumed.column("lm loss"), rel=1e-2)


def test_delayed_scales_carry_on_after_a_resume(tiny_run, tmp_path):
    flags = tiny_run, "--bf16 --fp8-format hybrid --fp8-amax-history-len 3 --fp8-amax-compute-algo max"
    commands = [flags, (*flags, "--exit-interval 2 --save", tmp_path), (*flags, "--load", tmp_path)]
    whole, _, resumed = pretrain_each(commands, ranks=2, prepare=install)
    (narrower,) = pretrain_each(commands[2:], prepare=install)
    assert resumed.column("lm loss") == whole.column("lm loss")[2:] and "start again" in narrower.output


def _loads_megatrons_state():
    install()
    model, state = make_model(fp8="hybrid"), make_model().state_dict()
    state = {name: value + 1 for name, value in state.items()}
    scales = {name.replace("weight", "_extra_state"): torch.ones(9) for name in state if "linear_" in name}
    model.load_state_dict(scales | state)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


def test_megatrons_fp8_state_is_passed_over():
    launch(1, _loads_megatrons_state)


def _without_tokens_and_compiled():
    install()
    model_parallel_cuda_manual_seed(1)
    layer = MoELayer(TransformerConfig(**SMALL, fp8="e4m3", fp8_recipe="tensorwise"))
    nothing = Routing(torch.empty(0, 2, dtype=torch.long), torch.empty(0, 2))
    layer.experts(torch.empty(0, 32), nothing, 0).sum().backward()
    assert all(not weight.grad.any() for weight in layer.experts.parameters())

    compiled = torch.compile(layer, backend="eager")
    for call, x in enumerate(torch.randn(3, 40, 2, 32)):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert compiled(x)[0].equal(layer(x)[0])


@pytest.mark.more
def test_a_rank_may_get_no_token_and_new_routing_compiles_nothing():
    launch(1, _without_tokens_and_compiled)


def test_without_the_library_fp8_is_refused_and_hints_still_train(tiny_run):
    hints = "--transformer-impl transformer_engine --fp8-recipe custom --fp8-margin 1 --fp8-param-gather"
    commands = [(tiny_run, "--fp8-format e4m3 --hidden-dropout 2"), (tiny_run, hints)]
    refused, hinted = pretrain_each(commands, prepare=uninstall, check=False)
    assert refused.status and "2 problems" in refused.output
    assert "--fp8-format e4m3 needs transformer_engine" in refused.output
    assert not hinted.status and len(hinted.steps) == 4


def _library_refusals():
    def refused(message, **fields):
        with pytest.raises(UserError, match=message):
            make_model(fp8="e4m3", **fields)

    install(runs_on="cuda")
    refused("--fp8-format e4m3 needs a GPU")
    install()
    engine().unavailable["mxfp8"] = "Blackwell only."
    refused("--fp8-recipe mxfp8 cannot run on this GPU: Blackwell only", fp8_recipe="mxfp8")
    refused("--fp8-recipe custom is not supported", fp8_recipe="custom")
    refused("--moe-kernel torch cannot compute in --fp8-format", moe_kernel="torch")
    refused("recomputation", recompute_granularity="selective", recompute_modules=["core_attn", "mlp"])
    refused("multiples of 16 on each rank, but a weight is 24 x 32", moe_ffn_hidden_size=24)
    make_model(fp8="e4m3", recompute_granularity="selective")

    engine().Linear.fuse_wgrad_accumulation = property(lambda self: False, lambda self, value: None)
    refused("--fp8-format is wrong .* weight gradient", fp8_recipe="tensorwise")
    import_module("transformer_engine").__version__ = "2.9.0+abc"
    refused("cannot use Transformer Engine 2.9.0")
    uninstall()
    refused("--fp8-format e4m3 needs transformer_engine")


def test_building_a_model_says_why_fp8_cannot_be_used():
    launch(1, _library_refusals)
