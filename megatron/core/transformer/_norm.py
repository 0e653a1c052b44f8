"""The config's LayerNorm or RMSNorm."""

import torch
from torch import Tensor, nn

from megatron.core._base.sharded_module import ShardedModule, runs_only
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels.norm import NormWeights, add_and_normalize, normalize
from megatron.core._parallel import comm, transfers
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer.transformer_config import TransformerConfig


class Norm(ShardedModule):
    """Applies the config's norm. With `per_head`, each tensor-parallel rank sees only its own heads."""

    def __init__(
        self, config: TransformerConfig, hidden_size: int, eps: float, per_head: bool = False
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        partial_over = ("tp",) if per_head or config.sequence_parallel else ()
        sharding = Sharding((hidden_size,), partial_over=partial_over)
        self.weight = add_parameter(self, "weight", sharding, 0.0 if self.zero_centered else 1.0, config)
        is_layer_norm = config.normalization == "LayerNorm"
        self.bias = add_parameter(self, "bias", sharding, 0.0, config) if is_layer_norm else None
        self.kernel = _kernel_cases.choose(config, _kernel_cases.norm(config, hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return normalize(x, self._weights(), self.kernel.name_for(self.weight))

    def after_adding(self, stream: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `stream + branch` and its norm, in one pass where there is a kernel for that."""
        return add_and_normalize(stream, branch, self._weights(), self.kernel.name_for(self.weight))

    def _weights(self) -> NormWeights:
        return NormWeights(self.weight, self.bias, self.eps, self.zero_centered)


class HeadRMSNorm(Norm):
    """Applies an RMSNorm with a plain gain to each head, whatever the config says of the other norms."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(config.with_plain_rms_norms(), hidden_size, eps, per_head=True)


def add_then_normalize(
    norm: nn.Module, stream: Tensor, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the residual stream with `branch` added, and its norm. A replaced or hooked norm is called."""
    if isinstance(norm, Norm) and runs_only(norm, Norm.forward):
        return norm.after_adding(stream, branch)
    stream = stream if branch is None else stream + branch
    return stream, norm(stream)


class FullWidthNorm(Norm):
    """Applies one norm over all `heads`, of which each rank of `group` has an equal run, or shares one."""

    def __init__(self, config: TransformerConfig, heads: int, group: comm.Group) -> None:
        super().__init__(config, heads * config.kv_channels, config.layernorm_epsilon, per_head=True)
        self._group = group
        self._first_channel = comm.rank(group) * heads // comm.size(group) * config.kv_channels

    def forward(self, x: Tensor) -> Tensor:
        """Turn [s, b, this rank's heads, d] into the same."""
        if comm.size(self._group) == 1:
            return super().forward(x.flatten(2)).view(x.shape)
        own = slice(self._first_channel, self._first_channel + x.shape[2] * x.shape[3])
        wide = x.flatten(2).to(torch.promote_types(x.dtype, torch.float32))
        if self.bias is not None:
            wide = wide - self._mean(wide)
        gain = self.weight[own] + int(self.zero_centered)
        normed = wide * (self._mean(wide.square()) + self.eps).rsqrt() * gain
        if self.bias is not None:
            normed = normed + self.bias[own]
        return normed.to(self.weight.dtype).view(x.shape)

    def _mean(self, x: Tensor) -> Tensor:
        total = transfers.total(x.mean(-1, keepdim=True), self._group)
        return transfers.share(total, self._group) / comm.size(self._group)
