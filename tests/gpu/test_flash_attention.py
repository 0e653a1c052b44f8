"""The GPU's attention kernels, on stand-ins that keep their limits, against a dense float64 oracle."""

import dataclasses
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.core._base import hardware
from megatron.core._kernels import attention as kernels
from megatron.core._kernels._attention_flash import CudnnAttention, TorchFlash
from megatron.core._kernels._attention_types import ScoreDropout, Settings, Visibility
from megatron.core._kernels._proof.attention import AttentionCase
from megatron.core._kernels._proof.case import Workload, normal, with_gradients
from megatron.core._kernels._proof.comparison import fault
from megatron.core._kernels.attention import GPU_KERNELS, attention, attention_and_log_sum_exp
from megatron.core._parallel import packing
from support import flash
from support.attention_cases import dense_attention, document_starts, other_documents, outside_window

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    flash.install()
    with flash.packages():
        yield


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    flash.calls.clear()
    monkeypatch.setitem(kernels.KERNELS, "cudnn", CudnnAttention())


def make_heads(length, rows=2, heads=4, groups=2, size=16, value_size=16):
    shapes = {"query": (heads, size), "key": (groups, size), "value": (groups, value_size)}
    return {
        name: normal((length, rows, *shape), CPU, torch.float16, seed).requires_grad_()
        for seed, (name, shape) in enumerate(shapes.items())
    }


def both_ways(heads, settings, kernel):
    output = attention(*heads.values(), settings, kernel)
    return output, *torch.autograd.grad(output, list(heads.values()), output.detach())


def documents(starts):
    return Visibility(spans=packing.of_documents(starts.numpy(), 1, 0, CPU).spans)


def tokens_of(rank, ranks, cuts):
    """By the definition: chunks `rank` and 2 x `ranks` - 1 - `rank` of each sequence."""
    sequences = torch.arange(cuts[-1]).tensor_split(cuts[1:-1])
    chunks = [sequence.chunk(2 * ranks) for sequence in sequences]
    return torch.cat([each[number] for each in chunks for number in (rank, 2 * ranks - 1 - rank)])


@pytest.mark.parametrize("kernel", [*GPU_KERNELS, "cpp", "torch"])
@pytest.mark.parametrize("seed", range(18))
def test_any_rank_of_any_rows(kernel, seed):
    chance = random.Random(seed)
    pick, length = chance.choice, 144
    rows, ranks, window = pick([1, 3]), pick([1, 1, 2, 3]), pick([-1, -1, 0, 20, 500])
    rank, sizes = chance.randrange(ranks), pick([(16, 16), (16, 16), (12, 6), (8, 24), (192, 128)])
    heads = make_heads(length, rows, *pick([(2, 2), (4, 2), (3, 1)]), *sizes)
    cuts, starts = [0, length], document_starts(length, [])
    if seed % 3 == 1:
        starts = document_starts(
            length, *[chance.choices(range(length), k=pick([1, 4, 200])) for _ in range(rows)]
        )
        boundaries = packing.of_documents(starts.numpy(), ranks, rank, CPU)
    else:
        cuts = [0, 12, 108, length] if seed % 3 else cuts
        starts = document_starts(length, cuts)
        boundaries = packing.of_sequences(cuts, ranks, rank, CPU)
    own = tokens_of(rank, ranks, cuts)
    gathered = torch.cat([tokens_of(other, ranks, cuts) for other in range(ranks)])
    hidden = (other_documents(starts) | outside_window(length, length, window))[:, :, own]
    spans = None if ranks == 1 and seed % 3 == 0 else boundaries.spans
    settings, log_sums = Settings(0.2, Visibility(window, spans=spans)), []

    def ours(query, key, value):
        key, value = (x[gathered][boundaries.keys] for x in (key, value))
        return attention_and_log_sum_exp(query[own], key, value, settings, kernel)

    def results(function, dtype):
        def output(*leaves):
            attended, sums = function(*leaves)
            log_sums.append(sums.double())
            return attended

        upstream = normal((len(own), *heads["query"].shape[1:3], sizes[1]), CPU, torch.float16, 5)
        found = with_gradients(output, {name: x.to(dtype) for name, x in heads.items()}, {"output": upstream})
        return {name: x.double() for name, x in found.items()}

    expected = results(lambda q, k, v: dense_attention(q[own], k, v, hidden, 0.2), torch.float64)
    limit = 2e-3 * max(x.abs().max() for x in expected.values()).item()
    assert_close(results(ours, torch.float16), expected, rtol=0, atol=limit)
    assert_close(log_sums[1], log_sums[0], rtol=0, atol=1e-4)
    assert len(flash.calls) == (2 if kernel in GPU_KERNELS else 0)


class Work(TorchDispatchMode):
    """The operators that are neither views nor allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kernel", "rows", "cuts", "window"),
    [("cudnn", 2, [], -1), ("flash", 2, [], -1), ("flash", 2, [], 5), ("flash", 1, [3, 4, 20], 5)],
)
def test_one_operation_each_way_and_no_repeated_keys(kernel, rows, cuts, window):
    """The values are a view of the projection's output, as in a layer."""
    heads = make_heads(32, rows)
    heads["value"] = torch.randn(32, rows, 2, 4, 16).half()[:, :, :, 3].requires_grad_()
    spans = documents(document_starts(32, cuts)).spans if cuts else None
    with Work() as work:
        both_ways(heads, Settings(0.25, Visibility(window, spans=spans)), kernel)
    assert len(work.names) == 2 and all(kernel in name for name in work.names), work.names
    assert all(call.key.numel() == heads["key"].numel() for call in flash.calls)


def test_cudnn_never_sees_lengths_that_vary():
    def operators(lengths, visibility, backward):
        flash.calls.clear()
        for length in lengths:
            with torch.set_grad_enabled(backward):
                attention(*make_heads(length, rows=1).values(), Settings(0.25, visibility), "cudnn")
        return [call.operator for call in flash.calls]

    assert operators(range(1, 9), Visibility(), backward=False) == ["flash"] * 8
    assert operators([32], documents(document_starts(32, [9])), backward=True) == ["flash"]
    assert operators([32] * 9, Visibility(), backward=True) == ["cudnn"] * 9
    assert operators([*range(2, 12), 32], Visibility(), backward=True) == [
        *["cudnn"] * 3,
        *["flash"] * 7,
        "cudnn",
    ]


@pytest.mark.parametrize("kernel", GPU_KERNELS)
def test_deterministic_mode_reaches_the_backward_kernel(kernel):
    both_ways(make_heads(16), Settings(0.25, Visibility()), kernel)
    both_ways(make_heads(16), Settings(0.25, Visibility(), deterministic=True), kernel)
    assert not torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        both_ways(make_heads(16), Settings(0.25, Visibility()), kernel)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call.deterministic for call in flash.calls[1::2]] == [False, True, True]


@pytest.mark.parametrize("kernel", GPU_KERNELS)
def test_dropout_follows_its_coordinates_and_leaves_torchs_generator_alone(kernel):
    def output(**changed):
        dropout = ScoreDropout(0.3, -(2**63), 0, 0, 0, torch.arange(16), torch.arange(16))
        settings = Settings(0.25, Visibility(), dropout=dataclasses.replace(dropout, **changed))
        return attention(*make_heads(16).values(), settings, kernel)

    state = torch.get_rng_state()
    assert torch.equal(output(), output())
    for name in "key", "first_sample", "first_head", "context_rank":
        assert not torch.equal(output(), output(**{name: 1})), name
    assert torch.equal(state, torch.get_rng_state())


def case_of(**fields):
    usual = {"dtype": torch.bfloat16, "heads": 4, "groups": 2, "key_size": 16, "value_size": 16}
    return AttentionCase(**usual | fields)


@pytest.mark.parametrize(
    ("capability", "fields", "expected"),
    [
        ((9, 0), {}, ["flash_attn_3", "cudnn", "flash_attn_2", "flash"]),
        ((9, 0), {"deterministic": True}, ["flash_attn_3", "flash_attn_2", "flash"]),
        ((9, 0), {"dropout": 0.1}, ["flash_attn_2", "flash"]),
        ((10, 0), {"key_size": 192, "value_size": 128}, ["cudnn", "flash_attn_2", "flash"]),
        ((10, 0), {"window": 4095}, ["flash_attn_2", "flash"]),
        ((8, 0), {}, ["flash_attn_2", "flash"]),
        ((7, 5), {"dtype": torch.float16}, []),
        ((9, 0), {"dtype": torch.float32}, []),
        ((9, 0), {"key_size": 264}, []),
    ],
)
def test_candidates_suit_the_card_and_the_model(monkeypatch, capability, fields, expected):
    monkeypatch.setattr(hardware, "capability", lambda device: capability)
    case = case_of(**fields)
    assert [name for name in case.candidates(META) if not case.obstacle(name, META)] == [*expected, "torch"]


WORKLOAD = Workload(length=300, batch=2)
DEMANDING = {"window": 40, "context_ranks": 2, "dropout": 0.2, "value_size": 24}


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        ("cudnn", {}),
        ("flash_attn_3", {"deterministic": True}),
        ("flash_attn_2", DEMANDING),
        ("flash", DEMANDING),
    ],
)
def test_a_right_kernel_passes_its_proof(kernel, fields):
    assert fault(case_of(**fields), kernel, CPU, WORKLOAD) is None
    assert {kernel, f"{kernel} backward"} <= {call.operator for call in flash.calls}


class Planted(TorchFlash):
    def __init__(self, forward=None, backward=None):
        self._forward, self._backward = forward or (lambda call: call), backward or (lambda call: call)

    def attend(self, heads, call):
        return super().attend(heads, self._forward(call))

    def differentiate(self, heads, call, attended, grad):
        return super().differentiate(heads, self._backward(call), attended, grad)


class SkipsUnseenKeys(TorchFlash):
    def differentiate(self, heads, call, attended, grad):
        gradients = super().differentiate(heads, call, attended, grad)
        gradients.key[gradients.key == 0] = torch.nan
        return gradients


class DrawsAnotherMask(TorchFlash):
    def differentiate(self, heads, call, attended, grad):
        return super().differentiate(
            heads, call, attended._replace(random_state=attended.random_state + 1), grad
        )


def one_wider(call):
    return call._replace(left=call.left + (call.left >= 0))


def no_dropout(call):
    return call._replace(dropout=0.0)


@pytest.mark.parametrize(
    ("planted", "found"),
    [
        (Planted(one_wider, one_wider), "on whole rows, its output"),
        (Planted(backward=one_wider), "on whole rows, its gradient of query"),
        (SkipsUnseenKeys(), "its gradient of key"),
        (DrawsAnotherMask(), "on dropout, its gradient of query"),
        (Planted(no_dropout, no_dropout), "on dropout"),
    ],
)
def test_a_wrong_kernel_fails_its_proof(monkeypatch, planted, found):
    monkeypatch.setitem(kernels.KERNELS, "flash", planted)
    assert found in fault(case_of(**DEMANDING), "flash", CPU, WORKLOAD)


class AddsInAnyOrder(TorchFlash):
    runs = 0

    def differentiate(self, heads, call, attended, grad):
        gradients = super().differentiate(heads, call, attended, grad)
        self.runs += 1
        gradients.query.view(-1)[-1] += 0.01 * (self.runs % 2)
        return gradients


def test_the_same_bits_are_asked_of_backward_only_in_deterministic_mode(monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "flash", AddsInAnyOrder())
    assert fault(case_of(), "flash", CPU, WORKLOAD) is None
    assert "differs between two runs" in fault(case_of(deterministic=True), "flash", CPU, WORKLOAD)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"query": torch.zeros(8, 2, 16)}, "fp16 and bf16"),
        ({"query": torch.zeros(8, 2, 12).half()}, "head size"),
        ({"query": torch.zeros(8, 2, 20).half()[..., 4:]}, "misaligned"),
        ({"value": torch.zeros(8, 2, 8).half()}, "shape of key"),
        ({"cum_seq_q": torch.tensor([0, 8])}, "int32"),
        ({"cum_seq_q": torch.tensor([0, 7]).int()}, "bad offsets"),
        ({"max_k": 7}, "longer than"),
    ],
)
def test_the_stand_in_keeps_the_limits(changed, message):
    x, offsets = torch.zeros(8, 2, 16).half(), torch.tensor([0, 8]).int()
    given = {
        "query": x,
        "key": x,
        "value": x,
        "cum_seq_q": offsets,
        "cum_seq_k": offsets,
        "max_q": 8,
        "max_k": 8,
    }
    with pytest.raises(RuntimeError, match=message):
        torch.ops.aten._flash_attention_forward(
            **given | changed, dropout_p=0.0, is_causal=True, return_debug_mask=False
        )


@pytest.mark.parametrize("kernel", ["flash", "cudnn", "cpp", "torch"])
def test_it_compiles_as_one_graph_for_all_documents(kernel):
    def attend(query, key, value, visibility):
        return attention(query, key, value, Settings(0.25, visibility), kernel)

    def results(function, visibility):
        heads = list(make_heads(32).values())
        output = function(*heads, visibility)
        return output, *torch.autograd.grad(output, heads, output.detach())

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    cuts = [[3], []], [[1, 2, 30], [16]], [[], []]
    for visibility in [Visibility(), *(documents(document_starts(32, *each)) for each in cuts)]:
        assert_close(results(compiled, visibility), results(attend, visibility), rtol=0, atol=0)
    assert counter.frame_count == 2
