"""A study of the experts in sentences and rows, which the terminal and the page share."""

from collections.abc import Iterator

import numpy as np

from megatron._report import text
from megatron._report.study import Layer, Study, Token
from megatron.core._base.wording import some
from megatron.training._monitor import routers

_LONGEST_TOKEN = 32
_LAYERS_NAMED, _EXPERTS_NAMED = 4, 6


def headline(study: Study) -> str:
    read = sum(data.tokens for data in study.data_sets)
    total = sum(data.total_tokens for data in study.data_sets)
    amount = f"all {total:,} tokens" if read == total else f"{read:,} of {total:,} tokens, evenly spread"
    return (
        f"{study.checkpoint}: top-{study.top_k} of {study.num_experts} experts in {len(study.layers)} "
        f"layers, on {amount}, in samples of {study.seq_length:,}."
    )


def data_sets(study: Study) -> Iterator[str]:
    for number, data in enumerate(study.data_sets, 1):
        yield f"set {number}: {data.prefix}, {data.tokens:,} of {data.total_tokens:,} tokens"


def findings(study: Study) -> Iterator[str]:
    dead = {layer.name: layer.dead_experts for layer in study.layers}
    starved = {layer.name: layer.starved_experts for layer in study.layers}
    yield _listed("Dead experts, with no token", dead)
    if any(starved.values()):
        yield _listed(f"Starved experts, under {routers.STARVED:.0%} of an even share", starved)
    if (even := min(layer.load.mean() for layer in study.layers)) < routers.LEAST_EVEN_SHARE:
        yield f"An even share is only {even:.1f} tokens, so experts may look dead by chance; read more."
    if agreements := [layer.agreement for layer in study.layers if layer.agreement]:
        same, renumbered, chance = np.mean([(a.same, a.renumbered, a.by_chance) for a in agreements], 0)
        yield (
            f"Agreement with {study.compared_with}: {same:.1%} of the choices, {renumbered:.1%} with the "
            f"experts renumbered, and {chance:.1%} by chance."
        )


def _listed(what: str, by_layer: dict[str, list[int]]) -> str:
    places = [
        f"layer {name}: {some(experts, _EXPERTS_NAMED)}" for name, experts in by_layer.items() if experts
    ]
    if not places:
        return f"{what}: none."
    if len(places) > _LAYERS_NAMED:
        places[_LAYERS_NAMED:] = [f"and {len(places) - _LAYERS_NAMED} more layers"]
    return f"{what}: {sum(map(len, by_layer.values())):,} ({'; '.join(places)})."


def layer_table(study: Study) -> list[list[str]]:
    """Give the headings, and then a row for each layer."""
    rows = [_row(study, layer) for layer in study.layers]
    headings = list(dict.fromkeys(name for row in rows for name in row))
    return [headings, *([row.get(name, text.ABSENT) for name in headings] for row in rows)]


def _row(study: Study, layer: Layer) -> dict[str, str]:
    dropped = 0 if layer.load.any() else 1  # The dropped share must not be 0 / 0.
    health = routers.health(np.append(dropped, layer.load)[None], expert_ranks=1)
    row = {
        "layer": layer.name,
        "max over mean load": f"{health['max over mean load'][0]:.2f}",
        "load entropy": f"{health['load entropy'][0]:.3f}",
        "dead": str(len(layer.dead_experts)),
    }
    if len(study.data_sets) > 1:
        row["data set gap"] = f"{layer.data_set_gap:.1%}"
    if (overlap := layer.overlap()).any():
        first, second = divmod(int(overlap.argmax()), len(overlap))
        row["closest pair"] = f"{first} and {second}: {overlap.max():.0%}"
    if agreement := layer.agreement:
        row["agreement"] = f"{agreement.same:.1%}"
        row["renumbered"] = f"{agreement.renumbered:.1%}"
        row["by chance"] = f"{agreement.by_chance:.1%}"
    return row


def token_text(token: Token) -> str:
    return token.text if len(token.text) <= _LONGEST_TOKEN else f"{token.text[:_LONGEST_TOKEN]}..."
