"""Attention's live bytes on each of four context-parallel ranks against one rank's, and its speed on two.

python -m benchmarks.ring_memory
"""

import multiprocessing
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.core import parallel_state
from megatron.core._kernels import _cpp
from megatron.core._parallel import comm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention

KINDS = {"ring": "p2p", "a2a": "a2a", "allgather": "all_gather"}


class Sizes(NamedTuple):
    length: int = 4096
    rows: int = 1
    heads: int = 16
    groups: int = 4
    head_size: int = 32
    dtype: torch.dtype = torch.float32


class Bytes(NamedTuple):
    kept: int
    """Between forward and backward: the heads, the output and whatever else is saved."""
    peak: int
    """In either direction, with gradients, buffers in flight and the C++ kernel's workspace."""


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.peak = 0

    @property
    def held(self) -> int:
        return sum(list(self._sizes.values()))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
                self.peak = max(self.peak, self.held)
        return result


def _core(sizes: Sizes, kind: str | None) -> DotProductAttention:
    """Build attention over all ranks, or with no `kind` for this rank alone."""
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(context_parallel_size=dist.get_world_size())
        model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=sizes.heads * sizes.head_size,
        num_attention_heads=sizes.heads,
        num_query_groups=sizes.groups,
        attention_dropout=0.0,
        context_parallel_size=dist.get_world_size() if kind else 1,
        cp_comm_type=kind,
        params_dtype=sizes.dtype,
        bf16=sizes.dtype == torch.bfloat16,
    )
    return DotProductAttention(config, 1, pg_collection=None if kind else ProcessGroupCollection())


def _inputs(core: DotProductAttention, sizes: Sizes) -> list[Tensor]:
    tokens = sizes.length // comm.size(core.pg_collection.cp)
    return [
        torch.randn(tokens, sizes.rows, count, sizes.head_size, dtype=sizes.dtype, requires_grad=True)
        for count in (sizes.heads, sizes.groups, sizes.groups)
    ]


def live_bytes(sizes: Sizes, kind: str | None) -> Bytes:
    """Measure one forward and backward pass on this rank. The heads count for as long as they are kept."""
    core = _core(sizes, kind)
    heads = _inputs(core, sizes)
    vars(_cpp._per_thread).clear()
    with _LiveTensors() as live:
        output = core(*(x.clone() for x in heads), None)
        kept = live.held
        torch.autograd.grad(output, heads, torch.ones_like(output))
    return Bytes(kept, live.peak)


def bytes_by_kind(sizes: Sizes) -> dict[str, Bytes]:
    """Run on every rank. Each figure is the largest of any rank; `whole` is that of one rank alone."""
    own = {name: live_bytes(sizes, kind) for name, kind in KINDS.items()}
    own["whole"] = live_bytes(sizes, None) if dist.get_rank() == 0 else Bytes(0, 0)
    by_rank = comm.all_gather_objects(own, comm.world())
    return {name: Bytes(*map(max, *(found[name] for found in by_rank))) for name in own}


def _times_by_kind(sizes: Sizes, rounds: int = 9) -> dict[str, float]:
    """Alternate the kinds, and return the median of each one's time over that of the all-gather."""
    cores = {name: _core(sizes, kind) for name, kind in KINDS.items()}
    heads = _inputs(cores["ring"], sizes)
    seconds = torch.empty(len(cores), rounds)
    for turn in range(rounds):
        for row, core in enumerate(cores.values()):
            dist.barrier()
            start = time.perf_counter()
            output = core(*heads, None)
            torch.autograd.grad(output, heads, torch.ones_like(output))
            dist.barrier()
            seconds[row, turn] = time.perf_counter() - start
    by_name = dict(zip(cores, seconds, strict=True))
    plain = by_name.pop("allgather")
    return {name: float((found / plain).median()) for name, found in by_name.items()}


def _rank(rank: int, ranks: int, folder: str, function: Callable[[Sizes], Any], cases: list[Sizes]) -> Any:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), ranks, rank)
    found = [function(sizes) for sizes in cases]
    dist.barrier()
    dist.destroy_process_group()
    return found


def _on_ranks(ranks: int, function: Callable[[Sizes], Any], cases: list[Sizes]) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", DotProductAttention.__module__])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        results = [pool.submit(_rank, rank, ranks, folder, function, cases) for rank in range(ranks)]
        first, *_ = (result.result(timeout=300) for result in results)
        return first


def measure() -> dict[str, float]:
    """Return the peak bytes of `whole`, on one rank, and of each kind at CP=4; and each `<name> kept`."""
    (found,) = _on_ranks(4, bytes_by_kind, [Sizes()])
    peaks = {name: float(each.peak) for name, each in found.items()}
    return peaks | {f"{name} kept": float(each.kept) for name, each in found.items()}


def _title(sizes: Sizes) -> str:
    heads = f"{sizes.heads} heads of {sizes.head_size} in {sizes.groups} groups"
    return f"{sizes.rows} x {sizes.length} tokens, {heads}, {str(sizes.dtype).removeprefix('torch.')}"


def main() -> None:
    cases = [Sizes(), Sizes(dtype=torch.bfloat16), Sizes(groups=16)]
    print("Bytes on a rank at CP=4 over a quarter of one rank's, kept and at the peak:")
    for sizes, found in zip(cases, _on_ranks(4, bytes_by_kind, cases), strict=True):
        kept, peak = found.pop("whole")
        shares = (
            f"{name} {4 * own.kept / kept:.2f}, {4 * own.peak / peak:.2f}" for name, own in found.items()
        )
        print(f"  {_title(sizes)}: {'; '.join(shares)}")
    cases = [Sizes(256, 4, head_size=64), Sizes(1024, head_size=64), Sizes()]
    print("Time of forward and backward at CP=2 over that of the all-gather:")
    for sizes, found in zip(cases, _on_ranks(2, _times_by_kind, cases), strict=True):
        ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items())
        print(f"  {_title(sizes)}: {ratios}")


if __name__ == "__main__":
    main()
