"""`megatron generate`: sample text from a checkpoint, in one process."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.core import dist_checkpointing
from megatron.core._base import hardware, rng
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, defaults, options, tool_option
from megatron.core._base.roles import OF_THE_MODEL, OF_THE_RUN
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.training._checkpoint import saved_flags, store, vocabulary
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags.command_line import parse
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training._monitor import summary
from megatron.training.tokenizer import build_tokenizer


@dataclass
class SamplingConfig(Config):
    """Sampling."""

    load: str | None = tool_option(None, "A run's --save folder, or one iter_* folder in it.", required=True)
    ckpt_step: int | None = tool_option(None, "Load this iteration instead of the latest.", min=0)
    prompt: str = tool_option("", "Text to continue. Empty: the start of a document.", may_be_empty=True)
    max_new_tokens: int = tool_option(64, "Stop after this many tokens.", min=1)
    ignore_eod: bool = tool_option(False, "Go on past an end-of-document token.")
    temperature: float = tool_option(1.0, "Divides the logits; 0 always takes the likeliest token.", min=0)
    top_k: int = tool_option(0, "Sample among this many likeliest tokens; 0 is all.", min=0)
    top_p: float = tool_option(
        1.0, "Sample among the likeliest tokens that hold this probability.", above=0, max=1
    )
    seed: int = tool_option(1234, "The same seed gives the same text.")
    trust_remote_code: bool = tool_option(False, "Let a tokenizer that is Python code run.")
    moe_router_class: str | None = tool_option(None, "As in training, if the model has a router of your own.")
    spec: list[str] | None = tool_option(None, "As in training, if the model has layers of your own.")


def main(argv: Sequence[str]) -> None:
    flags = parse(argv, [SamplingConfig], "megatron generate", "Sample text from a checkpoint.")
    if (folder := store.find(Path(flags.load), flags.ckpt_step, falls_back=False)) is None:
        way_out = "give a run's --save folder"
        if Path(flags.load, "config.json").is_file():
            way_out = "a Hugging Face model needs `megatron convert --loader hf` first"
        raise UserError(f"--load {flags.load} holds no checkpoint; {way_out}.")
    state = dist_checkpointing.load_common_state_dict(folder)
    saved = saved_flags.of_model(state, folder)
    tokenizer_flags = saved_flags.tokenizer_flags(state, folder)
    tokenizer = build_tokenizer(TokenizerConfig(**tokenizer_flags, trust_remote_code=flags.trust_remote_code))
    prompt = tokenizer.tokenize(flags.prompt) or [tokenizer.eod]
    positions = saved["max_position_embeddings"]
    if len(prompt) > positions:
        raise UserError(
            f"--prompt has {len(prompt):,} tokens, and the model {positions:,} positions; shorten it."
        )
    config = _model_config(saved, flags, tokenizer.vocab_size)
    model = build_model(config).to(hardware.accelerator()).eval()
    _require_same_code(model, state, folder)
    weights = list(model.sharded_state_dict().values())
    dist_checkpointing.load({"model": vocabulary.with_any_rows(weights)}, folder)
    print(f"loaded {folder} (iteration {state['iteration']})")
    print(summary.describe_model(config, [model]), flush=True)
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


def _model_config(saved: Mapping[str, Any], flags: Namespace, vocab_size: int) -> GPTConfig:
    """Describe the whole model in fp32. It drops no tokens, as a capacity is meant for a training batch."""
    model = {name: saved[name] for name in defaults(OF_THE_RUN, GPTConfig)}
    for field, declared in options(GPTConfig):
        if declared.names_code:
            model[field.name] = getattr(flags, field.name)
    if changes := saved_flags.differences({**saved, **model}, saved, OF_THE_MODEL):
        way_out = "Give the checkpoint's values if you trust that code; a checkpoint never causes an import."
        raise UserError(
            "\n  ".join([f"The model differs from that in {flags.load}:", *changes.values(), way_out])
        )
    config = GPTConfig.from_flags(
        model | {"moe_expert_capacity_factor": None, "make_vocab_size_divisible_by": 1}, vocab_size
    )
    config.perform_initialization = False
    return config


def _require_same_code(model: GPTModel, state: Mapping[str, Any], folder: Path) -> None:
    if (theirs := OwnParts.in_checkpoint(state)) is None:
        return
    ours = OwnParts.of_model([model], saved_flags.of_model(state, folder))
    if differing := [*theirs.code_that_is_not_in(ours), *ours.code_that_is_not_in(theirs), *theirs.hooks]:
        raise UserError(
            f"The model in {folder} and the one that these flags build differ in {', '.join(differing)}. "
            "Sample it with the code that trained it."
        )


@torch.no_grad()
def _sample(model: GPTModel, prompt: list[int], context: int, flags: Namespace) -> Iterator[int]:
    """Each token is drawn from a full forward pass over the last `context` ones."""
    tokens, device = list(prompt), hardware.accelerator()
    for place in range(flags.max_new_tokens):
        window = torch.tensor([tokens[-context:]], device=device)
        logits = model(window, torch.arange(window.shape[1], device=device)[None], None)[0, -1]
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
