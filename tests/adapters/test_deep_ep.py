"""The flex dispatcher against a stand-in that has DeepEP's assertions."""

import logging
import os
from dataclasses import replace

import adapter_support
import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core._kernels._adapters.deep_ep import Job, obstacle
from megatron.core._kernels.dispatch import TorchRoute
from megatron.core._parallel.nodes import Spread
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
from support.ranks import launch
from support.trainer import run_here, words

LOCAL, TOPK = 2, 3


def round_trips(hidden=16, dtype=torch.bfloat16, **fields):
    """Expert e multiplies by e % 4 + 1. Rank 1 has no tokens, and a fifth of the choices are dropped."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sizes = {"num_moe_experts": LOCAL * ranks, "expert_model_parallel_size": ranks, "moe_router_topk": TOPK}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=1,
        moe_token_dispatcher_type="flex",
        **sizes,
        **fields,
    )
    dispatcher = MoEFlexTokenDispatcher(LOCAL, range(rank * LOCAL, (rank + 1) * LOCAL), config)

    def experts(rows, routing, assignments):
        is_local = (routing.experts >= 0) & (routing.experts < LOCAL)
        assert assignments == is_local.sum()
        factors = routing.probs * is_local * ((routing.experts + rank * LOCAL) % 4 + 1)
        return (rows * factors.sum(1, keepdim=True)).to(dtype)

    generator, count = torch.Generator().manual_seed(rank), 0 if rank == 1 else 11
    for _ in range(2):
        ids = torch.rand(count, LOCAL * ranks, generator=generator).topk(TOPK).indices
        ids[torch.rand(ids.shape, generator=generator) < 0.2] = -1
        tokens, grad = torch.randint(-2, 3, (2, count, hidden), generator=generator).to(dtype)
        probs = torch.randint(1, 3, ids.shape, generator=generator).float()
        leaves = tokens.requires_grad_(), probs.requires_grad_()
        found = dispatcher(tokens, Routing(ids, probs))(experts)
        expected = (tokens * (probs * (ids >= 0) * (ids % 4 + 1)).sum(1, keepdim=True)).to(dtype)
        results = [(output, *torch.autograd.grad(output, leaves, grad)) for output in (found, expected)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def observed(**settings):
    """Give DeepEP's calls and the warnings, on new groups."""
    import deep_ep

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    deep_ep.calls.clear()
    warnings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("megatron"), "warning", warnings.append)
        round_trips(**settings)
    return list(deep_ep.calls), warnings


def with_each_fault():
    adapter_support.install()
    import deep_ep

    outcomes = {"sound": observed(moe_flex_dispatcher_num_sms=8), "fp32": observed(dtype=torch.float32)}
    assert deep_ep.Buffer.num_sms == 8
    back, there = deep_ep.Buffer._back, deep_ep.Buffer._there

    def refuse(*_):
        raise RuntimeError("no NVLink")

    faults = {
        "results": ("_back", lambda self, rows, handle: back(self, rows, handle) * (1 + (self.rank == 0))),
        "weights": (
            "_there",
            lambda self, x, handle: there(self, x, handle) * (1 + (x.dtype == torch.float32)),
        ),
        "error": ("_check", refuse),
    }
    for name, fault in faults.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deep_ep.Buffer, *fault)
            outcomes[name] = observed()
    if dist.get_rank() == 1:
        adapter_support.install(runs_on="cuda")
    return outcomes | {"one rank": observed()}


JOURNEYS = ["dispatch", "combine"] * 2


def test_it_carries_the_tokens_only_after_it_has_agreed_with_our_dispatcher_on_every_rank():
    first, second = launch(2, with_each_fault)
    assert first.pop("sound") == second.pop("sound") == (["buffer", *JOURNEYS * 3], [])
    expected = {
        "fp32": ([], "it sums only bf16 rows"),
        "results": (["buffer", *JOURNEYS], "its results differed from ours"),
        "weights": (["buffer", *JOURNEYS], "its gradients of the routing weights differed from ours"),
        "error": (["buffer"], "no NVLink"),
        "one rank": ([], "needs a GPU"),
    }
    for name, (calls, reason) in expected.items():
        assert second[name] == (calls, []) and first[name][0] == calls, name
        (warning,) = first[name][1]
        assert warning.startswith("DeepEP is not used") and reason in warning


def train_with_each_dispatcher(flags):
    adapter_support.install()
    import deep_ep

    combine = TorchRoute.combine  # A CPU's `embedding_bag` rounds a tie in bf16 up, and DeepEP to even.
    TorchRoute.combine = lambda route, rows: combine(route, rows.float()).to(rows.dtype)
    kinds = "alltoall", "flex"
    runs = [run_here(words("pretrain", flags, "--moe-token-dispatcher-type", kind)) for kind in kinds]
    return *runs, deep_ep.calls


def test_it_trains_as_our_dispatcher_does_with_overlap_recomputation_and_replicas(tiny_run):
    flags = f"""{tiny_run} --bf16 --train-iters 2 --micro-batch-size 1 --expert-model-parallel-size 2
        --overlap-moe-expert-parallel-comm --moe-num-replica-experts 1 --moe-replica-price 0
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"""
    (_, first, _), (ours, flex, calls) = launch(2, train_with_each_dispatcher, flags)
    assert ours.status == flex.status == 0 and "DeepEP carries the tokens" in first.output, flex.output
    assert calls.count("buffer") == 1 and calls.count("dispatch") > 2 * 2 * 2 * 2
    for name in "lm loss", "grad norm":
        assert flex.column(name) == ours.column(name) != []


def on_two_nodes():
    adapter_support.install()
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 8)
    return observed(hidden=256)


@pytest.mark.slow
def test_it_carries_them_between_two_nodes_of_eight():
    assert launch(16, on_two_nodes) == [(["buffer", *JOURNEYS * 3], [])] * 16


QWEN = Job(torch.bfloat16, False, 2048, 8, 8, 1, Spread(2, 8), None)
LIMITS = [
    ({}, None),
    ({"spread": Spread(1, 4), "hidden": 2880, "local_experts": 128}, None),
    ({"spread": Spread(16, 8), "hidden": 7168}, None),
    ({"has_fp64_weights": True}, "fp64"),
    ({"sharers": 2}, "expert tensor parallelism"),
    ({"spread": Spread(2, 4)}, "8 on each"),
    ({"spread": Spread(1, 6)}, "2, 4 or 8 ranks"),
    ({"spread": Spread(5, 8)}, "8 on each"),
    ({"spread": None}, "8 on each"),
    ({"hidden": 2880}, "multiple of 256"),
    ({"hidden": 8192}, "up to 7936"),
    ({"hidden": 8192, "spread": Spread(1, 8)}, "up to 8176"),
    ({"local_experts": 65}, "at most 64 experts"),
    ({"topk": 33}, "at most 32 choices"),
    ({"topk": 10, "spread": Spread(16, 8)}, "at most 8 nodes"),
    ({"multiprocessors": 7}, "even number"),
]


def obstacles():
    adapter_support.install()
    found = [obstacle(replace(QWEN, **changes), torch.device("cpu")) for changes, _ in LIMITS]
    torch.use_deterministic_algorithms(True)
    return found, obstacle(QWEN, torch.device("cpu"))


def test_each_of_its_limits_is_named():
    ((found, when_deterministic),) = launch(1, obstacles)
    for reason, (changes, named) in zip(found, LIMITS, strict=True):
        assert named in reason if named else reason is None, changes
    assert "--deterministic-mode" in when_deterministic
