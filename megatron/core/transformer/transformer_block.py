"""The layers of one pipeline stage."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import checkpoint
from megatron.core.transformer._norm import Norm
from megatron.core.transformer._recompute import layer_runs
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec, build_module, build_part
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import (
    get_transformer_layer_offset,
    place_of_layer,
    stage_number,
)

__all__ = ["TransformerBlock", "TransformerBlockSubmodules", "get_num_layers_to_build"]


def get_num_layers_to_build(
    config: TransformerConfig, vp_stage: int | None = None, pp_rank: int | None = None
) -> int:
    """Count the layers of this pipeline stage, or of the one that `vp_stage` and `pp_rank` name."""
    return layers_per_stage(config)[stage_number(config, vp_stage, pp_rank)]


@dataclass
class TransformerBlockSubmodules:
    """Lists the specs from which a `TransformerBlock` builds its layers and its final norm."""

    layer_specs: list[ModuleSpec]
    """One for each layer of this stage."""
    layer_norm: Any = Norm


class TransformerBlock(MegatronModule):
    """Runs the layers of one pipeline stage, and on the last stage the final norm."""

    def __init__(
        self,
        config: TransformerConfig,
        spec: TransformerBlockSubmodules | ModuleSpec,
        post_layer_norm: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        pg_collection: ProcessGroupCollection | None = None,
        vp_stage: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        self._require_groups(
            tp="tensor_model_parallel_size", pp="pipeline_model_parallel_size", cp="context_parallel_size"
        )
        self.pre_process, self.post_process = pre_process, post_process
        self.input_tensor: Tensor | None = None
        stage = config, vp_stage, comm.rank(self.pg_collection.pp)
        if isinstance(spec, ModuleSpec):
            spec = TransformerBlockSubmodules([spec] * get_num_layers_to_build(*stage))
        place = {"config": config, "pg_collection": self.pg_collection, "vp_stage": vp_stage}
        self.layers = nn.ModuleList()
        earlier_layers = get_transformer_layer_offset(*stage)
        for number, layer_spec in enumerate(spec.layer_specs, 1):
            with place_of_layer(earlier_layers + number):
                layer = build_part(layer_spec, layer_number=number, **place)
            vars(layer)["_key"] = str(earlier_layers + number - 1)
            self.layers.append(layer)
        self.final_layernorm = None
        if post_process and post_layer_norm and spec.layer_norm:
            self.final_layernorm = build_module(
                spec.layer_norm, config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon
            )

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        """Take the previous stage's output, which a stage without `pre_process` reads as its input."""
        self.input_tensor = input_tensor

    def forward(
        self, hidden_states: Tensor | None, attention_mask: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """Turn [s, b, h] into the same. `inputs` go to every layer."""
        hidden = hidden_states if self.pre_process else self.input_tensor
        if hidden is None:
            raise UserError(
                "This stage has no input; call set_input_tensor with the previous stage's output."
            )
        inputs |= {"attention_mask": attention_mask, "microbatch": microbatches.current()}
        for layers, is_recomputed in layer_runs(self.config, len(self.layers)):
            run = partial(self._run, layers, inputs)
            hidden = checkpoint(run, False, hidden) if is_recomputed else run(hidden)
        return self.final_layernorm(hidden) if self.final_layernorm else hidden

    def _run(self, layers: range, inputs: dict[str, Any], hidden: Tensor) -> Tensor:
        for index in layers:
            hidden, _ = self.layers[index](hidden, **inputs)
        return hidden
