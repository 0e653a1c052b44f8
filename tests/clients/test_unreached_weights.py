"""A weight that a client's loader misses does not stay random in silence."""

import warnings

import pytest
import torch

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

IDS = torch.arange(4)[None]


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These weights were never loaded")
        yield


def new_model(**settings):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "num_moe_experts": 4}
    config = TransformerConfig(**sizes, moe_grouped_gemm=True, add_bias_linear=False, **settings)
    return GPTModel(config, get_gpt_decoder_block_spec(config, True), 32, 8)


def write_all_but(model, missed):
    for name, parameter in model.named_parameters():
        if missed not in name:
            parameter.data.copy_(torch.rand_like(parameter))


@pytest.mark.parametrize(
    ("missed", "named"),
    [
        ("router", r"decoder\.layers\.0\.mlp\.router\.weight\. "),
        ("linear_fc2.weight3", r"\S*experts\.linear_fc2\.weight of the local experts \[3\]\. "),
    ],
)
def test_a_missed_weight_is_named_once_even_after_a_cast(missed, named):
    model = new_model().bfloat16()
    write_all_but(model, missed)
    with pytest.warns(UserWarning, match=f"still random, though the others were loaded: {named}"):
        model(IDS, IDS, None)
    model(IDS, IDS, None)


def test_a_lenient_load_names_what_it_left_out():
    model = new_model()
    given = {key: value + 1 for key, value in model.state_dict().items() if "linear_qkv" not in key}
    model.load_state_dict(given, strict=False)
    with pytest.warns(UserWarning, match=r"linear_qkv\.weight"):
        model(IDS, IDS, None)


def test_a_converter_that_never_runs_the_model_is_told_when_it_saves():
    model = new_model()
    write_all_but(model, "router")
    with pytest.warns(UserWarning, match=r"router\.weight"):
        model.sharded_state_dict()
    new_model(perform_initialization=False).sharded_state_dict()  # As before a load.


def test_weights_that_were_neither_drawn_nor_loaded_are_named():
    with pytest.warns(UserWarning, match="still zero, as perform_initialization is off"):
        new_model(perform_initialization=False)(IDS, IDS, None)


def test_fresh_edited_and_wholly_loaded_models_are_silent():
    fresh, edited, written, loaded = new_model(), new_model(), new_model(), new_model()
    edited.embedding.word_embeddings.weight.data.normal_()
    write_all_but(written, "nothing")
    frozen_router = {key: value + ("router" not in key) for key, value in loaded.state_dict().items()}
    loaded.load_state_dict(frozen_router)
    for model in fresh, edited, written, loaded:
        assert model(IDS, IDS, None).isfinite().all()
