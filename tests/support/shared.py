"""Reference material in `../shared`. Without it, a test skips on a laptop and fails in CI."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{relative} is absent")
    return path


def cases(family):
    """Names for `parametrize`. If there are none, one placeholder makes the test skip or fail."""
    return sorted(path.stem for path in (SHARED / "reference" / family).glob("*.safetensors")) or ["absent"]


def load_case(family, name):
    """A reference case's JSON and tensors."""
    description = json.loads(shared(f"reference/{family}/{name}.json").read_text())
    return description, load_file(shared(f"reference/{family}/{name}.safetensors"))


def relative_error(got, expected):
    """max|got - expected| / max|expected|, the measure that the reference tolerances use. NaN stays NaN."""
    assert got.shape == expected.shape
    got, expected = got.detach().double(), expected.detach().double()
    return ((got - expected).abs().max() / expected.abs().max().clamp(min=1e-300)).item()
