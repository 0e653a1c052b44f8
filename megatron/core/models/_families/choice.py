"""How a model is exported. `megatron convert` and the line at the start of a run both ask here."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron.core._base.errors import UserError
from megatron.core.models._families import own
from megatron.core.models._families.family import Family
from megatron.core.models._families.fields import Values
from megatron.core.models._families.flags import config_of, differences
from megatron.core.models._families.tables import FAMILIES, PUBLISHED, flags_of
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import has_capacity, has_linear_attention

TokenizerClass = Callable[[], str | None]
"""Names the class of the model's tokenizer, if it has one."""


class Export(NamedTuple):
    config: Values
    """For `config.json`."""
    ours: GPTConfig
    """The model as it is written: the same logits, but perhaps with biases of zero, and without MTP."""
    obstacles: Sequence[str] = ()
    """If no published family fits, the nearest ones, each with the settings in its way."""

    @property
    def kind(self) -> str:
        return self.config["model_type"]

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]


def choose(ours: GPTConfig, original: Values | None, tokenizer_class: TokenizerClass) -> Export:
    """Take the config that it was imported with, or else a published family, or else our modelling file.

    For some families `transformers` splits text as Qwen does, whatever class the tokenizer names.
    """
    if ours.num_moe_experts and has_capacity(ours):
        raise UserError(
            f"The model drops tokens beyond --moe-expert-capacity-factor {ours.moe_expert_capacity_factor}, "
            "and no export does. Add --dropless to export it as a model that drops none."
        )
    misfits = []
    for config in _candidates(ours, original, tokenizer_class):
        try:
            theirs = _read_back(config, ours)
        except UserError:  # The family cannot even say something near it.
            continue
        export = Export(config, _as_written(ours, FAMILIES[config["model_type"]]))
        found = list(differences(export.ours, theirs).values())
        is_written_as_qwen2 = export.kind == "qwen2" and config is not original
        if not found and is_written_as_qwen2 and _is_not_qwen2s(tokenizer_class()):
            if ours.window_size is None:  # A Llama with more biases, all zero, is the same model.
                as_llama = replace(ours, add_bias_linear=True, add_qkv_bias=False)
                return choose(as_llama, None, tokenizer_class)
            found = ["splits text as Qwen's tokenizer does"]
        if not found:
            return export
        misfits.append((len(found), f"{export.kind}: {'; '.join(found)}"))
    return Export(_own_config(ours), ours, [line for _, line in sorted(set(misfits))[:3]])


def _is_not_qwen2s(tokenizer_class: str | None) -> bool:
    return bool(tokenizer_class) and tokenizer_class not in ("Qwen2Tokenizer", "Qwen2TokenizerFast")


def _candidates(
    ours: GPTConfig, original: Values | None, tokenizer_class: TokenizerClass
) -> Iterator[Values]:
    """Several families may compute the model, so that of its source or of its tokenizer comes first."""
    source = original and original.get("model_type")
    if original and source in PUBLISHED:
        yield original
    if not source and has_linear_attention(ours) and tokenizer_class() == "Qwen3_5Tokenizer":
        source = "qwen3_5_moe_text"
    for kind in sorted(PUBLISHED, key=lambda kind: kind != source):
        if PUBLISHED[kind].has_experts == bool(ours.num_moe_experts):
            yield {"model_type": kind} | PUBLISHED[kind].write(ours)


def _read_back(config: Values, ours: GPTConfig) -> GPTConfig:
    mtp_layers = ours.mtp_num_layers if FAMILIES[config["model_type"]].keeps_mtp else None
    return config_of(flags_of(config) | {"mtp_num_layers": mtp_layers})


def _as_written(ours: GPTConfig, family: Family) -> GPTConfig:
    written = copy.copy(ours)
    if family.implied.get("moe_router_enable_expert_bias"):  # No bias is a bias of zero.
        written.moe_router_enable_expert_bias = True
    if not family.keeps_mtp:
        written.mtp_num_layers = None
    return written


def _own_config(ours: GPTConfig) -> Values:
    config = {"model_type": own.KIND} | own.FAMILY.write(ours)
    try:
        problems = list(differences(ours, _read_back(config, ours)).values())
    except UserError as error:
        problems = [f"does not either: {error}"]
    if problems:
        raise UserError(
            f"No Hugging Face family computes this model, and our modelling file {'; '.join(problems)}. "
            "Use it as it is, or first --finetune it without that."
        )
    return config
