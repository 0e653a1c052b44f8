"""Compares a model on either side of a conversion: its fp32 logits, and the ids of its tokenizer.

Only one layer's weights are in memory at a time, beside the vocabulary's tables.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron._convert import tokenizer
from megatron._convert.hugging_face import CONFIG
from megatron._convert.model import Model, Part
from megatron._convert.sample_texts import TEXTS
from megatron._convert.weight_files import fp8_block, stored_tensors
from megatron.core._base.errors import RunError, require
from megatron.core._base.sharding import placed_tensors
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.models._families import own
from megatron.core.models._families.tables import FAMILIES, text_model

TOLERANCE = 1e-4
"""Relative to the largest logit."""
_ROWS, _LENGTH = 2, 64
_LONGEST_WINDOW_CROSSED = 512
_WAY_OUT = "Nothing was written; --no-verify converts all the same."


def transformers() -> Any:
    purpose = "Verifying, which --no-verify leaves out,"
    return require("transformers", needed_for=purpose, install=tokenizer.INSTALL)


def sample(model: Model) -> Tensor:
    """Draw rows that outreach a short window. The logits of longer rows would take gigabytes."""
    window = model.config.window_size[0] if model.config.window_size else 0
    length = max(_LENGTH, window + _LENGTH // 4) if window <= _LONGEST_WINDOW_CROSSED else _LENGTH
    shape = _ROWS, min(length, model.config.max_position_embeddings)
    return torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))


@contextmanager
def _without_weights() -> Iterator[None]:
    """Put new parameters on the meta device, but not buffers such as the rotary frequencies."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        empty = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
        vars(empty).update(vars(parameter))
        return empty

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _load_by_layer(model: nn.Module, layers: Sequence[nn.Module], read: Callable[[str], Tensor]) -> None:
    """Give each of `layers` its weights only while it runs, and the rest of the model its own now."""

    def load(names: Sequence[str], source: Callable[[str], Tensor]) -> None:
        for name in names:
            owner, _, attribute = name.rpartition(".")
            module, value = model.get_submodule(owner), source(name).float()
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(value, requires_grad=False) if is_parameter else value)

    rest = [name for name in model.state_dict() if not name.startswith("mtp.")]
    prefixes = {module: f"{name}." for name, module in model.named_modules()}
    for layer in layers:
        names = [name for name in rest if name.startswith(prefixes[layer])]
        rest = [name for name in rest if not name.startswith(prefixes[layer])]
        layer.register_forward_pre_hook(lambda *_, names=names: load(names, read))
        layer.register_forward_hook(lambda *_, names=names: load(names, lambda _: torch.empty(0)))
    load(rest, read)


@torch.no_grad()
def of_model(model: Model, tokens: Tensor) -> Tensor:
    with _without_weights():
        module = model.build()
    places = {placed.name: (placed.key, placed.sharding) for placed in placed_tensors(module)}

    def read(name: str) -> Tensor:
        key, sharding = places[name]
        whole = torch.empty(sharding.shape)
        if not sharding.is_expert:
            return whole.copy_(model.read(Part(key)))
        for expert, weight in enumerate(whole):
            weight.copy_(model.read(Part(key, expert)))
        return whole

    _load_by_layer(module, list(module.decoder.layers), read)
    return module(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)


def _modelling_file() -> Any:
    """Import our own copy, never that of a folder. It needs `transformers`."""
    from megatron._convert.modelling import modeling_megatron_moe

    return modeling_megatron_moe


def _their_config(folder: Path) -> Any:
    settings = text_model(read_json(folder / CONFIG))
    family = FAMILIES[settings["model_type"]]
    if family is own.FAMILY:
        config = _modelling_file().MegatronMoeConfig(**family.defaults | settings)
    elif family.runs_as:
        config = transformers().AutoConfig.for_model(**settings | {"model_type": family.runs_as})
    else:
        config = transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
        is_tied = config.tie_word_embeddings
        config = config.get_text_config()
        config.tie_word_embeddings |= is_tied
    vars(config).pop("quantization_config", None)
    return config


@torch.no_grad()
def of_hugging_face(folder: Path, tokens: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Run the model's own code in `transformers`, with the weights first rounded to `dtype`."""
    library = transformers()
    try:
        config = _their_config(folder)
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if int(library.__version__.partition(".")[0]) >= 5:
            options["experts_implementation"] = "eager"
        with _without_weights():
            if config.model_type == own.KIND:
                model = _modelling_file().MegatronMoeForCausalLM(config).eval()
            else:
                model = library.AutoModelForCausalLM.from_config(config, **options).eval()
        layers = next(part for part in model.base_model.children() if isinstance(part, nn.ModuleList))
        _load_by_layer(model, list(layers), _TheirWeights(folder, model, dtype).read)
        return model(tokens, use_cache=False).logits
    except Exception as error:  # The library raises nothing narrower.
        raise RunError(
            f"Verifying failed: transformers cannot run {folder} ({reason(error)}). {_WAY_OUT}"
        ) from None


class _TheirWeights:
    """Finds a `transformers` model's weights in its files, by other code than the converter's."""

    def __init__(self, folder: Path, model: Any, dtype: torch.dtype | None) -> None:
        self._stored, self._block = stored_tensors(folder), fp8_block(read_json(folder / CONFIG))
        self._base, self._dtype = f"{model.base_model_prefix}.", dtype
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self._tied = []
        if model.config.tie_word_embeddings:
            self._tied = [names[model.get_input_embeddings()], "lm_head.weight"]
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._buffers = {name for name, _ in model.named_buffers()}

    def read(self, name: str) -> Tensor:
        weight = self._one(self._tied if name in self._tied else [name])
        if weight is None:
            weight = self._unpacked(name) if f"{name}_blocks" in self._stored else self._stacked(name)
        is_rounded = self._dtype and name not in self._buffers
        return weight.to(self._dtype) if is_rounded else weight

    def _unpacked(self, name: str) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = (self._stored[f"{name}_{part}"].read() for part in ("blocks", "scales"))
        return convert_moe_packed_tensors(blocks, scales).cpu()

    def _stacked(self, name: str) -> Tensor:
        """Stack the experts that files hold one by one, as version 5 does."""
        if not (match := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)):
            raise KeyError(name)
        matrices = [("down_proj", "w2")] if match[2] == "down" else [("gate_proj", "w1"), ("up_proj", "w3")]
        whole = torch.empty(self._shapes[name])
        for expert, of_expert in enumerate(whole):
            for rows, spellings in zip(of_expert.chunk(len(matrices)), matrices, strict=True):
                matrix = self._one([f"{match[1]}.{expert}.{spelling}.weight" for spelling in spellings])
                if matrix is None:
                    raise KeyError(name)
                rows.copy_(matrix)
        return whole

    def _one(self, names: Sequence[str]) -> Tensor | None:
        for name in names:
            for spelling in (
                name,
                name.removeprefix(self._base),
                name.replace(self._base, f"{self._base}language_model.", 1),
                name.replace(".mlp.", ".block_sparse_moe."),
            ):
                if spelling in self._stored:
                    return self._unscaled(spelling)
        return None

    def _unscaled(self, name: str) -> Tensor:
        """Undo FP8's block scales. Left to itself, transformers multiplies in FP8 where there is a GPU."""
        weight = self._stored[name].read().to(torch.float32, copy=True)
        if self._block and (scales := self._stored.get(f"{name}_scale_inv")):
            for strip, factors in zip(weight.split(self._block[0]), scales.read().float(), strict=True):
                strip *= factors.repeat_interleave(self._block[1])[: weight.shape[1]]
            weight = weight.bfloat16().float()  # The type that the converter gives them.
        return weight


def compare(before: Tensor, after: Tensor) -> str:
    """Return how far the logits are apart, or raise if that is too far."""
    error = float((after - before[..., : after.shape[-1]]).abs().max() / before.abs().max())
    if not error <= TOLERANCE:
        raise RunError(
            f"Verifying failed: the logits differ by {error:.1e} of the largest; the limit is {TOLERANCE}. "
            f"{_WAY_OUT}"
        )
    return f"the fp32 logits of {after.shape[:2].numel()} tokens differ by {error:.1e} of the largest"


def compare_ids(ours: tokenizer.Tokenizer, exported: Path, trust_remote_code: bool) -> str:
    """Return what was found of the exported tokenizer, or raise if it gives other ids than training's."""
    if ours.is_code and not trust_remote_code:
        return (
            "the tokenizer is Python code, which was copied and not run; --trust-remote-code compares it too"
        )
    trained = ours.load(trust_remote_code)
    try:
        theirs = transformers().AutoTokenizer.from_pretrained(
            exported, config=_their_config(exported), trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise RunError(
            f"Verifying failed: transformers cannot load the tokenizer ({reason(error)}). {_WAY_OUT}"
        ) from None
    for text in TEXTS:
        if (ids := theirs.encode(text)) != (expected := trained.tokenize(text)):
            raise RunError(
                f"Verifying failed: the exported tokenizer reads {text!r} as {ids}, and training as "
                f"{expected}. {_WAY_OUT}"
            )
    return f"the tokenizer gives the ids of training on {len(TEXTS)} texts"
