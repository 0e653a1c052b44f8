"""Each fault that the rehearsal claims to catch between ranks is planted."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megatron.core._parallel import comm
from support import rehearsal
from support.rehearsal import faults, waits


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def use_every_collective():
    world, rank = comm.world(), dist.get_rank()
    assert comm.device(world) == torch.device("cuda", rank)
    x = torch.arange(4.0, device="cuda") + 10 * rank
    with waits.counted() as found:
        results = [
            comm.all_reduce(x.clone(), world),
            comm.all_gather(x[:1], world),
            comm.start_reduce_scatter(x.clone(), world, in_place=True).wait(),
            comm.start_all_to_all(x, [1, 3], [[1, 1], [3, 3]][rank], world).wait(),
            comm.start_point_to_point({1 - rank: x}, {1 - rank: ones(4)}, world).wait()[1 - rank],
        ]
        whole = ones(4)
        comm.start_reduce_scatter(whole, world, in_place=True).wait()
    assert not found and whole.view(2, 2)[1 - rank].isnan().all()
    with waits.counted() as found:
        assert comm.all_gather_objects(rank, world) == [0, 1]
    assert found
    comm.barrier(world)
    return [result.tolist() for result in results]


def test_collectives_give_their_results_and_the_host_does_not_wait():
    first, second = rehearsal.launch(2, use_every_collective)
    assert first == [[10, 12, 14, 16], [0, 10], [10, 12], [0, 10], [10, 11, 12, 13]]
    assert second == [[10, 12, 14, 16], [0, 10], [14, 16], [1, 2, 3, 11, 12, 13], [0, 1, 2, 3]]


def give_unfit_tensors():
    world, peer = comm.world(), 1 - dist.get_rank()
    with faults.expected("a host tensor in NCCL's all-reduce"):
        comm.all_reduce(torch.ones(2), world)
    with faults.expected("a host tensor in NCCL's send or receive"):
        comm.start_point_to_point({peer: torch.ones(2)}, {}, world)
    with faults.expected("another rank's card"):
        comm.all_reduce(torch.ones(2, device=f"cuda:{peer}"), world)
    with faults.expected("does not take torch.int16"):
        comm.all_gather(ones(2, dtype=torch.int16), world)
    with faults.expected("only contiguous"):
        dist.all_reduce(ones(4)[::2])
    with faults.expected("overlap"):
        whole = ones(2)
        comm.start_all_gather(whole[peer : peer + 1], world, out=whole)
    on_host = comm.new_groups([[0, 1]], timedelta(seconds=60), backend="gloo")
    with faults.expected("a device tensor in gloo's all-reduce"):
        comm.all_reduce(ones(2), on_host)
    assert comm.all_reduce(torch.ones(1, device=comm.device(on_host)), on_host).tolist() == [2]


def test_nccl_refuses_what_gloo_takes():
    rehearsal.launch(2, give_unfit_tensors)


def use_before_the_wait():
    world, part, other = comm.world(), ones(2), ones(8)
    reducing = comm.start_all_reduce(other[:4], world)
    other[4:].add_(1)
    with faults.expected("reads memory that all-reduce on NCCL's stream .* writes"):
        other.sum()
    assert reducing.wait().tolist() == [2] * 4
    gathering = comm.start_all_gather(part, world)
    part.sum()
    with faults.expected("writes memory that all-gather on NCCL's stream .* reads"):
        part.zero_()
    with torch.cuda.Stream():
        gathered = gathering.wait()
    with faults.expected("tolist on the default stream reads memory that all-gather"):
        gathered.tolist()
    torch.cuda.synchronize()


def test_a_collectives_tensors_are_busy_until_its_wait():
    rehearsal.launch(2, use_before_the_wait)


def other_collective(rank):
    [comm.all_gather, comm.all_reduce][rank](ones(2), comm.world())


def other_size(rank):
    comm.all_reduce(ones(2 + rank), comm.world())


def other_dtype(rank):
    comm.all_reduce(ones(2, dtype=[torch.float32, torch.int32][rank]), comm.world())


def other_reduction(rank):
    comm.all_reduce(ones(2), comm.world(), ["sum", "max"][rank])


def other_rows(rank):
    comm.start_all_to_all(ones(2), [1, 1], [1, 1 + rank] if rank == 0 else [2, 1], comm.world())


def other_message(rank):
    dist.send(ones(2), 1) if rank == 0 else dist.recv(ones(3), 0)


def other_order_of_groups(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for group in groups[::-1] if rank else groups:
        comm.start_all_reduce(ones(2), group)


def one_more(rank):
    for _ in range(1 + rank):
        comm.all_reduce(ones(2), comm.world())


def with_rank(function):
    function(dist.get_rank())


@pytest.mark.parametrize(
    "fault",
    [
        *(other_collective, other_size, other_dtype, other_reduction, other_rows, other_message),
        *(other_order_of_groups, one_more),
    ],
)
def test_ranks_must_agree(fault):
    with pytest.raises(AssertionError, match="Ranks disagree"):
        rehearsal.launch(2, with_rank, fault)


def send_before_any_collective(rank):
    if rank < 2:
        with faults.expected("must involve all its ranks"):
            comm.start_point_to_point({1 - rank: ones(1)}, {1 - rank: ones(1)}, comm.world())


def test_a_group_cannot_begin_with_a_send():
    rehearsal.launch(3, with_rank, send_before_any_collective)


def come_too_late(rank):
    group = dist.new_group([0, 1])
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.5))
    if rank:
        time.sleep(120)
    comm.all_reduce(ones(2), group)


def test_a_timeout_aborts_the_process():
    with pytest.raises(AssertionError, match=rf"exit codes .* \[{-signal.SIGABRT}, None\]"):
        rehearsal.launch(2, with_rank, come_too_late)
