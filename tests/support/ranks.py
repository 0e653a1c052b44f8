"""Real gloo ranks, forked afresh for each test from a server that has torch loaded."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_PRELOADED = """
    numpy.ma pytest safetensors.torch torch torch._dynamo torch.distributed.checkpoint torch.testing
    triton.runtime.interpreter
    megatron._cpu_kernels megatron._tools.verify_layout megatron.cli megatron.training._pretrain
    megatron._dataset_index megatron.core.dist_checkpointing._tensors
"""
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED.split())


def launch(world_size, function, *args, timeout=120, **kwargs):
    """Run a module-level `function` on every rank and return the results by rank. A hang is a failure."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Plain pickle: multiprocessing's own would put tensors in memory that the ranks share.
        call = pickle.dumps((function, args, kwargs))
        ranks = [
            _CONTEXT.Process(target=_rank, args=(r, world_size, folder, call)) for r in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        for _ in ranks:
            running = [process.sentinel for process in ranks if process.exitcode is None]
            if running and not any(process.exitcode for process in ranks):
                ended = wait(running, deadline - time.monotonic())
                for process in ranks:
                    process.join(timeout if process.sentinel in ended else 0)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join(timeout)  # A dying rank could still write to the folder as it is removed.
        errors = "\n".join(f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.error")))
        assert codes == [0] * world_size, f"exit codes (None: still running) {codes}\n{errors}"
        return [pickle.loads((folder / f"rank{rank}.result").read_bytes()) for rank in range(world_size)]


def _rank(rank, world_size, folder, call):
    gc.freeze()  # A garbage collection would copy every page that the rank shares with the server.
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(1234)  # The server's own seed differs from run to run.
    try:
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=60), world_size, rank)
        function, args, kwargs = pickle.loads(call)
        (folder / f"rank{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
        dist.barrier()
    except BaseException:
        (folder / f"rank{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
