"""Turns the rows of a chat corpus into a token file, once.

The file is a .bin/.idx pair with one sequence for each conversation. It holds `2 * id + 1` for a token of the
assistant and `2 * id` for any other, so its checksum covers the template and the loss mask too.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron.core._base.drafts import replacing
from megatron.core._base.errors import UserError
from megatron.core._base.workers import cores, parallel_map
from megatron.core.datasets._cache import turn_to_build, user_folder
from megatron.core.datasets._corpus import files
from megatron.core.datasets._corpus.files import File
from megatron.core.datasets._corpus.reading import Reader
from megatron.core.datasets._corpus.rows import Record, Rows, quoted
from megatron.core.datasets._token_file import TokenFile
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.tokenizers._chat import ChatTemplate, Message
from megatron.training._messages import log

_FORMAT = 1
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MAX_MESSAGES = 1000
"""In a conversation. The template is applied twice for each answer, so the time grows with the square."""
_HASHED_BYTES = 1 << 18
_WORTH_WORKERS = 1 << 24
"""Bytes of a corpus. Each worker takes seconds to load the tokenizer's library."""
_MAX_WORKERS = 16
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}'


class Conversations(IndexedDataset):
    """Reads the tokenized conversations of one data path."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.longest_at: str = json.loads(Path(f"{prefix}.json").read_bytes())["longest_at"]
        """The file and row of the longest."""

    def tokens(self, number: int, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the first `length` ids of a conversation, and whether each is the assistant's."""
        ids, marks = np.divmod(self.get(number, 0, length), 2)
        return ids, marks.astype(bool)


def tokenized(path: str, template: ChatTemplate, cache: Path) -> Conversations:
    """Open the token file of a corpus. The first rank to need it writes it, and the others wait."""
    listing = _without_plain_text(files.find([path]))
    for note in listing.notes():
        log.info(note)
    description = [_FORMAT, template.checksum(), *map(_stamp, listing.files)]
    name = f"{hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]}-conversations"
    prefixes = [folder / name for folder in (cache, user_folder())]
    for prefix in prefixes:
        if found := _open(prefix):
            return found
    for prefix in prefixes:
        if _can_write(prefix.parent):
            with turn_to_build(prefix):
                return _open(prefix) or _write(path, listing.files, template, prefix)
    raise UserError(f"The tokens of {path} cannot be kept in {cache}; give a --data-cache-path to write to.")


def _without_plain_text(listing: files.Listing) -> files.Listing:
    """Pass over plain text beside other files, where it is notes. By itself, read it as JSON lines."""
    texts = [file.path for file in listing.files if file.format == "text"]
    if others := [file for file in listing.files if file.format != "text"]:
        return files.Listing(others, listing.passed_over + texts)
    return files.Listing([File(path, "jsonl") for path in texts], listing.passed_over)


def _stamp(file: File) -> tuple[int, str]:
    if not os.path.isfile(file.path):
        raise UserError(f"{file.path} is not a plain file, which chat data must be; write it to one.")
    return os.stat(file.path).st_mtime_ns, TokenFile(file.path).checksum(_HASHED_BYTES)


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _open(prefix: Path) -> Conversations | None:
    try:
        return Conversations(str(prefix))
    except (OSError, ValueError, KeyError, TypeError):  # It is absent or damaged, and is written anew.
        return None


def _write(path: str, sources: Sequence[File], template: ChatTemplate, prefix: Path) -> Conversations:
    log.info(f"Tokenizing the conversations of {path}, once, into {prefix.parent}.")
    is_large = sum(os.path.getsize(file.path) for file in sources) > _WORTH_WORKERS
    workers = min(cores(), _MAX_WORKERS) if is_large else 1
    longest, longest_at = 0, ""
    with (
        IndexedDatasetBuilder(f"{prefix}.bin", np.int32) as builder,
        closing(Reader(["messages"], ["tools"]).batches(sources)) as batches,
        closing(parallel_map(partial(_encode_rows, template), batches, workers)) as encoded,
    ):
        for place, stored in (conversation for batch in encoded for conversation in batch):
            builder.add_document(stored, [len(stored)])
            if len(stored) > longest:
                longest, longest_at = len(stored), place
        if not longest:
            raise UserError(f"There is no conversation in {path}. A line should be like {_EXAMPLE}.")
        with replacing(Path(f"{prefix}.json")) as file:
            file.write(json.dumps({"longest_at": longest_at}).encode())
        builder.finalize(f"{prefix}.idx")
    return Conversations(str(prefix))


def _encode_rows(template: ChatTemplate, rows: Rows) -> list[tuple[str, np.ndarray]]:
    """List the place and the stored form of each conversation."""
    found = []
    for (number, _), result in zip(rows.numbered, rows.convert(partial(_encode, template)), strict=True):
        if isinstance(result, UserError):
            raise result
        found += [(rows.place(number), stored) for stored in result]
    return found


def _encode(template: ChatTemplate, record: Record) -> list[np.ndarray]:
    encoded, tools = [], _tools(record)
    for messages in _conversations(_messages(record)):
        if len(messages) > _MAX_MESSAGES:
            raise UserError(f"the conversation has over {_MAX_MESSAGES:,} messages; divide it")
        ids, is_assistants = template.tokenize(messages, tools)
        if not is_assistants[1:].any():  # Nothing predicts the first.
            raise UserError(
                "a conversation has no token of the assistant to train on; add an answer or drop it"
            )
        encoded.append(2 * ids + is_assistants)
    return encoded


def _conversations(messages: list[Message]) -> Iterator[list[Message]]:
    """Divide a row that holds several, as Megatron's may: a system message after an answer starts one."""
    start = 0
    for turn in range(1, len(messages)):
        if messages[turn]["role"] == "system" and messages[turn - 1]["role"] == "assistant":
            yield messages[start:turn]
            start = turn
    yield messages[start:]


def _messages(record: Record) -> list[Message]:
    if "messages" not in record:
        raise UserError(f"there is no 'messages' among the fields {list(record)[:10]}; write {_EXAMPLE}")
    messages = record["messages"]
    if not isinstance(messages, list) or not messages:
        raise UserError(f"'messages' must be a list of one or more messages, not {quoted(messages)}")
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"message {number} must be an object with 'role' and 'content', not {quoted(given)}")
    # In a table every message has every field, and a template would take a null one for present.
    message = {name: value for name, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise UserError(f"message {number} has the role {quoted(given.get('role'))}; use {', '.join(_ROLES)}")
    if "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise UserError(f"the content of message {number} must be text, not {quoted(given.get('content'))}")
    if message["role"] == "assistant" and message.get("weight", 1) != 1:
        raise UserError(f"message {number} has a 'weight', but every answer counts alike; drop the field")
    return message


def _tools(record: Record) -> list[Any] | None:
    tools = record.get("tools") or None
    if isinstance(tools, str):  # Tables keep them as JSON, since their schemas differ.
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools) or None
    if tools is not None and not isinstance(tools, list):
        raise UserError(f"'tools' must be a list of JSON schemas, not {quoted(tools)}")
    return tools
