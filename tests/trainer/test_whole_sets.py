"""`--full-validation`, `--multiple-validation-sets` and `megatron evaluate`, against one window at a time."""

import json
import re
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F

from megatron._tools import _trained
from megatron._tools.evaluate import flags as evaluate_flags
from megatron._tools.evaluate.model import load as load_trainer
from megatron._tools.evaluate.predictions import Predictor, Question
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import training
from support import own_routers, token_files
from support.ranks import launch
from support.reference import ROOT
from support.trainer import MOCK, MOE, NULL_TOKENIZER, TINY, pretrain_each, run_here, words

SETS = {
    "long": token_files.random_documents([40, 0, 3, 56, 9, 0]),
    "exact": token_files.random_documents([20, 13], seed=1),
    "short": token_files.random_documents([2, 3], seed=2),
}
"""Six samples and a part; exactly two; and less than one."""
MODELS = {
    "moe": f"{MOE} --num-layers 4",
    "capacity": f"{MOE} --moe-expert-capacity-factor 0.7",
    "sinkhorn": "--num-experts 4 --moe-router-load-balancing-type sinkhorn",
    "own": f"{MOE} {own_routers.flag('Threshold')}",
}


class WithoutPadding(TopKRouter):
    def routing(self, logits):
        return super().routing(logits)


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name, documents in SETS.items():
        token_files.write(folder / name, documents)
    shared = TINY, MOCK, "--init-method-std 0.3 --train-iters 2"
    pretrain_each([(*shared, flags, "--save", folder / f"{name}-run") for name, flags in MODELS.items()])
    return folder


def window_by_window(load, router=None, capacity=None):
    """Each set's loss and tokens, from a model that never sees padding."""
    flags = Namespace(load=load, ckpt_step=None, moe_router_class=router, spec=None, trust_remote_code=False)
    model, results = _trained.find(flags).load_model(), {}
    model.config.moe_expert_capacity_factor = capacity
    for name, documents in SETS.items():
        stream, total = torch.tensor([token for document in documents for token in document]), 0.0
        for first in range(0, len(stream) - 1, 16):
            window = stream[first : first + 17]
            logits = model(window[None, :-1], torch.arange(len(window) - 1)[None], None)[0]
            total += F.cross_entropy(logits.double(), window[1:], reduction="sum").item()
        results[name] = pytest.approx(total / (len(stream) - 1), abs=1e-5), len(stream) - 1
    return results


@pytest.fixture(scope="module")
def expected(here):
    return launch(1, window_by_window, here / "moe-run")[0]


def jobs(commands):
    return [run_here(["evaluate", *words(*command)]) for command in commands]


def evaluated(here, commands, ranks=1):
    """Each command's loss and tokens, by set."""
    outputs = [here / f"result{number}.json" for number in range(len(commands))]
    data = ("--data-path", *(here / name for name in SETS))
    lines = [
        (*data, "--load", *command, "--output", out) for command, out in zip(commands, outputs, strict=True)
    ]
    for run in launch(ranks, jobs, lines)[0]:
        assert not run.status and "bits per byte" in run.output, run.output
    results = [json.loads(output.read_text()) for output in outputs]
    return [
        {name: (r[str(here / name)]["loss"], r[str(here / name)]["tokens"]) for name in SETS} for r in results
    ]


PIPELINE = "--pipeline-model-parallel-size 2"
LAYOUTS = {
    1: ["", "--micro-batch-size 5"],
    3: ["", "--micro-batch-size 1"],
    4: [
        "--expert-model-parallel-size 4 --moe-token-dispatcher-type alltoall",
        "--expert-model-parallel-size 2 --tensor-model-parallel-size 2 --sequence-parallel",
        f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1 --expert-model-parallel-size 2",
        f"{PIPELINE} --context-parallel-size 2",
    ],
}


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_layout_counts_each_token_once(here, expected, ranks):
    for result in evaluated(here, [(here / "moe-run", layout) for layout in LAYOUTS[ranks]], ranks):
        assert result == expected


def test_padding_changes_no_routers_choice(here):
    own, dropping = own_routers.flag("Threshold"), "--micro-batch-size 1 --moe-expert-capacity-factor 0.7"
    cases = [
        (("sinkhorn-run",), {}),
        (("own-run", own), {"router": own.split()[1]}),
        (("capacity-run", dropping), {"capacity": 0.7}),
        (("capacity-run", dropping, "--context-parallel-size 2"), {"capacity": 0.7}),
        (("capacity-run", "--micro-batch-size 3"), {}),
    ]
    results = evaluated(here, [(here / name, *flags) for (name, *flags), _ in cases], ranks=2)
    for result, ((name, *_), settings) in zip(results, cases, strict=True):
        assert result == launch(1, window_by_window, here / name, **settings)[0]
    assert results[2] != results[4]


def predictions(load, layout):
    args, _ = evaluate_flags.read(words("--load", load, layout))
    with training.started(args):
        rows = [tuple(document[:16]) for documents in SETS.values() for document in documents]
        questions = [Question(row, position, 7) for row in rows for position in range(len(row))]
        answers = Predictor(args, load_trainer(args).model).answers(questions)
    return [number for answer in answers for number in answer]


def predictions_in_layouts(load, layouts):
    return [predictions(load, layout) for layout in layouts]


@pytest.mark.more
def test_benchmarks_get_the_same_predictions_in_every_layout(here):
    (alone,) = launch(1, predictions, here / "moe-run", "")
    for of_a_rank in launch(4, predictions_in_layouts, here / "moe-run", LAYOUTS[4]):
        assert of_a_rank == [pytest.approx(alone, abs=1e-4)] * len(LAYOUTS[4])


def test_the_trainer_reports_whole_sets_together_or_apart(here, expected, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    long, exact, short = (here / name for name in SETS)
    frozen = TINY, NULL_TOKENIZER, MODELS["moe"], "--finetune --lr 0 --global-batch-size 6 --train-iters 2"
    frozen += ("--eval-interval 1 --load", here / "moe-run", "--train-data-path", long, "--valid-data-path")
    apart = (long, exact, short, "--multiple-validation-sets")
    logs = ("--metrics-file", tmp_path / "metrics", "--tensorboard-dir", tmp_path)
    blend, named, sampled, miscounted = pretrain_each(
        [
            (*frozen, "1", long, "50", exact, "3", short, "--full-validation"),
            (*frozen, *apart, "--full-validation --validation-set-names", *SETS, *logs),
            (*frozen, *apart, "--eval-iters 1"),
            (*frozen, *apart, "--full-validation --validation-set-names one"),
        ],
        ranks=3,
        check=False,
    )
    total = sum(loss.expected * tokens for loss, tokens in expected.values())
    mean = total / sum(tokens for _, tokens in expected.values())
    assert list(blend.evaluations.values()) == pytest.approx([mean] * 3, abs=1e-5), blend.output
    scalars = EventAccumulator(str(tmp_path)).Reload()
    records = [json.loads(line) for line in (tmp_path / "metrics").read_text().splitlines()]
    for name, (loss, tokens) in expected.items():
        printed = re.findall(rf" validation-{name} loss at .*? lm loss value: (\S+)", named.output)
        assert list(map(float, printed)) == [loss] * 3
        assert [record[f"validation-{name}"] for record in records] == [
            {"lm loss": loss, "tokens": tokens}
        ] * 2
        assert scalars.Scalars(f"lm loss validation-{name} vs samples")[0].value == loss
    assert all(f" validation-{number} loss at iteration 2 " in sampled.output for number in range(3))
    assert miscounted.status and "1 names for 3 validation sets" in miscounted.output


def test_a_router_without_an_argument_for_padding_works_unless_it_drops_tokens(here, tmp_path):
    own = f"--moe-router-class {__name__}:WithoutPadding --moe-expert-capacity-factor 1"
    flags = TINY, NULL_TOKENIZER, MOE, own, "--train-iters 1 --save", tmp_path
    flags += ("--full-validation --train-data-path", here / "long", "--valid-data-path", here / "short")
    (dropless,) = pretrain_each([flags])
    (capped,) = launch(1, jobs, [("--load", tmp_path, own, "--data-path", here / "short")])[0]
    assert dropless.evaluations and capped.status and "padding_mask=None" in capped.output


def test_documents_stay_apart_as_in_training_and_the_trainers_loss_is_the_tools(here, tmp_path):
    flags = TINY, NULL_TOKENIZER, MODELS["capacity"], "--dataloader-inter-document-masking --train-iters 1"
    flags += ("--full-validation --train-data-path", here / "exact", "--valid-data-path", here / "long")
    (trained,) = pretrain_each([(*flags, "--init-method-std 0.3 --save", tmp_path)])
    (result,) = evaluated(here, [(tmp_path,)])
    assert list(trained.evaluations.values()) == [pytest.approx(result["long"][0], abs=1e-6)]


def test_training_has_its_capacity_again_after_a_full_validation(here):
    flags = TINY, NULL_TOKENIZER, MODELS["capacity"], "--train-iters 2 --train-data-path", here / "long"
    validating = "--full-validation --eval-interval 1 --valid-data-path", here / "short"
    plain, validated = pretrain_each([flags, (*flags, *validating)])
    assert validated.evaluations and validated.column("lm loss") == plain.column("lm loss")


def test_a_runs_settings_file_gives_the_data_but_not_the_checkpoint(here, expected, tmp_path):
    of_a_run, own, output = tmp_path / "run.yaml", tmp_path / "own.yaml", tmp_path / "out.json"
    data = f"data-path: {here / 'exact'}\nsplit: 1,1"
    of_a_run.write_text(f"lr: 1\nload: trunk\nckpt-step: 1\nmoe-router-topk: 1\n{data}")
    own.write_text(f"load: {here / 'moe-run'}\noutput: {output}")
    files = "--yaml-cfg", of_a_run, own
    alone, both, _ = launch(1, jobs, [files[:2], files, (*files, "--data-path", here / "long")])[0]
    assert alone.status and "--load is required" in alone.output, alone.output
    assert not both.status and re.search(r"exact +12 ", both.output), both.output
    assert json.loads(output.read_text())[str(here / "long")]["loss"] == expected["long"][0]


def test_a_share_and_checkpoints_of_the_first_release_are_evaluated(here):
    old = ROOT / "tests/checkpoint/version1"
    commands = [("--load", old / name, "--data-path", old / "corpus") for name in ("grouped", "latent")]
    commands.append(("--load", here / "moe-run", "--split 1,1 --data-path", here / "exact"))
    *earlier, share = launch(1, jobs, commands)[0]
    assert not any(run.status for run in earlier), [run.output for run in earlier]
    assert re.search(r"exact +12 ", share.output)


def test_bad_input_is_named_and_earlier_output_stays(here, tmp_path):
    output = tmp_path / "out.json"
    output.write_text("earlier")
    load, data = ("--load", here / "moe-run"), ("--data-path", here / "long")
    cases = {
        "nothing to evaluate on": load,
        "holds no checkpoint": ("--load", tmp_path, *data),
        "absent": (*load, "--data-path", tmp_path / "absent"),
        "no token to predict": (*load, *data, token_files.write(tmp_path / "one", [[5]])),
        "token id 500": (*load, *data, token_files.write(tmp_path / "foreign", [[1] * 40 + [500]])),
        "--moe-router-class support.own_routers:Threshold": ("--load", here / "own-run", *data),
        "differ in support.own_routers:Sparse": (*load, *data, own_routers.flag("Sparse")),
        "--hidden-size": (*load, *data, "--hidden-size 64"),
        "--eval-iters is for training": (*load, *data, "--eval-iters 3"),
        "--limit is for benchmarks": (*load, *data, "--limit 3"),
        "no share for validation": (*load, *data, "--split 1"),
        "is no file that can be written": (*load, *data, "--output", tmp_path),
        "holds something else": (*load, *data, "--output", here / "moe-run/metrics.jsonl"),
        "inside the checkpoint": (*load, *data, "--output", here / "moe-run/iter_0000002/a.json"),
    }
    runs = launch(1, jobs, [("--output", output, *flags) for flags in cases.values()])[0]
    for message, run in zip(cases, runs, strict=True):
        assert run.status and message in run.output, run.output
    assert output.read_text() == "earlier"
