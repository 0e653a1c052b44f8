"""Failures whose message is all a user needs. The command line prints them without a traceback."""

import importlib
from collections.abc import Sequence
from types import ModuleType


class UserError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and a way out."""


class Problems(UserError):
    """Several faults, reported together."""

    _heading = "problems"

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(list(problems))
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} {self._heading}", *self.problems])


class ConfigError(Problems):
    """Everything that is wrong with a set of flags or config fields."""

    _heading = "problems with the settings:"


class RunError(RuntimeError):
    """A valid run that cannot go on, such as a non-finite loss or a rank that has gone."""


def require(module: str, *, needed_for: str, install: str) -> ModuleType:
    """Import an optional or compiled module, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{needed_for} needs {module} ({error}). Install it with: {install}") from None
    except Exception as error:  # A half-installed binary package fails in many ways.
        problem = f"{needed_for} needs {module}, which fails to load ({error})"
        raise UserError(f"{problem}. Install it again with: {install}") from error
