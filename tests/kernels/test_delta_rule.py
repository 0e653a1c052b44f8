"""The chunked delta rule and the causal convolution, against their definitions in float64."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.core._kernels._proof.case import with_gradients
from megatron.core._kernels.causal_conv import causal_conv_silu
from megatron.core._kernels.delta_rule import delta_rule, recurrent_delta_rule

WEAK, STRONG = 0.02, 20.0
CUTS = [[0, 1, 2, 63, 64, 128, 130, 200], [0, 30, 199, 200]]


def draw(length, rate, value_heads=4, dtype=torch.float64, key_size=6):
    generator = torch.Generator().manual_seed(length)

    def sample(*shape):
        return torch.randn(length, 2, *shape, generator=generator, dtype=torch.float64)

    inputs = {
        "query": sample(2, key_size).to(dtype),
        "key": (sample(2, key_size) + 0.5).to(dtype),
        "value": sample(value_heads, 5).to(dtype),
        "decay": (-rate * F.softplus(sample(value_heads))).to(torch.promote_types(dtype, torch.float32)),
        "write": (2 * sample(value_heads)).to(dtype),
    }
    return inputs, {"output": sample(value_heads, 5).to(dtype)}


def places_of(rows):
    return torch.stack([torch.cat([torch.arange(b - a) for a, b in pairwise(cuts)]) for cuts in rows], dim=1)


def in_float64(tensors):
    return {name: x.double() for name, x in tensors.items()}


def assert_within(share, found, expected):
    for name, want in expected.items():
        assert_close(found[name].double(), want, rtol=0, atol=share * float(want.abs().max()), msg=name)


@pytest.mark.parametrize("rate", [WEAK, STRONG])
@pytest.mark.parametrize(
    ("length", "value_heads", "key_size"),
    [(2, 2, 6), (32, 6, 6), (33, 2, 6), (200, 4, 6), (63, 4, 70), (64, 2, 70), (65, 4, 70), (200, 2, 70)],
)
def test_the_chunks_give_the_recurrence(length, value_heads, key_size, rate):
    inputs, upstream = draw(length, rate, value_heads, key_size=key_size)
    expected = with_gradients(recurrent_delta_rule, inputs, upstream)
    assert_within(1e-12, with_gradients(delta_rule, inputs, upstream), expected)


def test_one_token_reads_what_it_wrote():
    inputs, _ = draw(1, WEAK)
    assert_close(delta_rule(*inputs.values()), recurrent_delta_rule(*inputs.values()))


@pytest.mark.parametrize("rate", [0.0, WEAK, STRONG])
@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)]
)
def test_narrow_types_lose_only_the_rounding_of_their_results(dtype, share, rate):
    inputs, upstream = draw(150, rate, dtype=dtype)
    found = with_gradients(delta_rule, inputs, upstream)
    assert [x.dtype for x in found.values()] == [dtype, *(x.dtype for x in inputs.values())]
    assert_within(share, found, with_gradients(recurrent_delta_rule, in_float64(inputs), upstream))


def test_a_head_that_forgets_at_once_has_a_gradient_and_not_noise():
    """Adam would scale noise up to whole steps."""
    inputs, upstream = draw(150, WEAK, dtype=torch.float32)
    inputs["decay"] -= 15
    expected = with_gradients(recurrent_delta_rule, in_float64(inputs), upstream)
    assert expected["gradient of decay"].abs().max() < 1e-5
    assert_within(1e-4, with_gradients(delta_rule, inputs, upstream), expected)


class Subnormals(TorchDispatchMode):
    """Counts them in the operands of matrix products, which some CPUs then run many times slower."""

    products = found = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "bmm" in str(operation) or "solve" in str(operation):
            self.products += 1
            self.found += sum(int(((x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).sum()) for x in args)
        return operation(*args, **(kwargs or {}))


def test_strong_decays_leave_no_subnormal_numbers():
    inputs, upstream = draw(200, 3.0, dtype=torch.float32)
    with Subnormals() as seen:
        with_gradients(delta_rule, inputs, upstream)
    assert seen.products > 20 and seen.found == 0


@pytest.mark.parametrize("function", [delta_rule, recurrent_delta_rule])
def test_each_document_is_as_if_alone(function):
    inputs, upstream = draw(200, WEAK)
    together = with_gradients(partial(function, places=places_of(CUTS)), inputs, upstream)
    for row, cuts in enumerate(CUTS):
        for start, end in pairwise(cuts):
            own = [{n: x[start:end, row, None] for n, x in both.items()} for both in (inputs, upstream)]
            for name, alone in with_gradients(recurrent_delta_rule, *own).items():
                assert_close(together[name][start:end, row, None], alone, rtol=0, atol=1e-12, msg=name)


def test_a_document_changes_no_bit_of_the_next():
    inputs, _ = draw(200, WEAK, dtype=torch.float32)
    before = delta_rule(*inputs.values(), places_of(CUTS))
    for x in inputs.values():
        x[:30, 1] *= 3
    assert torch.equal(delta_rule(*inputs.values(), places_of(CUTS))[30:], before[30:])


@pytest.mark.parametrize("taps", [1, 4])
@pytest.mark.parametrize("rows", [None, CUTS, [[0, 2], [0, 1, 2]]])
def test_the_convolution_is_torchs_on_each_document(rows, taps):
    places, rows = rows and places_of(rows), rows or [[0, 70]] * 2
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, rows[0][-1], 2, 5, generator=generator, dtype=torch.float64)
    inputs = {"input": x, "weight": torch.randn(5, taps, generator=generator, dtype=torch.float64)}

    def plain(x, weight):
        def alone(document):
            return F.conv1d(F.pad(document.T, (taps - 1, 0)), weight[:, None], groups=5).T

        by_row = [torch.cat([alone(x[a:b, row]) for a, b in pairwise(cuts)]) for row, cuts in enumerate(rows)]
        return F.silu(torch.stack(by_row, dim=1))

    found = with_gradients(partial(causal_conv_silu, places=places), inputs, {"output": grad})
    assert_within(1e-13, found, with_gradients(plain, inputs, {"output": grad}))
