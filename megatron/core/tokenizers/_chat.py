"""Tokenizes a conversation by a chat template, and finds the tokens that the assistant wrote.

A template with `{% generation %}` marks says which they are. With any other, an answer begins where the
prompt for it ends, and runs to its end-of-turn token. Both places are checked against the text of the whole
conversation, and a conversation in which they do not hold is refused.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron.core._base.errors import UserError

Message = dict[str, Any]

_MAX_CHARACTERS = 1 << 24
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "TheAnswerOfTheProbe"}
_ADD_MARKS = "put {% generation %} and {% endgeneration %} around the assistant's text in the template"


@dataclass(frozen=True)
class _Frame:
    """What a template writes around an answer."""

    header: str
    """Before it, if the template's generation prompt does not write that."""
    end_of_turn: str
    tail: str
    """After the end of the turn, such as a newline. The model never writes it."""


class ChatTemplate:
    """Applies the template of a fast `transformers` tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._frames: dict[str, _Frame] = {}

    def checksum(self) -> str:
        """Identify all that decides the ids of a conversation."""
        tokenizer = self._tokenizer
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"padding": None, "truncation": None}  # Each call sets them anew.
        parts = rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def tokenize(self, messages: list[Message], tools: list[Any] | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids that `apply_chat_template` gives, and whether each one is the assistant's."""
        text = self._render(messages, tools)
        if len(text) > _MAX_CHARACTERS:
            raise UserError(f"the conversation is over {_MAX_CHARACTERS:,} characters long")
        template = self._tokenizer.get_chat_template(None, tools)
        if _GENERATION_MARK.search(template):
            marked = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                return_dict=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False},
            )
            return np.array(marked["input_ids"], np.int32), np.array(marked["assistant_masks"], bool)

        if template not in self._frames:
            self._frames[template] = self._frame(tools)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        is_assistants = np.zeros(len(starts), bool)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = self._answer(text, messages[: turn + 1], tools, self._frames[template])
                is_assistants |= (ends > start) & (starts < end)
        return np.array(encoded["input_ids"], np.int32), is_assistants

    def _render(self, messages: list[Message], tools: list[Any] | None, prompting: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
            text.encode()
        except UnicodeEncodeError:
            raise UserError("a message holds half of a surrogate pair, which is not a character") from None
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(f"the chat template fails on it ({type(error).__name__}: {error})") from None
        return text

    def _frame(self, tools: list[Any] | None) -> _Frame:
        """Learn the frame from a conversation whose answer is easy to find."""
        prompt = self._render([_QUESTION], tools, prompting=True)
        before, *after = self._render([_QUESTION, _ANSWER], tools).split(_ANSWER["content"])
        if len(after) != 1 or not before.startswith(prompt):
            raise UserError(f"the chat template writes an answer apart from the prompt for it; {_ADD_MARKS}")
        opening, closing = before.removeprefix(prompt), after[0]
        has_generation_prompt = not self._render([_QUESTION], tools).startswith(prompt)
        header = "" if has_generation_prompt else opening.rstrip(" ")  # A space belongs to the next word.

        midway = self._render([_QUESTION, _ANSWER, _QUESTION], tools).partition(_ANSWER["content"])[2]
        end_of_turn = self._end_of_turn(closing, midway, has_generation_prompt)
        return _Frame(header, end_of_turn, closing.removeprefix(end_of_turn))

    def _end_of_turn(self, closing: str, midway: str, has_generation_prompt: bool) -> str:
        """Find it in what follows a last answer, `closing`. An earlier answer is followed by `midway`.

        Several special tokens may end a turn. After them may come one that ends the whole conversation or,
        without a generation prompt, the next header.
        """
        controls = [text for text in self._tokenizer.get_added_vocab() if text.strip() and text in closing]
        if not controls:
            return closing.rstrip() or closing
        endings = sorted((closing[: closing.index(text) + len(text)] for text in controls), key=len)
        of_every_turn = [ending for ending in endings if midway.startswith(ending)]
        for ending in of_every_turn:
            if self._tokenizer.eos_token and ending.endswith(self._tokenizer.eos_token):
                return ending
        return of_every_turn[-1] if of_every_turn and has_generation_prompt else endings[0]

    def _answer(
        self, text: str, messages: list[Message], tools: list[Any] | None, frame: _Frame
    ) -> tuple[int, int]:
        """Find the last of `messages` in `text`, which is that of the whole conversation."""
        if len(messages) == 1:
            raise UserError("message 1 is the assistant's; put a system or user message before it")
        prompt = self._render(messages[:-1], tools, prompting=True) + frame.header
        so_far, start = self._render(messages, tools), len(prompt)
        if text.startswith(prompt) and so_far.startswith(prompt):
            answer = so_far[start:].removesuffix(frame.tail)
            if text.startswith(answer, start):
                return start, start + len(answer)
            # Some templates drop the reasoning at the start of an answer once another turn follows.
            if frame.end_of_turn and answer.count(frame.end_of_turn) == 1:
                kept, end_of_turn, _ = text[start:].partition(frame.end_of_turn)
                if end_of_turn and answer.endswith(kept + end_of_turn):
                    return start, start + len(kept + end_of_turn)
        raise UserError(
            f"the chat template rewrites the text up to message {len(messages)} as the conversation goes on, "
            f"so the assistant's tokens are not certain; {_ADD_MARKS}"
        )
