"""mbridge, as published, with transformers as the oracle.

A rank takes seconds to import both, so each test goes through many cases in one launch.
"""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from bridged import (
    MODELS,
    VOCABULARY,
    bridge_to,
    labels_of,
    map_cuda,
    outputs_of,
    published,
    run,
    sequences,
    sgd_for,
    start,
    stored_in,
    token_losses,
    train,
    train_reference,
)
from torch.nn.functional import cross_entropy

from megatron.core import mpu
from megatron.core._base.errors import UserError
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.utils import unwrap_model
from support.clients import needs
from support.ranks import launch

pytestmark = needs("mbridge")
MAIN_MODELS = ("qwen3_moe", "mixtral", "deepseek_v3")


def assert_same_outputs(model, reference):
    if result := run(model):
        tokens, output = result
        expected = outputs_of(reference, mpu.get_data_parallel_rank())[tokens]
        if expected.shape[1] == VOCABULARY:
            parts = expected.chunk(mpu.get_tensor_model_parallel_world_size(), dim=1)
            expected = parts[mpu.get_tensor_model_parallel_rank()]
        torch.testing.assert_close(output, expected, rtol=0, atol=2e-5)


def load_train_export(name, folder):
    reference = published(name, folder)
    bridge = bridge_to(name, folder)
    model = bridge.get_model(bf16=False, wrap_with_ddp=True)
    bridge.load_weights(model, str(folder))
    assert_same_outputs(model, reference)
    exported = dict(bridge.export_weights(model))
    torch.testing.assert_close(exported, stored_in(folder), rtol=0, atol=0)

    train(model, sgd_for(model), token_losses)
    train_reference(reference, cross_entropy)
    bridge.save_weights(model, str(folder / "trained"))
    dist.barrier()
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained")
    weights, expected = dict(trained.named_parameters()), dict(reference.named_parameters())
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-6)
    assert_same_outputs(model, trained)


def train_a_critic(name, folder):
    from mbridge.utils.post_creation_callbacks import make_value_model

    reference = published(name, folder)
    bridge = bridge_to(name, folder)
    model = bridge.get_model(bf16=False, wrap_with_ddp=True, post_model_creation_callbacks=[make_value_model])
    bridge.load_weights(model, str(folder))
    reference.lm_head = torch.nn.Linear(32, 1, bias=False)
    reference.lm_head.weight.data = dict(bridge.export_weights(model))["lm_head.weight"].detach().clone()
    assert_same_outputs(model, reference)

    returns = labels_of(mpu.get_data_parallel_rank()) / VOCABULARY
    train(model, sgd_for(model), lambda values, tokens: (values[:, 0] - returns[tokens]).square())
    train_reference(reference, lambda values, labels: (values[:, 0] - labels / VOCABULARY).square().mean())
    assert_same_outputs(model, reference)


def each_case(cases, folder):
    map_cuda()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", "These weights were never loaded")
    for number, (check, name, layout) in enumerate(cases):
        start(**layout)
        try:
            check(name, folder / str(number))
        except Exception as error:
            error.add_note(f"In {check.__name__} of {name}, under {layout}")
            raise


@pytest.mark.more
def test_on_one_rank(tmp_path):
    cases = [(load_train_export, name, {}) for name in MODELS]
    cases += [(check, "qwen3_moe", {}) for check in (train_a_critic, load_late_in_bf16, miss_weights)]
    cases += [(predict_further_tokens, "deepseek_v3", {})]
    launch(1, each_case, cases, tmp_path, timeout=280)


@pytest.mark.more
def test_under_tp_pp_and_ep(tmp_path):
    layouts = {"tp": 2}, {"pp": 2}, {"ep": 2}
    cases = [(load_train_export, name, layout) for name in MAIN_MODELS for layout in layouts]
    cases += [(train_a_critic, "qwen3_moe", layout) for layout in layouts]
    cases += [(load_train_export, "qwen3_tied", {"pp": 2}), (refuse_a_tied_critic, "qwen3_tied", {"pp": 2})]
    launch(2, each_case, cases, tmp_path, timeout=280)


@pytest.mark.slow
def test_under_mixed_layouts(tmp_path):
    cases = [(load_train_export, name, {"tp": 2, "pp": 2, "vpp": 2}) for name in MODELS]
    for layout in {"tp": 2, "ep": 2}, {"tp": 2, "ep": 4, "etp": 1}, {"pp": 2, "cp": 2, "ep": 2}:
        cases += [(load_train_export, name, layout) for name in MAIN_MODELS]
        cases += [(train_a_critic, "deepseek_v3", layout)]
    launch(4, each_case, cases, tmp_path, timeout=900)


def load_late_in_bf16(name, folder):
    """The optimizer is built first, so its fp32 masters begin as copies of the random weights."""
    reference = published(name, folder)
    bridge = bridge_to(
        name, folder, torch.bfloat16, attention_backend="flash", recompute_modules=["core_attn"]
    )
    model = bridge.get_model(wrap_with_ddp=True)
    optimizer = sgd_for(model)
    bridge.load_weights(model, str(folder), memory_efficient=True)
    stored = stored_in(folder)
    exported = {key: weight.float() for key, weight in bridge.export_weights(model)}
    torch.testing.assert_close(exported, stored, rtol=0, atol=0)

    train(model, optimizer, token_losses)
    train_reference(reference, cross_entropy)
    head = dict(bridge.export_weights(model))["lm_head.weight"].float()
    step = reference.lm_head.weight - stored["lm_head.weight"]
    assert (head - reference.lm_head.weight).norm() < 0.3 * step.norm()


def miss_weights(name, folder):
    published(name, folder)
    ids = sequences(0)[0][None]

    bridge = bridge_to(name, folder)
    bridge._get_transformer_layer_spec = lambda _: get_gpt_decoder_block_spec(bridge.config, False)
    with pytest.raises(NotImplementedError, match=r"Unsupported parameter name.*input_layernorm"):
        bridge.get_model(str(folder), bf16=False)

    bridge = bridge_to(name, folder, add_bias_linear=True)
    with pytest.raises(NotImplementedError, match=r"Unsupported parameter name.*bias"):
        bridge.get_model(str(folder), bf16=False)

    bridge = bridge_to(name, folder, perform_initialization=False)
    [never_loaded] = bridge.get_model(bf16=False)
    with pytest.warns(UserWarning, match="never loaded and are still zero.*word_embeddings"):
        never_loaded(ids, None, None)


def predict_further_tokens(name, folder):
    """mbridge knows the layer by an older name than Megatron-Core 0.19's, and says so."""
    reference = published(name, folder, num_nextn_predict_layers=1)
    bridge = bridge_to(name, folder)
    model = bridge.get_model(bf16=False)
    assert len(unwrap_model(model[0]).mtp.layers) == 1
    with pytest.raises(AssertionError, match="only support 61 layers"):
        bridge.load_weights(model, str(folder))
    bridge.set_extra_args(mtp_num_layers=0)
    assert_same_outputs(bridge.get_model(str(folder), bf16=False), reference)


def refuse_a_tied_critic(name, folder):
    """The first stage would wait for ever for the gradient of an embedding that the last no longer has."""
    from mbridge.utils.post_creation_callbacks import make_value_model

    published(name, folder)
    bridge = bridge_to(name, folder)
    if mpu.is_pipeline_last_stage():
        with pytest.raises(UserError, match="tie_word_embeddings"):
            bridge.get_model(bf16=False, post_model_creation_callbacks=[make_value_model])
    else:
        bridge.get_model(bf16=False, post_model_creation_callbacks=[make_value_model])
