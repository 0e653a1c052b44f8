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


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings list all their objects as leaks, below the tests' results.


def pytest_collection_finish():
    if "triton" in sys.modules:
        skip_idle_work()


@pytest.fixture(autouse=True)
def _same_seeds():
    """Torch seeds each process by chance, and Megatron's seed would be that of the last test to set one."""
    import torch  # After the variables above, which its libraries read as they load.

    from megatron.core._base import rng

    torch.default_generator.manual_seed(0)
    vars(rng._root).update(vars(rng._Scope(seed=None)))


@pytest.fixture
def nan_buffers():
    """Every fresh tensor starts as NaN."""
    import torch

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)
