"""The base class of experts of your own."""

import torch
from torch import Tensor, nn

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding, Split
from megatron.core._initialization import InitMethod, add_parameter
from megatron.core._kernels._experts_types import Assignments
from megatron.core._parallel import comm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["Experts"]


class Experts(MegatronModule):
    """Runs experts of your own: a subclass makes weights with `add_stack`, and computes one in `expert`.

    It runs one expert at a time, and reads each one's tokens on the host. With `moe_latent_size`, the layer
    gives it a config whose `hidden_size` is that.
    """

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        super().__init__(config, pg_collection)
        assert config.num_moe_experts
        self.num_experts = config.num_moe_experts
        self.num_local_experts = self.num_experts // comm.size(pg_collection.ep)

    def add_stack(
        self, name: str, shape: tuple[int, ...], init: InitMethod | float | None = None
    ) -> nn.Parameter:
        """Make the attribute `name`: a weight of `shape` for each expert of this rank, stacked.

        `init` fills one expert's weight, or is a constant. By default it is the config's `init_method`.
        """
        ep = self.pg_collection.ep
        by_expert = Split("ep", 0, comm.rank(ep), comm.size(ep))
        sharding = Sharding(
            (self.num_experts, *shape), (by_expert,), is_expert=True, partial_over=("expt_tp",)
        )
        stack = add_parameter(
            self, name, sharding, self.config.init_method if init is None else init, self.config
        )
        self.register_parameter(name, stack)
        return stack

    def expert(self, index: int, tokens: Tensor) -> Tensor:
        """Turn `tokens` [n, h] into [n, h] with row `index` of each stack. There may be no token."""
        raise UserError(f"{type(self).__name__} must override expert(index, tokens).")

    def forward(self, tokens: Tensor, routing: Routing, assignments: Assignments) -> Tensor:
        """Turn [T, h] into the weighted sum of this rank's experts."""
        total = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        for index in range(self.num_local_experts):
            rows, slots = torch.where(routing.experts == index)
            results = self.expert(index, tokens[rows])
            if not isinstance(results, Tensor) or results.shape != (len(rows), tokens.shape[1]):
                raise UserError(f"{type(self).__name__}.expert must return a tensor of its tokens' shape.")
            total = total.index_add(0, rows, (routing.probs[rows, slots, None] * results).to(total.dtype))
        # The ranks that would share an expert's width all compute the whole of it, and are added up.
        return (total / comm.size(self.pg_collection.expt_tp)).to(tokens.dtype)
