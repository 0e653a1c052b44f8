"""Token files, the tools that write them, and flags that would be misread."""

import json
import os
import random
import resource
import shlex
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from small_runs import LLAMA, start, write_tokens

from megatron.core._base.errors import ConfigError
from megatron.core.datasets import _cache
from megatron.core.datasets._native import index_helpers
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.tokenizers import _long_texts
from megatron.core.tokenizers._libraries import SentencePieceTokenizer
from megatron.training._flags import validation
from support.ranks import launch
from support.reference import ROOT
from support.trainer import jobs, pretrain, pretrain_each, run_here, words


def built(prefixes, weights, samples, **tokenizer):
    config = GPTDatasetConfig(
        1, 16, (prefixes, weights), split="1", tokenizer=SimpleNamespace(eod=99, **tokenizer)
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def test_a_pad_id_in_the_data_is_trained_on(tokens):
    plain, padded = built([str(tokens)], None, 50), built([str(tokens)], None, 50, pad=5)
    assert any(5 in plain[number]["tokens"] for number in range(50))
    for number in range(50):
        assert padded[number]["tokens"].equal(plain[number]["tokens"]) and padded[number]["loss_mask"].all()


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@pytest.mark.parametrize("shards", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_more_shards_than_descriptors(run, tmp_path, shards):
    write_tokens(tmp_path / "shard", documents=900)  # Its index is large enough to be mapped.
    for number in range(shards):
        for suffix in ".bin", ".idx":
            (tmp_path / f"{number}{suffix}").symlink_to(tmp_path / f"shard{suffix}")
    (tmp_path / "blend").write_text(" ".join(f"1 {tmp_path}/{number}" for number in range(shards)))
    blend = "--data-args-path", tmp_path / "blend", "--data-cache-path", tmp_path
    flags = run.partition("--data-path")[0], *blend, "--global-batch-size 160 --micro-batch-size 80"
    assert len(pretrain(*flags, prepare=few_descriptors).steps) == 4


def count_builds(prefixes):
    builds, build = [], _cache._built

    def build_slowly(label, *rest):
        builds.append(label)
        time.sleep(0.2)  # So that the other rank comes while the index is missing.
        return build(label, *rest)

    _cache._built = build_slowly
    blend = built(prefixes, [1.0, 2.0], 5000)
    return builds, blend.dataset_sample_index.flags.owndata


def test_each_index_is_built_once_by_one_rank(tmp_path):
    prefixes = [str(write_tokens(tmp_path / name)) for name in "ab"]
    first, second = (launch(2, count_builds, prefixes) for _ in range(2))
    assert sorted(first[0][0] + first[1][0]) == ["BlendedDataset-train", *["GPTDataset-train"] * 2]
    assert second == [([], False)] * 2


@pytest.mark.parametrize("seed", range(6))
def test_a_large_blend_takes_the_member_that_is_furthest_behind(seed):
    generator = np.random.default_rng(seed)
    counts = generator.integers(1, [3, 40, 10_000][seed % 3], 200)
    weights, size = counts / counts.sum(), min(6000, counts.sum())
    limits = counts if seed < 3 else np.full(200, size)
    taken, expected = np.zeros(200, np.int64), []
    for position in range(size):
        expected.append(np.where(taken < limits, weights * max(position, 1) - taken, -np.inf).argmax())
        taken[expected[-1]] += 1
    members, _, given = index_helpers().blend_order(weights, limits, size)
    assert members.tolist() == expected and given.tolist() == taken.tolist()


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    for name, source in ("a", Path(json.__file__).with_name("decoder.py")), ("b", Path(shlex.__file__)):
        passages = source.read_text().split("\n\n")
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in passages))
    return folder


def test_no_tool_replaces_other_files_and_its_command_can_be_pasted(texts):
    tokenizer = "train-tokenizer --vocab-size 400 --output-prefix", texts / "tok", "--input"
    model = "--tokenizer-type SentencePieceTokenizer --tokenizer-model", texts / "tok.model"
    preprocess = "preprocess --workers 1", *model, "--output-prefix", texts / "parts" / "data", "--input"
    merge = "merge --input", texts / "parts", "--output-prefix", texts / "merged"
    write_tokens(texts / "merged")
    for command, path in (tokenizer, "tok.model"), (preprocess, "parts/data_text_document.bin"):
        first, same = (run_here(words(*command, texts / "a.jsonl")) for _ in range(2))
        before = (texts / path).read_bytes()
        refused = run_here(words(*command, texts / "b.jsonl"))
        assert (
            not first.status and not same.status and Path(shlex.split(first.output)[-1]).is_relative_to(texts)
        )
        assert refused.status and "--overwrite" in refused.output and (texts / path).read_bytes() == before
        assert not run_here(words(*command, texts / "b.jsonl", "--overwrite")).status
        assert (texts / path).read_bytes() != before
    assert run_here(words(*merge)).status and not run_here(words(*merge, "--overwrite")).status


def long_text(kind):
    lottery = random.Random(0)
    if kind == "no spaces":
        return "".join(lottery.choices("的一是在不了有和人这ab", k=300_000))
    if kind == "one letter":
        return "e" * 300_001
    return "".join(lottery.choices(Path(shlex.__file__).read_text().splitlines(keepends=True), k=12_000))


@pytest.mark.parametrize("kind", ["code", "no spaces", "one letter"])
@pytest.mark.parametrize("model_type", ["bpe", "unigram", "bytes"])
def test_a_long_document_is_tokenized_in_parts_with_the_same_ids(kind, model_type, tmp_path):
    lines = [*Path(shlex.__file__).read_text().splitlines(), "的一是在不了有和人这" * 9, "eeeeeeee " * 40]
    if model_type == "bytes":
        tokenizers = pytest.importorskip("tokenizers")
        codec = tokenizers.ByteLevelBPETokenizer()
        codec.train_from_iterator(lines, 500, show_progress=False)
        whole = lambda text: [1000, *codec.encode(text).ids, 1001]  # noqa: E731
    else:
        import sentencepiece

        settings = {
            "model_prefix": tmp_path / "m",
            "vocab_size": 300,
            "model_type": model_type,
            "minloglevel": 2,
        }
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), **settings)
        whole = SentencePieceTokenizer(tmp_path / "m.model").tokenize
    text, sizes = long_text(kind), []
    parts = _long_texts.ids_in_parts(lambda part: (sizes.append(len(part)), whole(part))[1], text)
    assert [token for part in parts for token in part] == whole(text)
    assert kind == "one letter" or max(sizes) < 140_000


def test_flags_for_documents_need_their_end_token(run):
    flags = ["--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss"]
    for refused in pretrain_each([(run, flag) for flag in flags], check=False):
        assert refused.status and "--append-eod" in refused.output and not refused.steps


@pytest.mark.parametrize(
    "flag",
    [
        *("--num-query-groups 2", "--rope-scaling-factor 32", "--rotary-scaling-factor 4"),
        *("--rotary-base 1000000.0", "--lr-wsd-decay-iters 3"),
        *("--num-layers 1000000000", f"--train-iters {10**18}", f"--num-experts {10**9}"),
    ],
)
def test_a_flag_without_its_switch_or_beyond_its_limit_is_refused(run, flag):
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=flag.split()[0]):
            validation.validate(validation.read(words(run, flag)), validation.BuiltInModel)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**7


def test_no_flag_of_megatrons_moe_tests_is_called_a_typo():
    flags = (ROOT / "tests/reference/moe_test_flags.txt").read_text().split()
    problems = validation.read(flags)._line.problems
    assert len(flags) > 250 and not [problem for problem in problems if "not a known flag" in problem]
    assert "--temperature is not supported." in " ".join(problems)
    assert (
        "did you mean --save-retain-interval?"
        in validation.read(["--save-retain-intervall"])._line.problems[0]
    )


def test_a_file_of_flags_is_split_as_a_shell_would(tmp_path):
    text = """# A comment\n--a 'x y' --b "E(t|)*3#L" \\\n  --c a#b # another\n"""
    text += """--d $HOME `id` * "q\\"q" '' --é\n"""
    (tmp_path / "flags").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    environment = os.environ | {"PYTHON": str(tmp_path / "python"), "NODES": "1", "HEAD": "here"}
    command = ["bash", ROOT / "examples/multi_node.sh", tmp_path / "flags", "--last"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True)
    expected = ["--a", "x y", "--b", "E(t|)*3#L", "--c", "a#b", "--d", "$HOME", "`id`", "*", 'q"q', "", "--é"]
    assert done.stdout.partition("pretrain_gpt.py\n")[2].splitlines() == [*expected, "--last"]


def test_sampling_uses_all_positions_and_refuses_a_longer_prompt(run, tmp_path):
    sample = "generate --temperature 1 --ignore-eod --max-new-tokens 12 --load", tmp_path
    tail = " ".join(["7"] * 30)
    _, first, second, refused = jobs(
        ("pretrain", run, LLAMA, "--max-position-embeddings 64 --init-method-std 1 --save", tmp_path),
        *((*sample, "--prompt", Path(prompt)) for prompt in (f"1 2 3 {tail}", f"50 60 70 {tail}", "1 " * 65)),
    )
    assert first.output.partition(tail)[2].split()[:12] != second.output.partition(tail)[2].split()[:12]
    assert refused.status and "65 tokens, and the model 64 positions" in refused.output


def test_the_demo_deletes_only_what_it_made(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/mine").write_text("a run")
    process = start(ROOT / "examples/demo.py", "--out", tmp_path)
    output, _ = process.communicate(timeout=120)
    assert process.returncode and "did not make" in output and (tmp_path / "checkpoints/mine").exists()


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setitem(
        sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=lambda *a, **_: asked.append(a))
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    refused = run_here(words("convert --load-dir runs/typo --save-dir out"))
    assert refused.status and "runs is a folder here" in refused.output and not asked
