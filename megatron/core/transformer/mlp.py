"""The dense feed-forward block."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron.core._kernels.activation import activate
from megatron.core._parallel import comm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import Cost, chain
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MLP", "MLPSubmodules"]


@dataclass
class MLPSubmodules:
    """Names the classes or specs of an `MLP`'s two linear layers."""

    linear_fc1: Any = ColumnParallelLinear
    linear_fc2: Any = RowParallelLinear


class MLP(MegatronModule):
    """Applies two linear layers with the config's activation between them, split over the TP ranks.

    If gated, `linear_fc1` is this rank's gate rows over its up rows.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MLPSubmodules | None = None,
        *,
        ffn_hidden_size: int | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        submodules = submodules or MLPSubmodules()
        width = ffn_hidden_size or config.ffn_hidden_size
        halves = 2 if config.gated_linear_unit else 1
        common = {"config": config, "bias": config.add_bias_linear, "tp_group": self.pg_collection.tp}
        self._width = width
        self.activation = config.mlp_activation
        own_width = width // comm.size(self.pg_collection.tp)
        self.kernel = _kernel_cases.choose(config, _kernel_cases.activation(config, own_width))
        self.linear_fc1 = build_module(
            submodules.linear_fc1,
            config.hidden_size,
            halves * width,
            init_method=config.init_method,
            stride=halves,
            **common,
        )
        self.linear_fc2 = build_module(
            submodules.linear_fc2,
            width,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **common,
        )

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Turn [s, b, h] into the same, and return the bias that is still to be added."""
        intermediate, _ = self.linear_fc1(hidden_states)
        return self.linear_fc2(activate(intermediate, self.activation, self.kernel.name_for(intermediate)))

    def planned_cost(self, s: Scenario, keeps_input: bool = True) -> Cost:
        own = self._width / s.tp
        halves = 2 if s.config.gated_linear_unit else 1
        first = pieces.column(s, s.config.hidden_size, halves * own, keeps_input)
        return chain(first, pieces.activation(s, s.tokens * own), pieces.row(s, own))
