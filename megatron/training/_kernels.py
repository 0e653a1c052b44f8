"""Choosing a run's kernels before its model takes the memory, and saying what was chosen."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from megatron.core._base import hardware
from megatron.core._kernels import _cpp
from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.choice import Decision, Request, decide_for_a_run
from megatron.core._kernels._proof.replay import GRAPH, ReplayCase
from megatron.core._kernels._proof.rows import RopeCase
from megatron.core.transformer import TransformerConfig, _kernel_cases
from megatron.core.transformer._features import rotates
from megatron.training._flags import graphs
from megatron.training._flags.args import Args


@dataclass(frozen=True)
class Kernels:
    decisions: Sequence[Decision]
    seconds: float
    """That the choice took."""
    against_graphs: str | None = None
    """Why the CUDA graph that the flags ask for cannot be had."""

    @property
    def names(self) -> dict[str, str]:
        """Name the kernel of each operation. One whose sizes differ within the model may have several."""
        chosen: dict[str, dict[str, None]] = {}
        for decision in self.decisions:
            chosen.setdefault(decision.request.case.operation, {})[decision.require()] = None
        return {operation: " and ".join(kernels) for operation, kernels in chosen.items()}

    def line(self) -> str:
        """Say what was chosen, and on what grounds."""
        parts = [f"{operation}: {name}" for operation, name in self.names.items()]
        if self.names.get("experts") == "cpp":
            parts[0] += f" ({_cpp.experts_instructions(self.decisions[0].request.case.dtype)})"
        bases = {decision.basis for decision in self.decisions}
        if "proved now" in bases:
            parts.append(f"proved against the reference in {self.seconds:.1f} s")
        elif "proved earlier" in bases:
            parts.append(f"proved against the reference earlier (looked up in {self.seconds:.1f} s)")
        return "; ".join(parts)

    def changes_since(self, earlier: Mapping[str, str]) -> str | None:
        """Say how the kernels differ from the `names` that a checkpoint recorded."""
        changes = [
            f"{operation}: {name}, was {earlier[operation]}"
            for operation, name in self.names.items()
            if earlier.get(operation, name) != name
        ]
        if not changes:
            return None
        return f"the kernels differ from the checkpoint's, so the last bits may too ({'; '.join(changes)})"

    def passed_over(self) -> Iterator[str]:
        """Yield a line for each reason why a better candidate was not taken."""
        kernels: dict[str, dict[str, None]] = {}
        for decision in self.decisions:
            for refusal in decision.refusals:
                label = f"{refusal.kernel} for {decision.request.case.operation}"
                kernels.setdefault(refusal.reason, {})[label] = None
        for reason, labels in kernels.items():
            yield f"passed over {', '.join(labels)}: {reason}"


def choose(args: Args, config: TransformerConfig) -> Kernels:
    """Choose the kernels, the same on every rank. It is a collective."""
    start = time.monotonic()
    workload = Workload(args.seq_length // args.context_parallel_size, args.micro_batch_size)
    requests = _kernel_cases.of_model(config, args.padded_vocab_size)
    decisions = decide_for_a_run(requests, hardware.accelerator(), workload)
    if not rotates(args):
        decisions = [decision for decision in decisions if not isinstance(decision.request.case, RopeCase)]
    against_graphs = _against_graphs(args, decisions, workload) if graphs.is_asked_for(args) else None
    return Kernels(decisions, time.monotonic() - start, against_graphs)


def _against_graphs(args: Args, decisions: Sequence[Decision], workload: Workload) -> str | None:
    """Say why no CUDA graph can be had.

    Each kernel is first replayed in the process for proofs, where a crash costs only the graph.
    """
    device = hardware.accelerator()
    if device.type == "cpu":
        return "this run is on a CPU"
    if reason := graphs.obstacle(args):
        return reason
    requests = [Request(ReplayCase.of(decision.request.case, decision.require())) for decision in decisions]
    for decision, replay in zip(decisions, decide_for_a_run(requests, device, workload), strict=True):
        if replay.kernel != GRAPH:
            kernel = f"the kernel {decision.kernel} for {decision.request.case.operation}"
            return f"{kernel} cannot be replayed: {replay.refusals[0].reason}"
    return None
