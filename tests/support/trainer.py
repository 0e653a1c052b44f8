"""`pretrain_gpt.py` on forked ranks, which start far sooner than torchrun's, and its log as numbers."""

import contextlib
import gc
import io
import math
import re
import subprocess
import sys
from dataclasses import dataclass

from support.ranks import launch
from support.reference import ROOT

TINY = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 32
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 4
    --train-iters 4 --lr 1e-2 --log-interval 1 --eval-iters 0
"""
MOE = "--num-experts 4 --moe-aux-loss-coeff 0.01"
NULL_TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 100"
MOCK = f"--mock-data {NULL_TOKENIZER}"


@dataclass
class Run:
    output: str
    """Of all ranks, one after the other; then any error."""
    status: int

    @property
    def steps(self):
        """Each log line's fields by name, as floats where they are numbers."""
        steps = []
        for match in re.finditer(r"\] iteration +(\d+)/ *\d+ \|(.*)", self.output):
            fields = (field.strip().rpartition(": ") for field in match[2].split("|")[:-1])
            steps.append({"iteration": int(match[1])} | {name: _number(value) for name, _, value in fields})
        return steps

    def column(self, name):
        return [step[name] for step in self.steps]

    @property
    def evaluations(self):
        """The loss by the words after "validation loss at"."""
        found = re.findall(r"validation loss at (.*?) \| lm loss value: (\S+)", self.output)
        return {when: float(loss) for when, loss in found}


def words(*flags):
    """Strings are split at spaces; anything else, such as a path, is one word."""
    return [word for flag in flags for word in (flag.split() if isinstance(flag, str) else [str(flag)])]


def run_here(argv):
    """One `megatron` job in this process. The trainer changes process-wide state: use it in a forked rank."""
    from megatron.cli import main

    gc.freeze()  # An earlier run has undone the rank's own.
    output, status = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main(argv)
        except SystemExit as stop:
            status = 1 if isinstance(stop.code, str) else stop.code or 0
            print(stop.code if isinstance(stop.code, str) else "")
    return Run(output.getvalue(), status)


def call_no_link_slow():
    """A `prepare` that keeps out of a run's first lines the warning that a busy machine's links earn."""
    from megatron.training._monitor import links

    links._NEGLIGIBLE = math.inf


def _jobs(commands, prepare):
    if prepare:
        prepare()
    return [command() if callable(command) else run_here(words(*command)) for command in commands]


def jobs(*commands, prepare=None):
    """Any jobs of `megatron`, and functions between them, in a fresh process."""
    return launch(1, _jobs, commands, prepare, timeout=280)[0]


def pretrain_each(commands, ranks=1, prepare=None, check=True):
    """Run several command lines, one after the other, on the same ranks. Each rank first calls `prepare`."""
    by_rank = launch(ranks, _jobs, [("pretrain", *flags) for flags in commands], prepare)
    runs = [
        Run("".join(part.output for part in parts), max(part.status for part in parts))
        for parts in zip(*by_rank, strict=True)
    ]
    for run in runs:
        assert not (check and run.status), run.output
    return runs


def pretrain(*flags, **options):
    return pretrain_each([flags], **options)[0]


def torchrun(ranks, script, *flags, timeout=120, **options):
    """The real launcher, on a script of the repository."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*launcher, str(ROOT / script), *words(*flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    return Run(done.stdout + done.stderr, done.returncode)


def _number(text):
    try:
        return float(text)
    except ValueError:
        return text.strip()
