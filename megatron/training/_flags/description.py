"""A run's settings in words, as the trainer prints them at start-up, and the planner too."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list, linear_layers, uses_sinkhorn
from megatron.core.transformer._moe_features import uses_quantiles
from megatron.core.transformer._settings.attention import window_of
from megatron.training._flags import schedules
from megatron.training._flags.args import Args

_WIDTH, _INDENT = 110, 12
_LONGEST_UNBROKEN_CLAUSE = 60
_UNBREAKABLE_SPACE = "\N{NO-BREAK SPACE}"
_OPTIMIZERS = {"adam": "AdamW", "sgd": "SGD", "muon": "Muon and AdamW", "dist_muon": "Muon and AdamW"}
_SINKS = {"learnable": "learnable attention sinks", "off-by-one": "fixed attention sinks"}


def rows(named_texts: Iterable[tuple[str, str]]) -> str:
    return "\n".join(_row(name, text) for name, text in named_texts)


def _row(name: str, text: str) -> str:
    """Break a long line between its clauses, so that a search still finds "experts: cpp"."""
    clauses = (
        clause.replace(" ", _UNBREAKABLE_SPACE) if len(clause) <= _LONGEST_UNBROKEN_CLAUSE else clause
        for clause in re.split(r"(?<=[,;]) ", text)
    )
    lines = textwrap.fill(
        " ".join(clauses),
        _WIDTH,
        initial_indent=f"{name}:".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
        break_long_words=False,
    )
    return lines.replace(_UNBREAKABLE_SPACE, " ")


def of_model(c: GPTConfig) -> str:
    output = "untied" if c.untie_embeddings_and_output_weights else "tied"
    parts = [
        f"{c.num_layers} layers, hidden size {c.hidden_size}, {c.num_attention_heads} heads "
        f"({c.heads.description}), {_activation(c)}, {c.normalization}, "
        f"{c.position_embedding_type} positions, vocabulary {c.vocab_size:,}, {output} output",
        *_attention(c),
    ]
    if c.use_mup:
        parts.append(f"muP from hidden size {c.mup_base_hidden_size}")
    if c.spec:
        parts.append(f"layers of --spec {' '.join(c.spec)}")
    return "; ".join(parts)


def _attention(c: GPTConfig) -> Iterator[str]:
    layers = [number for number, is_linear in enumerate(linear_layers(c), 1) if not is_linear]
    reaches = [back for back, _ in (window_of(c, number) for number in layers) if back >= 0]
    if reaches:
        yield f"a window of {reaches[0] + 1:,} tokens in {len(reaches)} of {c.num_layers} layers"
    if layers and c.softmax_type in _SINKS:
        yield _SINKS[c.softmax_type]


def _activation(c: GPTConfig) -> str:
    names = {"SwiGLU": c.swiglu, "quick GEGLU": c.quick_geglu, "squared ReLU": c.squared_relu}
    text = next((name for name, is_chosen in names.items() if is_chosen), "GELU")
    if c.activation_func_clamp_value is not None:
        text += f" clamped at {c.activation_func_clamp_value:g}"
    if c.glu_linear_offset:
        text += f" with an offset of {c.glu_linear_offset:g}"
    return text


def of_mlps(c: GPTConfig) -> Iterator[tuple[str, str]]:
    moe_layers = sum(c.moe_layer_pattern)
    if moe_layers < c.num_layers:
        yield "dense MLP", f"width {c.ffn_hidden_size} in {c.num_layers - moe_layers} layers"
    if not moe_layers:
        return
    sizes = f"top-{c.moe_router_topk} of {c.num_moe_experts}, width {c.moe_ffn_hidden_size}"
    if c.moe_latent_size:
        sizes += f" on a latent of {c.moe_latent_size}"
    if c.moe_shared_expert_intermediate_size:
        sizes += f" and {c.moe_shared_expert_intermediate_size} shared"
    factor = c.moe_expert_capacity_factor
    parts = [f"{sizes}, in {moe_layers} layers", _balancing(c)]
    parts.append("dropless" if factor is None else f"capacity factor {factor}")
    if c.moe_router_class:
        parts.append(f"routed by {c.moe_router_class}")
    yield "experts", "; ".join(parts)


def _balancing(c: GPTConfig) -> str:
    losses = zip(as_list(c.moe_router_load_balancing_type), as_list(c.moe_aux_loss_coeff), strict=True)
    ways = [f"{kind} {coefficient}" for kind, coefficient in losses if coefficient and kind != "none"]
    if uses_sinkhorn(c):
        ways.append(f"Sinkhorn (at most {c.moe_sinkhorn_max_iters} rounds)")
    if uses_quantiles(c):
        ways.append("quantiles")
    if c.moe_router_enable_expert_bias:
        ways.append("expert bias")
    return f"balanced by {' and '.join(ways)}" if ways else "no load balancing (see --moe-aux-loss-coeff)"


def of_optimizer(args: Args) -> str:
    schedule = f"{args.lr_decay_style} decay to {args.min_lr:g}"
    if args.lr_decay_style == "constant":
        schedule = "constant"
    clipping = f"gradient norm clipped at {args.clip_grad:g}" if args.clip_grad else "no clipping"
    name = _OPTIMIZERS.get(args.optimizer, args.optimizer)
    return f"{name}; learning rate {args.lr:g}, {schedule}; weight decay {args.weight_decay:g}; {clipping}"


def of_layout(args: Args) -> str:
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    ranks = "1 rank" if args.world_size == 1 else f"{args.world_size} ranks"
    text = f"{ranks} = DP {args.data_parallel_size} x TP {tp} x CP {args.context_parallel_size} x PP {pp}"
    if args.virtual_pipeline_model_parallel_size:
        text += f" ({args.virtual_pipeline_model_parallel_size} virtual stages)"
    if args.num_moe_experts:
        ep, etp = args.expert_model_parallel_size, args.expert_tensor_parallel_size
        text += f"; experts: EP {ep} x ETP {etp} x expert DP {args.world_size // (ep * etp * pp)}"
        if ep * etp > 1:
            text += f", {args.moe_token_dispatcher_type} dispatcher"
    if args.sequence_parallel:
        text += "; sequence parallel"
    if args.use_distributed_optimizer:
        text += "; distributed optimizer"
    return text


def of_batch(args: Args) -> str:
    size, first_size = args.global_batch_size, schedules.batch_schedule(args).running(0)
    accumulated = size // (args.micro_batch_size * args.data_parallel_size)
    factors = f"micro {args.micro_batch_size} x DP {args.data_parallel_size} x {accumulated} accumulated"
    text = f"global {size} = {factors}"
    if first_size != size:
        text += f", starting from {first_size}"
    return f"{text}; {size * args.seq_length:,} tokens a step"
