"""DeepEP's `Buffer`, with its kernels for high throughput, and the limits that its source asserts."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch

from megatron.core._base.errors import UserError
from megatron.core._kernels._adapters import load
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group
from megatron.core._parallel.nodes import Spread

_RANKS_ON_ONE_NODE, _RANKS_PER_NODE = (2, 4, 8), 8
_NODES = 2, 3, 4, 6, 8, 12, 16, 18, 20
_MOST_CHOICES, _MOST_NODES_OF_A_TOKEN = 32, 8
_QUEUE_PAIRS = 24
"""Its default. There must be one for each multiprocessor."""


@dataclass(frozen=True)
class Job:
    """What DeepEP is asked to carry."""

    dtype: torch.dtype
    has_fp64_weights: bool
    hidden: int
    topk: int
    local_experts: int
    sharers: int
    spread: Spread | None
    multiprocessors: int | None


def library(device: torch.device) -> ModuleType:
    return load("deep_ep", "it", "the steps at github.com/deepseek-ai/DeepEP", device)


def obstacle(job: Job, device: torch.device) -> str | None:
    """Say why DeepEP cannot do this here."""
    try:
        library(device)
    except UserError as error:
        return str(error)
    return _beyond_its_limits(job)


def _beyond_its_limits(job: Job) -> str | None:
    nodes, ranks = job.spread or (0, 0)
    is_one_node = nodes == 1
    multiple, widest, most_experts = (16, 8176, 128) if is_one_node else (256, 7936, 64)
    where = "within a node" if is_one_node else "between nodes"
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    limits = {
        "it sums only bf16 rows": job.dtype == torch.bfloat16,
        "it carries no fp64 routing weights": not job.has_fp64_weights,
        "it gives each expert one rank, which rules out expert tensor parallelism": job.sharers == 1,
        f"it takes 2, 4 or 8 ranks on one node, or 8 on each of {', '.join(map(str, _NODES))} nodes": (
            ranks in _RANKS_ON_ONE_NODE if is_one_node else ranks == _RANKS_PER_NODE and nodes in _NODES
        ),
        f"{where} it takes rows of a multiple of {multiple} channels, up to {widest}, not {job.hidden}": (
            job.hidden % multiple == 0 and job.hidden <= widest
        ),
        f"{where} it takes at most {most_experts} experts on a rank": job.local_experts <= most_experts,
        f"it takes at most {_MOST_CHOICES} choices for a token": job.topk <= _MOST_CHOICES,
        f"it sends a token to at most {_MOST_NODES_OF_A_TOKEN} nodes": (
            min(job.topk, nodes) <= _MOST_NODES_OF_A_TOKEN
        ),
        "it needs a positive, even number of multiprocessors": (
            job.multiprocessors is None or (job.multiprocessors > 0 and job.multiprocessors % 2 == 0)
        ),
        "it refuses --deterministic-mode": not (
            torch.are_deterministic_algorithms_enabled() and fills_memory
        ),
    }
    return next((limit for limit, is_kept in limits.items() if not is_kept), None)


@cache
def shared_buffer(group: Group, hidden: int, multiprocessors: int | None, device: torch.device) -> Any:
    """Return the buffer that all layers use, one after the other. The first call is a collective."""
    buffer_class = library(device).Buffer
    ranks = comm.size(group)
    row_bytes = hidden * torch.bfloat16.itemsize
    if multiprocessors:
        buffer_class.set_num_sms(multiprocessors)
    configs = buffer_class.get_dispatch_config(ranks), buffer_class.get_combine_config(ranks)
    within = max(config.get_nvl_buffer_size_hint(row_bytes, ranks) for config in configs)
    between = max(config.get_rdma_buffer_size_hint(row_bytes, ranks) for config in configs)
    return buffer_class(group, within, between, num_qps_per_rank=max(_QUEUE_PAIRS, buffer_class.num_sms))


def id_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of expert numbers that the library was built for. Version 1 has only int64."""
    return getattr(library(device), "topk_idx_t", torch.int64)
