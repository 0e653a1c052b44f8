"""Megatron's enumerations for transformer layers."""

import enum

from megatron.core.enums import ModelType

__all__ = ["AttnBackend", "AttnMaskType", "LayerType", "ModelType"]


class AttnBackend(enum.Enum):
    flash = 1
    fused = 2
    unfused = 3
    local = 4
    auto = 5


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2
    no_mask = 3
    padding_causal = 4
    arbitrary = 5


class LayerType(enum.Enum):
    embedding = 1
    loss = 2
    encoder = 3
    decoder = 4
    mtp = 5
