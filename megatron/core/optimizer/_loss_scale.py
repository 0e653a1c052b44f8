"""The factor on the loss that keeps fp16 gradients from underflowing."""

from collections.abc import Mapping
from typing import Any

from megatron.core.optimizer.optimizer_config import OptimizerConfig


class LossScale:
    def __init__(self, config: OptimizerConfig) -> None:
        self._config = config
        self.is_dynamic = config.fp16 and config.loss_scale is None
        fixed_scale = config.loss_scale or 1
        self.scale = float(config.initial_loss_scale if self.is_dynamic else fixed_scale)
        self.growth_tracker = 0
        """Steps since the last overflow or doubling."""
        self.hysteresis_tracker = config.hysteresis
        """Overflows left before halving starts. As in Megatron, only a doubling refills it."""

    def update(self, overflowed: bool) -> None:
        if not self.is_dynamic:
            return
        if overflowed:
            self.growth_tracker = 0
            self.hysteresis_tracker -= 1
            if self.hysteresis_tracker <= 0:
                self.scale = max(self.scale / 2, self._config.min_loss_scale)
        else:
            self.growth_tracker += 1
            if self.growth_tracker >= self._config.loss_scale_window:
                self.growth_tracker = 0
                self.hysteresis_tracker = self._config.hysteresis
                self.scale *= 2

    def state_dict(self) -> dict[str, Any]:
        """Return the state. A fixed scale has none, as it is a setting."""
        if not self.is_dynamic:
            return {}
        return {name: getattr(self, name) for name in ("scale", "growth_tracker", "hysteresis_tracker")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.state_dict():
            if name in state:
                setattr(self, name, state[name])
