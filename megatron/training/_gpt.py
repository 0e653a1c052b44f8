"""The model, data and step of `pretrain_gpt.py`: the three functions that it gives to the trainer."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import ConfigError
from megatron.core._base.options import Config
from megatron.core._parallel import context_parallel
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._step.timing import timed
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import Split, get_blend_from_list
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.training._flags.data import DEFAULT_SPLIT, sources
from megatron.training.global_vars import get_args, get_timers, get_tokenizer
from megatron.training.initialize import _require_agreement

_FINGERPRINT_SAMPLES, _FINGERPRINT_BLOCKS, _BLOCK_BYTES = 16, 256, 2**16


def build_model(
    args: Any,
    vocab_size: int,
    config: TransformerConfig,
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int | None = None,
) -> GPTModel:
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, vp_stage=vp_stage),
        args.padded_vocab_size or vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        vp_stage=vp_stage,
        unpadded_vocab_size=vocab_size,
    )


def model_provider(
    pre_process: bool, post_process: bool, vp_stage: int | None, config: TransformerConfig
) -> GPTModel:
    return build_model(get_args(), get_tokenizer().vocab_size, config, pre_process, post_process, vp_stage)


def forward_step(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    cp = parallel_state.get_context_parallel_group()
    with timed(get_timers(), "batch-generator", 2):
        given, device = next(batches), hardware.accelerator()
        batch = {
            name: context_parallel.own_tokens(tensor.to(device, non_blocking=True), 1, cp)
            for name, tensor in given.items()
            if name not in ("dataset_id", "document_starts")
        }
    mask = DocumentMask(given["document_starts"], cp, device) if "document_starts" in given else None
    output = model(
        batch["tokens"], batch["position_ids"], mask, labels=batch["labels"], loss_mask=batch["loss_mask"]
    )
    return output, partial(_loss, batch["loss_mask"])


def _loss(loss_mask: Tensor, token_losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, tokens = (token_losses * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens.to(total.dtype)])}


def datasets(sizes: list[int]) -> list[Any]:
    args = get_args()
    kind = MockGPTDataset if args.mock_data else GPTDataset
    config = _dataset_config(args, get_tokenizer())
    if config.split_matrix and not args.eval_iters:  # Nothing would read their indices.
        config.split_matrix[1:] = None, None
    built = BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()
    fingerprints = {
        f"the {split.name} data": _fingerprint(data) for split, data in zip(Split, built, strict=True)
    }
    if args.world_size > 1:
        fingerprints["the checksum of the data's tokens"] = _checksum(_prefixes(config))
    _require_agreement(fingerprints, "Give every machine the same files.")
    return built


def _dataset_config(args: Any, tokenizer: Any) -> GPTDatasetConfig:
    words = (
        Path(args.data_args_path).read_text("utf-8-sig").split() if args.data_args_path else args.data_path
    )
    own = [
        get_blend_from_list(paths)
        for paths in (args.train_data_path, args.valid_data_path, args.test_data_path)
    ]
    return GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=get_blend_from_list(words),
        blend_per_split=own if any(own) else None,
        split=None if any(own) else args.split or DEFAULT_SPLIT,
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
    )


def _fingerprint(dataset: Any) -> str:
    if dataset is None:
        return "absent"
    digest = hashlib.sha256()
    for number in range(0, len(dataset), len(dataset) // _FINGERPRINT_SAMPLES + 1):
        digest.update(dataset[number]["labels"].numpy().tobytes())
    return f"{len(dataset):,} samples with checksum {digest.hexdigest()[:8]}"


def _checksum(prefixes: list[str]) -> str:
    """Of evenly spaced blocks, which cover all of a small corpus."""
    digest = hashlib.sha256()
    for path in (Path(f"{prefix}.bin") for prefix in prefixes):
        size, blocks = path.stat().st_size, _FINGERPRINT_BLOCKS // len(prefixes) + 1
        with path.open("rb") as file:
            for start in range(0, size, max(size // blocks, _BLOCK_BYTES)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:8]


def _prefixes(config: GPTDatasetConfig) -> list[str]:
    blends = filter(None, [config.blend, *(config.blend_per_split or [])])
    return [prefix for prefixes, _ in blends for prefix in prefixes]


def _check_data(c: Any) -> Iterator[str]:
    if c.dataloader_type == "external":
        yield "--dataloader-type external is for scripts that call megatron.training.pretrain; use single."
    if not sources(c):
        yield "There is no data; give --data-path PREFIX (from `megatron preprocess`), or --mock-data."
    if len(sources(c)) != 1:
        return
    try:
        config = _dataset_config(c, tokenizer=object())
    except ConfigError as error:
        yield from error.problems
    except (OSError, UnicodeError) as error:
        yield f"--data-args-path {c.data_args_path} cannot be read ({error}); give a text file."
    else:
        for prefix in _prefixes(config):
            yield from _missing_files(prefix)


def _missing_files(prefix: str) -> Iterator[str]:
    if missing := [prefix + suffix for suffix in (".bin", ".idx") if not Path(prefix + suffix).is_file()]:
        stem = Path(prefix.removesuffix(".bin").removesuffix(".idx"))
        near = sorted(path for path in stem.parent.glob("*.idx") if path.name.startswith(stem.name))
        advice = "give the --data-path that `megatron preprocess` prints, without .bin or .idx."
        if near:
            advice = f"did you mean {near[0].with_suffix('')}?"
        yield f"The data path {prefix} lacks {' and '.join(missing)}; {advice}"


@dataclass
class DataFiles(Config):
    """What the built-in datasets need."""

    _rules = (_check_data,)
