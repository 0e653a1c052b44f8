"""Checks that a script's own functions do what the flags say. Those of older Megatron releases may not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer._features import is_latent, linear_layers
from megatron.core.transformer.attention import SelfAttention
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


def require_the_configs_layers(model: nn.Module) -> None:
    """Refuse a `GPTModel` whose spec gave every layer the usual parts, where its config asks for others."""
    if isinstance(model, GPTModel) and (flag := next(_flags_passed_over(model), None)):
        raise UserError(
            f"The script builds its layers from a spec that ignores {flag}. Build them from "
            "get_gpt_decoder_block_spec(config), or use `megatron pretrain` or `megatron evaluate`."
        )


def _flags_passed_over(model: GPTModel) -> Iterator[str]:
    config = model.config
    first = get_transformer_layer_offset(config, model.vp_stage)
    kinds = list(zip(config.moe_layer_pattern, linear_layers(config), strict=True))[first:]
    for layer, (is_moe, is_linear) in zip(model.decoder.layers, kinds, strict=False):
        if type(getattr(layer, "mlp", None)) is MoELayer and not is_moe:
            yield "--moe-layer-freq"
        if type(getattr(layer, "self_attention", None)) is SelfAttention:
            if is_linear:
                yield "--experimental-attention-variant"
            if is_latent(config):
                yield "--multi-latent-attention"


def watch_masks(args: Args, model: Sequence[nn.Module]) -> None:
    """Megatron's `get_batch` gives the middle of a pipeline no batch, and so no mask."""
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


def checked_datasets(args: Args, provider: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make `provider` refuse a `GPTDataset` that was not told of a switch."""

    def datasets(sizes: Any) -> Any:
        train, valid, test = provider(sizes)
        for member in streams.members(train):
            for name, field in _OF_THE_DATASET.items() if type(member) is GPTDataset else ():
                if getattr(args, name) and not getattr(member.config, field):
                    raise UserError(
                        f"The script's dataset ignores {flag_of(name)}. Give its GPTDatasetConfig "
                        f"{field}=True, or drop the flag."
                    )
        return train, valid, test

    return datasets


def require_usual_embedding_ranks(args: Args, get_embedding_ranks: Callable[[list[int]], Any]) -> None:
    """Only the two ends of a pipeline can share the embedding."""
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
        """Megatron up to 0.12 sums the loss and the count over the ranks. Some then scale it back."""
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
