"""Comparing a kernel's results with the reference's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron.core._kernels._autograd import no_autocast
from megatron.core._kernels._deterministic import deterministic_mode
from megatron.core._kernels._proof.case import Case, Expected, Results, Trial, Workload

# Of the relative L2 error. fp32 leaves room for TF32, which a user may have switched on.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-3, torch.float64: 1e-10}
_TOLERANCE[torch.float8_e5m2] = 0.15  # Rounding the operands alone costs up to 6%.
_ROW_ALLOWANCE = 4
"""How many times the tolerance a single row may be off. Its few elements average their errors less."""


def fault(case: Case, kernel: str, device: torch.device, workload: Workload) -> str | None:
    """Run the kernel's trials in this process. Return what is wrong with it, or None."""
    with aside(device):
        for trial in case.trials(device, workload):
            if problem := fault_in(trial, kernel, case.dtype):
                return f"on {trial.name}, {problem}"
    return None


def as_refusal(found: str | None) -> str | None:
    """Word a `fault`, if there is one, as the reason for passing a kernel over."""
    return None if found is None else f"it is wrong on this machine: {found}"


def fault_in(trial: Trial, kernel: str, dtype: torch.dtype) -> str | None:
    if not trial.repeats:  # In deterministic mode, torch would not run the kernel that is meant.
        results = trial.run(kernel)
    else:
        with deterministic_mode(warn_only=True):  # It fills fresh memory, so an unwritten element shows.
            results = trial.run(kernel)
    if problem := disagreement(results, trial.expected(), dtype):
        return problem
    if trial.changes_its_inputs:
        return None
    for name, again in trial.run(kernel).items():
        must_repeat = trial.repeats or name == "output"  # Recomputation relies on that.
        if must_repeat and not torch.equal(again, results[name]):
            return f"its {name} differs between two runs"
    return None


def disagreement(results: Results, expected: Expected, dtype: torch.dtype) -> str | None:
    """Describe the first result that is too far from the expected one, as a whole or in one row."""
    return disagreement_beyond(_TOLERANCE[dtype], results, expected)


def disagreement_beyond(tolerance: float, results: Results, expected: Expected) -> str | None:
    pairs = expected.items() if isinstance(expected, Mapping) else expected
    for name, want in pairs:
        if results[name].shape != want.shape:
            return f"its {name} has the shape {list(results[name].shape)}, not {list(want.shape)}"
        whole, worst_row = relative_errors(results[name], want).tolist()
        if not whole <= tolerance:
            return f"its {name} is off by {whole:.2g} of the reference"
        if not worst_row <= _ROW_ALLOWANCE * tolerance:
            return f"a row of its {name} is off by {worst_row:.2g} of the reference"
    return None


def relative_errors(got: Tensor, want: Tensor) -> Tensor:
    """Compute the L2 error of the whole, and of the worst row on dim 0.

    A small row counts as of usual size.
    """
    if not want.numel():
        return want.new_zeros(2)
    rows = len(want) if want.ndim > 1 else 1
    errors = (got.to(want.dtype) - want).reshape(rows, -1).norm(dim=1)
    sizes = want.reshape(rows, -1).norm(dim=1)
    size = sizes.norm().clamp(min=1e-30)
    return torch.stack([errors.norm() / size, (errors / sizes.maximum(size / rows**0.5)).max()])


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Work in the middle of a forward pass, unseen by its autocast, grad mode and recomputation."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    with torch.inference_mode(False), hooks, no_autocast(torch.empty(0, device=device)):
        yield
