"""Each way to hide or save traffic against our own plain path, on real ranks, with what is required of it.

Steps are timed on two one-thread ranks over a link of limited bandwidth, and the contenders take turns. The
planner predicts each step from the rates of a bare product, copy and all-to-all. The other cases count bytes
and tokens, which no link changes. The exit status is 1 if a requirement is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import _link, _runs, hot_experts, node_bytes, ring_memory, sharded_memory

TIMED = ("overlap", "replicas")
LEAST_SPEEDUP, MOST_PLANNER_ERROR = 1.35, 0.15
_MOST_ROUNDS = 100
_SECONDS_TO_START, _SECONDS_PER_ROUND = 120, 60


class Row(NamedTuple):
    case: str
    measured: str
    required: str
    holds: bool | None
    """None if nothing is required."""


def time_steps(cases: Sequence[str], rounds: int) -> dict[str, Any]:
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = _link.in_a_namespace(
            [sys.executable, "-m", "benchmarks._timed_steps", folder, str(rounds), *cases]
        )
        timeout = _SECONDS_TO_START + rounds * _SECONDS_PER_ROUND
        done = subprocess.run(command, env=environment, cwd=_runs.ROOT, timeout=timeout)
        if done.returncode:
            sys.exit("The timed ranks failed.")
        return json.loads(Path(folder, "results.json").read_text())


def _speedup(steps: dict[str, list[float]], plain: str, feature: str) -> tuple[float, str]:
    ratios = [slow / fast for slow, fast in zip(steps[plain], steps[feature], strict=True)]
    return median(ratios), f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def timed_rows(cases: Sequence[str], rounds: int) -> Iterator[Row]:
    found = time_steps(cases, rounds)
    slow = found["slow"]
    skewed = f"EP=2 with replicas, from {found['imbalance']:.2f} times the mean"
    _describe(slow)
    all_to_all = found["all_to_all_bytes"] / (1e9 * slow["rates"]["--measured-node-rate"])
    share = all_to_all / median(slow["steps"]["plain"])
    yield Row("All-to-all's share of the plain step", f"{share:.0%}", "37% to 43%", 0.37 <= share <= 0.43)
    if "overlap" in cases:
        ratio, text = _speedup(slow["steps"], "plain", "overlap")
        yield Row("EP=2 with overlap", text, f"at least {LEAST_SPEEDUP}x", ratio >= LEAST_SPEEDUP)
    if "replicas" in cases:  # So few tokens do not pay for sending an expert over this link.
        yield Row(skewed, _speedup(slow["steps"], "skewed", "replicas")[1], "", None)
    yield from _predictions(slow)
    if quick := found.get("quick"):
        _describe(quick)
        ratio, text = _speedup(quick["steps"], "skewed", "replicas")
        yield Row(skewed, text, "faster", ratio > 1)
        yield from _predictions(quick)


def _describe(link: dict[str, Any]) -> None:
    flags = " ".join(f"{flag} {value}" for flag, value in link["rates"].items())
    print(f"\nOn a link of {8e-6 * link['limit']:,.0f} Mbit/s for both ranks, planned with {flags}:")


def _predictions(link: dict[str, Any]) -> Iterator[Row]:
    for name, planned in link["planned"].items():
        measured = median(link["steps"][name])
        error = planned / measured - 1
        text = f"{planned:.2f} s for {measured:.2f} s, {error:+.0%}"
        holds = abs(error) <= MOST_PLANNER_ERROR
        yield Row(f"The planner's {name} step", text, f"within {MOST_PLANNER_ERROR:.0%}", holds)


def _nodes() -> Row:
    found = node_bytes.measure()
    plain, rows = (found[path] / found["ideal"] for path in ("plain", "nodes"))
    text = f"{rows:.3f} rows per token and node (plain: {plain:.2f})"
    return Row("Two nodes of four ranks, top-8", text, "within 5% of 1", abs(rows - 1) <= 0.05)


def _balance() -> Row:
    found = hot_experts.measure()
    text = f"{found['after']:.3f} times the mean (plain: {found['before']:.2f})"
    holds = found["before"] > 2 and found["after"] <= 1.15
    return Row("The busiest of 8 ranks, with replicas", text, "at most 1.15, from over 2", holds)


def _sharded() -> Row:
    found = sharded_memory.measure()
    ratio = (found["sharded"] - 2 * found["layer"]) / (found["whole"] / 4)
    text = f"{ratio:.3f} quarters, plus two layers"
    return Row("Sharded weights on 4 ranks", text, "at most 1.1 quarters", ratio <= 1.1)


def _ring() -> Row:
    found = ring_memory.measure()
    plain, ring = (4 * found[kind] / found["whole"] for kind in ("allgather", "ring"))
    text = f"{ring:.3f} quarters (all-gather: {plain:.2f})"
    return Row("Attention's peak in a ring at CP=4", text, "at most 1.2 quarters", ring <= 1.2)


COUNTED = {"nodes": _nodes, "balance": _balance, "sharded": _sharded, "ring": _ring}


def _show(row: Row) -> bool | None:
    verdict = {True: "holds", False: "MISSED", None: ""}[row.holds]
    print(f"  {row.case:<46}{row.measured:<46}{row.required:<27}{verdict}".rstrip(), flush=True)
    return row.holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=(*TIMED, *COUNTED), default=[*TIMED, *COUNTED])
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each contender")
    args = parser.parse_args()
    if not 1 <= args.rounds <= _MOST_ROUNDS:
        parser.error(f"--rounds must be from 1 to {_MOST_ROUNDS}.")
    verdicts: list[bool | None] = []
    if timed := [case for case in TIMED if case in args.cases]:
        verdicts += map(_show, timed_rows(timed, args.rounds))
    if counted := [measure for case, measure in COUNTED.items() if case in args.cases]:
        print("\nOn any link:")
        verdicts += (_show(measure()) for measure in counted)
    sys.exit(1 if False in verdicts else 0)


if __name__ == "__main__":
    main()
