"""AdamW, with three back ends: our C++, torch's fused kernel, and apex's.

Torch's kernel is called directly because `torch.optim` imports the compiler, at a cost of seconds.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron.core._kernels import _cpp
from megatron.core._kernels._adapters import apex, require_close, sample
from megatron.core.optimizer._rule import Batch, Settings, UpdateRule


class AdamW(UpdateRule):
    def state(self) -> dict[str, str]:
        return {"exp_avg": str(self.config.exp_avg_dtype), "exp_avg_sq": str(self.config.exp_avg_sq_dtype)}

    def settings(self) -> dict[str, Any]:
        return {"betas": (self.config.adam_beta1, self.config.adam_beta2), "eps": self.config.adam_eps}

    def mup_settings(self, is_hidden: bool, width: float) -> dict[str, float]:
        return {"lr_mult": 1 / width, "eps": self.config.adam_eps / width} if is_hidden else {}

    def update(self, batch: Batch, settings: Settings) -> None:
        if self._runs_in_cpp(batch.weights[0]):
            in_cpp(batch, settings)
        elif self.config.adam_kernel == "apex":
            _check_apex(batch.weights[0].device)
            in_apex(batch, settings)
        else:
            in_torch(batch, settings)

    def can_clear_gradients(self, weight: Tensor) -> bool:
        return self._runs_in_cpp(weight)

    def _runs_in_cpp(self, weight: Tensor) -> bool:
        return self.config.adam_kernel != "apex" and _cpp.takes(weight)


def in_torch(batch: Batch, settings: Settings) -> None:
    beta1, beta2 = settings["betas"]
    step = batch.weights[0].new_full((), batch.step, dtype=torch.float32)
    torch._fused_adamw_(
        batch.weights,
        batch.raw_gradients,
        batch.state["exp_avg"],
        batch.state["exp_avg_sq"],
        [],  # AMSGrad's running maxima.
        [step] * len(batch.weights),
        lr=settings["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=settings["weight_decay"],
        eps=settings["eps"],
        amsgrad=False,
        maximize=False,
        grad_scale=batch.fused_grad_scale(),
    )


def in_cpp(batch: Batch, settings: Settings) -> None:
    lr = settings["lr"]
    beta1, beta2 = settings["betas"]
    decay = 1 - lr * settings["weight_decay"]
    step_size = lr / (1 - beta1**batch.step)
    root_correction = (1 - beta2**batch.step) ** -0.5
    constants = (
        1 / batch.divisor,
        1 - beta1,
        beta2,
        1 - beta2,
        decay,
        step_size,
        root_correction,
        settings["eps"],
        batch.clear_gradients,
    )
    for weight, gradient, mean, square in zip(
        batch.weights, batch.raw_gradients, batch.state["exp_avg"], batch.state["exp_avg_sq"], strict=True
    ):
        _cpp.run("adamw", constants, weight, gradient, mean, square, len(weight))
    torch.autograd.graph.increment_version(batch.weights)


def in_apex(batch: Batch, settings: Settings) -> None:
    if batch.divisor != 1:
        torch._foreach_div_(batch.raw_gradients, batch.divisor)
    apex.adamw(
        batch.weights,
        batch.raw_gradients,
        batch.state["exp_avg"],
        batch.state["exp_avg_sq"],
        step=batch.step,
        lr=settings["lr"],
        betas=settings["betas"],
        eps=settings["eps"],
        weight_decay=settings["weight_decay"],
    )


@cache
def _check_apex(device: torch.device) -> None:
    """Raise an error unless apex's kernel takes the same step as torch's on a small case."""
    settings = {"lr": 0.5, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3}
    results = []
    for back_end in (in_apex, in_torch):
        weight, gradient, mean, square = sample(device, torch.float32, (100,), (100,), (100,), (100,))
        state = {"exp_avg": [mean], "exp_avg_sq": [square.abs_()]}
        batch = Batch(
            parameters=[], weights=[weight], state=state, raw_gradients=[gradient], divisor=2.0, step=3
        )
        back_end(batch, settings)
        results.append({"weight": weight, "first moment": mean, "second moment": square})
    require_close("--adam-kernel apex", results[0], results[1], torch.float32)
