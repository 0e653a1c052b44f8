"""Stochastic gradient descent, with momentum unless `--sgd-momentum` is 0."""

from typing import Any

import torch

from megatron.core.optimizer._rule import Batch, Settings, UpdateRule


class SGD(UpdateRule):
    def state(self) -> dict[str, str]:
        return {"momentum_buffer": "fp32"} if self.config.sgd_momentum else {}

    def settings(self) -> dict[str, Any]:
        return {"momentum": self.config.sgd_momentum}

    def mup_settings(self, is_hidden: bool, width: float) -> dict[str, float]:
        return {} if is_hidden else {"lr_mult": width}

    def update(self, batch: Batch, settings: Settings) -> None:
        torch._fused_sgd_(
            batch.weights,
            batch.raw_gradients,
            batch.state.get("momentum_buffer", []),
            weight_decay=settings["weight_decay"],
            momentum=settings["momentum"],
            lr=settings["lr"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,  # Momentum that starts at zero needs no special first step.
            grad_scale=batch.fused_grad_scale(),
        )
