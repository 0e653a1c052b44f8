"""An import records its source, and an export is the model and the tokenizer as trained."""

import functools
import json
import os
import random
import re
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import sentencepiece
import torch
from conversions import convert, our_logits, refusal, their_logits, tiny
from safetensors.torch import load_file, save_file

from megatron._convert import nvidia, torch_files
from megatron._convert.sample_texts import TEXTS
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training import _gpt
from support.reference import ROOT
from support.trainer import MOCK, MOE, TINY, pretrain, pretrain_each, run_here, words

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
TUNE = "--mock-data --micro-batch-size 2 --seq-length 16 --train-iters 1 --lr 1e-3 --eval-iters 0"
CODE = Path(shlex.__file__).read_text()


def paragraphs(count=300):
    """Mixed scripts and code, cut at any place."""
    lottery, sources = random.Random(0), [*TEXTS, *CODE.split("\n\n")]
    pieces = ([lottery.choice(TEXTS if place % 2 else sources) for place in range(4)] for _ in range(count))
    return ["".join(text[lottery.randrange(len(text)) :][:200] for text in some) for some in pieces]


def print_batches():
    step = _gpt.forward_step

    def printing(batches, model):
        batch = next(batches)
        print("batch", json.dumps([batch["tokens"].tolist(), batch["labels"].tolist()]))
        return step(iter([batch]), model)

    _gpt.forward_step = printing


def first_losses(source, imported, *flags):
    """Of a run with the command that the converter prints, and of transformers on the same batch."""
    printed = shlex.split(convert(source, imported).partition("Train it with ")[2])
    run = pretrain(*map(Path, printed), *flags, prepare=print_batches)
    first_batch = re.search(r"batch (\[.*)", run.output)[1]
    tokens, labels = torch.tensor(json.loads(first_batch))
    theirs = torch.nn.functional.cross_entropy(their_logits(source, tokens).double().mT, labels)
    return run, theirs.item()


def test_an_import_is_tuned_with_its_sources_settings(tmp_path):
    tiny("mixtral", router_aux_loss_coef=0.03).save_pretrained(tmp_path / "source")
    run, theirs = first_losses(tmp_path / "source", tmp_path / "a b", TUNE)
    assert run.steps[0]["lm loss"] == pytest.approx(theirs, abs=1e-5)
    assert "balanced by aux_loss 0.03" in run.output and "--hidden-dropout 0.0" in run.output


@pytest.mark.slow
def test_so_is_a_published_model_and_its_export_has_the_same_ids(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    with IndexedDatasetBuilder(str(tmp_path / "text.bin")) as builder:
        for text in CODE.split("\n\n"):
            builder.add_document(ids := [*theirs.encode(text), theirs.eos_token_id], [len(ids)])
        builder.finalize(str(tmp_path / "text.idx"))
    data = "--split 1 --data-path", tmp_path / "text"
    flags = TUNE.removeprefix("--mock-data"), "--seq-length 128 --no-save-optim", *data
    run, loss = first_losses(name, tmp_path / "imported", *flags, "--save", tmp_path / "tuned")
    print(f"first loss {run.steps[0]['lm loss']}, in transformers {loss}")
    assert run.steps[0]["lm loss"] == pytest.approx(loss, abs=1e-4)
    convert(tmp_path / "tuned", tmp_path / "export", "--saver hf")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert all(exported.encode(text) == theirs.encode(text) for text in paragraphs())


def own_tokenizer(kind, folder):
    """Return its flags, and how it encodes."""
    lines = [*CODE.splitlines(), *TEXTS[:8]]
    if kind == "pairs":
        codec = tokenizers.ByteLevelBPETokenizer()
        codec.train_from_iterator([*lines, "1234567 " * 50], 400, special_tokens=["<e>"], show_progress=False)
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=codec._tokenizer, eos_token="<e>")
        wrapped.add_special_tokens({"additional_special_tokens": ["<a>", "<b>"]})
        wrapped.save_pretrained(folder / "pairs")
        return ("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder / "pairs"), wrapped.encode
    if kind == "ours":
        corpus = folder / "text.jsonl"
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in CODE.split("\n\n")))
        files = "--input", corpus, "--output-prefix", folder / "m"
        run = run_here(words("train-tokenizer --vocab-size 600", *files))
        assert not run.status, run.output
    else:
        settings = {"model_prefix": folder / "m", "vocab_size": 600, "minloglevel": 2, "byte_fallback": True}
        settings |= {
            "model_type": "bpe",
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        }
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), **settings)
    encode = sentencepiece.SentencePieceProcessor(str(folder / "m.model")).encode
    return ("--tokenizer-type SentencePieceTokenizer --tokenizer-model", folder / "m.model"), encode


@pytest.mark.parametrize(
    ("kind", "model", "architecture"),
    [
        *((kind, "--add-qkv-bias", "Llama") for kind in ("pairs", "ours", "Llama's")),
        ("pairs", "--qk-layernorm", "Qwen3"),
        ("ours", "--add-qkv-bias --window-size 3,0", "MegatronMoe"),
    ],
)
def test_an_export_has_the_ids_of_training_whatever_its_family(kind, model, architecture, tmp_path):
    flags, encode = own_tokenizer(kind, tmp_path)
    run = pretrain(TINY, LLAMA, model, "--mock-data", *flags, "--save", tmp_path / "run")
    output = convert(tmp_path / "run", tmp_path / "hf", "--saver hf")
    assert "the tokenizer gives the ids of training" in output and f"It is a {architecture}" in output
    assert ("with a modelling file" if architecture == "MegatronMoe" else f"({architecture}For") in run.output
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=False)
    texts = paragraphs()
    assert [exported.encode(text) for text in texts] == list(map(encode, texts))
    config = json.loads((tmp_path / "hf/tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    if folder := os.environ.get("MEGATRON_TEST_OLD_TRANSFORMERS"):  # Where pip --target has put version 4.
        assert ids_in_transformers_4(folder, tmp_path / "hf", texts) == list(map(encode, texts))


LOAD_AND_ENCODE = """
import json, sys, transformers
assert transformers.__version__ < "5"
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps(tokenizer(json.load(sys.stdin))["input_ids"]))
"""


def ids_in_transformers_4(installed, export, texts):
    command = [sys.executable, "-c", LOAD_AND_ENCODE, export]
    environment = os.environ | {"PYTHONPATH": installed, "HF_MODULES_CACHE": str(export.parent / "modules")}
    done = subprocess.run(
        command, input=json.dumps(texts), env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_another_vocabulary_of_the_same_size_is_refused(tmp_path):
    flags, _ = own_tokenizer("ours", tmp_path)
    command = TINY, "--mock-data", *flags, "--save", tmp_path / "run"
    pretrain(*command)
    own_tokenizer("Llama's", tmp_path)
    tuning = *command[:-2], "--finetune --load", tmp_path / "run"
    for refused in pretrain_each([command, tuning], check=False):
        assert refused.status and "another vocabulary" in refused.output


def test_what_an_import_has_read_comes_back_after_tuning(tmp_path):
    own_tokenizer("pairs", tmp_path)
    source, chat = tmp_path / "source", transformers.AutoTokenizer.from_pretrained(tmp_path / "pairs")
    model = tiny("llama", vocab_size=len(chat), eos_token_id=[0, 401])
    model.generation_config.update(eos_token_id=[0, 401], do_sample=True, temperature=0.6)
    chat.chat_template = "{% for m in messages %}<a>{{ m.content }}<b>{% endfor %}"
    model.save_pretrained(source)
    chat.save_pretrained(source)
    convert(source, tmp_path / "imported")
    tune = TUNE, "--use-checkpoint-args --pretrained-checkpoint", tmp_path / "imported", "--rotary-base 9000"
    pretrain(*tune, "--max-position-embeddings 128 --save", tmp_path / "tuned")
    convert(tmp_path / "tuned", tmp_path / "export", "--saver hf")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
    assert (config.eos_token_id, config.max_position_embeddings) == ([0, 401], 128)
    before, after = (
        json.loads((tmp_path / name / "generation_config.json").read_text()) for name in ("source", "export")
    )
    assert before == after and after["temperature"] == 0.6
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == chat.chat_template


def test_an_end_token_that_tuning_adds_ends_generation_too(tmp_path):
    own_tokenizer("pairs", tmp_path)
    chat = transformers.AutoTokenizer.from_pretrained(tmp_path / "pairs")
    tiny("llama", vocab_size=len(chat), eos_token_id=0).save_pretrained(tmp_path / "pairs")
    convert(tmp_path / "pairs", tmp_path / "imported")
    chat.add_special_tokens({"eos_token": "<end of turn>"})
    chat.save_pretrained(tmp_path / "chat")
    tune = TUNE, "--use-checkpoint-args --pretrained-checkpoint", tmp_path / "imported"
    pretrain(*tune, "--tokenizer-model", tmp_path / "chat", "--save", tmp_path / "tuned")
    convert(tmp_path / "tuned", tmp_path / "export", "--saver hf")
    for name in "config.json", "generation_config.json":
        assert json.loads((tmp_path / "export" / name).read_text())["eos_token_id"] == [len(chat) - 1, 0]


OWN_TOKENIZER = """
import os, pathlib
from transformers import PreTrainedTokenizer
from .letters_table import read
pathlib.Path(os.environ["RAN"]).touch()
class Letters(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "letters.table"}
    def __init__(self, vocab_file, **settings):
        self.letters = read(vocab_file)
        super().__init__(**settings)
    vocab_size = property(lambda self: len(self.letters))
    def get_vocab(self): return {letter: number for number, letter in enumerate(self.letters)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return max(self.letters.find(token), 0)
    def _convert_id_to_token(self, number): return self.letters[number]
    def save_vocabulary(self, folder, filename_prefix=None): return ()
"""


def test_a_tokenizer_that_is_code_travels_and_runs_only_if_trusted(tmp_path, monkeypatch):
    source = tmp_path / "source"
    tiny("llama").save_pretrained(source)
    (source / "tokenization_letters.py").write_text(OWN_TOKENIZER)
    (source / "letters_table.py").write_text(
        "def read(path):\n    return open(path, encoding='utf-8').read()\n"
    )
    (source / "letters.table").write_text("".join(map(chr, range(33, 33 + 99))), "utf-8")
    (source / "private_notes.py").write_text("")
    config = {
        "tokenizer_class": "Letters",
        "auto_map": {"AutoTokenizer": ["tokenization_letters.Letters", None]},
    }
    (source / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "!"}))
    prepare = functools.partial(trust, tmp_path)
    convert(source, tmp_path / "imported")
    tune = (
        TUNE,
        "--use-checkpoint-args --pretrained-checkpoint",
        tmp_path / "imported",
        "--save",
        tmp_path / "tuned",
    )
    assert pretrain(*tune, prepare=prepare, check=False).status and not (tmp_path / "ran").exists()
    again = *tune, "--trust-remote-code --train-iters 5 --save-interval 1 --keep-last-checkpoints 1"
    pretrain_each([(*again, "--exit-interval 1"), again], prepare=prepare)
    (tmp_path / "ran").unlink()
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    assert "copied and not run" in convert(tmp_path / "tuned", tmp_path / "export", "--saver hf")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "export/private_notes.py").exists()
    for name in "tokenization_letters.py", "letters_table.py", "letters.table", "tokenizer_config.json":
        assert (tmp_path / "export" / name).read_bytes() == (source / name).read_bytes()


def trust(folder):
    """A rank inherits the path, to which an earlier test's transformers has added its folder of modules."""
    sys.path[:] = [entry for entry in sys.path if not Path(entry, "transformers_modules").exists()]
    os.environ.update(RAN=str(folder / "ran"), HF_MODULES_CACHE=str(folder / "modules"))


def touch(path):
    Path(path).touch()


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (str(self.path),)


def test_any_class_in_megatrons_settings_is_an_inert_record(tmp_path):
    extras = {"generator": torch.Generator(), "config": transformers.LlamaConfig()}
    extras["function"] = functools.partial(Path.touch, tmp_path / "ran")
    extras["call"] = TouchesWhenUnpickled(tmp_path / "ran")
    torch.save({"args": Namespace(num_layers=2, **extras), "rng_state": [extras]}, tmp_path / "file.pt")
    args = torch_files.load(tmp_path / "file.pt")["args"]
    assert args.num_layers == 2
    assert all(isinstance(getattr(args, name), torch_files.Record) for name in extras)
    assert not (tmp_path / "ran").exists()


def test_a_tied_model_may_hold_only_its_output_layer(tmp_path):
    model, path = tiny("llama-tied-biases"), tmp_path / "source/model.safetensors"
    model.save_pretrained(path.parent)
    weights = load_file(path)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, path, {"format": "pt"})
    convert(path.parent, tmp_path / "imported")
    torch.testing.assert_close(our_logits(tmp_path / "imported"), their_logits(model), rtol=1e-4, atol=1e-4)


def test_latent_norms_of_another_epsilon_are_never_exported_as_deepseeks(tmp_path):
    latent = """--multi-latent-attention --qk-layernorm --q-lora-rank 16 --rope-type rope
        --moe-router-pre-softmax --moe-shared-expert-intermediate-size 32 --init-method-std 0.006 --lr 1e-4"""
    pretrain(TINY, MOE, MOCK, LLAMA, latent, "--save", tmp_path / "run")
    output = convert(tmp_path / "run", tmp_path / "hf", "--saver hf --no-verify")
    assert "verified" not in output and "It is a MegatronMoe" in output
    torch.testing.assert_close(their_logits(tmp_path / "hf"), our_logits(tmp_path / "run"))


def test_a_capacity_is_adopted_and_never_exported_unasked(tmp_path):
    flags, capacity = (TINY, MOE, MOCK, LLAMA, "--eval-iters 2"), "--moe-expert-capacity-factor 0.5"
    evaluate = *flags, "--skip-train --load", tmp_path / "run"
    commands = [
        (*flags, capacity, "--save", tmp_path / "run"),
        (*evaluate, capacity),
        (*evaluate, "--use-checkpoint-args"),
    ]
    _, typed, adopted = pretrain_each(commands)
    assert typed.evaluations == adopted.evaluations != {}
    assert "--dropless" in refusal(tmp_path / "run", tmp_path / "hf", "--saver hf")


def test_an_import_from_megatron_claims_only_what_was_compared(tmp_path):
    source = next(path.parent for path in sorted((ROOT / "tests/reference/checkpoint").rglob("latest_*")))
    assert nvidia.find(source, None)
    output = convert(source, tmp_path / "imported", "--verify")
    assert "checked the writing only" in output and "verified" not in output
