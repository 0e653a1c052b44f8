"""`megatron preprocess`: a corpus to a .bin/.idx pair for each text field."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron._tools._corpus import Corpus, CorpusConfig, prepare_output
from megatron.core._base.options import Config, defaults, no_effect, tool_option
from megatron.core._base.roles import Role
from megatron.core._base.workers import cores, parallel_map
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.tokenizers._long_texts import ids_in_parts
from megatron.training._flags.command_line import build, parse
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training.tokenizer import build_tokenizer

_EARLY_LOOK = 100
"""Documents after which the output is first compared with files that it would replace."""
_FEW_DOCUMENTS = 34
"""Of fewer, the default --split gives validation less than one."""


@dataclass
class OutputConfig(Config):
    """Output."""

    output_prefix: str = tool_option(None, "Writes PREFIX_<key>_document.bin and .idx.", required=True)
    overwrite: bool = tool_option(False, "Replace files of other content at --output-prefix.")
    append_eod: bool = tool_option(False, "End each non-empty document with the end-of-document token.")
    workers: int = tool_option(
        None, "Processes that tokenize. Default: one a core.", min=1, derive=lambda _: cores()
    )
    split_sentences: bool = tool_option(
        False, "Make the field a list of sentences: each item becomes a sequence.", unsupported=True
    )

    partitions: int | None = no_effect(None, "the input is streamed whole")
    keep_sequential_samples: bool = no_effect(False, "documents always keep their order")
    log_interval: int | None = no_effect(None, "a progress bar is shown instead")
    keep_newlines: bool = no_effect(False, "newlines are always kept")
    lang: str | None = no_effect(None, "sentences are never split")


def main(argv: Sequence[str]) -> None:
    configs = [CorpusConfig, TokenizerConfig, OutputConfig]
    args = parse(argv, configs, "megatron preprocess", "Tokenize a corpus into a .bin/.idx pair.")
    if unused := [name for name in defaults({Role.NO_EFFECT}, OutputConfig) if getattr(args, name)]:
        print("No effect here:", ", ".join("--" + name.replace("_", "-") for name in unused))
    config = build(OutputConfig, args)
    corpus = Corpus(build(CorpusConfig, args))
    tokenizer = build_tokenizer(args)
    tokenizer.tokenize("")  # A tokenizer that cannot work fails here, and not as a bad line.
    dtype = DType.optimal_dtype(tokenizer.vocab_size)
    encode = partial(_encode, tokenizer, tokenizer.eod if config.append_eod else None, dtype)
    convert = corpus.converter(encode)

    prepare_output(config.output_prefix)
    prefixes = [f"{config.output_prefix}_{key}_document" for key in corpus.keys]
    documents, tokens = 0, [0] * len(prefixes)
    with ExitStack() as stack:
        builders = [stack.enter_context(IndexedDatasetBuilder(f"{p}.bin", dtype)) for p in prefixes]
        batches = stack.enter_context(closing(corpus.batches()))
        converted = stack.enter_context(closing(parallel_map(convert, batches, config.workers)))
        for fields in corpus.documents(converted):
            documents += 1
            for field, (ids, lengths) in enumerate(fields):
                builders[field].add_document(np.frombuffer(ids, dtype), lengths)
                tokens[field] += sum(lengths)
            if documents == _EARLY_LOOK and not config.overwrite:
                for builder in builders:
                    builder.require_same_start()
        if not any(tokens):
            raise corpus.all_empty()
        for prefix, builder, count in zip(prefixes, builders, tokens, strict=True):
            builder.finalize(f"{prefix}.idx", overwrite=config.overwrite)
            print(
                f"Wrote {documents:,} documents, {count:,} tokens. Train with --data-path "
                f"{shlex.quote(prefix)}"
            )
    if corpus.has_text and args.text_documents != "line" and documents < _FEW_DOCUMENTS:
        smaller = "paragraph, or line," if args.text_documents == "file" else "line"
        print(
            f"Warning: --split divides whole documents, and {documents} may leave none to validate on. "
            f"--text-documents {smaller} makes more of them.",
            file=sys.stderr,
        )


def _encode(
    tokenizer: MegatronTokenizer, eod: int | None, dtype: type[np.number], texts: list[str]
) -> tuple[bytes, list[int]]:
    """Return a document's ids and its sequences' lengths. Bytes cross a pipe faster than arrays do."""
    sequences = [_ids(tokenizer, text, dtype) for text in texts]
    sequences = [ids for ids in sequences if ids]
    if sequences and eod is not None:
        sequences[-1] += np.array(eod, dtype).tobytes()
    return b"".join(sequences), [len(ids) // np.dtype(dtype).itemsize for ids in sequences]


def _ids(tokenizer: MegatronTokenizer, text: str, dtype: type[np.number]) -> bytes:
    return b"".join(np.array(ids, dtype).tobytes() for ids in ids_in_parts(tokenizer.tokenize, text))
