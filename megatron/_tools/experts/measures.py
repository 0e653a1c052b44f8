"""From the choices of each token to loads, pairs, typical tokens and agreement, a layer at a time."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np

from megatron._report.study import Agreement, Layer, Token
from megatron._tools._trained import Trained
from megatron._tools.experts import token_texts
from megatron._tools.experts.choices import Choices
from megatron._tools.experts.samples import Data
from megatron.core.transformer.moe._routing import NOWHERE

_TYPICAL_TOKENS = 8
_LEAST_COUNT = 5
_STANDARD_ERRORS = 3


def of_layers(
    ours: Mapping[int, Choices], theirs: Mapping[int, Choices], data: Data, trained: Trained
) -> list[Layer]:
    experts = trained.config.num_moe_experts or 0
    ids = np.concatenate([sample.ids for sample in data.samples])
    sets = np.repeat(np.arange(len(data.sets)), [data_set.tokens for data_set in data.sets])
    text_of = cache(partial(token_texts.of, trained.tokenizer))
    layers = []
    for number, (chosen, is_routed) in ours.items():
        chosen = chosen[is_routed]
        by_set = _pairs(sets[is_routed, None], chosen, len(data.sets), experts)
        load = by_set.sum(0)
        layer = Layer(
            layer=number,
            is_mtp=number >= trained.config.num_layers,
            tokens=len(chosen),
            load=load,
            load_by_data_set=by_set,
            dead_experts=np.flatnonzero(load == 0).tolist(),
            co_activation=_pairs(chosen, chosen, experts, experts),
            typical_tokens=typical_tokens(ids[is_routed], chosen, load, text_of),
            agreement=agreement(ours[number], theirs[number], experts) if number in theirs else None,
        )
        layers.append(layer)
    return layers


def _pairs(left: np.ndarray, right: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Count the tokens that have i among their `left` and j among their `right`, both [tokens, slots]."""
    size, places = (rows + 1) * (columns + 1), right.astype(np.int64) - NOWHERE
    counts = np.zeros(size, np.int64)
    for slot in left.T.astype(np.int64) - NOWHERE:
        counts += np.bincount((slot[:, None] * (columns + 1) + places).flatten(), minlength=size)
    return counts.reshape(rows + 1, columns + 1)[1:, 1:]


def typical_tokens(
    ids: np.ndarray, chosen: np.ndarray, load: np.ndarray, text_of: Callable[[int], str]
) -> list[list[Token]]:
    """List for each expert the tokens that most surely go to it, and more often than other tokens do.

    Only the pairs of an expert and a token that occur are counted, so the vocabulary's size does not matter.
    """
    tokens, kinds, occurrences = np.unique(ids, return_inverse=True, return_counts=True)
    keys = (chosen.astype(np.int64) * len(tokens) + kinds[:, None])[chosen != NOWHERE]
    keys, counts = np.unique(keys, return_counts=True)
    experts, kinds = np.divmod(keys, len(tokens))
    sure_share = _lower_bound(counts, occurrences[kinds])
    typical = np.flatnonzero((counts >= _LEAST_COUNT) & (sure_share > load[experts] / len(ids)))
    ranked = typical[np.lexsort((-sure_share[typical], experts[typical]))]

    def described(pair: int) -> Token:
        token = int(tokens[kinds[pair]])
        return Token(token, text_of(token), int(counts[pair]), int(occurrences[kinds[pair]]))

    by_expert = np.split(ranked, np.searchsorted(experts[ranked], np.arange(1, len(load))))
    return [[described(pair) for pair in pairs[:_TYPICAL_TOKENS]] for pairs in by_expert]


def _lower_bound(count: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Give the lower end of Wilson's interval for a share: 5 of 5 is less sure than 90 of 100."""
    z = _STANDARD_ERRORS
    spread = z * np.sqrt(count * (1 - count / trials) + z**2 / 4)
    return (count + z**2 / 2 - spread) / (trials + z**2)


def agreement(ours: Choices, theirs: Choices, experts: int) -> Agreement | None:
    """Compare the choices for the same tokens, as shares of those of the model that makes fewer."""
    is_routed = ours.is_routed & theirs.is_routed
    first, second = ours.experts[is_routed], theirs.experts[is_routed]
    loads = [np.bincount(chosen[chosen != NOWHERE], minlength=experts) for chosen in (first, second)]
    if not (fewer := int(min(load.sum() for load in loads))):
        return None
    common = _pairs(first, second, experts, experts)
    same = int(common.trace())
    return Agreement(
        same=same / fewer,
        renumbered=max(same, _best_pairing(common)) / fewer,
        by_chance=float(loads[0] @ loads[1]) / len(first) / fewer,
    )


def _best_pairing(common: np.ndarray) -> int:
    """Pair rows with columns greedily, the largest count first, and add up the pairs' counts."""
    total = 0
    for _ in range(len(common)):
        if not common.any():
            break
        favourite = common.argmax(1)
        rows = np.flatnonzero(common.argmax(0)[favourite] == np.arange(len(common)))
        total += int(common[rows, favourite[rows]].sum())
        common = np.delete(np.delete(common, rows, 0), favourite[rows], 1)
    return total
