"""Attention as a GPU runs it: with the kernel that `auto` proves, over context-parallel ranks."""

import pytest
import torch

from megatron.core import parallel_state
from megatron.core._kernels._attention_flash import CudnnAttention
from megatron.core._kernels._proof.case import Workload, normal
from megatron.core._kernels._proof.choice import decide_for_a_run
from megatron.core._parallel import comm, context_parallel, packing
from megatron.core._step.microbatches import Microbatch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig, _kernel_cases
from megatron.core.transformer.dot_product_attention import DotProductAttention
from support import flash, rehearsal
from support.attention_cases import dense_attention, document_starts, other_documents
from support.reference import relative_error

LENGTH, ROWS, GROUPS, SIZE = 32, 2, 1, 8
CPU = torch.device("cpu")
CUTS = {
    "whole rows": ([], []),
    "few documents": ([9], [20]),
    "many documents": ([1, 2, 9, 17, 31], [3, 8, 24]),
}


def inputs():
    """Queries, keys, values and the output's gradient."""
    heads = 2, GROUPS, GROUPS, 2
    return [
        normal((LENGTH, ROWS, count, SIZE), CPU, torch.bfloat16, seed) for seed, count in enumerate(heads)
    ]


def attend_on_all_ranks(kind="all_gather"):
    """By case: the output and gradients of this rank's tokens, the kernel's calls, and the host's waits."""
    ranks, device = torch.distributed.get_world_size(), torch.device("cuda", torch.cuda.current_device())
    parallel_state.initialize_model_parallel(context_parallel_size=ranks)
    model_parallel_cuda_manual_seed(0)
    cp, found = parallel_state.get_context_parallel_group(), {}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=2 * SIZE,
        num_attention_heads=2,
        num_query_groups=GROUPS,
        attention_dropout=0.0,
        context_parallel_size=ranks,
        cp_comm_type=kind,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    decide_for_a_run([_kernel_cases.attention(config, 1, ranks)], device, Workload(LENGTH // ranks, ROWS))
    module = DotProductAttention(config, 1)
    for name, cuts in CUTS.items():
        *heads, grad = (context_parallel.own_tokens(x, 0, cp).to(device) for x in inputs())
        starts = document_starts(LENGTH, *cuts).numpy()
        flash.calls.clear()
        with rehearsal.waits.counted() as waits:
            boundaries = packing.of_documents(starts, ranks, comm.rank(cp), device) if any(cuts) else None
            with Microbatch(boundaries=boundaries).active():
                output = module(*(x.requires_grad_() for x in heads), None).view_as(grad)
            gradients = torch.autograd.grad(output, heads, grad)
        found[name] = [x.detach().cpu() for x in (output, *gradients)], flash.calls.copy(), len(waits)
    return found


def expected(name):
    *heads, grad = (x.double().requires_grad_() for x in inputs())
    output, _ = dense_attention(*heads, other_documents(document_starts(LENGTH, *CUTS[name])), SIZE**-0.5)
    return output.detach(), *torch.autograd.grad(output, heads, grad)


def in_order(first, second):
    """Rank 0 holds chunks 0 and 3, and rank 1 the two between them."""
    start, end = first.chunk(2)
    return torch.cat([start, second, end])


@pytest.mark.more
def test_two_context_ranks_equal_one_with_a_call_each_way_and_no_wait():
    (alone,), split = (rehearsal.launch(ranks, attend_on_all_ranks) for ranks in (1, 2))
    for name in CUTS:
        joined = map(in_order, split[0][name][0], split[1][name][0])
        for of_two, of_one, wanted in zip(joined, alone[name][0], expected(name), strict=True):
            assert relative_error(of_two.double(), of_one.double()) < 2**-7, name
            assert relative_error(of_two.double(), wanted) < 2**-7, name
        for rank in alone, *split:
            _, calls, waits = rank[name]
            kernel = "cudnn" if rank is alone and name == "whole rows" else "flash"
            assert [call.operator for call in calls] == [kernel, f"{kernel} backward"]
            assert all(2 * call.key[-2] == call.query[-2] for call in calls), "the key heads were repeated"
            assert waits == 0


@pytest.mark.more
def test_a_ring_of_four_keeps_nccls_rules_and_never_waits():
    by_rank = rehearsal.launch(4, attend_on_all_ranks, "p2p")
    for rank, found in enumerate(by_rank):
        own = packing.of_whole_rows(LENGTH, 4, rank, CPU).positions
        for name, (results, calls, waits) in found.items():
            for ours, wanted in zip(results, expected(name), strict=True):
                assert relative_error(ours.double(), wanted[own]) < 2**-6, name
            assert {call.operator for call in calls} == {"flash", "flash backward"} and waits == 0
        _, calls, _ = found["whole rows"]
        assert len(calls) == 2 * 9, "of the 16 pairs of chunks, causality hides 7"


def spoil_cudnn():
    forward = CudnnAttention.forward

    def spoiled(self, heads, settings):
        attended = forward(self, heads, settings)
        attended.output[-1] = 0
        return attended

    CudnnAttention.forward = spoiled


@pytest.mark.more
def test_a_wrong_cudnn_is_passed_over():
    (alone,) = rehearsal.launch(1, attend_on_all_ranks, prepare_proofs=f"{__name__}:spoil_cudnn")
    assert [call.operator for call in alone["whole rows"][1]] == ["flash", "flash backward"]
