"""The one table of Megatron's names that exist here only so that other programs can import them.

Paths are under `megatron`. A module may be one of ours or have no file at all. List a name only if a client
imports it outside any `try`: one that is only probed for must stay an ImportError, so that the probe says no.
"""

from typing import Any

_TO_SERVE = "To generate text, use `megatron generate`, or export the model with `megatron convert`."
_TEXT_ONLY = "It builds decoder-only language models, with no vision tower or encoder."
_SHARDING = "Use DistributedDataParallel, whose config can shard the optimizer, gradients and weights."
_LAYERS = (
    "Take a spec from megatron.core.models.gpt.gpt_layer_specs, or the layers of "
    "megatron.core.tensor_parallel; kernels are chosen by the config and never change a module's class."
)
_INTERNAL = "It is a piece of Megatron's own layers; docs/own-parts.md says how to write a layer for ours."
_DIAGNOSTICS = "The trainer watches for slow ranks and for replicas that differ: see docs/diagnostics.md."

# The way out, and by module the names that it is for. Building or calling one of them is an error.
REFUSED: dict[str, dict[str, str]] = {
    _TO_SERVE: {
        "core": "InferenceParams",
        "core.inference.contexts": "BaseInferenceContext",
        "core.inference.engines": "StaticInferenceEngine",
        "core.inference.inference_request": "InferenceRequest",
        "core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper": "GPTInferenceWrapper",
        "core.inference.model_inference_wrappers.inference_wrapper_config": "InferenceWrapperConfig",
        "core.inference.text_generation_controllers.text_generation_controller": "TextGenerationController",
        "core.transformer.attention": "BaseInferenceContext",
        "core.transformer.transformer_block": "BaseInferenceContext",
        "core.utils": "deprecate_inference_params",
    },
    _TEXT_ONLY: {
        "core.models.common.vision_module.vision_module": "VisionModule",
        "core.models.vision.clip_vit_model": "CLIPViTModel",
        "core.models.vision.multimodal_projector": "MultimodalProjector",
        "core.models.vision.vit_layer_specs": "get_vit_layer_with_transformer_engine_spec",
    },
    _SHARDING: {
        "core.distributed.custom_fsdp": "FullyShardedDataParallel",
    },
    _LAYERS: {
        "core.extensions.transformer_engine": (
            "TEColumnParallelLinear TEDotProductAttention TELayerNormColumnParallelLinear TENorm "
            "TERowParallelLinear"
        ),
    },
    _INTERNAL: {
        "core.dist_checkpointing.utils": "apply_prefix_mapping",
        "core.fusions.fused_bias_dropout": "get_bias_dropout_add",
        "core.models.common.embeddings.rope_utils": "_apply_rotary_pos_emb_bshd",
        "core.transformer.identity_op": "IdentityFuncOp",
        "core.transformer.torch_norm": "WrappedTorchNorm",
        "core.transformer.transformer_block": "WrappedTensor",
        "core.utils": "make_viewless_tensor",
    },
    "It builds one kind of model: GPTModel, from the specs of megatron.core.models.gpt.gpt_layer_specs.": {
        "core.models.gpt.gpt_layer_specs": "get_gpt_layer_with_inference_spec",
        "core.models.gpt.heterogeneous.heterogeneous_layer_specs": "get_gpt_heterogeneous_layer_spec",
        "core.models.hybrid.hybrid_model": "HybridModel",
        "core.models.mamba": "MambaModel",
        "legacy.model": "GPTModel",
    },
    "For --sft, use this library's pretrain_gpt.py: see docs/chat.md.": {
        "core.utils": "get_thd_batch_on_this_cp_rank",
        "training.datasets.sft_dataset": "SFTDataset",
        "training.training": "update_seqlen_stats_from_cu_seqlens",
    },
    "There is no filling in of the middle here.": {
        "training.datasets.fim_dataset": "GPTFIMDataset GPTFIMDatasetConfig",
    },
    "Give all samples one --context-parallel-size.": {
        "core.parallel_state": "get_hybrid_data_context_parallel_groups",
        "core.utils": "get_batch_on_this_hybrid_cp_rank",
    },
    "Settings files are read with the flags, so use core_transformer_config_from_args.": {
        "training.yaml_arguments": "core_transformer_config_from_yaml",
    },
    "The trainer replays whole steps as CUDA graphs: see docs/performance.md.": {
        "core.transformer.cuda_graphs": "CudaGraphManager",
    },
    _DIAGNOSTICS: {
        "core.config_logger": "log_config_to_disk",
        "core.utils": "check_param_hashes_across_dp_replicas",
    },
}

# Names that are real, but live elsewhere: by module, each name and the module that has it.
_ANNOTATIONS = {
    "Optional": "typing",
    "PackedSeqParams": "megatron.core.packed_seq_params",
    "Tensor": "torch",
    "Tuple": "typing",
    "Union": "typing",
}
ELSEWHERE: dict[str, dict[str, str]] = {
    "core.models.gpt.moe_module_specs": {"MLPSubmodules": "megatron.core.transformer.mlp"},
    "core.package_info": {"__version__": "megatron.core"},
    "core.tokenizers.text.utils.build_tokenizer": {"build_tokenizer": "megatron.core.tokenizers._from_args"},
    "core.tokenizers.utils.build_tokenizer": {"build_tokenizer": "megatron.core.tokenizers._from_args"},
    "core.transformer.attention": _ANNOTATIONS,
    "core.transformer.transformer_block": _ANNOTATIONS,
}

# Clients take the names of their annotations from these modules of ours with `import *`.
STAR_IMPORTED = ("core.transformer.attention", "core.transformer.transformer_block")


def _no(*args: Any, **kwargs: Any) -> bool:
    return False


def _nothing_to_do(*args: Any, **kwargs: Any) -> None:
    return None


def _unchanged(function: Any) -> Any:
    return function


# Names that clients use on every run, and whose true value here is trivial.
TRIVIAL: dict[str, dict[str, Any]] = {
    "core.config_logger": {"has_config_logger_enabled": _no},
    "core.dist_checkpointing.mapping": {"ShardedStateDict": dict[str, Any]},
    "core.extensions.transformer_engine": {"HAVE_TE": False},
    "core.fp8_utils": {"correct_amax_history_if_needed": _nothing_to_do},  # No weight is kept in FP8.
    "core.jit": {"jit_fuser": _unchanged},
    "core.typed_torch": {"apply_module": _unchanged},  # It only gives a module a type.
    # No layer is Transformer Engine's, whatever is installed.
    "core.utils": {"get_te_version": _nothing_to_do, "is_te_min_version": _no},
    "training": {"set_startup_timestamps": _nothing_to_do},  # They are for a table in Megatron's log.
    # There is no --inprocess-restart, and without it Megatron too returns the function and no store.
    "training.inprocess_restart": {"maybe_wrap_for_inprocess_restart": lambda pretrain: (pretrain, None)},
}
