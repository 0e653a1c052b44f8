"""`megatron describe`: what a checkpoint holds, and whether it is whole."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core._base.wording import dtype_name
from megatron.core.dist_checkpointing import _checksums
from megatron.core.dist_checkpointing._format import MARKER_FILE, read_json
from megatron.training._checkpoint import saved_flags, store
from megatron.training._checkpoint.same_model import OPTIMIZER
from megatron.training._flags.command_line import build, parse


@dataclass
class DescribeConfig(Config):
    """Checkpoint."""

    load: str = tool_option(
        None,
        "A run's --save folder, or one iter_* folder. It may also come first, without the flag.",
        required=True,
    )
    ckpt_step: int | None = tool_option(None, "Describe this iteration instead of the latest.", min=0)
    all: bool = tool_option(False, "Check the sums of the folder's other checkpoints too.")
    tensors: bool = tool_option(False, "List each tensor's key, dtype and shape.")


def main(argv: Sequence[str]) -> None:
    purpose = "Print what a checkpoint holds and check its sums. The exit status is 1 if it is damaged."
    args = parse(_with_load_flag(argv), [DescribeConfig], "megatron describe", purpose)
    config = build(DescribeConfig, args)
    root = Path(config.load)
    candidates, faults = store.candidates(root, config.ckpt_step)
    if not candidates:
        raise UserError("; ".join(faults) or f"{root} holds no checkpoint; give a run's --save folder.")
    folder, held = candidates[0], store.saved(root)
    others = [path for path in held.values() if path != folder]
    checked = [folder, *others] if config.all else [folder]
    damage = {path: _checksums.damage(path, f"Cannot check {path}") for path in checked}
    rows = [("checkpoint", str(folder))]
    if len(held) > 1:
        rows.append(("beside it", ", ".join(path.name for path in others)))
    if not damage[folder]:
        rows += _contents(folder, config.tensors)
    for path, problems in damage.items():
        rows.append(("checksums", f"{path.name}: {'DAMAGED' if problems else 'all match'}"))
        if problems:
            faults.append(f"{path} is damaged ({'; '.join(problems)})")
    print("\n".join(f"{name + ':':<12}{text}" for name, text in rows), flush=True)
    if faults:
        raise UserError(f"{'; '.join(faults)}. A resumed run uses the newest whole checkpoint.")


def _with_load_flag(argv: Sequence[str]) -> list[str]:
    """Put `--load` before a folder that comes ahead of every flag that takes a value."""
    words = list(argv)
    first = next((at for at, word in enumerate(words) if word not in ("--all", "--tensors")), None)
    if first is not None and not words[first].startswith("-"):
        words.insert(first, "--load")
    return words


def _contents(folder: Path, list_tensors: bool) -> Iterator[tuple[str, str]]:
    state = dist_checkpointing.load_common_state_dict(folder)
    tensors = dist_checkpointing.load_tensors_metadata(folder)
    flags, marker = saved_flags.of(state, folder), read_json(folder / MARKER_FILE)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    yield "format", f"{marker['format']} version {marker['format_version']}, {size / 1e6:,.1f} MB"
    samples = f"{state['consumed_train_samples']:,} samples of {flags['seq_length']} tokens"
    yield "position", f"iteration {state['iteration']}, after {samples}"
    yield "model", " ".join(saved_flags.model_words(flags))
    files = "".join(f", {path}" for path in state["tokenizer"].values())
    yield "tokenizer", f"{flags['tokenizer_type']}, {state['vocab_size']} tokens{files}"
    moments = {key: tensor for key, tensor in tensors.items() if key.startswith(OPTIMIZER)}
    yield "weights", _totals({key: tensor for key, tensor in tensors.items() if key not in moments})
    kinds = ", ".join(sorted({key.split(".")[2] for key in moments})) or "no state"
    yield "optimizer", f"{flags['optimizer']} ({kinds})" if "optimizer" in state else "not saved"
    if list_tensors:
        for key, tensor in sorted(tensors.items()):
            yield "tensor", f"{key} {dtype_name(tensor.dtype)} {list(tensor.shape)}"


def _totals(tensors: Mapping[str, Any]) -> str:
    counts = Counter[str]()
    for tensor in tensors.values():
        counts[dtype_name(tensor.dtype)] += math.prod(tensor.shape)
    values = " and ".join(f"{count:,} {dtype}" for dtype, count in counts.most_common())
    return f"{len(tensors)} tensors of {values} values"
