"""Hugging Face folders and names."""

import json
import re
from pathlib import Path

from megatron.core._base.errors import UserError

OWN_CODE_PATTERNS = (
    "*.py",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "vocab*.*",
    "merges*.txt",
    "*token*.json",
    "*.jinja",
)
"""What a tokenizer that is Python code may consist of."""
_RELATIVE_IMPORT = re.compile(r"(?m)^\s*(?:from|import)\s+\.\s*(?:import\s+)?(\w+)")


def refuse_mistyped_path(name: str, given: str) -> None:
    """Keep a local path from being sent to the hub as a repository's name."""
    first, *rest = Path(name).parts or [""]
    if rest and not Path(name).exists() and Path(first).is_dir():
        raise UserError(
            f"{given} does not exist; check the path. It is not looked up on the Hugging Face hub, as "
            f"{first} is a folder here."
        )


def files_of_own_code(folder: Path) -> dict[str, Path]:
    """Find the modules that a tokenizer's `auto_map` needs, and their data. Nothing is imported."""
    config = folder / "tokenizer_config.json"
    try:
        classes = json.dumps(json.loads(config.read_text("utf-8-sig")).get("auto_map"))
    except (OSError, ValueError, AttributeError):
        return {}
    sources = {path.stem: path for path in folder.glob("*.py")}
    needed = set(re.findall(r'(\w+)\.\w+"', classes)) & sources.keys()
    for _ in sources:
        texts = (sources[module].read_text("utf-8", "replace") for module in sorted(needed))
        imported = _RELATIVE_IMPORT.findall("\n".join(texts))
        needed |= set(imported) & sources.keys()
    if not needed:
        return {}
    code = "\n".join(sources[module].read_text("utf-8", "replace") for module in needed)
    data = {path for pattern in OWN_CODE_PATTERNS[1:] for path in folder.glob(pattern)}
    data |= {path for path in folder.glob("*.*") if f'"{path.name}"' in code or f"'{path.name}'" in code}
    files = [*(sources[module] for module in needed), *data]
    return {path.name: path for path in files if path.is_file() and path.name != "config.json"}
