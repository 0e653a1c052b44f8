"""Transformer Engine's names for norms: their parameters belong to the linear layer that follows."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import StoredTensors
from megatron.core.transformer._megatron_names import IN_A_LAYER, rename_keys
from megatron.core.transformer._norm import Norm

_PREFIX = "layer_norm_"


class HostedNorm(Norm):
    """Runs where any norm does, with the `layer_norm_weight` and `layer_norm_bias` of its `host`."""

    host: Any

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.host.layer_norm_weight

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.host.layer_norm_bias

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if isinstance(destination, StoredTensors):  # A norm precedes its host, so this name is the one kept.
            destination[prefix + "weight"] = self.weight
            if self.bias is not None:
                destination[prefix + "bias"] = self.bias


class HostedNorms:
    """Hands the parameters of each of the layer's norms to its linear layer, if it has one of those."""

    def __init__(self, layer: nn.Module) -> None:
        self._norms: dict[str, HostedNorm] = {}
        """By the beginning of their parameters' names."""
        parts = dict(layer.named_modules())
        for theirs in IN_A_LAYER:
            norm, host = map(parts.get, _paths(theirs))
            if host is not None and type(norm) is Norm and not hasattr(host, _PREFIX + "weight"):
                self._norms[theirs] = _hand_over(norm, host)

    def rename_for_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        rename_keys(state_dict, prefix, {IN_A_LAYER[theirs]: theirs for theirs in self._norms})

    def require_in(self, layer: nn.Module) -> None:
        """Refuse a norm that has lost its host, or the reverse: a weight would go untrained or unread."""
        for theirs, norm in self._norms.items():
            at_norm, at_host = attrgetter(*_paths(theirs))(layer)
            if norm not in at_norm.modules() or norm.host not in at_host.modules():  # Wrapping them is fine.
                raise UserError(
                    f"{theirs}weight is the weight of {_paths(theirs)[0]}, and one of the two modules "
                    "was replaced after the layer was built. Replace it in the spec, or use the local spec."
                )


def _paths(theirs: str) -> tuple[str, str]:
    """Give those of the norm and of its host, in the layer."""
    return IN_A_LAYER[theirs].removesuffix("."), theirs.removesuffix("." + _PREFIX)


def _hand_over(norm: Any, host: nn.Module) -> HostedNorm:
    for name in ("weight", "bias"):
        host.register_parameter(_PREFIX + name, getattr(norm, name))
        delattr(norm, name)
    vars(norm)["host"] = host  # Not as a child.
    norm.__class__ = HostedNorm
    return norm
