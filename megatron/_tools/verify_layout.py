"""`megatron verify-layout`: a miniature of a run on CPU ranks, against the same on one process."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from megatron._tools import _miniature, _replay, _world
from megatron.core._base.errors import RunError
from megatron.core._base.options import Config, tool_option
from megatron.core._base.wording import dtype_name

_MOST_SECONDS = 1800
_AXES = {
    "TP": "tensor_model",
    "CP": "context",
    "PP": "pipeline_model",
    "EP": "expert_model",
    "ETP": "expert_tensor",
}


@dataclass(kw_only=True)
class VerifyFlags(Config):
    """Check that the layout of these pretraining flags trains the same model as one process."""

    world_size: int = tool_option(None, "Ranks of the real run.", required=True, min=1, max=2**20)


def main(argv: Sequence[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    args = _world.read(argv, "megatron verify-layout", VerifyFlags)
    flags, ranks = _miniature.shrink(args)
    axes = ", ".join(f"{axis} {flags[f'{name}_parallel_size']}" for axis, name in _AXES.items())
    print(f"miniature:  {flags['num_layers']} small layers on {ranks} ranks ({axes})")
    for note in _set_aside_exceptions(flags):
        print(f"note:       {note}", flush=True)
    torch.set_num_threads(1)
    comparisons = _on_ranks(ranks, flags, _replay.record(flags))
    for trial, result in zip(_replay.TRIALS, comparisons, strict=True):
        dtype = dtype_name(trial.dtype)
        steps = "1 step" if trial.steps == 1 else f"{trial.steps} steps"
        print(
            f"{dtype + ':':<12}{result.tensors} tensors over {steps}; "
            f"largest relative difference {result.worst:.1e}, allowed {trial.tolerance:.0e}"
        )
        if result.first_failure:
            sys.exit(f"FAILED: in {dtype}, {result.first_failure}. It is the first tensor that differs.")
    print("OK: this layout trains the same model as one process.")


def _set_aside_exceptions(flags: dict[str, Any]) -> Iterator[str]:
    """Turn off what no layout promises to keep, so that the rest can be checked."""
    kinds, coefficients = flags["moe_router_load_balancing_type"], flags["moe_aux_loss_coeff"]
    if "global_aux_loss" in kinds:
        pairs = zip(kinds, coefficients, strict=True) if isinstance(kinds, list) else [(kinds, coefficients)]
        flags["moe_aux_loss_coeff"] = [0.0 if kind == "global_aux_loss" else coeff for kind, coeff in pairs]
        yield "global_aux_loss depends on the DP size by definition, and is left out"
    if flags["fp16"] or flags["bf16"] or flags["fp8"]:
        yield "the miniature runs in float64 and float32: lower precisions round differently in each layout"


def _on_ranks(ranks: int, flags: dict[str, Any], records: list[_replay.Record]) -> list[_replay.Comparison]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_replay.__name__])
    results, deadline = context.SimpleQueue(), time.monotonic() + _MOST_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, folder, flags, records, results
        processes = start_processes(
            _rank, arguments, ranks, join=False, daemon=True, start_method="forkserver"
        )
        try:
            for _ in range(ranks + 1):
                if processes.join(max(deadline - time.monotonic(), 0)):
                    return results.get()
        except ProcessException as error:
            raise RunError(f"the miniature failed on rank {error.error_index}: {error}") from None
    raise RunError(f"the miniature did not finish in {_MOST_SECONDS} s; try a smaller --world-size.")


def _rank(rank: int, ranks: int, folder: str, flags: dict[str, Any], records: Any, results: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=_MOST_SECONDS), ranks, rank)
    comparisons = _replay.compare(flags, records)
    if rank == 0:
        results.put(comparisons)
    dist.barrier()
    dist.destroy_process_group()
