"""A rank that is stuck, stopped or gone is named, and the job fails.

Rank 0 hosts the store, as it does without torchrun. The jobs mostly sleep, so all of them run at once.
"""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from staging import before, once, step

from megatron.cli import main
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training._monitor.watchdog import State, Watchdog, verdict
from support.ports import reserved_port
from support.ranks import _CONTEXT
from support.reference import ROOT
from support.trainer import Run, torchrun, words

TIMEOUT = "--hang-timeout-seconds 5"
EP = "--expert-model-parallel-size 2"


def spin():
    time.sleep(600)


def spin_and_hear_late():
    roll_call = Watchdog._roll_call
    Watchdog._roll_call = lambda watchdog: [roll_call(watchdog) for _ in range(3)][-1]
    spin()


def signal_self(number):
    os.kill(os.getpid(), number)


def fail():
    raise KeyError("a bug of the user's")


STOP, KILL = partial(signal_self, signal.SIGSTOP), partial(signal_self, signal.SIGKILL)
JOBS = {  # Ranks, flags, the rank at fault, and what it does in step 3.
    "stuck": (2, f"{EP} {TIMEOUT}", 1, spin),
    "late": (2, f"{EP} {TIMEOUT}", 1, spin_and_hear_late),
    "alone": (1, TIMEOUT, 0, spin),
    "stopped": (2, f"{EP} {TIMEOUT}", 1, STOP),
    "host stopped": (2, f"{EP} {TIMEOUT}", 0, STOP),
    "killed": (3, "--global-batch-size 6", 1, KILL),
    "host killed": (2, EP, 0, KILL),
    "raised": (2, EP, 1, fail),
    "slow": (2, f"--pipeline-model-parallel-size 2 --global-batch-size 24 {TIMEOUT}", 1, None),
}


def one_rank(rank, ranks, port, log, flags, culprit, fault):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if culprit is None:  # It stages itself, on every rank.
        fault()
    elif fault:
        before(TopKRouter, "forward", once(fault, culprit, 3))
    elif rank == culprit:  # Slow in each of 12 micro-batches.
        before(TopKRouter, "forward", lambda *_: time.sleep(0.7 * (step() == 3)))
    main(["pretrain", *flags])


def run_at_once(jobs, tiny_moe, folder):
    """For each job, each rank's output and exit status."""
    started, ports = {}, ExitStack()
    try:
        for name, (ranks, flags, *fault) in jobs.items():
            port = ports.enter_context(reserved_port())
            for rank in range(ranks):
                arguments = rank, ranks, port, folder / f"{name}{rank}", words(tiny_moe, flags), *fault
                started[name, rank] = _CONTEXT.Process(target=one_rank, args=arguments)
                started[name, rank].start()
        deadline = time.monotonic() + 150
        for (name, rank), process in started.items():
            if jobs[name][2:] != (rank, STOP):
                process.join(max(deadline - time.monotonic(), 0))
        return {
            key: Run((folder / "{}{}".format(*key)).read_text(), p.exitcode) for key, p in started.items()
        }
    finally:
        for process in started.values():
            process.kill()
        ports.close()


@pytest.fixture(scope="module")
def jobs(tiny_moe, tmp_path_factory):
    return run_at_once(JOBS, tiny_moe, tmp_path_factory.mktemp("hangs"))


@pytest.mark.parametrize("job", ["stuck", "late"])
def test_a_rank_stuck_in_its_router_is_named_once_and_every_rank_is_located(jobs, job):
    first, second = jobs[job, 0], jobs[job, 1]
    assert (first.status, second.status) == (1, 1)
    assert "hang: no progress for 5 s. rank 1 is stuck in the router of step 3, at " in first.output
    assert "(spin)" in first.output and "hang:" not in second.output
    assert "rank 0: waiting in token dispatch of step 3 (all-gather among 2 ranks)" in first.output


def test_a_single_process_is_watched_too(jobs):
    assert jobs["alone", 0].status == 1 and "rank 0 is stuck in the router" in jobs["alone", 0].output


@pytest.mark.parametrize(
    ("job", "witness", "culprit"),
    [("stopped", 0, 1), ("host stopped", 1, 0), ("killed", 0, 1), ("host killed", 1, 0)],
)
def test_a_stopped_or_killed_rank_is_named(jobs, job, witness, culprit):
    run = jobs[job, witness]
    assert run.status == 1 and f"rank {culprit} does not answer" in run.output, run.output
    assert f"rank {witness}" in run.output and "Traceback" not in run.output


def test_the_other_ranks_quote_an_exception(jobs):
    assert jobs["raised", 0].status == 1
    assert 'rank 1 has ended (KeyError: "a bug of the user\'s")' in jobs["raised", 0].output


@pytest.mark.slow
def test_without_the_flag_the_rank_is_named_before_and_at_the_timeout_of_the_collective(tiny_moe, tmp_path):
    job = 2, f"{EP} --distributed-timeout-minutes 1", 1, partial(time.sleep, 65)
    run = run_at_once({"job": job}, tiny_moe, tmp_path)["job", 0]
    assert "hang: no progress for 54 s. rank 1 is stuck in the router" in run.output
    assert run.status == 1 and "error on rank 0: rank 1 is stuck in the router of step 3" in run.output


@pytest.mark.slow
def test_under_torchrun_a_stopped_rank_0_is_named_and_the_others_are_located(tiny_moe):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = torchrun(
        2, "tests/diagnostics/stopped_rank.py", tiny_moe, EP, TIMEOUT, timeout=200, env=environment
    )
    assert run.status and "rank 0 does not answer: it is stopped or gone." in run.output
    assert "rank 1: waiting in token dispatch of step 3" in run.output


def test_a_step_longer_than_the_timeout_is_no_hang_while_any_rank_makes_progress(jobs):
    assert (jobs["slow", 0].status, jobs["slow", 1].status) == (0, 0), jobs["slow", 0].output
    assert jobs["slow", 1].steps[2]["elapsed time per iteration (ms)"] > 8000


def test_a_large_job_is_summed_up_in_a_few_lines():
    states = [State(where="waiting", waits=True)] * 1024
    assert verdict(states, set()).startswith("Every rank waits")
    states[700] = State(where="in data loading")
    assert verdict(states, set()).splitlines() == [
        "rank 700 is stuck in data loading.",
        "  rank 700: in data loading",
        "  rank 0, rank 1, rank 2, rank 3 and 1,019 more: waiting",
    ]
