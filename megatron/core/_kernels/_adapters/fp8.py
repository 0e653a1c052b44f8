"""FP8 products, by Transformer Engine's `Linear` and `GroupedLinear`.

Those layers are built without weights and borrow ours for each call, so parameters and checkpoints are the
same with and without FP8. Ranks exchange only 16-bit tensors, so each keeps its scales to itself.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._kernels._adapters import require_close, sample
from megatron.core._kernels._adapters.transformer_engine import load_engine
from megatron.core._kernels._experts_padded import Products, padded_experts
from megatron.core._kernels._experts_types import Assignments, ExpertWeights
from megatron.core._kernels._proof.comparison import aside
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.experts import checked_layer, routed_experts
from megatron.core._parallel import comm, transfers

# Each recipe's class, and the function that says whether this GPU can run it.
_RECIPES = {
    "delayed": ("DelayedScaling", "is_fp8_available"),
    "tensorwise": ("Float8CurrentScaling", "is_fp8_available"),
    "blockwise": ("Float8BlockScaling", "is_fp8_block_scaling_available"),
    "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available"),
}
_DIRECTIONS = "fwd", "bwd"
_inside = ContextVar("inside_fp8_scope", default=False)


class Fp8Config(Protocol):
    """The fields of `TransformerConfig` that FP8 reads."""

    fp8: str | None
    fp8_recipe: str
    fp8_margin: int
    fp8_amax_history_len: int
    fp8_amax_compute_algo: str
    params_dtype: torch.dtype
    moe_kernel: str
    recompute_granularity: str | None
    recompute_modules: list[str] | None


class _Settings(NamedTuple):
    """Those that make a recipe, as a key for caches."""

    fp8: str
    fp8_recipe: str
    fp8_margin: int
    fp8_amax_history_len: int
    fp8_amax_compute_algo: str

    @classmethod
    def of(cls, config: "Fp8Config | _Settings") -> "_Settings":
        return cls._make(getattr(config, name) for name in cls._fields)

    @property
    def multiple(self) -> int:
        return size_multiple(self.fp8_recipe)


def size_multiple(recipe: str) -> int:
    """Return the number that must divide every size of a product."""
    return 32 if recipe == "mxfp8" else 16


def _engine(config: Fp8Config | _Settings, part: str = "pytorch") -> ModuleType:
    return load_engine(part, f"--fp8-format {config.fp8}", hardware.accelerator())


def problems(c: Fp8Config) -> Iterator[str]:
    """Say why a config cannot train in FP8 on this machine."""
    if not c.fp8:
        return
    try:
        engine = _engine(c)
    except UserError as error:
        yield f"{error}. Or remove --fp8-format, and train with --bf16."
        return
    if c.fp8_recipe not in _RECIPES:
        yield f"--fp8-recipe {c.fp8_recipe} is not supported; choose from {', '.join(_RECIPES)}."
        return
    _, is_available = _RECIPES[c.fp8_recipe]
    available, reason = getattr(engine, is_available)(return_reason=True)
    if not available:
        yield f"--fp8-format {c.fp8} with --fp8-recipe {c.fp8_recipe} cannot run on this GPU: {reason}"
    if c.moe_kernel not in ("auto", "transformer_engine"):
        yield f"--moe-kernel {c.moe_kernel} cannot compute in --fp8-format {c.fp8}; remove one of the two."
    if c.fp8_recipe == "delayed" and _recomputes_products(c):
        yield (
            "--fp8-recipe delayed changes its scales between a forward pass and its recomputation. Use "
            "--fp8-recipe tensorwise, or recompute only core_attn."
        )


def _recomputes_products(config: Fp8Config) -> bool:
    if not config.recompute_granularity:
        return False
    parts = set(config.recompute_modules or ()) - {"core_attn"}
    return config.recompute_granularity == "full" or bool(parts)


@cache
def _recipe(settings: _Settings) -> Any:
    recipes = _engine(settings, "common.recipe")
    class_name, _ = _RECIPES[settings.fp8_recipe]
    recipe = getattr(recipes, class_name)
    fp8_format = recipes.Format[settings.fp8.upper()]
    if settings.fp8_recipe != "delayed":
        return recipe(fp8_format=fp8_format)
    return recipe(
        fp8_format=fp8_format,
        margin=settings.fp8_margin,
        amax_history_len=settings.fp8_amax_history_len,
        amax_compute_algo=settings.fp8_amax_compute_algo,
        reduce_amax=False,
    )


@contextmanager
def scope(config: Fp8Config | _Settings) -> Iterator[None]:
    """Enclose one forward pass. The delayed recipe moves all layers' history on when the outermost ends."""
    if not config.fp8 or _inside.get():
        yield
        return
    token = _inside.set(True)
    try:
        with _engine(config).autocast(enabled=True, recipe=_recipe(_Settings.of(config))):
            yield
    finally:
        _inside.reset(token)


class Product:
    """Computes rows @ weight', for a weight [out, in] or [E, out, in].

    It is no module, so it stays out of `state_dict`.
    """

    def __init__(self, settings: _Settings, shape: Sequence[int], dtype: torch.dtype) -> None:
        *experts, outputs, inputs = shape
        if outputs % settings.multiple or inputs % settings.multiple:
            raise UserError(
                f"--fp8-recipe {settings.fp8_recipe} needs widths that are multiples of {settings.multiple} "
                f"on each rank, but a weight is {outputs} x {inputs}. Change the model's widths or its "
                "tensor parallelism, or remove --fp8-format."
            )
        kind = _engine(settings).GroupedLinear if experts else _engine(settings).Linear
        self._settings = settings
        self._matrices = experts[0] if experts else 1
        self._layer = kind(*experts, inputs, outputs, bias=False, params_dtype=dtype, device="meta")

    def __call__(self, rows: Tensor, weight: Tensor, counts: Sequence[int] = ()) -> Tensor:
        """Multiply `rows` by the weight.

        `counts` are the rows of each expert. The product itself adds to a weight's `main_grad`.
        """
        main_grad = getattr(weight, "main_grad", None)
        self._layer.fuse_wgrad_accumulation = main_grad is not None
        if weight.ndim == 2:
            return self._run({"weight": weight}, rows)
        matrices = weight.unbind()
        if main_grad is not None:
            for matrix, total in zip(matrices, main_grad, strict=True):
                vars(matrix)["main_grad"] = total
        return self._run({f"weight{expert}": matrix for expert, matrix in enumerate(matrices)}, rows, counts)

    def scales(self) -> Tensor:
        """Return the delayed recipe's state, flat and on the host: nothing before the first pass."""
        parts = [torch.zeros(0)]
        meta = getattr(self._layer, "fp8_meta", {})
        for state in (meta[f"scaling_{way}"] for way in _DIRECTIONS if f"scaling_{way}" in meta):
            rows = torch.cat([state.scale[None], state.amax_history]).float().cpu()
            parts += [torch.tensor([float(rows.shape[1])]), rows.flatten()]
        return torch.cat(parts)

    def restore(self, scales: Tensor) -> None:
        """Take what `scales` gave. The library reads a pickle, which is made here, from numbers alone."""
        if not len(scales):
            return
        state = {"recipe": _recipe(self._settings), "extra_fp8_variables": {"num_gemms": self._matrices}}
        for way in _DIRECTIONS:
            width = int(scales[0])
            end = 1 + (1 + self._settings.fp8_amax_history_len) * width
            rows, scales = scales[1:end].view(-1, width).clone(), scales[end:]
            state |= {f"scale_{way}": rows[0], f"amax_history_{way}": rows[1:]}
        self._layer.set_extra_state(torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8))

    def _run(self, lent: dict[str, Tensor], *inputs: Any) -> Tensor:
        with scope(self._settings):
            return torch.func.functional_call(self._layer, lent, inputs, tie_weights=False)


def _checked_settings(config: Fp8Config) -> _Settings:
    if found := list(problems(config)):
        raise ConfigError(found)
    settings = _Settings.of(config)
    with aside(hardware.accelerator()), torch.enable_grad():
        _check(settings, hardware.accelerator())
    return settings


@cache
def _check(settings: _Settings, device: torch.device) -> None:
    """Check both layers, forward and backward. One expert has no rows, and one the fewest that it can."""
    uneven = [256 - settings.multiple, 0, settings.multiple]
    for shape, counts in (((128, 256), [256]), ((3, 128, 256), uneven)):
        rows, weight, grad, total = sample(device, torch.bfloat16, (256, 256), shape, (256, 128), shape)
        start = 16 * total.float()
        vars(weight.requires_grad_())["main_grad"] = total = start.clone()
        output = Product(settings, shape, weight.dtype)(rows.requires_grad_(), weight, counts)
        output.backward(grad)
        x, w = rows.detach().float().requires_grad_(), weight.detach().float().requires_grad_()
        groups = zip(x.split(counts), w.view(-1, 128, 256), strict=True)
        wanted = torch.cat([group @ matrix.T for group, matrix in groups])
        d_x, d_w = torch.autograd.grad(wanted, (x, w), grad.float())
        assert rows.grad is not None
        results = {"output": output, "input gradient": rows.grad, "weight gradient": total}
        expected = dict(zip(results, (wanted, d_x, start + d_w), strict=True))
        require_close("--fp8-format", results, expected, torch.float8_e5m2)


class Fp8Linear:
    """Does the work of `_kernels.linear.linear` for one weight."""

    def __init__(self, config: Fp8Config, shape: Sequence[int]) -> None:
        self._settings = _checked_settings(config)
        self._product = Product(self._settings, shape, config.params_dtype)
        self.products = (self._product,)

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, group: comm.Group = None, gather: bool = False
    ) -> Tensor:
        x = transfers.all_gather(x, group) if gather else transfers.share(x, group)
        rows = x.reshape(-1, x.shape[-1])
        if padding := -len(rows) % self._settings.multiple:
            output = self._product(F.pad(rows, (0, 0, 0, padding)), weight)[: len(rows)]
        else:
            output = self._product(rows, weight)
        output = output.view(*x.shape[:-1], len(weight))
        return output if bias is None else output + bias.to(output.dtype)


class Fp8Experts:
    """Does the work of `routed_experts` for one layer.

    `backend` supplies only the steps between the products.
    """

    def __init__(self, config: Fp8Config, first: Sequence[int], second: Sequence[int]) -> None:
        settings = _checked_settings(config)
        up, down = (Product(settings, shape, config.params_dtype) for shape in (first, second))
        self.products = up, down
        self._products = Products(up, down, settings.multiple)

    def __call__(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        weights: ExpertWeights,
        activation: Activation,
        backend: str,
        assignments: Assignments = None,
    ) -> Tensor:
        if expert_ids.numel() == 0:
            return routed_experts(tokens, expert_ids, probs, weights, activation, backend)
        layer = checked_layer(tokens, expert_ids, probs, weights, activation)
        # The library's layers end a graph anyway, and each new row count would be compiled again.
        run = torch.compiler.disable(padded_experts) if torch.compiler.is_compiling() else padded_experts
        return run(layer, expert_ids.long().contiguous(), assignments, backend, self._products)
