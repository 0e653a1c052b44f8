"""From checked flags to a process that is ready to train: device, ranks, seed and tokenizer."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron.core import num_microbatches_calculator, parallel_state, tensor_parallel
from megatron.core._base.options import Config, options
from megatron.core._kernels._adapters import apex, fp8
from megatron.training import _launcher, _rendezvous, arguments, global_vars
from megatron.training._agreement import require_agreement
from megatron.training._flags import schedules, validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._messages import log
from megatron.training._monitor import metrics_file, nccl
from megatron.training._monitor.writers import missing_packages
from megatron.training._plan.settling import settle

__all__ = ["initialize_megatron"]

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_MADV_HUGEPAGE, _HUGE_HEAP_BYTES = 14, 2**30 + 2**29


def initialize_megatron(
    extra_args_provider: arguments.ExtraArgs | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    ignore_unknown_args: bool = False,
) -> None:
    """Start the process's ranks, on the flags of `parse_and_validate_args` or else on those that it reads.

    `get_args` and its like work afterwards.
    """
    args = global_vars.running.get("args")
    if args is None or not args._awaits_its_ranks or extra_args_provider or args_defaults:
        args = arguments.of_a_script(extra_args_provider, ignore_unknown_args, args_defaults)
    args._has_own_script = True
    start(checked(args))


def _check_devices(c: Args) -> Iterator[str]:
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if 0 < gpus < ranks:
        yield (
            f"torchrun started {ranks} ranks on a machine with {gpus} GPUs. Use --nproc-per-node {gpus}, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def _check_outputs(c: Args) -> Iterator[str]:
    if c.save is not None and (in_the_way := obstacle(c.save, Path.is_dir)):
        yield f"--save {c.save} cannot be written, as {in_the_way} is no writable folder; choose another."


def _check_logs(c: Args) -> Iterator[str]:
    if c.rank != c.world_size - 1:  # Only the last rank writes them.
        return
    yield from missing_packages(c)
    if c.metrics_file and obstacle(c.metrics_file, Path.is_file):
        yield f"--metrics-file {c.metrics_file} is no file that can be written; choose another."
    elif c.metrics_file and metrics_file.is_foreign(Path(c.metrics_file)):
        yield f"--metrics-file {c.metrics_file} holds something else than a run's metrics; choose another."


def obstacle(name: str, is_right_kind: Callable[[Path], bool]) -> Path | None:
    """Return the path, or else its nearest ancestor that exists, if that keeps it from being written."""
    path = Path(name).absolute()
    existing = next(filter(os.path.exists, [path, *path.parents]))
    fits = is_right_kind(existing) if existing == path else existing.is_dir()
    return None if fits and os.access(existing, os.W_OK) else existing


@dataclass
class _Machine(Config):
    """What the flags need of this machine."""

    _rules = (_check_devices, _check_outputs, _check_logs, fp8.problems, apex.problems)


def checked(args: Args, *more: type[Config], defaults: Mapping[str, Any] | None = None) -> Args:
    return arguments.checked(args, _Machine, *more, defaults=defaults)


def start(args: Args) -> None:
    _launcher.end_with_the_launcher()
    arguments.share(args)
    args._awaits_its_ranks = False
    _prepare_device(args)
    if args.async_save and args.save:
        nccl.delay_abort(60 * args.distributed_timeout_minutes)
    if not dist.is_initialized():
        _join_the_ranks(args)
    settings = {
        declared.flags[0]: getattr(args, field.name)
        for field, declared in options(*FLAG_GROUPS)
        if not declared.per_machine
    }
    require_agreement(settings | {"the vocabulary size": args._vocab_size}, "Give all the same flags.")
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        distributed_timeout_minutes=args.distributed_timeout_minutes,
        order=validation.rank_order(args),
    )
    args._nodes = parallel_state.nodes()
    for note in [*args._notes, *settle(args)]:
        log.info(note)
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    num_microbatches_calculator.destroy_num_microbatches_calculator()
    batches = schedules.batch_settings(args, args.data_parallel_size)
    num_microbatches_calculator.init_num_microbatches_calculator(**batches)


def _join_the_ranks(args: Args) -> None:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if args.world_size > 1:
        _rendezvous.init_process_group(backend, timedelta(minutes=args.distributed_timeout_minutes))
    elif args._has_own_script:  # Megatron's scripts call torch.distributed on one rank too.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _prepare_device(args: Args) -> None:
    if args.deterministic_mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if torch.cuda.is_available():
        torch.cuda.set_device(args.local_rank % torch.cuda.device_count())
    elif platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Make glibc hold on to freed memory.

    By default glibc returns large blocks to the kernel, and every step faults them in again.
    """
    libc = ctypes.CDLL(None)
    for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 2**24)):
        libc.mallopt(setting, value)
    # The next tensors will lie in this block, on huge pages. Freed untouched, it takes no memory.
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_HEAP_BYTES)
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, _MADV_HUGEPAGE)
        libc.free(block)
