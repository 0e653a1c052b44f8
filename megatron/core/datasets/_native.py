"""The compiled loops that order samples."""

from types import ModuleType

from megatron.core._base.errors import require


def index_helpers() -> ModuleType:
    return require(
        "megatron._dataset_index", needed_for="Ordering samples", install="pip install .  # in your clone"
    )
