"""What a step of the real trainer allocates and sends, seen from below it: at torch's dispatcher."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from benchmarks._operations import call
from megatron._tools import plan as tool
from megatron.core import parallel_state
from megatron.core._kernels import _cpp
from megatron.core._parallel import baton, comm
from megatron.training import _gpt, initialize, training
from megatron.training._data.splitting import Split
from megatron.training._flags import validation
from support.trainer import words

SCALAR_BYTES = 16
"""All-reduces up to this size are single numbers, which the plan leaves out."""


class Wire(TorchDispatchMode):
    """The bytes that rings would send for the collectives made inside, by the members of their group."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            self._count(operation._opname, args)
        return call(operation, args, kwargs or {})

    def _count(self, name, args):
        group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        ranks, sizes = group.size(), [t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        if name == "alltoall_base_":
            rows = args[4] or [len(args[1]) // ranks] * ranks
            sent = sizes[1] * (sum(rows) - rows[group.rank()]) / max(sum(rows), 1)
        else:
            sent = {
                "allreduce_": 2 * sizes[0] * (ranks - 1) / ranks * (sizes[0] > SCALAR_BYTES),
                "_allgather_base_": sizes[-1] * (ranks - 1),
                "_reduce_scatter_base_": sizes[0] * (ranks - 1),
                "allgather_": sizes[-1] * (ranks - 1),
                "send": sizes[0],
                "broadcast_": sizes[0],
                "recv_": 0,
                "barrier": 0,
            }[name]
        self.sent[tuple(dist.get_process_group_ranks(group))] += sent


class Meter(Wire):
    """Also the most bytes that the tensors made inside ever held at once."""

    def __init__(self):
        super().__init__()
        self._live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if operation.namespace == "c10d":  # A collective only returns what it was given.
            return result
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
                self.peak = max(self.peak, self.held)
        return result

    @property
    def held(self):
        return sum(list(self._live.values()))


class _OnCopies:
    """A collective in flight that holds its tensors, as gloo's does, but gives gloo only uncounted copies.

    gloo's thread lets go of them some time after the collective has ended, when it is next scheduled. They
    would add to a peak by chance.
    """

    def __init__(self, collective, *arguments, **keywords):
        self._arguments = arguments
        with _disable_current_modes():
            copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        self._result = copies[0]
        self._work = collective(*copies, **keywords)
        self.get_future = self._work.get_future

    def wait(self):
        self._work.wait()
        with _disable_current_modes():
            self._arguments[0].data.copy_(self._result)


@contextmanager
def on_both_threads(mode):
    """Torch keeps a mode for one thread, but a backward pass that is paired with a forward has its own."""
    capture = baton._settings_of_this_thread

    def capture_with_the_mode():
        settings = capture()

        @contextmanager
        def applied():
            _push_mode(mode)
            try:
                with settings():
                    yield
            finally:
                _pop_mode()

        return applied

    with mock.patch.object(baton, "_settings_of_this_thread", capture_with_the_mode), mode:
        yield mode


@contextmanager
def metered():
    start = comm._start

    def start_on_copies(name, group, result, collective, *arguments):
        return start(name, group, result, partial(_OnCopies, collective), *arguments)

    with mock.patch.object(comm, "_start", start_on_copies), on_both_threads(Meter()) as meter:
        yield meter


def by_members(work):
    """A plan's bytes, keyed like a meter's."""
    groups, sent = parallel_state.default_groups(), Counter()
    for name in (field.name for field in fields(groups) if field.name in work):
        sent[tuple(dist.get_process_group_ranks(getattr(groups, name)))] += work[name]
    return +sent


def start(argv):
    args = initialize.checked(validation.read(argv))
    initialize.start(args)
    return args


def build(args):
    return training.build_trainer(args, _gpt.model_provider, _gpt.forward_step)


def random_data(args, chunks, device="cpu"):
    def batches():
        shape, generator = (args.micro_batch_size, args.seq_length), torch.Generator().manual_seed(args.rank)
        while True:
            ids = torch.randint(args.vocab_size, shape, generator=generator).to(device)
            places = torch.arange(args.seq_length, device=device).expand(shape)
            batch = {
                "tokens": ids,
                "labels": ids,
                "position_ids": places,
                "loss_mask": torch.ones_like(ids).float(),
            }
            yield batch | ({"document_starts": places // 50 * 50} if args.reset_attention_mask else {})

    return Split([batches() for _ in range(chunks)], None)


@dataclass
class Measured:
    weights: int
    gradients: int
    optimizer: int
    peak: int
    sent: Counter


def _bytes(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def measure(args):
    """From building the model to the end of its second step. Traffic is that of the second."""
    vars(_cpp._per_thread).clear()
    with metered() as meter:
        trainer = build(args)
        data = random_data(args, len(trainer.model))
        gc.collect()
        for _ in range(2):
            meter.sent.clear()
            trainer.train_step(data)
    for chunk in trainer.model:
        chunk.finish_param_sync()
    buckets = [bucket for chunk in trainer.model for bucket in chunk.buckets]
    weights = [weight for bucket in buckets for weight in bucket.owned_weights()]
    shards = trainer.optimizer.shards
    state = [moment._data for shard in shards for moment in shard.moments.values()]
    state += [shard.master for shard in shards if shard.master is not shard.weight]
    return Measured(
        _bytes(weights), _bytes(bucket.grads for bucket in buckets), _bytes(state), meter.peak, +meter.sent
    )


def measure_and_plan(*flags, of_the_plan=""):
    """Return what this rank measures, the plan of its stage, and the bytes that the plan has it send."""
    args = start(words(*flags))
    plan = tool.read(words(*flags, f"--world-size {args.world_size} --device cpu", of_the_plan))
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return measure(args), plan.stage(stage), by_members(plan.sent(stage))


def measure_and_plan_each(base, cases):
    return [measure_and_plan(base, flags) for flags in cases]
