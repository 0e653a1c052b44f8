"""Converted weights in the trainer, trained weights as exports, and what happens when things go wrong."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from conversions import (
    VOCABULARY,
    assert_bitwise,
    convert,
    our_logits,
    refusal,
    safetensors_in,
    their_logits,
    tiny,
    weights_of,
)

from megatron._convert import hugging_face, output, weight_files
from megatron.core import dist_checkpointing
from megatron.core.models._families import names
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tokenizers._libraries import GPT2BPETokenizer, SentencePieceTokenizer
from megatron.core.transformer import TransformerConfig
from support import token_files
from support.reference import ROOT, relative_error
from support.trainer import MOCK, TINY, pretrain_each, run_here, words

MIXTRAL = f"""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --ffn-hidden-size 40 --num-experts 4 --swiglu --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 64
    --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer --vocab-size {VOCABULARY}
"""
RUN = """
    --seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --lr 1e-3 --log-interval 1
    --eval-iters 0 --hidden-dropout 0 --attention-dropout 0
"""
ROTARY = "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope"
LATENT = f"""
    {ROTARY} --norm-epsilon 1e-6 --multi-latent-attention --qk-layernorm --qk-head-dim 8
    --qk-pos-emb-head-dim 4 --v-head-dim 8 --num-experts 8 --moe-shared-expert-intermediate-size 32
"""
TEXT = "the  quick brown fox, 42 times <|endoftext|>\n über the lazy dog"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny("mixtral").save_pretrained(folder / "hf")
    convert(folder / "hf", folder / "core")
    return folder


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    folder, bpe = tmp_path_factory.mktemp("tokenizers"), ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT] * 4, vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False)
    bpe.save_model(str(folder))
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<|endoftext|>").save_pretrained(
        folder / "hf"
    )
    (folder / "text.jsonl").write_text((json.dumps({"text": TEXT}) + "\n") * 20)
    flags = "--input", folder / "text.jsonl", "--output-prefix", folder / "pieces", "--vocab-size 300"
    assert not (run := run_here(["train-tokenizer", *words(*flags)])).status, run.output
    return folder


def test_every_way_of_loading_starts_at_the_original_loss(mixtral, tmp_path):
    # Every document is one period of the same cycle, so every sample holds the same tokens.
    cycle = torch.randperm(VOCABULARY - 1, generator=torch.Generator().manual_seed(0))[:16]
    token_files.write(tmp_path / "data", [cycle.tolist()] * 20)
    logits = their_logits(mixtral / "hf", cycle[None])[0]
    expected = torch.nn.functional.cross_entropy(logits, cycle.roll(-1)).item()
    core, data = mixtral / "core", [RUN, "--split 1,0,0 --data-path", tmp_path / "data"]
    shutil.copytree(core, tmp_path / "both")
    runs = pretrain_each(
        [
            [*data, MIXTRAL, "--finetune --tensor-model-parallel-size 2 --sequence-parallel --load", core],
            [*data, MIXTRAL, "--pipeline-model-parallel-size 2 --pretrained-checkpoint", core],
            [*data, "--use-checkpoint-args --expert-model-parallel-size 2 --pretrained-checkpoint", core],
            [*data, "--use-checkpoint-args --context-parallel-size 2 --finetune --load", core],
            [*data, MIXTRAL, "--load", tmp_path / "both", "--save", tmp_path / "both"],
        ],
        ranks=2,
    )
    for run in runs:
        assert run.column("iteration") == [1, 2] and "in the checkpoint" not in run.output
        assert run.column("lm loss")[0] == pytest.approx(expected, rel=1e-5)
    convert(tmp_path / "both", tmp_path / "tuned", "--saver hf")
    convert(tmp_path / "both", tmp_path / "start", "--saver hf --ckpt-step 0")
    assert_bitwise(safetensors_in(tmp_path / "start"), safetensors_in(mixtral / "hf"))
    tuned = their_logits(tmp_path / "tuned", cycle[None])[0]
    assert torch.nn.functional.cross_entropy(tuned, cycle.roll(-1)).item() < expected


@pytest.mark.more
def test_a_trained_model_is_exported_as_the_family_that_fits(tmp_path):
    unnormalised = "--num-experts 4 --moe-router-pre-softmax"
    sigmoid = "--moe-router-score-function sigmoid --moe-router-pre-softmax"
    groups = "--moe-router-num-groups 4 --moe-router-group-topk 2"
    fitting = {
        "": "GPT2",
        f"{ROTARY} --mtp-num-layers 1": "Llama",
        f"{ROTARY} --num-experts 4 --bf16 --use-distributed-optimizer": "Mixtral",
        f"{ROTARY} {unnormalised} --qk-layernorm --moe-layer-freq 2": "Qwen3Moe",
        f"{LATENT} --moe-router-pre-softmax {groups}": "DeepseekV2",
        f"{LATENT} {sigmoid} --moe-layer-freq [0,1] --q-lora-rank 8": "DeepseekV3",
        f"{LATENT} {sigmoid} --moe-router-enable-expert-bias --mtp-num-layers 1": "DeepseekV3",
        f"{LATENT} {sigmoid} --moe-layer-freq [1,0]": "Glm4MoeLite",
    }
    unfit = {
        "--num-experts 4": ["--swiglu", "--normalization RMSNorm", "--disable-bias-linear"],
        f"{ROTARY} {unnormalised}": ["mixtral: has no --moe-router-pre-softmax"],
        f"{ROTARY} --rotary-percent 0.5 --apply-layernorm-1p": [
            "--rotary-percent 1.0, not 0.5",
            "layernorm-1p",
        ],
        f"{LATENT} {sigmoid} --norm-epsilon 1e-5": ["deepseek_v3: needs --latent-norm-epsilon 1e-06"],
    }
    folders = {flags: tmp_path / str(number) for number, flags in enumerate(fitting | unfit)}
    training = f"{TINY} {MOCK} --train-iters 1 --init-method-std 0.2 --max-position-embeddings 32"
    runs = pretrain_each([[training, flags, "--save", folder] for flags, folder in folders.items()])
    for (flags, folder), run in zip(folders.items(), runs, strict=True):
        output = convert(folder, folder.with_suffix(".hf"), "--saver hf")
        (line,) = (line for line in run.output.splitlines() if line.startswith("export:"))
        if flags in fitting:
            assert f"It is a {fitting[flags]}" in output and f"({fitting[flags]}" in line
        else:
            assert "trust_remote_code=True" in output and "modelling file" in line
            assert all(setting in output for setting in unfit[flags]), output
        assert relative_error(their_logits(folder.with_suffix(".hf")), our_logits(folder)) < 2e-5, flags


def test_the_tokenizer_goes_along_and_may_be_smaller_than_the_embedding(tokenizers, tmp_path):
    from transformers import AutoTokenizer

    shutil.copytree(tokenizers / "hf", tmp_path / "hf")
    original, codec = tiny("llama", vocab_size=400), AutoTokenizer.from_pretrained(tokenizers / "hf")
    original.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "core")
    ids = codec.encode("the quick")
    for _ in range(3):
        ids.append(int(their_logits(original, torch.tensor([ids]))[0, -1, : len(codec)].argmax()))
    sampling = "--max-new-tokens 3 --temperature 0 --ignore-eod --load", tmp_path / "core", "--prompt"
    assert codec.decode(ids) in run_here(["generate", *words(*sampling), "the quick"]).output
    loading = [RUN, "--mock-data --use-checkpoint-args --load", tmp_path / "core"]
    smaller, larger = pretrain_each(
        [
            [*loading, "--save", tmp_path / "tuned"],
            [*loading, "--tokenizer-type NullTokenizer --vocab-size 401"],
        ],
        check=False,
    )
    assert not smaller.status and f"has {len(codec)} tokens" in smaller.output
    assert not larger.status and f"{401 - len(codec)} tokens are new" in larger.output
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    assert_bitwise(safetensors_in(tmp_path / "back"), safetensors_in(tmp_path / "hf"))
    convert(tmp_path / "tuned", tmp_path / "tuned-hf", "--saver hf")
    config = json.loads((tmp_path / "tuned-hf/config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"]) == (len(codec), original.config.eos_token_id)
    for export in "back", "tuned-hf":
        assert AutoTokenizer.from_pretrained(tmp_path / export).encode(TEXT) == codec.encode(TEXT)


@pytest.mark.parametrize("case", ["llama", "qwen2_moe"])
def test_other_tokenizers_are_exported_for_auto_tokenizer(case, tokenizers, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    tiny(case, vocab_size=400).save_pretrained(tmp_path / "hf")
    vocab, merges, pieces = (tokenizers / name for name in ("vocab.json", "merges.txt", "pieces.model"))
    kinds = {
        "bpe": (GPT2BPETokenizer(vocab, merges), ["--vocab-file", vocab, "--merge-file", merges]),
        "pieces": (SentencePieceTokenizer(pieces), ["--tokenizer-model", pieces]),
    }
    for name, (ours, flags) in kinds.items():
        with monkeypatch.context() as without_the_extra:
            for package in "transformers", "tokenizers":
                without_the_extra.setitem(sys.modules, package, None)
            convert(tmp_path / "hf", tmp_path / name, *flags)
            convert(tmp_path / name, tmp_path / f"{name}-hf", "--saver hf")
        theirs = AutoTokenizer.from_pretrained(tmp_path / f"{name}-hf")
        assert theirs.encode(TEXT) == ours.tokenize(TEXT) and theirs.eos_token_id == ours.eod
        assert theirs.decode(ours.tokenize(TEXT)) == TEXT
        assert json.loads((tmp_path / f"{name}-hf/config.json").read_text())["eos_token_id"] == ours.eod


def test_megatrons_api_loads_it_at_any_padding(tmp_path):
    original = tiny("gpt2")
    original.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "core")
    config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=4)
    model = GPTModel(config, get_gpt_layer_local_spec(), 128, 32, share_embeddings_and_output_weights=True)
    dist_checkpointing.load(model.sharded_state_dict(), tmp_path / "core/iter_0000000")
    weight = model.embedding.word_embeddings.weight
    assert torch.equal(weight[:VOCABULARY], original.transformer.wte.weight) and not weight[VOCABULARY:].any()


def test_megatrons_spellings_give_the_same_result(mixtral, tmp_path):
    sizes = " ".join(f"--target-{axis}-parallel-size 2" for axis in ("tensor", "pipeline", "expert"))
    spellings = [
        f"--model-type GPT --loader loader_mixtral_hf --saver mcore {sizes} --saver-transformer-impl local",
        "--loader llama_mistral --checkpoint-type hf --model-size mistral --megatron-path . --no-checking",
        "--model-type GPT --loader llama2_hf --saver megatron",
    ]
    for number, flags in enumerate(spellings):
        convert(mixtral / "hf", tmp_path / str(number), flags)
    convert(
        tmp_path / "0", tmp_path / "3", "--loader megatron --max-queue-size 5 --position-embedding-type rope"
    )
    for number in range(4):
        assert_bitwise(weights_of(tmp_path / str(number)), weights_of(mixtral / "core"))
    message = refusal(
        mixtral / "hf", tmp_path / "none", "--model-type BERT --checkpoint-type meta --saver llava"
    )
    assert all(word in message for word in ("BERT", "meta", "llava"))


def test_nothing_is_overwritten(mixtral, tmp_path):
    (tmp_path / "link").symlink_to(mixtral / "hf")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    assert "is the --load-dir" in refusal(mixtral / "hf", tmp_path / "link")
    assert "already holds" in refusal(mixtral / "hf", tmp_path / "file")
    assert "already holds" in refusal(mixtral / "hf", mixtral / "core")
    assert "--loader hf" in refusal(mixtral / "hf", tmp_path / "new", "--loader core")
    assert "--loader core" in refusal(mixtral / "core", tmp_path / "new", "--loader hf")
    assert "not a folder" in refusal(tmp_path / "mistyped", tmp_path / "new")
    with output.drafting(tmp_path / "busy"):
        assert "Another conversion" in refusal(mixtral / "hf", tmp_path / "busy")
    convert(mixtral / "core", tmp_path / "empty", "--saver hf")
    assert ".partial" not in os.listdir(tmp_path / "empty")
    assert_bitwise(safetensors_in(tmp_path / "empty"), safetensors_in(mixtral / "hf"))


def test_a_full_disk_or_a_damaged_input_leaves_nothing(mixtral, tmp_path, monkeypatch):
    def fill_up(tensors, path, metadata):
        if path.name == "2":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(b"weights")

    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "save_file", fill_up)
        assert "No space left" in refusal(
            mixtral / "core", tmp_path / "out", "--saver hf --max-shard-size 0.01"
        )
    for kind, name in ("hf", "model.safetensors"), ("core", "iter_0000000/__0_0.distcp"):
        shutil.copytree(mixtral / kind, tmp_path / kind)
        os.truncate(tmp_path / kind / name, 50_000)
        assert os.path.basename(name) in refusal(tmp_path / kind, tmp_path / "out")


def test_verify_catches_a_wrong_table(mixtral, tmp_path, monkeypatch):
    assert "verified" in convert(mixtral / "hf", tmp_path / "right", "--verify")
    row = names.MIXTRAL[".mlp.experts.linear_fc1"]
    monkeypatch.setitem(names.MIXTRAL, ".mlp.experts.linear_fc1", row._replace(theirs=row.theirs[::-1]))
    assert "Verifying failed" in refusal(mixtral / "hf", tmp_path / "wrong", "--verify")
    assert "Verifying failed" in refusal(mixtral / "core", tmp_path / "wrong", "--verify --saver hf")


_WITHOUT_EXTRAS = """
import os, runpy, signal, sys
sys.modules.update(dict.fromkeys(["transformers", "tokenizers", "huggingface_hub", "triton"]))
script, hf, core, back, stopped = sys.argv[1:]
def convert(*flags):
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")
convert("--loader", "hf", "--saver", "core", "--load-dir", hf, "--save-dir", core)
convert("--loader", "core", "--saver", "hf", "--load-dir", core, "--save-dir", back)
from megatron._convert import weight_files
weight_files.write_json = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
convert("--saver", "hf", "--load-dir", core, "--save-dir", stopped)
"""


def test_the_script_needs_no_optional_package_and_clears_up_when_stopped(mixtral, tokenizers, tmp_path):
    shutil.copytree(mixtral / "hf", tmp_path / "hf")
    shutil.copytree(tokenizers / "hf", tmp_path / "hf", dirs_exist_ok=True)
    folders = [tmp_path / name for name in ("hf", "core", "back", "stopped")]
    command = [sys.executable, "-c", _WITHOUT_EXTRAS, ROOT / "tools/checkpoint/convert.py", *folders]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (143, "")
    assert sorted(os.listdir(tmp_path)) == ["back", "core", "hf"]
    assert sorted(os.listdir(tmp_path / "back")) == sorted(os.listdir(tmp_path / "hf"))
    assert_bitwise(safetensors_in(tmp_path / "back"), safetensors_in(tmp_path / "hf"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_models(name, tmp_path):
    from transformers import AutoTokenizer

    convert(name, tmp_path / "core", "--model-type GPT --loader hf --saver core --verify")
    codec, prompt = AutoTokenizer.from_pretrained(name), "The capital of France is"
    tokens = torch.tensor([codec.encode(f"{prompt} Paris, which lies on the Seine. {TEXT}")])
    expected = their_logits(name, tokens)
    assert relative_error(our_logits(tmp_path / "core", tokens=tokens), expected) < 1e-4
    following = codec.decode(expected[0, len(codec.encode(prompt)) - 1].argmax())
    sampling = words("--max-new-tokens 1 --temperature 0 --load", tmp_path / "core")
    assert prompt + following in run_here(["generate", *sampling, "--prompt", prompt]).output
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    original = safetensors_in(hugging_face.folder_of(name))
    back = {
        key.removeprefix("transformer."): tensor for key, tensor in safetensors_in(tmp_path / "back").items()
    }
    assert_bitwise(back, {key: tensor for key, tensor in original.items() if not key.endswith(".attn.bias")})
    assert torch.equal(their_logits(tmp_path / "back", tokens), expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "back").encode(TEXT) == codec.encode(TEXT)


def test_a_mix_up_of_the_two_formats_names_the_way_out(tmp_path):
    run, copy, export = (tmp_path / name for name in ("run", "copy", "export"))
    pretrain_each([(MIXTRAL, RUN, "--mock-data --save", run)])
    forgetful = run_here(words("convert --load-dir", run, "--save-dir", copy))
    assert forgetful.status == 0 and "--saver hf" in forgetful.output
    exported = run_here(words("convert --saver hf --load-dir", run, "--save-dir", export))
    assert exported.status == 0 and "--saver hf" not in exported.output
    assert "megatron convert --loader hf" in run_here(words("generate --load", export)).output
