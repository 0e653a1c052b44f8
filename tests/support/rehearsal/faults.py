"""What the rehearsal has found wrong. A fault counts even if the product catches its exception."""

import re
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

_MACHINERY = (str(Path(__file__).parent) + "/", str(Path(torch.__file__).parent) + "/", "<")
_found = []


class Fault(AssertionError):
    """On a GPU this would be an error, a hang, a race or a needless wait."""


def caller():
    """The innermost line that belongs neither to torch nor to the rehearsal, as (file name, line number)."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if not path.startswith(_MACHINERY) and "/triton/" not in path:
            return Path(path).name, line
    return "torch", 0


def note(message):
    """For places that cannot raise. The fault comes out when the rehearsal ends."""
    file, line = caller()
    _found.append(f"{message} ({file}:{line})")


def fail(message):
    note(message)
    raise Fault(_found[-1])


def raise_any():
    if _found:
        raise Fault("\n".join(dict.fromkeys(_found)))


@contextmanager
def expected(pattern):
    """The block plants a fault. It must be found, and is then forgotten."""
    earlier = len(_found)
    try:
        yield
    except Exception:
        if len(_found) == earlier:
            raise
    new = _found[earlier:]
    del _found[earlier:]
    assert new, f"The rehearsal missed the fault: {pattern}"
    assert re.search(pattern, new[0]), new[0]
