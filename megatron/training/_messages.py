"""The loggers of warnings and notes, which appear on standard error as `warning: ...` and `note: ...`.

Use `log.warning` and `log.info` where all ranks find the same thing, and `own_log` for what only this rank
knows. The root logger does not get them, or a script that sets it up would show each twice.
"""

import logging
import sys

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
