"""An MoE that computes what a dense checkpoint did.

Each expert is a copy of the dense MLP, or one of its G slices if it is 1/G as wide. The G slices of a copy
get the same router row, so a token picks whole copies. The sum of a token's routing weights is divided out of
the experts' output. Where that sum is not fixed, the router starts with logits near zero and the sum is taken
for those, which gives the factor of arXiv 2410.07524. A shared expert starts with an output of zero.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from megatron.core._base.sharding import Sharding
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer._features import uses_sinkhorn
from megatron.training._checkpoint.editing import in_its_shape
from megatron.training._flags.args import Args

_EXPERTS, _SHARED, _ROUTER = ".mlp.experts.", ".mlp.shared_experts.", ".mlp.router."
_FIRST_LOGITS = 0.02
"""Their standard deviation, for inputs of 1."""


def problems(args: Args, dense: Mapping[str, Any]) -> Iterator[str]:
    """Say why the model of `args` could not start at the loss of the one with the flags `dense`."""
    if dense["num_moe_experts"]:
        yield f"It already has {dense['num_moe_experts']} experts; drop --moe-use-upcycling."
        return
    experts, topk, groups = args.num_moe_experts or 0, args.moe_router_topk, args.moe_router_num_groups
    width, wide = args.moe_ffn_hidden_size, dense["ffn_hidden_size"]
    if wide % width:
        yield f"--moe-ffn-hidden-size {width} does not divide its MLP width; give {wide} or a divisor."
    else:
        counts = {f"--num-experts {experts}": experts, f"--moe-router-topk {topk}": topk}
        if groups and args.moe_router_group_topk:
            counts[f"The size of each of --moe-router-num-groups {groups}"] = experts // groups
        for name in (name for name, count in counts.items() if count % (wide // width)):
            yield f"{name} must be a multiple of {wide // width}, the experts that make up its MLP of {wide}."
        if args.moe_upcycling_granularity not in (1, wide // width):
            yield (
                f"--moe-upcycling-granularity {args.moe_upcycling_granularity} does not cut its MLP of "
                f"{wide} into experts of --moe-ffn-hidden-size {width}; drop one of the two."
            )
    if args.moe_latent_size:
        yield "--moe-latent-size puts projections around the experts, so none can copy its MLP; drop it."
    if args.moe_router_class:
        yield "--moe-router-class may give the experts any total weight; add it later, with --finetune."
    if args.moe_router_force_load_balancing and wide != width:
        yield "--moe-router-force-load-balancing would mix the slices of the MLP at random; drop it."


def request(weights: list[ShardedTensor], slices: int) -> list[ShardedTensor]:
    """List what to load from the dense checkpoint, straight into `weights`."""
    dense = [t for t in weights if not any(part in t.key for part in (_EXPERTS, _SHARED, _ROUTER))]
    return dense + [one for stack in weights if _EXPERTS in stack.key for one in _experts(stack, slices)]


def _experts(stack: ShardedTensor, slices: int) -> Iterator[ShardedTensor]:
    """Yield each of this rank's experts, as a part of the dense tensor."""
    by_expert, *widths = stack.sharding.splits  # The output bias has no width.
    shape = list(stack.sharding.shape[1:])
    for width in widths:
        shape[width.dim - 1] *= slices
    count = stack.sharding.local_shape[0]
    for local, data, flat_range in _by_expert(stack):
        number = by_expert.index * count + local
        splits = tuple(
            replace(w, dim=w.dim - 1, index=number % slices * w.parts + w.index, parts=slices * w.parts)
            for w in widths
        )
        key = stack.key.replace(_EXPERTS, ".mlp.")
        yield ShardedTensor(key, data, Sharding(tuple(shape), splits), flat_range=flat_range)


def _by_expert(stack: ShardedTensor) -> Iterator[tuple[int, Tensor, range | None]]:
    """Yield each expert's number on this rank, and its values. Sharded weights give a flat range of them."""
    held, (count, *shape) = stack.flat_range, stack.sharding.local_shape
    size = math.prod(shape)
    for number in range(count):
        if held is None:
            yield number, stack.data[number], None
            continue
        first = number * size
        start, stop = max(held.start, first), min(held.stop, first + size)
        if start < stop:
            values = stack.data[start - held.start : stop - held.start]
            yield number, values, range(start - first, stop - first)


def finish(args: Args, weights: list[ShardedTensor], slices: int) -> None:
    """Scale and tie what was loaded, so that the output is the dense MLP's.

    Routers, and the first layer of shared experts, keep their random values.
    """
    even_total = _total_of_even_weights(args)
    total = (even_total or 1) * (args.moe_router_topk_scaling_factor or 1)
    for tensor in weights:
        key, data = tensor.key, tensor.data
        if key.endswith(_EXPERTS + "linear_fc2.weight"):
            data.mul_(slices / total)
        elif key.endswith(_EXPERTS + "linear_fc2.bias"):
            data.div_(total)
        elif _SHARED + "linear_fc2." in key:
            data.zero_()
        elif key.partition(_ROUTER)[2] in ("weight", "bias", "expert_bias"):  # A subclass may have more.
            with in_its_shape(tensor) as rows:
                rows.copy_(rows[::slices].repeat_interleave(slices, 0))
            if even_total and args.init_method_std:
                data.mul_(min(_FIRST_LOGITS / (args.init_method_std * math.sqrt(args.hidden_size)), 1))


def _total_of_even_weights(args: Args) -> float | None:
    """Give the sum of a token's routing weights when all logits are zero, or None if it is always 1."""
    topk, score = args.moe_router_topk, args.moe_router_score_function
    share = topk / (args.num_moe_experts or 1)
    if uses_sinkhorn(args):
        return 0.5 if topk == 1 else share
    if score == "softmax":
        return share if args.moe_router_pre_softmax and share < 1 else None
    if topk > 1:
        return None
    return 0.5 if score == "sigmoid" else math.sqrt(math.log(2))
