"""Our checkpoints as a model of lm-evaluation-harness. Importing this registers it as "megatron-moe"."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import lm_eval.models  # noqa: F401  The harness lists its own models only while none is registered.
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from megatron._tools.evaluate import flags, model
from megatron._tools.evaluate.predictions import Predictor, Question
from megatron.core._base.errors import UserError
from megatron.training import initialize
from megatron.training._loop import Trainer
from megatron.training.global_vars import get_tokenizer

_NEW_TOKENS = 256
"""Where a task does not say, as in the harness's own models."""
_REQUESTS_AT_ONCE = 1024
_UNREAD_IF_GREEDY = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


@dataclass
class _Generation:
    context: list[int]
    until: list[str]
    most_tokens: int
    tokens: list[int] = field(default_factory=list)


@register_model("megatron-moe")
class MegatronMoE(TemplateLM):
    """Scores and continues text as the harness's `hf` model does. All ranks must get the same requests.

    `settings` are flags of `megatron evaluate`, as in `load="run", bf16=True`; or `trainer` has the model.
    """

    def __init__(self, trainer: Trainer | None = None, **settings: Any) -> None:
        super().__init__()
        if trainer is None:
            args, _ = flags.read(_words(settings))
            initialize.start(args)
            trainer = model.load(args)
        args, self._text = trainer.args, get_tokenizer()
        if flags.asks_for_a_capacity(args):
            raise UserError(
                "With --moe-expert-capacity-factor, a score would depend on the other questions of its "
                "batch; drop it for benchmarks."
            )
        self._predictor = Predictor(args, trainer.model)
        self._is_quiet = args.rank > 0
        self._special = {token.id for token in self._text.special_tokens.values()}
        self._added = self._text.tokenize("")
        self.max_length = (
            args.seq_length if "seq_length" in args._line.given else args.max_position_embeddings
        )

    @property
    def eot_token_id(self) -> int:
        return self._text.eod

    @property
    def prefix_token_id(self) -> int:
        start = self._text.special_tokens.get("bos_token")
        return self.eot_token_id if start is None else start.id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._text.tokenize(string)
        if add_special_tokens is None and self._added:
            add_special_tokens = not string.startswith(self._text.detokenize([self.prefix_token_id]))
        if add_special_tokens or not self._added:
            return ids
        before = sum(takewhile(bool, map(eq, ids, self._added)))
        after = len(self._added) - before
        return ids[before : len(ids) - after]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for some in self._in_turns(requests, "Scoring"):
            asked = [self._questions(context, continuation) for _, context, continuation in some]
            answers = iter(
                self._predictor.answers([question for questions in asked for question in questions])
            )
            for questions in asked:
                pairs = [(question.token, next(answers)) for question in questions]
                total = sum(answer.log_probability for _, answer in pairs)
                results.append((float(total), all(answer.likeliest == token for token, answer in pairs)))
        return results

    def _questions(self, context: list[int], continuation: list[int]) -> list[Question]:
        """Ask for each token of the continuation. A context that is too long loses its start."""
        if len(continuation) > self.max_length:
            raise UserError(
                f"A task asks for the likelihood of {len(continuation):,} tokens, and the model sees "
                f"{self.max_length:,}. Raise --seq-length, or leave that task out."
            )
        row = tuple([*(context or [self.prefix_token_id]), *continuation][-self.max_length - 1 : -1])
        first = len(row) - len(continuation)
        return [Question(row, position, token) for position, token in enumerate(continuation, first)]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                context, continuation = utils.make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for number, (total, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += total
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Take the likeliest token each time. Each comes from a full forward pass."""
        generations = [self._generation(*request.args) for request in requests]
        for running in self._in_turns(generations, "Generating"):
            while running := [one for one in running if not self._has_ended(one)]:
                rows = [(*one.context, *one.tokens) for one in running]
                answers = self._predictor.answers([Question(row, len(row) - 1, 0) for row in rows])
                for one, answer in zip(running, answers, strict=True):
                    one.tokens.append(answer.likeliest)
        return [postprocess_generated_text(self._decoded(one.tokens), one.until, None) for one in generations]

    def _generation(self, context: str, given: dict[str, Any]) -> _Generation:
        settings = normalize_gen_kwargs(given, _NEW_TOKENS)
        unknown = [name for name in settings if name not in _UNREAD_IF_GREEDY]
        if settings["do_sample"] or unknown:
            raise UserError(
                f"A task generates with {', '.join(unknown or ['do_sample'])}, but only greedy generation is "
                "built in. Change its generation_kwargs, or export the model for the harness's hf back end."
            )
        most_tokens = settings["max_gen_toks"]
        if most_tokens >= self.max_length:
            raise UserError(
                f"A task generates up to {most_tokens:,} tokens, and the model sees {self.max_length:,}. "
                "Lower its max_gen_toks, or raise --seq-length."
            )
        ids = self.tok_encode(context) or [self.prefix_token_id]
        room = self.max_length - most_tokens
        until = [stop for stop in settings["until"] if stop]
        return _Generation(ids[-room:], until, most_tokens)

    def _has_ended(self, one: _Generation) -> bool:
        if len(one.tokens) >= one.most_tokens or one.tokens[-1:] == [self.eot_token_id]:
            return True
        text = self._text.detokenize(one.tokens)
        return any(stop in text for stop in one.until)

    def _decoded(self, ids: Sequence[int]) -> str:
        return self._text.detokenize([n for n in ids if n not in self._special and n != self.eot_token_id])

    def _in_turns(self, items: Sequence[Any], doing: str) -> Iterator[Sequence[Any]]:
        with tqdm(total=len(items), desc=doing, disable=self._is_quiet or None) as progress:
            for first in range(0, len(items), _REQUESTS_AT_ONCE):
                some = items[first : first + _REQUESTS_AT_ONCE]
                yield some
                progress.update(len(some))


def _words(settings: Mapping[str, Any]) -> list[str]:
    """Spell settings as flags. The harness adds `batch_size` and `device`; the device is ours to choose."""
    words = []
    for name, value in settings.items():
        if name != "device" and value is not False:
            flag = "--micro-batch-size" if name == "batch_size" else f"--{name.replace('_', '-')}"
            words.append(flag)
            if name == "spec":
                words += value.split()
            elif value is not True:
                words.append(str(value))
    return words
