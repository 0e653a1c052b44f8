"""Torch's deterministic mode, for the length of one block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def deterministic_mode(warn_only: bool) -> Iterator[None]:
    """Turn the mode on, and afterwards restore the caller's setting."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
