"""QK-clip: each head's largest logit in a step, and the factors that bring it back to the threshold.

`finalize_model_grads` calls `end_step`. Then our optimizer, or `clip_qk` after another, asks each attention
for its `row_factors` and calls `close_logits`. Nothing is read on the host.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatron.core._base import hardware
from megatron.core._base.errors import UserError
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
        self.has_megatron_optimizer = False
        self._is_open = False
        """`end_step` has run, and the optimizer's step has not yet followed."""
        self._version_in_step: tuple[int, int] | None = None
        """A weight's identity and version, from a step's first training pass until `close_logits`."""
        speaks = comm.rank(pg_collection.tp_dp_cp) == 0 and not self.so_far.is_meta
        if speaks and (caveat := _caveat(config)):
            warnings.warn(caveat, stacklevel=1)

    def end_step(self) -> None:
        """Gather the passes so far. If it runs again before `close_logits`, all of them count."""
        comm.all_reduce(self.so_far, self.pg_collection.dp_cp, "max")
        largest = comm.all_gather(self.so_far, self.pg_collection.tp).flatten()
        self.of_last_step.copy_(largest.maximum(self.of_last_step) if self._is_open else largest)
        self.so_far.zero_()
        self._is_open = True

    def close_logits(self) -> None:
        """Take note that the step has been clipped, or skipped. Later passes belong to the next."""
        self._is_open, self._version_in_step = False, None

    def notice_a_step(self, weight: Tensor) -> None:
        """Before a pass, refuse an update of the attention's `weight` that no clip has followed."""
        if self.has_megatron_optimizer:
            return
        now, earlier = (id(weight), weight._version), self._version_in_step
        if earlier is not None and earlier[0] == now[0] and earlier != now:
            raise UserError(
                "The attention's weights have changed, but qk_clip has not clipped them. After each step of "
                "a torch optimizer, call clip_qk([model]) of megatron.core.optimizer.qk_clip."
            )
        if self.training and torch.is_grad_enabled():
            self._version_in_step = now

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

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._version_in_step = None
        super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._version_in_step = None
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
