"""Which modules of a model read which weights."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn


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
        own = [weight for weight in modules[0].parameters() if inside[id(weight)] == places[id(weight)]]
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
    """Yield modules, each with the weights that it may read. Unlike units, they cover all weights."""
    holds_a_stack = _is_ours(module) and any(isinstance(part, nn.ModuleList) for part in module.modules())
    if not (isinstance(module, nn.ModuleList) or holds_a_stack):
        yield module, list(module.parameters())
        return
    weights = list(module.parameters(recurse=False))
    if embedding := getattr(module, "embedding", None):
        weights += embedding.parameters()
    yield module, weights
    for child in module.children():
        yield from readers(child)


def _is_ours(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("megatron.core.")
