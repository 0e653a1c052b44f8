"""What an operation needs of a kernel, and the trials that show whether a kernel does it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._kernels import _cpp
from megatron.core._kernels._optional import triton_kernels

Results = Mapping[str, Tensor]
Expected = Results | Iterable[tuple[str, Tensor]]
"""By the names of the results. Pairs may be computed one by one, so that they need not all fit in memory."""


class Workload(NamedTuple):
    """A context-parallel rank's part of a micro-batch. The default is for when batches are unknown."""

    length: int = 2048
    batch: int = 1

    @property
    def tokens(self) -> int:
        return self.length * self.batch


class Trial(NamedTuple):
    """Fixed inputs for an operation."""

    name: str
    run: Callable[[str], Results]
    """The output and the gradients, from the kernel of that name. It must leave the inputs as they are."""
    expected: Callable[[], Expected]
    """The same, from plain torch in at least fp32."""
    repeats: bool = True
    """Whether a second run must give the gradients the same bits, as it must the output."""
    inputs: Sequence[Tensor] = ()
    """If a CUDA graph may hold the trial: inputs whose dim 0 can be reversed in place before a replay."""
    changes_its_inputs: bool = False
    """So a second run is no repetition."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """An operation at a model's sizes. Other fields are numbers, text or None, as a case travels as JSON.

    As written, the methods suit an operation that has a kernel in C++ and one in Triton.
    """

    operation: ClassVar[str]
    """Its name in the log."""
    flag: ClassVar[str]
    """The one that asks for a kernel by name."""

    dtype: torch.dtype

    def candidates(self, device: torch.device) -> Sequence[str]:
        """List what `auto` tries, best first. The last is "torch", the reference, which needs no proof."""
        return ("cpp" if device.type == "cpu" else "triton"), "torch"

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        """Say why the kernel cannot serve, or None if it may.

        It launches nothing, and may raise `UserError`.
        """
        if kernel == "cpp":
            return _cpp.unsuitable(device, self.dtype)
        if kernel == "triton":
            return triton_kernels().unsuitable(device, self.dtype)
        return None

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        raise NotImplementedError

    def obstacle(self, kernel: str, device: torch.device) -> str | None:
        """Answer as `unsuitable` does, with a missing package as one more reason."""
        try:
            return self.unsuitable(kernel, device)
        except UserError as error:
            return str(error)

    def to_json(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}:{type(self).__name__}"
        return dataclasses.asdict(self) | {"kind": kind, "dtype": str(self.dtype).removeprefix("torch.")}

    @staticmethod
    def from_json(described: Mapping[str, Any]) -> "Case":
        fields = dict(described) | {"dtype": getattr(torch, described["dtype"])}
        return resolve_name(fields.pop("kind"))(**fields)


def normal(shape: Sequence[int], device: torch.device, dtype: torch.dtype, seed: int) -> Tensor:
    """Draw standard normal values for a trial. Torch's own generator is left alone."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, device=device, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@torch.enable_grad()
def with_gradients(
    function: Callable[..., Tensor | tuple[Tensor, ...]], inputs: Results, upstream: Results
) -> dict[str, Tensor]:
    """Return the outputs of `function(*inputs)`, under the names in `upstream`, and the inputs' gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    returned = function(*leaves)
    outputs = (returned,) if isinstance(returned, Tensor) else returned
    given = [grad.to(output.dtype) for grad, output in zip(upstream.values(), outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, leaves, given)
    results = {name: output.detach() for name, output in zip(upstream, outputs, strict=True)}
    return results | {f"gradient of {name}": grad for name, grad in zip(inputs, gradients, strict=True)}
