"""Whether each back end is right, stays within its buffers and leaves the host alone."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron.core._kernels._agreement import ExpertCase, Results, disagreement, ids_for
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.backends import load_backend, unsuitable, uses_triton
from megatron.training._tools.gpu_check.runner import Record, Setup

SWIGLU = Activation(F.silu, gated=True)
_GROUPS = {
    "ragged": [1, 127, 0, 128, 129],
    "ends empty": [0, 300, 5, 64, 0],
    "all empty": [0, 0, 0, 0, 0],
    "one takes all": [0, 0, 1000, 0, 0],
}
_TOY_GROUPS = {"ragged": [1, 0, 9]}


def widths(setup: Setup, wide: bool = False) -> tuple[int, int]:
    """Hidden and ffn sizes that end inside a tile."""
    return (16, 16) if setup.toy else (4112, 2064) if wide else (528, 400)


def _case(
    setup: Setup, groups: str = "ragged", dtype: torch.dtype = torch.bfloat16, wide: bool = False
) -> ExpertCase:
    sizes = (_TOY_GROUPS if setup.toy else _GROUPS)[groups]
    ids, shape = ids_for(sizes, 2, setup.device), (len(sizes), *widths(setup, wide))
    return ExpertCase.make(ids, shape, SWIGLU, dtype, bias=groups == "ends empty")


def _verdict(case: str, results: Results, expected: Results, dtype: torch.dtype = torch.bfloat16) -> Record:
    problem = disagreement(results, expected, dtype)
    return {"case": case, "ok": problem is None, "problem": problem}


def _waits(setup: Setup, work: Callable[[], object]) -> bool | None:
    """Whether `work` makes the host wait for the GPU. It must have run once already."""
    if setup.toy:
        return None
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def grouped_mm(setup: Setup) -> Iterator[Record]:
    """Facts about torch's own kernel that the default back end has to cope with."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    rows = torch.ones(131, 64, dtype=torch.bfloat16, device=setup.device)
    ends = torch.tensor([1, 1, 130], dtype=torch.int32, device=setup.device)
    one, none, many = F.grouped_mm(rows.T, rows, offs=ends)
    yield {
        "case": "torch's grouped_mm",
        "ok": bool((one == 1).all() and (many == 129).all()),
        "zeroes an empty group": bool((none == 0).all()),
        "waits": _waits(setup, lambda: F.grouped_mm(rows.T, rows, offs=ends)),
    }


def experts(setup: Setup, backend: str) -> Iterator[Record]:
    """Against fp32, with every fresh buffer full of NaN and with gradients that are added to ones."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    runner = load_backend(backend)
    for groups in _TOY_GROUPS if setup.toy else _GROUPS:
        case = _case(setup, groups)
        yield _verdict(groups, case.run(runner), case.expected())
    if unsuitable(backend, setup.device, torch.float16, SWIGLU, *widths(setup)) is None:
        case = _case(setup, dtype=torch.float16)
        assignments = int((case.expert_ids >= 0).sum())
        yield _verdict("fp16", case.run(runner, assignments), case.expected(), torch.float16)
    case = _case(setup)
    first, module = case.run(runner), torch.get_device_module(setup.device)
    module.synchronize()
    with nullcontext() if setup.toy else module.stream(module.Stream()):
        same = all(map(torch.equal, case.run(runner).values(), first.values()))
    yield {"case": "again, side stream", "ok": same}
    if uses_triton(backend):
        operations = import_module("megatron.core._kernels._triton.operations").OPERATIONS
        for name, (_, compare) in operations.items():
            dtype = torch.float32 if name == "Sinkhorn" else torch.bfloat16
            results, expected = compare(setup.device, dtype)
            yield _verdict(name, results, expected, dtype)


def large(setup: Setup, backend: str) -> Iterator[Record]:
    """Copies of a small case, whose results say what those of the whole must be."""
    small = _case(setup, wide=True)
    rows = int((small.expert_ids >= 0).sum())
    copies = 2 if setup.toy else 2**31 // (rows * small.grad.shape[1]) + 2
    tokens, probs, ids, grad = (x.repeat(copies, 1) for x in (*small.layer[:2], small.expert_ids, small.grad))
    case = ExpertCase(small.layer._replace(tokens=tokens, probs=probs), ids, grad)
    results, expected = dict(case.run(load_backend(backend))), dict(small.expected())
    for name, want in expected.items():
        if want.ndim == 2:
            results[name] = results[name][-len(want) :]
        else:
            expected[name] = 1 + copies * (want - 1)
    yield _verdict(f"{copies * rows:,} rows", results, expected)


def memcheck(setup: Setup, backend: str) -> Iterator[Record]:
    """NVIDIA's sanitizer sees a stray access only if every tensor has an allocation of its own."""
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    tool = None if setup.toy else shutil.which("compute-sanitizer", path=places)
    if tool is None and not setup.toy:
        yield {"skipped": "compute-sanitizer is not installed"}
        return
    # Libraries probe the driver with calls that are meant to fail.
    sanitizer = [tool, "--error-exitcode", "1", "--report-api-errors", "no"] if tool else []
    done = subprocess.run(
        [*sanitizer, sys.executable, "-m", __name__, setup.device.type, backend],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    failure = {"problem": "see the JSON file", "traceback": (done.stdout + done.stderr)[-4000:]}
    yield {"ok": done.returncode == 0, "sanitizer": tool or "none"} | (failure if done.returncode else {})


def layer(setup: Setup, backend: str) -> Iterator[Record]:
    """What a layer keeps for backward, whether it waits for the GPU, and whether a graph can hold it."""
    case, runner = _case(setup), load_backend(backend)
    (hidden, ffn), (tokens, topk) = widths(setup), case.expert_ids.shape
    saved = case.layer.tokens, *runner.forward(case.layer, case.expert_ids, None, True)[1]
    share = sum(x.nbytes for x in saved) / tokens / (2 * hidden + 4 * topk * ffn)
    yield {"case": "saved bytes", "ok": None if setup.toy else share < 1.15, "of 2h + 4kf": share}
    if setup.toy:
        yield {"case": "waits, CUDA graph", "skipped": "needs a GPU"}
        return
    case.run(runner)
    waits = _waits(setup, lambda: case.run(runner))
    yield {"case": "host", "waits": waits}
    if not waits:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                results = case.run(runner)
        except RuntimeError as error:  # Training needs no graph.
            yield {"case": "CUDA graph", "skipped": f"it cannot be captured ({str(error).splitlines()[0]})"}
            return
        rerouted = replace(case, expert_ids=(case.expert_ids + 1) % len(case.layer.weights.w1))
        case.expert_ids.copy_(rerouted.expert_ids)
        graph.replay()
        yield _verdict("CUDA graph, rerouted", results, rerouted.expected())


def _under_the_sanitizer(device: str, backend: str) -> None:
    setup = Setup(torch.device(device), [backend], "")
    for groups in _TOY_GROUPS if setup.toy else _GROUPS:
        _case(setup, groups).run(load_backend(backend))
    torch.get_device_module(setup.device).synchronize()


if __name__ == "__main__":
    _under_the_sanitizer(*sys.argv[1:])
