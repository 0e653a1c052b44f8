"""gpt-oss, Qwen3-Next and Qwen3.5: beyond a window and a chunk, and in the forms of their published files."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from conversions import (
    CASES,
    VOCABULARY,
    assert_bitwise,
    convert,
    edit_json,
    import_gradients,
    loaded,
    our_logits,
    refusal,
    safetensors_in,
    save_tiny,
    their_logits,
    tiny,
    weights_of,
)
from safetensors.torch import save_file

from megatron._convert import native, weight_files
from megatron.core._base.sharding import placed_tensors
from megatron.core.models._families.tables import flags_of
from support.ranks import launch
from support.reference import ROOT, relative_error
from support.trainer import MOCK, pretrain_each, run_here, words

KINDS = ["gpt_oss", "qwen3_next", "qwen3_5_moe_text"]
LONG = torch.randint(VOCABULARY, (2, 80), generator=torch.Generator().manual_seed(4))


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    cases = {}
    for kind in KINDS:
        folder = tmp_path_factory.mktemp(kind)
        model = save_tiny(kind, folder / "hf")
        assert "verified" in convert(folder / "hf", folder / "core")
        cases[kind] = SimpleNamespace(
            model=model, core=folder / "core", gradients=import_gradients(kind, LONG, folder)
        )
    return cases


def errors_in_a_layout(core, gradients, expected_logits, layout):
    """Every rank has the same tokens, so under expert parallelism an expert gets them from each."""
    errors = {"logits": relative_error(our_logits(core, *layout, tokens=LONG), expected_logits)}
    expected = dict(loaded(gradients, *layout)[0].named_parameters())
    ours, _ = loaded(core, *layout)
    ours(LONG, torch.arange(80).expand_as(LONG), None, labels=LONG.roll(-1, 1))[:, :-1].mean().backward()
    for placed in placed_tensors(ours):
        found = placed.tensor.grad
        if "--tensor-model-parallel-size 2" in layout and {"tp", "expt_tp"} & set(
            placed.sharding.partial_over
        ):
            dist.all_reduce(found)
        if "--expert-model-parallel-size 2" in layout and placed.sharding.is_expert:
            found = found / 2
        errors[placed.name] = relative_error(found, expected[placed.name].detach())
    return errors


def errors_of(jobs):
    return [errors_in_a_layout(*job) for job in jobs]


@pytest.mark.parametrize(
    "layout", [[], ["--tensor-model-parallel-size 2"], ["--expert-model-parallel-size 2"]]
)
def test_logits_and_gradients_match(layout, imported):
    jobs = [(x.core, x.gradients, their_logits(x.model, LONG), layout) for x in imported.values()]
    for of_rank in launch(2, errors_of, jobs) if layout else [errors_of(jobs)]:
        for kind, errors in zip(KINDS, of_rank, strict=True):
            assert errors.pop("logits") < 2e-5, kind
            assert not {name: error for name, error in errors.items() if not error < 1e-4}, kind


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_comes_back_bit_for_bit(kind, tmp_path):
    tiny(kind).bfloat16().save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "core", "--no-verify")
    assert "verified" in convert(tmp_path / "core", tmp_path / "back", "--saver hf --max-shard-size 0.01")
    assert_bitwise(safetensors_in(tmp_path / "back"), safetensors_in(tmp_path / "hf"))


@pytest.mark.parametrize("kind", KINDS)
def test_generate_gives_their_greedy_text(kind, imported):
    prompt = LONG[:1, :60]
    expected = imported[kind].model.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
    flags = words("generate --temperature 0 --max-new-tokens 8 --ignore-eod --load", imported[kind].core)
    output = run_here([*flags, "--prompt", " ".join(map(str, prompt[0].tolist()))]).output
    assert " ".join(map(str, expected[0].tolist())) in output.splitlines()


def in_mxfp4(folder):
    """Give the experts random codes and scales. Returns the weights that this means."""
    save_tiny("gpt_oss", folder, hidden_size=64, intermediate_size=96)
    stored, generator = safetensors_in(folder), torch.Generator().manual_seed(5)
    meant = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        scales = torch.randint(120, 124, codes.shape[:-1], generator=generator)
        sign, exponent, fraction = codes // 8, codes // 2 % 4, codes % 2 / 2
        sizes = torch.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 1), fraction)
        meant[name] = ((1 - 2 * sign) * sizes * 2.0 ** (scales[..., None] - 127)).flatten(2).mT.bfloat16()
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = scales.byte()
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return meant


def test_mxfp4_imports_exactly_and_exports_as_plain_weights(tmp_path, monkeypatch):
    meant = in_mxfp4(tmp_path / "hf")
    assert "verified" in convert(tmp_path / "hf", tmp_path / "core")
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    assert_bitwise(safetensors_in(tmp_path / "back"), meant)
    assert "quantization_config" not in (tmp_path / "back/config.json").read_text()
    monkeypatch.setattr(weight_files, "_FP4", weight_files._FP4[::-1])
    assert "Verifying failed" in refusal(tmp_path / "hf", tmp_path / "wrong")


def test_mxfp4_with_damaged_scales_is_refused(tmp_path):
    in_mxfp4(tmp_path / "hf")
    stored = {name: tensor.clone() for name, tensor in safetensors_in(tmp_path / "hf").items()}
    scales = stored.pop(name := "model.layers.1.mlp.experts.down_proj_scales")
    for damaged, said in ({name: scales[:3]}, "one scale"), ({name: scales.half()}, "uint8"), ({}, "missing"):
        save_file(stored | damaged, tmp_path / "hf/model.safetensors")
        assert said in refusal(tmp_path / "hf", tmp_path / "core")


def test_gpt_oss_without_a_rope_setting_has_the_published_yarn():
    flags = flags_of(CASES["gpt_oss"] | {"model_type": "gpt_oss", "rope_parameters": None})
    assert (flags["rotary_scaling_factor"], flags["rotary_base"]) == (32, 150_000)
    assert not flags["yarn_correction_range_round_to_int"]


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    """As published: with fused experts, a vision tower, a prediction layer and Qwen2's class of tokenizer."""
    from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2Tokenizer

    folder, text = tmp_path_factory.mktemp("multimodal"), tiny("qwen3_5_moe_text")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    published = {"mtp_num_hidden_layers": 1, "attn_output_gate": True, "mlp_only_layers": []}
    config = AutoConfig.for_model(
        "qwen3_5_moe", text_config=text.config.to_dict() | published, vision_config=vision
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    config.save_pretrained(folder)
    save_file(whole.state_dict() | {"mtp.fc.weight": torch.ones(32, 64)}, folder / "model.safetensors")
    letters = ["<|endoftext|>", "q", "Ì", "ģ", "qÌ"]  # q, the bytes of an accent, and a merge across both.
    Qwen2Tokenizer(vocab={x: n for n, x in enumerate(letters)}, merges=[("q", "Ì")]).save_pretrained(folder)
    return folder


def test_the_text_model_of_a_multimodal_qwen_imports_with_a_note(multimodal, imported, tmp_path):
    from transformers import AutoTokenizer

    output = convert(multimodal, tmp_path / "core")
    assert "verified" in output and "the vision tower" in output and "multi-token prediction" in output
    assert_bitwise(weights_of(tmp_path / "core"), weights_of(imported["qwen3_5_moe_text"].core))
    ours, accented = native.load(tmp_path / "core/iter_0000000").tokenizer.load(False), "q\u0301"
    assert ours.tokenize(accented) == AutoTokenizer.from_pretrained(multimodal).encode(accented) == [4, 3]
    assert "verified" in convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert (config["model_type"], config["mtp_num_hidden_layers"]) == ("qwen3_5_moe_text", 0)


def test_the_planner_takes_the_config_of_a_multimodal_qwen(multimodal, imported):
    done = run_here(words("plan --json --hf-config", multimodal / "config.json"))
    assert not done.status, done.output
    warning, plan = done.output.split("\n", 1)
    assert "Only the language model" in warning
    assert json.loads(plan)["parameters"] == imported["qwen3_5_moe_text"].model.num_parameters()


SHRUNK = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --num-query-groups 2 --kv-channels 16
    --num-experts 12 --moe-ffn-hidden-size 8 --seq-length 16 --global-batch-size 2 --train-iters 2
    --lr-warmup-iters 0 --eval-iters 0 --pipeline-model-parallel-size 1 --expert-model-parallel-size 1
"""
SHRUNK_QWEN = "--linear-key-head-dim 4 --linear-value-head-dim 4 --moe-shared-expert-intermediate-size 8"


@pytest.mark.more
def test_a_model_trained_from_a_recipe_exports_as_its_family(multimodal, tmp_path):
    its_tokenizer = f"--mock-data --tokenizer-type HuggingFaceTokenizer --tokenizer-model {multimodal}"
    cases = {
        "gpt_oss": ("gpt-oss-20b", MOCK),
        "qwen3_next": ("qwen3-next-80b-a3b", f"{MOCK} {SHRUNK_QWEN}"),
        "qwen3_5_moe_text": ("qwen3.5-35b-a3b", f"{its_tokenizer} {SHRUNK_QWEN}"),
    }
    commands = [
        ("--yaml-cfg", ROOT / f"examples/recipes/{recipe}.yaml", SHRUNK, flags, "--save", tmp_path / kind)
        for kind, (recipe, flags) in cases.items()
    ]
    for kind, run in zip(cases, pretrain_each(commands), strict=True):
        assert f"export:     as {kind} (" in run.output
        assert "verified" in convert(tmp_path / kind, tmp_path / f"{kind}-hf", "--saver hf")
        assert json.loads((tmp_path / f"{kind}-hf/config.json").read_text())["model_type"] == kind
