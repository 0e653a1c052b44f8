"""QK-clip: each head's largest logit in a step, and the factors that bring it back to the threshold.

`finalize_model_grads` calls `end_step`. After a step that it takes, the optimizer asks each attention for its
`row_factors`. Nothing is read on the host.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from megatron.core._base import hardware
from megatron.core._parallel import comm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig


class LargestLogits(MegatronModule):
    """Its tensors are no buffers, which a cast of the model would round. A logit below 0 counts as 0."""

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        super().__init__(config, pg_collection)
        heads, device = config.num_attention_heads, hardware.for_new_weights(config.use_cpu_initialization)
        self.so_far = torch.zeros(heads // comm.size(pg_collection.tp), dtype=torch.float64, device=device)
        """For this rank's heads and tokens. The attention kernels raise it."""
        self.of_last_step = self.so_far.new_zeros(heads)
        """For all heads, over the global batch."""
        speaks = comm.rank(pg_collection.tp_dp_cp) == 0 and not self.so_far.is_meta
        if speaks and (caveat := _caveat(config)):
            warnings.warn(caveat, stacklevel=1)

    def end_step(self) -> None:
        comm.all_reduce(self.so_far, self.pg_collection.dp_cp, "max")
        self.of_last_step.copy_(comm.all_gather(self.so_far, self.pg_collection.tp).flatten())
        self.so_far.zero_()

    def shrinkage(self, groups: int) -> Tensor:
        """Return min(1, threshold / the largest logit) for each of `groups` equal runs of heads."""
        largest, threshold = self.of_last_step.view(groups, -1).amax(1), self.config.qk_clip_threshold
        return torch.where(largest.isfinite() & (largest > threshold), threshold / largest, 1.0)

    def own_rows(self, weight: Tensor, runs: Sequence[tuple[Tensor, int]]) -> Tensor:
        """Give a factor to each row that this rank holds of a column-parallel weight.

        Every group of the whole weight has these `runs`: each is a factor for each group, and its rows.
        """
        factors = torch.cat([factor[:, None].expand(-1, rows) for factor, rows in runs], dim=1)
        return factors.view(-1, len(weight))[comm.rank(self.pg_collection.tp)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self.so_far).device
        if device != self.so_far.device:
            self.so_far = torch.zeros_like(self.so_far, device=device)
            self.of_last_step = torch.zeros_like(self.of_last_step, device=device)
        return super()._apply(fn, recurse)


def largest_logits_in(chunks: Iterable[nn.Module]) -> list[LargestLogits]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, LargestLogits)]


def _caveat(config: TransformerConfig) -> str | None:
    """Say where the clip does less than its name promises."""
    if not config.qk_clip or config.multi_latent_attention:
        return None
    if config.qk_layernorm or config.qk_layernorm_full_width:
        return (
            "--qk-clip shrinks the query and key weights, but --qk-layernorm or its full-width form undoes "
            "that; drop one of them."
        )
    if config.add_bias_linear or config.add_qkv_bias:
        return (
            "As in Megatron, --qk-clip leaves the query and key biases alone, so logits can stay above "
            "--qk-clip-threshold."
        )
    return None
