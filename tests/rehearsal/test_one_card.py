"""Each fault that the rehearsal claims to catch on one card is planted, beside its correct twin."""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import rehearsal
from support.rehearsal import atomics, faults, waits


def rehearsed(**settings):
    """The test's body runs on a rehearsed card, in a process of its own."""

    def decorate(body):
        def test():
            rehearsal.launch(1, body, **settings)

        body.__qualname__ = f"{body.__name__}.body"  # Where pickle finds it.
        test.body = body
        return test

    return decorate


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


halves = partial(ones, dtype=torch.bfloat16)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device="cuda")


@rehearsed()
def test_a_tensor_knows_its_device():
    x, layer = ones(4, 4), torch.nn.Linear(4, 4).cuda()
    with torch.device("cuda"):
        on_device = [torch.zeros(1), torch.tensor([1.0])]
    on_device += [x[1:].T, x.data, x + 1, x.new_zeros(1), x.double(), torch.ones(1).to(x), copy.deepcopy(x)]
    on_device += [layer.weight, layer(x), torch.zeros_like(torch.ones(1), device=x.device)]
    on_host = [x.cpu(), x.to("cpu"), x.new_zeros(1, device="cpu"), torch.ones(x.shape), x.cpu().pin_memory()]
    assert {(t.device, t.is_cuda, t.is_cpu) for t in on_device} == {(torch.device("cuda", 0), True, False)}
    assert {(t.device, t.is_cuda, t.is_cpu) for t in on_host} == {(torch.device("cpu"), False, True)}
    assert torch.empty(3, device="cuda").isnan().all()


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scratch_device):
        ctx.scratch_device = scratch_device
        return x + 1, x + 2

    @staticmethod
    def backward(ctx, used, unused):
        assert used.is_cuda and unused.is_cuda
        return used + unused + torch.zeros(used.shape, device=ctx.scratch_device), None


@rehearsed()
def test_backward_runs_on_the_device_too():
    leaf = torch.ones(3, requires_grad=True)
    Pair.apply(leaf.cuda(), "cuda")[0][1:].sum().backward()
    assert leaf.grad.is_cpu and leaf.grad.tolist() == [0, 1, 1]
    with faults.expected("add mixes a tensor on cpu with one on cuda:0"):
        Pair.apply(leaf.cuda(), "cpu")[0].sum().backward()


@rehearsed()
def test_host_and_device_tensors_do_not_mix():
    x, host, index = ones(4, 4), torch.ones(4, 4), torch.tensor([1])
    assert (x * torch.tensor(2.0))[index].sum() == 8
    for mix in (
        lambda: x @ host,
        lambda: host.add_(x),
        lambda: torch.tensor(1.0).add_(x.sum()),
        lambda: torch.cat([x, host]),
        lambda: x.index_select(0, index),
        lambda: host[index.cuda()],
        lambda: x + torch.ones(4, 4, device="cuda:1"),
        lambda: torch.rand(1, device="cuda", generator=torch.Generator()),
    ):
        with faults.expected("mixes"):
            mix()
    with faults.expected("numpy cannot take a device tensor"):
        x.numpy()


@rehearsed()
def test_other_threads_see_the_same_devices():
    x, seen = ones(1), []
    thread = threading.Thread(target=lambda: seen.append((x + 1).is_cuda))
    thread.start()
    thread.join(60)
    assert seen == [True]


def swallow_a_fault():
    with pytest.raises(AssertionError):
        ones(2) + torch.ones(2)


def test_a_fault_counts_even_if_it_is_caught():
    with pytest.raises(AssertionError, match=r"add mixes .*\(test_one_card.py:\d+\)"):
        rehearsal.launch(1, swallow_a_fault)


@rehearsed()
def test_streams_must_wait_for_each_other():
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), ones(8)
    with faults.expected("sum on stream . reads memory that ones on the default stream writes"), side:
        x.sum()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        x[:4].sum()
        done = side.record_event()
    x.sum()
    x[4:].zero_()
    with faults.expected("zero_ on the default stream writes memory that sum on stream . reads"):
        x.zero_()
    main.wait_event(done)
    x.zero_()


@rehearsed()
def test_waits_are_transitive_and_the_host_can_carry_them():
    first, second, x = torch.cuda.Stream(), torch.cuda.Stream(), ones(8)
    first.wait_stream(torch.cuda.current_stream())
    second.wait_stream(first)
    with second:
        x.add_(1)
    with faults.expected("reads memory that add_ on stream . writes"):
        x.add_(1)
    second.synchronize()
    assert x.add_(1).sum() == 32


def lend_to_another_stream(protect):
    side, x = torch.cuda.Stream(), ones(8)
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.sum()
    protect(x, side)


@rehearsed()
def test_memory_is_not_freed_under_another_stream():
    lend_to_another_stream(lambda x, side: x.record_stream(side))
    lend_to_another_stream(lambda x, side: torch.cuda.current_stream().wait_stream(side))
    with faults.expected("is freed while sum on stream . may use it"):
        lend_to_another_stream(lambda x, side: None)


@rehearsed()
def test_the_host_must_wait_for_its_copies():
    staged = torch.ones(4).pin_memory()
    downloaded = staged.to("cuda", non_blocking=True).to("cpu", non_blocking=True)
    with faults.expected("tolist on the host reads memory that copy_"):
        downloaded.tolist()
    with faults.expected("zero_ on the host writes memory that copy_"):
        staged.zero_()
    torch.cuda.current_stream().record_event().synchronize()
    assert (downloaded + staged.zero_()).tolist() == [1] * 4


@rehearsed()
def test_an_event_is_timed_only_once_it_is_complete():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    with faults.expected("may not be complete"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@rehearsed()
def test_every_kind_of_host_read_is_counted():
    x, ids, pinned = ones(4), ones(4, dtype=torch.long), torch.ones(4).pin_memory()
    waiting = [
        *(x.tolist, x.cpu, x.nonzero, x.unique, x[0].item, ids.bincount, torch.cuda.synchronize),
        lambda: bool(x.any()),
        lambda: f"{x[0]:.1f}",
        lambda: x.equal(x),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x.repeat_interleave(ids),
        lambda: torch.tensor([1], device="cuda"),
        lambda: x.new_tensor(1),
        lambda: pinned.cuda(),
    ]
    free = [
        lambda: x[ids] * 2,
        lambda: x.__setitem__(x > 0, 1.0),
        lambda: x.__setitem__(slice(2), 1.0),
        lambda: x.repeat_interleave(ids, output_size=4),
        lambda: x.repeat_interleave(2),
        lambda: F.one_hot(ids, 4),
        lambda: torch.where(x > 0, x, 0),
        lambda: pinned.cuda(non_blocking=True),
    ]
    counts = []
    for action in waiting + free:
        with waits.counted() as found:
            action()
        counts.append(len(found))
    assert counts == [1] * len(waiting) + [0] * len(free)


def is_order_dependent(compute):
    generator = torch.Generator("cuda").manual_seed(0)
    values = torch.randn(200, generator=generator, device="cuda")
    index = torch.randint(3, (200,), generator=generator, device="cuda")
    results = []
    for seed in (1, 2, 1):
        atomics.seed(seed)
        results.append(compute(values.new_zeros(3).requires_grad_(), index, values))
    assert results[0].equal(results[2])
    return not results[0].equal(results[1])


@rehearsed()
def test_atomics_come_in_a_seeded_order():
    racing = [
        lambda total, index, values: total.index_add(0, index, values),
        lambda total, index, values: total.detach().index_add_(0, index, values),
        lambda total, index, values: total.detach().scatter_add_(0, index, values),
        lambda total, index, values: total.scatter_reduce(0, index, values, "sum"),
        lambda total, index, values: total.scatter(0, index, values),
        lambda total, index, values: total.index_copy(0, index, values),
        lambda total, index, values: total.index_put((index,), values),
        lambda total, index, values: torch.autograd.grad(total.index_select(0, index), total, values)[0],
        lambda total, index, values: torch.autograd.grad(total.gather(0, index), total, values)[0],
        lambda total, index, values: values.cumsum(0),
    ]
    ordered = [
        lambda total, index, values: total.index_put((index,), values, accumulate=True),
        lambda total, index, values: torch.autograd.grad(total[index], total, values)[0],
        lambda total, index, values: total.long().scatter_add(0, index, index),
        lambda total, index, values: values.scatter(0, values.argsort(), values),
        lambda total, index, values: values.index_put((values.argsort(),), values),
    ]
    assert list(map(is_order_dependent, racing + ordered)) == [True] * len(racing) + [False] * len(ordered)
    assert is_order_dependent(lambda total, index, values: index.bincount(values))
    torch.use_deterministic_algorithms(True)
    assert not any(map(is_order_dependent, racing))


def launch_triton_kernels():
    from rehearsal_kernels import add_atomically

    def summed(total, index, values):
        add_atomically[(len(values),)](total, values)
        return total

    assert is_order_dependent(summed)
    assert rehearsal.kernels.launches == {"add_atomically": 3}
    total, values, side = ones(1), ones(2), torch.cuda.Stream()
    with faults.expected("add_atomically is given a host tensor"):
        summed(total, None, torch.ones(2))
    side.wait_stream(torch.cuda.current_stream())
    summed(total, None, values)
    with side:
        values.sum()
        with faults.expected("reads memory that add_atomically on the default stream writes"):
            total.sum()
    torch.cuda.synchronize()


def test_triton_kernels_obey_the_same_rules():
    pytest.importorskip("triton")
    rehearsal.launch(1, launch_triton_kernels)


@rehearsed()
def test_a_product_can_be_wider_than_its_operands():
    left, right, total = halves(2, 257), halves(257, 3), ones(2, 3)  # bf16 cannot hold 257.
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    assert total.unique().tolist() == [258]
    assert torch.mm(left, right, out_dtype=torch.float32).unique().tolist() == [257]
    with faults.expected("operands of one dtype"):
        torch.mm(left, right.float(), out_dtype=torch.float32)
    with faults.expected("out_dtype must be"):
        torch.mm(left, right, out_dtype=torch.float64)
    with faults.expected("out must have out_dtype"):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=halves(2, 3))
    with faults.expected("addend"):
        torch.addmm(total.double(), left, right, out_dtype=torch.float32)


@rehearsed()
def test_grouped_mm_has_hoppers_limits():
    rows, weights, ends = halves(16, 8), halves(2, 8, 8), offsets(3, 15)
    with waits.counted() as found:
        result = F.grouped_mm(rows, weights, offs=ends)
        F.grouped_mm(rows.T, rows, offs=ends)
    assert not found and result[:15].eq(8).all() and result[15].isnan().all()
    with faults.expected("aligned to 16 bytes"):
        F.grouped_mm(rows, halves(129)[1:].view(2, 8, 8), offs=ends)
    with faults.expected("at most 1023 groups"):
        F.grouped_mm(rows, halves(1024, 8, 8), offs=offsets(*[16] * 1024))
    with faults.expected("only at multiples of 16 bytes"):
        F.grouped_mm(rows.T.contiguous(), rows, offs=ends)
    with faults.expected("do not fall"):
        F.grouped_mm(rows, weights, offs=offsets(8, 3))


@rehearsed(capability=(8, 0))
def test_grouped_mm_waits_on_an_older_card():
    ends = offsets(3, 16)
    with waits.counted() as found:
        F.grouped_mm(halves(16, 8), halves(2, 8, 8), offs=ends)
    assert [wait.why for wait in found] == ["grouped_mm off its fast path"]


@rehearsed()
def test_fused_adamw_takes_one_dtype_on_one_device():
    def update(grad, step):
        weight, rates = ones(4), {"lr": 0.5, "beta1": 0.0, "beta2": 0.0, "weight_decay": 0.0, "eps": 0.0}
        torch._fused_adamw_(
            [weight], [grad], [ones(4)], [ones(4)], [], [step], amsgrad=False, maximize=False, **rates
        )
        return weight.tolist()

    assert update(ones(4), ones()) == [0.5] * 4
    with faults.expected("one dtype and layout"):
        update(halves(4), ones())
    with faults.expected("as fp32"):
        update(ones(4), ones(dtype=torch.float64))
    with faults.expected("mixes"):
        update(ones(4), torch.ones(()))
