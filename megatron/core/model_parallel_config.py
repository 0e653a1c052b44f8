"""How a model is split over ranks, and the hooks that a training step calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core._parallel.pipeline_stages import layout_stages

__all__ = ["ModelParallelConfig"]


def _check_parallelism(c: "ModelParallelConfig") -> Iterator[str]:
    if c.sequence_parallel and c.tensor_model_parallel_size == 1:
        yield "--sequence-parallel needs --tensor-model-parallel-size above 1; set that, or turn it off."
    if (c.virtual_pipeline_model_parallel_size or 1) > 1 and c.pipeline_model_parallel_size == 1:
        yield (
            f"--num-virtual-stages-per-pipeline-rank {c.virtual_pipeline_model_parallel_size} needs "
            "--pipeline-model-parallel-size above 1; set that, or drop the virtual stages."
        )


def _check_precision(c: "ModelParallelConfig") -> Iterator[str]:
    if c.fp16 and c.bf16:
        yield "--fp16 and --bf16 exclude each other; keep one."


def _chunks_in_layout(c: "ModelParallelConfig") -> int | None:
    try:
        stages = len(layout_stages(c.pipeline_model_parallel_layout or ""))
    except ValueError:  # The placement rule reports it.
        return None
    return stages // c.pipeline_model_parallel_size if stages >= 2 * c.pipeline_model_parallel_size else None


@dataclass(kw_only=True)
class ModelParallelConfig(Config):
    """Parallelism and precision.

    Says how a model is split over ranks, in what precision it computes, and which hooks a step calls.
    """

    tensor_model_parallel_size: int = option(
        1, "Ranks that share each weight matrix (TP).", role=Role.LAYOUT, min=1
    )
    pipeline_model_parallel_size: int = option(
        1, "Ranks that share the layers (PP).", role=Role.LAYOUT, min=1
    )
    context_parallel_size: int = option(1, "Ranks that share each sequence (CP).", role=Role.LAYOUT, min=1)
    expert_model_parallel_size: int = option(
        1,
        "Ranks that share the experts (EP).",
        role=Role.LAYOUT,
        when=lambda c: c.num_moe_experts,
        tolerated=True,
        min=1,
    )
    expert_tensor_parallel_size: int = option(
        None,
        "Ranks that share each expert (ETP). Default: TP.",
        role=Role.LAYOUT,
        when=lambda c: c.num_moe_experts,
        tolerated=True,
        min=1,
        derive=lambda c: c.tensor_model_parallel_size,
    )
    sequence_parallel: bool = option(
        False, "Split norms and dropout along the sequence over the TP ranks.", role=Role.LAYOUT
    )
    pipeline_model_parallel_layout: str | None = option(
        None,
        "Stages split by bars: E embedding, t layer, m MTP, L loss; x*n and (...)*n repeat.",
        role=Role.PLACEMENT,
    )
    virtual_pipeline_model_parallel_size: int | None = option(
        None,
        "Model chunks on each pipeline rank, for the interleaved schedule.",
        role=Role.PLACEMENT,
        flags=("--num-virtual-stages-per-pipeline-rank",),
        min=1,
        derive=_chunks_in_layout,
    )
    fp16: bool = option(False, "fp16 weights, with fp32 master copies and a loss scale.", role=Role.PRECISION)
    bf16: bool = option(False, "bf16 weights, with fp32 master copies.", role=Role.PRECISION)
    calculate_per_token_loss: bool = option(
        False,
        "Average the loss over the tokens of the global batch, not over micro-batch means.",
        role=Role.OBJECTIVE,
    )
    deterministic_mode: bool = option(False, "Use only algorithms that repeat bit for bit.", role=Role.SPEED)
    overlap_moe_expert_parallel_comm: bool = option(
        False,
        "Run each backward pass beside a later forward pass, so that each hides the other's expert traffic.",
        role=Role.SPEED,
    )
    allow_moe_overlap: bool = option(
        True,
        "Never pair passes, not even where an expert group spans nodes.",
        role=Role.SPEED,
        flags=("--no-overlap-moe-expert-parallel-comm",),
    )
    delay_wgrad_compute: bool = option(
        False, "Compute the weights' gradients behind the backward pass's expert traffic.", role=Role.SPEED
    )
    moe_shared_expert_overlap: bool = option(
        False, "The shared expert runs behind the dispatch, with or without this flag.", role=Role.SPEED
    )
    pipeline_schedule: str = option(
        "1f1b",
        "zero-bubble computes the weights' gradients in the pipeline's gaps. Both take virtual stages.",
        role=Role.SPEED,
        choices=("1f1b", "zero-bubble"),
    )

    params_dtype: torch.dtype = torch.float32
    pipeline_dtype: torch.dtype | None = None
    """Of the activations sent between stages. Default: the dtype the model computes in."""
    variable_seq_lengths: bool = False
    """Micro-batches differ in shape, so pipeline stages tell each other what to expect."""
    use_cpu_initialization: bool = False
    perform_initialization: bool = True
    enable_autocast: bool = False
    autocast_dtype: torch.dtype | None = None

    finalize_model_grads_func: Callable[..., None] | None = None
    grad_scale_func: Callable[[torch.Tensor], torch.Tensor] | None = None
    no_sync_func: Callable[[], Any] | list[Callable[[], Any]] | None = None
    timers: Any = None

    # Megatron's speed settings. They are accepted and have no effect here.
    grad_sync_func: Any = None
    param_sync_func: Any = None
    gradient_accumulation_fusion: bool = False
    async_tensor_model_parallel_allreduce: bool = False
    tp_comm_overlap: bool = False
    cross_entropy_loss_fusion: bool = False
    cross_entropy_fusion_impl: str = "native"
    deallocate_pipeline_outputs: bool = False
    overlap_p2p_comm: bool = False
    batch_p2p_comm: bool = True
    batch_p2p_sync: bool = True
    microbatch_group_size_per_vp_stage: int | None = None
    barrier_with_L1_time: bool = True

    _rules = (_check_parallelism, _check_precision)
