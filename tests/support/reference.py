"""What tests compare with: the numbers in `tests/reference`, and text that is kept outside the repository."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests" / "reference"
OUTSIDE_TEXT = "MEGATRON_TEST_TEXTS"


def outside_text(relative):
    """Find a file of other people's text. The test skips if no folder is named, and fails on a wrong one."""
    folder = os.environ.get(OUTSIDE_TEXT)
    if not folder:
        pytest.skip(f"needs {relative} in a folder named by {OUTSIDE_TEXT}")
    path = ROOT / folder / relative
    if not path.exists():
        pytest.fail(f"{OUTSIDE_TEXT} is {folder}, which has no {relative}")
    return path


def cases(family):
    """List a family's cases for `parametrize`, which would skip silently if there were none."""
    names = sorted(path.stem for path in (REFERENCE / family).glob("*.safetensors"))
    assert names, f"{REFERENCE / family} holds no cases"
    return names


def load_case(family, name):
    """Read a case's JSON and its tensors."""
    description = json.loads((REFERENCE / family / f"{name}.json").read_text())
    return description, load_file(REFERENCE / family / f"{name}.safetensors")


def relative_error(got, expected):
    """max|got - expected| / max|expected|, the measure that the reference tolerances use. NaN stays NaN."""
    assert got.shape == expected.shape
    got, expected = got.detach().double(), expected.detach().double()
    return ((got - expected).abs().max() / expected.abs().max().clamp(min=1e-300)).item()
