"""Verdicts on disk, one small file each, named by a hash of all that they depend on."""

import hashlib
import json
import os
import shutil
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from megatron.core._base import hardware
from megatron.core._base.drafts import replacing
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
    "fla-core",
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
    """Describe the card and the software. A proof holds for every process with the same description."""
    return f"{hardware.card(device)}; {_software()}; {_surroundings()}"


def place(case: Case, kernel: str, device: torch.device, workload: Workload) -> Path:
    """Return the path of a verdict, without a suffix.

    A failure has a file of its own, so that another machine's pass cannot replace it.
    """
    described = json.dumps([machine(device), case.to_json(), kernel, workload], sort_keys=True)
    return folder() / f"{case.operation}-{kernel}-{hashlib.sha256(described.encode()).hexdigest()[:32]}"


def read(place: Path) -> Verdict | None:
    """Read a verdict, or return None if there is none."""
    failure = place.with_suffix(".failed")
    with suppress(OSError):
        problem = failure.read_text("utf-8", errors="replace")
        return Verdict(f"{problem} (as recorded in {failure})", lasts=True)
    has_only_passed = os.path.isfile(place.with_suffix(".passed")) and not os.path.exists(failure)
    return Verdict(None, lasts=True) if has_only_passed else None


def write(place: Path, verdict: Verdict) -> None:
    """Write a verdict whole or not at all, since other machines may share the folder."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with replacing(place.with_suffix(".failed" if verdict.problem else ".passed")) as file:
        file.write((verdict.problem or "").encode())


def _surroundings() -> str:
    """Describe what else decides whether a kernel compiles. Containers often share a home folder."""
    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    triton_home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    compiled = Path(os.environ.get("TRITON_CACHE_DIR") or Path(triton_home, ".triton", "cache")).absolute()
    can_keep = os.access(next(filter(os.path.exists, [compiled, *compiled.parents])), os.W_OK)
    try:
        cudnn = str(torch.backends.cudnn.version())
    except RuntimeError as error:  # It does not suit this torch.
        cudnn = str(error)
    return json.dumps([compiler, has_headers, can_keep, os.environ.get("TRITON_INTERPRET"), cudnn])


@cache
def _software() -> str:
    """Return the versions of torch and of the libraries that kernels call, and a hash of our own kernels."""
    digest = hashlib.sha256()
    for path in sorted([*(_PACKAGE / "core" / "_kernels").rglob("*.py"), *_PACKAGE.glob("_cuda_kernels*")]):
        digest.update(path.read_bytes())
    versions = [
        f"{name} {found.version}" for name in _LIBRARIES for found in metadata.distributions(name=name)
    ]
    return ", ".join([f"torch {torch.__version__}", *versions, digest.hexdigest()])
