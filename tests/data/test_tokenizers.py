"""Every tokenizer type, and `megatron train-tokenizer`."""

import argparse
import json
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import torch

from megatron._tools import train_tokenizer
from megatron.cli import main
from megatron.core._base.errors import ConfigError, UserError
from megatron.training.tokenizer import build_tokenizer

CODE = Path(argparse.__file__).read_text()[:30_000]
TEXT = "  def f(x):\r\n\n\treturn  x # naïve ﬁ 日本語 🙂 \0 <s> 12 \n"


def tokenizer(kind, **settings):
    return build_tokenizer(SimpleNamespace(tokenizer_type=kind, **settings))


def train(folder, texts, size):
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    paths = ["--input", str(folder / "in.jsonl"), "--output-prefix", str(folder / "t")]
    main(["train-tokenizer", *paths, "--vocab-size", str(size)])
    return tokenizer("SentencePieceTokenizer", tokenizer_model=folder / "t.model")


def gpt2_files(folder):
    trained = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    trained.train_from_iterator([CODE], 400, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(folder))
    return trained, {"vocab_file": folder / "vocab.json", "merge_file": folder / "merges.txt"}


def hugging_face_folder(folder, **special_tokens):
    transformers = pytest.importorskip("transformers")
    trained, _ = gpt2_files(folder)
    trained.post_processor = sys.modules["tokenizers"].processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    trained.save(str(folder / "tokenizer.json"))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **special_tokens
    )
    wrapped.save_pretrained(folder / "hf")
    return trained, str(folder / "hf")


def assert_survives_its_files(original, kind, folder, elsewhere):
    original.save(elsewhere)
    names = original.saved_paths
    shutil.rmtree(folder)
    rebuilt = tokenizer(kind, **{field: str(elsewhere / name) for field, name in names.items()})
    for copy in rebuilt, pickle.loads(pickle.dumps(original)):
        assert (copy.vocab_size, copy.eod, copy.pad) == (original.vocab_size, original.eod, original.pad)
        assert copy.tokenize(TEXT + CODE) == original.tokenize(TEXT + CODE)


def test_a_trained_tokenizer_is_lossless_repeatable_and_quiet(tmp_path, capfd):
    trained = train(tmp_path, [CODE], 600)
    assert capfd.readouterr().err == ""
    assert (trained.vocab_size, trained.eod, trained.pad) == (600, 2, None)
    assert trained.detokenize(torch.tensor(trained.tokenize(TEXT + CODE))) == TEXT + CODE
    assert len(trained.tokenize(CODE)) < len(CODE) / 2.5
    first = (tmp_path / "t.model").read_bytes()
    train(tmp_path, [CODE], 600)
    assert (tmp_path / "t.model").read_bytes() == first


@pytest.mark.parametrize("size", [261, 263, 300, 50_000])
@pytest.mark.parametrize("text", ["a", "x" * 70_000, "".join(map(chr, range(0x4E00, 0x5200)))], ids=len)
def test_any_corpus_gives_a_working_tokenizer(tmp_path, text, size):
    trained = train(tmp_path, [text], size)
    assert trained.vocab_size <= size
    assert trained.detokenize(trained.tokenize(text[:99] + TEXT)) == text[:99] + TEXT


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(train_tokenizer, "_SAMPLE_CHARACTERS", 20_000)
    kept = [int(passage) for passage in train_tokenizer._sample(f"{n:036}" for n in range(10_000))]
    assert len(kept) == 200
    assert {n // 1000 for n in kept} == set(range(10))


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_sentencepiece(tmp_path, tmp_path_factory, kind):
    train(tmp_path, [CODE], 400)
    path = str(tmp_path / "t.model")
    ours = tokenizer(kind, tokenizer_model=path)
    assert ours.tokenize(TEXT) == sentencepiece.SentencePieceProcessor(path).encode(TEXT)
    assert_survives_its_files(ours, kind, tmp_path, tmp_path_factory.mktemp("saved"))


def test_gpt2(tmp_path, tmp_path_factory):
    oracle, files = gpt2_files(tmp_path)
    ours, text = tokenizer("GPT2BPETokenizer", **files), f"{TEXT}<|endoftext|>{CODE}"
    assert ours.tokenize(text) == oracle.encode(text).ids
    assert ours.detokenize(ours.tokenize(text)) == text
    assert_survives_its_files(ours, "GPT2BPETokenizer", tmp_path, tmp_path_factory.mktemp("saved"))


def test_gpt2_needs_no_extra_package_to_train(tmp_path, monkeypatch):
    _, files = gpt2_files(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    ours = tokenizer("GPT2BPETokenizer", **files)
    assert (ours.vocab_size, ours.eod, ours.pad) == (400, 0, None)
    ours.save(tmp_path / "saved")
    assert {path.name for path in (tmp_path / "saved").iterdir()} == {"vocab.json", "merges.txt"}
    with pytest.raises(UserError, match="pip install transformers protobuf"):
        ours.tokenize("a")


@pytest.mark.parametrize(("pad", "size", "pad_id"), [("<pad>", 401, 400), ("<|endoftext|>", 400, None)])
def test_hugging_face(tmp_path, tmp_path_factory, pad, size, pad_id):
    oracle, path = hugging_face_folder(tmp_path, eos_token="<|endoftext|>", pad_token=pad)
    ours = tokenizer("HuggingFaceTokenizer", tokenizer_model=path)
    assert (ours.vocab_size, ours.eod, ours.pad) == (size, 0, pad_id)
    assert ours.tokenize(TEXT) == oracle.encode(TEXT).ids
    assert ours.detokenize(ours.tokenize(TEXT)) == "<|endoftext|>" + TEXT
    assert_survives_its_files(ours, "HuggingFaceTokenizer", tmp_path, tmp_path_factory.mktemp("saved"))


def test_null():
    ours = tokenizer("NullTokenizer", vocab_size=10)
    assert (ours.vocab_size, ours.eod, ours.pad) == (10, 9, None)
    assert (ours.tokenize("3 0 9"), ours.detokenize(torch.tensor([3, 0]))) == ([3, 0, 9], "3 0")


def test_missing_flags_are_named():
    with pytest.raises(ConfigError, match=r"needs --vocab-file and --merge-file; .* suit NullTokenizer"):
        tokenizer("GPT2BPETokenizer", vocab_size=10)


@pytest.mark.parametrize("content", [None, b"", b"[1]", b"\xff text"])
def test_unreadable_files_are_named(tmp_path, content):
    path = tmp_path / "file"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"--tokenizer-model {path}"):
        tokenizer("Llama2Tokenizer", tokenizer_model=path)
    with pytest.raises(UserError, match=f"--vocab-file {path}"):
        tokenizer("GPT2BPETokenizer", vocab_file=path, merge_file=path)
