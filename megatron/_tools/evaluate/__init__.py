"""`megatron evaluate`: a checkpoint's loss on whole data sets, and its scores on benchmarks."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron._tools import _trained
from megatron._tools.evaluate import flags, losses, model
from megatron.core._base.drafts import replacing
from megatron.core._base.errors import UserError, require
from megatron.core._parallel import comm
from megatron.training import training
from megatron.training.utils import print_rank_0

_START_OF_RESULTS = b'{\n  "'


def main(argv: Sequence[str]) -> None:
    args, tool = flags.read(argv)
    if not (args.data_path or args.data_args_path or tool.tasks):
        raise UserError("There is nothing to evaluate on; give --data-path PREFIX, or --tasks NAME.")
    output = _trained.checked_output(tool.output, _holds_results) if tool.output else None
    tasks = None
    if tool.tasks:
        require("lm_eval", needed_for="--tasks", install="pip install lm-eval")
        from megatron._tools.evaluate import benchmarks

        tasks = benchmarks.load(tool)
    results: dict[str, Any] = {}
    with training.started(args):
        sets = losses.open_sets(args)
        if tasks and (both := sets.keys() & tasks.names):
            raise UserError(f"{min(both)} is both a task and a --data-path; write the path as ./{min(both)}.")
        trainer = model.load(args)
        if sets:
            results |= losses.measure(trainer, sets)
            print_rank_0(losses.table(results))
        if tasks:
            results |= benchmarks.run(trainer, tasks, tool)
        if output and comm.rank(comm.world()) == 0:
            _write(output, results)


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START_OF_RESULTS)) == _START_OF_RESULTS


def _write(path: Path, results: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(f"{json.dumps(results, indent=2, allow_nan=False)}\n".encode())
