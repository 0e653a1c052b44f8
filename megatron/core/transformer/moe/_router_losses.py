"""The balancing losses and the z-loss of one router, over the whole micro-batch."""

from torch import Tensor

from megatron.core._kernels.router import Z_LOSS, Sums, balance_slope, losses_and_slopes
from megatron.core._parallel import comm, transfers
from megatron.core._step import microbatches
from megatron.core._step.microbatches import Replayable
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._features import as_list
from megatron.core.transformer._settings.moe_rules import AUX_LOSS_NAMES
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.transformer_config import TransformerConfig

LOSS_NAMES = (*AUX_LOSS_NAMES.values(), Z_LOSS)
"""The built-in losses, by their names in the log."""
_GLOBAL_BALANCE = AUX_LOSS_NAMES["global_aux_loss"]


def loss_coefficients(config: TransformerConfig) -> dict[str, float]:
    """Return the coefficient of each built-in loss that is in use, by its name in the log."""
    pairs = zip(
        as_list(config.moe_router_load_balancing_type), as_list(config.moe_aux_loss_coeff), strict=True
    )
    coefficients = {AUX_LOSS_NAMES[kind]: coeff for kind, coeff in pairs if kind in AUX_LOSS_NAMES}
    coefficients[Z_LOSS] = config.moe_z_loss_coeff
    return {name: coefficient for name, coefficient in coefficients.items() if coefficient}


class RouterLosses:
    """Computes the built-in losses, and keeps the step's counts for the global one."""

    def __init__(self, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        self._config, self._groups = config, groups
        self._step_counts: Replayable[Tensor | float] = Replayable(0.0)

    def end_step(self) -> None:
        self._step_counts.latest = 0.0

    def __call__(self, weights: Tensor, sums: Tensor, kernel: str) -> tuple[Tensor, dict[str, Tensor]]:
        """Return `weights`, carrying the losses' gradient, and each loss without its coefficient.

        `sums` are those of this rank's tokens, and take one all-reduce on `tp_cp`. Every rank gets the whole
        values, and the gradient of its own tokens.
        """
        config, coefficients = self._config, loss_coefficients(self._config)
        sums = transfers.total(sums, self._groups.tp_cp)
        losses, slopes = losses_and_slopes(sums, config.moe_router_topk, coefficients, kernel)
        if _GLOBAL_BALANCE in coefficients:
            given = Sums.of(sums.detach())
            slope = self._global_slope(given.counts.sum(0))
            losses[_GLOBAL_BALANCE] = (slope * given.probs).sum()
            Sums.of(slopes).probs.add_(slope, alpha=coefficients[_GLOBAL_BALANCE])
        if config.calculate_per_token_loss:
            slopes = slopes * (Sums.of(sums.detach()).lengths.sum() * microbatches.current().loss_share)
        weights = MoEAuxLossAutoScaler.apply(weights, sums, slopes)
        return weights, {name: losses[name] for name in coefficients}

    def _global_slope(self, counts: Tensor) -> Tensor:
        """Weigh against all data-parallel ranks' load in the step so far. The mean over them is the loss."""
        dp, topk = self._groups.dp, self._config.moe_router_topk
        counts = comm.all_reduce(counts, dp)
        so_far = self._step_counts.advance(lambda earlier: earlier + counts)
        assert isinstance(so_far, Tensor)
        usual_counts = so_far * counts.sum() / so_far.sum().clamp(min=1)
        tokens = (counts.sum() / topk).clamp(min=1)
        return balance_slope(usual_counts, tokens, topk) * comm.size(dp)
