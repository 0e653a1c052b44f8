"""NVIDIA's megatron-core installs into the same folder as we do. These tests lay out what pip would."""

import json
import shutil
import subprocess
import sys

import pytest

from support.reference import ROOT


def install_ours(site):
    """Only the files that `import megatron.core` reads."""
    shutil.copytree(ROOT / "megatron/core/_base", site / "megatron/core/_base", dirs_exist_ok=True)
    for name in "megatron/__init__.py", "megatron/core/__init__.py":
        shutil.copy(ROOT / name, site / name)
    record = site / "megatron_moe-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: megatron-moe\nVersion: 1\n")
    (record / "direct_url.json").write_text(json.dumps({"url": "file:///my/clone", "dir_info": {}}))


def install_theirs(site):
    (site / "megatron/core").mkdir(parents=True, exist_ok=True)
    (site / "megatron/core/__init__.py").write_text("")
    (site / "megatron_core-0.19.0.dist-info").mkdir()


def importing(module, *sites):
    code = f"import sys; sys.path[:0] = {list(map(str, sites))}; import {module}; print({module}.__file__)"
    return subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("order", [(install_ours, install_theirs), (install_theirs, install_ours)])
def test_both_in_one_folder_are_refused_and_so_is_half_a_repair(order, tmp_path):
    for install in order:
        install(tmp_path)
    reinstall = "pip install --force-reinstall --no-deps file:///my/clone"
    error = importing("megatron.core", tmp_path).stderr
    assert "pip uninstall -y megatron-core && " in error and reinstall in error

    (tmp_path / "megatron_core-0.19.0.dist-info").rmdir()
    (tmp_path / "megatron/core/__init__.py").unlink()
    error = importing("megatron.core", tmp_path).stderr
    assert "Files of megatron-moe are missing" in error and reinstall in error


def test_in_two_folders_only_theirs_ahead_of_ours_is_refused(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    install_ours(ours)
    install_theirs(theirs)
    assert "pip uninstall -y megatron-core" in importing("megatron.core", theirs, ours).stderr
    assert importing("megatron.core", ours, theirs).stdout.startswith(str(ours))


def test_other_packages_under_megatron_still_import(tmp_path):
    install_ours(tmp_path / "ours")
    other = tmp_path / "other/megatron/energon.py"
    other.parent.mkdir(parents=True)
    other.write_text("")
    assert importing("megatron.energon", tmp_path / "ours", tmp_path / "other").stdout.strip() == str(other)
