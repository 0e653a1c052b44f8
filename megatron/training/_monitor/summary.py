"""What a run says about itself before its first step."""

import math
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.sharded_module import inner
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm
from megatron.core.transformer._features import as_list
from megatron.core.utils import get_model_config
from megatron.training._data.splitting import Split
from megatron.training._flags import others, schedules
from megatron.training.global_vars import get_tokenizer


def describe(args: Namespace, model: Sequence[Any]) -> str:
    """A collective."""
    config = get_model_config(model[0])
    rows = [
        ("layout", _layout(args)),
        ("batch", _batch(args)),
        ("kernels", _kernels(args, config)),
        *(("note", note) for note in _notes(args)),
    ]
    first = describe_model(args, model, get_tokenizer().vocab_size)
    return "\n".join([first, *(_row(name, text) for name, text in rows)])


def describe_model(args: Namespace, model: Sequence[Any], vocab_size: int) -> str:
    config = get_model_config(model[0])
    rows = [
        ("model", _model(args, vocab_size)),
        *_experts(args, config),
        ("parameters", _parameters(config, model)),
    ]
    return "\n".join(_row(name, text) for name, text in rows)


def describe_data(args: Namespace, splits: Sequence[Split | None]) -> str:
    sizes = [
        "no" if split is None else f"{split.length:,}" if split.length else "your own" for split in splits
    ]
    text = "{} train, {} validation and {} test samples".format(*sizes)
    if args.eval_iters and splits[1] is None:
        text += "; to validate, give the validation split more documents"
    return _row("data", text)


def _row(name: str, text: str) -> str:
    return textwrap.fill(
        text, 160, initial_indent=f"{name + ':':<12}", subsequent_indent=" " * 12, break_on_hyphens=False
    )


def _model(args: Namespace, vocab_size: int) -> str:
    activation = "SwiGLU" if args.swiglu else "squared ReLU" if args.squared_relu else "GELU"
    heads = (
        "latent attention" if args.multi_latent_attention else f"{args.num_query_groups} for keys and values"
    )
    output = "untied" if args.untie_embeddings_and_output_weights else "tied"
    return (
        f"{args.num_layers} layers, hidden size {args.hidden_size}, {args.num_attention_heads} heads "
        f"({heads}), {activation}, {args.normalization}, {args.position_embedding_type} positions, "
        f"vocabulary {vocab_size:,}, {output} output"
    )


def _experts(args: Namespace, config: Any) -> Iterator[tuple[str, str]]:
    moe_layers = sum(config.moe_layer_pattern)
    if moe_layers < args.num_layers:
        yield "dense MLP", f"width {args.ffn_hidden_size} in {args.num_layers - moe_layers} layers"
    if moe_layers:
        shared, factor = args.moe_shared_expert_intermediate_size, args.moe_expert_capacity_factor
        yield (
            "experts",
            f"top-{args.moe_router_topk} of {args.num_moe_experts}, width {args.moe_ffn_hidden_size}"
            f"{f' and {shared} shared' if shared else ''}, in {moe_layers} layers; {_balancing(args)}; "
            f"{'dropless' if factor is None else f'capacity factor {factor}'}",
        )


def _balancing(args: Namespace) -> str:
    kinds, coeffs = as_list(args.moe_router_load_balancing_type), as_list(args.moe_aux_loss_coeff)
    ways = [f"{kind} {coeff}" for kind, coeff in zip(kinds, coeffs, strict=True) if coeff and kind != "none"]
    ways += [f"Sinkhorn (at most {args.moe_sinkhorn_max_iters} rounds)"] * ("sinkhorn" in kinds)
    ways += ["expert bias"] * args.moe_router_enable_expert_bias
    return f"balanced by {' and '.join(ways)}" if ways else "no load balancing (see --moe-aux-loss-coeff)"


def _parameters(config: Any, model: Sequence[Any]) -> str:
    tensors = [
        p for chunk in model for p in placed_tensors(inner(chunk)) if isinstance(p.tensor, torch.nn.Parameter)
    ]
    own = {p.key: (math.prod(p.sharding.shape), p.sharding.is_expert) for p in tensors}
    stages = comm.all_gather_objects(own, parallel_state.default_groups().pp)
    sizes = {key: size for stage in stages for key, size in stage.items()}.values()
    total, routed = sum(size for size, _ in sizes), sum(size for size, is_expert in sizes if is_expert)
    active = total - routed + routed * config.moe_router_topk // (config.num_moe_experts or 1)
    here = f", {sum(p.tensor.numel() for p in tensors):,} on rank 0" * (comm.size(comm.world()) > 1)
    return f"{total:,} total, {active:,} active for each token{here}"


def _layout(args: Namespace) -> str:
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    chunks = args.virtual_pipeline_model_parallel_size
    text = f"{args.world_size} rank{'s' * (args.world_size > 1)} = DP {args.data_parallel_size} x TP {tp}"
    text += f" x CP {args.context_parallel_size} x PP {pp}{f' ({chunks} virtual stages)' if chunks else ''}"
    if args.num_moe_experts:
        ep, etp = args.expert_model_parallel_size, args.expert_tensor_parallel_size
        text += f"; experts: EP {ep} x ETP {etp} x {args.world_size // (ep * etp * pp)} replicas"
        text += f", {args.moe_token_dispatcher_type} dispatcher" * (ep * etp > 1)
    return (
        text
        + "; sequence parallel" * args.sequence_parallel
        + "; distributed optimizer" * args.use_distributed_optimizer
    )


def _batch(args: Namespace) -> str:
    schedule, size = schedules.batch_schedule(args), args.global_batch_size
    accumulated = size // (args.micro_batch_size * args.data_parallel_size)
    start = f", starting from {schedule.running(0)}" * (schedule.running(0) != size)
    return (
        f"global {size} = micro {args.micro_batch_size} x DP {args.data_parallel_size} x {accumulated} "
        f"accumulated{start}; {size * args.seq_length:,} tokens a step, "
        f"{schedule.samples_for(args.train_iters) * args.seq_length:,} in {args.train_iters:,} steps"
    )


def _kernels(args: Namespace, config: Any) -> str:
    device, dtype = hardware.accelerator(), args.params_dtype
    where = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"CPU, threads for each rank: {torch.get_num_threads()}"
    )
    text = f"{str(dtype).removeprefix('torch.')} on {where}"
    if config.fp8:
        text += f"; FP8 by Transformer Engine: {config.fp8}, {config.fp8_recipe}"
    return f"{text}; {args._kernels.line()}"


def _notes(args: Namespace) -> Iterator[str]:
    yield from args._kernels.passed_over()
    for reason, flags in others.NO_EFFECT.items():
        if given := [flag for flag in args._line.others if flag in flags]:
            yield f"no effect here ({reason}): {' '.join(given)}"
    if "num_query_groups" in args._line.given and not args.group_query_attention:
        yield "--num-query-groups has no effect without --group-query-attention"
    exceptions = {
        "--moe-pad-expert-input-to-capacity": args.moe_pad_expert_input_to_capacity,
        "global_aux_loss": "global_aux_loss" in args.moe_router_load_balancing_type,
        "--fp8-format": args.fp8,
        "attention dropout on a GPU": args.attention_dropout and torch.cuda.is_available(),
    }
    if dependent := [name for name, applies in exceptions.items() if applies]:
        yield f"another parallel layout may give other results, because of {' and '.join(dependent)}"
