"""Checks that a script's own functions do what the flags say. Those of older Megatron releases may not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training._data import streams
from megatron.training._flags.args import Args
from megatron.training._flags.validation import flag_of

_OF_THE_DATASET = {
    "eod_mask_loss": "eod_mask_loss",
    "reset_position_ids": "reset_position_ids",
    "reset_attention_mask": "reset_attention_mask",
    "dataloader_inter_document_masking": "inter_document_masking",
}
"""Switches, and the field of `GPTDatasetConfig` that each is for."""


def require_the_dense_layers(model: nn.Module) -> None:
    """Refuse a `GPTModel` whose spec gave experts to a layer that its config leaves dense."""
    if not isinstance(model, GPTModel):
        return
    first = get_transformer_layer_offset(model.config, model.vp_stage)
    for layer, is_moe in zip(model.decoder.layers, model.config.moe_layer_pattern[first:], strict=False):
        if type(getattr(layer, "mlp", None)) is MoELayer and not is_moe:
            raise UserError(
                "The script builds its layers from a spec that ignores --moe-layer-freq. Build them from "
                "get_gpt_decoder_block_spec(config), or drop the flag."
            )


def watch_masks(args: Args, model: Sequence[nn.Module]) -> None:
    """Refuse a pass without the mask that the flags need.

    Megatron's `get_batch` gives the middle of a pipeline no batch, and so no mask.
    """
    asked = [
        name for name in ("reset_attention_mask", "dataloader_inter_document_masking") if getattr(args, name)
    ]

    def require_a_mask(module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        masks = [*positional[2:3], keywords.get("attention_mask"), keywords.get("packed_seq_params")]
        if all(mask is None for mask in masks):
            raise UserError(
                f"The script gives a pipeline stage no attention_mask, so {flag_of(asked[0])} would not hold "
                "there. Give every stage its batch, or use this library's pretrain_gpt.py."
            )

    for module in (module for chunk in model for module in chunk.modules()):
        if asked and isinstance(module, GPTModel):
            module.register_forward_pre_hook(require_a_mask, with_kwargs=True)


def watch_learned_positions(model: nn.Module) -> None:
    """Refuse learned positions that count the padding.

    A harness may pad on the left and count positions through the padding, which only rope allows.
    """

    def require_a_start_at_0(
        module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
        if mask is None or positions is None or mask.shape[2] != mask.shape[3]:
            return
        is_padding = mask[:, 0].diagonal(dim1=1, dim2=2)
        follows_padding = is_padding[:, :-1] & ~is_padding[:, 1:]
        if (follows_padding & (positions[:, 1:] != 0)).any():
            raise UserError(
                "The position_ids count the padding on the left, which changes the results of a model with "
                "learned positions. Count from each row's first token, or give micro_batch_size=1."
            )

    if isinstance(model, GPTModel) and model.position_embedding_type == "learned_absolute":
        model.register_forward_pre_hook(require_a_start_at_0, with_kwargs=True)


def checked_datasets(args: Args, provider: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make `provider` refuse a `GPTDataset` that was not told of a switch."""

    def datasets(sizes: Any) -> Any:
        train, valid, test = provider(sizes)
        for member in streams.members(train):
            if type(member) is not GPTDataset:
                continue
            for name, field in _OF_THE_DATASET.items():
                if getattr(args, name) and not getattr(member.config, field):
                    raise UserError(
                        f"The script's dataset ignores {flag_of(name)}. Give its GPTDatasetConfig "
                        f"{field}=True, or drop the flag."
                    )
        return train, valid, test

    return datasets


def require_usual_embedding_ranks(args: Args, get_embedding_ranks: Callable[[list[int]], Any]) -> None:
    """Refuse other ranks than the two ends of the pipeline, as only those can share the embedding."""
    stages = comm.members(parallel_state.default_groups().pp)
    is_shared = args.mtp_num_layers or not args.untie_embeddings_and_output_weights
    ends, given = {stages[0], stages[-1]}, set(get_embedding_ranks(stages))
    if given != ends and (is_shared or given != {stages[0]}):
        raise UserError(
            f"get_embedding_ranks gives {sorted(given)}, but the embedding is on the first and last stage, "
            f"{sorted(ends)}. Leave it out."
        )


class LossOfOwnTokens:
    """Wraps a step under context parallelism, and refuses a loss that would be divided by it twice."""

    def __init__(self, forward_step: Callable[..., Any]) -> None:
        self._forward_step = forward_step
        self._is_checked = False

    def __call__(self, batches: Any, model: Any) -> Any:
        output, loss_func = self._forward_step(batches, model)

        def checked_loss(output: Tensor) -> Any:
            result = loss_func(output)
            if isinstance(result, tuple) and len(result) == 3 and torch.is_grad_enabled():
                self._check(result[0], output)
            return result

        return output, loss_func if self._is_checked else checked_loss

    def _check(self, loss: Tensor, output: Tensor) -> None:
        """Refuse a loss that is already summed.

        Megatron up to 0.12 sums the loss and the count over the ranks. Some then scale it back.
        """
        cp = parallel_state.default_groups().cp
        losses = set(comm.all_gather_objects(float(loss.detach()), cp))
        self._is_checked = losses != {0}
        if len(losses) > 1 or not self._is_checked:
            return
        (weights,) = torch.autograd.grad(loss, output, retain_graph=True)
        if max(comm.all_gather_objects(float(weights.max()), cp)) != comm.size(cp):
            raise UserError(
                "The script's loss is already summed over the context-parallel ranks, so its gradient would "
                f"be {comm.size(cp)} times too small. Return the sum and the count of this rank's tokens, as "
                "Megatron does from 0.13, or drop --context-parallel-size."
            )
