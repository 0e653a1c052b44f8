"""Makes gloo as unforgiving as NCCL, by wrapping the functions of `_comm` inside one rank.

- The ranks of a group must issue the same collectives in the same order, and each send must meet a receive
  of its dtype and shape. The later rank fails before it communicates.
- The real collective runs on copies. What the caller can see of the result is NaN until `wait`.
- `wait` fails if an input or that NaN has been written to.

Calls that go to `torch.distributed` directly are not seen.
"""

import torch

from megatron.core import _comm
from support.ledger import Ledger, describe, name_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StrictMode:
    """Every rank makes one on the same `folder`, and calls `finish` after its last collective."""

    def __init__(self, folder):
        self._ledger, self._real = Ledger(folder), dict(vars(_comm))
        for name in vars(StrictMode):
            if not name.startswith("_") and name != "finish":
                setattr(_comm, name, getattr(self, name))

    def finish(self):
        self._ledger.close()

    def start_all_reduce(self, tensor, group, op="sum"):
        start = self._real["start_all_reduce"]
        if _comm.size(group) == 1 or not tensor.is_contiguous():
            return start(tensor, group, op)
        self._collective(group, f"all-reduce ({op}) of {describe(tensor)}")
        return _guard("all-reduce", start(_copy(tensor), group, op), [tensor], tensor)

    def start_all_gather(self, tensor, group, out=None):
        start = self._real["start_all_gather"]
        if _comm.size(group) == 1:
            return start(tensor, group, out)
        self._collective(group, f"all-gather of {describe(tensor)}")
        pending = start(_copy(tensor), group, None if out is None else torch.empty_like(out))
        return _guard("all-gather", pending, [tensor], out)

    def start_reduce_scatter(self, tensor, group, in_place=False):
        start = self._real["start_reduce_scatter"]
        if _comm.size(group) == 1:
            return start(tensor, group, in_place)
        self._collective(group, f"reduce-scatter{' in place' * in_place} of {describe(tensor)}")
        pending, own = start(_copy(tensor), group, in_place), None
        if in_place:  # The other slices are undefined from here on, so they stay NaN.
            own = _poison(tensor).detach().chunk(_comm.size(group))[_comm.rank(group)]
        return _guard("reduce-scatter", pending, [tensor], own)

    def start_all_to_all(self, tensor, send_rows, receive_rows, group):
        start = self._real["start_all_to_all"]
        if _comm.size(group) == 1:
            return start(tensor, send_rows, receive_rows, group)
        self._collective(group, f"all-to-all of {tensor.dtype} rows {list(tensor.shape[1:])}")
        for peer, (sent, received) in enumerate(zip(send_rows, receive_rows, strict=True)):
            if peer != _comm.rank(group):
                self._ledger.agree(
                    f"{name_of(group)}, rows from {_comm.rank(group)} to {peer}", f"{sent} rows"
                )
                self._ledger.agree(
                    f"{name_of(group)}, rows from {peer} to {_comm.rank(group)}", f"{received} rows"
                )
        return _guard("all-to-all", start(_copy(tensor), send_rows, receive_rows, group), [tensor], None)

    def start_point_to_point(self, sends, receives, group):
        if _comm.size(group) > 2 and name_of(group) not in self._ledger.entries:
            raise AssertionError(f"The first operation on {name_of(group)} must involve all its ranks.")
        rank = _comm.rank(group)
        for peer, tensor in sends.items():
            self._ledger.agree(f"{name_of(group)}, from {rank} to {peer}", describe(tensor))
        for peer, tensor in receives.items():
            self._ledger.agree(f"{name_of(group)}, from {peer} to {rank}", describe(tensor))
        pending = self._real["start_point_to_point"](
            {peer: _copy(tensor) for peer, tensor in sends.items()},
            {peer: torch.empty_like(tensor) for peer, tensor in receives.items()},
            group,
        )

        def deliver(arrived):
            for peer, tensor in arrived.items():
                receives[peer].data.copy_(tensor)
            return receives

        return _watch(
            "send or receive", pending, [*sends.values(), *map(_poison, receives.values())], deliver
        )

    def barrier(self, group):
        self._collective(group, "barrier")
        self._real["barrier"](group)

    def broadcast(self, tensor, group):
        self._collective(group, f"broadcast of {describe(tensor)}")
        self._real["broadcast"](tensor, group)

    def all_gather_objects(self, value, group):
        self._collective(group, "all-gather of objects")
        return self._real["all_gather_objects"](value, group)

    def _collective(self, group, operation):
        if _comm.size(group) > 1:
            self._ledger.agree(name_of(group), operation)


def _copy(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _bits(tensor):
    """Through `data`, since a real collective is not seen by autograd's version counters either."""
    return tensor.data.view(_INTEGERS[tensor.element_size()])


def _poison(tensor):
    """A signalling NaN, whose bits any arithmetic changes; a quiet one would survive `+=` unnoticed."""
    if tensor.is_floating_point():
        _bits(tensor).fill_(_bits(torch.tensor(torch.inf, dtype=tensor.dtype)).item() + 1)
    else:
        tensor.data.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 3)
    return tensor


def _guard(name, pending, inputs, out):
    """`out` is where the caller expects the result, if it has said so."""
    if out is None:
        return _watch(name, pending, inputs, lambda result: result)

    def deliver(result):
        out.data.copy_(result)
        return out

    return _watch(name, pending, [*inputs, _poison(out)], deliver)


def _watch(name, pending, tensors, deliver):
    """`pending`, with a wait that checks that `tensors` are as they are now, then delivers the result."""
    watched, results = [(tensor, _bits(tensor).clone()) for tensor in tensors], []

    def finish():
        if not results:
            arrived = pending.wait()
            if not all(torch.equal(_bits(tensor), bits) for tensor, bits in watched):
                raise AssertionError(f"A tensor of this {name} was modified before its wait.")
            watched.clear()
            results.append(deliver(arrived))
        return results[0]

    return _comm.Pending(finish)
