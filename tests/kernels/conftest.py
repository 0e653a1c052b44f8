import pytest
import torch

from megatron.core._kernels import _cpp


@pytest.fixture
def poisoned_memory(nan_buffers, monkeypatch):
    """Every fresh buffer, and the C++ workspace on every call, starts as NaN."""
    workspace = _cpp._workspace
    monkeypatch.setattr(_cpp, "_workspace", lambda floats: workspace(floats).fill_(torch.nan))


@pytest.fixture
def use_isa(monkeypatch):
    def use(name):
        if name not in _cpp.extension().instruction_sets():
            pytest.skip(f"this CPU has no {name}")
        monkeypatch.setattr(_cpp, "instruction_set", lambda: name)
        monkeypatch.setattr(_cpp, "bf16_instructions", lambda: None)

    return use


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request, use_isa):
    use_isa(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
