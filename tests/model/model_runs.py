"""Small models, and one training step of them in any layout."""

import math
import re

import torch
import torch.nn.functional as F

from megatron.core import parallel_state as mpu
from megatron.core._base.sharding import placed_tensors
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank
from support.ranks import launch
from support.reference import relative_error

TINY = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "ffn_hidden_size": 48,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.2,
}
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 16}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SWIGLU = {"activation_func": F.silu, "gated_linear_unit": True, "add_bias_linear": False}
MLA = {
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 6,
}
ROPE = {"position_embedding_type": "rope"}
_AXES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
_WORDS = {
    "sp": {"sequence_parallel": True},
    "alltoall": {"moe_token_dispatcher_type": "alltoall"},
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "selective": {
        "recompute_granularity": "selective",
        "recompute_modules": ["core_attn", "mla_up_proj", "mlp", "moe", "shared_experts"],
    },
    "dp": {},
}


def enter(layout):
    """Make the groups of a layout such as "tp2-sp-dp2-ep2-alltoall", and return its config fields."""
    fields = {}
    for word in layout.split("-"):
        name, size = re.fullmatch(r"([a-z]+)(\d*)", word).groups()
        fields |= _WORDS[name] if name in _WORDS else {_AXES[name]: int(size)}
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(**{name: size for name, size in fields.items() if name in _AXES.values()})
    return fields


def make_config(**fields):
    if isinstance(fields.get("activation_func"), str):
        fields["activation_func"] = getattr(F, fields["activation_func"])
    if not fields.get("num_moe_experts"):
        fields.pop("expert_model_parallel_size", None)
    return (MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig)(**fields)


def make_model(config, vp_stage=None, seed=5, engine=False, **arguments):
    model_parallel_cuda_manual_seed(seed)
    spec = get_gpt_decoder_block_spec(config, engine, vp_stage=vp_stage)
    return GPTModel(
        config,
        spec,
        pre_process=mpu.is_pipeline_first_stage(vp_stage is None, vp_stage),
        post_process=mpu.is_pipeline_last_stage(vp_stage is None, vp_stage),
        mtp_block_spec=get_gpt_mtp_block_spec(config, spec, engine, vp_stage),
        vp_stage=vp_stage,
        **{"vocab_size": 64, "max_sequence_length": 32} | arguments,
    )


def make_batch(rows=2, length=16, vocabulary=60, seed=0):
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(vocabulary, (rows, length + 1), generator=generator)
    return {
        "tokens": text[:, :-1],
        "labels": text[:, 1:],
        "position_ids": torch.arange(length).repeat(rows, 1),
        "loss_mask": (torch.rand(rows, length, generator=generator) < 0.8).float(),
    }


def call(model, batch, with_labels=True, **more):
    labels = {"labels": batch["labels"], "loss_mask": batch["loss_mask"]} if with_labels else {}
    return model(batch["tokens"], batch["position_ids"], batch.get("attention_mask"), **labels, **more)


def with_prefix(tensors, prefix):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def stack_experts(tensors):
    """Megatron's tensor for each expert, as our one for all."""
    stacked = {key: value for key, value in tensors.items() if "local_experts" not in key}
    for key in (key for key in tensors if "local_experts.0." in key):
        keys = (key.replace("local_experts.0.", f"local_experts.{e}.") for e in range(len(tensors)))
        stacked[key.replace("local_experts.0.", "")] = torch.stack([tensors[k] for k in keys if k in tensors])
    return stacked


def load_stage(model, state):
    """Load this stage's part of a whole model's state dict."""
    own = {}
    for local, layer in enumerate(model.decoder.layers):
        whole = with_prefix(state, f"decoder.layers.{layer.layer_number - 1}.")
        own |= {f"decoder.layers.{local}.{key}": value for key, value in whole.items()}
    for name, sharded in model.sharded_state_dict().items():
        if ".layers." not in name:
            own[name] = state[sharded.key]
    model.load_state_dict(
        own | {k: v for k, v in state.items() if k.startswith("mtp.") and model.post_process}
    )


def own_part(batch, packed):
    """Context parallelism cuts each packed sequence on its own."""
    cuts = packed.cu_seqlens_q[1:].tolist() if packed else []
    parts = [
        get_batch_on_this_cp_rank({key: value.tensor_split(cuts, 1)[index] for key, value in batch.items()})
        for index in range(len(cuts) + 1)
    ]
    return {key: torch.cat([part[key] for part in parts], 1) for key in batch}


def step(fields, arguments, batches, state=None, lm_weight=1.0, **more):
    """One step over `batches`, dealt to the data-parallel ranks. Give all ranks' results to `combine`."""
    config = make_config(**fields, finalize_model_grads_func=finalize_model_grads)
    chunks = config.virtual_pipeline_model_parallel_size
    models = [make_model(config, stage, **arguments) for stage in (range(chunks) if chunks else [None])]
    for model in models if state else ():
        load_stage(model, state)
    wrapped = [DistributedDataParallel(config, DistributedDataParallelConfig(), model) for model in models]
    ranks, rank = mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank()
    own, metrics = batches[rank::ranks], []

    def forward_step(iterator, model):
        batch = own_part(next(iterator), more.get("packed_seq_params"))
        mask = batch["loss_mask"]

        def loss(each):
            total = (each * mask).sum()
            return total * lm_weight, mask.sum().int(), {"sum": total.detach()}

        return call(model, batch, padding_mask=batch.get("padding_mask"), **more), loss

    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(own) for _ in models],
        model=wrapped,
        num_microbatches=len(own),
        seq_length=own[0]["tokens"].shape[1],
        micro_batch_size=len(own[0]["tokens"]),
        first_sample=0,
        metrics=metrics,
    )
    placed = [placed for model in models for placed in placed_tensors(model)]
    counts_loss = mpu.get_tensor_model_parallel_rank() == 0
    return {
        "loss": sum(report["sum"].item() for report in reports) * counts_loss,
        "weights": [(p.key, p.sharding, p.tensor.detach()) for p in placed],
        "grads": [(p.key, p.sharding, p.tensor.main_grad) for p in placed if p.tensor.requires_grad],
        "metrics": {(*key, i * ranks + rank): v for i, each in enumerate(metrics) for key, v in each.items()},
    }


def run_layouts(jobs):
    """`jobs[layout][name]` are the keywords of `step`. Returns combined results, under the same keys."""
    results = {}
    for world in sorted({world_size(layout) for layout in jobs}):
        own = {layout: named for layout, named in jobs.items() if world_size(layout) == world}
        ranks = launch(world, _steps, own)
        for layout, named in own.items():
            results[layout] = {name: combine([rank[layout][name] for rank in ranks]) for name in named}
    return results


def _steps(jobs):
    results = {}
    for layout, named in jobs.items():
        added = enter(layout)
        results[layout] = {
            name: step(**job | {"fields": job["fields"] | added}) for name, job in named.items()
        }
    return results


def size_of(axis, layout):
    return int(next(iter(re.findall(rf"\b{axis}(\d+)", layout)), 1))


def world_size(layout):
    return math.prod(size_of(axis, layout) for axis in ("tp", "cp", "pp", "dp"))


def combine(results):
    """The summed loss, and whole tensors by key. Replicas must agree."""
    whole = {"loss": sum(result["loss"] for result in results), "weights": {}, "grads": {}, "metrics": {}}
    for result in results:
        for key, value in result["metrics"].items():
            torch.testing.assert_close(whole["metrics"].setdefault(key, value), value)
        for kind in ("weights", "grads"):
            for key, sharding, local in result[kind]:
                tensor = whole[kind].setdefault(key, local.new_full(sharding.shape, torch.nan))
                for piece in sharding.pieces():
                    earlier, part = tensor[piece.in_whole], local[piece.local]
                    assert earlier.isnan().all() or torch.allclose(earlier, part, atol=1e-7), key
                    earlier.copy_(part)
    return whole


def assert_same(got, expected, tolerance):
    assert got.keys() == expected.keys()
    errors = {key: relative_error(got[key], expected[key]) for key in expected}
    assert not {key: error for key, error in errors.items() if not error <= tolerance}
