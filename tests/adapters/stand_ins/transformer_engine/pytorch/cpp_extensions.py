import torch

calls = []


def general_grouped_gemm(
    A,
    B,
    out,
    quantization_params,
    out_dtype,
    layout="TN",
    m_splits=None,
    gelu=False,
    grad=False,
    accumulate=False,
    bias=None,
    use_bias=False,
    use_split_accumulator=False,
    D_dtype=None,
    single_output=False,
):
    """In cuBLAS's column-major terms, so each result is op(B) @ op(A)."""
    assert 0 < len(A) == len(B) == len(quantization_params) and layout in ("TN", "NN", "NT")
    assert not (gelu or use_bias or D_dtype or any(quantization_params))
    for operand in (*A, *B, *out):
        assert operand.is_contiguous() and operand.data_ptr() % 16 == 0
    assert all(operand.dtype == out_dtype for operand in (*A, *B))
    calls.append(layout)
    if single_output:
        (whole,) = out
        out = whole.split(m_splits)
    for a, b, d in zip(A, B, out, strict=True):
        product = (b.T if layout[1] == "T" else b).float() @ (a.T if layout[0] == "T" else a).float()
        assert product.shape == d.shape
        d.copy_(d + product if accumulate else product)
    return out, [torch.Tensor()] * len(A), [torch.Tensor()] * len(A)
