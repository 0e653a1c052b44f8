"""The datasets of `pretrain_gpt.py`, and the checks of their files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import Config
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset, why_missing
from megatron.training._agreement import require_agreement
from megatron.training._data import chat, identity, streams
from megatron.training._flags.args import Args
from megatron.training._flags.data import DEFAULT_SPLIT, sources
from megatron.training._flags.run import validates
from megatron.training.global_vars import get_args, get_tokenizer
from megatron.training.utils import get_blend_and_blend_per_split

_SEQUENCES_TO_LOOK_AT, _TOKENS_TO_LOOK_AT = 256, 2**16


def datasets(sizes: list[int]) -> list[Any]:
    args = get_args()
    built = build(args, sizes, are_read=(True, validates(args), args.eval_iters > 0))
    if args.reset_attention_mask or args.reset_position_ids or (args.eod_mask_loss and not args.sft):
        files = {
            member.dataset_path: member.dataset
            for data in built
            if data is not None
            for member in streams.members(data)
        }
        for path, source in files.items():
            _require_ends_of_documents(path, source, get_tokenizer().eod)
    return built


def build(args: Args, sizes: Sequence[int | None], are_read: Sequence[bool]) -> list[Any]:
    """Build train, valid and test. A share of --split that is not read is left out. It is a collective."""
    kind: Any = MockGPTDataset if args.mock_data else GPTDataset
    if args.sft:
        kind = chat.ChatDataset
    config = dataset_config(args, get_tokenizer())
    if config.split_matrix:
        spans = zip(config.split_matrix, are_read, strict=True)
        config.split_matrix = [span if is_read else None for span, is_read in spans]
    _, valid, test = built = BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()
    if args.world_size > 1:  # The training data is compared where the run's place in it is found.
        sets = valid if isinstance(valid, list) else [valid]
        fingerprints = {
            "the valid data": ", ".join(_fingerprint(args, data) for data in sets),
            "the test data": _fingerprint(args, test),
        }
        require_agreement(fingerprints, identity.SAME_FILES)
    return built


def _require_ends_of_documents(path: str, source: Any, eod: int) -> None:
    """Look at both ends of a few sequences, which is where preprocessing puts the token."""
    for number in range(0, len(source), len(source) // _SEQUENCES_TO_LOOK_AT + 1):
        length = int(source.sequence_lengths[number])
        count = min(length, _TOKENS_TO_LOOK_AT)
        if eod in source.get(number, length - count, count) or eod in source.get(number, 0, count):
            return
    raise UserError(
        f"The data at {path} has no end-of-document token (id {eod}), so --reset-attention-mask, "
        "--reset-position-ids and --eod-mask-loss would do nothing. Preprocess it with --append-eod, or use "
        "--dataloader-inter-document-masking."
    )


def dataset_config(args: Args, tokenizer: Any) -> GPTDatasetConfig:
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    kind = chat.ChatDatasetConfig if args.sft else GPTDatasetConfig
    return kind(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=None if blend_per_split else args.split or DEFAULT_SPLIT,
        num_dataset_builder_threads=args.num_dataset_builder_threads,
        path_to_cache=args.data_cache_path,
        mmap_bin_files=args.mmap_bin_files,
        tokenizer=tokenizer,
        mid_level_dataset_surplus=args.mid_level_dataset_surplus,
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        inter_document_masking=args.dataloader_inter_document_masking,
        create_attention_mask=False,
        full_validation=args.full_validation,
        multiple_validation_sets=args.multiple_validation_sets,
    )


def _fingerprint(args: Args, dataset: Any) -> str:
    if dataset is None:
        return "absent"
    return identity.fingerprint(len(dataset), identity.content(dataset), identity.samples(args, dataset))


def _prefixes(config: GPTDatasetConfig) -> list[str]:
    blends = filter(None, [config.blend, *(config.blend_per_split or [])])
    return [prefix for prefixes, _ in blends for prefix in prefixes]


def _check_data(c: Args) -> Iterator[str]:
    if c.dataloader_type == "external":
        yield "--dataloader-type external is for scripts that call megatron.training.pretrain; use single."
    if not sources(c):
        yield "There is no data; give --data-path PREFIX (from `megatron preprocess`), or --mock-data."
    if len(sources(c)) != 1:
        return
    try:
        config = dataset_config(c, tokenizer=object())
    except ConfigError as error:
        yield from error.problems
    except (OSError, UnicodeError) as error:
        yield f"--data-args-path {c.data_args_path} cannot be read ({error}); give a text file."
    else:
        if c.sft:
            yield from chat.problems(c, _prefixes(config))
            return
        for prefix in _prefixes(config):
            if not IndexedDataset.exists(prefix):
                yield why_missing(prefix)


@dataclass
class DataFiles(Config):
    """What the built-in datasets need."""

    _rules = (_check_data,)
