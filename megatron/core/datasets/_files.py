"""Files in memory."""

from pathlib import Path

import numpy as np

_MAP_ABOVE_BYTES = 1 << 14
"""A process may hold only so many mappings."""


def mapped(path: Path) -> np.ndarray:
    """Return a file's bytes, read-only. A machine's ranks share them, and they take no descriptor."""
    if (size := path.stat().st_size) <= _MAP_ABOVE_BYTES:
        return np.frombuffer(path.read_bytes(), np.uint8)
    import torch  # It takes seconds, which preprocessing need not wait for.

    try:
        data = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8, device="cpu").numpy()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    data.flags.writeable = False
    return data
