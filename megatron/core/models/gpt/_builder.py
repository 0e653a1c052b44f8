"""Builds the model that a `GPTConfig` describes. The trainer, the planner and the converters all use this."""

import copy
import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron.core._base import rng
from megatron.core._parallel import comm
from megatron.core.models.gpt._config import GPTConfig, has_own_code
from megatron.core.models.gpt._spec import layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _own_parts, _whole_sequences
from megatron.core.transformer._settings.attention import window_of
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset


def build_model(
    config: GPTConfig, pre_process: bool = True, post_process: bool = True, vp_stage: int | None = None
) -> GPTModel:
    """Build this rank's chunk of the model."""
    model = GPTModel(
        config,
        layer_specs(config, vp_stage),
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
    model.unreached_weights.stop()  # Our own loaders refuse to leave a weight out.
    if config.spec:
        _fit_own_parts(model, config)
    return model


def _fit_own_parts(model: GPTModel, config: GPTConfig) -> None:
    groups = model.pg_collection
    _own_parts.place_plain_parameters(model, config)
    for layer, number in zip(model.all_layers(), _layer_numbers(model), strict=True):
        _own_parts.check_results(layer)
        of_layer = copy.copy(config)
        of_layer.window_size = window_of(config, number)
        _whole_sequences.show_to(layer, groups, of_layer)
    if model.pre_process and model.post_process:  # With a pipeline, the outline is.
        _own_parts.refuse_unread_attention_settings(model, config)
    if comm.size(groups.tp) > 1 and not config.sequence_parallel:
        _own_parts.refuse_unclear_gradients(model)
    if comm.size(groups.tp) * comm.size(groups.tp_ep) > 1 and (whole := _on_meta(config)):
        _own_parts.refuse_split_by_hand(model, whole)


def _layer_numbers(model: GPTModel) -> list[int]:
    """Number `all_layers` from 1 across the pipeline. A user's own layer need not know its number."""
    config = model.config
    first = get_transformer_layer_offset(config, model.vp_stage, comm.rank(model.pg_collection.pp)) + 1
    further = len(model.mtp.layers) if model.mtp_process else 0
    return list(range(first, first + len(model.decoder.layers) + further))


def outline(config: GPTConfig) -> GPTModel:
    """Build the whole model on the meta device, whatever the layout and the running process groups.

    A `Sharding` names the axes that split it even if they have one rank, so this serves every layout.
    """
    if whole := _on_meta(config):
        return whole
    logging.getLogger("megatron").warning(
        "Your parts cannot be built on the meta device, so memory, traffic and FLOPs are worked out for the "
        "usual ones."
    )
    return outline(
        dataclasses.replace(config, spec=None, moe_router_class=None).with_vocabulary(config.vocab_size)
    )


def _on_meta(config: GPTConfig) -> GPTModel | None:
    """Return None if a part of the user's own needs values while it is built."""
    with _as_the_only_rank(), rng.scope("outline"), torch.device("meta"):
        try:
            return build_model(config.for_one_rank())
        except (NotImplementedError, RuntimeError) as error:
            if "meta" not in str(error).lower() or not has_own_code(config):
                raise
    return None


@contextmanager
def _as_the_only_rank() -> Iterator[None]:
    running, ProcessGroupCollection.default = ProcessGroupCollection.default, None
    try:
        yield
    finally:
        ProcessGroupCollection.default = running
