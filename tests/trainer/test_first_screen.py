"""What a user sees first: the example in each job's `--help`, and the log before the first step."""

import re
import shlex

import pytest

from megatron._tools import report
from megatron._tools._jobs import JOBS
from megatron.core._base.options import options
from megatron.training._flags import command_line
from support.trainer import MOCK, MOE, TINY, call_no_link_slow, pretrain_each, run_here

USUAL = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
    --moe-shared-expert-intermediate-size 32 --expert-model-parallel-size 2 --use-distributed-optimizer
    --moe-token-dispatcher-type alltoall --overlap-grad-reduce --moe-grouped-gemm --moe-permute-fusion
    --use-mcore-models --use-flash-attn --no-masked-softmax-fusion --transformer-impl transformer_engine
"""


def example(*argv):
    """The words after `megatron`, as a shell reads them from the help's first paragraph."""
    shown = run_here(argv)
    heading, command = shown.output.split("\n\n")[0].split("\n", 1)
    program, *words = shlex.split(command.replace("\\\n", ""))
    assert (shown.status, heading, program) == (0, "example:", "megatron") and "\nusage: " in shown.output
    return words


class Read(BaseException):
    """Ends a job once it has read its flags."""


@pytest.mark.parametrize("job", JOBS)
def test_the_help_starts_with_an_example_whose_flags_the_job_reads(job, monkeypatch):
    name, *flags = example(job, "--help")
    assert name == job
    if job == "report":
        assert report._parser().parse_args(flags).runs
        return
    if job == "launch":
        job, flags = "pretrain", flags[1:]
    read = command_line.read

    def read_and_stop(argv, classes, *rest):
        line = read(argv, classes, *rest)
        assert line.problems == [] and line.given
        # The tools that also take the trainer's flags need few of them.
        own = classes[:1] if job in ("plan", "verify-layout", "evaluate") else classes
        assert {field.name for field, declared in options(*own) if declared.required} <= line.given
        raise Read

    monkeypatch.setattr(command_line, "read", read_and_stop)
    with pytest.raises(Read):
        run_here([job, *flags])


def test_the_first_example_trains(tmp_path, monkeypatch):
    job, *flags = example("--help")
    monkeypatch.chdir(tmp_path)
    (run,) = pretrain_each([[*flags, "--train-iters 1 --eval-iters 0"]])
    assert job == "pretrain" and len(run.steps) == 1


def start_of(run):
    return run.output[: run.output.index(" [20")]


def test_the_start_of_a_usual_run_fits_a_screen_and_its_details_are_kept(tmp_path):
    flags = TINY, MOE, MOCK, USUAL, "--train-iters 2 --exit-interval 1"
    saving = *flags, "--save", tmp_path, "--load", tmp_path
    unsaved, asked, saved, _ = pretrain_each(
        [flags, (*flags, "--log-startup-details"), saving, saving], ranks=2, prepare=call_no_link_slow
    )
    screen = start_of(unsaved).splitlines()
    assert len(screen) <= 24 and max(map(len, screen)) <= 110, start_of(unsaved)
    assert "--log-startup-details" in start_of(unsaved) and "--moe-permute-fusion" in start_of(unsaved)
    assert f"details:    {tmp_path / 'startup.log'}" in saved.output

    kept = (tmp_path / "startup.log").read_text()
    assert re.findall(r"from iteration (\d+)", kept) == ["0", "1"]
    for detail in r"link: +EP, 2 ranks", r"hidden_dropout \.+ 0.1\n", r"software: .*torch 2\.":
        assert re.search(detail, kept) and re.search(detail, asked.output)
        assert not re.search(detail, unsaved.output + saved.output)


def test_the_start_names_the_optimizer_windows_sinks_and_mup():
    windows = "--window-size 7,0 --window-attn-skip-freq 2 --softmax-type learnable"
    muon = "--optimizer muon --use-mup --mup-base-hidden-size 16 --lr-decay-style cosine --min-lr 1e-3"
    plain, special = map(start_of, pretrain_each([(TINY, MOCK), (TINY, MOCK, windows, muon)]))
    assert "optimizer:  AdamW; learning rate 0.01" in plain
    signs = "a window of 8 tokens in 1 of 2 layers", "learnable attention sinks", "muP from hidden size 16"
    for sign in (*signs, "Muon", "cosine decay to 0.001"):
        assert sign in special and sign not in plain
