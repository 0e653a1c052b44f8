"""Mixture-of-Experts pretraining with Megatron's flags, data and numbers.

NVIDIA's megatron-core installs into this folder too, over our files. It has no file of this name, so the
check below runs whichever came last.
"""

import os
import sys


def _folders() -> list[str]:
    """List every `megatron` folder on the path, in order, as for a namespace package such as NVIDIA's."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    candidates = [*(os.path.abspath(os.path.join(entry, __name__)) for entry in entries), *__path__]
    return list(dict.fromkeys(filter(os.path.isdir, candidates)))


def _check_installation(folders: list[str]) -> None:
    """Refuse a `megatron.core` that pip has filled with NVIDIA's files, or emptied by removing them."""
    with_core = [folder for folder in folders if os.path.exists(os.path.join(folder, "core", "__init__.py"))]
    if not with_core:
        raise RuntimeError(
            "Files of megatron-moe are missing, as after uninstalling NVIDIA's megatron-core, which has "
            f"files of the same names. To get them back, run:\n  {_reinstall()}"
        )
    site = os.path.dirname(with_core[0])
    for name in os.listdir(site):
        if name.startswith("megatron_core-") and name.endswith(".dist-info"):
            raise RuntimeError(
                f"NVIDIA's megatron-core is installed in {site}. It and megatron-moe both provide "
                "megatron.core, so one environment cannot hold both. To keep megatron-moe, run:\n"
                f"  {sys.executable} -m pip uninstall -y megatron-core && {_reinstall()}\n"
                "Install programs that require megatron-core with `pip install --no-deps`."
            )


def _reinstall() -> str:
    """Spell the command that installs this package again, from where it came."""
    import importlib.metadata  # These take longer to import than the check takes to run.
    import json
    import shlex

    source = ["megatron-moe"]
    for installed in importlib.metadata.distributions(name="megatron-moe"):
        if origin := json.loads(installed.read_text("direct_url.json") or "{}"):
            url, repository = origin["url"], origin.get("vcs_info")
            source = [f"{repository['vcs']}+{url}@{repository['commit_id']}" if repository else url]
            if origin.get("dir_info", {}).get("editable"):
                source.insert(0, "-e")
    return shlex.join([sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", *source])


__path__ = _folders()
_check_installation(__path__)
