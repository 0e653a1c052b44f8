"""CPU stand-ins for the attention operators that exist only for CUDA.

They refuse what torch's and FlashAttention's sources refuse, and also what those take on trust:
misaligned rows, offsets out of order, a sequence longer than was declared. Results start as NaN, and
backward works from the output and the log-sum-exp that it is given, as the kernels do.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import torch


class Call(NamedTuple):
    operator: str
    query: torch.Size
    key: torch.Size
    deterministic: bool = False


calls: list[Call] = []
_libraries = []


def install():
    """Register torch's flash and cuDNN operators for CPU tensors. Nothing else calls them there."""
    if _libraries:
        return
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _torch_forward, "CPU")
    library.impl("_flash_attention_backward", _torch_backward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn_forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward, "CPU")
    _libraries.append(library)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


class _Problem(NamedTuple):
    """Tensors are [b, s, heads, d] without offsets, and [total, heads, d] with them."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_offsets: torch.Tensor | None
    key_offsets: torch.Tensor | None
    most_queries: int | None
    most_keys: int | None
    scale: float | None
    causal: bool
    left: int | None = None
    right: int | None = None
    dropout: float = 0.0
    takes_narrow_values: bool = False

    def check(self, *more):
        query, key, value = tensors = self.query, self.key, self.value
        _require(query.dtype in (torch.float16, torch.bfloat16), "the kernel takes only fp16 and bf16")
        for x in (*tensors, *more):
            _require(x.dtype == query.dtype, "all tensors must have the same dtype")
            _require(x.ndim == (4 if self.query_offsets is None else 3), f"wrong rank: {x.shape}")
            _require(x.shape[-1] % 8 == 0 and x.shape[-1] <= 256, "head size must be 8, 16, ... 256")
            _require(x.stride(-1) == 1, "the last dimension must be contiguous")
            steps = [step for step, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
            _require(all(step % 8 == 0 for step in (x.storage_offset(), *steps)), "misaligned address")
        _require(query.shape[-2] % key.shape[-2] == 0, "key heads must divide query heads")
        _require(key.shape[-1] == query.shape[-1] and key.shape[:-1] == value.shape[:-1], "shapes differ")
        _require(self.takes_narrow_values or value.shape == key.shape, "value must have the shape of key")
        _require(0 <= self.dropout < 1, "dropout must be less than 1")
        _require((self.query_offsets is None) == (self.key_offsets is None), "give both offsets or neither")
        if self.query_offsets is not None:
            _require(self.query_offsets.shape == self.key_offsets.shape, "the offsets differ in number")
            _check_offsets(self.query_offsets, len(query), self.most_queries)
            _check_offsets(self.key_offsets, len(key), self.most_keys)

    def sequences(self):
        """For each: the index of its queries, of its keys, and of its log-sum-exp."""
        if self.query_offsets is None:
            return [(row, row, row) for row in range(len(self.query))]
        runs = [[slice(*run) for run in pairwise(_read(x))] for x in (self.query_offsets, self.key_offsets)]
        return [(queries, keys, (slice(None), queries)) for queries, keys in zip(*runs, strict=True)]

    def heads(self, queries, keys):
        """In fp32, [heads, s, d], with a key head for each query head."""
        sharers = self.query.shape[-2] // self.key.shape[-2]
        key, value = (_wide(x[keys]).repeat_interleave(sharers, 0) for x in (self.key, self.value))
        return _wide(self.query[queries]), key, value

    @property
    def factor(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def scores(self, query, key):
        """The last query lines up with the last key."""
        queries, keys = query.shape[1], key.shape[1]
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        scores = query @ key.mT * self.factor
        right = 0 if self.causal else self.right
        if right is not None and right >= 0:
            scores.masked_fill_(ahead > right, -torch.inf)
        if self.left is not None and self.left >= 0:
            scores.masked_fill_(ahead < -self.left, -torch.inf)
        return scores

    def survivors(self, shape, generator):
        if not self.dropout:
            return 1.0
        return (torch.rand(shape, generator=generator) >= self.dropout) / (1 - self.dropout)

    def statistics_shape(self):
        *rows, queries, heads, _ = self.query.shape
        return (*rows, heads, queries)

    def generator(self, state):
        return torch.Generator().manual_seed(_read(state.view(torch.int64))[0]) if self.dropout else None


def _read(x):
    """A kernel reads its own device's memory."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.tolist(x)


def _wide(x):
    return x.transpose(0, 1).float()


def _check_offsets(offsets, total, longest):
    _require(offsets.dtype == torch.int32, "offsets must have dtype int32")
    _require(offsets.ndim == 1 and offsets.is_contiguous(), "offsets must be contiguous")
    _require(2 <= len(offsets) <= 65536, "the sequences are one dimension of the grid: from 1 to 65535")
    values = _read(offsets)
    lengths = [end - start for start, end in pairwise(values)]
    _require(values[0] == 0 and values[-1] == total and min(lengths) >= 0, f"bad offsets {values}")
    _require(max(lengths) <= longest, f"a sequence of {max(lengths)} is longer than the declared {longest}")


def _forward(name, problem):
    problem.check()
    calls.append(Call(name, problem.query.shape, problem.key.shape))
    output = problem.query.new_full((*problem.query.shape[:-1], problem.value.shape[-1]), torch.nan)
    log_sums = torch.full(problem.statistics_shape(), torch.nan, dtype=torch.float32)
    state = torch.randint(2**62, (2,)) if problem.dropout else torch.zeros(2, dtype=torch.int64)
    generator = problem.generator(state)
    for queries, keys, place in problem.sequences():
        query, key, value = problem.heads(queries, keys)
        scores = problem.scores(query, key)
        log_sums[place] = scores.logsumexp(-1)
        weights = scores.softmax(-1) * problem.survivors(scores.shape, generator)
        output[queries] = (weights.to(output.dtype).float() @ value).transpose(0, 1)
    return output, log_sums, state


def _backward(name, problem, grad, output, log_sums, state, deterministic):
    problem.check(grad, output)
    _require(grad.shape == output.shape, "the gradient must have the shape of the output")
    is_laid_out = log_sums.shape == problem.statistics_shape() and log_sums.is_contiguous()
    _require(is_laid_out and log_sums.dtype == torch.float32, "the log-sum-exp is not as forward left it")
    calls.append(Call(name, problem.query.shape, problem.key.shape, deterministic))
    d_query, d_key, d_value = (torch.full_like(x, torch.nan) for x in problem[:3])
    generator, groups = problem.generator(state), problem.key.shape[-2]
    for queries, keys, place in problem.sequences():
        query, key, value = problem.heads(queries, keys)
        d_output = _wide(grad[queries])
        weights = (problem.scores(query, key) - log_sums[place][..., None]).exp()
        used = weights * problem.survivors(weights.shape, generator)
        means = (d_output * _wide(output[queries])).sum(-1, keepdim=True)
        d_scores = ((d_output @ value.mT) * used - weights * means) * problem.factor
        d_query[queries] = (d_scores @ key).transpose(0, 1)
        d_key[keys] = (d_scores.mT @ query).unflatten(0, (groups, -1)).sum(1).transpose(0, 1)
        d_value[keys] = (used.mT @ d_output).unflatten(0, (groups, -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


def _torch_problem(tensors, offsets, longest, dropout, causal, keywords):
    window = keywords.pop("window_size_left", None), keywords.pop("window_size_right", None)
    scale = keywords.pop("scale", None)
    _require(not keywords, f"not in torch 2.11, or not in backward: {keywords}")
    return _Problem(*tensors, *offsets, *longest, scale, causal, *window, dropout)


def _torch_forward(query, key, value, cum_q, cum_k, max_q, max_k, dropout, causal, debug, **keywords):
    problem = _torch_problem((query, key, value), (cum_q, cum_k), (max_q, max_k), dropout, causal, keywords)
    output, log_sums, state = _forward("flash", problem)
    return output, log_sums, state.view(torch.uint64), torch.empty((), dtype=torch.uint64), query.new_empty(0)


def _torch_backward(
    grad,
    query,
    key,
    value,
    output,
    log_sums,
    cum_q,
    cum_k,
    max_q,
    max_k,
    dropout,
    causal,
    state,
    _,
    **keywords,
):
    _require(state.dtype == torch.uint64 and state.shape == (2,), "rng_state must be uint64 [2]")
    problem = _torch_problem((query, key, value), (cum_q, cum_k), (max_q, max_k), dropout, causal, keywords)
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    deterministic = torch.are_deterministic_algorithms_enabled() and is_strict
    given = grad.contiguous(), output.contiguous(), log_sums, state
    return _backward("flash backward", problem, *given, deterministic)


def _cudnn_problem(tensors, bias, dropout, causal, scale):
    query, key, value = (x.transpose(1, 2) for x in tensors)
    _require(bias is None and not dropout, "the stand-in has neither a bias nor dropout")
    _require(key.shape[1] > 1, "cuDNN does not take a sequence of one key")
    _require(query.shape[1] == key.shape[1], "cuDNN aligns its causal mask with the first key, not the last")
    return _Problem(query, key, value, None, None, None, None, scale, causal, takes_narrow_values=True)


def _cudnn_forward(query, key, value, bias, with_sums, dropout=0.0, causal=False, debug=False, *, scale=None):
    _require(with_sums, "backward needs the log-sum-exp")
    output, log_sums, _ = _forward("cudnn", _cudnn_problem((query, key, value), bias, dropout, causal, scale))
    like_query = torch.empty_permuted(output.transpose(1, 2).shape, query.dim_order(), dtype=query.dtype)
    seed, offset = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    lengths = query.shape[2], key.shape[2]
    return (
        like_query.copy_(output.transpose(1, 2)),
        log_sums[..., None],
        None,
        None,
        *lengths,
        seed,
        offset,
        None,
    )


def _cudnn_backward(grad, query, key, value, output, log_sums, seed, offset, bias, *rest, scale=None):
    cum_q, _, max_q, max_k, dropout, causal = rest
    _require(cum_q is None and (max_q, max_k) == (query.shape[2], key.shape[2]), "wrong lengths")
    _require(log_sums.ndim == 4 and seed.dtype == offset.dtype == torch.int64, "not what forward returned")
    problem = _cudnn_problem((query, key, value), bias, dropout, causal, scale)
    given = grad.transpose(1, 2), output.transpose(1, 2), log_sums[..., 0], None
    return tuple(x.transpose(1, 2) for x in _backward("cudnn backward", problem, *given, deterministic=False))


@contextmanager
def packages():
    """Inside, FlashAttention 2 and 3 can be imported."""
    second = ModuleType("flash_attn.flash_attn_interface")
    second._flash_attn_forward, second._flash_attn_varlen_forward = _second_forward, _second_varlen_forward
    second._flash_attn_backward, second._flash_attn_varlen_backward = (
        _second_backward,
        _second_varlen_backward,
    )
    modules = second, ModuleType("flash_attn"), ModuleType("flash_attn_interface")
    with torch.library._scoped_library("flash_attn_3", "FRAGMENT") as library:
        library.define(_THIRD_FORWARD)
        library.define(_THIRD_BACKWARD)
        library.impl("fwd", lambda *given: _third_forward(**_by_name("fwd", given)), "CPU")
        library.impl("bwd", lambda *given: _third_backward(**_by_name("bwd", given)), "CPU")
        sys.modules.update({module.__name__: module for module in modules})
        try:
            yield
        finally:
            for module in modules:
                del sys.modules[module.__name__]


# fmt: off
def _second_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = window_size_left, window_size_right
    problem = _Problem(q, k, v, *lengths, softmax_scale, causal, *window, dropout_p)
    output, log_sums, state = _forward("flash_attn_2", problem)
    return output, log_sums, q.new_empty(0), state


def _second_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
    return_softmax,
):
    window = window_size_left, window_size_right
    return _second_varlen_forward(q, k, v, None, None, None, None, dropout_p, softmax_scale, causal, *window)


def _second_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
    deterministic, rng_state=None,
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = window_size_left, window_size_right
    problem = _Problem(q, k, v, *lengths, softmax_scale, causal, *window, dropout_p)
    gradients = _backward("flash_attn_2 backward", problem, dout, out, softmax_lse, rng_state, deterministic)
    torch._foreach_copy_([dq, dk, dv], gradients)


def _second_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left,
    window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):
    _second_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, None, None, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state,
    )
# fmt: on


# The arguments that matter here, under their names in FlashAttention 3. Others lie between them there.
_THIRD_OPTIONS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
)
_THIRD_FORWARD = (
    f"fwd(Tensor q, Tensor k, Tensor v, Tensor? k_new=None, {_THIRD_OPTIONS}, int num_splits=0)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_THIRD_BACKWARD = (
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(a!)? dq=None, "
    f"Tensor(b!)? dk=None, Tensor(c!)? dv=None, {_THIRD_OPTIONS}, bool deterministic=False) -> ()"
)


def _by_name(operator, given):
    arguments = getattr(torch.ops.flash_attn_3, operator).default._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    return defaults | dict(zip(defaults, given, strict=False))


def _third_problem(q, k, v, options):
    names = [option.split()[1].split("=")[0] for option in _THIRD_OPTIONS.split(", ")]
    is_latent = 128 < k.shape[-1] <= 192 and 96 < v.shape[-1] <= 128
    return _Problem(q, k, v, *(options[name] for name in names), takes_narrow_values=is_latent)


def _third_forward(q, k, v, **options):
    output, log_sums, _ = _forward("flash_attn_3", _third_problem(q, k, v, options))
    return output, log_sums, q.new_empty(0), q.new_empty(0)


def _third_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, deterministic, **options):
    problem = _third_problem(q, k, v, options)
    gradients = _backward("flash_attn_3 backward", problem, dout, out, softmax_lse, None, deterministic)
    torch._foreach_copy_([dq, dk, dv], gradients)
