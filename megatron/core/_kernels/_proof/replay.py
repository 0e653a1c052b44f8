"""Whether a kernel that has proved itself also works inside a CUDA graph."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch

from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, widened
from megatron.core._step import cuda_graph

GRAPH = "graph"


@dataclass(frozen=True, kw_only=True)
class ReplayCase(Case):
    """Its one candidate is to capture `kernel` and replay it on new inputs. The reference runs it eagerly."""

    operation: ClassVar[str] = "replay"
    flag: ClassVar[str] = "--cuda-graph-impl"

    described: str
    """The kernel's own case, as JSON."""
    kernel: str

    @classmethod
    def of(cls, case: Case, kernel: str) -> "ReplayCase":
        return cls(dtype=case.dtype, described=json.dumps(case.to_json()), kernel=kernel)

    def candidates(self, device: torch.device) -> Sequence[str]:
        return GRAPH, "torch"

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        for trial in Case.from_json(json.loads(self.described)).trials(device, workload):
            if trial.inputs:
                replayed, eager = partial(self._replayed, trial), partial(self._eager, trial)
                yield Trial(
                    f"a replay of {trial.name}", replayed, eager, repeats=False, changes_its_inputs=True
                )

    def _replayed(self, trial: Trial, _: str) -> Results:
        """Capture and replay. Unlike other trials this changes the inputs, also for the reference."""
        trial.run(self.kernel)
        graph, results = cuda_graph.capture(partial(trial.run, self.kernel))
        for tensor in trial.inputs:
            tensor.copy_(tensor.flip(0))
        graph.replay()
        return {name: result.clone() for name, result in results.items()}

    def _eager(self, trial: Trial) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, widened(result)) for name, result in trial.run(self.kernel).items())
