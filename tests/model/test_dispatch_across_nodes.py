"""One copy per node, on real ranks that are told they are on several nodes."""

import os
import sys
from copy import deepcopy

import pytest
import torch
from model_runs import MOE, TINY, make_config
from test_dispatcher import DTYPES, Multiply, Operations, inputs

from megatron.core import parallel_state
from megatron.core._kernels.dispatch import ExpertRanks
from megatron.core._parallel import comm
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from support.ranks import launch
from support.reference import ROOT

EXPERTS, EXPERTS_FIRST = 8, "ep-tp-cp-dp-pp"
LAYOUTS = [
    # The node of each rank, EP, ETP, the order of ranks, and the hops.
    ("00001111", 8, 1, None, 2),
    ("00112233", 8, 1, None, 2),
    ("00001111", 4, 2, None, 2),
    ("00112233", 2, 4, None, 2),
    ("00112233", 4, 2, EXPERTS_FIRST, 2),
    ("00001111", 2, 4, EXPERTS_FIRST, 2),
    ("00000111", 8, 1, None, 1),
]


def dispatcher_for(nodes, ep, etp=1, order=None, spare_slots=0, **fields):
    os.environ["GROUP_RANK"] = nodes[comm.rank(comm.world())]
    sizes = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes, **({"order": order} if order else {}))
    config = make_config(**TINY | MOE | sizes | {"num_moe_experts": EXPERTS} | fields)
    local = EXPERTS // ep + spare_slots
    first = parallel_state.get_expert_model_parallel_rank() * local
    return MoEAlltoAllTokenDispatcher(local, range(first, first + local), config)


def require_an_exact_round_trip(dispatcher, tokens, ids, probs, grad, by_expert=False):
    local, first = dispatcher.num_local_experts, dispatcher.local_expert_indices[0]

    def experts(rows, routing, assignments):
        is_local = (routing.experts >= 0) & (routing.experts < local)
        loads = torch.bincount(routing.experts[is_local], minlength=local).tolist()
        assert assignments == (loads if by_expert else sum(loads)) and is_local.any(1).all()
        return Multiply.apply(rows, routing.probs, (routing.experts + first + 1) * is_local)

    leaves = tokens.clone().requires_grad_(), probs.clone().requires_grad_()
    output = dispatcher(leaves[0], Routing(ids, leaves[1]))(experts)
    sharers = parallel_state.get_expert_tensor_parallel_world_size()
    factor = (sharers * (ids + 1).sum(1, keepdim=True)).to(tokens.dtype)
    expected = tokens * factor, grad * factor, sharers * probs * (ids != NOWHERE)
    torch.testing.assert_close((output, *torch.autograd.grad(output, leaves, grad)), expected, rtol=0, atol=0)


def all_to_alls(function, *arguments):
    """List the ranks of each."""
    sizes, start = [], comm.start_all_to_all
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comm, "start_all_to_all", lambda *a: sizes.append(comm.size(a[-1])) or start(*a))
        function(*arguments)
    return sizes


def check_layouts(rank):
    count = [9, 0, 1, 20, 0, 0, 0, 5][rank]
    for nodes, ep, etp, order, hops in LAYOUTS:
        dispatcher = dispatcher_for(nodes, ep, etp, order)
        cases = [inputs(rank, count, *dtypes) for dtypes in DTYPES]
        cases.append(inputs(rank, count, torch.float32, torch.float32, choices=2))  # Idle nodes.
        there = [len(set(nodes)), nodes.count("0")] if hops == 2 else [8]
        round_trip = there + there[::-1]
        for case in cases:
            sizes = all_to_alls(require_an_exact_round_trip, dispatcher, *case)
            assert sizes == [8, *round_trip, *round_trip]  # The counts, forward and backward.


def check_spare_slots_and_the_flag(rank):
    case = inputs(rank, 9, torch.float32, torch.float32, choices=2 * EXPERTS)
    require_an_exact_round_trip(deepcopy(dispatcher_for("00001111", 8, spare_slots=1)), *case, by_expert=True)
    plain = dispatcher_for("00001111", 8, moe_one_copy_per_node=False)
    assert all_to_alls(require_an_exact_round_trip, plain, *inputs(rank, 9, *DTYPES[0])) == [8] * 5


def check_a_node_sums_in_fp32_and_rank_order(rank):
    """Rank by rank, 2^24 + 1 - 2^24 + 1 is 1 in fp32, and 256 + 1 + 1 + 2 is 260 only if wider than bf16."""
    own = torch.tensor([[2.0**24, 256], [1, 1], [-(2.0**24), 1], [1, 2]], dtype=torch.bfloat16)[rank % 4]
    tokens = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    routing = Routing(torch.tensor([[3, 0, 2, 1], [7, 5, 6, 4]]), torch.ones(2, 4))
    dispatcher = dispatcher_for("00001111", 8)
    with Operations() as seen:
        output = dispatcher(tokens, routing)(lambda rows, *_: rows * own)
        output.sum().backward()
    assert output.tolist() == tokens.grad.tolist() == [[1, 260]] * 2
    assert not seen.float_atomics


def on_eight_ranks():
    rank = comm.rank(comm.world())
    check_layouts(rank)
    check_spare_slots_and_the_flag(rank)
    check_a_node_sums_in_fp32_and_rank_order(rank)


def test_rows_and_weights_arrive_exactly_over_two_hops_after_one_exchange_of_counts():
    launch(8, on_eight_ranks)


def bytes_between_nodes():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import node_bytes

    return node_bytes.measure_on_this_rank()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's counters of TCP connections.")
def test_the_bytes_between_two_nodes_are_within_5_percent_of_one_row_for_each_token():
    sent = launch(8, bytes_between_nodes)[0]
    assert sent["ideal"] < sent["nodes"] < 1.05 * sent["ideal"]
    assert sent["plain"] > 2.5 * sent["ideal"]


@pytest.mark.parametrize(
    "owners, sharers, ranks_per_node", [(2, 3, 2), (3, 2, 3), (8, 1, 3), (8, 1, 8), (8, 1, 1)]
)
def test_some_nodes_allow_no_second_hop(owners, sharers, ranks_per_node):
    assert ExpertRanks(1, owners, sharers).by_node(ranks_per_node) is None
