"""Small helpers at Megatron's import path."""

import math
from typing import Any

from torch import Tensor

from megatron.core import parallel_state
from megatron.core._initialization import InitMethod, Normal
from megatron.core._parallel import context_parallel
from megatron.core._parallel.comm import Group
from megatron.core._parallel.document_mask import DocumentMask

__all__ = [
    "get_attr_wrapped_model",
    "get_batch_on_this_cp_rank",
    "get_model_config",
    "init_method_normal",
    "scaled_init_method_normal",
    "unwrap_model",
]

_MAX_WRAPPERS = 16


def init_method_normal(sigma: float) -> InitMethod:
    return Normal(sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    return Normal(sigma / math.sqrt(2 * num_layers))


def _wrappers(model: Any) -> list[Any]:
    """List `model`, its `.module`, and so on inwards."""
    chain = [model]
    for _ in range(_MAX_WRAPPERS):
        if hasattr(chain[-1], "module"):
            chain.append(chain[-1].module)
    return chain


def unwrap_model(model: Any) -> Any:
    """Return the model inside its wrappers. A list gives a list."""
    return [unwrap_model(chunk) for chunk in model] if isinstance(model, list) else _wrappers(model)[-1]


def get_attr_wrapped_model(
    model: Any, attr: str, allow_none: bool = True, return_model_obj: bool = False
) -> Any:
    """Return the attribute of the outermost wrapper that has it, or with `return_model_obj` that wrapper."""
    for layer in _wrappers(model):
        if hasattr(layer, attr) and (allow_none or getattr(layer, attr) is not None):
            return layer if return_model_obj else getattr(layer, attr)
    raise RuntimeError(f"Neither {type(model).__name__} nor any module it wraps has the attribute {attr!r}.")


def get_model_config(model: Any) -> Any:
    return get_attr_wrapped_model(model, "config", allow_none=False)


def get_batch_on_this_cp_rank(batch: dict[str, Tensor | None], cp_group: Group = None) -> dict[str, Any]:
    """Keep this context-parallel rank's tokens of each [b, s] tensor, and its rows of `attention_mask`.

    Anything else stays whole, such as a blend's `dataset_id`, which has one value for each sample.
    """
    group = parallel_state.default_groups().cp if cp_group is None else cp_group
    for name, value in batch.items():
        if isinstance(value, DocumentMask):
            batch[name] = value.own_rows(group)
        elif isinstance(value, Tensor) and value.ndim > 1:
            batch[name] = context_parallel.own_tokens(value, 2 if name == "attention_mask" else 1, group)
    return batch
