"""The balancing losses and the z-loss of one router, over the whole micro-batch."""

import torch
from torch import Tensor

from megatron.core import _comm, _transfers
from megatron.core._microbatch import Replayable
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._config_rules import AUX_LOSS_NAMES, as_list
from megatron.core.transformer.moe.moe_utils import switch_load_balancing_loss_func
from megatron.core.transformer.transformer_config import TransformerConfig


def loss_coefficients(config: TransformerConfig) -> dict[str, float]:
    """The router losses in use, by their names in the log."""
    pairs = zip(
        as_list(config.moe_router_load_balancing_type), as_list(config.moe_aux_loss_coeff), strict=True
    )
    coefficients = {AUX_LOSS_NAMES[kind]: coeff for kind, coeff in pairs if kind in AUX_LOSS_NAMES}
    return {name: c for name, c in (coefficients | {"z_loss": config.moe_z_loss_coeff}).items() if c}


class RouterLosses:
    def __init__(self, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        self._config, self._groups = config, groups
        self._step_counts: Replayable[Tensor | float] = Replayable(0.0)

    def end_step(self) -> None:
        self._step_counts.latest = 0.0

    def __call__(
        self, logits: Tensor, probs: Tensor, choices: Tensor, padding: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Each loss without its coefficient, and the number of real tokens. One all-reduce on `tp_cp`.

        `logits` and `probs` are [s, b, E], the chosen experts [s, b, k], and `padding` [s, b, 1].
        Every rank gets the whole value, and the gradient of its own tokens.
        """
        names, experts = loss_coefficients(self._config), logits.shape[-1]
        real = logits.new_ones(*logits.shape[:2], 1)
        z = logits.logsumexp(-1, keepdim=True).square() if "z_loss" in names else real
        if padding is not None:
            probs, z, real = (x.masked_fill(padding, 0) for x in (probs, z, real))
        sums = probs.sum(0), _counts(choices, real, experts), z.sum(0), real.sum(0)
        by_sequence = _transfers.total(torch.cat(sums, dim=-1), self._groups.tp_cp)
        prob_sums, z_sums = by_sequence[:, :experts], by_sequence[:, -2]
        counts, lengths = by_sequence.detach()[:, experts:-2], by_sequence.detach()[:, -1]
        tokens = lengths.sum().clamp(min=1)
        formulas = {
            "load_balancing_loss": lambda: self._balance(prob_sums, counts.sum(0), tokens),
            "seq_load_balancing_loss": lambda: (
                self._balance(prob_sums[:, None], counts, lengths.clamp(min=1)).sum()
                / lengths.count_nonzero().clamp(min=1)
            ),
            "global_load_balancing_loss": lambda: self._global_balance(prob_sums, counts.sum(0)),
            "z_loss": lambda: z_sums.sum() / tokens,
        }
        return {name: formulas[name]() for name in names}, lengths.sum()

    def _balance(self, probs: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        return switch_load_balancing_loss_func(
            probs, counts, tokens, self._config.moe_router_topk, probs.shape[-1], 1
        )

    def _global_balance(self, probs: Tensor, counts: Tensor) -> Tensor:
        """Against the load of all data-parallel ranks in the step so far. The mean over them is the loss."""
        dp = self._groups.dp
        counts = _comm.all_reduce(counts, dp)
        so_far = self._step_counts.advance(lambda earlier: earlier + counts)
        assert isinstance(so_far, Tensor)
        usual_counts = so_far * counts.sum() / so_far.sum().clamp(min=1)
        tokens = (counts.sum() / self._config.moe_router_topk).clamp(min=1)
        return self._balance(probs, usual_counts, tokens) * _comm.size(dp)


def _counts(choices: Tensor, real: Tensor, experts: int) -> Tensor:
    """[b, E]: how often the real tokens of each sequence chose each expert. Exact, in any order."""
    places, ones = (x.transpose(0, 1).flatten(1) for x in (choices, real.expand(choices.shape)))
    return real.new_zeros(len(places), experts).scatter_add_(1, places, ones)
