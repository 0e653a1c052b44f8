"""A small MoE model in chunks, and its objective as one process backpropagates it, in float64."""

import dataclasses
from functools import partial

import torch

from megatron.core import parallel_state
from megatron.core._base.sharding import placed_tensors
from megatron.core._step.microbatches import Microbatch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank

VOCABULARY, LENGTH, ROWS, FIRST_SAMPLE = 32, 8, 2, 40
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-12)


@dataclasses.dataclass
class Case:
    microbatches: int = 4
    """In the global batch."""
    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    cp: int = 1
    loss: str = "token mean"
    mask: str = "uneven"
    lm_weight: float = 1.0
    grad_scale: float = 1.0
    tied: bool = False
    overlap: bool = False
    model: dict = dataclasses.field(default_factory=dict)
    placement: dict = dataclasses.field(default_factory=dict)


def make_config(case, **layout):
    settings = {
        "num_layers": 4,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "ffn_hidden_size": 16,
        "num_moe_experts": 4,
        "add_bias_linear": False,
        "moe_aux_loss_coeff": 0.1,
        "moe_z_loss_coeff": 0.01,
        "init_method_std": 0.2,
        "params_dtype": torch.float64,
        "use_cpu_initialization": True,
        "calculate_per_token_loss": case.loss == "per token",
    }
    return TransformerConfig(**settings | case.model | layout)


def make_chunks(case, config):
    model_parallel_cuda_manual_seed(7)
    ranks, rank = config.pipeline_model_parallel_size, parallel_state.get_pipeline_model_parallel_rank()
    chunks = config.virtual_pipeline_model_parallel_size
    return [
        GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, vp_stage=chunk if chunks else None),
            VOCABULARY,
            LENGTH,
            pre_process=rank == chunk == 0,
            post_process=(rank, chunk) == (ranks - 1, (chunks or 1) - 1),
            share_embeddings_and_output_weights=case.tied,
            position_embedding_type="rope",
            vp_stage=chunk if chunks else None,
        )
        for chunk in range(chunks or 1)
    ]


def make_batch(case, index):
    generator = torch.Generator().manual_seed(index)
    length = LENGTH - 2 * (index % 3) if case.placement.get("variable_seq_lengths") else LENGTH
    tokens, labels = torch.randint(VOCABULARY, (2, ROWS, length), generator=generator)
    mask = (torch.rand(ROWS, length, generator=generator) < 0.7).double()
    if case.mask == "empty shard":
        mask[:, 2:6] = 0
    elif case.mask == "nothing":
        mask[:] = 0
    return {"tokens": tokens, "labels": labels, "mask": mask}


def one_process(case):
    """Gradients by checkpoint key, and each micro-batch's summed loss and router metrics."""
    [model] = make_chunks(case, make_config(case))
    batches = [make_batch(case, index) for index in range(case.microbatches)]
    all_tokens = max(sum(batch["mask"].sum().item() for batch in batches), 1)
    sums, metrics = [], []
    for index, batch in enumerate(batches):
        # The routers weigh their losses by their tokens in per-token mode.
        aux_weight = 1 / all_tokens if case.loss == "per token" else 1 / len(batches)
        microbatch = Microbatch(FIRST_SAMPLE + index * ROWS, aux_weight)
        with microbatch.active():
            total = (model(batch["tokens"], None, None, labels=batch["labels"]) * batch["mask"]).sum()
        divisor = {
            "per token": all_tokens,
            "token mean": len(batches) * max(batch["mask"].sum().item(), 1),
            "pair": len(batches) * 10,
        }[case.loss]
        (case.lm_weight * total / divisor).backward()
        sums.append(total.item())
        metrics.append(microbatch.metrics)
    return {placed.key: placed.tensor.grad for placed in placed_tensors(model)}, sums, metrics


def loss_func(case, mask, losses):
    total = (losses * mask).sum()
    if case.loss == "pair":
        return case.lm_weight * total / 10, {"sum": total.detach()}
    loss, tokens = case.lm_weight * total, mask.sum().int()
    return loss, tokens, {"sum": total.detach(), "returned": (loss, tokens), "copies": (loss + 0, tokens + 0)}


def forward_step(case, batches, model):
    batch = get_batch_on_this_cp_rank(next(batches))
    return model(batch["tokens"], None, None, labels=batch["labels"]), partial(loss_func, case, batch["mask"])


def own_microbatches(case):
    ranks, rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    return range(rank, case.microbatches, ranks)


def run_schedule(case, chunks, step=forward_step, **keywords):
    own = own_microbatches(case)
    return get_forward_backward_func()(
        forward_step_func=partial(step, case),
        data_iterator=[(make_batch(case, index) for index in own) for _ in chunks],
        model=chunks,
        num_microbatches=len(own),
        seq_length=LENGTH,
        micro_batch_size=ROWS,
        first_sample=FIRST_SAMPLE,
        **keywords,
    )
