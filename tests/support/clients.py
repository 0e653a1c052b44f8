"""Other people's programs, at pinned versions. They are installed or fetched, and never kept here."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

import pytest

REQUIREMENTS = Path(__file__).parents[1] / "clients/requirements.txt"
MEGATRON_LM_TAG = "core_v0.19.0"


def needs(client):
    """A mark that skips without the pinned version of a client. In CI the test runs, and so fails."""
    pins = dict(line.split()[0].split("==") for line in REQUIREMENTS.read_text().splitlines() if "==" in line)
    installed = [found.version for found in importlib.metadata.distributions(name=client)]
    is_missing = pins[client] not in installed and not os.environ.get("CI")
    return pytest.mark.skipif(is_missing, reason=f"needs {client} {pins[client]}: run `make clients`")


def megatron_lm_files(folder, *paths, tag=MEGATRON_LM_TAG):
    """Unpack files or folders of Megatron-LM's repository into `folder`, and return it.

    CI cannot reach GitHub, so a test that calls this is marked `slow`.
    """
    source = os.environ.get("MEGATRON_LM_REPOSITORY", "https://github.com/NVIDIA/Megatron-LM")
    folder.mkdir(parents=True, exist_ok=True)
    if not Path(source).is_dir():
        clone = folder / f".{tag}.git"
        if not clone.exists():
            _run("git", "clone", "--quiet", "--bare", "--depth", "1", "--branch", tag, source, clone)
        source = clone
    archive = _run("git", "-C", source, "archive", tag, *paths)
    _run("tar", "-x", "-C", folder, stdin=archive)
    return folder


def _run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
    assert done.returncode == 0, (
        f"{' '.join(map(str, command))}: {done.stderr.decode()}"
        "Without GitHub, set MEGATRON_LM_REPOSITORY to a clone of Megatron-LM that has its tags."
    )
    return done.stdout
