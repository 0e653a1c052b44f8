"""What a save asks of the device and of host memory."""

import threading
from functools import partial

import pytest
import torch
from saved_runs import assert_identical, stored
from torch.multiprocessing.reductions import StorageWeakRef

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from support import rehearsal
from support.checkpoints import iterations
from support.trainer import pretrain


def test_a_save_holds_one_copy_at_a_time(tmp_path, monkeypatch):
    """Strided views stand in for tensors on a device: both are copied before they are written."""
    weights = {f"weight{number}": torch.randn(8, 6).T for number in range(5)}
    copies, alive, save = [], [], torch.save

    def counting(tensor, file):
        copies.append(StorageWeakRef(tensor.untyped_storage()))
        alive.append(sum(not copy.expired() for copy in copies))
        save(tensor, file)

    monkeypatch.setattr(torch, "save", counting)
    dist_checkpointing.save({k: ShardedTensor.from_rank_offsets(k, v) for k, v in weights.items()}, tmp_path)
    assert alive == [1] * len(weights)
    empty = {key: ShardedTensor.from_rank_offsets(key, torch.zeros(6, 8)) for key in weights}
    torch.testing.assert_close(dist_checkpointing.load(empty, tmp_path), weights, rtol=0, atol=0)


def show_the_writer_a_blocked_gpu():
    def is_writer():
        return threading.current_thread().name == "checkpoint-writer"

    def refusing(name, original, *arguments, **keywords):
        if is_writer():
            pytest.fail(f"the save called torch.cuda.{name}")
        return original(*arguments, **keywords)

    torch.cuda.is_available = is_writer
    for name in ("set_device", "current_device", "current_stream", "stream", "synchronize", "_lazy_init"):
        setattr(torch.cuda, name, partial(refusing, name, getattr(torch.cuda, name)))


def test_a_background_save_makes_no_cuda_call(tiny, tmp_path):
    flags = tiny, "--train-iters 2 --save-interval 1 --async-save --save", tmp_path
    pretrain(*flags, ranks=2, prepare=show_the_writer_a_blocked_gpu)
    assert iterations(tmp_path) == [1, 2]


@pytest.mark.more
def test_a_rehearsed_gpu_saves_the_same_in_the_background_as_in_the_foreground(tiny, tmp_path):
    common = tiny, "--train-iters 2 --save-interval 1 --save"
    rehearsal.pretrain_each([(*common, tmp_path / "now"), (*common, tmp_path / "later", "--async-save")], 2)
    assert_identical(stored(tmp_path / "later", 1), stored(tmp_path / "now", 1))
