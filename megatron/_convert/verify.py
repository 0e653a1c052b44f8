"""The logits of a model on either side of a conversion, in fp32 and with the whole model in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron._convert import native
from megatron._convert.hugging_face import CONFIG, INSTALL, fp8_block, stored_tensors
from megatron._convert.model import Model, Part
from megatron.core import dist_checkpointing
from megatron.core._base.errors import RunError, require
from megatron.core._base.sharding import placed_tensors
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason

TOLERANCE = 1e-4
"""Relative to the largest logit."""
_ROWS, _LENGTH = 2, 64


def transformers() -> Any:
    return require("transformers", needed_for="--verify", install=INSTALL)


def sample(model: Model) -> Tensor:
    shape = _ROWS, min(_LENGTH, model.config.max_position_embeddings)
    return torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def of_hugging_face(folder: Path, tokens: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With the weights first rounded to `dtype`."""
    library = transformers()
    try:
        model = _load(library, folder)
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
        return model.eval()(tokens, use_cache=False).logits
    except Exception as error:  # The library raises nothing narrower.
        raise RunError(f"--verify: transformers cannot run {folder} ({reason(error)}).") from None


def _load(library: Any, folder: Path) -> Any:
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    if int(library.__version__.partition(".")[0]) >= 5:
        options["experts_implementation"] = "eager"
    block = fp8_block(read_json(folder / CONFIG))
    if block is None:
        return library.AutoModelForCausalLM.from_pretrained(folder, **options)
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    del config.quantization_config
    architecture = library.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return architecture.from_pretrained(None, config=config, state_dict=_unscaled(folder, block), **options)


def _unscaled(folder: Path, block: list[int]) -> dict[str, Tensor]:
    """The weights of an FP8 checkpoint in fp32, scaled by other code than the converter's.

    Left to itself, transformers multiplies in FP8 where there is a GPU. Version 4 cannot dequantise.
    Version 5 needs `accelerate` for it, and refuses or misreads the partial blocks that DeepSeek-V3 has.
    """
    stored, weights = stored_tensors(folder), {}
    for name, entry in stored.items():
        if name.endswith("_scale_inv"):
            continue
        weight = entry.read().float()
        if scales := stored.get(f"{name}_scale_inv"):
            for strip, factors in zip(weight.split(block[0]), scales.read().float(), strict=True):
                strip *= factors.repeat_interleave(block[1])[: weight.shape[1]]
            weight = weight.bfloat16().float()  # The type that the converter gives them.
        weights[name] = weight
    return weights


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
    module = model.build()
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
