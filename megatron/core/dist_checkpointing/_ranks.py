"""Steps that all ranks take together, so that a failure on one is the same error on all, not a hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from megatron.core._base.errors import Problems, RunError, UserError
from megatron.core._parallel import comm

T = TypeVar("T")
GROUP: ContextVar[comm.Group] = ContextVar("checkpoint group")
"""A thread that saves beside training sets this to another group of all ranks. Default: the world."""


def on_every_rank(failure: str, step: Callable[[], T]) -> list[T]:
    """Gather every rank's result of `step`, which makes no collective. `failure` opens an error's text."""
    result, cause = None, None
    problems: list[str] = []
    world = GROUP.get(comm.world())
    try:
        result = step()
    except UserError as error:
        problems = error.problems if isinstance(error, Problems) else [str(error)]
    except Exception as error:
        where = f"rank {comm.rank(world)}: " if comm.size(world) > 1 else ""
        cause, problems = error, [where + reason(error)]
    outcomes = comm.all_gather_objects((result, problems, cause is not None), world)
    if problems := list(dict.fromkeys(problem for _, found, _ in outcomes for problem in found)):
        kind = RunError if any(unforeseen for _, _, unforeseen in outcomes) else UserError
        raise kind(f"{failure}: {Problems(problems)}") from cause
    return [result for result, _, _ in outcomes]


def on_first_rank(failure: str, step: Callable[[], T]) -> T:
    """Run `step` on rank 0, and give every rank its result."""
    results: list = on_every_rank(failure, step if is_first_rank() else lambda: None)
    return results[0]


def is_first_rank() -> bool:
    return comm.rank(GROUP.get(comm.world())) == 0


@contextmanager
def alone() -> Iterator[None]:
    """Have this rank take the steps inside by itself, with no collective."""
    token = GROUP.set(None)
    try:
        yield
    finally:
        GROUP.reset(token)


def reason(error: BaseException) -> str:
    """Put the error in one line."""
    # `torch.save` reports a full disk as an internal error, raised while handling the real one.
    if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
        error = error.__context__
    first_line = str(error).partition("\n")[0]
    return first_line if isinstance(error, OSError) else f"{type(error).__name__}: {first_line}"
