"""The operators that torch lists as nondeterministic on CUDA, with their writes in a seeded random order.

The list is that of `torch.use_deterministic_algorithms`, less convolutions, pooling and their like. The
gradients of `gather`, `index_select` and `repeat_interleave` arrive here as `scatter_add` and `index_add`.
`index_put_` with `accumulate=True` sorts its indices on CUDA, and so has one order.
"""

import torch

from support.rehearsal import faults

_generator = torch.Generator()


def seed(value):
    _generator.manual_seed(value)


def shuffled(length):
    return torch.randperm(length, generator=_generator)


def in_random_order(operator, args, kwargs):
    name = operator.overloadpacket.__name__.rstrip("_")
    if name not in _REORDERINGS:
        return operator(*args, **kwargs)
    if not torch.are_deterministic_algorithms_enabled():
        return _REORDERINGS[name](operator, *args, **kwargs)
    if name == "put" or (name == "bincount" and len(args) > 1 and args[1] is not None):
        faults.fail(f"{name} has no deterministic form on CUDA")
    return operator(*args, **kwargs)


def _turns(operator, target, length):
    """A card rounds after every addition. A CPU would add 16-bit values up in fp32, where no order shows."""
    order = shuffled(length)
    adds = operator.overloadpacket.__name__.rstrip("_").endswith("_add")
    return order.split(1) if adds and target.is_floating_point() and target.itemsize == 2 else [order]


def _slices(operator, target, dim, index, source, *rest, **kwargs):
    if not (index.ndim and source.ndim and source.shape[dim] == len(index)):
        return operator(target, dim, index, source, *rest, **kwargs)
    for turn in _turns(operator, target, len(index)):
        target = operator(target, dim, index[turn], source.index_select(dim, turn), *rest, **kwargs)
    return target


def _elements(operator, target, dim, index, source, *rest, **kwargs):
    if not (torch.is_tensor(source) and index.ndim and index.numel()):
        return operator(target, dim, index, source, *rest, **kwargs)
    for turn in _turns(operator, target, index.shape[dim]):
        some = index.index_select(dim, turn), source.index_select(dim, turn)
        target = operator(target, dim, *some, *rest, **kwargs)
    return target


def _put(operator, target, index, source, *rest, **kwargs):
    order = shuffled(index.numel())
    return operator(target, index.flatten()[order], source.flatten()[order], *rest, **kwargs)


def _index_put(operator, target, indices, values, accumulate=False, *rest):
    """Where indices repeat, any of the values may stay."""
    has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)
    if accumulate or has_mask or values.numel() <= 1:
        return operator(target, indices, values, accumulate, *rest)
    places = torch.ops.aten.index(torch.arange(target.numel()).view(target.shape), indices)
    result = operator(target, indices, values, accumulate, *rest)
    values = values.reshape(values.shape[-places.ndim :] if places.ndim else ()).expand(places.shape)
    return _put(torch.Tensor.put_, result, places, values)


def _bincount(operator, values, weights=None, *rest):
    if weights is not None:
        order = shuffled(len(values))
        values, weights = values[order], weights[order]
    return operator(values, weights, *rest)


def _cumsum(operator, values, dim, **kwargs):
    """Blocks of a scan add up their predecessors in whatever grouping they find them ready."""
    result = operator(values.clone(), dim, **kwargs) if values.is_floating_point() else None
    if result is None or not values.ndim or values.shape[dim] < 2 or "out" in kwargs:
        return operator(values, dim, **kwargs)
    length = values.shape[dim]
    cut = 1 + int(shuffled(length - 1)[0])
    later = values.narrow(dim, cut, length - cut).cumsum(dim, dtype=result.dtype)
    result.narrow(dim, cut, length - cut).copy_(later + result.narrow(dim, cut - 1, 1))
    return values.copy_(result) if operator._schema.is_mutable else result


_REORDERINGS = {
    "index_add": _slices,
    "index_copy": _slices,
    "index_reduce": _slices,
    "scatter": _elements,
    "scatter_add": _elements,
    "scatter_reduce": _elements,
    "put": _put,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "bincount": _bincount,
    "cumsum": _cumsum,
}
