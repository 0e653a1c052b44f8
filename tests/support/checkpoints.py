"""What a run's save folder holds."""

import torch

from megatron.core.dist_checkpointing import ShardedTensor, load, load_tensors_metadata


def folder(root, iteration):
    return root / f"iter_{iteration:07d}"


def iterations(root):
    return sorted(int(path.name[5:]) for path in root.glob("iter_*"))


def state(root, iteration):
    """All of a checkpoint, with its whole tensors under "tensors"."""
    checkpoint = folder(root, iteration)
    request = {
        key: ShardedTensor.from_rank_offsets(key, torch.empty(shape, dtype=dtype))
        for key, (shape, dtype) in load_tensors_metadata(checkpoint).items()
    }
    return load({"tensors": request}, checkpoint)


def tensors(root, iteration):
    return state(root, iteration)["tensors"]
