"""Which kernel each operation gets: the first candidate that passes on all ranks, or the one named."""

import dataclasses
import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import Follower
from megatron.core._kernels._proof import cache, prover
from megatron.core._kernels._proof.case import Case, Workload
from megatron.core._kernels._proof.prover import Job, Outcome
from megatron.core._parallel import comm

_SEEN_RIGHT_ON_CPUS = "cpp", "grouped_mm"
_FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16
_MOST_CANDIDATES = 16


class Request(NamedTuple):
    case: Case
    asked: str = "auto"
    """The value of the case's flag."""


class Refusal(NamedTuple):
    kernel: str
    reason: str
    failed_its_proof: bool
    """Otherwise it was never tried, as it does not suit the card or the model."""


@dataclass
class Decision:
    request: Request
    kernel: str | None = None
    """None if the kernel that was asked for by name cannot be used."""
    basis: str = ""
    """Why the kernel is trusted."""
    refusals: list[Refusal] = dataclasses.field(default_factory=list)
    is_for_a_run: bool = False
    """Whether the trainer made it, which uses no autocast."""

    def require(self) -> str:
        if self.kernel is None:
            flag = self.request.case.flag
            (refusal,) = self.refusals
            raise UserError(
                f"{flag} {refusal.kernel} cannot be used: {refusal.reason}. {flag} auto picks one that can."
            )
        return self.kernel


_decided: dict[tuple[Request, torch.device], Decision] = {}


def decide_for_a_run(requests: Sequence[Request], device: torch.device, workload: Workload) -> list[Decision]:
    """Decide on all ranks together, before they build the modules that then find these decisions."""
    with _patient_group(len(requests), device) as group:
        decisions = _decide(requests, device, workload, group)
    for decision in decisions:
        decision.is_for_a_run = True
        decision.require()
    return decisions


def decide_here(requests: Sequence[Request], device: torch.device) -> list[Decision]:
    """Decide in this process alone what is not yet decided. One child proves all the new kernels."""
    if new := [request for request in dict.fromkeys(requests) if (request, device) not in _decided]:
        for decision in _decide(new, device, Workload(), group=None):
            _log(decision)
    return [_decided[request, device] for request in requests]


@contextmanager
def _patient_group(requests: int, device: torch.device) -> Iterator[comm.Group]:
    """Make the group in which the ranks wait for the proofs, with a timeout that allows for them.

    It has the back end of the others, since gloo often cannot connect machines that NCCL can.
    """
    if device.type != "cuda" or comm.size(comm.world()) == 1:
        yield comm.world()
        return
    longest_round = timedelta(seconds=3 * prover.seconds_allowed() * (requests + 1))
    group = comm.new_groups([comm.members(comm.world())], longest_round)
    yield group
    comm.destroy(group)  # Its buffers are on the GPU.


def _decide(
    requests: Sequence[Request], device: torch.device, workload: Workload, group: comm.Group
) -> list[Decision]:
    """Try, round by round, the best remaining candidate of every open decision. Time plays no part."""
    decisions = [Decision(request) for request in requests]
    own_order = [case.candidates(device) if asked == "auto" else [asked] for case, asked in requests]
    introductions = comm.all_gather_objects((_site(device), own_order), group)
    sites = [site for site, _ in introductions]
    _, order = introductions[0]  # All follow the first rank's.
    rank = comm.rank(group)
    proves = rank == sites.index(sites[rank])  # The first rank of each site.
    for place in range(_MOST_CANDIDATES):
        pending = [
            (decision, Job(decision.request.case, candidates[place]))
            for decision, candidates in zip(decisions, order, strict=True)
            if decision.kernel is None and place < len(candidates)
        ]
        if not pending:
            break
        _try_candidates(pending, device, workload, group, proves)
    _decided.update({(decision.request, device): decision for decision in decisions})
    return decisions


def _site(device: torch.device) -> str:
    """Name this machine and its kind of card. Of the ranks that share both, one proves for all."""
    return socket.gethostname() + (cache.machine(device) if device.type == "cuda" else "")


def _try_candidates(
    pending: Sequence[tuple[Decision, Job]],
    device: torch.device,
    workload: Workload,
    group: comm.Group,
    proves: bool,
) -> None:
    """Give each decision its candidate, or the reason why some rank refused it."""
    obstacles = comm.all_gather_objects([job.case.obstacle(job.kernel, device) for _, job in pending], group)
    unproved = []
    for index, (decision, job) in enumerate(pending):
        if reason := _first_problem([of_rank[index] for of_rank in obstacles]):
            decision.refusals.append(Refusal(job.kernel, reason, failed_its_proof=False))
        elif _needs_proof(job.kernel, device):
            unproved.append((decision, job))
        else:
            decision.kernel = job.kernel
    if not unproved:
        return
    jobs = [job for _, job in unproved]
    own = prover.prove(jobs, device, workload) if proves else [Outcome(None, was_cached=True)] * len(jobs)
    by_job = zip(*comm.all_gather_objects(own, group), strict=True)
    for (decision, job), outcomes in zip(unproved, by_job, strict=True):
        if reason := _first_problem([outcome.problem for outcome in outcomes]):
            decision.refusals.append(Refusal(job.kernel, reason, failed_its_proof=True))
        else:
            decision.kernel = job.kernel
            decision.basis = "proved earlier" if all(o.was_cached for o in outcomes) else "proved now"


def _first_problem(by_rank: Sequence[str | None]) -> str | None:
    for rank, problem in enumerate(by_rank):
        if problem:
            return f"on the machine of rank {rank}, {problem}" if rank else problem
    return None


def _needs_proof(kernel: str, device: torch.device) -> bool:
    if kernel == "torch" or device.type == "meta":  # Meta tensors have no values to get wrong.
        return False
    return device.type != "cpu" or kernel not in _SEEN_RIGHT_ON_CPUS


def _log(decision: Decision) -> None:
    if decision.kernel is None or decision.request.asked != "auto":
        return
    log, operation = logging.getLogger("megatron"), decision.request.case.operation
    for refusal in decision.refusals:
        level = logging.WARNING if refusal.failed_its_proof else logging.INFO
        log.log(level, f"{operation}: passed over {refusal.kernel}, as {refusal.reason}")
    log.info(f"{operation}: {decision.kernel}, {decision.basis or 'which needs no proof'}")


class KernelChoice(Follower):
    """The kernel of one operation of a module. It is decided when the module is built, moved or cast.

    On the meta device it is decided at first use: most such modules never run, and need load no library.
    """

    def __init__(self, case: Case, asked: str, device: torch.device) -> None:
        self._case, self._asked = case, asked
        self._place(device, case.dtype)

    def name_for(self, x: Tensor) -> str:
        """Return the kernel for the device and dtype of `x`.

        If nothing was proved for them, `auto` is torch.
        """
        name = self._names.get(x.dtype) if x.device == self._device else None
        if name is not None:
            return name
        if self._asked == "auto" and self._device.type != "meta":
            return "torch"
        return decide_here([self._request(x.dtype)], x.device)[0].require()

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        moved = convert(torch.empty(0, device=self._device, dtype=self._case.dtype))
        self._place(moved.device, moved.dtype)

    def _request(self, dtype: torch.dtype) -> Request:
        return Request(dataclasses.replace(self._case, dtype=dtype), self._asked)

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Decide for a new device and dtype. A named kernel fails only in forward: the module may move on."""
        self._case = dataclasses.replace(self._case, dtype=dtype)
        self._device = hardware.with_index(device)
        dtypes = self._dtypes_to_expect()
        decisions = decide_here([self._request(each) for each in dtypes], self._device)
        self._names = {each: decision.kernel for each, decision in zip(dtypes, decisions, strict=True)}

    def _dtypes_to_expect(self) -> Sequence[torch.dtype]:
        """List the dtypes that inputs may have. Under autocast they differ from that of the weights."""
        dtype = self._case.dtype
        if self._device.type == "meta":
            return []
        if self._device.type == "cpu":
            return _FLOATS if self._asked == "auto" else [dtype]
        known = _decided.get((self._request(dtype), self._device))
        if dtype == torch.float32 and not (known and known.is_for_a_run):
            return [dtype, torch.bfloat16]
        return [dtype]
