"""Flags that stand for settings of other names, and defaults that depend on other flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.core._base.divisors import divisor_list
from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role


def _check_virtual_stages(c: Any) -> Iterator[str]:
    if (layers := c.num_layers_per_virtual_pipeline_stage) is None:
        return
    flag, ranks = f"--num-layers-per-virtual-pipeline-stage {layers}", c.pipeline_model_parallel_size
    if (stages := _virtual_stages(c)) is None:
        sizes = divisor_list(_counted_layers(c) // ranks) if _counted_layers(c) % ranks == 0 else "none"
        yield (
            f"{flag} x --pipeline-model-parallel-size {ranks} does not divide --num-layers {c.num_layers}; "
            f"sizes that work: {sizes}."
        )
    elif (
        c.pipeline_model_parallel_layout is not None
        or (c.virtual_pipeline_model_parallel_size or 1) != stages
    ):
        yield f"{flag} and another flag both set the virtual stages; keep one."


def _virtual_stages(c: Any) -> int | None:
    """On each rank, by --num-layers-per-virtual-pipeline-stage. None if that gives no whole number."""
    layers, ranks = c.num_layers_per_virtual_pipeline_stage or 0, c.pipeline_model_parallel_size
    if min(layers, ranks, c.num_layers or 0) < 1 or _counted_layers(c) % (ranks * layers):
        return None
    return _counted_layers(c) // (ranks * layers) if ranks > 1 else 1


def _counted_layers(c: Any) -> int:
    return c.num_layers + c.account_for_embedding_in_pipeline_split + c.account_for_loss_in_pipeline_split


@dataclass(kw_only=True)
class Spellings(Config):
    """Other spellings."""

    num_layers_per_virtual_pipeline_stage: int | None = option(
        None,
        "Sets --num-virtual-stages-per-pipeline-rank from the size of a stage.",
        role=Role.PLACEMENT,
        min=1,
    )
    recompute_activations: bool = option(False, "--recompute-granularity selective.", role=Role.RECOMPUTATION)
    moe_layer_recompute: bool = option(
        False, "Selective recomputation that includes the MoE layers.", role=Role.RECOMPUTATION
    )

    _rules = (_check_virtual_stages,)


def translate(args: Any) -> None:
    """Runs before the checks, so it must bear any value."""
    args.gated_linear_unit = args.swiglu
    # As TransformerConfig does, since checkpoints, the planner and users' scripts read the flags instead.
    args.num_moe_experts = args.num_moe_experts or None
    args.mtp_num_layers = args.mtp_num_layers or None
    if (args.moe_expert_capacity_factor or 0) < 0:
        args.moe_expert_capacity_factor = None
    if not args.group_query_attention:
        args.num_query_groups = None
    elif args.num_query_groups is None:
        args.num_query_groups = 1
    args.sequence_parallel &= args.tensor_model_parallel_size != 1
    if args.rotary_seq_len_interpolation_factor == 1:
        args.rotary_seq_len_interpolation_factor = None
    if args.use_rotary_position_embeddings:
        args.position_embedding_type = "rope"
    if args.recompute_activations or args.moe_layer_recompute:
        args.recompute_granularity = args.recompute_granularity or "selective"
    if args.moe_layer_recompute:
        args.recompute_modules = list(dict.fromkeys([*(args.recompute_modules or ["core_attn"]), "moe"]))
    for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
        if isinstance(values := getattr(args, name), list) and len(values) == 1:
            setattr(args, name, values[0])
    if args.virtual_pipeline_model_parallel_size is None:
        args.virtual_pipeline_model_parallel_size = _virtual_stages(args)
    if args.virtual_pipeline_model_parallel_size == 1:
        args.virtual_pipeline_model_parallel_size = None
