"""Tiny Hugging Face models, and the calls with which RL trainers run them through mbridge."""

import copy

import safetensors
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config, unwrap_model
from support.cuda_on_cpu import map_cuda_to_cpu

VOCABULARY, LENGTHS, LEARNING_RATE = 64, (5, 8, 3), 0.1
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}  # fmt: skip
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_YARN = {
    "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16,
    "mscale": 1.0, "mscale_all_dim": 1.0,
}  # fmt: skip
_DEEPSEEK = {
    "num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
    "first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8, "v_head_dim": 12, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0,
}  # fmt: skip

# The model's type, its config, and what mbridge must be told because its own table says otherwise.
MODELS = {
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"head_dim": 16, "norm_topk_prob": True}, {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "head_dim": 8}, {"moe_router_pre_softmax": False}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"n_group": 2, "rope_scaling": _YARN},
        {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
    ),
    "moonlight": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None}, {}),
    "qwen2_moe": (
        "qwen2_moe",
        _EXPERTS | {"shared_expert_intermediate_size": 24},
        {"moe_shared_expert_gate": True},
    ),
    "llama": ("llama", {}, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3_tied": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, {}),
}


def map_cuda():
    """mbridge's reader of DeepSeek-V3 names CUDA to safetensors too."""
    map_cuda_to_cpu()
    safe_open = safetensors.safe_open
    safetensors.safe_open = lambda path, framework, **options: safe_open(path, framework, device="cpu")


def start(tp=1, pp=1, vpp=None, cp=1, ep=1, etp=None):
    mpu.destroy_model_parallel()
    sizes = {
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    mpu.initialize_model_parallel(tp, pp, vpp, **sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(7)


def published(name, folder, **changes):
    """The same random model on each rank, saved in `folder`. bf16 holds its weights exactly."""
    model_type, settings, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        weight.copy_((0.15 * torch.randn_like(weight) + ("norm" in key)).bfloat16())
    if dist.get_rank() == 0:
        model.save_pretrained(folder, max_shard_size="100KB")  # Its DeepSeek-V3 needs an index.
    dist.barrier()
    return model


def stored_in(folder):
    return {key: weight for file in folder.glob("*.safetensors") for key, weight in load_file(file).items()}


def bridge_to(name, folder, dtype=torch.float32, **extra):
    from mbridge import AutoBridge

    config = transformers.AutoConfig.from_pretrained(folder)
    if rope := getattr(config, "rope_parameters", None):  # mbridge reads the fields of transformers 4.
        config.rope_theta = rope["rope_theta"]
        if rope["rope_type"] != "default":
            vars(config)["rope_scaling"] = rope
    bridge = AutoBridge.from_config(config)  # Its DeepSeek-V3 reads weights only as bf16.
    precision = {"params_dtype": dtype, "pipeline_dtype": dtype, "bf16": dtype == torch.bfloat16}
    bridge.set_extra_args(**precision, **MODELS[name][2], **extra)
    return bridge


def sequences(replica):
    """Each has one token more than its length, for the last label."""
    generator = torch.Generator().manual_seed(replica)
    return [torch.randint(VOCABULARY, (length + 1,), generator=generator) for length in LENGTHS]


def outputs_of(reference, replica):
    """[tokens, outputs], with each sequence run alone."""
    return torch.cat([reference(ids[None, :-1]).logits[0] for ids in sequences(replica)])


def labels_of(replica):
    return torch.cat([ids[1:] for ids in sequences(replica)])


def _packed():
    """The token in each of this rank's places, or -1 for padding, and where the sequences lie."""
    cp, rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
    unit = 2 * cp * mpu.get_tensor_model_parallel_world_size()
    own, ends = [], [0]
    for tokens in torch.arange(sum(LENGTHS)).split(LENGTHS):
        padded = torch.nn.functional.pad(tokens, (0, -len(tokens) % unit), value=-1)
        pieces = padded.chunk(2 * cp)
        own += [pieces[rank], pieces[-1 - rank]]
        ends.append(ends[-1] + len(padded))
    cuts = torch.tensor(ends, dtype=torch.int32)
    longest = int(cuts.diff().max())
    return torch.cat(own), PackedSeqParams("thd", cuts, cuts, cuts, cuts, longest, longest)


def run(model, loss_of=None):
    """Two equal packed micro-batches through the schedule, and backward if there is a loss.

    On the last stage it returns this rank's tokens, by number, and their outputs.
    """
    places, packing = _packed()
    is_real = places >= 0
    ids = torch.cat([row[:-1] for row in sequences(mpu.get_data_parallel_rank())])[places][None]
    unpacked = torch.zeros(len(LENGTHS), max(LENGTHS), dtype=torch.long)

    def loss_func(output):
        own = output[0, is_real]
        loss = loss_of(own, places[is_real]).sum() / sum(LENGTHS) if loss_of else own.new_zeros(())
        return loss, {"output": own.detach()}

    def forward_step(_, chunk):
        given = ids if unwrap_model(chunk).pre_process else unpacked  # verl packs on the first stage only.
        output = chunk(input_ids=given, attention_mask=None, position_ids=unpacked, packed_seq_params=packing)
        return output, loss_func

    with torch.set_grad_enabled(loss_of is not None):
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(()) for _ in model],
            model=model,
            num_microbatches=2,
            seq_length=1,
            micro_batch_size=1,
            forward_only=loss_of is None,
        )
    return (places[is_real], reports[0]["output"]) if reports else None


def token_losses(logits, tokens):
    labels = labels_of(mpu.get_data_parallel_rank())[tokens]
    return tensor_parallel.vocab_parallel_cross_entropy(logits[:, None], labels[:, None])


def sgd_for(model):
    settings = OptimizerConfig(
        optimizer="sgd", lr=LEARNING_RATE, weight_decay=0, clip_grad=0, use_distributed_optimizer=True
    )
    return get_megatron_optimizer(config=settings, model_chunks=model)


def train(model, optimizer, loss_of):
    get_model_config(model[0]).finalize_model_grads_func = finalize_model_grads
    for chunk in model:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    run(model, loss_of)
    assert optimizer.step()[0]


def train_reference(reference, loss_of):
    """The same step in plain torch, on the sequences of all replicas."""
    replicas = range(mpu.get_data_parallel_world_size())
    losses = [loss_of(outputs_of(reference, replica), labels_of(replica)) for replica in replicas]
    torch.stack(losses).mean().backward()
    torch.optim.SGD(reference.parameters(), LEARNING_RATE).step()
