"""`megatron convert`: weights to and from Hugging Face, and from NVIDIA's Megatron-LM."""

import ctypes
import math
import platform
import shlex
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from megatron._convert import export, hugging_face, native, nvidia, output, tokenizer, verify
from megatron._convert.model import EMBEDDING, OUTPUT, Model, Part
from megatron.core._base.errors import RunError, UserError
from megatron.core._base.options import Config, no_effect, tool_option
from megatron.core.dist_checkpointing._format import read_json
from megatron.training._checkpoint import saved_flags, store
from megatron.training._flags.command_line import parse
from megatron.training._messages import log

_CORE = ("core", "mcore", "megatron", "legacy")
_ANY_LAYOUT = "the result loads in any layout and with any kernels"
_M_MMAP_THRESHOLD = -3


class _Source(Enum):
    HUGGING_FACE = auto()
    NVIDIA = auto()
    OURS = auto()


def _plugin(word: str) -> str:
    """Drop the prefix of a plugin's name, since Megatron takes it with or without."""
    return word.removeprefix("loader_").removeprefix("saver_")


def _check_switches(c: "ConvertConfig") -> Iterator[str]:
    if c.bf16 and c.fp16:
        yield "--bf16 and --fp16 exclude each other; keep one."
    if c.verify and c.no_verify:
        yield "--verify and --no-verify exclude each other; keep one."


def _check_tokenizer(c: "ConvertConfig") -> Iterator[str]:
    if c.merge_file and (c.tokenizer_model or not c.vocab_file):
        yield "--merge-file goes with --vocab-file, and without --tokenizer-model."


@dataclass
class ConvertConfig(Config):
    """Conversion."""

    load_dir: str | None = tool_option(
        None, "A checkpoint's or a model's folder, or a name on the Hugging Face hub.", required=True
    )
    save_dir: str | None = tool_option(None, "A new or empty folder for the result.", required=True)
    loader: str | None = tool_option(
        None,
        "core reads this library's checkpoints and NVIDIA's, hf Hugging Face's. Default: by the files.",
        choices=(*_CORE, "hf", "mixtral_hf", "llama_mistral", "llama2_hf"),
        parse=_plugin,
    )
    saver: str = tool_option("core", "The format to write.", choices=(*_CORE, "hf"), parse=_plugin)
    ckpt_step: int | None = tool_option(None, "Convert this iteration instead of the latest.", min=0)
    verify: bool = tool_option(False, "Fail if transformers is missing, instead of checking less.")
    no_verify: bool = tool_option(False, "Do not compare the logits and the token ids of both sides.")
    trust_remote_code: bool = tool_option(False, "Run a tokenizer that is Python code, to verify its ids.")
    max_shard_size: float = tool_option(256, "Megabytes in each file of weights, and so in memory.", above=0)
    bf16: bool = tool_option(False, "Round the weights to bf16. Without it they keep their type.")
    fp16: bool = tool_option(False, "Round the weights to fp16.")
    dropless: bool = tool_option(False, "Leave out --moe-expert-capacity-factor, which changes the model.")
    tokenizer_model: str | None = tool_option(
        None, "The tokenizer to store: a SentencePiece file, or a Hugging Face name or folder."
    )
    vocab_file: str | None = tool_option(
        None, "GPT-2's vocab.json. Alone, it only gives the vocabulary's size."
    )
    merge_file: str | None = tool_option(None, "GPT-2's merges.txt, to store that tokenizer.")
    true_vocab_size: int | None = tool_option(
        None, "Rows of the embedding to keep; the rest are padding.", min=1
    )
    model_type: str = tool_option("GPT", "The kind of model.", choices=("GPT",))
    position_embedding_type: str | None = tool_option(
        None, "For NVIDIA's checkpoints that do not record it.", choices=("learned_absolute", "rope")
    )
    checkpoint_type: str = tool_option(
        "hf", "Convert Meta's own format to Hugging Face's first.", unsupported=True
    )

    model_size: str | None = no_effect(None, "config.json has the sizes")
    target_tensor_parallel_size: int | None = no_effect(None, _ANY_LAYOUT)
    target_pipeline_parallel_size: int | None = no_effect(None, _ANY_LAYOUT)
    target_expert_parallel_size: int | None = no_effect(None, _ANY_LAYOUT)
    loader_transformer_impl: str | None = no_effect(None, _ANY_LAYOUT)
    saver_transformer_impl: str | None = no_effect(None, _ANY_LAYOUT)
    make_vocab_size_divisible_by: int | None = no_effect(None, "padding is not stored")
    megatron_path: str | None = no_effect(None, "no code of Megatron-LM is needed")
    max_queue_size: int | None = no_effect(None, "one process reads and writes")
    no_checking: bool = no_effect(False, "names and shapes are always checked")

    _rules = (_check_switches, _check_tokenizer)


def main(argv: Sequence[str]) -> None:
    flags = parse(argv, [ConvertConfig], "megatron convert", __doc__.partition(": ")[2])
    start, target = time.perf_counter(), Path(flags.save_dir).absolute()
    if target.resolve() == Path(flags.load_dir).resolve():
        raise UserError(f"--save-dir {flags.save_dir} is the --load-dir; give another folder.")
    output.require_free(target)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise tensors of up to 32 MB go on the heap, where the holes they leave add up to gigabytes.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)
    folder, source, model = _load(flags)
    has_their_code = _has_their_code(source, flags)
    if dtype := _dtype(flags):
        model = _rounded(model, dtype)
    with _ending_cleanly(), output.drafting(target) as draft:
        result, written = _save(model, draft, flags)
        if not flags.no_verify:
            print(_verified(model, source, folder, written, flags, has_their_code))
    if source is not _Source.HUGGING_FACE and flags.saver != "hf":
        log.info("The result is in this library's format. --saver hf writes a folder for transformers.")
    if not model.tokenizer.files:
        log.info(
            "The result has no tokenizer files: its text is token ids. --tokenizer-model adds a tokenizer."
        )
    print(f"Converted {model.parameters:,} parameters from {folder} in {time.perf_counter() - start:.1f} s.")
    print(result)


def _dtype(flags: Namespace) -> torch.dtype | None:
    return torch.bfloat16 if flags.bf16 else torch.float16 if flags.fp16 else None


def _has_their_code(source: _Source, flags: Namespace) -> bool:
    """Say whether `transformers` takes part. If it must and is missing, raise before the long part."""
    if flags.no_verify or not (source is _Source.HUGGING_FACE or flags.saver == "hf"):
        return False
    try:
        return bool(verify.transformers())
    except UserError:
        if flags.verify:
            raise
    return False


def _verified(
    model: Model, source: _Source, folder: Path, written: Path, flags: Namespace, has_their_code: bool
) -> str:
    """Compare both sides, and say what was compared."""
    tokens, is_export = verify.sample(model), flags.saver == "hf"
    if source is _Source.HUGGING_FACE and has_their_code:
        before = verify.of_hugging_face(folder, tokens, _dtype(flags))
    else:
        before = verify.of_model(model, tokens)
    if is_export and has_their_code:
        after = verify.of_hugging_face(written, tokens)
    else:
        after = verify.of_model((hugging_face if is_export else native).load(written), tokens)
    findings = [verify.compare(before, after)]
    if is_export and has_their_code and model.tokenizer.files:
        findings.append(verify.compare_ids(model.tokenizer, written, flags.trust_remote_code))
    if source is _Source.NVIDIA:
        limit = "Megatron-LM's own model cannot run here"
    elif (is_export or source is _Source.HUGGING_FACE) and not has_their_code:
        limit = "transformers is not installed"
    else:
        return f"verified: {'; '.join(findings)}"
    return f"checked the writing only: {'; '.join(findings)}. The reading is this tool's own, as {limit}."


def _load(flags: Namespace) -> tuple[Path, _Source, Model]:
    """Return the folder read, its kind, and its model."""
    root, given = Path(flags.load_dir), _tokenizer(flags)
    has_config = (root / hugging_face.CONFIG).is_file()
    looks_like_hugging_face = has_config or not root.exists()
    is_hugging_face = flags.loader not in _CORE if flags.loader else looks_like_hugging_face
    size = flags.true_vocab_size
    if flags.vocab_file and not (size or given):
        size = len(read_json(Path(flags.vocab_file)))
    if is_hugging_face:
        if flags.ckpt_step is not None:
            raise UserError(f"--ckpt-step {flags.ckpt_step} is for --loader core; drop it.")
        folder = hugging_face.folder_of(flags.load_dir)
        source, model = _Source.HUGGING_FACE, hugging_face.load(folder)
    elif found := nvidia.find(root, flags.ckpt_step):
        folder, source = found, _Source.NVIDIA
        model = nvidia.load(found, given, flags.position_embedding_type)
        size = size or model.tokenizer.size
    elif found := store.find(root, flags.ckpt_step, falls_back=False):
        folder, source, model = found, _Source.OURS, native.load(found)
    else:
        way_out = "use --loader hf for a Hugging Face model" if has_config else "check the path"
        raise UserError(f"--load-dir {root} holds no checkpoint; {way_out}.")
    recorded = model.config.position_embedding_type
    if flags.position_embedding_type not in (None, recorded):
        raise UserError(
            f"--position-embedding-type {flags.position_embedding_type}: {folder} has {recorded}."
        )
    if flags.dropless:
        model = replace(model, config=replace(model.config, **saved_flags.DROPLESS))
    if given:  # The configs name the old tokenizer's special ids.
        model = replace(model, tokenizer=given, hugging_face={})
    return folder, source, _with_rows(model, size or model.vocab_size)


def _tokenizer(flags: Namespace) -> tokenizer.Tokenizer | None:
    if flags.merge_file:
        paths = {"vocab_file": flags.vocab_file, "merge_file": flags.merge_file}
        return tokenizer.checked("GPT2BPETokenizer", paths)
    if (name := flags.tokenizer_model) is None:
        return None
    if name.endswith(".model") or (Path(name).is_file() and not name.endswith(".json")):
        return tokenizer.checked("SentencePieceTokenizer", {"tokenizer_model": name})
    folder = Path(name).parent if Path(name).is_file() else hugging_face.folder_of(name, weights=False)
    return tokenizer.checked(
        "HuggingFaceTokenizer", {"tokenizer_model": str(folder)}, flags.trust_remote_code
    )


def _with_rows(model: Model, rows: int) -> Model:
    vocabulary = model.tokenizer
    if not vocabulary.files and rows != model.vocab_size:
        vocabulary = replace(vocabulary, size=rows)
    tokens, kept_rows = max(rows, vocabulary.size or 0), min(rows, model.vocab_size)
    if tokens > kept_rows:
        raise UserError(
            f"The vocabulary has {tokens} tokens, but the embedding {kept_rows} rows; "
            "check --true-vocab-size and the tokenizer."
        )
    if rows < model.vocab_size:
        log.info(f"Keeping {rows} of the embedding's {model.vocab_size} rows; --true-vocab-size sets that.")

    def read(part: Part) -> Tensor:
        tensor = model.read(part)
        return tensor[:rows] if part.key in (EMBEDDING, OUTPUT) else tensor

    return replace(model, vocab_size=rows, read=read, tokenizer=vocabulary)


def _rounded(model: Model, dtype: torch.dtype) -> Model:
    def read(part: Part) -> Tensor:
        tensor = model.read(part)
        if part in model.buffers:  # Their steps are below 16 bits' resolution.
            return tensor
        if max(abs(float(end)) for end in tensor.aminmax()) > torch.finfo(dtype).max:
            raise UserError(f"{part} has values beyond the range of {dtype}; drop --fp16, or use --bf16.")
        return tensor.to(dtype)

    return replace(model, read=read)


def _save(model: Model, draft: Path, flags: Namespace) -> tuple[str, Path]:
    """Write the model. Return what to tell the user, and the folder that was written."""
    shard_bytes = int(flags.max_shard_size * 1e6)
    with tqdm(
        total=model.parameters, unit=" parameters", unit_scale=True, leave=False, disable=None
    ) as progress:

        def read(part: Part) -> Tensor:
            progress.update(math.prod(model.shapes[part]))
            return model.read(part)

        try:
            if flags.saver == "hf":
                written = export.save(replace(model, read=read), draft, shard_bytes)
                return export.how_to_load(written, flags.save_dir), draft
            folder = native.save(replace(model, read=read), draft, shard_bytes)
            to_train = f"--pretrained-checkpoint {shlex.quote(flags.save_dir)} --use-checkpoint-args"
            return f"Train it with {to_train}", folder
        except OSError as error:
            raise RunError(f"Cannot write {flags.save_dir} ({error}). Nothing of it is left.") from None


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Let a scheduler's SIGTERM unwind the stack, as Ctrl-C does, so that the draft is deleted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
