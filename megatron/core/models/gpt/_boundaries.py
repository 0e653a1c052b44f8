"""Where a batch's packed sequences and documents end, and whether a model's layers keep them apart."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm, packing
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._parallel.packing import Boundaries
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention


def of_packed_sequences(
    packed: PackedSeqParams | None, length: int, cp: comm.Group, device: torch.device
) -> Boundaries | None:
    """Describe rows of which this rank has `length` tokens, or return None if each is one sequence."""
    cuts = packed.cuts(length * comm.size(cp)) if packed else ()
    if len(cuts) <= 2:
        return None
    return packing.of_sequences(cuts, comm.size(cp), comm.rank(cp), device)


def of_documents(
    mask: DocumentMask, layers: Iterable[nn.Module], length: int, batch_size: int, cp: comm.Group
) -> Boundaries | None:
    """Return the boundaries of a mask's documents, if every layer can take them instead of the mask."""
    if len(mask) not in (1, batch_size) or mask.shape[2] != length:
        return None
    return mask.boundaries(cp) if all(map(_reads_boundaries, layers)) else None


def await_our_attention(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Before a pass without a mask, list the layers with attention of the user's own, and watch them."""
    watched = []
    for layer in layers:
        if _reads_boundaries(layer) or any(isinstance(part, GatedDeltaNet) for part in layer.modules()):
            continue
        for core in _cores(layer):
            core.is_awaited = True
        watched.append(layer)
    return watched


def require_our_attention(watched: Iterable[nn.Module]) -> None:
    """After that pass, refuse a layer that never ran the one attention that knows of packed sequences."""
    for layer in watched:
        if all(core.is_awaited for core in _cores(layer)):
            raise UserError(
                f"The attention of {type(layer).__name__} never calls DotProductAttention.forward, so its "
                "tokens would see across the sequences of packed_seq_params. Call that, or give an "
                "attention_mask that keeps them apart in place of packed_seq_params."
            )


def _cores(layer: nn.Module) -> list[DotProductAttention]:
    return [part for part in layer.modules() if isinstance(part, DotProductAttention)]


def _reads_boundaries(layer: nn.Module) -> bool:
    """Say whether the layer's attention is sure to keep documents apart without a mask, being all ours."""
    attention: Any = getattr(layer, "self_attention", None)
    if type(attention) is GatedDeltaNet:
        return True
    is_ours = type(attention) in (SelfAttention, MLASelfAttention)
    return is_ours and type(attention.core_attention) is DotProductAttention
