"""Routers as a user would write them, for `--moe-router-class support.own_routers:NAME`."""

import torch

from megatron.core._step import microbatches
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction


def flag(name):
    return f"--moe-router-class support.own_routers:{name}"


class Threshold(TopKRouter):
    """The manual's."""

    def __init__(self, config, **place):
        super().__init__(config, **place)
        self.temperature = torch.nn.Parameter(torch.ones(config.num_moe_experts))

    def choose(self, logits):
        probs = (logits / self.temperature).softmax(-1)
        self.add_loss("sharpness", -probs.square().sum(-1), coefficient=0.01)
        experts = self.replayed(probs.topk(self.topk).indices)
        return experts, probs.gather(1, experts)


class Everything(TopKRouter):
    """It has random parameters and buffers, and a token's choice depends on the tokens before it."""

    coefficient = 0.7

    def __init__(self, config, **place):
        super().__init__(config, **place)
        experts = config.num_moe_experts
        self.inner = torch.nn.Linear(config.hidden_size, config.hidden_size)
        self.mix = torch.nn.Linear(experts, experts)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("offset", 0.1 * torch.randn(experts))

    def gating(self, input):
        return super().gating(input + self.inner(input).tanh())

    def choose(self, logits):
        whole = self.all_tokens(logits)
        earlier = self.own_tokens(whole.roll(3, 0))
        probs = (self.mix(logits) + self.gain * earlier + self.offset).softmax(-1)
        self.add_loss("purity_loss", probs.square().sum(-1), coefficient=self.coefficient)
        self.add_metric("confidence", probs.amax(-1))
        weights, experts = probs.topk(self.topk)
        return experts, weights


class Replaying(TopKRouter):
    """It replays made-up experts, which follow from a token's place in its micro-batch."""

    def gating(self, input):
        if self.router_replay is not None and not microbatches.is_recomputing():
            tokens = len(self.all_tokens(input.detach().flatten(0, 1)))
            seed = 1000 * microbatches.current().first_sample + self.layer_number
            draws = torch.rand(tokens, self.num_experts, generator=torch.Generator().manual_seed(seed))
            self.router_replay.set_target_indices(
                self.own_tokens(draws.to(input.device)).argsort()[:, : self.topk]
            )
            self.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        return super().gating(input)


class Sparse(TopKRouter):
    """Each name comes from only some layers, micro-batches or data-parallel ranks."""

    def choose(self, logits):
        sample = microbatches.current().first_sample
        if self.layer_number == 1:
            self.add_metric("first layer", logits.new_tensor(7.0))
        elif sample % 4 == 2:
            self.add_metric("some samples", logits.new_full((len(logits),), sample))
        return super().choose(logits)


class Colliding(TopKRouter):
    def choose(self, logits):
        self.add_metric("grad norm", logits.norm())
        return super().choose(logits)


class WrongLater(TopKRouter):
    """On the last rank, from the third step of four samples."""

    def choose(self, logits):
        experts, weights = super().choose(logits)
        is_last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if is_last_rank and microbatches.current().first_sample >= 8:
            experts = experts + self.num_experts
        return experts, weights


class Lopsided(TopKRouter):
    """The first experts get most tokens, and the last two get none."""

    def choose(self, logits):
        places = torch.arange(self.num_experts, device=logits.device)
        bias = torch.where(places < self.num_experts - 2, -0.5 * (places + 1.0).log(), -100)
        standardised = logits / (logits.detach().std(-1, keepdim=True) + 1e-6)
        return super().choose(standardised + bias)
