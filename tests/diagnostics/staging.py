"""Faults staged inside a forked rank, and what the run then says."""

import json
import os

from megatron.training import get_args


def rank():
    return int(os.environ["RANK"])


def step():
    """The one under way."""
    return get_args().iteration + 1


def before(owner, name, action):
    """Call `action`, with the same arguments, before each call of `owner.name`."""
    original = getattr(owner, name)

    def patched(*arguments, **keywords):
        action(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, patched)


def once(action, on_rank, in_step):
    done = []

    def guarded(*_, **__):
        if not done and (rank(), step()) == (on_rank, in_step):
            done.append(True)
            action()

    return guarded


def lines(run, start):
    return [line for line in run.output.splitlines() if line.startswith(start)]


def records(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
