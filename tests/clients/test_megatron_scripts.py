"""Megatron-LM's own `pretrain_gpt.py` and simple loop, unchanged, against our trainer on the same flags."""

import contextlib
import io
import re
import runpy
import subprocess
import sys

import pytest

from megatron.core._base.errors import UserError
from support import clients, token_files
from support.cuda_on_cpu import map_cuda_to_cpu
from support.ranks import launch
from support.reference import ROOT
from support.trainer import MOE, NULL_TOKENIZER, TINY, Run, run_here, torchrun, words

pytestmark = pytest.mark.slow

RELEASES = [9, 12, 13, 14, 15, 16, 17, 18, 19]
LOOP = "examples/run_simple_mcore_train_loop.py"
EVALUATING = "--eval-iters 1 --eval-interval 2"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
ROPE = "--position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear"
LINEAR = """--experimental-attention-variant gdn --linear-attention-freq 2 --linear-num-key-heads 2
    --linear-num-value-heads 2 --linear-key-head-dim 8 --linear-value-head-dim 8"""
TP, PP, EP = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
CP = "--context-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
NO_MASK = "--no-create-attention-mask-in-dataloader"
# By the number of ranks: flags, and the releases whose script can follow them.
CASES = {
    1: {
        "": RELEASES,
        f"{MOE} {ROPE} --use-rope-scaling --rope-scaling-factor 2 --transformer-impl local": RELEASES,
        f"{MOE} {ROPE} --multi-latent-attention --moe-layer-freq 2 --mtp-num-layers 1": RELEASES[1:],
        f"{MOE} {LINEAR}": RELEASES[1:],
        f"{MOE} --bf16 --moe-grouped-gemm {NO_MASK}": [19],
    },
    2: {
        f"{MOE} {TP} --sequence-parallel {DOCUMENTS}": RELEASES,
        f"{MOE} {EP} --use-distributed-optimizer --moe-grouped-gemm": RELEASES,
        f"{MOE} {INTERLEAVED}": RELEASES,
        f"{MOE} {CP} {ROPE} {NO_MASK}": [9, *RELEASES[2:]],
        f"{MOE} {PP} --mtp-num-layers 1 --dataloader-inter-document-masking {NO_MASK}": [19],
    },
    4: {f"{MOE} {TP} {PP} {EP} --expert-tensor-parallel-size 1 --sequence-parallel": [19]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the data, and a folder of scripts for each release."""
    folder = tmp_path_factory.mktemp("scripts")
    token_files.write(
        folder / "data", [[*text, 99] for text in token_files.random_documents([5, 9, 20] * 60)]
    )
    for release in RELEASES:
        beside = ["gpt_builders.py", "model_provider.py"] if release >= 15 else []
        tag = f"core_v0.{release}.0"
        clients.megatron_lm_files(folder / str(release), "pretrain_gpt.py", LOOP, *beside, tag=tag)
    return folder


def flags_of(folder, *more):
    return words(TINY, NULL_TOKENIZER, EVALUATING, "--split 8,1,1 --data-path", folder / "data", *more)


def theirs(folder, release, *flags):
    """Run the script as Python would, in this rank."""
    scripts, output, status = folder / str(release), io.StringIO(), 0
    for name in ("gpt_builders", "model_provider"):
        sys.modules.pop(name, None)
    sys.argv = [str(scripts / "pretrain_gpt.py"), *flags_of(folder, *flags)]
    sys.path.insert(0, str(scripts))
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except (UserError, AttributeError) as error:
            status = 1
            print(f"{type(error).__name__}: {error}")
    return Run(output.getvalue(), status)


def ours(folder, *flags):
    return run_here(["pretrain", *flags_of(folder, *flags)])


def _each(calls):
    map_cuda_to_cpu()
    return [function(*arguments) for function, *arguments in calls]


def run_each(ranks, *calls):
    by_run = zip(*launch(ranks, _each, calls, timeout=600), strict=True)
    return [Run("".join(run.output for run in runs), max(run.status for run in runs)) for runs in by_run]


def assert_same_training(run, expected, first=0):
    assert not run.status and not expected.status, run.output + expected.output
    assert len(run.steps) == len(expected.steps) - first > 0
    for name in ("lm loss", "grad norm"):
        assert run.column(name) == pytest.approx(expected.column(name)[first:], rel=1e-5), name
    assert run.evaluations == pytest.approx({when: expected.evaluations[when] for when in run.evaluations})
    assert run.evaluations


@pytest.mark.parametrize(("ranks", "flags"), [(ranks, flags) for ranks in CASES for flags in CASES[ranks]])
def test_their_script_trains_as_ours_does(folder, ranks, flags):
    releases = CASES[ranks][flags]
    expected, *runs = run_each(ranks, (ours, folder, flags), *((theirs, folder, r, flags) for r in releases))
    for release, run in zip(releases, runs, strict=True):
        print(f"release 0.{release}")
        assert_same_training(run, expected)


@pytest.mark.parametrize("release", [12, 19])
def test_a_run_resumes_in_another_layout_and_under_either_script(folder, tmp_path, release):
    """The run is made longer too, which only a record of the data's order survives."""
    schedule = MOE, "--lr-decay-style constant --override-opt-param-scheduler"
    longer, first, second = "--train-iters 200 --exit-interval 6", tmp_path / "theirs", tmp_path / "ours"
    token_files.write(tmp_path / "other", token_files.random_documents([30] * 60, seed=1))
    *starts, expected, resumed, crossed = run_each(
        2,
        (theirs, folder, release, *schedule, TP, "--save", first),
        (ours, folder, *schedule, TP, "--save", second),
        (ours, folder, *schedule, TP, longer, "--load", second),
        (theirs, folder, release, *schedule, TP, longer, "--load", first),
        (theirs, folder, release, *schedule, PP, longer, "--load", second),
    )
    assert_same_training(*starts)
    assert resumed.column("iteration") == [5, 6]
    assert_same_training(resumed, expected)
    assert crossed.column("lm loss") == pytest.approx(expected.column("lm loss"), rel=1e-3)
    other_data = "--load", first, "--data-path", tmp_path / "other"
    (refused,) = run_each(2, (theirs, folder, release, *schedule, TP, *other_data))
    assert "The training data has other content" in refused.output


def test_what_a_script_would_ignore_is_refused(folder):
    refusals = {
        (9, f"{MOE} --moe-layer-freq 2"): "a spec that ignores --moe-layer-freq",
        (9, f"{ROPE} --multi-latent-attention"): "multi_latent_attention=True; give the layer spec",
        (12, LINEAR): "--linear-attention-freq gives it linear attention",
        (17, "--dataloader-inter-document-masking"): "dataset ignores --dataloader-inter-document-masking",
        (19, "--fim-data"): "--fim-data is not supported",
        (19, "--inprocess-restart"): "--inprocess-restart is not",
    }
    runs = run_each(1, *((theirs, folder, *case) for case in refusals))
    for run, message in zip(runs, refusals.values(), strict=True):
        assert run.status and message in run.output, run.output


def test_a_loss_that_is_summed_over_the_context_twice_is_refused(folder):
    (run,) = run_each(2, (theirs, folder, 12, CP))
    assert run.status and "2 times too small" in run.output, run.output


def test_a_stage_without_the_documents_mask_is_refused_under_torchrun(folder):
    script = folder / "19/pretrain_gpt.py"
    run = torchrun(2, "tests/support/cuda_on_cpu.py", script, *flags_of(folder, INTERLEAVED, DOCUMENTS))
    assert run.status and "--reset-attention-mask would not hold" in run.output, run.output


def test_one_process_needs_no_launcher(folder):
    """This release calls `torch.distributed` whatever the number of ranks."""
    command = [sys.executable, "-m", "support.cuda_on_cpu", folder / "9/pretrain_gpt.py", *flags_of(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT / "tests")
    assert_same_training(Run(done.stdout + done.stderr, done.returncode), *run_each(1, (ours, folder)))


@pytest.mark.parametrize("release", [9, 12, 19])
def test_their_simple_loop_learns_saves_and_loads(folder, tmp_path, release):
    run = torchrun(2, "tests/support/cuda_on_cpu.py", folder / str(release) / LOOP, cwd=tmp_path)
    assert not run.status and run.output.count("Successfully loaded the model") == 2, run.output
    losses = [float(loss) for loss in re.findall(r"'lm loss': tensor\(([\d.]+)", run.output)]
    assert len(losses) == 10 and min(losses[-2:]) < min(losses[:2]) - 0.02
