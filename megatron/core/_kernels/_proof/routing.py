"""The cases of the router and of the all-to-all dispatcher."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, normal, widened
from megatron.core._kernels.dispatch import ExpertRanks, Message, new_route
from megatron.core._kernels.router import FUSED_SCORES, LOSSES, Rule, Sums, losses_and_slopes, route

_MOST_EXPERTS = 1024
_NUDGE = 1e-4


@dataclass(frozen=True, kw_only=True)
class _RoutingCase(Case):
    flag = "--router-kernel"

    topk: int
    router_dtype: str | None
    """The value of --moe-router-dtype."""

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("torch",) if device.type == "cpu" else ("triton", "torch")

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel == "triton" and self.router_dtype == "fp64":
            return "it does not compute in fp64"
        return super().unsuitable(kernel, device)


@dataclass(frozen=True, kw_only=True)
class RouterCase(_RoutingCase):
    operation = "router"

    experts: int
    score: str
    pre_softmax: bool
    factor: float
    groups: int
    chosen_groups: int
    scored_per_group: int
    has_bias: bool

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel == "triton" and self.score not in FUSED_SCORES:
            return f"it knows only the score functions {' and '.join(FUSED_SCORES)}"
        if kernel == "triton" and self.experts > _MOST_EXPERTS:
            return f"it takes at most {_MOST_EXPERTS} experts"
        return super().unsuitable(kernel, device)

    @property
    def rule(self) -> Rule:
        return Rule._make(getattr(self, name) for name in Rule._fields)

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        bias = 0.1 * normal((self.experts,), device, torch.float32, 0) if self.has_bias else None
        for name, length, batch, is_padded, losses in (
            ("a micro-batch", workload.tokens, 1, False, list(LOSSES)),
            ("padded sequences", 131, 3, True, list(LOSSES)),
            ("evaluation", 131, 1, False, []),
        ):
            logits = self._logits(length * batch, bias, device).view(length, batch, self.experts)
            padding = normal((length * batch,), device, torch.float32, 2) > 0.5 if is_padded else None
            # Drawn in the first run and kept, since a CUDA graph cannot draw from a generator of its own.
            run_on = partial(self._run, cache(normal), bias, padding, losses)
            expected = partial(run_on, widened(logits), "torch")
            yield Trial(name, partial(run_on, logits), expected, inputs=[logits])

    def _logits(self, tokens: int, bias: Tensor | None, device: torch.device) -> Tensor:
        """Draw logits that leave no choice to the last bit of an exponential, or to a rule for ties.

        The best logits lie far apart, so that even among many experts 16 bits tell them apart.
        """
        dtype = torch.float32 if self.router_dtype == "fp32" else self.dtype
        quantiles = (torch.arange(self.experts, device=device) + 0.5) / self.experts
        shuffles = normal((tokens, self.experts), device, torch.float32, 1).argsort(1)
        noise = normal((tokens, self.experts), device, torch.float32, 3)
        logits = (-quantiles[shuffles].log() - 2 + noise / self.experts).to(dtype)

        def chosen(nudge: float) -> Tensor:
            nudged = (widened(logits) + nudge * noise)[:, None]
            plain = nudged[:, 0].topk(self.topk).indices
            return torch.cat([route(nudged, bias, None, self.rule, [], "torch")[0], plain], dim=1)

        is_clear = (chosen(_NUDGE) == chosen(-_NUDGE)).all(1)
        return torch.where(is_clear[:, None], logits, logits[is_clear.int().argmax()])

    @torch.enable_grad()
    def _run(
        self,
        draw: Callable[..., Tensor],
        bias: Tensor | None,
        padding: Tensor | None,
        losses: list[str],
        logits: Tensor,
        kernel: str,
    ) -> Results:
        logits = logits.detach().requires_grad_()
        experts, weights, sums = route(logits, bias, padding, self.rule, losses, kernel)
        places = torch.arange(self.experts, device=logits.device)
        results = {"choices": (experts[:, :, None] == places).float(), "weights": weights.detach()}
        d_weights = draw(weights.shape, weights.device, weights.dtype, 4)
        (results["gradient of the weights"],) = torch.autograd.grad(weights, logits, d_weights, True)
        if sums is None:
            return results
        results |= {f"sums of {name}": part for name, part in Sums.of(sums.detach())._asdict().items()}
        for name in losses:
            values, slopes = losses_and_slopes(sums, self.topk, {name: 0.5}, kernel)
            results |= {name: values[name], f"slopes of {name}": slopes}
        # Under even load the balancing loss has next to no gradient, so these slopes are made up.
        for name in ("probs", "z"):
            slopes = torch.zeros_like(sums)
            part = getattr(Sums.of(slopes), name)
            part.copy_(draw(part.shape, part.device, part.dtype, 5))
            (results[f"gradient of {name}"],) = torch.autograd.grad(sums, logits, slopes, True)
        return results


@dataclass(frozen=True, kw_only=True)
class DispatchCase(_RoutingCase):
    """One rank's side of the all-to-alls, with its own message standing for the one that it receives."""

    operation = "dispatch"

    hidden: int
    local_experts: int
    owners: int
    sharers: int
    ranks_per_node: int = 1
    """Above 1 if the rows make two hops."""

    def _hops(self) -> Iterator[tuple[ExpertRanks, int]]:
        """List each hop's ranks, and how many of the experts that its rows choose lie before its own."""
        for adjoin in (True, False) if self.sharers > 1 else (True,):
            ranks = ExpertRanks(self.local_experts, self.owners, self.sharers, adjoin)
            yield ranks, 0
            if split := ranks.by_node(self.ranks_per_node):
                of_nodes, of_neighbours = split
                yield of_nodes, 0
                yield of_neighbours, of_nodes.owners // 2 * of_nodes.local_experts

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        experts = self.local_experts * self.owners
        for ranks, earlier in self._hops():
            for name, tokens, skew in (("a micro-batch", workload.tokens, 0), ("skewed choices", 131, 1)):
                merits = normal((tokens, experts), device, torch.float32, 0)
                ids = (merits + skew * torch.arange(experts, device=device)).topk(self.topk).indices
                if skew:
                    ids = ids.masked_fill(normal(ids.shape, device, torch.float32, 1) > 0.5, -1)
                run = partial(self._run, ids - earlier, ranks)
                yield Trial(name, run, partial(run, "torch"))

    def _run(self, ids: Tensor, ranks: ExpertRanks, kernel: str) -> Results:
        """Send whole numbers out and back. Their sums are exact, so the reference needs no wider dtype."""
        device, topk = ids.device, self.topk
        tokens = normal((len(ids), self.hidden), device, self.dtype, 2).round()
        probs = normal(ids.shape, device, torch.float32, 3)
        route = new_route(ids, ranks, kernel)
        counts = route.counts
        route.place(int(counts[:, 0].sum()))
        outward = Message((self.hidden, self.dtype), (topk, torch.float32), (topk, torch.int32))
        message = route.pack_tokens(outward, [tokens, probs, ids])
        rows, weights, local_ids = route.unpack(outward, message, self.local_experts)
        homeward = Message((self.hidden, self.dtype), (topk, torch.float32))
        message = route.pack(homeward, [rows, weights])
        results = {
            "rows": rows,
            "weights": weights,
            "gathered rows": route.gather(tokens),
            "summed rows": route.combine(rows),
            "rows summed in a message": route.combine(message.view(self.dtype))[:, : self.hidden],
            "summed weights": route.combine(homeward.fields(message)[1]),
            # As their last digits, so that an error of one is not small.
            "counts": counts % 7 + counts % 2,
            "expert numbers": local_ids % 7 + local_ids % 2,
        }
        return {name: result.float() for name, result in results.items()}
