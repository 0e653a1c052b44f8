"""What makes the split of layers over ranks, or their recomputation, impossible."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.core._base.divisors import indivisible
from megatron.core._base.options import Rule
from megatron.core._parallel.pipeline_stages import layers_per_stage

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig


def _dense_widths(c: "TransformerConfig") -> Iterator[str]:
    tp = ("--tensor-model-parallel-size", c.tensor_model_parallel_size)
    if not c.num_moe_experts or c.moe_layer_freq != 1:
        yield from indivisible("--ffn-hidden-size", c.ffn_hidden_size, *tp)
    if c.mtp_num_layers:
        yield from indivisible("With --mtp-num-layers, --hidden-size", c.hidden_size, *tp)
    if c.num_moe_experts and c.moe_shared_expert_intermediate_size:
        yield from indivisible(
            "--moe-shared-expert-intermediate-size", c.moe_shared_expert_intermediate_size, *tp
        )


def _placement(c: "TransformerConfig") -> Iterator[str]:
    try:
        layers_per_stage(c)
    except ValueError as error:
        yield str(error)


def _recompute(c: "TransformerConfig") -> Iterator[str]:
    details = (c.recompute_method, c.recompute_num_layers)
    if c.recompute_granularity == "full" and None in details:
        yield (
            "--recompute-granularity full needs --recompute-method and --recompute-num-layers; "
            "try uniform and 1."
        )
    if c.recompute_granularity == "selective" and details != (None, None):
        yield (
            "--recompute-granularity selective takes no --recompute-method or --recompute-num-layers; "
            "drop them."
        )


RULES: tuple[Rule, ...] = (_dense_widths, _placement, _recompute)
