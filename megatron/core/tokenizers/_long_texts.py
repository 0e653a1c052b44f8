"""Tokenizes a long text a part at a time, with the ids that one call would give.

A library needs about a hundred bytes for each character that it is given. A part is therefore encoded behind
some of the text before it, and is cut only where that context's own ids stay as they were.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

_PART, _CONTEXT = 1 << 16, 1 << 10
"""Characters."""
_TRIES = 32
_AGREEING = 8
"""Ids before a cut, which must be the same from the context alone as from all the text."""
_END_OF_WORD = re.compile(r"(?<=\S)\s")

Tokenize = Callable[[str], list[int]]


def ids_in_parts(tokenize: Tokenize, text: str) -> Iterator[list[int]]:
    if len(text) <= 2 * _PART:
        yield tokenize(text)
        return
    closing = _closing_ids(tokenize, text)

    def encode(start: int, end: int) -> list[int]:
        ids = tokenize(text[start:end])
        return ids[: len(ids) - len(closing)]

    start = context_ids = 0
    for target in range(_PART, len(text) - _PART, _PART):
        for cut in _places(text, target):
            context = encode(cut - _CONTEXT, cut)
            if encode(cut - _CONTEXT, cut + _CONTEXT)[: len(context)] != context:
                continue
            ids = encode(start, cut)
            if ids[-_AGREEING:] == context[-_AGREEING:]:
                yield ids[context_ids:]
                start, context_ids = cut - _CONTEXT, len(context)
            break
    yield encode(start, len(text))[context_ids:] + closing


def _places(text: str, target: int) -> Iterator[int]:
    """Suggest cuts: the ends of words, or in a text without them, any."""
    ends_of_words = _END_OF_WORD.finditer(text, target, target + _PART // 2)
    for end in islice(ends_of_words, _TRIES):
        yield end.start()
    yield from range(target, target + _TRIES)


def _closing_ids(tokenize: Tokenize, text: str) -> list[int]:
    """Find the special tokens that are put after any text."""
    special, some = tokenize(""), tokenize(text[:_CONTEXT])
    opening = next((place for place, token in enumerate(special) if some[place] != token), len(special))
    return special[opening:]
