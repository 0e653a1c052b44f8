"""Megatron's other flags: those that have no effect here, and those that are refused."""

from dataclasses import dataclass
from typing import Any

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role

_KERNELS = "the fastest kernels and fusions are chosen automatically"
_GRAPHS = "--cuda-graph-impl always captures all of a step's forward and backward passes"
_COMMUNICATION = "communication has one implementation, whose back end follows the device"
MEMORY = "to save memory, use --use-distributed-optimizer, recomputation or more model parallelism"
FP8 = "FP8 casts the weights at each use, and always pads the experts' rows"
_LOADER = "one thread reads ahead, and masks are built on the device"
_TOKENIZER = "it belongs to another tokenizer"
_FORMAT = "this library's one checkpoint format is used, which loads in any layout"
_DIAGNOSTICS = "diagnostics have their own flags"


def _hint(default: Any, reason: str, *flags: str, **details: Any) -> Any:
    return option(default, reason, role=Role.NO_EFFECT, flags=flags, **details)


def _refused(default: Any, way_out: str) -> Any:
    return option(default, way_out, role=Role.NO_EFFECT, unsupported=True)


@dataclass(kw_only=True)
class NoEffectFlags(Config):
    """Accepted, with no effect.

    They have Megatron's names and defaults, since scripts that are modelled on its own read them.
    """

    use_mcore_models: bool = _hint(False, _KERNELS)
    enable_experimental: bool = _hint(False, _KERNELS)
    use_flash_attn: bool = _hint(False, _KERNELS)
    attention_softmax_in_fp32: bool = _hint(False, _KERNELS)
    apply_query_key_layer_scaling: bool = _hint(False, _KERNELS)
    moe_grouped_gemm: bool = _hint(False, _KERNELS)
    moe_use_legacy_grouped_gemm: bool = _hint(False, _KERNELS)
    moe_permute_fusion: bool = _hint(False, _KERNELS)
    moe_router_fusion: bool = _hint(False, _KERNELS)
    cross_entropy_loss_fusion: bool = _hint(False, _KERNELS)
    masked_softmax_fusion: bool = _hint(True, _KERNELS)
    bias_swiglu_fusion: bool = _hint(True, _KERNELS)
    bias_dropout_fusion: bool = _hint(True, _KERNELS)
    rope_fusion: bool = _hint(True, _KERNELS)
    gradient_accumulation_fusion: bool = _hint(True, _KERNELS)
    no_persist_layer_norm: bool = _hint(False, _KERNELS)
    use_fused_weighted_squared_relu: bool = _hint(False, _KERNELS)
    use_cpu_initialization: bool = _hint(False, _KERNELS)
    use_precision_aware_optimizer: bool = _hint(False, _KERNELS)
    te_rng_tracker: bool = _hint(False, _KERNELS)
    transformer_impl: str = _hint("transformer_engine", _KERNELS, choices=("local", "transformer_engine"))
    attention_backend: str | None = _hint(
        None, _KERNELS, choices=("flash", "fused", "unfused", "local", "auto")
    )
    cross_entropy_fusion_impl: str | None = _hint(None, _KERNELS, choices=("native", "te"))

    cuda_graph_scope: list[str] | None = option(None, _GRAPHS, role=Role.NO_EFFECT)
    cuda_graph_modules: list[str] | None = option(None, _GRAPHS, role=Role.NO_EFFECT)

    moe_enable_deepep: bool = _hint(False, _COMMUNICATION)
    moe_shared_expert_overlap: bool = _hint(False, _COMMUNICATION)
    overlap_moe_expert_parallel_comm: bool = _hint(False, _COMMUNICATION)
    delay_wgrad_compute: bool = _hint(False, _COMMUNICATION)
    ddp_average_in_collective: bool = _hint(False, _COMMUNICATION)
    ddp_pad_buckets_for_high_nccl_busbw: bool = _hint(False, _COMMUNICATION)
    tp_comm_overlap: bool = _hint(False, _COMMUNICATION)
    overlap_p2p_comm: bool = _hint(True, _COMMUNICATION, "--no-overlap-p2p-communication")
    align_grad_reduce: bool = _hint(True, _COMMUNICATION)
    align_param_gather: bool = _hint(True, _COMMUNICATION)
    delay_grad_reduce: bool = _hint(True, _COMMUNICATION)
    delay_param_gather: bool = _hint(False, _COMMUNICATION)
    no_async_tensor_model_parallel_allreduce: bool = _hint(False, _COMMUNICATION)
    scatter_gather_tensors_in_pipeline: bool = _hint(True, _COMMUNICATION)
    disable_gloo_process_groups: bool = _hint(False, _COMMUNICATION)
    use_sharp: bool = _hint(False, _COMMUNICATION)
    distributed_backend: str = _hint("nccl", _COMMUNICATION, choices=("nccl", "gloo"))
    moe_flex_dispatcher_backend: str | None = _hint(
        None, _COMMUNICATION, choices=("deepep", "hybridep", "ncclep")
    )
    cp_comm_type: list[str] | None = option(None, _COMMUNICATION, role=Role.NO_EFFECT)
    local_rank: int | None = _hint(None, _COMMUNICATION, "--local-rank", "--local_rank")

    use_torch_fsdp2: bool = _hint(False, MEMORY)
    use_megatron_fsdp: bool = _hint(False, MEMORY)
    optimizer_cpu_offload: bool = _hint(False, MEMORY)
    distribute_saved_activations: bool = _hint(False, MEMORY)
    empty_unused_memory_level: int | None = _hint(None, MEMORY, choices=(0, 1, 2))

    fp8_param_gather: bool = _hint(False, FP8)
    moe_router_padding_for_fp8: bool = _hint(False, FP8)
    moe_router_padding_for_quantization: bool = _hint(False, FP8)

    num_workers: int = _hint(2, _LOADER)
    create_attention_mask_in_dataloader: bool = _hint(True, _LOADER)

    tiktoken_pattern: str | None = _hint(None, _TOKENIZER, choices=("v1", "v2"))

    auto_detect_ckpt_format: bool = _hint(False, _FORMAT)
    use_dist_ckpt: bool = _hint(False, _FORMAT)
    dist_ckpt_optim_fully_reshardable: bool = _hint(False, _FORMAT)
    no_load_rng: bool = _hint(False, _FORMAT)
    no_save_rng: bool = _hint(False, _FORMAT)
    use_persistent_ckpt_worker: bool = _hint(False, _FORMAT)
    ckpt_fully_parallel_save: bool = _hint(False, _FORMAT)
    no_ckpt_fully_parallel_save: bool = _hint(False, _FORMAT)
    ckpt_fully_parallel_load: bool = _hint(False, _FORMAT)
    ckpt_assume_constant_structure: bool = _hint(False, _FORMAT)
    ckpt_format: str = _hint(
        "torch_dist", _FORMAT, choices=("torch", "torch_dist", "torch_dcp", "fsdp_dtensor")
    )
    dist_ckpt_format: str | None = _hint(None, _FORMAT)
    dist_ckpt_strictness: str | None = _hint(None, _FORMAT)

    barrier_with_L1_time: bool = _hint(True, _DIAGNOSTICS, "--no-barrier-with-level-1-timing")
    log_batch_size_to_tensorboard: bool = _hint(False, _DIAGNOSTICS)
    log_learning_rate_to_tensorboard: bool = _hint(False, _DIAGNOSTICS)
    log_learnig_rate_to_tensorboard: bool = _hint(True, _DIAGNOSTICS)
    enable_one_logger: bool = _hint(True, _DIAGNOSTICS, "--no-one-logger")
    use_pytorch_profiler: bool = _hint(False, _DIAGNOSTICS)
    logging_level: int | None = _hint(None, _DIAGNOSTICS)
    tensorboard_queue_size: int | None = _hint(None, _DIAGNOSTICS)
    rerun_mode: str | None = _hint(
        None, _DIAGNOSTICS, choices=("disabled", "validate_results", "report_stats")
    )


@dataclass(kw_only=True)
class RefusedFlags(Config):
    """Refused."""

    batch_size: int | None = _refused(None, "Use --micro-batch-size.")
    warmup: float | None = _refused(None, "Use --lr-warmup-fraction.")
    model_parallel_size: int | None = _refused(None, "Use --tensor-model-parallel-size.")
    checkpoint_activations: bool = _refused(
        False, "Use --recompute-granularity full, with its method and number of layers."
    )
    standalone_embedding_stage: bool = _refused(
        False, "Use --pipeline-model-parallel-layout, with E alone in the first stage."
    )
    moe_extended_tp: bool = _refused(False, "Use --expert-tensor-parallel-size.")
    use_legacy_models: bool = _refused(False, "There is one model implementation; drop it.")
