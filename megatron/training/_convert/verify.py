"""The logits of a model on either side of a conversion, in fp32 and with the whole model in memory."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.core import dist_checkpointing
from megatron.core._errors import RunError, require
from megatron.core._sharding import placed_tensors
from megatron.core.dist_checkpointing._ranks import reason
from megatron.training._convert import native
from megatron.training._convert.hugging_face import INSTALL
from megatron.training._convert.model import Model, Part, settings
from megatron.training._flags import validation

TOLERANCE = 1e-4
"""Relative to the largest logit."""
_ROWS, _LENGTH = 2, 64


def transformers() -> Any:
    return require("transformers", needed_for="--verify", install=INSTALL)


def sample(model: Model) -> Tensor:
    shape = _ROWS, min(_LENGTH, model.args.max_position_embeddings)
    return torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def of_hugging_face(folder: Path, tokens: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With the weights first rounded to `dtype`."""
    library = transformers()
    try:
        model = library.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", trust_remote_code=False
        )
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
        return model.eval()(tokens, use_cache=False).logits
    except Exception as error:  # The library raises nothing narrower.
        raise RunError(f"--verify: transformers cannot run {folder} ({reason(error)}).") from None


def of_checkpoint(folder: Path, tokens: Tensor) -> Tensor:
    """Loaded as a run would load it."""

    def fill(module: Any) -> None:
        dist_checkpointing.load({"model": list(module.sharded_state_dict().values())}, folder)

    return _run(native.load(folder), fill, tokens)


def of_model(model: Model, tokens: Tensor) -> Tensor:
    def fill(module: Any) -> None:
        for placed in placed_tensors(module):
            stack = enumerate(placed.tensor) if placed.sharding.is_expert else [(None, placed.tensor)]
            for expert, weight in stack:
                weight.copy_(model.read(Part(placed.key, expert)))

    return _run(model, fill, tokens)


@torch.no_grad()
def _run(model: Model, fill: Callable[[Any], None], tokens: Tensor) -> Tensor:
    dropless = settings(validation.values(model.args) | {"moe_expert_capacity_factor": None})
    module = replace(model, args=dropless).build()
    fill(module)
    return module(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)


def compare(before: Tensor, after: Tensor) -> str:
    error = float((after - before[..., : after.shape[-1]]).abs().max() / before.abs().max())
    if not error <= TOLERANCE:
        raise RunError(
            f"--verify failed: the logits differ by {error:.1e} of the largest; the limit is {TOLERANCE}. "
            "Nothing was written; leave out --verify to convert all the same."
        )
    return (
        f"verified: the fp32 logits of {after.shape[:2].numel()} tokens differ by {error:.1e} of the largest"
    )
