"""Kill ranks with SIGKILL at seeded moments, restart the same command, and compare with an unbroken run.

    python tests/checkpoint/stress.py --kills 100

A moment is the nth event of one kind on one rank: a module's forward pass, the write of one tensor, or an
operation on a file or folder of the checkpoints. The last include those of loading and pruning.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
from saved_runs import EP2, HARDEST, assert_identical, curve, stored, write_corpus

from megatron import cli
from support.ranks import launch
from support.trainer import Run, words

RANKS = 2
MODES = {"synchronous": "", "asynchronous": "--async-save"}
STEPS_PER_KILL = 4
"""Moments are drawn from a restart of this many steps, with two saves."""
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def command(tiny, steps, root, *more):
    flags = f"{HARDEST} {EP2} --bf16 --train-iters {steps} --save-interval 2 --keep-last-checkpoints 1"
    return ["pretrain", *words(tiny, flags, "--load", root, "--save", root, *more)]


def arm(root, moment):
    """Count this process's events, and die at `moment`: a rank, a kind of event and its number."""
    counts, rank, save = Counter(), int(os.environ["RANK"]), torch.save

    def tick(kind):
        counts[kind] += 1
        if (rank, kind, counts[kind]) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        # A folder's files are deleted by their bare names.
        if event in _FILE_EVENTS and (str(root) in str(arguments[0]) or event == "os.remove"):
            tick("file")

    sys.addaudithook(audit)
    torch.save = lambda *arguments, **keywords: (save(*arguments, **keywords), tick("tensor"))[0]
    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: tick("forward"))
    return counts


def _rank(argv, root, log, moment):
    counts = arm(root, moment)
    with (
        log.open("a", buffering=1) as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        cli.main(argv)
    return dict(counts)


def _launch(argv, root, moment=None):
    """The run's output, and each rank's event counts if it lived."""
    log, counts = root.with_suffix(".log"), None
    log.write_text("")
    try:
        counts = launch(RANKS, _rank, argv, root, log, moment)
    except AssertionError as error:
        assert moment and re.match(r"exit codes .*-9", str(error)), f"{error}\n{log.read_text()}"
    assert (counts is None) == bool(moment), f"{moment} never came"
    return Run(log.read_text(), 0), counts


def stress(scratch, tiny, rounds, kills, seed=0, report=lambda line: None, first_kind=None):
    """Each round is one run that is killed `kills` times. Returns the kills by mode, and how they fell."""
    steps, generator, tally = STEPS_PER_KILL * kills + 4, random.Random(seed), Counter()
    whole = scratch / "unbroken"
    expected = curve(_launch(command(tiny, steps, whole), whole)[0])
    probe = scratch / "probe"
    probing = command(tiny, steps, probe, f"--exit-interval {STEPS_PER_KILL}")
    of_a_start, of_a_resume = (_launch(probing, probe)[1] for _ in range(2))
    for number in range(rounds):
        mode, root, saved = list(MODES)[number % 2], scratch / f"round{number}", 0
        for attempt in range(kills + 1):
            rank, kind = generator.randrange(RANKS), generator.choice(["forward", "tensor", "file", "file"])
            kind = first_kind if first_kind and not attempt else kind
            events = of_a_resume if any(root.glob("iter_*")) else of_a_start
            moment = (rank, kind, generator.randint(1, events[rank][kind])) if attempt < kills else None
            drafts = {(path, path.stat().st_mtime_ns) for path in root.glob(".iter_*")}
            run, _ = _launch(command(tiny, steps, root, MODES[mode]), root, moment)
            assert "is damaged" not in run.output and "which is missing" not in run.output, run.output
            for step in curve(run):
                assert int(step["iteration"]) > saved, f"{moment} went back before iteration {saved}"
                assert step in expected, (moment, step)
            saved = max([saved, *map(int, re.findall(r"saved checkpoint from iteration +(\d+)", run.output))])
            if moment:
                inside = {(path, path.stat().st_mtime_ns) for path in root.glob(".iter_*")} - drafts
                tally[mode, "inside a save" if inside else "elsewhere"] += 1
                report(f"{mode}: killed at {moment}, saved up to {saved}, left {[p.name for p, _ in inside]}")
        assert_identical(stored(root, steps), stored(whole, steps))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="rounded up to a multiple of 5")
    parser.add_argument("--seed", type=int, default=0)
    flags, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        tiny = write_corpus(Path(name) / "corpus")
        tally = stress(Path(name), tiny, -(-flags.kills // 5), 5, flags.seed, lambda s: print(s, flush=True))
    for (mode, where), count in sorted(tally.items()):
        print(f"{count:4} {mode}, {where}")
    seconds = time.monotonic() - start
    print(f"{tally.total()} kills in {seconds:.0f} s; every run ended bitwise equal to the unbroken one")


if __name__ == "__main__":
    main()
