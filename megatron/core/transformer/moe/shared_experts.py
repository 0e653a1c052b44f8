"""The MLP that every token of an MoE layer goes through."""

from typing import Any

from torch import Tensor

from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels.linear import linear
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._costs.cost import Cost, chain, kernel
from megatron.core.transformer._costs.miniature import at_least
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["SharedExpertMLP"]


class SharedExpertMLP(MLP):
    """Applies an MLP to every token of an MoE layer. With `gate`, a learned sigmoid scales its output."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MLPSubmodules | None = None,
        gate: bool = False,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        width = config.moe_shared_expert_intermediate_size
        super().__init__(config, submodules, ffn_hidden_size=width, pg_collection=pg_collection)
        self.gate_weight = None
        if gate:
            partial_over = ("tp",) if config.sequence_parallel else ()
            sharding = Sharding((1, config.hidden_size), partial_over=partial_over)
            self.gate_weight = add_parameter(self, "gate_weight", sharding, config.init_method, config)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        output, bias = super().forward(hidden_states)
        if bias is not None:
            output = output + bias
        if self.gate_weight is None:
            return output
        return output * linear(hidden_states, self.gate_weight, None).sigmoid()

    def planned_cost(self, s: Scenario, keeps_input: bool = True) -> Cost:
        output = s.own_tokens * s.config.hidden_size * s.width
        gate = Cost() if self.gate_weight is None else kernel(output, 2 * output)
        return chain(super().planned_cost(s, keeps_input), gate)

    @staticmethod
    def miniature_settings(c: TransformerConfig) -> dict[str, Any]:
        return {"moe_shared_expert_intermediate_size": at_least(8, c.tensor_model_parallel_size)}
