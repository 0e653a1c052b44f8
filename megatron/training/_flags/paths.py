"""The kinds of path that flags take, each made absolute. An option declares its kind as `absolute`."""

from pathlib import Path

from megatron.core.datasets.utils import get_blend_from_list


def plain(word: str) -> str:
    """Make a path absolute.

    Links and `..` stay as they are. So does an empty word, which stands for no path.
    """
    return word and str(Path(word).absolute())


def or_hub_name(word: str) -> str:
    return plain(word) if Path(word).exists() else word


def blend(words: list[str]) -> list[str]:
    """Make a blend's paths absolute. Each path may follow a weight."""
    prefixes, weights = get_blend_from_list(words) or ([], None)
    paths = list(map(plain, prefixes))
    if weights is None:
        return paths
    return [word for pair in zip(words[::2], paths, strict=True) for word in pair]
