"""What a run says about itself before its first step."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.sharded_module import inner
from megatron.core._base.sharding import placed_tensors
from megatron.core._base.wording import dtype_name
from megatron.core._parallel import comm
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.pipeline_parallel import _choice as schedule_choice
from megatron.core.transformer._features import linear_layers
from megatron.core.utils import get_model_config
from megatron.training._data.splitting import Split
from megatron.training._flags import description, schedules, validation
from megatron.training._flags.args import Args
from megatron.training._monitor import routers


def describe(args: Args, model: Sequence[Any]) -> str:
    """Describe the model, optimizer, layout, batch and kernels. It is a collective."""
    tokens = schedules.batch_schedule(args).samples_for(args.train_iters) * args.seq_length
    config = get_model_config(model[0])
    rows = [] if args.skip_train else [("optimizer", description.of_optimizer(args))]
    rows += [
        ("layout", description.of_layout(args)),
        ("batch", f"{description.of_batch(args)}, {tokens:,} in {args.train_iters:,} steps"),
        ("kernels", _kernels(args, config)),
    ]
    if idle_flags := [flag for flags in validation.without_effect(args).values() for flag in flags]:
        rows.append(("no effect", " ".join(idle_flags)))
    # Like a warning, a note stays on one line, so that a search finds all of it.
    notes = [f"{'note:':<12}{note}" for note in (*_notes(args), *routers.replica_notes(config, model))]
    return "\n".join([describe_model(validation.model_config(args), model), description.rows(rows), *notes])


def describe_model(config: GPTConfig, model: Sequence[Any]) -> str:
    parameters = _parameters(get_model_config(model[0]), model)
    return description.rows(
        [("model", description.of_model(config)), *description.of_mlps(config), ("parameters", parameters)]
    )


def describe_data(args: Args, splits: Sequence[Split | None]) -> str:
    train, valid, test = map(_length_in_words, splits)
    text = f"{train} train, {valid} validation and {test} test samples"
    if args.eval_iters and splits[1] is None:
        text += "; to validate, give the validation split more documents"
    return description.rows([("data", text)])


def _length_in_words(split: Split | None) -> str:
    if split is None:
        return "no"
    return f"{split.length:,}" if split.length else "your own"


def _parameters(config: Any, model: Sequence[Any]) -> str:
    tensors = [
        p for chunk in model for p in placed_tensors(inner(chunk)) if isinstance(p.tensor, torch.nn.Parameter)
    ]
    own = {p.key: (math.prod(p.sharding.shape), p.sharding.is_expert) for p in tensors}
    stages = comm.all_gather_objects(own, parallel_state.default_groups().pp)
    sizes = {key: size for stage in stages for key, size in stage.items()}.values()
    total = sum(size for size, _ in sizes)
    routed = sum(size for size, is_expert in sizes if is_expert)
    active = total - routed + routed * config.moe_router_topk // (config.num_moe_experts or 1)
    text = f"{total:,} total, {active:,} active for each token"
    if comm.size(comm.world()) > 1:
        text += f", {sum(p.tensor.numel() for p in tensors):,} on rank 0"
    return text


def _kernels(args: Args, config: Any) -> str:
    if hardware.accelerator().type == "cuda":
        where = torch.cuda.get_device_name()
    else:
        where = f"CPU, threads for each rank: {torch.get_num_threads()}"
    text = f"{dtype_name(args.params_dtype)} on {where}"
    if config.fp8:
        text += f"; FP8 by Transformer Engine: {config.fp8}, {config.fp8_recipe}"
    return f"{text}; {args._kernels.line()}"


def _notes(args: Args) -> Iterator[str]:
    yield from args._kernels.passed_over()
    samples_at_once = args.micro_batch_size * args.data_parallel_size
    yield from schedule_choice.notes(args, args.global_batch_size // samples_at_once)
    if "num_query_groups" in args._line.given and not args.group_query_attention:
        yield "--num-query-groups has no effect without --group-query-attention"
    if flags := _of_absent_attention(args):
        yield f"no effect here (--linear-attention-freq makes every layer linear): {' '.join(flags)}"
    exceptions = {
        "--moe-pad-expert-input-to-capacity": args.moe_pad_expert_input_to_capacity,
        "global_aux_loss": "global_aux_loss" in args.moe_router_load_balancing_type,
        "--fp8-format": args.fp8,
        "attention dropout on a GPU": args.attention_dropout and torch.cuda.is_available(),
    }
    if dependent := [name for name, applies in exceptions.items() if applies]:
        yield f"another parallel layout may give other results, because of {' and '.join(dependent)}"


def _of_absent_attention(args: Args) -> list[str]:
    """List the flags that only full attention reads, if no layer has it."""
    is_given = {
        "--qk-clip": args.qk_clip,
        "--log-max-attention-logit": args.log_max_attention_logit,
        "--softmax-type": args.softmax_type != "vanilla",
        "--attention-output-gate": args.attention_output_gate,
        "--window-size": args.window_size is not None,
        "--multi-latent-attention": args.multi_latent_attention,
    }
    is_all_linear = all(linear_layers(validation.model_config(args)))
    return [flag for flag, given in is_given.items() if given and is_all_linear]
