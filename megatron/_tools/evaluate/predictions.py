"""What a model expects after some tokens, for rows of any length and in any layout."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import RunError
from megatron.core._parallel import comm, context_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe._capacity import dropless
from megatron.training import _gpt
from megatron.training._agreement import require_agreement
from megatron.training._flags.args import Args


class Question(NamedTuple):
    """Which token follows `position` of `row`, and how likely is it that `token` does?"""

    row: tuple[int, ...]
    position: int
    token: int


class Answer(NamedTuple):
    log_probability: float
    likeliest: int


Asked = dict[tuple[int, ...], list[tuple[int, int, int]]]
"""For each row, the number, position and token of its questions."""


class Predictor:
    """All ranks ask the same questions, share the rows, and get all the answers."""

    def __init__(self, args: Args, model: Sequence[Any]) -> None:
        self._args, self._model = args, list(model)
        self._groups = parallel_state.default_groups()
        for chunk in model:
            chunk.eval()

    def answers(self, questions: Sequence[Question]) -> list[Answer]:
        """Answer the questions in their order.

        Each row goes through the model once, however many questions it has.
        """
        asked: Asked = {}
        last_row, of_the_row = None, []
        for number, (row, position, token) in enumerate(questions):
            if row is not last_row:  # Looking a row up reads all of it.
                last_row, of_the_row = row, asked.setdefault(row, [])
            of_the_row.append((number, position, token))
        if comm.size(comm.world()) > 1:
            checksum = hashlib.sha256(repr(asked).encode()).hexdigest()[:8]
            require_agreement(
                {"the checksum of the questions": checksum}, "Give all machines the same tasks."
            )
        own: dict[int, Answer] = {}
        with dropless(self._model):
            for rows, length in self._batches(sorted(asked, key=len, reverse=True)):
                own |= self._forward(rows, length, asked)
        found = {
            n: answer for part in comm.all_gather_objects(own, comm.world()) for n, answer in part.items()
        }
        if any(math.isnan(answer.log_probability) for answer in found.values()):
            raise RunError(
                "The model's logits are not finite. Check the weights, or evaluate without --fp16."
            )
        return [found[number] for number in range(len(questions))]

    def _batches(self, rows: Sequence[tuple[int, ...]]) -> Iterator[tuple[list[tuple[int, ...]], int]]:
        """Yield this rank's rows and their padded length. A batch has at most a micro-batch's tokens."""
        args, dp = self._args, self._groups.dp
        cp = args.context_parallel_size
        unit = args.tensor_model_parallel_size * (2 * cp if cp > 1 else 1)
        first = 0
        while first < len(rows):
            length = -(-len(rows[first]) // unit) * unit
            room = max(args.micro_batch_size * args.seq_length // length, 1)
            shared = rows[first : first + room * comm.size(dp)]
            count = -(-len(shared) // comm.size(dp))
            own = list(shared[comm.rank(dp) :: comm.size(dp)])
            yield own + [()] * (count - len(own)), length
            first += len(shared)

    def _forward(self, rows: Sequence[tuple[int, ...]], length: int, asked: Asked) -> dict[int, Answer]:
        """Run one batch, and answer its questions.

        Padding follows the tokens, so causal attention keeps it from them.
        """
        places = torch.arange(length).expand(len(rows), -1)
        padding = places >= torch.tensor(list(map(len, rows)))[:, None]
        tokens = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows])
        device, cp = hardware.accelerator(), self._groups.cp
        tokens, positions, padding = (
            context_parallel.own_tokens(whole, 1, cp).to(device)
            for whole in (tokens, places.masked_fill(padding, 0), padding)
        )

        def step(_: None, chunk: Any) -> tuple[Tensor, Any]:
            keywords = {"padding_mask": padding} if _gpt.takes_padding(chunk) else {}
            logits = chunk(tokens, positions, None, runtime_gather_output=True, **keywords)
            return logits, partial(self._read, [asked.get(row, []) for row in rows], length)

        reports = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=None,
            model=self._model,
            num_microbatches=1,
            seq_length=length,
            micro_batch_size=len(rows),
            forward_only=True,
            collect_non_loss_data=True,
        )
        return reports[0] if reports else {}

    def _read(
        self, asked: Sequence[Sequence[tuple[int, int, int]]], length: int, logits: Tensor, **_: Any
    ) -> dict[int, Answer]:
        """Answer the questions whose positions this rank has, from its `logits` [b, s / CP, V]."""
        positions = context_parallel.own_tokens(torch.arange(length), 0, self._groups.cp)
        place_of = {position: place for place, position in enumerate(positions.tolist())}
        answers: dict[int, Answer] = {}
        for of_the_row, questions in zip(logits, asked, strict=True):
            own = [(number, place_of[at], token) for number, at, token in questions if at in place_of]
            if not own or comm.rank(self._groups.tp):
                continue
            numbers, places, tokens = map(list, zip(*own, strict=True))
            log_probabilities = of_the_row[places].float().log_softmax(-1)
            of_the_tokens = log_probabilities[list(range(len(own))), tokens].tolist()
            likeliest = log_probabilities.argmax(-1).tolist()
            answers.update(zip(numbers, map(Answer, of_the_tokens, likeliest), strict=True))
        return answers
