"""The public tensor-parallel layers and mappings, against unsplit PyTorch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model_runs import enter

from megatron.core import ModelParallelConfig
from megatron.core import tensor_parallel as tp
from support.ranks import launch


def _layers(layout):
    config, rank = ModelParallelConfig(**enter(layout)), dist.get_rank()
    generator = torch.Generator().manual_seed(0)
    x, first, second, bias = (
        torch.randn(shape, generator=generator).requires_grad_() for shape in ((4, 3, 6), (8, 6), (6, 8), 8)
    )
    common = {"config": config, "init_method": torch.nn.init.xavier_normal_}
    column = tp.ColumnParallelLinear(6, 8, **common)
    row = tp.RowParallelLinear(8, 6, **common, bias=False, input_is_parallel=True, skip_bias_add=False)
    column.load_state_dict({"weight": first.chunk(2)[rank], "bias": bias.chunk(2)[rank]})
    row.load_state_dict({"weight": second})  # A whole weight loads too.
    is_split = config.sequence_parallel
    inner, _ = column(tp.scatter_to_sequence_parallel_region(x) if is_split else x)
    inner = tp.scatter_to_tensor_model_parallel_region(
        tp.gather_from_tensor_model_parallel_region(inner).tanh()
    )
    got, _ = row(inner)
    got = tp.gather_from_sequence_parallel_region(got, tensor_parallel_output_grad=False) if is_split else got
    expected = F.linear(F.linear(x, first, bias).tanh(), second)
    torch.testing.assert_close(got, expected)
    grads = torch.autograd.grad(got.square().sum(), [x, column.weight, column.bias, row.weight])
    d_x, d_first, d_bias, d_second = torch.autograd.grad(expected.square().sum(), [x, first, bias, second])
    own = d_x, d_first.chunk(2)[rank], d_bias.chunk(2)[rank], d_second.chunk(2, 1)[rank]
    torch.testing.assert_close(grads, own, atol=1e-4, rtol=1e-4)


def _streams():
    tp.model_parallel_cuda_manual_seed(3)
    state, x = torch.get_rng_state(), torch.ones(64, requires_grad=True)

    def noisy(x):
        with tp.get_cuda_rng_tracker().fork():
            return F.dropout(x) * x

    output = tp.checkpoint(noisy, False, x)
    output.sum().backward()
    assert torch.equal(x.grad, 2 * output) and not torch.equal(noisy(x), output)
    assert torch.equal(torch.get_rng_state(), state)
    return output.tolist()


def _everything():
    _layers("tp2")
    _layers("tp2-sp")
    return _streams()


def test_layers_mappings_and_random_streams():
    first, second = launch(2, _everything)
    assert first != second
