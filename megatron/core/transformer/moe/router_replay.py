"""Recording the experts that routers choose, and making them choose those again."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import ClassVar

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._step import microbatches
from megatron.core.transformer.moe._choice_checks import describe, has_integers

__all__ = ["RouterReplay", "RouterReplayAction"]


class RouterReplayAction(Enum):
    """What a router does in its next passes. Without an action it chooses as usual."""

    RECORD = "record"
    """Choose as usual, and keep the latest pass's experts."""
    REPLAY_FORWARD = "replay_forward"
    """Take the experts that were given last."""
    REPLAY_BACKWARD = "replay_backward"
    """Take the oldest experts of the queue, and remove them."""


class RouterReplay:
    """Records the experts that one router chooses, or makes it take given ones. Both are [tokens, k].

    With `moe_enable_routing_replay`, every router has one as `router_replay`. The static methods act on all
    of this process, in the order in which they were built.
    """

    global_router_replay_instances: ClassVar[list["RouterReplay"]] = []

    def __init__(self) -> None:
        self.router_replay_action: RouterReplayAction | None = None
        self.recorded_topk_idx: Tensor | None = None
        self.target_topk_idx: Tensor | None = None
        self.replay_backward_list: list[Tensor] = []
        self.static_buffer: Tensor | None = None
        self.layer_number: int | None = None
        RouterReplay.global_router_replay_instances.append(self)

    @staticmethod
    def set_replay_data(all_layers_topk_indices: Sequence[Tensor]) -> None:
        """Give each router its experts for the next micro-batch."""
        replays = _one_for_each(len(all_layers_topk_indices), "set_replay_data")
        for replay, experts in zip(replays, all_layers_topk_indices, strict=True):
            replay.set_target_indices(experts)

    @staticmethod
    def get_recorded_data() -> list[Tensor | None]:
        """Return each router's latest record, or None where it has none."""
        return [replay.get_recorded_indices() for replay in RouterReplay.global_router_replay_instances]

    @staticmethod
    def set_global_router_replay_action(router_replay_action: RouterReplayAction) -> None:
        for replay in RouterReplay.global_router_replay_instances:
            replay.set_router_replay_action(router_replay_action)

    @staticmethod
    def clear_global_router_replay_action() -> None:
        for replay in RouterReplay.global_router_replay_instances:
            replay.clear_router_replay_action()

    @staticmethod
    def clear_global_indices() -> None:
        for replay in RouterReplay.global_router_replay_instances:
            replay.clear_indices()

    @staticmethod
    def clear_global_router_replay_instances() -> None:
        """Forget the routers built so far. The static methods no longer reach them."""
        RouterReplay.global_router_replay_instances.clear()

    @staticmethod
    def set_global_static_buffers(static_buffer: Tensor) -> None:
        """Record into `static_buffer`, which is [at least the tokens, routers, k]."""
        if static_buffer.ndim != 3:
            raise UserError(f"The static buffer is {describe(static_buffer)}; give [tokens, routers, k].")
        for index, replay in enumerate(_one_for_each(static_buffer.shape[1], "set_global_static_buffers")):
            replay.set_static_buffer(static_buffer[:, index])

    @staticmethod
    def clear_global_static_buffers() -> None:
        for replay in RouterReplay.global_router_replay_instances:
            replay.clear_static_buffer()

    def set_router_replay_action(self, router_replay_action: RouterReplayAction | None) -> None:
        if not isinstance(router_replay_action, RouterReplayAction | None):
            raise UserError(f"{router_replay_action!r} is no action; give a member of {RouterReplayAction}.")
        self.router_replay_action = router_replay_action

    def clear_router_replay_action(self) -> None:
        self.router_replay_action = None

    def set_target_indices(self, topk_indices: Tensor) -> None:
        """Give the experts for `REPLAY_FORWARD`, and add them to the queue of `REPLAY_BACKWARD`."""
        self.target_topk_idx = topk_indices
        self.replay_backward_list.append(topk_indices)

    def get_recorded_indices(self) -> Tensor | None:
        return self.recorded_topk_idx

    def clear_indices(self) -> None:
        """Drop the record, the experts to replay and the queue."""
        self.recorded_topk_idx = self.target_topk_idx = None
        self.replay_backward_list = []

    def set_static_buffer(self, buffer: Tensor) -> None:
        """Record into the first rows of `buffer`."""
        self.static_buffer = buffer

    def clear_static_buffer(self) -> None:
        self.static_buffer = None

    def record_indices(self, topk_indices: Tensor) -> None:
        buffer = self.static_buffer
        if buffer is None:
            self.recorded_topk_idx = topk_indices
            return
        rows = buffer[: len(topk_indices)]
        if rows.shape != topk_indices.shape:
            raise UserError(
                f"{self._owner} has a static buffer of shape {list(buffer.shape)}, which cannot hold a "
                f"record of shape {list(topk_indices.shape)}; give one that does."
            )
        self.recorded_topk_idx = rows.copy_(topk_indices)

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None = None,
        group_topk: int | None = None,
        default_compute_topk: Callable[..., tuple[Tensor, Tensor]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and experts [T, k] that the action asks for, out of `scores` [T, E]."""
        if (experts := self.replayed_experts(scores, topk)) is not None:
            return scores.gather(1, experts), experts
        if default_compute_topk is None:
            values, experts = scores.topk(topk)
        else:
            values, experts = default_compute_topk(scores, topk, num_groups=num_groups, group_topk=group_topk)
        self.notice_choice(experts)
        return values, experts

    def notice_choice(self, experts: Tensor) -> None:
        """Record a pass's `experts`, if that is the action. A recomputation is no new pass."""
        if self.router_replay_action is RouterReplayAction.RECORD and not microbatches.is_recomputing():
            self.record_indices(experts)

    def replayed_experts(self, scores: Tensor, topk: int, padding: Tensor | None = None) -> Tensor | None:
        """Return the experts [T, k] that a pass over `scores` [T, E] must take. None leaves it free.

        A pass that our checkpoint repeats gets the same answer again, whatever the action is by then, and
        takes its own experts off the queue.
        """

        def decide() -> tuple[object, Tensor | None]:
            if self.router_replay_action in (None, RouterReplayAction.RECORD):
                return None, None
            given = self._next_given()
            return given, self._checked(given, scores, topk, padding)

        given, experts = microbatches.decided(decide)
        is_from_the_queue = self.router_replay_action is RouterReplayAction.REPLAY_BACKWARD
        if is_from_the_queue or microbatches.repeats_a_recorded_pass():
            places = [place for place, queued in enumerate(self.replay_backward_list) if queued is given]
            if places:
                del self.replay_backward_list[places[0]]
        return experts

    @property
    def _owner(self) -> str:
        return "The router" if self.layer_number is None else f"The router of layer {self.layer_number}"

    def _next_given(self) -> Tensor:
        if self.router_replay_action is RouterReplayAction.REPLAY_BACKWARD:
            if not self.replay_backward_list:
                raise UserError(
                    f"{self._owner} is set to REPLAY_BACKWARD, but its queue is used up. Give each "
                    "micro-batch its experts with set_replay_data, and set REPLAY_FORWARD before its pass."
                )
            return self.replay_backward_list[0]
        if self.target_topk_idx is None:
            raise UserError(
                f"{self._owner} is set to REPLAY_FORWARD, but has no experts to replay. Give them with "
                "set_replay_data, or let it choose with its router_replay.clear_router_replay_action()."
            )
        return self.target_topk_idx

    def _checked(self, given: object, scores: Tensor, topk: int, padding: Tensor | None) -> Tensor:
        """Make a copy of `given` that is safe to index with. The host waits for the answer."""
        tokens, count = scores.shape
        if not isinstance(given, Tensor) or given.shape != (tokens, topk):
            raise UserError(
                f"{self._owner} got {describe(given)} to replay; it needs one of shape [{tokens}, {topk}]: "
                "--moe-router-topk experts for each token of this rank's part of the sequence, as recorded."
            )
        if not has_integers(given):
            raise UserError(f"{self._owner} got experts of {given.dtype} to replay; they must be integers.")
        experts = given.to(scores.device, torch.int64)
        is_outside = ((experts < 0) | (experts >= count)).any(1)
        is_wrong = is_outside | (experts.sort(1).values.diff(dim=1) == 0).any(1)
        matters = is_wrong if padding is None else is_wrong & ~padding
        if matters.any():
            row = int(matters.nonzero()[0])
            rule = f"be from 0 to {count - 1}" if is_outside[row] else "differ"
            raise UserError(
                f"{self._owner} got the experts {experts[row].tolist()} to replay for token {row}; they must "
                f"{rule}. For padding, give any {topk} different experts, or mark it in padding_mask."
            )
        return torch.where(is_wrong[:, None], torch.arange(topk, device=scores.device), experts).contiguous()


def _one_for_each(layers: int, call: str) -> list[RouterReplay]:
    replays = RouterReplay.global_router_replay_instances
    if layers != len(replays):
        raise UserError(
            f"{call} got data for {layers} layers, but this process has built {len(replays)} routers with "
            "moe_enable_routing_replay. Give one tensor for each MoE layer of this rank; before building "
            "another model, call RouterReplay.clear_global_router_replay_instances()."
        )
    return replays
