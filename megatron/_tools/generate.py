"""`megatron generate`: sample text from a checkpoint, in one process."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron._tools import _trained
from megatron.core._base import hardware, rng
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core.models.gpt import GPTModel
from megatron.training._flags.command_line import parse
from megatron.training._monitor import summary


@dataclass
class SamplingConfig(Config):
    """Sampling."""

    prompt: str = tool_option("", "Text to continue. Empty: the start of a document.", may_be_empty=True)
    max_new_tokens: int = tool_option(64, "Stop after this many tokens.", min=1)
    ignore_eod: bool = tool_option(False, "Go on past an end-of-document token.")
    temperature: float = tool_option(1.0, "Divides the logits; 0 always takes the likeliest token.", min=0)
    top_k: int = tool_option(0, "Sample among this many likeliest tokens; 0 is all.", min=0)
    top_p: float = tool_option(
        1.0, "Sample among the likeliest tokens that hold this probability.", above=0, max=1
    )
    seed: int = tool_option(1234, "The same seed gives the same text.")


def main(argv: Sequence[str]) -> None:
    classes = [_trained.TrainedConfig, SamplingConfig]
    flags = parse(argv, classes, "megatron generate", "Sample text from a checkpoint.")
    trained = _trained.find(flags)
    tokenizer = trained.tokenizer
    prompt = tokenizer.tokenize(flags.prompt) or [tokenizer.eod]
    positions = trained.saved["max_position_embeddings"]
    if len(prompt) > positions:
        raise UserError(
            f"--prompt has {len(prompt):,} tokens, and the model {positions:,} positions; shorten it."
        )
    model = trained.load_model()
    print(f"loaded {trained.folder} (iteration {trained.iteration})")
    print(summary.describe_model(trained.config, [model]), flush=True)
    start, produced = time.perf_counter(), []
    for token in _sample(model, prompt, positions, flags):
        produced.append(token)
        if token == tokenizer._eod and not flags.ignore_eod:
            break
    seconds = time.perf_counter() - start
    print(f"\n{tokenizer.detokenize((prompt if flags.prompt else []) + produced)}\n")
    if len(prompt) + len(produced) - 1 > positions:
        print(f"note: the model has {positions} positions, so the last tokens did not see the first.")
    print(f"{len(produced)} tokens in {seconds:.2f} s: {1000 * seconds / len(produced):.1f} ms per token")


@torch.no_grad()
def _sample(model: GPTModel, prompt: list[int], context: int, flags: Namespace) -> Iterator[int]:
    """Yield new tokens, each drawn from a full forward pass over the last `context` ones."""
    tokens, device = list(prompt), hardware.accelerator()
    for place in range(flags.max_new_tokens):
        window = torch.tensor([tokens[-context:]], device=device)
        logits = model(window, torch.arange(window.shape[1], device=device)[None], None)
        logits = logits[0, -1, : model.unpadded_vocab_size]
        tokens.append(_draw(logits.double().cpu(), rng.derive_key(flags.seed, place), flags))
        yield tokens[-1]


def _draw(logits: Tensor, key: int, flags: Namespace) -> int:
    if flags.temperature == 0:
        return int(logits.argmax())
    kept = min(flags.top_k or len(logits), len(logits))
    logits, ids = ((logits - logits.max()) / flags.temperature).topk(kept)
    probs = logits.softmax(0)
    logits[probs.cumsum(0) - probs >= flags.top_p] = -math.inf
    gumbel = -(-((rng.symmetric(key, ids) + 1) / 2).log()).log()
    return int(ids[(logits + gumbel).argmax()])
