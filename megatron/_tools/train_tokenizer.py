"""`megatron train-tokenizer`: a SentencePiece BPE model that keeps whitespace and can spell any character."""

import heapq
import io
import random
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from megatron._tools._corpus import Corpus, CorpusConfig, prepare_output
from megatron.core._base.drafts import replacing
from megatron.core._base.options import Config, tool_option
from megatron.training._flags.command_line import build, parse

_FIXED_PIECES = 259  # <unk>, <s>, </s> and the 256 bytes
_PASSAGE_CHARACTERS = 2048
_SAMPLE_CHARACTERS = 1 << 25
_PASSAGE_OVERHEAD = 64  # counted against the sample, so that very short documents cannot fill memory


@dataclass
class ModelConfig(Config):
    """Model."""

    output_prefix: str = tool_option(None, "Writes PREFIX.model.", required=True)
    overwrite: bool = tool_option(False, "Replace files of other content at --output-prefix.")
    vocab_size: int = tool_option(
        None,
        f"Number of ids, of which {_FIXED_PIECES} are bytes and special tokens.",
        required=True,
        min=_FIXED_PIECES + 2,
        max=1 << 20,
    )


def main(argv: Sequence[str]) -> None:
    description = "Train a SentencePiece tokenizer on a corpus."
    args = parse(argv, [CorpusConfig, ModelConfig], "megatron train-tokenizer", description)
    config = build(ModelConfig, args)
    corpus = Corpus(build(CorpusConfig, args))
    prepare_output(config.output_prefix)
    path = Path(f"{config.output_prefix}.model")
    with replacing(path, config.overwrite) as file:
        documents = corpus.documents(map(corpus.converter(list), corpus.batches()))
        passages = _sample(_passages(text for fields in documents for texts in fields for text in texts))
        if not any(passage.strip() for passage in passages):
            raise corpus.all_empty()
        model = _train(passages, config.vocab_size)
        file.write(model)
    size = sentencepiece.SentencePieceProcessor(model_proto=model).vocab_size()
    fewer = (
        f" (the text is too small for --vocab-size {config.vocab_size})" if size < config.vocab_size else ""
    )
    flags = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", str(path)]
    print(f"Wrote {size:,} ids{fewer}. Use {shlex.join(flags)}")


def _passages(texts: Iterable[str]) -> Iterator[str]:
    """Cut the documents up, since SentencePiece passes over long inputs."""
    for text in texts:
        for start in range(0, len(text), _PASSAGE_CHARACTERS):
            yield text[start : start + _PASSAGE_CHARACTERS]


def _sample(passages: Iterable[str]) -> list[str]:
    """Keep all the passages, or a repeatable, uniform sample of them that fits the size limit."""
    lottery = random.Random(0)
    kept: list[tuple[float, str]] = []
    size = 0
    for passage in passages:
        heapq.heappush(kept, (lottery.random(), passage))
        size += len(passage) + _PASSAGE_OVERHEAD
        while size > _SAMPLE_CHARACTERS:
            size -= len(heapq.heappop(kept)[1]) + _PASSAGE_OVERHEAD
    return [passage for _, passage in kept]


def _train(passages: list[str], vocab_size: int) -> bytes:
    # SentencePiece fails if the characters alone overflow the vocabulary. They get at most three quarters of
    # it; the rarest become tabs, which it takes as boundaries, and are later spelled in bytes.
    counts = Counter(character for passage in passages for character in passage)
    alphabet = (vocab_size - _FIXED_PIECES - 2) * 3 // 4
    rare = {ord(character): "\t" for character, _ in counts.most_common()[alphabet:] if character != " "}
    if rare:
        passages = [passage.translate(rare) for passage in passages]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        # The space must have a piece whatever the text: spelled in bytes, it would decode as U+2581.
        sentence_iterator=iter([" ", *passages]),
        required_chars="\u2581",
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=4 * _PASSAGE_CHARACTERS,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
