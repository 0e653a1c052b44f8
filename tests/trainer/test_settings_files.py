"""`--yaml-cfg` gives what the same command line would, and a run's own file repeats it."""

import json
import os
import re
import sys

import pytest
import yaml

from megatron.core._base.errors import ConfigError
from megatron.training import arguments
from megatron.training._checkpoint import saved_flags
from megatron.training._flags import validation
from support import token_files
from support.ranks import launch
from support.reference import ROOT
from support.trainer import MOCK, TINY, pretrain_each, run_here, words

FLAGS = """--num-layers 4 --lr 1e-2 --seed 12 --swiglu --disable-bias-linear --split 98,1,1 --num-experts 8
    --data-path 0.3 a 0.7 b --moe-layer-freq [0,1,1,1] --window-size 127,0 --recompute-modules moe mlp
    --wandb-exp-name no"""
PLAIN = """\
num-layers: 4  # A comment.
lr: 1e-2
seed: 012
swiglu: true
disable_bias_linear: yes
bf16: false
split: 98,1,1
--num-experts: 8
data-path: [0.3, a, 0.7, b]
moe-layer-freq: [0, 1, 1, 1]
window-size: [127, 0]
recompute-modules:
  - moe
  - mlp
wandb-exp-name: no
load: null
"""
MEGATRONS = """\
ENV_VARS:
  NCCL_ALGO: Ring
BASE_MODEL_ARGS: &BASE
  --num-layers: 2
  --lr: .01
MODEL_ARGS:
  --num-layers: 4
  <<: *BASE
  --seed: 1
  --seed: ${SEED}
  --swiglu:
  --disable-bias-linear: true
  --bf16: false
  --load: false
  --split: 98,1,1
  --num-experts: 8
  --data-path: $BLEND
  --moe-layer-freq: "'([0]*1+[1]*3)'"
  --window-size: 127,0
  --recompute-modules: "[moe mlp]"
  --wandb-exp-name: no
TEST_TYPE: regular
"""


def read(*flags):
    args = validation.read(words(*flags))
    if args._line.problems:
        raise ConfigError(args._line.problems)
    return validation.values(args)


@pytest.mark.parametrize("text", [PLAIN, MEGATRONS], ids=["plain", "megatron"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_values_of_the_command_line(text, encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "12")
    monkeypatch.setenv("BLEND", "0.3 a 0.7 b")
    (tmp_path / "f.yaml").write_text(text, encoding, newline="\r\n")
    assert read("--yaml-cfg", tmp_path / "f.yaml") == read(FLAGS)


def test_later_files_and_the_command_line_override(tmp_path):
    base, small = tmp_path / "base.yaml", tmp_path / "small.yaml"
    base.write_text(
        "lr: 1\nseed: 2\nswiglu: true\nbf16: true\ntrain-samples: 8\nsave: ${NOT_SET}\nsplit: 1,1"
    )
    small.write_text("seed: 3\nlr: 2\nbf16: false\nsplit: null")
    typed = "--lr 4 --swiglu false --train-samples null --save here"
    expected = read("--lr 4 --seed 3 --save here")
    assert read(typed, "--yaml-cfg", base, small) == expected
    assert read("--yaml-cfg", base, typed, "--yaml-cfg", small) == expected


LAUGHS = "A0: &a0 {x: 1}\n" + "".join(f"A{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("lr: 1\nnum-layer: 2", "line 2: --num-layer is not a known flag; did you mean --num-layers"),
        ("lr: 1\n\nnum-layers: two", "line 3: --num-layers: 'two' is not a whole number"),
        ("swiglu: 2", "line 1: --swiglu: this is a switch"),
        ("clip-grad: null", "line 1: --clip-grad: it cannot be unset"),
        ("clip-grad: false", "line 1: --clip-grad: 'false' is not a number"),
        ("save:", "line 1: --save: its value is empty"),
        ("save: ${NOT_SET}/run", r"line 1: --save: \$NOT_SET is not set"),
        ("save: ${OUT:-runs}", "line 1: --save: a variable is written"),
        ("save: !!python/object/apply:os.mkdir [made]", "line 1: the file is read as data"),
        ("save: {a: b}", "line 1: --save: .* not nested"),
        ("lr: 1\nmoe-layer-freq: [0]*3+[1]", "line 2 is not YAML"),
        ("lr: 1\n---\nlr: 2", "line 2 is not YAML"),
        ("- lr", "line 1: give one `flag: value`"),
        ("# Nothing.", "is empty"),
        ("lr: 1\nMODEL_ARGS: {--seed: 1}", "line 1: put lr under MODEL_ARGS"),
        ("yaml-cfg: other.yaml", "line 1: a file cannot name another"),
        ("fim-rate: 1", "line 1: --fim-rate is not supported"),
        pytest.param("lr: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(LAUGHS + "MODEL_ARGS: *a98", "line 1: --x is not a known flag", id="aliases"),
        pytest.param("#" * 2**23, "is over 4 MB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(text, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"f.yaml.*{named}"):
        read("--yaml-cfg f.yaml")
    assert not (tmp_path / "made").exists()


def test_a_script_finds_its_own_flags_in_the_file(tmp_path, monkeypatch):
    def add(parser):
        parser.add_argument("--width", type=int, required=True)
        parser.add_argument("--loud", action="store_true")
        parser.add_argument("--names", nargs="+")
        return parser

    (tmp_path / "f.yaml").write_text("width: 3\nloud: true\nnames: [a, b]\nlr: 2")
    monkeypatch.setattr(sys, "argv", words("script --yaml-cfg", tmp_path / "f.yaml", "--names c"))
    args = arguments.parse_args(add)
    assert (args.width, args.loud, args.names, args.lr, args.yaml_cfg) == (3, True, ["c"], 2, None)
    assert args._own_flags == {"--width": 3, "--loud": True, "--names": ["c"]}


def numbers(run):
    return [(step["iteration"], step["lm loss"], step["grad norm"]) for step in run.steps]


RUNS = [
    "--num-experts 4 --moe-layer-freq [0,1] --swiglu --window-size 4,0 --disable-bias-linear --bf16",
    "--num-experts 4 --moe-aux-loss-coeff 0 --recompute-activations --position-embedding-type yarn",
    """--num-experts 4 --moe-router-load-balancing-type sinkhorn --multi-latent-attention --optimizer sgd
    --rampup-batch-size 2 2 4""",
    """--optimizer dist_muon --use-mup --mup-base-hidden-size 16 --position-embedding-type yarn
    --no-yarn-correction-range-round-to-int --phase-transition-iterations 3,9""",
]


def test_the_written_settings_repeat_the_run(tmp_path):
    commands = []
    for number, flags in enumerate(RUNS):
        first = tmp_path / f"${number} a"
        length = "--train-samples 12" if "rampup" in flags else "--train-iters 4"
        commands.append(
            (TINY.replace("--train-iters 4", length), MOCK, flags, "--save", first, "--load", first)
        )
        commands.append(
            ("--yaml-cfg", first / "resolved_settings.yaml", "--save", tmp_path / f"again{number}")
        )
    runs = pretrain_each(commands)
    for first, again in zip(runs[::2], runs[1::2], strict=True):
        assert len(first.steps) >= 3 and numbers(again) == numbers(first)
    written = yaml.safe_load((tmp_path / "again0/resolved_settings.yaml").read_text())
    assert written["--moe-aux-loss-coeff"] == 0.01 and written["--seed"] == 1234


def from_two_folders(first, second):
    """Tune a mean of two checkpoints in its own folder, with relative paths, and repeat that elsewhere."""
    os.chdir(first)
    data = "--data-path 1 a 3 b --split 3,1 --full-validation --multiple-validation-sets"
    commands = [
        ("pretrain", TINY, MOCK, "--save trunk --save-interval 2"),
        ("average --load trunk --last 2 --save mean",),
        ("pretrain", TINY, data, "--use-checkpoint-args --load mean --save mean --metrics-file steps.jsonl"),
    ]
    runs = [run_here(words(*command)) for command in commands]
    os.chdir(second)
    return [*runs, run_here(words("pretrain --save again --yaml-cfg", first / "mean/resolved_settings.yaml"))]


def test_the_written_settings_work_from_another_folder_and_leave_the_first_run_alone(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    for seed, name in enumerate("ab"):
        token_files.write(first / name, token_files.random_documents([50] * 8, seed))
    *_, tuned, again = runs = launch(1, from_two_folders, first, second)[0]
    assert not any(run.status for run in runs), [run.output for run in runs]
    assert len(tuned.steps) == 4 and numbers(again) == numbers(tuned)
    written = yaml.safe_load((first / "mean/resolved_settings.yaml").read_text())
    assert written["--data-path"] == ["1", str(first / "a"), "3", str(first / "b")]
    assert [path.name for path in first.glob("steps*")] == ["steps.jsonl"]
    assert (second / "again/metrics.jsonl").exists()


def test_a_tokenizers_name_on_the_hub_is_no_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    absolute = saved_flags.TOKENIZER["tokenizer_model"].absolute
    assert (absolute("Qwen/Qwen3-8B"), absolute("mine")) == ("Qwen/Qwen3-8B", str(tmp_path / "mine"))


def test_a_restart_keeps_the_file_and_a_changed_resume_adds_one(tmp_path):
    trunk, tuned = tmp_path / "trunk", tmp_path / "tuned"
    run = TINY, MOCK, "--num-experts 4 --save", trunk, "--load", trunk
    first, tuning, _, changed, *repeats = pretrain_each(
        [
            (*run, "--exit-interval 2"),
            (TINY, MOCK, "--use-checkpoint-args --finetune --load", trunk, "--save", tuned),
            (*run, "--exit-interval 3"),
            (*run, "--hidden-dropout 0.3"),
            ("--yaml-cfg", trunk / "resolved_settings.yaml", "--save", tmp_path / "a"),
            ("--yaml-cfg", tuned / "resolved_settings.yaml", "--save", tmp_path / "b"),
            ("--yaml-cfg", trunk / "resolved_settings_from_3.yaml", "--save", tmp_path / "c"),
        ]
    )
    assert len(list(trunk.glob("*.yaml"))) == 2
    assert list(map(numbers, repeats)) == list(map(numbers, (first, tuning, changed)))


BILLIONS = {"mixtral-8x7b": 46.7, "qwen3-30b-a3b": 30.5, "olmoe-1b-7b": 6.9}


def plan(*flags):
    done = run_here(words("plan --json", *flags))
    assert not done.status, done.output
    return json.loads(done.output)


@pytest.mark.parametrize("name", BILLIONS)
def test_a_recipe_is_the_published_model_and_fits_its_gpus(name):
    recipe = ROOT / f"examples/recipes/{name}.yaml"
    gpus = re.search(r"on (\d+) GPUs", recipe.read_text())[1]
    found = plan("--yaml-cfg", recipe, "--world-size", gpus)
    assert round(found["parameters"] / 1e9, 1) == BILLIONS[name] and found["fits"]


def test_the_search_takes_a_recipe_whose_layout_needs_more_ranks():
    given = "--yaml-cfg", ROOT / "examples/recipes/mixtral-8x7b.yaml", "--world-size 16"
    found = plan(*given, "--search")
    assert "does not divide" in found["problems_of_the_given_layout"][0] and found["layouts"]
    for layout in found["layouts"][::4]:
        again = plan(*given, *layout["flags"], *(f"{flag} null" for flag in layout["remove_flags"]))
        assert again["fits"] and again["peak_memory_bytes"] == layout["peak_memory_bytes"]
    refused = run_here(words("plan --search", *given, "--moe-router-topk 9"))
    assert refused.status == 2 and "--moe-router-topk 9 is more than" in refused.output


def test_a_published_config_is_planned_as_transformers_builds_it(tmp_path):
    import torch
    import transformers

    config = transformers.Qwen3MoeConfig(num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert plan("--hf-config", tmp_path / "config.json")["parameters"] == theirs
    found = plan("--hf-config", tmp_path, "--world-size 8 --num-layers 8 --bf16 --search")
    assert found["parameters"] > theirs and found["layouts"]
    fields = json.loads((tmp_path / "config.json").read_text())
    quantised = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    expected = {
        f'"parameters": {theirs}': {"model_type": "sees_too", "text_config": fields, **quantised},
        "model_type = 'bert' is not supported": {"model_type": "bert"},
        "hidden_size = '2048' is of the wrong type": fields | {"hidden_size": "2048"},
    }
    for text, written in expected.items():
        (tmp_path / "config.json").write_text(json.dumps(written))
        assert text in run_here(words("plan --json --hf-config", tmp_path)).output
