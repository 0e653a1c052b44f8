"""The trials of the operations that work on each token by itself, and of Sinkhorn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._kernels._adapters import apex
from megatron.core._kernels._optional import triton_kernels
from megatron.core._kernels._proof.activated import ActivatedCase
from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, normal, widened, with_gradients
from megatron.core._kernels.activation import UNKNOWN_FUNCTION, activate, input_width
from megatron.core._kernels.dropout import Dropout
from megatron.core._kernels.norm import NormWeights, add_and_normalize, normalize
from megatron.core._kernels.rope import rotate
from megatron.core._kernels.sinkhorn import balance


def _trial(
    name: str, function: Callable[..., Tensor | tuple[Tensor, ...]], inputs: Results, upstream: Results
) -> Trial:
    """Make a trial of `function`.

    `function` takes the inputs and a `kernel`. The reference is its "torch" kernel on wider inputs.
    """

    def run(kernel: str) -> Results:
        return with_gradients(partial(function, kernel=kernel), inputs, upstream)

    def expected() -> Results:
        wide = {key: widened(x) for key, x in inputs.items()}
        return with_gradients(partial(function, kernel="torch"), wide, upstream)

    return Trial(name, run, expected, inputs=list(inputs.values()))


@dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    operation: ClassVar[str] = "norms"
    flag: ClassVar[str] = "--norm-kernel"

    width: int
    has_bias: bool
    zero_centered: bool
    fp32_input: bool
    """Whether the input may be wider than the gain."""

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel == "apex":
            apex.load_norms(device)
        if kernel == "triton" and self.width > (widest := triton_kernels("norm").widest(self.has_bias)):
            return f"it takes rows of up to {widest} values, not {self.width}"
        return super().unsuitable(kernel, device)

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        shape = workload.tokens + 1, self.width
        names = ["gain", "bias"] if self.has_bias else ["gain"]
        weights = {name: normal([self.width], device, self.dtype, seed) for seed, name in enumerate(names)}
        for dtype in dict.fromkeys([self.dtype, torch.float32 if self.fp32_input else self.dtype]):
            x, branch, d_total, d_normed = (normal(shape, device, dtype, seed) for seed in range(2, 6))
            yield _trial("a norm alone", self._alone, {"input": x + 0.5} | weights, {"output": d_normed})
            inputs = {"input": x, "branch": branch} | weights
            upstream = {"sum": d_total, "output": d_normed}
            yield _trial("a residual sum and its norm", self._after_a_sum, inputs, upstream)

    def _alone(self, x: Tensor, gain: Tensor, bias: Tensor | None = None, *, kernel: str) -> Tensor:
        return normalize(x, NormWeights(gain, bias, 0.1, self.zero_centered), kernel)

    def _after_a_sum(
        self, x: Tensor, branch: Tensor, gain: Tensor, bias: Tensor | None = None, *, kernel: str
    ) -> tuple[Tensor, Tensor]:
        return add_and_normalize(x, branch, NormWeights(gain, bias, 0.1, self.zero_centered), kernel)


@dataclass(frozen=True, kw_only=True)
class RopeCase(Case):
    operation: ClassVar[str] = "RoPE"
    flag: ClassVar[str] = "--rope-kernel"

    heads: int
    key_heads: int
    channels: int
    interleaved: bool

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        """Try turning all channels and half, since the model says how many only when it runs."""
        for heads in dict.fromkeys([self.heads, self.key_heads]):
            x, grad = (normal((*workload, heads, self.channels), device, self.dtype, seed) for seed in (0, 1))
            for pairs in dict.fromkeys([self.channels // 2, self.channels // 4]):
                if pairs:
                    by_pair = 1e4 * normal((workload.length, 1, 1, pairs), device, torch.float32, seed=2)
                    angles = torch.stack([by_pair, by_pair], dim=-1 if self.interleaved else -2).flatten(-2)
                    turn = partial(rotate, angles=angles, interleaved=self.interleaved, gain=1.25)
                    yield _trial(f"{heads} heads with {pairs} pairs", turn, {"input": x}, {"output": grad})


@dataclass(frozen=True, kw_only=True)
class DropoutCase(Case):
    operation: ClassVar[str] = "dropout"
    flag: ClassVar[str] = "--dropout-kernel"

    width: int

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        x, grad = (normal((*workload, self.width), device, self.dtype, seed) for seed in (0, 1))
        dropout = Dropout(0.3, rng.derive_key("trial"), rng.grid((2**40, 7, 0), x.shape, device))
        yield _trial("a micro-batch", dropout, {"input": x}, {"output": grad})


@dataclass(frozen=True, kw_only=True)
class ActivationCase(ActivatedCase):
    """Describes the activation of a dense MLP or a shared expert."""

    operation: ClassVar[str] = "activation"
    flag: ClassVar[str] = "--activation-kernel"

    ffn: int

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("torch",) if device.type == "cpu" else ("triton", "torch")

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel == "triton" and self.function is None:
            return UNKNOWN_FUNCTION
        return super().unsuitable(kernel, device)

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        x = normal((workload.tokens + 1, input_width(self.ffn, self.gated)), device, self.dtype, seed=0)
        grad = normal((len(x), self.ffn), device, self.dtype, seed=1)
        yield _trial(
            "a micro-batch", partial(activate, activation=self.activation), {"input": x}, {"output": grad}
        )


@dataclass(frozen=True, kw_only=True)
class SinkhornCase(Case):
    operation: ClassVar[str] = "Sinkhorn"
    flag: ClassVar[str] = "--router-kernel"

    experts: int
    fp64_logits: bool

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("torch",) if device.type == "cpu" else ("triton", "torch")

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel == "triton" and self.fp64_logits:
            return f"it does not take {torch.float64}"
        return super().unsuitable(kernel, device)

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        """Try many logits and few, which take different kernels."""
        for tokens in dict.fromkeys([workload.tokens, 65]):
            bias = normal([self.experts], device, torch.float32, seed=0)
            logits = 3 * normal((tokens, self.experts), device, torch.float32, seed=1) + bias
            run = partial(self._shares, logits)
            yield Trial(f"{tokens} tokens", run, partial(run, "torch"), inputs=[logits])

    def _shares(self, logits: Tensor, kernel: str) -> Results:
        return {"shares": balance(logits, 0.0, 3, kernel=kernel).scores.softmax(-1)}
