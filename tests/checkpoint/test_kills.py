import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import stress
import torch.distributed as dist
from saved_runs import assert_identical, stored

from megatron.core._base.errors import RunError
from megatron.training._rendezvous import fresh_prefix
from support.reference import ROOT
from support.trainer import MOCK, TINY, Run, pretrain, words


def test_a_few_kills(tiny, tmp_path):
    tally = stress.stress(tmp_path, tiny, rounds=2, kills=2, first_kind="tensor")
    assert tally.total() == 4 and all(tally[mode, "inside a save"] for mode in stress.MODES)


@pytest.mark.slow
def test_a_hundred_kills(tiny, tmp_path):
    assert stress.stress(tmp_path, tiny, rounds=20, kills=5).total() == 100


@pytest.mark.more
def test_torchrun_restarts_cost_only_the_steps_since_the_last_save(tiny, tmp_path):
    pretrain(*stress.command(tiny, 6, tmp_path / "whole")[1:], ranks=2)
    launcher = "-m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 1"
    flags = stress.command(tiny, 6, tmp_path / "killed", "--async-save --distributed-timeout-minutes 1")[1:]
    command = [sys.executable, *launcher.split(), ROOT / "tests/checkpoint/killed_once.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    _, after = done.stdout.split("successfully loaded checkpoint")
    assert Run(after, 0).column("iteration") == [3, 4, 5, 6]
    assert_identical(stored(tmp_path / "killed", 6), stored(tmp_path / "whole", 6))


@pytest.mark.more
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux signals a process when its parent dies.")
def test_ranks_end_with_a_killed_torchrun():
    launcher = "-m torch.distributed.run --standalone --nproc-per-node 2"
    command = words(launcher, ROOT / "pretrain_gpt.py", TINY, MOCK, "--train-iters 100000")
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as torchrun:
        assert any("] iteration" in line for line in torchrun.stdout)
        ranks = Path(f"/proc/{torchrun.pid}/task/{torchrun.pid}/children").read_text().split()
        torchrun.kill()
        try:
            torchrun.communicate(timeout=20)  # The pipe stays open as long as a rank lives.
        except subprocess.TimeoutExpired:
            for rank in ranks:
                os.kill(int(rank), signal.SIGKILL)
            raise


def test_each_attempt_gets_keys_of_its_own(tmp_path):
    def join(rank, seconds=30):
        return fresh_prefix(dist.FileStore(str(tmp_path / "store")), rank, 3, timedelta(seconds=seconds))

    with ThreadPoolExecutor(3) as ranks:
        first = set(ranks.map(join, range(3)))
        with pytest.raises(RunError, match="2 of 3 ranks did not start"):
            join(0, seconds=0.05)
        second = set(ranks.map(join, range(3)))
    assert len(first) == len(second) == 1 and first != second
