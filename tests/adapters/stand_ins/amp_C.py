"""A CPU stand-in for apex's optimizer kernels, with the arguments of csrc/multi_tensor_adam.cu."""

import torch

calls = []


def multi_tensor_adam(
    chunk_size,
    noop_flag,
    tensor_lists,
    lr,
    beta1,
    beta2,
    epsilon,
    step,
    mode,
    bias_correction,
    weight_decay,
    /,
):
    assert noop_flag.dtype == torch.int32 and not noop_flag.any() and len(tensor_lists) == 4
    assert all(type(number) is int for number in (chunk_size, step, mode, bias_correction))
    calls.append(step)
    for g, p, m, v in zip(*tensor_lists, strict=True):
        assert all(
            x.dtype == torch.float32 and x.is_contiguous() and x.numel() == g.numel() for x in (g, p, m, v)
        )
        assert 0 < g.numel() < 2**31
        g = g if mode == 1 else g + weight_decay * p
        m.copy_(beta1 * m + (1 - beta1) * g)
        v.copy_(beta2 * v + (1 - beta2) * g * g)
        first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction == 1 else (1, 1)
        p -= lr * (m / first / ((v / second).sqrt() + epsilon) + (weight_decay * p if mode == 1 else 0))
