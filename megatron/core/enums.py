"""Megatron's kinds of model."""

import enum

__all__ = ["ModelType"]


class ModelType(enum.Enum):
    encoder_or_decoder = 1
    encoder_and_decoder = 2  # Clients compare with it. No such model can be built here.
