"""The loggers of warnings and notes, which appear on standard error as `warning: ...` and `note: ...`.

Use `log.warning` and `log.info` where all ranks find the same thing, and `own_log` for what only this rank
knows. The root logger does not get them, or a script that sets it up would show each twice.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from megatron.core._parallel import comm


class _Terminal(logging.Handler):
    """Looks up `sys.stderr` for each message, so that it follows a redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        print(f"{kind}: {record.getMessage()}", file=sys.stderr, flush=True)


own_log = logging.getLogger("megatron.training")
own_log.addHandler(_Terminal())
own_log.setLevel(logging.INFO)
own_log.propagate = False

log = own_log.getChild("first_rank")
log.addFilter(lambda _: comm.rank(comm.world()) == 0)


@contextmanager
def only_a_warning(what: object) -> Iterator[None]:
    """Turn a write that fails inside into a warning, since training matters more than its logs."""
    try:
        yield
    except OSError as error:
        own_log.warning(f"cannot write {what} ({error}); going on without it.")


class _Tolerant:
    """Stands in for a stream, and drops what that cannot take: its reader is gone, or its disk is full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


@contextmanager
def outlasting_the_terminal() -> Iterator[None]:
    """Let no `print` end the run."""
    streams: list[Any] = [_Tolerant(sys.stdout), _Tolerant(sys.stderr)]
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again at its end, and change the exit status.
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
