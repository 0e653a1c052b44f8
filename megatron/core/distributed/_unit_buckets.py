"""Buckets of one unit, such as a layer, of which a rank keeps only its own run between uses."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base import stack_rows, valueless
from megatron.core._base.errors import UserError
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core._parallel import comm, weight_pass
from megatron.core.distributed._buckets import Bucket


class GradientBucket(Bucket):
    """`grads` is only the owned run. The members have a `main_grad` from `open` to `close`."""

    def _place_gradients(self, dtype: torch.dtype) -> None:
        like = self.members[0].tensor
        self.grads = self._owned_grads = like.new_zeros(self._layout.share, dtype=dtype)
        self._whole_grads: Tensor | None = None
        self._arriving: comm.Pending | None = None
        self._has_had_its_last = True
        self._closed = [
            valueless.without_values(m.tensor.shape, dtype, like.device, partial(_refuse_gradient, m.key))
            for m in self.members
        ]
        self.drop()

    def _show_gradients_of_rows(self, stack: Tensor) -> None:
        for row in stack_rows.rows_of(stack):
            vars(row)["main_grad"] = vars(stack)["main_grad"]  # Without values, for good.

    @property
    def is_open(self) -> bool:
        return self._whole_grads is not None

    def open(self) -> None:
        self._whole_grads = on_huge_pages(self.grads.new_empty(self._layout.size)).zero_()
        self._show_gradients(self._views(self._whole_grads))

    def close(self, is_last: bool) -> None:
        """Start summing what was added since `open`. The buffer lives until `collect`."""
        assert self._whole_grads is not None
        self._has_had_its_last = is_last
        if is_last:
            self._take_back_from_replicas()
        for member in self.members:
            weight_pass.settle(vars(member.tensor)["main_grad"])
        self.collect()
        self._arriving = comm.start_reduce_scatter(self._whole_grads, self.group, in_place=True)
        self.drop()

    def drop(self) -> None:
        self._whole_grads = None
        self._show_gradients(self._closed)

    def collect(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is not None:
            self.grads += arriving.wait()

    def start_reduction(self) -> None:
        """Each backward pass has made its own. If all were under `no_sync`, replicas still hold a part."""
        if not self._has_had_its_last:
            self.open()
            self.close(is_last=True)
            self.collect()

    def finish_reduction(self, scale: float) -> None:
        self.collect()
        if scale != 1:
            self.grads *= scale


class WeightBucket(GradientBucket):
    """The weights too are only the owned run. The members have values while the bucket has users."""

    def _place_weights(self) -> None:
        self._owned_params = self.members[0].tensor.new_zeros(self._layout.share)
        self.users = 0
        self.gathered: Tensor | None = None
        self._incoming: comm.Pending | None = None
        self._is_shown = False
        for member, span, place in zip(self.members, self.owned_ranges(), self._places(), strict=True):
            if span:
                self._owned_params[place] = member.tensor.detach().flatten()[span.start : span.stop]
            vars(member.tensor)["_own_run"] = OwnRun(self, span, self._owned_params[place])
            valueless.take_values(member.tensor, partial(_refuse_weight, member.key))

    def owned_weights(self) -> list[Tensor]:
        return [self._owned_params[place] for place in self._places()]

    def hold(self) -> None:
        """Count a user. The first starts the gather."""
        if not self.users:
            with torch.inference_mode(False):
                self.gathered = on_huge_pages(self._owned_params.new_empty(self._layout.size))
                self._incoming = comm.start_all_gather(self._owned_params, self.group, out=self.gathered)
        self.users += 1

    def show(self) -> None:
        """Wait for the gather, and give the members their values."""
        self._wait()
        if not self._is_shown:
            assert self.gathered is not None
            with torch.inference_mode(False):
                for member, values in zip(self.members, self._views(self.gathered), strict=True):
                    valueless.give_values(member.tensor, values)
            self._is_shown = True

    def release(self) -> None:
        """The last user frees the weights. What was done to them in place stays, in the owned run."""
        self.users -= 1
        if self.users:
            return
        self._wait()
        gathered, self.gathered = self.gathered, None
        if self._is_shown:
            assert gathered is not None
            self._owned_params.copy_(gathered[self._owned])
            for member in self.members:
                valueless.take_values(member.tensor, partial(_refuse_weight, member.key))
                stack_rows.follow(member.tensor)
            self._is_shown = False

    def _wait(self) -> None:
        incoming, self._incoming = self._incoming, None
        if incoming is not None:
            incoming.wait()


class OwnRun(NamedTuple):
    """What a rank keeps of a sharded weight: the elements `span` of the flattened parameter."""

    bucket: WeightBucket
    span: range
    values: Tensor


def own_run(tensor: Tensor) -> OwnRun | None:
    """Return None if the tensor is whole, for good or for now."""
    run: OwnRun | None = vars(tensor).get("_own_run")
    return None if run is None or run.bucket.users else run


@contextmanager
def whole_weights(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Give values to those that are sharded. All ranks that share them must enter alike."""
    runs = (vars(parameter).get("_own_run") for parameter in parameters)
    with ExitStack() as stack:
        for bucket in dict.fromkeys(run.bucket for run in runs if run):
            bucket.hold()
            stack.callback(bucket.release)
            bucket.show()
        yield


def _refuse_weight(key: str, _: Tensor) -> None:
    raise UserError(
        f"{key} is sharded, and has values only while its layer runs. Read it inside "
        "`with model.whole_weights():` on all ranks, or give --data-parallel-sharding-strategy optim_grads."
    )


def _refuse_gradient(key: str, _: Tensor) -> None:
    raise UserError(
        f"The gradient of {key} is sharded, and is whole only during the backward pass from its layer's "
        "output. Give --data-parallel-sharding-strategy optim to keep it."
    )
