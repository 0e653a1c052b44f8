"""Flags that stand for settings of other names, and defaults that depend on other flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.core._base.divisors import divisor_list
from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.models.gpt._config import ffn_width, spell_out
from megatron.core.optimizer.optimizer_config import spell_out_optimizer
from megatron.training._flags import sharded_weights

if TYPE_CHECKING:
    from megatron.training._flags.args import Args


def _check_virtual_stages(c: "Args") -> Iterator[str]:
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


def _check_rounding(c: "Args") -> Iterator[str]:
    if c.yarn_rounds and not c.yarn_correction_range_round_to_int:
        yield "--yarn-correction-range-round-to-int is given with and without no-; keep one."


def _virtual_stages(c: "Args") -> int | None:
    """Count a rank's stages by --num-layers-per-virtual-pipeline-stage. None if that is no whole number."""
    layers, ranks = c.num_layers_per_virtual_pipeline_stage or 0, c.pipeline_model_parallel_size
    if min(layers, ranks, c.num_layers or 0) < 1 or _counted_layers(c) % (ranks * layers):
        return None
    return _counted_layers(c) // (ranks * layers) if ranks > 1 else 1


def _counted_layers(c: "Args") -> int:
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
    yarn_rounds: bool = option(
        False,
        "Says the default: the opposite of --no-yarn-correction-range-round-to-int.",
        role=Role.SPELLING,
        flags=("--yarn-correction-range-round-to-int",),
    )
    no_weight_decay_cond_type: str | None = option(
        None,
        "Old spelling of --apply-wd-to-qk-layernorm.",
        role=Role.SPELLING,
        choices=("apply_wd_to_qk_layernorm",),
    )

    _rules = (_check_virtual_stages, _check_rounding)
    _remarks = (sharded_weights.remarks,)


def translate(args: "Args") -> None:
    """Put each flag into the setting that it stands for. It runs before the checks, on any values."""
    spell_out(args)
    spell_out_optimizer(args)
    sharded_weights.imply(args)
    if args.no_weight_decay_cond_type:
        args.apply_wd_to_qk_layernorm = True
    if args.moe_upcycling_granularity > 1 and args.moe_ffn_hidden_size is None and args.hidden_size:
        args.moe_ffn_hidden_size = (args.ffn_hidden_size or ffn_width(args)) // args.moe_upcycling_granularity
    if args.recompute_activations or args.moe_layer_recompute:
        args.recompute_granularity = args.recompute_granularity or "selective"
    if args.moe_layer_recompute:
        args.recompute_modules = list(dict.fromkeys([*(args.recompute_modules or ["core_attn"]), "moe"]))
    if args.virtual_pipeline_model_parallel_size is None:
        args.virtual_pipeline_model_parallel_size = _virtual_stages(args)
    if args.virtual_pipeline_model_parallel_size == 1:
        args.virtual_pipeline_model_parallel_size = None
