"""The optimizer whose state is split over data-parallel ranks (ZeRO-1)."""

from megatron.core._step.timing import timed
from megatron.core.optimizer.optimizer import MegatronOptimizer

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer(MegatronOptimizer):
    """Splits the optimizer's state: each data-parallel rank updates its share, and gathers the others."""

    def _apply(self, divisor: float) -> None:
        super()._apply(divisor)
        with timed(self.config.timers, "params-all-gather", 1):
            for chunk in self.model_chunks:
                chunk.start_param_sync()
