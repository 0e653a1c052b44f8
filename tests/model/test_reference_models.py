"""Whole models against Megatron's activations, losses and gradients, alone and in parallel."""

import pytest
import torch
from model_runs import (
    assert_same,
    call,
    make_config,
    make_model,
    run_layouts,
    size_of,
    stack_experts,
    with_prefix,
)

from support.reference import cases, load_case, relative_error

BATCH = ("tokens", "labels", "position_ids", "loss_mask")
LAYOUTS = [
    "tp2",
    "tp2-sp",
    "cp2",
    "pp2",
    "dp2-ep2-allgather",
    "dp2-ep2-alltoall",
    "dp2-etp2-alltoall",
    "tp2-sp-cp2-ep4-etp1-alltoall-full",
]


def expected_metrics(case):
    metrics = {(f"mtp_{depth} loss", 0): loss for depth, loss in enumerate(case.get("mtp_losses", []), 1)}
    for name, losses in case.get("moe_losses", {}).items():
        metrics |= {(name, layer): loss for layer, loss in enumerate(losses, 1) if loss}
    return metrics


@pytest.mark.parametrize("name", cases("gpt"))
def test_one_process_gives_megatrons_numbers(name):
    case, tensors = load_case("gpt", name)
    model = make_model(make_config(**case["config"]), **case["model"])
    model.load_state_dict(with_prefix(tensors, "state.") | dict.fromkeys(case["non_tensor_state_keys"]))
    seen = {}
    for index, layer in enumerate(model.decoder.layers):
        layer.register_forward_hook(lambda _, __, out, key=f"hidden.{index}": seen.update({key: out[0]}))
    for path in with_prefix(tensors, "routing_map."):
        model.get_submodule(path).register_forward_hook(
            lambda _, __, out, key=f"routing_map.{path}": seen.update({key: out[1]})
        )
    seen["logits"], seen["token_loss"] = call(model, tensors, with_labels=False), call(model, tensors)
    loss = (seen["token_loss"] * tensors["loss_mask"]).sum() / tensors["loss_mask"].sum()
    loss.backward()

    expected = {
        key: t for key, t in tensors.items() if key.startswith(("hidden", "routing", "logits", "token_"))
    }
    assert_same(seen, expected, 2e-5)
    assert loss.item() == pytest.approx(case["loss"], rel=2e-5)
    grads = {key: parameter.grad for key, parameter in model.named_parameters()}
    assert_same(grads, stack_experts(with_prefix(tensors, "grad.")), 1e-4)
    if "mtp_losses" in case:
        assert [loss.item() for loss in model.mtp.losses.values()] == pytest.approx(case["mtp_losses"], 2e-5)
    if "eval_logits" in tensors:
        assert relative_error(call(model.eval(), tensors, with_labels=False), tensors["eval_logits"]) < 2e-5


def job(name, layout):
    case, tensors = load_case("gpt", name)
    placement = {"num_layers_in_first_pipeline_stage": 1} if "pp2" in layout else {}
    return {
        "fields": case["config"] | placement,
        "arguments": case["model"],
        "batches": [{key: tensors[key] for key in BATCH}] * size_of("dp", layout),
        "state": with_prefix(tensors, "state."),
    }


@pytest.fixture(scope="module")
def parallel_results():
    return run_layouts({layout: {name: job(name, layout) for name in cases("gpt")} for layout in LAYOUTS})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parallel_layouts_give_megatrons_numbers(layout, parallel_results):
    for name, got in parallel_results[layout].items():
        case, tensors = load_case("gpt", name)
        loss = got["loss"] / size_of("dp", layout) / tensors["loss_mask"].sum().item()
        assert loss == pytest.approx(case["loss"], rel=2e-5), name
        assert_same(got["grads"], stack_experts(with_prefix(tensors, "grad.")), 1e-4)
        metrics = {key[:2]: value.item() for key, value in got["metrics"].items() if "sinkhorn" not in key[0]}
        assert metrics == pytest.approx(expected_metrics(case), rel=2e-5), name


def test_other_megatron_names_load():
    """Transformer Engine's fused norms and grouped experts, and the earlier name of the MTP layer."""
    case, tensors = load_case("gpt", "mla_mtp")
    state = with_prefix(tensors, "state.")
    renamed = {}
    for key, value in state.items():
        key = key.replace("mtp_model_layer", "transformer_layer")
        key = key.replace("q_layernorm.", "linear_q_up_proj.layer_norm_")
        key = key.replace("kv_layernorm.", "linear_kv_up_proj.layer_norm_")
        key = key.replace("0.pre_mlp_layernorm.", "0.mlp.linear_fc1.layer_norm_")
        if "local_experts" in key:
            start, rest = key.split("local_experts.")
            key = f"{start}{rest[2:]}{rest[0]}"
        renamed[key] = value
    model = make_model(make_config(**case["config"]), **case["model"])
    model.load_state_dict(renamed)
    torch.testing.assert_close(dict(model.state_dict()), stack_experts(state), rtol=0, atol=0)
