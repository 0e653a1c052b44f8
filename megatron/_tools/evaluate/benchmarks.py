"""`--tasks`: finding the tasks of lm-evaluation-harness, and running them."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import numpy as np
import yaml
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from megatron._tools.evaluate.flags import EvaluateConfig
from megatron._tools.evaluate.harness import MegatronMoE
from megatron.core._base.errors import UserError
from megatron.training._loop import Trainer
from megatron.training.utils import print_rank_0

_SUFFIXES = (".yaml", ".yml")


class Tasks(NamedTuple):
    manager: Any
    loaded: list[Any]
    """The groups, and the tasks that are in none."""
    names: set[str]


def load(tool: EvaluateConfig) -> Tasks:
    """Read the tasks and their data, which is done before the model is, so that a mistake shows soon."""
    words = []
    for word in tool.tasks or ():
        words += [word] if Path(word).exists() else word.split(",")
    folders = list(tool.include_path or ())
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"--include-path {folder} is no folder; check the path.")
    folders += [word for word in words if _task_files(word) and Path(word).is_dir()]
    of_groups = (str(file.parent) for word in words for file in _task_files(word) if _group_in(file))
    folders = list(dict.fromkeys([*folders, *of_groups]))
    manager = TaskManager(include_path=folders, include_defaults=False)
    is_local = all(_task_files(word) or word in manager.all_tasks for word in words)
    if not is_local or manager.all_groups:  # Listing the harness's own thousands takes seconds.
        manager = TaskManager(include_path=folders)
    tasks: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    for name in dict.fromkeys(_names(list(filter(None, words)), manager)):
        try:
            found = manager.load([name])
        except Exception as error:  # The harness, YAML and the datasets library each raise their own kinds.
            raise UserError(f"Cannot load the task {name}: {type(error).__name__}: {error}") from error
        tasks |= found["tasks"]
        groups |= found["groups"]
    if not tasks:
        raise UserError(f"--tasks {' '.join(tool.tasks or ())} names no task; `lm-eval ls tasks` lists them.")
    in_a_group = {name for group in groups.values() for name in group.child_names}
    loaded = [item for name, item in (groups | tasks).items() if name not in in_a_group]
    try:
        manager.load(loaded)
    except ValueError as error:
        raise UserError(f"These --tasks cannot run together ({error}); evaluate them one by one.") from None
    return Tasks(manager, loaded, {*tasks, *groups})


def _task_files(word: str) -> list[Path]:
    """List the YAML files that a word names. In a folder, those that start with _ are only parts."""
    path = Path(word)
    if path.is_dir():
        return sorted(file for file in path.glob("[!_]*") if file.suffix in _SUFFIXES)
    return [path] if path.suffix in _SUFFIXES and path.is_file() else []


def _group_in(file: Path) -> str | None:
    """Give the name of the group that a file defines. The harness loads a group only by its name."""
    try:
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)  # It builds only texts, lists and dicts.
    except (OSError, yaml.YAMLError):  # The harness names the fault when it loads the file.
        return None
    is_group = isinstance(content, dict) and isinstance(content.get("task"), list) and "group" in content
    return str(content["group"]) if is_group else None


def _names(words: Sequence[str], manager: Any) -> Iterator[str]:
    for word in words:
        of_files = [_group_in(file) or str(file.resolve()) for file in _task_files(word)]
        if found := of_files or manager.match_tasks([word]):
            yield from found
        else:
            raise UserError(
                f"--tasks {word} is no task, YAML file or folder of them. `lm-eval ls tasks` lists the "
                "harness's; --include-path adds your own."
            )


def run(trainer: Trainer, tasks: Tasks, tool: EvaluateConfig) -> dict[str, dict[str, Any]]:
    """Print the scores, and return them by task on the first rank. All ranks call it."""
    limit = int(tool.limit) if tool.limit and tool.limit >= 1 else tool.limit
    outcome = lm_eval.simple_evaluate(
        MegatronMoE(trainer),
        tasks=tasks.loaded,
        task_manager=tasks.manager,
        num_fewshot=tool.num_fewshot,
        limit=limit,
        log_samples=False,
    )
    if outcome is None:
        return {}
    print_rank_0(make_table(outcome))
    return {name: _plain(scores) for name, scores in outcome["results"].items()}


def _plain(value: Any) -> Any:
    """Make a result fit for JSON, which has no NaN or infinity."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
