"""Fields of Megatron's config that other programs pass, and that change nothing here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.core._base.options import Config
from megatron.core.transformer.enums import AttnBackend


def _rank_capacity(c: Any) -> Iterator[str]:
    if getattr(c, "moe_expert_rank_capacity_factor", None) is not None:
        yield "moe_expert_rank_capacity_factor is not supported; use moe_expert_capacity_factor."


@dataclass(kw_only=True)
class Hints(Config):
    """Hints about Megatron's kernels, transfers and use of memory, which have no effect here."""

    moe_grouped_gemm: bool = False
    moe_permute_fusion: bool = False
    moe_router_fusion: bool = False
    moe_hybridep_num_sms: int | None = None
    moe_router_padding_for_fp8: bool = False
    moe_router_padding_for_quantization: bool = False
    moe_use_legacy_grouped_gemm: bool = False
    masked_softmax_fusion: bool = False
    bias_dropout_fusion: bool = False
    apply_rope_fusion: bool = False
    persist_layer_norm: bool = False
    attention_softmax_in_fp32: bool = True
    apply_query_key_layer_scaling: bool = False
    attention_backend: AttnBackend = AttnBackend.auto
    transformer_impl: str = "local"
    distribute_saved_activations: bool | None = None
    use_te_activation_func: bool = False
    use_grouped_gemm_for_dense_mlp: bool = False
    use_transformer_engine_op_fuser: bool = False
    use_fused_weighted_squared_relu: bool = False
    use_grouped_gemm_for_shared_expert: bool = False
    fused_single_qkv_rope: bool = False
    fused_residual_rmsnorm: bool = False
    memory_efficient_layer_norm: bool = False
    clone_scatter_output_in_embedding: bool = True
    disable_parameter_transpose_cache: bool = False

    high_priority_a2a_comm_stream: bool = False
    moe_permute_fusion_into_hybridep: bool = False
    moe_hybridep_pad_uneven_dispatch_inputs: bool = False
    moe_hybridep_num_blocks_permute: int | None = None
    moe_hybridep_num_blocks_unpermute: int | None = None
    moe_hybridep_num_sms_preprocessing: int = 108
    moe_ncclep_static_shape: bool = False
    moe_ncclep_zero_copy: bool = False
    overlap_p2p_comm_warmup_flush: bool = False
    defer_embedding_wgrad_compute: bool = False
    wgrad_deferral_limit: int = 0

    moe_paged_stash: bool = False
    fine_grained_activation_offloading: bool = False
    offload_modules: list[str] | None = None
    cpu_offloading: bool = False
    cpu_offloading_num_layers: int = 0

    moe_expert_rank_capacity_factor: float | None = None
    """This one would drop tokens, so it must stay unset."""

    _rules = (_rank_capacity,)
