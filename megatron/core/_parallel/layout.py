"""Rank arithmetic: one world seen as two grids, one for attention and one for the experts."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from math import ceil, lcm, log, prod

from megatron.core._base.divisors import divisors
from megatron.core._base.errors import ConfigError

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
"""Axes from fastest to slowest. In the expert grid `tp` stands for `etp` and `dp` for `edp`."""

_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "ep": "--expert-model-parallel-size",
    "etp": "--expert-tensor-parallel-size",
}
_ATTENTION_AXES = {"tp": "tp", "cp": "cp", "dp": "dp", "pp": "pp"}
_EXPERT_AXES = {"tp": "etp", "ep": "ep", "dp": "edp", "pp": "pp"}


class Layout:
    """Sizes of the attention grid (tp, cp, dp, pp) and of the expert grid (etp, ep, edp, pp)."""

    def __init__(
        self,
        world: int,
        tp: int = 1,
        cp: int = 1,
        pp: int = 1,
        ep: int = 1,
        etp: int | None = None,
        order: str = DEFAULT_ORDER,
    ) -> None:
        if problems := list(layout_problems(world, tp, cp, pp, ep, etp, order)):
            raise ConfigError(problems)
        self.world = world
        self.order = order
        self.tp, self.cp, self.pp, self.ep = tp, cp, pp, ep
        self.etp = etp or tp
        self.dp = world // (tp * cp * pp)
        self.edp = world // (self.etp * ep * pp)

    def ranks(self, *axes: str) -> list[list[int]]:
        """List every group that spans `axes`, which must all belong to one grid."""
        names = _ATTENTION_AXES if set(axes) <= set(_ATTENTION_AXES.values()) else _EXPERT_AXES
        grid = [names[axis] for axis in full_order(self.order) if axis in names]
        return partition({axis: getattr(self, axis) for axis in grid}, axes)


def full_order(order: str) -> list[str]:
    """List the axes of `order`, then those it leaves out."""
    return list(dict.fromkeys(f"{order.lower()}-{DEFAULT_ORDER}".split("-")))


def partition(grid: Mapping[str, int], axes: Collection[str]) -> list[list[int]]:
    """List the groups of ranks that differ only along `axes`. `grid` lists sizes, fastest axis first."""
    if not set(axes) <= set(grid):
        raise ValueError(f"{', '.join(axes)} are not all axes of the grid ({', '.join(grid)})")
    members = [0]  # The ranks of the group that has rank 0.
    firsts = [0]  # The lowest rank of each group.
    stride = 1
    for axis, size in grid.items():
        if axis in axes:
            members = [index * stride + member for index in range(size) for member in members]
        else:
            firsts = [index * stride + first for index in range(size) for first in firsts]
        stride *= size
    return [[first + member for member in members] for first in firsts]


def layout_problems(
    world: int,
    tp: int = 1,
    cp: int = 1,
    pp: int = 1,
    ep: int = 1,
    etp: int | None = None,
    order: str = DEFAULT_ORDER,
) -> Iterator[str]:
    """Say why these sizes do not fit `world` ranks, with the nearest ones that do."""
    sizes = {"tp": tp, "cp": cp, "pp": pp, "ep": ep}
    if etp is not None:
        sizes["etp"] = etp
    named = {"world size": world} | {_FLAGS[axis]: size for axis, size in sizes.items()}
    if small := [f"{name} {size}" for name, size in named.items() if size < 1]:
        yield from (f"{setting} is out of range; it must be at least 1." for setting in small)
        return
    if not _names_each_axis_once(order, sizes):
        yield f"The rank order {order!r} must name each axis in use once, as {DEFAULT_ORDER!r} does."
    elif misfits := list(world_misfits(world, sizes, order)):
        ways = _nearest(world, sizes, order)
        smallest_world = lcm(tp * cp, (etp or tp) * ep) * pp
        enough = ceil(world / smallest_world) * smallest_world
        if not any(world_misfits(enough, sizes, order)):
            ways.append(f"these sizes on {enough} ranks")
        yield f"{'; and '.join(misfits)}. Nearest layouts that work: {'; '.join(ways)}."


def _names_each_axis_once(order: str, sizes: dict[str, int]) -> bool:
    axes = order.lower().split("-")
    in_use = {"tp" if axis == "etp" else axis for axis, size in sizes.items() if size > 1}
    return len(set(axes)) == len(axes) and in_use <= set(axes) <= set(DEFAULT_ORDER.split("-"))


def world_misfits(world: int, given: dict[str, int], order: str) -> Iterator[str]:
    """Yield the ways in which the two grids of the `given` sizes fail to cover `world` ranks alike."""
    sizes = {"etp": given["tp"]} | given
    faster_than_pp = list(itertools.takewhile(lambda axis: axis != "pp", full_order(order)))
    stage_strides = []  # In each grid that fits, the distance between a rank and its next stage.
    for names in (_ATTENTION_AXES, _EXPERT_AXES):
        model = [axis for axis in names.values() if axis in sizes]
        replicas, spare = divmod(world, prod(sizes[axis] for axis in model))
        if spare:
            factors = " x ".join(f"{_FLAGS[axis]} {sizes[axis]}" for axis in model if sizes[axis] > 1)
            # Experts that only inherit a misfit of tp or pp are not a second mistake.
            if names is _ATTENTION_AXES or sizes["ep"] > 1 or sizes["etp"] != sizes["tp"]:
                yield f"{factors} does not divide the world size {world}"
        else:
            faster = [names[axis] for axis in faster_than_pp if axis in names]
            stage_strides.append(prod(sizes.get(axis, replicas) for axis in faster))
    if sizes["pp"] > 1 and len(set(stage_strides)) > 1:
        flags = " ".join(f"{_FLAGS[axis]} {size}" for axis, size in given.items())
        yield (
            f"{flags} at world size {world} puts a rank's attention and experts on different pipeline "
            f"stages, as the rank order {order!r} does not end in pp"
        )


def _nearest(world: int, sizes: dict[str, int], order: str) -> list[str]:
    """List up to three layouts that fit, each as the flags to change, with as few changes as possible."""
    options = divisors(world)
    candidates = [{1, *sorted(options, key=lambda d: abs(log(d / size)))[:4]} for size in sizes.values()]
    fitting = []
    for values in itertools.product(*candidates):
        trial = dict(zip(sizes, values, strict=True))
        if not any(world_misfits(world, trial, order)):
            fitting.append({axis: size for axis, size in trial.items() if size != sizes[axis]})
    fewest = min(map(len, fitting))
    changes = [change for change in fitting if len(change) == fewest]
    changes.sort(key=lambda change: sum(abs(log(size / sizes[axis])) for axis, size in change.items()))
    return [" ".join(f"{_FLAGS[axis]} {size}" for axis, size in change.items()) for change in changes[:3]]
