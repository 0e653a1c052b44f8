"""Twelve real command lines: each plans as Megatron derives it, and trains when only its sizes shrink."""

import argparse
import json
import math
import os
from math import lcm
from pathlib import Path

import pytest
import torch
from real_launches import VOCABULARIES, launch_named, plan_flags, without

from megatron.cli import main
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support.trainer import pretrain, pretrain_each

MARKS = {"mixtral-8x7b": (), "sinkhorn-tp2-cp2-pp2-ep2": pytest.mark.more, "flame-moe-290m": pytest.mark.more}
FP8 = ("llama3-8b-fp8-mock", "deepseek-v3-fp8")
TOKENS = 400
SMALL = {
    "--hidden-size": 32,
    "--ffn-hidden-size": 32,
    "--num-attention-heads": 4,
    "--num-query-groups": 2,
    "--kv-channels": 8,
    "--seq-length": 16,
    "--max-position-embeddings": 16,
    "--vocab-size": TOKENS,
    "--moe-ffn-hidden-size": 16,
    "--moe-shared-expert-intermediate-size": 16,
    "--num-experts": 16,
    "--moe-router-topk": 4,
    "--moe-router-num-groups": 4,
    "--moe-router-group-topk": 2,
    "--q-lora-rank": 16,
    "--kv-lora-rank": 8,
    "--qk-head-dim": 8,
    "--qk-pos-emb-head-dim": 4,
    "--v-head-dim": 8,
    "--micro-batch-size": 2,
    "--eval-iters": 1,
    "--log-interval": 1,
    "--lr-decay-iters": 4,
    "--lr-warmup-iters": 1,
    "--lr-wsd-decay-iters": 1,
    **{
        f"--{axis}-parallel-size": 2 for axis in ("tensor-model", "pipeline-model", "context", "expert-model")
    },
}
"""The most that each flag may be."""


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_launch_plans_with_the_values_that_megatron_derives(name, capsys):
    main(["plan", *plan_flags(name), "--json"])
    plan, derived = json.loads(capsys.readouterr().out), launch_named(name)["derived"]
    assert {key: plan[key] for key in derived} == derived
    assert plan["peak_memory_bytes"] > 2 * plan["parameters"] / plan["world_size"]
    assert any("--fp8-format" in note for note in plan["notes"]) == (
        name in FP8 and not torch.cuda.is_available()
    )


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Stand-ins for the placeholders that are only read."""
    folder, text = tmp_path_factory.mktemp("inputs"), Path(argparse.__file__).read_text()[:30_000]
    trained = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    trained.train_from_iterator([text], TOKENS, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(folder))
    (folder / "hf").mkdir()
    trained.save(str(folder / "hf/tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "hf/tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "text.jsonl").write_text(json.dumps({"text": text}))
    paths = ["--input", str(folder / "text.jsonl"), "--output-prefix", str(folder / "sp")]
    main(["train-tokenizer", *paths, "--vocab-size", str(TOKENS)])
    files = {
        "SP_MODEL": "sp.model",
        "HF_TOKENIZER": "hf",
        "GPT2_VOCAB": "vocab.json",
        "GPT2_MERGES": "merges.txt",
    }
    generator = torch.Generator().manual_seed(0)
    for number in (1, 2, 3):
        files[f"DATA_{number}"] = f"data{number}"
        builder = IndexedDatasetBuilder(str(folder / f"data{number}.bin"))
        for document in torch.randint(TOKENS, (2000, 12), generator=generator):
            builder.add_document(document, [len(document)])
        builder.finalize(str(folder / f"data{number}.idx"))
    return {f"<{name}>": folder / file for name, file in files.items()}


def shrunk(name, steps):
    """The ranks and the command line. Every axis above 1 stays above 1, and so does accumulation."""
    one = launch_named(name)
    argv = one["argv"]
    values = {flag: argv[at + 1] for at, flag in enumerate(argv[:-1]) if flag.startswith("--")}
    new = {flag: min(int(values[flag]), most) for flag, most in SMALL.items() if flag in values}
    if "--num-query-groups" in new and "--group-query-attention" not in argv:  # It must equal the heads.
        new["--num-query-groups"] = new["--num-attention-heads"]
    tp, pp, cp, ep = (new.get(flag, 1) for flag in SMALL if flag.endswith("-parallel-size"))
    etp = int(values.get("--expert-tensor-parallel-size", tp))
    ranks = pp * lcm(tp * cp * min(one["derived"]["data_parallel_size"], 2), ep * etp)
    batch = 2 * new["--micro-batch-size"] * ranks // (tp * cp * pp)
    layers = 5 if "--pipeline-model-parallel-layout" in values else 2
    sizes = {
        "--num-layers": layers,
        "--moe-layer-freq": f"([0]+[1]*{layers - 1})",
        "--pipeline-model-parallel-layout": "Et|(tt|)*2mL",
        "--global-batch-size": batch,
        "--train-iters": steps,
        "--train-samples": steps * batch,
        "--lr-decay-samples": 4 * batch,
        "--lr-warmup-samples": batch,
    }
    new |= {flag: value for flag, value in sizes.items() if flag in values}
    return ranks, [str(new.get(before, word)) for before, word in zip(["", *argv], argv, strict=False)]


def filled(argv, inputs, folder):
    def fill(word):
        is_output = word.startswith("<") and word.endswith("_DIR>")
        return inputs.get(word) or (folder / word.strip("<>") if is_output else word.strip("<>"))

    return [fill(word) for word in argv]


def _offline():
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=MARKS.get(n, pytest.mark.slow)) for n in VOCABULARIES]
)
def test_a_launch_trains_two_steps_when_shrunk(name, inputs, tmp_path):
    loads, finetunes = (word in launch_named(name)["argv"] for word in ("<LOAD_DIR>", "--finetune"))
    first = 2 if loads and not finetunes else 1
    ranks, argv = shrunk(name, steps=first + 1)
    argv = without(argv, "--fp8-format")  # The next test has it.
    argv += ["--initial-loss-scale", "1024"] * ("--fp16" in argv)  # From 2^32, both steps would be skipped.
    commands = [filled(argv, inputs, tmp_path)]
    if loads:
        earlier = [*without(argv, "--load", "--finetune"), "--save", "<LOAD_DIR>", "--exit-interval", "1"]
        commands.insert(0, filled(earlier, inputs, tmp_path))
    run = pretrain_each(commands, ranks, _offline)[-1]
    assert run.column("iteration") == [first, first + 1], run.output
    trained = [step["lm loss"] for step in run.steps]
    assert trained == pytest.approx([math.log(TOKENS)] * 2, rel=0.02), run.output
    assert (tmp_path / "CKPT_DIR/latest_checkpointed_iteration.txt").read_text().strip() == str(first + 1)


@pytest.mark.parametrize("name", FP8)
def test_fp8_without_transformer_engine_is_the_only_refusal(name, inputs, tmp_path):
    _, argv = shrunk(name, steps=2)
    axes = [flag for flag in SMALL if flag.endswith("-parallel-size")]
    argv = without(argv, *axes, "--pipeline-model-parallel-layout")
    run = pretrain(*filled(argv, inputs, tmp_path), prepare=_offline, check=False)
    assert run.status == 2 and "--fp8-format" in run.output and "problems with" not in run.output, run.output
