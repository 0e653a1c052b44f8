"""Turns a read that fails on one rank into an error on all, so that they can save first.

The rank that failed cannot just leave: the others wait for it. It finishes the pass on a batch that it has
read before, and the step is not taken.
"""

from typing import Any

from megatron.core._base.errors import RunError, UserError
from megatron.core._parallel import comm


class DataError(UserError):
    """All ranks raise it, between two steps."""


class Failures:
    """Is shared by all the loaders of a rank."""

    def __init__(self) -> None:
        self.spare: Any = None
        self.error: Exception | None = None

    def instead_of(self, error: Exception) -> Any:
        """Return a batch to go on with. Before any has been read, there is nothing to lose."""
        if self.spare is None:
            raise error
        self.error = self.error or error
        return self.spare

    def raise_on_all_ranks(self) -> None:
        own = None
        if self.error is not None:
            is_explained = isinstance(self.error, UserError | RunError)
            own = str(self.error) if is_explained else f"Reading a sample raised {self.error!r}."
        if problem := next(filter(None, comm.all_gather_objects(own, comm.world())), None):
            raise DataError(problem) from self.error
