"""The maximal update parametrisation (muP), under which a narrow model's learning rate suits a wide one."""

from dataclasses import dataclass
from math import sqrt

from megatron.core._base.options import option
from megatron.core._base.roles import Role
from megatron.core.transformer._settings.sizes import SizeSettings


def _uses_mup(c: "MupSettings") -> bool:
    return c.use_mup


@dataclass(kw_only=True)
class MupSettings(SizeSettings):
    """Model: muP.

    The fields stay as they were given. The properties say what they come to, with muP or without.
    """

    use_mup: bool = option(
        False, "Scale initial weights, logits, attention and learning rates by width.", role=Role.BEHAVIOUR
    )
    mup_base_hidden_size: int | None = option(
        None,
        "The hidden size at which the flags were tuned. Default: --hidden-size.",
        role=Role.BEHAVIOUR,
        when=_uses_mup,
        min=1,
        max=2**18,
        derive=lambda c: c.hidden_size if c.use_mup else None,
    )
    mup_embedding_mult: float = option(
        1.0, "Factor on the embedding's output.", role=Role.BEHAVIOUR, when=_uses_mup, above=0
    )
    mup_output_mult: float = option(
        1.0,
        "Factor on the logits. 1 stands for --mup-base-hidden-size / --hidden-size.",
        role=Role.BEHAVIOUR,
        when=_uses_mup,
        above=0,
    )
    mup_base_head_dim: float | None = option(
        None,
        "The head size at which attention keeps its usual scale. Default: 1.",
        role=Role.BEHAVIOUR,
        when=_uses_mup,
        above=0,
    )
    mup_attn_scale_power: float = option(
        1.0,
        "Attention's logits are divided by the head size to this power.",
        role=Role.BEHAVIOUR,
        when=_uses_mup,
        min=0,
        max=8,
    )

    @property
    def mup_width_mult(self) -> float:
        """Say how many times wider the model is than its base."""
        if not self.use_mup or self.mup_base_hidden_size is None:
            return 1.0
        return self.hidden_size / self.mup_base_hidden_size

    @property
    def embedding_multiplier(self) -> float:
        """Return the factor on the sum of the word and position embeddings."""
        return self.mup_embedding_mult if self.use_mup else 1.0

    @property
    def logit_multiplier(self) -> float:
        """Return the factor on the logits, those of multi-token prediction too."""
        if self.use_mup and self.mup_output_mult != 1:
            return self.mup_output_mult
        return 1 / self.mup_width_mult

    def attention_scale(self, head_size: int) -> float:
        """Return the factor on the product of a query and a key of this many channels."""
        if not self.use_mup:
            return head_size**-0.5
        return sqrt(self.mup_base_head_dim or 1) / head_size**self.mup_attn_scale_power
