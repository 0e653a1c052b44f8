import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler


@pytest.fixture(autouse=True)
def _process_defaults():
    yield
    parallel_state.destroy_model_parallel()
    MoEAuxLossAutoScaler.set_loss_scale(1.0)


@pytest.fixture
def compiler():
    """Count graphs, from an empty cache: other tests' graphs would count against Dynamo's limit."""
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
