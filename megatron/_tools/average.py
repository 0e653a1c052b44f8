"""`megatron average`: the mean of several checkpoints' weights, a few megabytes at a time."""

import itertools
import math
import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from megatron._convert import native, output, torch_files
from megatron._convert.model import EMBEDDING, OUTPUT
from megatron._convert.native import Block
from megatron.core import dist_checkpointing
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core._base.roles import OF_THE_MODEL
from megatron.training._checkpoint import saved_flags, store, vocabulary
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags.command_line import parse
from megatron.training._flags.validation import flag_of

_BLOCK_ELEMENTS = 2**21
_SHARD_BYTES = 2**26
_OF_THE_WEIGHTS = ("args", "vocab_size", "tokenizer", "vocabulary", "hugging_face", "own_parts")
"""What the result keeps of the last checkpoint's state. The rest belongs to its run."""


@dataclass
class AverageConfig(Config):
    """Averaging."""

    load: list[str] | None = tool_option(
        None, "iter_* folders, or --save folders, which stand for their latest.", required=True
    )
    last: int | None = tool_option(None, "Take this many of each --save folder's latest checkpoints.", min=1)
    weights: list[float] | None = tool_option(
        None, "Each checkpoint's share, in the order of --load, oldest first. Default: equal.", min=0
    )
    save: str | None = tool_option(None, "A new or empty folder for the result.", required=True)


class _Source:
    """One verified checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = dist_checkpointing.load_common_state_dict(folder)
        self.flags = saved_flags.of_model(self.state, folder)
        self.tensors = torch_files.Store(folder)
        self.shapes = native.weight_shapes(self.tensors)
        """Without the vocabulary's padding, which depends on the layout."""
        for key in self.shapes.keys() & {EMBEDDING, OUTPUT}:
            rows, *others = self.shapes[key]
            self.shapes[key] = min(rows, self.state["vocab_size"] or rows), *others


def main(argv: Sequence[str]) -> None:
    flags = parse(
        argv, [AverageConfig], "megatron average", "Average the weights of checkpoints of one model."
    )
    target = Path(flags.save).absolute()
    output.require_free(target, "--save")
    sources = [_Source(folder) for name in flags.load for folder in _folders(name, flags.last)]
    shares = _shares(flags, sources)
    for source in sources[:-1]:
        _require_same_model(source, sources[-1])

    def add_files(folder: Path) -> None:
        _copy_tokenizer(sources[-1], folder)
        native.write_blocks(_means(sources, shares), folder, _SHARD_BYTES)

    with output.drafting(target, "--save") as draft:
        store.write(draft, 0, _state(sources, shares), add_files)
    for source, share in zip(sources, shares, strict=True):
        print(f"{share:.4g} x {source.folder}")
    to_train = shlex.join(["--pretrained-checkpoint", flags.save, "--use-checkpoint-args"])
    print(f"Wrote their mean. Evaluate or export it, or train it with {to_train}")


def _folders(name: str, last: int | None) -> list[Path]:
    root = Path(name)
    if (latest := store.find(root, falls_back=False)) is None:
        raise UserError(
            f"--load {name} holds no checkpoint; give a run's --save folder, or an iter_* folder in it."
        )
    if last is None or latest == root:
        return [latest]
    held = store.saved(root)
    newest = next((number for number, folder in held.items() if folder == latest), 0)
    numbers = sorted(number for number in held if number <= newest)
    if len(numbers) < last:
        raise UserError(
            f"--last {last}: {name} holds only iterations {', '.join(map(str, numbers))}; lower it."
        )
    earlier = [store.find(root, number, falls_back=False) for number in numbers[-last:-1]]
    return [*filter(None, earlier), latest]


def _shares(flags: Namespace, sources: Sequence[_Source]) -> list[float]:
    if len(sources) < 2:
        raise UserError(
            f"There is only {sources[0].folder} to average. Give several folders after --load, or "
            "--last N for a run's last N checkpoints."
        )
    weights = flags.weights or [1.0] * len(sources)
    if len(weights) != len(sources) or not 0 < sum(weights) < math.inf:
        raise UserError(f"--weights needs {len(sources)} numbers, one for each checkpoint, and not all 0.")
    return [weight / sum(weights) for weight in weights]


def _require_same_model(one: _Source, last: _Source) -> None:
    problems = [
        f"{flag_of(name)} is {one.flags[name]} in the first and {last.flags[name]} in the second."
        for name in saved_flags.differences(one.flags, last.flags, OF_THE_MODEL)
    ]
    sizes, checksums = zip(*(vocabulary.recorded(s.state, s.folder) for s in (one, last)), strict=True)
    if any(len(set(values) - {None}) > 1 for values in (sizes, checksums)):
        problems.append("Their tokenizers differ.")
    ours, theirs = (OwnParts.in_checkpoint(s.state) or OwnParts() for s in (one, last))
    if code := [*ours.code_that_is_not_in(theirs), *theirs.code_that_is_not_in(ours)]:
        problems.append(f"Only one of them uses {', '.join(code)}.")
    keys = sorted(one.shapes.keys() | last.shapes.keys())
    if not problems and (unlike := [key for key in keys if one.shapes.get(key) != last.shapes.get(key)]):
        problems.append(f"{len(unlike)} tensors differ in shape or are in only one, such as {unlike[0]}.")
    if problems:
        opening = f"{one.folder} and {last.folder} are different models, and cannot be averaged:"
        raise UserError("\n  ".join([opening, *problems]))


def _state(sources: Sequence[_Source], shares: Sequence[float]) -> dict[str, Any]:
    """Describe iteration 0 with no optimizer, from which any run starts afresh."""
    state = {name: value for name, value in sources[-1].state.items() if name in _OF_THE_WEIGHTS}
    averaged = [[str(source.folder), share] for source, share in zip(sources, shares, strict=True)]
    return state | native.BEFORE_TRAINING | {"averaged": averaged}


def _copy_tokenizer(source: _Source, folder: Path) -> None:
    for path in saved_flags.tokenizer_paths(source.state, source.folder).values():
        if path.is_dir():
            shutil.copytree(path, folder / path.name)
        else:
            shutil.copyfile(path, folder / path.name)


def _means(sources: Sequence[_Source], shares: Sequence[float]) -> Iterator[tuple[Block, Tensor]]:
    shapes = sources[-1].shapes
    total = sum(map(math.prod, shapes.values()))
    with tqdm(total=total, unit=" parameters", unit_scale=True, leave=False, disable=None) as progress:
        for key, shape in shapes.items():
            for ranges in _blocks(shape):
                mean = _mean(key, ranges, sources, shares)
                progress.update(mean.numel())
                yield Block(key, shape, tuple(span.start for span in ranges)), mean


def _blocks(shape: Sequence[int]) -> Iterator[Sequence[range]]:
    """Cut a tensor along its first dimensions, into blocks of at most `_BLOCK_ELEMENTS`."""
    cuts = []
    for dim, size in enumerate(shape):
        rest = math.prod(shape[dim + 1 :])
        step = max(_BLOCK_ELEMENTS // max(rest, 1), 1)
        cuts.append([range(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*cuts)


def _mean(key: str, ranges: Sequence[range], sources: Sequence[_Source], shares: Sequence[float]) -> Tensor:
    """Add in float64, and round once, to the widest type stored. Whole numbers are the last checkpoint's."""
    total, dtypes = torch.zeros([len(span) for span in ranges], dtype=torch.float64), []
    for source, share in zip(sources, shares, strict=True):
        values = source.tensors.block(key, ranges)
        if values.is_floating_point() and not values.isfinite().all():
            raise UserError(f"{key} in {source.folder} is not finite; leave that checkpoint out.")
        total.add_(values, alpha=share)
        dtypes.append(values.dtype)
    return total.to(reduce(torch.promote_types, dtypes)) if values.is_floating_point() else values
