"""Which modules of a model read which weights."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from megatron.core._base.sharding import stored_parameters


class Unit(NamedTuple):
    """Weights that are read only during calls of these modules."""

    modules: list[nn.Module]
    parameters: list[nn.Parameter]


def find_units(root: nn.Module) -> list[Unit]:
    """List the embedding, the layers and the output layer, in the order of a forward pass.

    Any module might read its children's weights without calling them, so only those of our own count.
    A weight that is also registered elsewhere belongs to no unit.
    """
    units = []
    places = Counter(id(parameter) for _, parameter in root.named_parameters(remove_duplicate=False))
    for modules in _modules_of_units(root):
        inside = Counter(id(weight) for _, weight in modules[0].named_parameters(remove_duplicate=False))
        weights = stored_parameters(modules[0])
        own = [weight for weight in weights if inside[id(weight)] == places[id(weight)]]
        units.append(Unit(modules, own))
    return units


def has_known_layers(root: nn.Module) -> bool:
    return any(_is_ours(module) and hasattr(module, "layers") for module in root.modules())


def _modules_of_units(module: Any) -> Iterator[list[nn.Module]]:
    """The first module of each holds the weights. A tied output layer is the second of the embedding's."""
    is_ours = _is_ours(module)
    is_model = is_ours and hasattr(module, "shared_embedding_or_output_weight")
    for name, child in module.named_children():
        if is_ours and name == "layers":
            yield from ([layer] for layer in child)
        elif is_model and name == "embedding":
            is_tied = module.post_process and module.share_embeddings_and_output_weights
            yield [child, module.output_layer] if is_tied else [child]
        elif is_model and name == "output_layer":
            yield [child]
        else:
            yield from _modules_of_units(child)


def readers(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Yield modules, each with the weights that it may read. Unlike units, they cover all weights.

    The modules of `local_experts` are never called, so they count as no stack of layers.
    """
    lists = (name for name, part in module.named_modules() if isinstance(part, nn.ModuleList))
    holds_a_stack = _is_ours(module) and any(not name.endswith("local_experts") for name in lists)
    if not (isinstance(module, nn.ModuleList) or holds_a_stack):
        yield module, stored_parameters(module)
        return
    weights = list(module.parameters(recurse=False))
    if embedding := getattr(module, "embedding", None):
        weights += embedding.parameters()
    yield module, weights
    for child in module.children():
        yield from readers(child)


def _is_ours(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("megatron.core.")
