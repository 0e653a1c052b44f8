import torch

calls = []


def gmm(a, b, batch_sizes, trans_a=False, trans_b=False, c=None):
    """What the kernels do not write is NaN: rows past the last group, and an empty group's `trans_a`."""
    assert not (trans_a and trans_b) and c is None
    assert batch_sizes.is_cpu and batch_sizes.dtype == torch.int64 and batch_sizes.ndim == 1
    assert a.ndim == 2 and b.ndim == (2 if trans_a else 3)
    assert len(b) == (len(a) if trans_a else len(batch_sizes))
    for operand in (a, b):
        assert operand.dtype == torch.bfloat16 and operand.is_contiguous() and operand.data_ptr() % 16 == 0
    calls.append((trans_a, trans_b))
    shape = (len(batch_sizes), a.shape[1], b.shape[1]) if trans_a else (len(a), b.shape[1 if trans_b else 2])
    c, start = a.new_full(shape, torch.nan), 0
    for group, size in enumerate(batch_sizes.tolist()):
        rows = slice(start, start := start + size)
        if not trans_a:
            c[rows] = a[rows].float() @ (b[group].T if trans_b else b[group]).float()
        elif size:
            c[group] = a[rows].T.float() @ b[rows].float()
    return c
