"""Operands really are rounded to FP8, and delayed scales move on when the real library moves them.

The block recipes take one scale for a whole tensor here. As in the real library, scales stay on the device.
On meta tensors it only allocates what the real one returns and keeps, so all counted work is the caller's.
"""

import pickle
from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from transformer_engine.common.recipe import DelayedScaling, MXFP8BlockScaling

state = SimpleNamespace(recipe=None, is_first=False, depth=0)
seen = SimpleNamespace(recipes=[], updates=Counter(), products=Counter())
unavailable = {}
_delayed = []


def _availability(name):
    def is_available(return_reason=False):
        return (
            (name not in unavailable, unavailable.get(name, "")) if return_reason else name not in unavailable
        )

    return is_available


is_fp8_available = _availability("fp8")
is_mxfp8_available = _availability("mxfp8")
is_fp8_block_scaling_available = _availability("block")


@contextmanager
def autocast(enabled=True, calibrating=False, recipe=None, amax_reduction_group=None, _graph=False):
    assert enabled and recipe is not None
    # With no group, the real one would reduce over the world, whose stages run different layers.
    assert amax_reduction_group is not None or not getattr(recipe, "reduce_amax", False)
    seen.recipes.append(recipe)
    earlier = state.recipe, state.is_first
    state.recipe, state.is_first = recipe, state.is_first or state.depth == 0
    state.depth += 1
    try:
        yield
    finally:
        state.recipe, state.is_first = earlier
        state.depth -= 1
        if state.depth == 0 and torch.is_grad_enabled():
            _update(backward=False)


def _update(backward):
    seen.updates["backward" if backward else "forward"] += 1
    for quantizer in _delayed:
        if quantizer.backward == backward:
            quantizer.update()


class _Quantizer:
    def __init__(self):
        self.scale, self.amax, self.history, self.recipe = 1.0, None, [], None

    def __call__(self, x, recipe, backward=False):
        dtype = recipe.fp8_format.value[backward]
        amax = x.float().abs().max() if len(x) else x.new_zeros((), dtype=torch.float32)
        if self.recipe is None and isinstance(recipe, DelayedScaling):
            _delayed.append(self)
        self.recipe, self.backward, self.limit = recipe, backward, torch.finfo(dtype).max
        self.amax = amax if self.amax is None else self.amax.maximum(amax)
        scale = self.scale if isinstance(recipe, DelayedScaling) else self._scale_for(amax, 1.0)
        return (x.float() * scale).clamp(-self.limit, self.limit).to(dtype).float() / scale

    def update(self):
        self.history = [*self.history, self.amax][-self.recipe.amax_history_len :]
        amax = torch.stack(self.history).max() if self.recipe.amax_compute_algo == "max" else self.amax
        self.scale = self._scale_for(amax * 2**self.recipe.margin, self.scale)
        self.amax = torch.zeros_like(amax)

    def _scale_for(self, amax, otherwise):
        return torch.where(amax > 0, self.limit / amax, otherwise)


class _MetaProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, inp, m_splits, *weights):
        assert sum(m_splits) == len(inp) and layer.fuse_wgrad_accumulation
        assert all(weight.main_grad.dtype == torch.float32 for weight in weights)
        kept = inp, *weights, *weights  # On Hopper, each weight and its transpose.
        ctx.save_for_backward(*(torch.empty_like(x, dtype=torch.float8_e4m3fn) for x in kept))
        return inp.new_empty(len(inp), len(weights[0]))

    @staticmethod
    def backward(ctx, grad):
        inp, *weights = ctx.saved_tensors
        return None, grad.new_empty(inp.shape), None, *[None] * (len(weights) // 2)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, inp, m_splits, *weights):
        recipe, quantize = state.recipe, layer.quantizers
        multiple = 32 if isinstance(recipe, MXFP8BlockScaling) else 16
        assert all(size % multiple == 0 for size in (*m_splits, *weights[0].shape))
        assert all(w.dtype == inp.dtype and w.is_contiguous() and w.data_ptr() % 16 == 0 for w in weights)
        xs = [quantize["x", i](x, recipe) for i, x in enumerate(inp.flatten(0, -2).split(m_splits))]
        ws = [quantize["w", i](w, recipe) for i, w in enumerate(weights)]
        ctx.save_for_backward(*xs, *ws)
        ctx.rest = layer, recipe, m_splits, weights, layer.fuse_wgrad_accumulation
        ctx.is_first = state.is_first
        state.is_first = False
        seen.products[type(layer).__name__] += 1
        out = torch.cat([x @ w.T for x, w in zip(xs, ws, strict=True)]).to(inp.dtype)
        return out.view(*inp.shape[:-1], -1)  # A view, as in the real one: it cannot be modified in place.

    @staticmethod
    def backward(ctx, grad):
        layer, recipe, m_splits, weights, is_fused = ctx.rest
        saved, d_inp, d_weights = ctx.saved_tensors, [], []
        for i, (dy, weight) in enumerate(zip(grad.flatten(0, -2).split(m_splits), weights, strict=True)):
            dy = layer.quantizers["dy", i](dy, recipe, backward=True)
            d_inp.append(dy @ saved[len(weights) + i])
            if is_fused and weight.requires_grad:
                assert weight.main_grad.is_contiguous() and weight.main_grad.data_ptr() % 16 == 0
                weight.main_grad += dy.T @ saved[i]
            d_weights.append(None if is_fused else (dy.T @ saved[i]).to(weight.dtype))
        if ctx.is_first:
            _update(backward=True)
        return None, torch.cat(d_inp).to(grad.dtype).view(*grad.shape[:-1], -1), None, *d_weights


class _Layer(torch.nn.Module):
    def __init__(self, names, shape, fuse_wgrad_accumulation, bias, params_dtype, device):
        super().__init__()
        assert not bias and device == "meta", "the adapter lends its weights, and adds any bias itself"
        self.names, self.shape, self.fuse_wgrad_accumulation = names, shape, fuse_wgrad_accumulation
        self.quantizers = defaultdict(_Quantizer)
        for name in names:
            setattr(self, name, torch.nn.Parameter(torch.empty(shape, dtype=params_dtype, device=device)))

    def _quantizers_of(self, way):
        kinds = ("x", "w") if way == "fwd" else ("dy",)
        return [self.quantizers[kind, index] for index in range(len(self.names)) for kind in kinds]

    @property
    def fp8_meta(self):
        """As in the real library, a history has a column for each tensor, and starts as zeros."""
        meta = {}
        for way in ("fwd", "bwd") if self.quantizers else ():
            own = self._quantizers_of(way)
            length = own[0].recipe.amax_history_len
            columns = [[0.0] * length + list(map(float, quantizer.history)) for quantizer in own]
            meta[f"scaling_{way}"] = SimpleNamespace(
                scale=torch.tensor([float(quantizer.scale) for quantizer in own]),
                amax_history=torch.tensor([column[-length:] for column in columns]).T,
            )
        return meta

    def set_extra_state(self, pickled):
        saved = pickle.loads(pickled.numpy().tobytes())
        assert isinstance(saved["recipe"], DelayedScaling)
        assert saved["extra_fp8_variables"]["num_gemms"] == len(self.names)
        for way in ("fwd", "bwd"):
            stored = saved[f"scale_{way}"], saved[f"amax_history_{way}"].T
            for quantizer, scale, history in zip(self._quantizers_of(way), *stored, strict=True):
                quantizer.scale, quantizer.history = scale, list(history)

    def multiply(self, inp, m_splits):
        weights = [getattr(self, name) for name in self.names]
        assert state.depth, "outside autocast, the real layer would not use FP8"
        assert len(m_splits) == len(weights) and all(type(size) is int for size in m_splits)
        assert all(weight.shape == self.shape and weight.device == inp.device for weight in weights)
        return (_MetaProducts if inp.is_meta else _Products).apply(self, inp, m_splits, *weights)


class Linear(_Layer):
    def __init__(
        self,
        in_features,
        out_features,
        sequence_parallel=False,
        fuse_wgrad_accumulation=False,
        *,
        bias=True,
        params_dtype=None,
        device="cuda",
    ):
        shape = out_features, in_features
        super().__init__(["weight"], shape, fuse_wgrad_accumulation, bias, params_dtype, device)

    def forward(self, inp, is_first_microbatch=None, fp8_output=False, fp8_grad=False):
        assert is_first_microbatch is None
        return self.multiply(inp, [inp.shape[:-1].numel()])


class GroupedLinear(_Layer):
    def __init__(
        self,
        num_gemms,
        in_features,
        out_features,
        sequence_parallel=False,
        fuse_wgrad_accumulation=False,
        *,
        bias=True,
        params_dtype=None,
        device="cuda",
    ):
        names, shape = [f"weight{i}" for i in range(num_gemms)], (out_features, in_features)
        super().__init__(names, shape, fuse_wgrad_accumulation, bias, params_dtype, device)

    def forward(self, inp, m_splits, is_first_microbatch=None):
        assert is_first_microbatch is None
        return self.multiply(inp, m_splits)
