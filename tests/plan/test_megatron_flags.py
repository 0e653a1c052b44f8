"""Every flag in the outside table `compat/flags.md` is implemented, a hint, or refused by name."""

import re

import pytest

from megatron.core._base.errors import ConfigError
from megatron.core._base.options import options
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training._flags.no_effect import NoEffectFlags, RefusedFlags
from support.reference import outside_text
from support.trainer import MOCK, TINY, words

FIELDS = {flag: (field, declared) for field, declared in options(*FLAG_GROUPS) for flag in declared.flags}
HINTS = {flag for _, declared in options(NoEffectFlags) for flag in declared.flags}
REFUSED = {
    declared.flags[0]: [] if field.type is bool else ["1"] for field, declared in options(RefusedFlags)
}
WORDS = {
    "-": [],
    "int": ["2"],
    "float": ["0.5"],
    "str": ["x"],
    "3 ints": ["2", "2", "8"],
    "int or list": ["[0,1]"],
    '"left,right"': ["4,0"],
}
WITHOUT_EFFECT_BY_DESIGN = {
    "--no-load-rng": "randomness is keyed, so there is no state",
    "--no-save-rng": "likewise",
    "--ckpt-format": "there is one format",
    "--auto-detect-ckpt-format": "likewise",
    "--dist-ckpt-optim-fully-reshardable": "it always is",
    "--dist-ckpt-strictness": "a mismatch is always an error",
    "--tiktoken-pattern": "its tokenizer is refused",
}
"""Flags that change results in Megatron, and cannot here."""


def _kinds(cell, count):
    """The type of each of a row's flags."""
    if ";" in cell:
        return [kind.strip() for kind in cell.split(";")]
    kinds = re.sub(r"(\w+) x(\d)", lambda m: ", ".join([m[1]] * int(m[2])), cell).split(", ")
    is_choice = any(kind.removeprefix("+ ") not in WORDS for kind in kinds)
    return [cell] * count if is_choice or len(kinds) == 1 else kinds


def listed():
    """Each flag with its class and the values to try; None where the page gives no type."""
    for line in outside_text("compat/flags.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells and cells[-1] in ("S", "H"):
            flags = re.findall(r"`(--[\w-]+)`", cells[0])
            kinds = _kinds(cells[1], len(flags)) if len(cells) == 5 else [None] * len(flags)
            if len(kinds) != len(flags):  # Such as "float, float; constant, linear".
                kinds = [*kinds[0].split(", "), *kinds[1:]]
            for flag, kind in zip(flags, kinds, strict=True):
                kind = kind and kind.removeprefix("+ ")
                tries = kind and (
                    [WORDS[kind]] if kind in WORDS else [[choice] for choice in kind.split(", ")]
                )
                yield flag, cells[-1], tries


def test_every_flag_is_read_with_every_listed_value():
    flags, wrong = list(listed()), []
    assert len(flags) > 280
    for flag, _, tries in flags:
        if flag not in FIELDS and flag not in HINTS and flag not in REFUSED:
            wrong.append(f"{flag} is unknown")
        for values in tries or []:
            wrong += validation.read([flag, *values])._line.problems
    assert wrong == []


def test_a_flag_that_changes_results_is_never_a_hint():
    ignored = {flag for flag, kind, _ in listed() if kind == "S" and flag in HINTS}
    assert ignored <= set(WITHOUT_EFFECT_BY_DESIGN)


def test_a_choice_that_is_not_implemented_is_refused_by_name():
    refused = [[flag, *values] for flag, values in REFUSED.items()]
    for flag, _, tries in listed():
        _, declared = FIELDS.get(flag, (None, None))
        for values in (tries or [[]]) if declared else []:
            if declared.unsupported or (
                declared.choices and values and values[0] not in map(str, declared.choices)
            ):
                refused.append([flag, *values])
    assert ["--optimizer", "lion"] in refused
    for given in refused:
        with pytest.raises(ConfigError, match=re.escape(" ".join(given)) + r"(\.0)? is not supported"):
            validation.validate(validation.read([*words(TINY, MOCK), *given]))
