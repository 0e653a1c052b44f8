"""What the tests of whole runs and their files share."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np

from megatron.training import _gpt, get_args
from support import checkpoints, token_files
from support.reference import ROOT
from support.trainer import words

LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
QUIET = "--hidden-dropout 0 --attention-dropout 0"


def write_tokens(prefix, seed=0, documents=100, change=lambda number, ids: ids):
    drawn = np.random.default_rng(seed).integers(0, 99, (documents, 40))
    return token_files.write(prefix, [change(number, ids) for number, ids in enumerate(drawn)])


def flip_a_bit(root, iteration):
    path = next(checkpoints.folder(root, iteration).glob("*.distcp"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _before_each_pass(action):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    step = _gpt.forward_step

    def with_action(batches, model):
        action(get_args().iteration + 1, model.training)
        return step(batches, model)

    _gpt.forward_step = with_action


def before_each_pass(action):
    """A `prepare` that has `action(step, is_training)` called before each micro-batch."""
    return partial(_before_each_pass, action)


def send_once(number, at, rank, step, _):
    if step == at and int(os.environ["RANK"]) == rank and not os.environ.get("SIGNAL_SENT"):
        os.environ["SIGNAL_SENT"] = "1"
        os.kill(os.getpid(), number)


def start(*command, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([sys.executable, *words(*command)], env=environment, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def children_of(pid):
    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True, timeout=30)
    return [int(word) for word in listed.stdout.split()]


def is_running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, timeout=30)
    return listed.stdout.strip()[:1] not in ("", "Z")


def kill(*pids):
    for pid in filter(is_running, pids):
        os.kill(pid, signal.SIGKILL)
