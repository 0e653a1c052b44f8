"""`megatron evaluate` on imported models, against transformers and the harness's `hf` back end."""

import json
import math
import os
import sys

import pytest
import torch
import torch.nn.functional as F

from support import token_files
from support.ranks import launch
from support.trainer import run_here, words

TEXTS = [
    "The mill stood by the river, and the river ran past the mill.",
    "Zoë paid 3 € for the café's crème brûlée; 東京 is far from the river.",
    "A short one.",
    "The miller's cat slept by the wheel while the wheel turned and the river ran on and on. " * 3,
]
QUESTIONS = [
    {"question": "The mill stood by the", "choices": ["river", "cat", "wheel turned"], "label": 0},
    {"question": "Zoë paid ", "choices": ["3 €", "a", "b"], "label": 1},
    {"question": TEXTS[3], "choices": ["The", "far from"], "label": 1},
    {"question": "A short", "choices": ["one.", "two.", "mill"], "label": 2},
]
_ASKING = {"doc_to_text": "{{question}}", "doc_to_target": "{{choices[label]}}"}
TASKS = {
    "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    | _ASKING
    | {"doc_to_target": "label"},
    "scoring": {"output_type": "loglikelihood"} | _ASKING,
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
    "writing": {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_gen_toks": 6}}
    | _ASKING,
}


def jobs(*commands):
    runs = [run_here(words(*command)) for command in commands]
    assert not any(run.status for run in runs), [run.output[-1000:] for run in runs if run.status]


def imported(theirs, folder, texts):
    """Convert the model, and write the texts as a token file. Return its tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(theirs)
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    token_files.write(folder / "texts", documents)
    jobs(("convert --loader hf --load-dir", theirs, "--save-dir", folder / "ours", "--no-verify"))
    return torch.tensor([token for document in documents for token in document])


@torch.no_grad()
def their_loss(theirs, stream, length):
    from transformers import AutoModelForCausalLM

    model, total = AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32), 0.0
    for first in range(0, len(stream) - 1, length):
        window = stream[first : first + length + 1]
        total += F.cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="sum").item()
    return total / (len(stream) - 1)


def our_result(folder, ranks, *flags):
    output, prefix = folder / "result.json", folder / "texts"
    launch(
        ranks, jobs, ("evaluate --load", folder / "ours", "--data-path", prefix, "--output", output, *flags)
    )
    return json.loads(output.read_text())[str(prefix)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random Mixtral with a byte-level tokenizer that adds a BOS, its import, and the texts' tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast

    folder, pairs = tmp_path_factory.mktemp("imports"), Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>"]
    pairs.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, special_tokens=special)
    )
    pairs.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pairs, bos_token="<s>", eos_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_local_experts": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 48}
    config = MixtralConfig(vocab_size=290, bos_token_id=0, eos_token_id=1, initializer_range=0.3, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        MixtralForCausalLM(config).save_pretrained(folder / "theirs")
    tokenizer.save_pretrained(folder / "theirs")
    return folder, imported(folder / "theirs", folder, TEXTS)


@pytest.mark.more
def test_the_loss_is_that_of_transformers_and_the_bytes_those_of_the_text(tiny):
    folder, stream = tiny
    result, loss = our_result(folder, 1), their_loss(folder / "theirs", stream, 48)
    size = len("".join(TEXTS).encode())
    assert (result["tokens"], result["bytes"]) == (len(stream) - 1, size)
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(loss * (len(stream) - 1) / math.log(2) / size)


@pytest.mark.slow
def test_smollm2_agrees_with_transformers_on_one_and_three_ranks(tmp_path):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    theirs = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=patterns)
    stream = imported(theirs, tmp_path, TEXTS * 2)
    expected = their_loss(theirs, stream, 64)
    for ranks in (1, 3):
        result = our_result(tmp_path, ranks, "--seq-length 64")
        print(f"{ranks} ranks: {result}; transformers: {expected}")
        assert result["tokens"] == len(stream) - 1 and result["loss"] == pytest.approx(expected, abs=1e-4)
        assert result["bytes"] == len("".join(TEXTS * 2).removeprefix("The").encode())


@pytest.fixture(scope="module")
def tasks(tiny):
    folder = tiny[0] / "tasks"
    folder.mkdir()
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(question)}\n" for question in QUESTIONS))
    source = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, settings in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return folder


def _offline():
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")


def through_the_harness(folder, tasks):
    """Run both registered models, and then the command."""
    _offline()
    import lm_eval
    from lm_eval.tasks import TaskManager

    import megatron.harness  # noqa: F401

    def run(model, model_args, **settings):
        manager = TaskManager(include_path=tasks, include_defaults=False)
        outcome = lm_eval.simple_evaluate(
            model, model_args, device="cpu", batch_size=2, task_manager=manager, bootstrap_iters=0, **settings
        )
        responses = {name: [one["resps"] for one in samples] for name, samples in outcome["samples"].items()}
        return outcome["results"], responses

    hf = "hf", f"pretrained={folder / 'theirs'},dtype=float32"
    scores, responses = run(*hf, tasks=list(TASKS))
    _, ours = run("megatron-moe", f"load={folder / 'ours'}", tasks=list(TASKS))
    few_shot, _ = run(*hf, tasks=["scoring"], num_fewshot=2, limit=3)
    command = "evaluate --load", folder / "ours"
    jobs(
        (
            *command,
            "--include-path",
            tasks,
            "--tasks scoring --num-fewshot 2 --limit 3 --output",
            folder / "few",
        )
    )
    (folder / "broken.yaml").write_text("task: [")
    sampling = json.loads((tasks / "writing.yaml").read_text()) | {"generation_kwargs": {"temperature": 1}}
    (folder / "sampling.yaml").write_text(json.dumps(sampling))
    refused = [
        run_here(words(*command, "--tasks", folder / name)) for name in ("broken.yaml", "sampling.yaml")
    ]
    return scores, responses, ours, few_shot, refused


def in_parallel(folder, tasks):
    _offline()
    layout = "--pipeline-model-parallel-size 2"
    jobs(("evaluate --load", folder / "ours", "--tasks", tasks, layout, "--output", folder / "all"))


def _flat(nested):
    return [leaf for item in nested for leaf in _flat(item)] if isinstance(nested, list | tuple) else [nested]


def _assert_same_scores(path, expected):
    results = json.loads(path.read_text())
    assert results.keys() == expected.keys()
    for name, scores in expected.items():
        numbers = {key: value for key, value in scores.items() if "," in key and "stderr" not in key}
        assert numbers and {key: results[name][key] for key in numbers} == pytest.approx(numbers, rel=1e-4)


@pytest.mark.more
def test_the_harness_gets_the_answers_and_scores_of_its_hf_back_end(tiny, tasks):
    folder, _ = tiny
    scores, theirs, ours, few_shot, (broken, sampling) = launch(1, through_the_harness, folder, tasks)[0]
    for name in ("choosing", "scoring", "rolling"):
        assert _flat(ours[name]) == pytest.approx(_flat(theirs[name]), rel=1e-5), name
    assert ours["writing"] == theirs["writing"] and any(_flat(theirs["writing"]))
    _assert_same_scores(folder / "few", few_shot)
    assert broken.status and "Cannot load the task" in broken.output and "broken.yaml" in broken.output
    assert sampling.status and "only greedy" in sampling.output
    launch(2, in_parallel, folder, tasks)
    _assert_same_scores(folder / "all", scores)


def in_groups(folder, *commands):
    _offline()
    return [run_here(words("evaluate --load", folder / "ours", *command)) for command in commands]


@pytest.mark.slow
def test_a_group_of_tasks_gets_their_scores_and_their_mean(tiny, tasks, tmp_path):
    folder, members = tiny[0], ["choosing", "scoring"]
    group = {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    (tmp_path / "again.yaml").write_text(json.dumps(group | {"group": "again"}))
    overlapping = "--tasks", tmp_path, tasks
    by_name = "--tasks both,scoring --include-path", tasks, tmp_path, "--output", tmp_path / "a.json"
    by_file = "--tasks", tmp_path / "both.yaml", "--include-path", tasks, "--output", tmp_path / "b.json"
    *runs, refused = launch(1, in_groups, folder, by_name, by_file, overlapping)[0]
    assert not any(run.status for run in runs), [run.output[-1000:] for run in runs]
    assert refused.status and "cannot run together" in refused.output, refused.output
    for name in ("a.json", "b.json"):
        scores = {task: one["acc,none"] for task, one in json.loads((tmp_path / name).read_text()).items()}
        assert scores.pop("both") == sum(scores.values()) / 2 > 0 and scores.keys() == set(members)


def without_the_harness(folder):
    sys.modules["lm_eval"] = None
    return run_here(words("evaluate --tasks any --load", folder))


@pytest.mark.more
def test_a_missing_harness_is_named_with_its_install_command(tiny):
    (run,) = launch(1, without_the_harness, tiny[0] / "ours")
    assert run.status and "pip install lm-eval" in run.output
