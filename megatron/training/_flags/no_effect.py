"""Megatron's other flags: those that have no effect here, and those that are refused."""

from dataclasses import dataclass
from typing import Any

from megatron.core._base.options import Config, no_effect

_KERNELS = "the fastest kernels and fusions are chosen automatically"
_GRAPHS = "--cuda-graph-impl always captures all of a step's forward and backward passes"
_COMMUNICATION = "communication has one implementation, whose back end follows the device"
MEMORY = "to save memory, use --use-distributed-optimizer, --use-megatron-fsdp, recomputation or more ranks"
FP8 = "FP8 casts the weights at each use, and always pads the experts' rows"
_LOADER = "one thread reads ahead, and masks are built on the device"
_TOKENIZER = "it belongs to another tokenizer"
_FORMAT = "this library's one checkpoint format is used, which loads in any layout"
_DIAGNOSTICS = "diagnostics have their own flags"


def _refused(default: Any, way_out: str) -> Any:
    return no_effect(default, way_out, unsupported=True)


@dataclass(kw_only=True)
class NoEffectFlags(Config):
    """Accepted, with no effect.

    They have Megatron's names and defaults, since scripts that are modelled on its own read them.
    """

    use_mcore_models: bool = no_effect(False, _KERNELS)
    enable_experimental: bool = no_effect(False, _KERNELS)
    use_flash_attn: bool = no_effect(False, _KERNELS)
    attention_softmax_in_fp32: bool = no_effect(False, _KERNELS)
    apply_query_key_layer_scaling: bool = no_effect(False, _KERNELS)
    moe_grouped_gemm: bool = no_effect(False, _KERNELS)
    moe_use_legacy_grouped_gemm: bool = no_effect(False, _KERNELS)
    moe_permute_fusion: bool = no_effect(False, _KERNELS)
    moe_router_fusion: bool = no_effect(False, _KERNELS)
    cross_entropy_loss_fusion: bool = no_effect(False, _KERNELS)
    masked_softmax_fusion: bool = no_effect(True, _KERNELS)
    bias_swiglu_fusion: bool = no_effect(True, _KERNELS)
    bias_dropout_fusion: bool = no_effect(True, _KERNELS)
    rope_fusion: bool = no_effect(True, _KERNELS)
    gradient_accumulation_fusion: bool = no_effect(True, _KERNELS)
    no_persist_layer_norm: bool = no_effect(False, _KERNELS)
    use_fused_weighted_squared_relu: bool = no_effect(False, _KERNELS)
    use_cpu_initialization: bool = no_effect(False, _KERNELS)
    use_precision_aware_optimizer: bool = no_effect(False, _KERNELS)
    te_rng_tracker: bool = no_effect(False, _KERNELS)
    transformer_impl: str = no_effect("transformer_engine", _KERNELS, choices=("local", "transformer_engine"))
    attention_backend: str | None = no_effect(
        None, _KERNELS, choices=("flash", "fused", "unfused", "local", "auto")
    )
    cross_entropy_fusion_impl: str | None = no_effect(None, _KERNELS, choices=("native", "te"))

    cuda_graph_scope: list[str] | None = no_effect(None, _GRAPHS)
    cuda_graph_modules: list[str] | None = no_effect(None, _GRAPHS)

    ddp_average_in_collective: bool = no_effect(False, _COMMUNICATION)
    ddp_pad_buckets_for_high_nccl_busbw: bool = no_effect(False, _COMMUNICATION)
    tp_comm_overlap: bool = no_effect(False, _COMMUNICATION)
    overlap_p2p_comm: bool = no_effect(True, _COMMUNICATION, flags=("--no-overlap-p2p-communication",))
    align_grad_reduce: bool = no_effect(True, _COMMUNICATION)
    align_param_gather: bool = no_effect(True, _COMMUNICATION)
    delay_grad_reduce: bool = no_effect(True, _COMMUNICATION)
    delay_param_gather: bool = no_effect(False, _COMMUNICATION)
    no_async_tensor_model_parallel_allreduce: bool = no_effect(False, _COMMUNICATION)
    scatter_gather_tensors_in_pipeline: bool = no_effect(True, _COMMUNICATION)
    disable_gloo_process_groups: bool = no_effect(False, _COMMUNICATION)
    use_sharp: bool = no_effect(False, _COMMUNICATION)
    distributed_backend: str = no_effect("nccl", _COMMUNICATION, choices=("nccl", "gloo"))
    local_rank: int | None = no_effect(None, _COMMUNICATION, flags=("--local-rank", "--local_rank"))
    optimizer_cpu_offload: bool = no_effect(False, MEMORY)
    distribute_saved_activations: bool = no_effect(False, MEMORY)
    empty_unused_memory_level: int | None = no_effect(None, MEMORY, choices=(0, 1, 2))

    fp8_param_gather: bool = no_effect(False, FP8)
    moe_router_padding_for_fp8: bool = no_effect(False, FP8)
    moe_router_padding_for_quantization: bool = no_effect(False, FP8)

    num_workers: int = no_effect(2, _LOADER)
    create_attention_mask_in_dataloader: bool = no_effect(True, _LOADER)

    tiktoken_pattern: str | None = no_effect(None, _TOKENIZER, choices=("v1", "v2"))

    auto_detect_ckpt_format: bool = no_effect(False, _FORMAT)
    use_dist_ckpt: bool = no_effect(False, _FORMAT)
    dist_ckpt_optim_fully_reshardable: bool = no_effect(False, _FORMAT)
    no_load_rng: bool = no_effect(False, _FORMAT)
    no_save_rng: bool = no_effect(False, _FORMAT)
    use_persistent_ckpt_worker: bool = no_effect(False, _FORMAT)
    ckpt_fully_parallel_save: bool = no_effect(False, _FORMAT)
    no_ckpt_fully_parallel_save: bool = no_effect(False, _FORMAT)
    ckpt_fully_parallel_load: bool = no_effect(False, _FORMAT)
    ckpt_assume_constant_structure: bool = no_effect(False, _FORMAT)
    ckpt_format: str = no_effect(
        "torch_dist", _FORMAT, choices=("torch", "torch_dist", "torch_dcp", "fsdp_dtensor")
    )
    dist_ckpt_format: str | None = no_effect(None, _FORMAT)
    dist_ckpt_strictness: str | None = no_effect(None, _FORMAT)

    barrier_with_L1_time: bool = no_effect(True, _DIAGNOSTICS, flags=("--no-barrier-with-level-1-timing",))
    log_batch_size_to_tensorboard: bool = no_effect(False, _DIAGNOSTICS)
    log_learning_rate_to_tensorboard: bool = no_effect(False, _DIAGNOSTICS)
    log_learnig_rate_to_tensorboard: bool = no_effect(True, _DIAGNOSTICS)
    enable_one_logger: bool = no_effect(True, _DIAGNOSTICS, flags=("--no-one-logger",))
    use_pytorch_profiler: bool = no_effect(False, _DIAGNOSTICS)
    logging_level: int | None = no_effect(None, _DIAGNOSTICS)
    tensorboard_queue_size: int | None = no_effect(None, _DIAGNOSTICS)
    rerun_mode: str | None = no_effect(
        None, _DIAGNOSTICS, choices=("disabled", "validate_results", "report_stats")
    )

    use_transformer_engine_op_fuser: bool = no_effect(False, _KERNELS)
    ddp_num_buckets: int | None = no_effect(None, _COMMUNICATION)
    high_priority_stream_groups: list[str] | None = no_effect(None, _COMMUNICATION)
    moe_hybridep_num_sms: int | None = no_effect(None, _COMMUNICATION)
    num_distributed_optimizer_instances: int = no_effect(1, _COMMUNICATION)
    hierarchical_context_parallel_sizes: list[int] | None = no_effect(None, _COMMUNICATION)
    microbatch_group_size_per_virtual_pipeline_stage: int | None = no_effect(None, _COMMUNICATION)
    overlap_p2p_communication_warmup_flush: bool = no_effect(False, _COMMUNICATION)
    overlap_param_gather_with_optimizer_step: bool = no_effect(False, _COMMUNICATION)
    tp_comm_overlap_cfg: str | None = no_effect(None, _COMMUNICATION)
    defer_embedding_wgrad_compute: bool = no_effect(False, _COMMUNICATION)
    wgrad_deferral_limit: int = no_effect(0, _COMMUNICATION)
    outer_dp_sharding_strategy: str | None = no_effect(None, MEMORY)
    megatron_fsdp_grad_comm_dtype: str | None = no_effect(None, MEMORY)
    megatron_fsdp_main_grads_dtype: str | None = no_effect(None, MEMORY)
    megatron_fsdp_main_params_dtype: str | None = no_effect(None, MEMORY)
    fine_grained_activation_offloading: bool = no_effect(False, MEMORY)
    offload_modules: list[str] | None = no_effect(None, MEMORY)
    reuse_grad_buf_for_mxfp8_param_ag: bool = no_effect(False, FP8)
    use_tokenizer_model_from_checkpoint_args: bool = no_effect(True, "a tokenizer that is typed always wins")
    async_ckpt_use_cpu_shm: bool = no_effect(False, _FORMAT)
    async_strategy: str | None = no_effect(None, _FORMAT)
    ckpt_drop_redundant_extra_state: bool = no_effect(False, _FORMAT)
    ckpt_fully_parallel_load_per_rank_objects: bool = no_effect(False, _FORMAT)
    ckpt_load_validate_sharding_integrity: bool = no_effect(True, _FORMAT)
    verify_integrity: bool = no_effect(False, "checksums are always verified")
    check_weight_hash_across_dp_replicas_interval: int | None = no_effect(None, _DIAGNOSTICS)
    log_energy: bool = no_effect(False, _DIAGNOSTICS)
    log_memory_interval: int | None = no_effect(None, _DIAGNOSTICS)
    straggler_minmax_count: int = no_effect(1, _DIAGNOSTICS)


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
