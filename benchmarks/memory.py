"""Bytes that each rank holds, against the ideal split; and micro-batches of activations held under 1F1B.

torchrun --standalone --nproc-per-node 4 -m benchmarks.memory
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import _runs
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm
from megatron.core.utils import unwrap_model
from megatron.training import _gpt, initialize, training
from megatron.training._data import gpt_datasets, splitting
from megatron.training._flags import validation

LAYOUTS = {
    "DP 4": "",
    "EP 4": "--expert-model-parallel-size 4",
    "DP 2, TP 2, EP 2": "--tensor-model-parallel-size 2 --expert-model-parallel-size 2 --sequence-parallel",
    "CP 2, PP 2, EP 2": "--context-parallel-size 2 --pipeline-model-parallel-size 2 "
    "--expert-model-parallel-size 2",
}


def build(flags: str) -> Any:
    model = " ".join(_runs.models()["fine"]["megatron_flags"])
    args = validation.validate(validation.read(f"{model} --micro-batch-size 1 {flags}".split()))
    initialize.start(args)
    return training.build_trainer(args, _gpt.model_provider, _gpt.forward_step)


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def shares_of_ideal(trainer: Any) -> list[float]:
    """Compare weights, gradients and optimizer state with the ideal 2, 4 and 12 bytes a parameter."""
    args, world = trainer.args, comm.world()
    placed = list(placed_tensors(unwrap_model(trainer.model[0])))
    own = {p.key: (p.sharding.is_expert, math.prod(p.sharding.shape)) for p in placed}
    whole = {key: size for sizes in comm.all_gather_objects(own, world) for key, size in sizes.items()}
    expert_ranks = args.expert_model_parallel_size * args.expert_tensor_parallel_size
    local = sum(
        n / (expert_ranks if routed else args.tensor_model_parallel_size) for routed, n in whole.values()
    )
    local /= args.pipeline_model_parallel_size
    states = trainer.optimizer.state_dict()["state"].values()
    parameters = sum(n for _, n in whole.values())
    return [
        storage_bytes(p.tensor for p in placed) / (2 * local),
        storage_bytes(p.tensor.main_grad for p in placed) / (4 * local),  # type: ignore[attr-defined]
        storage_bytes(t for state in states for t in state.values()) / (12 * parameters / args.world_size),
    ]


def peak_saved_bytes(trainer: Any) -> int:
    """Measure the most that autograd keeps for backward at any moment of a step, weights aside."""
    weights = {p.untyped_storage().data_ptr() for p in trainer.model[0].parameters()}
    alive: Counter[tuple[int, int]] = Counter()
    peak = 0

    class Saved:
        def __init__(self, tensor: Tensor) -> None:
            nonlocal peak
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                key = storage.data_ptr(), storage.nbytes()
                alive[key] += 1
                weakref.finalize(self, alive.subtract, [key])
                peak = max(peak, sum(size for _, size in +alive))

    data = splitting.build(trainer.args, gpt_datasets.datasets, 1, trainer.failures)[0]
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        trainer.train_step(data)
    return peak


def main() -> None:
    lines = []
    for name, flags in LAYOUTS.items():
        own = shares_of_ideal(build(f"--bf16 --use-distributed-optimizer {flags}"))
        worst = (max(column) for column in zip(*comm.all_gather_objects(own, comm.world()), strict=True))
        lines.append("{}: weights {:.3f}, gradients {:.3f}, optimizer {:.3f} of ideal".format(name, *worst))
    pipeline = f"--pipeline-model-parallel-size {dist.get_world_size()} --global-batch-size"
    one, many = (peak_saved_bytes(build(f"{pipeline} {microbatches}")) for microbatches in (1, 16))
    held = ", ".join(f"{count:.2f}" for count in comm.all_gather_objects(many / one, comm.world()))
    if dist.get_rank() == 0:
        print(*lines, f"1F1B with 16 micro-batches: the stages hold {held} of them", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
