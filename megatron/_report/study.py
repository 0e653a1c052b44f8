"""What `megatron experts` finds, and its JSON file."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing import _checksums
from megatron.training._monitor import routers

NAME = "experts.json"
_FORMAT = "megatron experts 1"


@dataclass
class Checkpoint:
    path: str
    iteration: int
    checksum: str

    def __str__(self) -> str:
        return f"{self.path} (iteration {self.iteration:,})"


def checksum_of(folder: Path) -> str:
    """Identify a checkpoint by the list of its files' checksums."""
    return hashlib.sha256((folder / _checksums.FILE).read_bytes()).hexdigest()[:16]


@dataclass
class DataSet:
    prefix: str
    tokens: int
    """That were read."""
    total_tokens: int


@dataclass
class Token:
    id: int
    text: str
    count: int
    """Of its occurrences that went to the expert."""
    occurrences: int


@dataclass
class Agreement:
    """Shares of the choices that two checkpoints have in common."""

    same: float
    renumbered: float
    """Once the experts of one are paired with the most similar ones of the other."""
    by_chance: float
    """If each kept its load, and chose without regard to the token."""


@dataclass
class Layer:
    layer: int
    is_mtp: bool
    tokens: int
    load: np.ndarray
    """[experts]: the tokens that each got."""
    load_by_data_set: np.ndarray
    """[data sets, experts]"""
    dead_experts: list[int]
    co_activation: np.ndarray
    """[experts, experts]: the tokens that went to both."""
    typical_tokens: list[list[Token]]
    """For each expert, the most typical first."""
    agreement: Agreement | None

    @property
    def name(self) -> str:
        return f"{self.layer} (MTP)" if self.is_mtp else str(self.layer)

    @property
    def starved_experts(self) -> list[int]:
        """List those that got tokens, but hardly any."""
        return np.flatnonzero((self.load > 0) & (self.load < routers.STARVED * self.load.mean())).tolist()

    @property
    def data_set_gap(self) -> float:
        """Give the most of its choices that a data set must change to have the others' load."""
        own = self.load_by_data_set[self.load_by_data_set.any(1)]
        others = self.load - own
        return float(abs(shares(own) - shares(others)).sum(1).max() / 2) if len(own) > 1 else 0.0

    def overlap(self) -> np.ndarray:
        """Give for each two experts the share of the tokens of either that went to both."""
        either = self.load[:, None] + self.load - self.co_activation
        overlap = self.co_activation / either.clip(min=1)
        np.fill_diagonal(overlap, 0)
        return overlap


def shares(load: np.ndarray) -> np.ndarray:
    return load / load.sum(-1, keepdims=True).clip(min=1)


@dataclass
class Study:
    checkpoint: Checkpoint
    compared_with: Checkpoint | None
    num_experts: int
    top_k: int
    seq_length: int
    data_sets: list[DataSet]
    layers: list[Layer]

    def write(self, file: BinaryIO) -> None:
        def plain(value: Any) -> Any:
            return value.tolist() if isinstance(value, np.ndarray) else vars(value)

        text = json.dumps({"format": _FORMAT, **vars(self)}, default=plain, separators=(",", ":"))
        file.write(f"{text}\n".encode())


def is_study(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"megatron experts ' in file.read(64)


def read(path: Path) -> Study:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise ValueError(f"its format is {record['format']!r}")
        experts = int(record["num_experts"])
        data_sets = [_typed(DataSet, entry) for entry in record["data_sets"]]
        layers = [_layer(entry, experts, len(data_sets)) for entry in record["layers"]]
        if not (layers and data_sets and experts):
            raise ValueError("it is empty")
        first, second = record["checkpoint"], record["compared_with"]
        checkpoints = _typed(Checkpoint, first), _typed(Checkpoint, second) if second else None
        return Study(
            *checkpoints, experts, int(record["top_k"]), int(record["seq_length"]), data_sets, layers
        )
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not what `megatron experts` writes ({cause}); run that again, or delete the file."
        ) from None


def _typed(cls: type, record: dict[str, Any]) -> Any:
    """Make a dataclass whose fields are all numbers or text."""
    return cls(**{name: kind(record[name]) for name, kind in cls.__annotations__.items()})


def _layer(record: dict[str, Any], experts: int, data_sets: int) -> Layer:
    def counts(name: str, *shape: int) -> np.ndarray:
        return np.array(record[name], np.int64).reshape(shape)

    typical = [[_typed(Token, token) for token in tokens] for tokens in record["typical_tokens"]]
    if len(typical) != experts:
        raise ValueError(f"it has typical tokens for {len(typical)} of {experts} experts")
    return Layer(
        layer=int(record["layer"]),
        is_mtp=bool(record["is_mtp"]),
        tokens=int(record["tokens"]),
        load=counts("load", experts),
        load_by_data_set=counts("load_by_data_set", data_sets, experts),
        dead_experts=[int(expert) for expert in record["dead_experts"]],
        co_activation=counts("co_activation", experts, experts),
        typical_tokens=typical,
        agreement=_typed(Agreement, record["agreement"]) if record["agreement"] else None,
    )
