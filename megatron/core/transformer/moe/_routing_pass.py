"""One forward pass of a router: its tokens, and the losses and metrics that the user's code adds."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm, transfers
from megatron.core._step import microbatches
from megatron.core.transformer.moe._choice_checks import Guard, describe
from megatron.core.transformer.moe._router_losses import LOSS_NAMES
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

SINKHORN_METRICS = "sinkhorn_rounds", "sinkhorn_residual"


class _Added(NamedTuple):
    values: Tensor
    """[T]."""
    coefficient: Tensor | float | None
    """None for a metric."""


class RoutingPass:
    """A pass over `tokens` [s, b, channels], by a router of the class called `owner`."""

    def __init__(self, owner: str, tokens: Tensor, padding_mask: Tensor | None) -> None:
        self._owner = owner
        self._padding_mask: Tensor | None = None
        self.padding: Tensor | None = None
        """[T], True for padding."""
        self.see(tokens, padding_mask)
        self.is_balanced = False
        """Whether the balancing losses, the capacity and the expert bias have seen the choices."""
        self.has_balanced_choice = False
        """Whether Sinkhorn or quantile balancing has run."""
        self.replayed: Tensor | None = None
        """[T, k]: the experts that router replay prescribes."""
        self.has_replayed = False
        """Whether `choose` has asked for them."""
        self.losses: dict[str, Tensor] = {}
        self.metrics: dict[str, Tensor] = {}
        self.added: dict[str, _Added] = {}
        """What `settle` has yet to average."""

    def see(self, tokens: Tensor, padding_mask: Tensor | None) -> None:
        """Take the tokens and the mask that an inner call was given, which an override may have changed."""
        self._tokens = tokens
        if padding_mask is not None and padding_mask is not self._padding_mask:
            self._padding_mask = padding_mask
            self.padding = padding_mask.flatten().bool().contiguous()
        self.batch_size = tokens.shape[1] if tokens.ndim > 2 else 1

    def replayed_for(self, experts: Tensor) -> Tensor:
        """Return the prescribed experts in place of a router's own `experts`, if there are any."""
        if self.replayed is None:
            return experts
        if experts.shape != self.replayed.shape:
            raise UserError(
                f"{self._owner}.choose asks to replay {describe(experts)}, but the experts of this rank's "
                f"tokens have the shape {list(self.replayed.shape)}; pick them with own_tokens first."
            )
        self.has_replayed = True
        return self.replayed

    def require_replayed(self, experts: Tensor) -> None:
        """Raise unless a user's `choose` has returned the prescribed experts, in any order."""
        if self.replayed is None:
            return
        if not self.has_replayed or not torch.equal(experts.sort().values, self.replayed.sort().values):
            raise UserError(
                f"{self._owner}.choose does not follow router replay. Once it has chosen, let it take "
                "`experts = self.replayed(experts)`, and return those with their weights."
            )

    def add_loss(self, name: str, values: Tensor, coefficient: Tensor | float) -> None:
        """Check a loss and keep it for `settle`."""
        call = f"{self._owner}.add_loss({name!r})"
        self._check_name(call, name)
        values = self._for_each_token(call, values)
        if not values.is_floating_point():
            raise UserError(f"{call} got values of {values.dtype}; a loss must be floating point.")
        if isinstance(coefficient, Tensor):
            is_number = coefficient.ndim == 0
        else:
            is_number = isinstance(coefficient, Real) and -math.inf < float(coefficient) < math.inf
        if not is_number:
            raise UserError(f"{call} got the coefficient {coefficient!r}; it must be one finite number.")
        self.added[name] = _Added(values, coefficient)

    def add_metric(self, name: str, values: Tensor | float) -> None:
        """Check a metric and keep it for `settle`. A single value stands for that of every token."""
        call = f"{self._owner}.add_metric({name!r})"
        self._check_name(call, name)
        if isinstance(values, int | float):
            values = torch.full((), float(values), device=self._tokens.device)
        if isinstance(values, Tensor) and values.ndim == 0:
            values = values.expand(self._tokens.shape[:-1])
        self.added[name] = _Added(self._for_each_token(call, values).detach(), None)

    def _check_name(self, call: str, name: str) -> None:
        is_text = isinstance(name, str) and name != "" and name == name.strip() and name.isprintable()
        if not is_text or "|" in name or ":" in name:
            raise UserError(f"{call} needs a name for the log: one line of text, without | or :.")
        if name in LOSS_NAMES or name in SINKHORN_METRICS:
            raise UserError(f"{call} takes the name of a built-in field of the log; choose another.")
        if name in self.added or name in self.losses or name in self.metrics:
            raise UserError(f"{call} uses a name twice in one pass; give each loss and metric its own.")

    def _for_each_token(self, call: str, values: Tensor) -> Tensor:
        places, device = self._tokens.shape[:-1], self._tokens.device
        count = math.prod(places)
        if not isinstance(values, Tensor) or not (values.shape == (count,) or values.shape == places):
            raise UserError(
                f"{call} got {describe(values)}; it needs a tensor with one value for each token, here of "
                f"shape [{count}]. Expand a value of the whole micro-batch to that shape."
            )
        if values.device != device:
            raise UserError(f"{call} got values on {values.device}; they must be on {device}.")
        return values.flatten()

    def settle(self, weights: Tensor, group: comm.Group, guard: Guard, per_token_loss: bool) -> Tensor:
        """Average what was added over the real tokens of `group`, in one all-reduce.

        The means go to `losses` and `metrics`. The result is `weights`, carrying the losses' gradient.
        """
        added, self.added = self.added, {}
        names = sorted(added)
        dtype = torch.promote_types(weights.dtype, torch.float32)
        rows = [added[name].values.to(dtype) for name in names]
        by_token = torch.stack([*rows, torch.ones_like(rows[0])])
        if self.padding is not None:
            by_token = by_token.masked_fill(self.padding, 0)
        own_sums = by_token.sum(1)
        sums = transfers.total(own_sums, group)
        count = sums[-1].detach().clamp(min=1)
        terms, own_losses = [], []
        for name, (_, coefficient) in added.items():
            row = names.index(name)
            if coefficient is None:
                self.metrics[name] = sums[row].detach() / count
            else:
                self.losses[name] = sums[row].detach() / count
                terms.append(coefficient * sums[row])
                own_losses.append(coefficient * own_sums[row])
        if not terms:
            return weights
        is_broken = ~torch.stack(own_losses).isfinite().all()
        weights = guard.watch(weights, is_broken[None], is_to_blame=self._tokens.isfinite().all())
        slope = torch.full_like(count, microbatches.current().loss_share) if per_token_loss else 1 / count
        return MoEAuxLossAutoScaler.apply(weights, torch.stack(terms).sum(), slope)
