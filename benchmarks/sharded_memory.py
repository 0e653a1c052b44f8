"""The most that a rank's live tensors hold with sharded weights, against a quarter of the whole on 4 ranks.

python -m benchmarks.sharded_memory
"""

import gc
import json
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import _runs
from megatron.core._parallel import comm
from megatron.training import _gpt, checkpointing, initialize, training
from megatron.training._data import gpt_datasets, splitting
from megatron.training._flags import validation

RANKS = 4
MODEL = """
    --num-layers 20 --hidden-size 128 --num-attention-heads 4 --num-experts 8 --ffn-hidden-size 128 --swiglu
    --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --seq-length 4
    --max-position-embeddings 4 --micro-batch-size 1 --global-batch-size 8 --lr 1e-3 --train-iters 2
    --eval-iters 0 --mock-data --tokenizer-type NullTokenizer --vocab-size 1000
"""
"""Its sequences are short, so that nearly all memory is weights, gradients and state."""


class _LiveTensors(TorchDispatchMode):
    """Counts every storage that an operation returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._counted: set[int] = set()
        self._freed: list[tuple[int, int]] = []
        """By any thread, since the last operation."""
        self._held = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, Tensor) and not value.is_meta:
                self._count(value.untyped_storage())
        return result

    def _count(self, storage: UntypedStorage) -> None:
        for _ in range(len(self._freed)):
            key, size = self._freed.pop()
            self._counted.remove(key)
            self._held -= size
        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            weakref.finalize(storage, self._freed.append, (id(storage), storage.nbytes()))
            self._held += storage.nbytes()
            self.peak = max(self.peak, self._held)


def _build(flags: str) -> Any:
    args = initialize.checked(validation.read(f"{MODEL} {flags}".split()))
    initialize.start(args)
    return training.build_trainer(args, _gpt.model_provider, _gpt.forward_step)


def _plain_bytes(flags: str) -> tuple[int, int]:
    """Measure weights, gradients and state without sharding, and one layer's weights and gradients."""
    trainer = _build(flags)
    (chunk,) = trainer.model
    weights = {name: p.nbytes + vars(p)["main_grad"].nbytes for name, p in chunk.named_parameters()}
    state = sum(
        t.nbytes for kinds in trainer.optimizer.state_dict()["state"].values() for t in kinds.values()
    )
    return sum(weights.values()) + state, sum(size for name, size in weights.items() if ".layers.0." in name)


def on_each_rank(folder: Path, precision: str = "", layout: str = "") -> dict[str, float]:
    """Measure bytes. `sharded` is the peak of all live tensors in start-up, a step, a save and a load."""
    whole, layer = _plain_bytes(precision)
    gc.collect()
    with _LiveTensors() as live:
        trainer = _build(f"{precision} {layout} --use-megatron-fsdp --save {folder} --load {folder}")
        trainer.train_step(splitting.build(trainer.args, gpt_datasets.datasets, 1, trainer.failures)[0])
        checkpointing.save_checkpoint(1, trainer.model, trainer.optimizer, trainer.scheduler)
        loaded, _ = checkpointing.load_checkpoint(trainer.model, trainer.optimizer, trainer.scheduler)
    assert loaded == 1
    return {"whole": whole, "sharded": max(comm.all_gather_objects(live.peak, comm.world())), "layer": layer}


def measure() -> dict[str, float]:
    """Start the ranks, and return the bytes of `on_each_rank`."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", RANKS
        environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(_runs.ROOT)}
        _runs.python(*launcher, "-m", "benchmarks.sharded_memory", folder, environment=environment)
        return json.loads(Path(folder, "bytes.json").read_text())


def main() -> None:
    if "RANK" not in os.environ:
        found = {name: size / 2**20 for name, size in measure().items()}
        limit = 1.1 * found["whole"] / RANKS + 2 * found["layer"]
        print("{sharded:.1f} MiB of {whole:.1f}; a layer has {layer:.1f}".format(**found), end="")
        print(f", so the target is {limit:.1f}")
        return
    folder = Path(sys.argv[1])
    found = on_each_rank(folder / "checkpoints")
    if dist.get_rank() == 0:
        (folder / "bytes.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
