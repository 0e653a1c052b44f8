"""The dispatchers on real ranks, around experts simple enough to be written as a formula."""

from collections import Counter

import pytest
import torch
from model_runs import MOE, TINY, enter, make_config
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.core import parallel_state
from megatron.core._parallel import comm
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from support.ranks import launch

EXPERTS, TOPK, HIDDEN = 8, 3, 6
LAYOUTS = ["dp4-ep4-alltoall", "dp4-ep2-etp2-alltoall", "dp4-ep4-allgather", "dp4-ep2-etp2-allgather"]
DTYPES = [(torch.bfloat16, torch.float32), (torch.float16, torch.float64), (torch.float64, torch.float64)]


def inputs(rank, count, dtype, wide, choices=EXPERTS):
    """Tokens, ids, weights and the output's gradient. A fifth of the choices and token 0 are dropped."""
    generator = torch.Generator().manual_seed(rank)
    ids = torch.rand(count, choices, generator=generator).topk(min(TOPK, choices)).indices
    ids[torch.rand(ids.shape, generator=generator) < 0.2] = NOWHERE
    ids[:1] = NOWHERE
    tokens, grad = torch.randint(-3, 4, (2, count, HIDDEN), generator=generator).to(dtype)
    return tokens, ids, torch.rand(ids.shape, generator=generator, dtype=wide), grad


class Multiply(torch.autograd.Function):
    """Expert e multiplies by e + 1. A weight's gradient is the weight itself, to show any rounding."""

    @staticmethod
    def forward(ctx, rows, probs, factors):
        ctx.save_for_backward(probs, factors)
        return rows * factors.sum(1, keepdim=True).to(rows.dtype)

    @staticmethod
    def backward(ctx, grad):
        probs, factors = ctx.saved_tensors
        return grad * factors.sum(1, keepdim=True).to(grad.dtype), probs * (factors > 0), None


def round_trip(layer, tokens, ids, probs, grad):
    def experts(rows, routing, assignments):
        local = (routing.experts >= 0) & (routing.experts < layer.num_local_experts)
        assert assignments == local.sum() and rows.is_contiguous()
        return Multiply.apply(
            rows, routing.probs, (routing.experts + layer.local_expert_indices[0] + 1) * local
        )

    leaves = tokens.clone().requires_grad_(), probs.clone().requires_grad_()
    output = layer.token_dispatcher(leaves[0], Routing(ids, leaves[1]))(experts)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def make_layer(layout, **fields):
    sizes = {"num_moe_experts": EXPERTS, "moe_router_topk": TOPK}
    return MoELayer(make_config(**TINY | MOE | sizes | enter(layout) | fields))


def check_round_trips():
    rank = comm.rank(comm.world())
    for layout in LAYOUTS:
        layer, sharers = make_layer(layout), parallel_state.get_expert_tensor_parallel_world_size()
        count = [9, 0, 1, 20][rank] if "alltoall" in layout else 9
        cases = [inputs(rank, count, *dtypes) for dtypes in DTYPES]
        cases.append(inputs(rank, count, torch.float32, torch.float32, choices=2))  # Idle ranks.
        for tokens, ids, probs, grad in cases:
            factor = (sharers * (ids + 1).sum(1, keepdim=True)).to(tokens.dtype)
            expected = tokens * factor, grad * factor, sharers * probs * (ids != NOWHERE)
            torch.testing.assert_close(round_trip(layer, tokens, ids, probs, grad), expected, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.float_atomics = Counter(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        self.names[name] += 1
        if name.startswith(("index_add", "scatter_add", "index_put")) and args[0].is_floating_point():
            self.float_atomics.append(name)
        return operation(*args, **(kwargs or {}))


def check_sums_are_in_fp32_and_rank_order():
    """Rank by rank, 2^24 + 1 - 2^24 + 1 is 1 in fp32, and 256 + 1 + 1 + 2 is 260 only if wider than bf16."""
    layer, rank = make_layer("dp4-ep4-alltoall"), comm.rank(comm.world())
    own = torch.tensor([[2.0**24, 256], [1, 1], [-(2.0**24), 1], [1, 2]], dtype=torch.bfloat16)[rank]
    tokens = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    routing = Routing(torch.tensor([[0, 2, 4, 6], [7, 1, 3, 5]]), torch.ones(2, 4))
    with Operations() as seen:
        output = layer.token_dispatcher(tokens, routing)(lambda rows, *_: rows * own)
        output.sum().backward()
    assert output.tolist() == tokens.grad.tolist() == [[1, 260]] * 2
    assert not seen.float_atomics


def collectives_of_a_layer(layout):
    """What one layer does, forward and backward, in order."""
    layer, events = make_layer(layout, moe_shared_expert_intermediate_size=8), []

    def logged(name, start):
        def logged_start(tensor, *arguments):
            events.append(name)
            assert name != "all_to_all" or tensor[:1].nbytes % 16 == 0
            pending = start(tensor, *arguments)
            return comm.Pending(lambda: events.append("wait") or pending.wait())

        return lambda *arguments: (logged_start if comm.size(arguments[-1]) > 1 else start)(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_to_all", "all_gather", "reduce_scatter", "all_reduce"):
            patch.setattr(comm, f"start_{name}", logged(name, getattr(comm, f"start_{name}")))
        layer.shared_experts.register_forward_hook(lambda *_: events.append("shared"))
        layer(torch.randn(5, 2, 32, requires_grad=True))[0].sum().backward()
    return " ".join(events)


def on_four_ranks():
    check_round_trips()
    check_sums_are_in_fp32_and_rank_order()
    return [collectives_of_a_layer(f"dp4-ep4-{kind}") for kind in ("alltoall", "allgather")]


def test_rows_and_weights_arrive_exactly_in_few_collectives_that_overlap_the_shared_expert():
    for all_to_all, all_gather in launch(4, on_four_ranks):
        assert all_to_all == "all_to_all wait all_to_all shared wait" + " all_to_all wait" * 3
        assert all_gather == (
            "all_gather all_gather shared wait wait reduce_scatter wait "
            "all_gather wait reduce_scatter reduce_scatter wait wait"
        )
