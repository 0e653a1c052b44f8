"""The MLP that every token of an MoE layer goes through."""

from torch import Tensor

from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels.linear import linear
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["SharedExpertMLP"]


class SharedExpertMLP(MLP):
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
