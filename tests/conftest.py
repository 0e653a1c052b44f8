import gc
import os
import sys

import pytest

from support.interpreter import skip_idle_work

# Triton's kernels run on the CPU here. Triton reads this on import, and torch may import it at any time.
os.environ["TRITON_INTERPRET"] = "1"
# Workers and ranks share the cores, so a thread that spins while it waits takes them from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Thousands of processes import the same files, and without bytecode each would compile them anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now lives to the end, so no garbage collection needs to walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    if "triton" in sys.modules:
        skip_idle_work()
