"""Verdicts on disk, one small file each, named by a hash of all that they depend on."""

import hashlib
import json
import os
import uuid
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from megatron.core import _device
from megatron.core._kernels._proof.case import Case, Workload

_PACKAGE = Path(__file__).parents[3]
_LIBRARIES = (
    "triton",
    "pytorch-triton",
    "flash-attn",
    "flash-attn-3",
    "transformer-engine",
    "grouped-gemm",
    "nv-grouped-gemm",
    "apex",
)


class Verdict(NamedTuple):
    problem: str | None
    """None if the kernel passed."""
    lasts: bool
    """Whether the same proof would end the same way another day. Only such verdicts are kept."""


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MEGATRON_PROOF_CACHE") or Path(home, "megatron-moe", "proofs"))


def machine(device: torch.device) -> str:
    """Equal for two processes if a proof in one holds for the other."""
    return f"{_device.card(device)}; {_software()}"


def place(case: Case, kernel: str, device: torch.device, workload: Workload) -> Path:
    described = json.dumps([machine(device), case.to_json(), kernel, workload], sort_keys=True)
    return folder() / f"{case.operation}-{kernel}-{hashlib.sha256(described.encode()).hexdigest()[:32]}.json"


def read(path: Path) -> Verdict | None:
    """None if there is none, or it is damaged."""
    try:
        problem = json.loads(path.read_bytes())["problem"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Verdict(problem, lasts=True) if problem is None or (problem and isinstance(problem, str)) else None


def write(path: Path, verdict: Verdict) -> None:
    """Whole or not at all, since other machines may share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps({"problem": verdict.problem}))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _software() -> str:
    """The versions of torch and of the libraries that kernels call, and a hash of our own kernels."""
    digest = hashlib.sha256()
    for path in sorted([*(_PACKAGE / "core" / "_kernels").rglob("*.py"), *_PACKAGE.glob("_cuda_kernels*")]):
        digest.update(path.read_bytes())
    versions = [
        f"{name} {found.version}" for name in _LIBRARIES for found in metadata.distributions(name=name)
    ]
    return ", ".join([f"torch {torch.__version__}", *versions, digest.hexdigest()])
