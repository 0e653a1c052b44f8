"""Megatron's kinds of model."""

import enum

__all__ = ["ModelType"]


class ModelType(enum.Enum):
    encoder_or_decoder = 1
