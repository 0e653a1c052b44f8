"""The rules for what a user's router returns, checked without making the host wait in every pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._kernels._operator import no_result, operator
from megatron.core.transformer.moe._routing import Routing


class Guard:
    """Remembers on the device which rules were broken. `errors` has a message for each.

    A broken rule raises at once on a CPU, and in the first pass on a GPU. Later passes on a GPU turn the
    weights into NaN instead, so that no step is taken, and leave the message to `check`.
    """

    def __init__(self, errors: Sequence[str]) -> None:
        self._errors = "\n".join(errors)  # An operator takes no list of strings.
        self._broken = torch.zeros(len(errors), dtype=torch.bool, device="cpu")
        self._has_run = False

    def watch(self, weights: Tensor, broken: Tensor, is_to_blame: Tensor) -> Tensor:
        """Return `weights`, or NaN if any rule is `broken`. That is an error only if `is_to_blame`."""
        if self._broken.device != broken.device:
            with torch.inference_mode(False):  # So that training can write to it afterwards.
                self._broken = torch.zeros_like(broken)
        self._broken.logical_or_(broken & is_to_blame)
        if self._broken.is_cpu or not self._has_run:
            _raise_if_broken(self._broken, self._errors)
        self._has_run = True
        return weights + weights.new_zeros(()).masked_fill(broken.any(), math.nan)

    def check(self) -> None:
        """Wait for the device, and raise if a rule was broken since the last error."""
        if self._has_run:
            _raise_if_broken(self._broken, self._errors)


@operator(no_result, mutates=("broken",))
def _raise_if_broken(broken: Tensor, errors: str) -> None:
    """Read the flags and clear them. As an operator, it does so in compiled code too."""
    if broken.is_meta:
        return
    for is_broken, error in zip(broken.tolist(), errors.splitlines(), strict=True):
        if is_broken:
            broken.zero_()
            raise UserError(error)


class ChoiceGuard(Guard):
    """Checks the results of the `choose` of the class called `owner`."""

    def __init__(self, owner: str, num_experts: int, topk: int) -> None:
        errors = [
            f"{owner}.choose returned an expert out of range; experts are numbered 0 to {num_experts - 1}.",
            f"{owner}.choose returned one expert twice for a token; a token's {topk} experts must differ.",
            f"{owner}.choose returned NaN or infinite weights from finite logits; weights must be finite.",
        ]
        super().__init__(errors)
        self._owner, self._num_experts, self._topk = owner, num_experts, topk

    def checked(self, result: object, logits: Tensor) -> Routing:
        """Turn what `choose` returned for `logits` [T, E] into choices that are safe to index with."""
        experts, weights = self._tensors_of(result, logits)
        experts, weights = experts.long(), weights.to(logits.dtype)
        is_out_of_range = ((experts < 0) | (experts >= self._num_experts)).any()
        is_repeated = ((experts[:, :, None] == experts[:, None]).sum(2) > 1).any()
        broken = torch.stack([is_out_of_range, is_repeated, ~weights.isfinite().all()])
        weights = self.watch(weights, broken, is_to_blame=logits.isfinite().all())
        harmless = torch.arange(self._topk, device=experts.device)
        experts = torch.where(is_out_of_range | is_repeated, harmless, experts)
        return Routing(experts.contiguous(), weights.contiguous())

    def _tensors_of(self, result: object, logits: Tensor) -> tuple[Tensor, Tensor]:
        returned = f"{self._owner}.choose returned"
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UserError(f"{returned} {describe(result)}; it must return two tensors, (experts, weights).")
        experts, weights = result
        for name, tensor in (("experts", experts), ("weights", weights)):
            if not isinstance(tensor, Tensor) or tensor.shape != (len(logits), self._topk):
                raise UserError(
                    f"{returned} {describe(tensor)} as {name}; it must be a tensor of shape [tokens, k], "
                    f"here [{len(logits)}, {self._topk}] with --moe-router-topk {self._topk}."
                )
            if tensor.device != logits.device:
                raise UserError(f"{returned} {name} on {tensor.device}; they must be on {logits.device}.")
        if not has_integers(experts) or not weights.is_floating_point():
            raise UserError(
                f"{returned} experts of {experts.dtype} and weights of {weights.dtype}; experts must be "
                "integers and come first, and weights must be floating point."
            )
        return experts, weights


def has_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def describe(value: object) -> str:
    """Say what a user's code gave, for an error."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
