"""What one micro-batch costs one rank in a piece of the model, and how pieces add up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from megatron.core.transformer._costs.scenario import Scenario

Work = Mapping[str, float]
"""Amounts of FLOPS, MODEL_FLOPS, MOVED and CALLS, and of what is `sent` on each process group."""
FLOPS, MOVED, CALLS = "flops", "bytes read and written", "kernel launches"
MODEL_FLOPS = "flops that Megatron counts"
"""Attention counts as causal whatever its window, no token as dropped, and routers not at all."""
EXPERTS, WEIGHT_PASS = "experts", "weight pass"
"""Marks on a share of the FLOPS and MOVED. A group's name marks what runs during that group's transfers."""
HELD = "bytes that wait for the weight pass"
NOTHING: Work = {}


class Cost(NamedTuple):
    kept: float = 0
    """Bytes saved for backward."""
    peak: float = 0
    """The most bytes alive at once in either direction, `kept` included. 0 if the piece saves no tensor."""
    forward: Work = NOTHING
    backward: Work = NOTHING
    tail: Work = NOTHING
    """The rest of forward, after the last tensor is saved. Recomputation stops short of it."""
    unknown: frozenset[str] = frozenset()
    """The classes of the parts that state no cost, and are left out."""

    def beside(self, alive: float) -> "Cost":
        """Add `alive` bytes to the peak, for other tensors that are alive and that backward does not keep."""
        return self._replace(peak=self.peak + alive)

    def repeated(self, times: int) -> "Cost":
        if not times:
            return Cost()
        forward = total(scaled(self.forward, times), scaled(self.tail, times - 1))
        kept, backward = times * self.kept, scaled(self.backward, times)
        return Cost(kept, kept - self.kept + self.peak, forward, backward, self.tail, self.unknown)

    def recomputed(self, inputs: float) -> "Cost":
        """Return the cost if only `inputs` bytes stay, and backward first runs forward again."""
        return self._replace(
            kept=inputs, peak=inputs + self.peak, backward=total(self.backward, self.forward)
        )


def sent(group: str, size: float, messages: float = 1) -> Work:
    return {group: size, f"{group} messages": messages} if size else NOTHING


def transfer(forward: Work = NOTHING, backward: Work = NOTHING) -> Cost:
    return Cost(0, 0, NOTHING, backward, forward)


def kernel(kept: float, passing: float, flops: float = 0, weight_bytes: float = 0, calls: int = 1) -> Cost:
    """State the cost of a kernel. `passing` bytes exist only while it runs, and stand for what it moves."""
    work = {FLOPS: flops, MOVED: passing + weight_bytes, CALLS: calls}
    return Cost(kept, kept + passing, work, scaled(work, 2))


def counted(cost: Cost, model_flops: float) -> Cost:
    """Add to the forward FLOPs that Megatron counts."""
    return cost._replace(tail=total(cost.tail, {MODEL_FLOPS: model_flops}))


def marked(cost: Cost, mark: str, share: float = 1) -> Cost:
    """Mark a share of its computation, in both directions."""
    forward, backward = (total(work, _marks(work, mark, share)) for work in (cost.forward, cost.backward))
    return cost._replace(forward=forward, backward=backward)


def covering(cost: Cost, group: str, share: float = 1) -> Cost:
    """Mark the share of a cost that runs while a transfer on `group` is under way."""
    return marked(cost, group, share)


def with_weight_pass(product: Cost, held: float) -> Cost:
    """Mark the weights' gradient, as much work as forward. While it is put off, `held` bytes wait for it."""
    later = _marks(product.forward, WEIGHT_PASS)
    return product._replace(backward=total(product.backward, later, {HELD: held}))


def part_of(work: Work, mark: str) -> Work:
    """Return the computation that has this mark."""
    return {name: work.get(f"{name} of {mark}", 0) for name in (FLOPS, MOVED)}


def _marks(work: Work, mark: str, share: float = 1) -> Work:
    return {f"{name} of {mark}": share * work[name] for name in (FLOPS, MOVED) if name in work}


def cost_of(part: Any, s: Scenario, **sizes: Any) -> Cost:
    """Ask a part for its `planned_cost`. Of one that states none, only the weights' products are counted."""
    if states_its_cost(part):
        return part.planned_cost(s, **sizes)
    weights = sum(weight.numel() for weight in part.parameters()) if isinstance(part, nn.Module) else 0
    return counted(Cost(unknown=frozenset([type(part).__qualname__])), 2 * s.tokens * weights)


def states_its_cost(part: Any) -> bool:
    """Say whether a part has a `planned_cost`. A subclass with its own `forward` does not inherit one."""
    for cls in type(part).__mro__:
        if "planned_cost" in vars(cls) or "forward" in vars(cls):
            return "planned_cost" in vars(cls)
    return False


def chain(*pieces: Cost) -> Cost:
    """Run pieces in turn. Backward frees them from the last, so each peaks on top of those before it."""
    kept = peak = 0.0
    forward: list[Work] = []
    tail: list[Work] = []
    for piece in pieces:
        peak, kept = max(peak, kept + piece.peak), kept + piece.kept
        if piece.peak:
            forward += [*tail, piece.forward]
            tail = []
        tail.append(piece.tail)
    backward = total(*(piece.backward for piece in pieces))
    unknown = frozenset[str]().union(*(piece.unknown for piece in pieces))
    return Cost(kept, peak, total(*forward), backward, total(*tail), unknown)


def total(*works: Work) -> Work:
    sums: dict[str, float] = {}
    for work in works:
        for name, amount in work.items():
            sums[name] = sums.get(name, 0) + amount
    return sums


def scaled(work: Work, factor: float) -> Work:
    return {name: amount * factor for name, amount in work.items()}
