"""The loss, perplexity and bits per byte of whole data sets."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from megatron._tools.evaluate import flags
from megatron.core._base.errors import RunError, UserError
from megatron.core._parallel import comm
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.transformer._features import has_capacity
from megatron.training._data import gpt_datasets
from megatron.training._data.splitting import Reader
from megatron.training._flags.args import Args
from megatron.training._loop import Trainer
from megatron.training._messages import log
from megatron.training.global_vars import get_tokenizer

_LARGEST_EXPONENT = math.log(sys.float_info.max)
_COLUMNS = {"tokens": ",", "loss": ".6f", "perplexity": ".4f", "bits_per_byte": ".4f"}


def open_sets(args: Args) -> dict[str, Any]:
    """Give a dataset for each prefix. It is a collective."""
    if not (args.data_path or args.data_args_path):
        return {}
    _, sets, _ = gpt_datasets.build(args, [None] * 3, are_read=(False, True, False))
    if sets is None:
        raise UserError(f"--split {args.split} has no share for validation; drop it to read all of each set.")
    return {dataset.dataset_path: dataset for dataset in sets}


def measure(trainer: Trainer, sets: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Validate on each set, as `--full-validation` does. All ranks get the results."""
    args, results = trainer.args, {}
    if drops := flags.asks_for_a_capacity(args):
        log.info(f"Experts drop tokens, so the loss depends on --micro-batch-size {args.micro_batch_size}.")
    elif args.num_moe_experts and has_capacity(args):
        log.info(
            "Experts drop no tokens here. To drop them as training did, give "
            f"--moe-expert-capacity-factor {args.moe_expert_capacity_factor}."
        )
    reader = Reader(args, len(trainer.model), trainer.failures)
    for prefix, dataset in sets.items():
        split = reader.whole(dataset)
        assert split
        losses, tokens = trainer.evaluate(split, keeps_capacity=drops)
        loss = losses["lm loss"]
        if not tokens:
            raise UserError(f"Every token of {prefix} is masked, so it has no loss; give other data.")
        if not math.isfinite(loss):
            raise RunError(f"The loss on {prefix} is {loss}. Check the weights, or evaluate without --fp16.")
        size = _bytes(dataset, tokens, get_tokenizer())
        results[prefix] = {
            "loss": loss,
            "tokens": tokens,
            "perplexity": math.exp(min(loss, _LARGEST_EXPONENT)),
            "bytes": size,
            "bits_per_byte": loss * tokens / math.log(2) / size if size else None,
        }
    return results


def _bytes(dataset: Any, predicted: int, tokenizer: MegatronTokenizer) -> int | None:
    """Count the UTF-8 bytes of the text that was predicted. None: ids have no text, or some were masked."""
    if not isinstance(dataset, GPTDataset) or tokenizer.pieces() is None:
        return None
    source, world = dataset.dataset, comm.world()
    lengths = source.sequence_lengths[dataset.indices]
    if predicted != lengths.sum(dtype=np.int64) - 1:
        return None
    special = [token.id for token in tokenizer.special_tokens.values()]

    def size(ids: np.ndarray) -> int:
        return len(tokenizer.detokenize(ids[~np.isin(ids, special)].tolist()).encode())

    sequences = dataset.indices[lengths > 0]
    own = sum(size(source.get(number)) for number in sequences[comm.rank(world) :: comm.size(world)])
    return sum(comm.all_gather_objects(own, world)) - size(source.get(sequences[0], 0, 1))


def table(results: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [["set", *(name.replace("_", " ") for name in _COLUMNS)]]
    for prefix, result in results.items():
        cells = (
            "-" if result[name] is None else format(result[name], spec) for name, spec in _COLUMNS.items()
        )
        rows.append([prefix, *cells])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows)
