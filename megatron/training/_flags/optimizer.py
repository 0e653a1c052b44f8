"""The optimizer's flags, where Megatron's command line has another default than its config."""

from dataclasses import dataclass

from megatron.core._base.options import with_default
from megatron.core.optimizer import OptimizerConfig


@dataclass(kw_only=True)
class OptimizerFlags(OptimizerConfig):
    """Optimizer."""

    muon_momentum: float = with_default(OptimizerConfig, "muon_momentum", 0.9)
