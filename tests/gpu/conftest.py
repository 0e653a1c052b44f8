import pytest
import torch

from megatron.core._kernels import backends, experts


@pytest.fixture
def nan_buffers():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def unchecked(monkeypatch):
    """Skip the comparison at first use, which would double the interpreter's time."""
    monkeypatch.setattr(experts, "check_experts", lambda *kind: None)


@pytest.fixture
def first_use():
    caches = backends.check_experts, backends._checked_kernel, backends.load_backend
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()
