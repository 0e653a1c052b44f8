"""One MoE layer, forward and backward, against eager torch in the same run."""

import hashlib
import platform
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity

from megatron._tools.gpu_check.runner import Record, Setup
from megatron.core import _kernels
from megatron.core._base import hardware
from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.comparison import disagreement
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._kernels.activation import Activation, input_width
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from megatron.core.timers import Timer


class Shape(NamedTuple):
    tokens: int
    hidden: int
    ffn: int
    experts: int
    topk: int
    target: float | None = None
    """The gain over eager that an H100 should reach."""
    gated: bool = True
    grouped: bool = False
    """One rank of expert parallelism: the baseline gets its rows already in the order of the experts."""
    as_published: bool = False
    """With the router and without `main_grad`, as in SonicMoE's paper."""

    @property
    def case(self) -> ExpertsCase:
        return ExpertsCase(
            dtype=torch.bfloat16,
            experts=self.experts,
            hidden=self.hidden,
            ffn=self.ffn,
            topk=self.topk,
            function=Activation(F.silu, self.gated).name,
            gated=self.gated,
        )


_SHAPES = {
    "Mixtral-8x7B": Shape(8192, 4096, 14336, 8, 2, 1.2),
    "OLMoE": Shape(16384, 2048, 1024, 64, 8, 1.45),
    "Qwen3-30B-A3B": Shape(32768, 2048, 768, 128, 8, 1.5),
    "DeepSeek-V3 shard": Shape(32768, 7168, 2048, 8, 1, 1.2, grouped=True),
    "ungated shard": Shape(8192, 4096, 16384, 4, 1, 1.12, gated=False, grouped=True),
    "SonicMoE 1536x256": Shape(24576, 1536, 256, 128, 8, as_published=True),
    "SonicMoE 4096x1024": Shape(32768, 4096, 1024, 128, 8, as_published=True),
}
_TOY_SHAPES = {
    "toy": Shape(8, 16, 16, 3, 2, as_published=True),
    "toy shard": Shape(8, 16, 16, 2, 1, gated=False, grouped=True),
}
# Rows, columns, depth, warps and stages.
_OTHER_TILES = [(128, 128, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 4, 5), (128, 64, 64, 8, 6)]


def shapes(setup: Setup) -> dict[str, Shape]:
    return _TOY_SHAPES if setup.toy else _SHAPES


def _medians(setup: Setup, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Time the contenders by CUDA events. They take turns, so that a drifting clock reaches all alike."""
    timer, seconds = Timer("layer"), {name: list[float]() for name in contenders}
    warm_up, repeats = (0, 1) if setup.toy else (2, 20)
    for _ in range(warm_up + repeats):
        for name, work in contenders.items():
            timer.start()
            work()
            timer.stop()
            seconds[name].append(timer.elapsed())
    return {name: median(times[warm_up:]) for name, times in seconds.items()}


def machine(setup: Setup, case: str) -> Iterator[Record]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(_kernels.__file__).parent.rglob("*.py")))
    yield {
        "device": platform.machine() if setup.toy else torch.cuda.get_device_name(),
        "SM": None if setup.toy else "{}{}".format(*torch.cuda.get_device_capability()),
        "torch": str(torch.__version__),
        "triton": next((found.version for found in metadata.distributions(name="triton")), None),
        "hash of the kernels' Python": hashlib.sha256(sources).hexdigest()[:12],
    }


def ceilings(setup: Setup) -> Iterator[Record]:
    side = 64 if setup.toy else 8192
    x = torch.randn(side, side, dtype=torch.bfloat16, device=setup.device)
    seconds = _medians(setup, {"GEMM": lambda: x @ x, "copy": x.clone})
    yield {
        "GEMM TFLOP/s": 2 * side**3 / seconds["GEMM"] / 1e12,
        "copy TB/s": 2 * x.nbytes / seconds["copy"] / 1e12,
    }


class _Layer:
    """Random inputs of one shape, and the timed step."""

    def __init__(self, shape: Shape, skew: float, device: torch.device) -> None:
        self.shape, self.activation = shape, Activation(F.silu, shape.gated)
        tokens, hidden, ffn, experts, topk = shape[:5]
        normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        self.bias = skew * normal(experts)
        self.probs, ids = (normal(tokens, experts) + self.bias).softmax(1).topk(topk)
        self.ids = ids.sort(0).values if shape.grouped else ids
        self.tokens, self.grad = normal(2, tokens, hidden, dtype=torch.bfloat16)

        def new_weight(*size: int) -> Tensor:
            return normal(size, dtype=torch.bfloat16).mul_(size[-1] ** -0.5).requires_grad_()

        self.router = new_weight(experts, hidden)
        w1 = new_weight(experts, input_width(ffn, shape.gated), hidden)
        self.weights = [w1, new_weight(experts, hidden, ffn)]
        if not shape.as_published:
            for weight in self.weights:
                vars(weight)["main_grad"] = torch.zeros_like(weight, dtype=torch.float32)

    def step(self, backend: str) -> dict[str, Tensor]:
        x = self.tokens.detach().requires_grad_()
        probs = self.probs.detach().requires_grad_()
        ids = self.ids
        if self.shape.as_published:
            logits, ids = (F.linear(x, self.router).float() + self.bias).topk(self.shape.topk)
            probs = logits.softmax(1)
        if backend == "eager":
            output = self._eager(x, ids, probs)
        else:
            output = routed_experts(x, ids, probs, ExpertWeights(*self.weights), self.activation, backend)
        output.backward(self.grad)
        for weight in self.weights:
            if weight.grad is not None and not self.shape.as_published:
                vars(weight)["main_grad"] += weight.grad
            weight.grad = None
        return {"output": output.detach()}

    def _eager(self, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        each = torch.arange(self.shape.experts, device=x.device)
        ends = torch.searchsorted(experts, each, right=True, out_int32=True)
        token = order // self.shape.topk
        pre = F.grouped_mm(
            x if self.shape.grouped else x.index_select(0, token), self.weights[0].mT, offs=ends
        )
        rows = F.grouped_mm(self.activation(pre), self.weights[1].mT, offs=ends)
        rows = rows * probs.flatten()[order, None].to(x.dtype)
        return rows if self.shape.grouped else torch.zeros_like(x).index_add(0, token, rows)


def prepare(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    """Fill Triton's cache. No kernel depends on the number of tokens."""
    for name, shape in shapes(setup).items():
        _Layer(shape._replace(tokens=8), 0.0, setup.device).step(backend)
        yield {"shape": name, "ok": True}


def layers(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    for name, shape in shapes(setup).items():
        for routing, skew in (("balanced", 0.0), ("skewed", 1.0)):
            try:
                record = _against_eager(setup, _Layer(shape, skew, setup.device), backend)
            except torch.OutOfMemoryError:
                record = {"skipped": "it does not fit this GPU's memory"}
            yield {"shape": name, "case": routing} | record


def _against_eager(setup: Setup, layer: _Layer, backend: str) -> Record:
    shape = layer.shape
    matrices = 3 if shape.gated else 2
    flops = 6 * matrices * shape.tokens * shape.topk * shape.hidden * shape.ffn
    seconds = _medians(setup, {name: partial(layer.step, name) for name in ("eager", backend)})
    results, kernels = _profiled(setup, partial(layer.step, backend))
    problem = disagreement(results, {"output": layer.step("torch")["output"].float()}, torch.bfloat16)
    return {
        "ok": problem is None,
        "problem": problem,
        "ms": 1000 * seconds[backend],
        "TFLOP/s": flops / seconds[backend] / 1e12,
        "gain": seconds["eager"] / seconds[backend],
        "target": shape.target,
        "kernels": kernels,
    }


def _profiled(setup: Setup, work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Return the result, and the milliseconds in each of the GPU's kernels."""
    activity = ProfilerActivity.CPU if setup.toy else ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        result = work()
        torch.get_device_module(setup.device).synchronize()
    events = profile.key_averages()
    return result, {e.key[:80]: e.self_device_time_total / 1000 for e in events if e.self_device_time_total}


def tiles(setup: Setup) -> Iterator[Record]:
    """Time the whole layer, with one kernel's tile changed at a time, against the tiles in use."""
    sizes = _TOY_SHAPES["toy shard"] if setup.toy else _SHAPES["OLMoE"]
    if sizes.case.obstacle("triton_fused", setup.device):
        yield {"skipped": "Triton cannot run here"}
        return
    module = import_module("megatron.core._kernels._triton.tiles")
    too_large = import_module("triton").OutOfResources
    trial = next(sizes.case.trials(setup.device, Workload(sizes.tokens)))
    table = module.table(hardware.with_index(setup.device))
    usual = dict(table)

    def run(backend: str, changes: Mapping[str, Any]) -> Any:
        table.update(usual | dict(changes))
        return trial.run(backend)

    others = [(kernel, tile) for tile in _OTHER_TILES for kernel in usual if usual[kernel] != tile]
    if setup.toy:
        others = others[:1]
    for kernel, tile in others:
        backend = "triton" if kernel == "weight_grad" else "triton_fused"
        record = {"case": kernel, "tile": tile}
        other = partial(run, backend, {kernel: module.Tile(*tile)})
        try:
            problem = disagreement(other(), trial.expected(), torch.bfloat16)
        except too_large:
            yield record | {"skipped": "too much shared memory"}
            continue
        seconds = _medians(setup, {"usual": partial(run, backend, {}), "other": other})
        gain = seconds["usual"] / seconds["other"]
        yield record | {"ok": problem is None, "problem": problem, "over the usual tile": gain}
