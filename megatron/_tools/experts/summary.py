"""A study of the experts, for the terminal."""

from collections.abc import Iterator

import numpy as np

from megatron._report import study_words, text
from megatron._report.study import Layer, Study, shares

_LAYERS, _EXPERTS, _TOKENS, _DATA_SETS = 3, 8, 6, 8
"""The most that are shown in detail."""


def lines(study: Study) -> Iterator[str]:
    yield study_words.headline(study)
    yield from (f"  {line}" for line in study_words.data_sets(study))
    yield ""
    yield from text.table(study_words.layer_table(study))
    yield from study_words.findings(study)
    yield ""
    for place in np.unique(np.linspace(0, len(study.layers) - 1, _LAYERS).astype(int)):
        yield from _experts(study.layers[place])
        yield ""


def _experts(layer: Layer) -> Iterator[str]:
    count, sets = len(layer.load), len(layer.load_by_data_set)
    busiest = sorted(np.argsort(-layer.load, kind="stable")[:_EXPERTS])
    which = "each expert" if count <= _EXPERTS else f"the {_EXPERTS} busiest experts"
    has_columns = 1 < sets <= _DATA_SETS
    measure = "load over the mean (by set)" if has_columns else "load over the mean"
    yield f"Layer {layer.name}, {which}: {measure}, and typical tokens"
    overall, by_set = count * shares(layer.load), count * shares(layer.load_by_data_set)
    for expert in busiest:
        each = f" ({' '.join(f'{load:5.2f}' for load in by_set[:, expert])} )" if has_columns else ""
        tokens = " ".join(repr(study_words.token_text(t)) for t in layer.typical_tokens[expert][:_TOKENS])
        yield f"  {expert:>4} {overall[expert]:6.2f}{each}  {tokens or text.ABSENT}"
