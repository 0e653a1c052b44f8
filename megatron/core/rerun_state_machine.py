"""The check that Megatron's scripts make of each loss. Nothing is run again here."""

import logging
from collections.abc import Callable
from typing import Any

from megatron.core._base.errors import RunError

__all__ = ["RerunStateMachine", "get_rerun_state_machine"]


class RerunStateMachine:
    """Checks a script's results, as Megatron's does with `--rerun-mode disabled`."""

    def validate_result(
        self,
        result: Any,
        rejection_func: Callable[[Any], Any],
        message: str,
        comparison_func: Callable[[Any, Any], float] | None = None,
        tolerance: float = 0.0,
        fatal: bool = True,
    ) -> None:
        """Raise `message` if `rejection_func(result)` holds, or only warn unless it is `fatal`.

        `comparison_func` and `tolerance` are for a second run, and so have no effect.
        """
        if not rejection_func(result):
            return
        if fatal:
            raise RunError(f"The script rejects a result: {message}.")
        logging.getLogger("megatron").warning(f"The script doubts a result: {message}.")


def get_rerun_state_machine() -> RerunStateMachine:
    """Return the object with which a loss function checks its result."""
    return RerunStateMachine()
