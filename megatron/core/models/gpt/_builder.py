"""Builds the model that a `GPTConfig` describes. The trainer, the planner and the converters all use this."""

import dataclasses
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from megatron.core._base import own_code
from megatron.core._base.errors import UserError
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, _own_parts, _whole_sequences
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build


def build_model(
    config: GPTConfig, pre_process: bool = True, post_process: bool = True, vp_stage: int | None = None
) -> GPTModel:
    """Build this rank's chunk of the model."""
    model = GPTModel(
        config,
        _layer_specs(config, vp_stage),
        config.embedding_rows,
        config.max_position_embeddings,
        pre_process,
        post_process,
        share_embeddings_and_output_weights=not config.untie_embeddings_and_output_weights,
        position_embedding_type=config.position_embedding_type,
        rotary_percent=config.rotary_percent,
        rotary_base=config.rotary_base,
        rope_scaling=config.use_rope_scaling,
        rope_scaling_factor=config.rope_scaling_factor,
        seq_len_interpolation_factor=config.rotary_seq_len_interpolation_factor,
        vp_stage=vp_stage,
    )
    if config.spec:
        _own_parts.place_plain_parameters(model, config)
        for layer in model.all_layers():
            _whole_sequences.show_to(layer, model.pg_collection, config.sequence_parallel)
    return model


def outline(config: GPTConfig) -> GPTModel:
    """Build the whole model on the meta device, whatever the layout and the running process groups.

    A `Sharding` names the axes that split it even if they have one rank, so this serves every layout.
    """
    with _as_the_only_rank(), torch.device("meta"):
        try:
            return build_model(config.for_one_rank())
        except (NotImplementedError, RuntimeError) as error:
            if "meta" not in str(error).lower() or not (config.spec or config.moe_router_class):
                raise
            logging.getLogger("megatron").warning(
                f"Your parts cannot be built on the meta device ({error}), so memory, traffic and FLOPs are "
                "worked out for the usual ones."
            )
            return build_model(dataclasses.replace(config, spec=None, moe_router_class=None).for_one_rank())


@contextmanager
def _as_the_only_rank() -> Iterator[None]:
    running, ProcessGroupCollection.default = ProcessGroupCollection.default, None
    try:
        yield
    finally:
        ProcessGroupCollection.default = running


def find_spec(words: Sequence[str]) -> Any:
    module_name, name = words
    return own_code.find(module_name, name, given=f"--spec {module_name} {name}")


def _layer_specs(config: GPTConfig, vp_stage: int | None) -> ModuleSpec | TransformerBlockSubmodules:
    if config.spec is None:
        return get_gpt_decoder_block_spec(config, vp_stage=vp_stage)
    found, given = find_spec(config.spec), f"--spec {' '.join(config.spec)}"
    if callable(found) and not isinstance(found, ModuleSpec | type):
        _require_one_argument(found, given)
        found = found(config)
    if isinstance(found, ModuleSpec):
        _require_a_layer(found, given)
        _require_one_kind_of_layer(config, given)
        return found
    if not isinstance(found, TransformerBlockSubmodules):
        raise UserError(
            f"{given} is of the type {type(found).__name__}. It must give the ModuleSpec of a layer, or "
            "the TransformerBlockSubmodules of this stage, as get_gpt_decoder_block_spec(config) does."
        )
    if len(found.layer_specs) != (wanted := get_num_layers_to_build(config, vp_stage)):
        raise UserError(
            f"{given} gives {len(found.layer_specs)} layers, and this pipeline stage has {wanted}. Give one "
            "ModuleSpec for all layers, or change those of get_gpt_decoder_block_spec(config)."
        )
    for layer in found.layer_specs:
        _require_a_layer(layer, given)
    return found


def _require_one_argument(function: object, given: str) -> None:
    assert callable(function)
    try:
        inspect.signature(function).bind("the config")
    except TypeError:
        raise UserError(f"{given} is a function, so it must take one argument: the config.") from None


def _require_a_layer(spec: ModuleSpec, given: str) -> None:
    layer_class = spec.module if isinstance(spec, ModuleSpec) else spec
    try:
        inspect.signature(layer_class.forward).bind("self", "hidden", attention_mask=None, microbatch=None)
    except (AttributeError, TypeError):
        raise UserError(
            f"{given} gives {layer_class!r}, which is no layer: its forward must take (hidden_states, "
            "attention_mask, **kwargs). To replace a part, set it in the submodules of a layer's spec."
        ) from None


def _require_one_kind_of_layer(config: GPTConfig, given: str) -> None:
    if len(set(config.moe_layer_pattern)) > 1:
        raise UserError(
            f"{given} is one spec for all layers, which would ignore --moe-layer-freq. Give a function that "
            "changes the layers of get_gpt_decoder_block_spec(config)."
        )
