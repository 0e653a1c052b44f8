"""What a step minimises: the weight of each micro-batch's loss, and of the routers' losses."""

from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.process_groups_config import ProcessGroupCollection


class Objective:
    """Gradients are later averaged over DP x CP, or summed and divided by all tokens in per-token mode.

    The CP ranks hold parts of one loss rather than samples of it, so a factor CP undoes their share of that
    average.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        groups: ProcessGroupCollection,
        microbatches: int,
        device: torch.device,
    ) -> None:
        self._cp = groups.cp
        self._per_token = config.calculate_per_token_loss
        self._scale = config.grad_scale_func or (lambda loss: loss)
        self._weight = 1.0 if self._per_token else comm.size(groups.cp) / microbatches
        self.device = device
        self.tokens = torch.zeros((), dtype=torch.int64, device=device) if self._per_token else None
        """In per-token mode, the tokens that this rank has counted."""

    def aux_loss_scale(self) -> Tensor:
        return self._scale(torch.full((1,), self._weight, dtype=torch.float64, device=self.device))

    def weigh(self, loss: Any, tokens: Tensor | int | None = None) -> Tensor:
        """Return what to backpropagate, for a mean `loss` or for a sum over `tokens`."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(f"The loss must be a tensor of one element, but loss_func returned {found}.")
        # With a dimension, so that a loss scale that has one cannot decide the dtype.
        loss = loss.reshape(1).to(torch.promote_types(loss.dtype, torch.float32))
        if self.tokens is not None:
            if tokens is None:
                raise UserError(
                    "calculate_per_token_loss needs loss_func to return (loss_sum, num_tokens, report)."
                )
            self.tokens += torch.as_tensor(tokens).reshape(()).to(self.tokens)
        elif tokens is not None:
            count = torch.as_tensor(tokens).detach().reshape(())
            count = count.to(self.device, torch.float64, copy=True)
            loss = loss / comm.all_reduce(count, self._cp).clamp(min=1)
        return self._scale(loss * self._weight)
