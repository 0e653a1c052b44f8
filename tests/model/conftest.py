import pytest

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler


@pytest.fixture(autouse=True)
def _process_defaults():
    yield
    parallel_state.destroy_model_parallel()
    MoEAuxLossAutoScaler.set_loss_scale(1.0)
