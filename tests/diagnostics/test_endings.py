"""The report and a background save outlast NCCL's abort and torchrun's SIGTERM.

gloo runs the collectives. Their failures follow `ProcessGroupNCCL.cpp`: the main thread stays blocked, the
group records an error, and after a sleep the process is aborted. The jobs mostly sleep, so all run at once.
"""

import ctypes
import multiprocessing
import os
import resource
import signal
import threading
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from staging import before, once, rank, step
from test_hangs import run_at_once
from torch._C._distributed_c10d import ErrorType

from megatron.core._base import phases
from megatron.core._parallel import comm
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training._checkpoint import store
from megatron.training._monitor import nccl, watchdog
from megatron.training._monitor.sigterm import Sigterm
from support.ranks import launch
from support.rehearsal.process import Settings, rehearsed

EP = "--expert-model-parallel-size 2"
DEFAULT_DUMP_MILLISECONDS = 250
"""For torch's 15,000, so that a save need not take over a minute to be at risk."""
error, for_good = ErrorType.SUCCESS, ExitStack()


def block():
    """As in a CUDA call: other threads run, and Python's signal handlers do not."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    ctypes.CDLL(None).sleep(600)


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def in_step_3(action, on_rank):
    before(TopKRouter, "forward", once(action, on_rank, 3))


def slow_disk(seconds):
    before(store, "save", lambda *_: time.sleep(seconds))


def stuck_until_the_rehearsals_timeout(folder):
    ledger = folder / "ledger"
    ledger.mkdir(exist_ok=True)
    os.environ["LOCAL_RANK"] = str(rank())
    for_good.enter_context(rehearsed(Settings(limits_waits=False), ledger))
    slow_disk(2)
    in_step_3(lambda: (time.sleep(30), abort()), 1)


def stuck_with_no_watchdog(folder):
    stuck_until_the_rehearsals_timeout(folder)
    slow_disk(60)
    watchdog.Watchdog._watch = lambda _: None


def stuck_with_a_slow_disk():
    slow_disk(20)
    in_step_3(block, 1)


def groups_record_errors():
    made = nccl.Errors.__init__
    backend = SimpleNamespace(name=lambda: "nccl", get_error=lambda: error)

    def as_nccl(errors, groups):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "get_backend", lambda _: "nccl")
            patch.setattr(dist.ProcessGroup, "_get_backend", lambda *_: backend)
            made(errors, groups)

    nccl.Errors.__init__, nccl.DUMP_SECONDS = as_nccl, 3


def fail_as_nccl():
    global error
    error = ErrorType.COMM_ERROR
    dump = int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", DEFAULT_DUMP_MILLISECONDS))
    threading.Timer(4 * dump / 1000, abort).start()
    with phases.phase(None, phases.Call("all-reduce", comm.world())):
        block()


def link_breaks():
    groups_record_errors()
    slow_disk(12)
    in_step_3(fail_as_nccl, rank())


def after_the_save(action):
    def later():
        for thread in threading.enumerate():
            if thread.name == "checkpoint-writer":
                thread.join(60)
        action()

    return later


def rank_dies_on_another_machine():
    groups_record_errors()
    in_step_3(after_the_save(abort if rank() == 1 else fail_as_nccl), rank())


def terminated_while_blocked():
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    block()


def rank_dies_on_this_machine():
    in_step_3(after_the_save(abort if rank() == 1 else terminated_while_blocked), rank())


def time_is_up():
    watchdog._SECONDS_TO_BEGIN_A_SAVE = 3
    slow_disk(8)
    in_step_3(terminated_while_blocked, rank())


def driver_is_locked():
    """Every CUDA call blocks. A query keeps the interpreter's lock meanwhile, and a wait does not."""

    def locking(function):
        def call(*_):
            if threading.current_thread() is not threading.main_thread() and step() == 3:
                function(600)
            return True

        return call

    event = SimpleNamespace(
        query=locking(ctypes.PyDLL(None).sleep), synchronize=locking(time.sleep), elapsed_time=lambda _: 1.0
    )
    phases.event = lambda: event
    with_gpu = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: -1)
    with_gpu.is_available, with_gpu.set_device = with_gpu.is_initialized, torch.cuda.set_device
    watchdog.torch = phases.torch = SimpleNamespace(cuda=with_gpu, compiler=torch.compiler)
    in_step_3(block, 0)


JOBS = {  # Ranks, flags, and what is staged on each.
    "timeout": (2, f"{EP} --distributed-timeout-minutes 0.4", stuck_until_the_rehearsals_timeout),
    "hang": (2, f"{EP} --hang-timeout-seconds 5", stuck_with_a_slow_disk),
    "link": (2, EP, link_breaks),
    "remote": (2, EP, rank_dies_on_another_machine),
    "local": (2, EP, rank_dies_on_this_machine),
    "preempted": (2, EP, time_is_up),
    "alone": (1, "", time_is_up),
    "locked": (1, "--hang-timeout-seconds 5", driver_is_locked),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("endings")


@pytest.fixture(scope="module")
def jobs(tiny_moe, folder):
    staged = {}
    for name, (ranks, flags, stage) in JOBS.items():
        flags += f" --async-save --save-interval 2 --save {folder / name}"
        staged[name] = ranks, flags, None, partial(stage, folder) if name == "timeout" else stage
    unwatched = folder / "unwatched"
    unwatched.mkdir()
    flags = f"{JOBS['timeout'][1]} --async-save --save-interval 2 --save {unwatched / 'saved'}"
    staged["unwatched"] = 2, flags, None, partial(stuck_with_no_watchdog, unwatched)
    return run_at_once(staged, tiny_moe, folder)


@pytest.mark.more
def test_without_the_watchdog_an_abort_leaves_no_report_and_no_checkpoint(jobs, folder):
    run = jobs["unwatched", 0]
    assert run.status == -signal.SIGABRT and "timed out" in run.output, run.output
    assert "hang:" not in run.output and not (folder / "unwatched/saved/iter_0000002").exists()


@pytest.mark.more
@pytest.mark.parametrize("job", JOBS)
def test_the_save_in_flight_is_finished(jobs, folder, job):
    found = store.find(folder / job)
    assert found and found.name == "iter_0000002", jobs[job, 0].output


@pytest.mark.more
@pytest.mark.parametrize(
    ("job", "status", "report"),
    [
        ("timeout", -signal.SIGABRT, "hang: no progress for 18 s. rank 1 is stuck in the router of step 3"),
        ("hang", 1, "hang: no progress for 5 s. rank 1 is stuck in the router of step 3"),
        (
            "link",
            1,
            "a collective of rank 0, rank 1 has failed. Every rank waits for another: a link is down",
        ),
        ("remote", 1, "a collective of rank 0, rank 1 has failed. rank 1 does not answer"),
        ("local", -signal.SIGTERM, "SIGTERM on rank 0. rank 1 does not answer"),
        ("locked", 1, "hang: no progress for 5 s. rank 0 is stuck in the router of step 3"),
    ],
)
def test_the_cause_is_reported_once_before_the_process_ends(jobs, job, status, report):
    output = "".join(jobs[job, number].output for number in range(JOBS[job][0]))
    assert output.count(report) == 1 and jobs[job, 0].status == status, output


@pytest.mark.more
def test_sigterm_to_a_healthy_job_ends_it_and_blames_no_rank(jobs):
    for run in jobs["preempted", 0], jobs["preempted", 1], jobs["alone", 0]:
        assert run.status == -signal.SIGTERM and "does not answer" not in run.output, run.output


def terminate_a_forked_worker():
    listener, context = Sigterm(), multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(60)))
    worker.start()
    assert started.wait(30)
    worker.terminate()
    worker.join(30)
    has_come = listener.has_come()
    listener.close()
    return worker.exitcode, has_come, signal.getsignal(signal.SIGTERM)


def test_a_forked_workers_sigterm_is_its_own():
    assert launch(1, terminate_a_forked_worker) == [(-signal.SIGTERM, False, signal.SIG_DFL)]
