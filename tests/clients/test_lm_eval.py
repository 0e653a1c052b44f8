"""lm-evaluation-harness's `megatron_lm` back end on our checkpoints, against its `hf` back end on exports.

That back end always computes in bf16. So each model is scored as it is, to the noise of bf16, and once more
with the same weights in fp32, where any other difference would show.
"""

import json
import os

import pytest

from megatron.core._base.errors import UserError
from support import clients
from support.cuda_on_cpu import map_cuda_to_cpu
from support.ranks import launch
from support.reference import ROOT
from support.trainer import TINY, run_here, torchrun, words

# Whichever test comes first also waits for `scored`.
pytestmark = [clients.needs("lm_eval"), pytest.mark.timeout(1200)]

QUESTIONS = [
    {"question": "The mill stood by the", "choices": ["river", "cat", "wheel turned on"], "label": 0},
    {"question": "Zoë paid", "choices": ["3 €", "a", "nothing"], "label": 1},
    {"question": "The miller's cat slept while the wheel", "choices": ["ran", "far", "on"], "label": 1},
    {"question": "A", "choices": ["short one.", "two.", "mill"], "label": 2},
]
TASKS = {
    "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5},
    },
}
RUN = """--bf16 --mock-data --train-iters 1 --init-method-std 0.2 --seq-length 64 --max-position-embeddings 64
    --global-batch-size 2"""
LLAMA = """--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope
    --untie-embeddings-and-output-weights"""
MODELS = {
    "experts": f"{LLAMA} --num-experts 4 --group-query-attention --num-query-groups 2",
    "with a capacity": f"{LLAMA} --num-experts 4 --moe-expert-capacity-factor 0.5",
    "scaled rope": f"{LLAMA} --use-rope-scaling --rope-scaling-factor 32 --rotary-base 1e6",
    "latent": f"""{LLAMA} --multi-latent-attention --qk-layernorm --num-experts 4 --moe-layer-freq 2
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --mtp-num-layers 1
        --moe-shared-expert-intermediate-size 16""",
    "windows and sinks": f"{LLAMA} --window-size 4,0 --softmax-type learnable",
    "linear": f"""{LLAMA} --num-experts 4 --experimental-attention-variant gdn --linear-attention-freq 2
        --linear-num-key-heads 2 --linear-num-value-heads 2 --linear-key-head-dim 8
        --linear-value-head-dim 8""",
    "gpt2": "",
}
# Checkpoints, and the back end's arguments for each.
USUAL_CASES = [("trained", {"micro_batch_size": 3}), ("imported", {})]
CASES = {
    "experts": [*USUAL_CASES, ("trained", {}), ("imported", {"micro_batch_size": 5})],
    "gpt2": [("trained", {"seq_length": 64}), ("imported", {"seq_length": 64})],
}


def job(*command):
    run = run_here(words(*command))
    assert not run.status, run.output


def write_the_tokenizer(folder):
    """Byte-level, with a few merges. It adds no BOS, which the two back ends would treat differently."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, special_tokens=["</s>"])
    pairs.train_from_iterator([question["question"] for question in QUESTIONS], trainer)
    PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="</s>").save_pretrained(folder / "tokenizer")
    pairs.model.save(str(folder))


def write_the_tasks(folder):
    (folder / "tasks").mkdir()
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(question)}\n" for question in QUESTIONS))
    source = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, settings in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        task["doc_to_text"] = "{{question}}"
        (folder / f"tasks/{name}.yaml").write_text(json.dumps(task | settings))


def set_up(folder):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", MEGATRON_PATH=str(ROOT))
    os.environ["HF_HOME"] = str(folder / "home")
    map_cuda_to_cpu()


def answers(model, folder):
    """The log-likelihood of every choice, and the written texts. Only rank 0 gets them."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder / "tasks", include_defaults=False)
    outcome = lm_eval.evaluate(model, manager.load(list(TASKS)), bootstrap_iters=0)
    if outcome is None:
        return None
    choosing, writing = (sorted(outcome["samples"][name], key=lambda one: one["doc_id"]) for name in TASKS)
    likelihoods = [response[0][0] for sample in choosing for response in sample["resps"]]
    return likelihoods, [sample["resps"][0][0] for sample in writing]


def of_hf(folder, name):
    """Train a model for a step, export it, and import that again. Returns the answers of the export."""
    from lm_eval.models.huggingface import HFLM

    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder / "tokenizer"
    if name == "gpt2":
        tokenizer = "--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt"
        pieces = json.loads(tokenizer[1].read_text())
        tokenizer[1].write_text(json.dumps(pieces).replace("</s>", "<|endoftext|>"))
    trained, exported, imported = (folder / name / kind for kind in ("trained", "exported", "imported"))
    job("pretrain", TINY, RUN, MODELS[name], *tokenizer, "--save", trained)
    dropless = "--dropless" if "capacity" in name else ""
    job("convert --saver hf --no-verify --load-dir", trained, "--save-dir", exported, dropless)
    job("convert --loader hf --no-verify --load-dir", exported, "--save-dir", imported)
    return answers(HFLM(str(exported), device="cpu", dtype="float32", trust_remote_code=True), folder)


def of_megatron_lm(folder, checkpoint, **arguments):
    from lm_eval.models.megatron_lm import MegatronLMEval

    model = MegatronLMEval(load=str(checkpoint), **arguments)
    in_bf16 = answers(model, folder)
    model.model.float()
    return in_bf16, answers(model, folder)


def assert_same(ours, expected):
    (rough, _), (likelihoods, texts) = ours
    assert likelihoods == pytest.approx(expected[0], abs=1e-4)
    assert texts == expected[1] and any(texts)
    assert rough == pytest.approx(expected[0], rel=0.05)


def on_one_rank(folder):
    set_up(folder)
    write_the_tokenizer(folder)
    write_the_tasks(folder)
    results = {}
    for name in MODELS:
        expected = of_hf(folder, name)
        cases = CASES.get(name, USUAL_CASES)
        results[name] = (
            expected,
            [of_megatron_lm(folder, folder / name / kind, **given) for kind, given in cases],
        )
    with pytest.raises(UserError, match="count the padding on the left"):
        of_megatron_lm(folder, folder / "gpt2/trained", seq_length=64, micro_batch_size=2)
    return results


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_eval")
    return folder, launch(1, on_one_rank, folder, timeout=600)[0]


@pytest.mark.more
@pytest.mark.parametrize("name", MODELS)
def test_it_answers_as_the_hf_back_end_does(scored, name):
    expected, results = scored[1][name]
    for ours in results:
        assert_same(ours, expected)


def on_two_ranks(folder, layouts):
    set_up(folder)
    checkpoint = folder / "experts/trained"
    return [of_megatron_lm(folder, checkpoint, devices=2, micro_batch_size=3, **layout) for layout in layouts]


@pytest.mark.more
def test_on_two_devices(scored):
    layouts = [{}, {"expert_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}]
    for ours in launch(2, on_two_ranks, scored[0], layouts, timeout=300)[0]:
        assert_same(ours, scored[1]["experts"][0])


@pytest.mark.slow
def test_from_its_command_line(scored, tmp_path):
    folder, environment = scored[0], {"HF_HUB_OFFLINE": "1", "MEGATRON_PATH": str(ROOT)}
    model = f"--model megatron_lm --model_args load={folder}/experts/trained,devices=2,micro_batch_size=2"
    output = "--tasks choosing --log_samples --include_path", folder / "tasks", "--output_path", tmp_path
    script = "tests/support/cuda_on_cpu.py"
    run = torchrun(2, script, "-m lm_eval", model, *output, env=os.environ | environment, timeout=600)
    assert not run.status, run.output
    (file,) = tmp_path.rglob("samples_choosing*")
    samples = sorted(map(json.loads, file.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    likelihoods = [float(response[0][0]) for sample in samples for response in sample["resps"]]
    assert likelihoods == pytest.approx(scored[1]["experts"][0][0], rel=0.05)
