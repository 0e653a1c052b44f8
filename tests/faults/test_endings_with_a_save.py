"""With --save, no finished work is lost, however a run ends."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from small_runs import (
    before_each_pass,
    children_of,
    is_running,
    kill,
    send_once,
    start,
    wait_until,
    write_tokens,
)

from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.training import _stopping
from support.checkpoints import iterations, tensors
from support.trainer import jobs, pretrain, pretrain_each

TORCHRUN = "-m torch.distributed.run --standalone --nproc-per-node"
ENDLESS = "--train-iters 100000 --lr-decay-style constant"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(run, tmp_path, number):
    prepare = before_each_pass(partial(send_once, number, 3, 1))
    stopped, resumed, whole = pretrain_each(
        [(run, "--train-iters 8 --save", tmp_path)] * 2 + [(run, "--train-iters 8")], ranks=2, prepare=prepare
    )
    assert f"exiting at iteration 3: received {number.name}" in stopped.output
    assert resumed.column("lm loss") == whole.column("lm loss")[3:]


def interrupt_twice(step, _):
    if step == 2:
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)


def test_a_second_interrupt_aborts(run, tmp_path):
    aborted = pretrain(run, "--save", tmp_path, prepare=before_each_pass(interrupt_twice), check=False)
    assert aborted.status == 130 and not iterations(tmp_path)


def signal_and_crawl(in_training, step, is_training):
    _stopping._SECONDS_TO_FINISH_A_PASS = 0.1
    if step == 3 and is_training == in_training and not os.environ.get("HAS_STOPPED"):
        send_once(signal.SIGTERM, 3, 1, step, is_training)
        os.environ["CRAWLED"] = str(int(os.environ.get("CRAWLED", 0)) + 1)
        print(f"crawled {os.environ['CRAWLED']};")
        time.sleep(0.3)
    elif os.environ.get("CRAWLED") and step == 1:
        os.environ["HAS_STOPPED"] = "1"


@pytest.mark.parametrize(
    ("layout", "in_training"),
    [
        ("--expert-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce", True),
        pytest.param(
            "--pipeline-model-parallel-size 2 --num-layers 4 --num-virtual-stages-per-pipeline-rank 2",
            True,
            marks=pytest.mark.more,
        ),
        pytest.param("--pipeline-model-parallel-size 2", False, marks=pytest.mark.more),
    ],
    ids=["EP", "interleaved PP", "validation"],
)
def test_a_long_pass_is_given_up_and_leaves_no_trace(run, tmp_path, layout, in_training):
    flags = run, layout, "--micro-batch-size 1 --global-batch-size 64 --eval-iters 1 --eval-interval 2"
    flags += ("--moe-router-score-function sigmoid --moe-router-enable-expert-bias",)
    prepare = before_each_pass(partial(signal_and_crawl, in_training))
    commands = [
        (*flags, "--save", tmp_path / "cut"),
        (*flags, "--exit-interval 2 --save", tmp_path / "whole"),
    ]
    stopped, _ = pretrain_each(commands, ranks=2, prepare=prepare)
    assert (
        "exiting at iteration 2: received SIGTERM" in stopped.output and "crawled 24;" not in stopped.output
    )
    torch.testing.assert_close(tensors(tmp_path / "cut", 2), tensors(tmp_path / "whole", 2), rtol=0, atol=0)


def pause(step, _):
    time.sleep(0.1)


def test_a_run_saves_by_time_and_keeps_only_the_last(run, tmp_path):
    flags = run, "--train-iters 8 --save-interval-minutes 0.004 --save", tmp_path
    timed = pretrain(*flags, ranks=2, prepare=before_each_pass(pause))
    assert timed.output.count("successfully saved") >= 3 and iterations(tmp_path) == [8]


def overflow_from(first, step, _):
    if step != first:
        return
    plain_sum = torch.Tensor.sum

    def overflowing_sum(tensor, *arguments, **keywords):
        return plain_sum(tensor, *arguments, **keywords) * (torch.inf if tensor.requires_grad else 1)

    torch.Tensor.sum = overflowing_sum


def test_a_loss_that_overflows_saves_the_step_before(run, tmp_path):
    prepare = before_each_pass(partial(overflow_from, 3))
    failed = pretrain(run, "--save", tmp_path, ranks=2, prepare=prepare, check=False)
    assert failed.status and "not finite" in failed.output and iterations(tmp_path) == [2]


@pytest.mark.parametrize("steps", [7, 40])
def test_a_run_that_only_skips_fails_and_keeps_its_good_checkpoints(run, tmp_path, steps):
    flags = (
        run,
        "--no-check-for-nan-in-loss-and-grad --keep-last-checkpoints 1 --save-interval 1 --save",
        tmp_path,
    )
    prepare = before_each_pass(partial(overflow_from, 4))
    failed = pretrain(*flags, f"--train-iters {steps}", prepare=prepare, check=False)
    assert failed.status and "were all skipped" in failed.output and iterations(tmp_path) == [2, 3]


def test_weights_that_overflow_are_never_saved(run, tmp_path):
    flags = "--no-check-for-nan-in-loss-and-grad --keep-last-checkpoints 2 --save-interval 1 --lr 1e30"
    failed = pretrain(run, flags, "--save", tmp_path, check=False)
    assert failed.status and "overflowed by iteration 1" in failed.output and not iterations(tmp_path)


def one_bad_id(number, ids):
    ids[7] = 500 if number == 31 else ids[7]
    return ids


def test_an_id_beyond_the_vocabulary_is_named_after_a_save(run, tmp_path):
    data = write_tokens(tmp_path / "bad", change=one_bad_id)
    flags = run, "--train-iters 60 --data-path", data, "--save", tmp_path / "run"
    failed = pretrain(*flags, ranks=2, check=False)
    assert failed.status and failed.output.count(f"{data} holds token id 500 in document 31") == 2
    assert iterations(tmp_path / "run") == [len(failed.steps)]


def test_bad_data_is_no_overflow(run, tmp_path):
    data, root = write_tokens(tmp_path / "bad", change=one_bad_id), tmp_path / "run"
    flags = "--train-iters 60 --fp16 --initial-loss-scale 64 --hysteresis 1 --data-path", data, "--save", root
    assert pretrain(run, *flags, check=False).status
    assert load_common_state_dict(next(root.glob("iter_*")))["optimizer"]["grad_scaler"]["scale"] == 64


def change_file(how, path, step, _):
    if step == 2 and not os.environ.get("CHANGED"):
        os.environ["CHANGED"] = "1"
        if how == "touched":
            os.utime(path, (1, 1))
        elif how == "cut":
            os.truncate(path, 100)
        else:
            path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("how", ["cut", "overwritten", "touched"])
def test_a_token_file_that_changes_is_named_after_a_save(run, tmp_path, how):
    data = write_tokens(tmp_path / "data")
    prepare = before_each_pass(partial(change_file, how, tmp_path / "data.bin"))
    flags = run, "--train-iters 20 --data-path", data, "--save", tmp_path / "run"
    ended = pretrain(*flags, prepare=prepare, check=False)
    assert (f"{data}.bin was changed" in ended.output) == bool(ended.status) == (how != "touched")
    assert iterations(tmp_path / "run") == [len(ended.steps)]


def small_disk():
    shutil.disk_usage = lambda _: (10**6, 10**6 - 1000, 1000)


def in_a_folder_of_its_own(root):
    (root / os.environ["RANK"]).mkdir()
    os.chdir(root / os.environ["RANK"])


def test_a_save_folder_that_cannot_serve_is_refused_before_the_first_step(run, tmp_path):
    unshared = pretrain(
        run, "--save run", ranks=2, prepare=partial(in_a_folder_of_its_own, tmp_path), check=False
    )
    full = pretrain(run, "--save", tmp_path / "full", prepare=small_disk, check=False)
    (unset,) = jobs(("pretrain", run, "--save="))
    assert "another folder on rank 1" in unshared.output and "has 1.0 kB free" in full.output
    assert "--save : its value is empty" in unset.output
    assert all(refused.status and not refused.steps for refused in (unshared, full, unset))


def test_a_folder_serves_one_run_and_a_killed_one_holds_no_lock(run, tmp_path):
    flags = run, ENDLESS, "--save-interval 20 --keep-last-checkpoints 1 --save", tmp_path
    first = start("-m megatron.cli pretrain", *flags, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: iterations(tmp_path))
        second = pretrain(*flags, check=False)
    finally:
        first.kill()
        first.wait(30)
    assert second.status and "another run is saving there" in second.output and not second.steps
    assert pretrain(*flags, "--exit-interval 10").steps


def test_training_outlasts_the_reader_of_its_log(run, tmp_path):
    process = start("-m megatron.cli pretrain", run, "--save", tmp_path)
    process.stdout.close()
    assert process.wait(120) == 0 and iterations(tmp_path) == [4]


@pytest.mark.more
def test_the_time_limit_counts_from_the_launch(run, tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import os, time\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    time.sleep(20)\n"
        "    raise SystemExit(1)\n"
        "from megatron.cli import main\n"
        "main()\n"
    )
    flags = run, ENDLESS, "--exit-duration-in-mins 0.33"
    output, _ = start(TORCHRUN, "1 --max-restarts 1", script, "pretrain", *flags).communicate(timeout=200)
    assert "exiting at iteration 1: --exit-duration-in-mins" in output, output


@pytest.mark.more
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
@pytest.mark.parametrize("launcher", [f"{TORCHRUN} 2 -m megatron.cli pretrain", "-m megatron.cli launch 2"])
def test_no_rank_outlives_a_launcher_that_is_killed_while_they_start(run, launcher):
    process = start(launcher, run, ENDLESS, stdout=subprocess.DEVNULL)
    try:
        ranks = wait_until(lambda: len(found := children_of(process.pid)) == 2 and found)
    finally:
        process.kill()
    try:
        wait_until(lambda: not any(map(is_running, ranks)), 90)
    finally:
        kill(*ranks)


def listening(pids):
    """The addresses, in the kernel's hexadecimal, on which these processes listen."""
    links = []
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # A rank opens and closes files all the time.
                links.append(os.readlink(descriptor))
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]  # A kernel without IPv6 lacks the second.
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


@pytest.mark.more
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_launch_listens_only_on_loopback_and_saves_on_sigterm(run, tmp_path):
    process = start("-m megatron.cli launch 2", run, ENDLESS, "--log-interval 1000 --save", tmp_path)
    try:
        next(line for line in process.stdout if "] iteration" in line)
        assert listening([process.pid, *children_of(process.pid)]) == {"0100007F"}
        process.terminate()
        output, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 0 and "received SIGTERM" in output and iterations(tmp_path)
