"""Small helpers at Megatron's import path."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._initialization import InitMethod, Normal
from megatron.core._parallel import comm, context_parallel
from megatron.core._parallel.comm import Group
from megatron.core._parallel.document_mask import DocumentMask

__all__ = [
    "StragglerDetector",
    "flatten_batch_for_packed_sequences",
    "get_attr_wrapped_model",
    "get_batch_on_this_cp_rank",
    "get_batch_on_this_tp_rank",
    "get_model_config",
    "get_torch_version",
    "init_method_normal",
    "scaled_init_method_normal",
    "unwrap_model",
]

_MAX_WRAPPERS = 16


def init_method_normal(sigma: float) -> InitMethod:
    """Return an init method that draws normal weights with the standard deviation `sigma`."""
    return Normal(sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """Return an init method that draws normal weights with the deviation `sigma` / sqrt(2 x `num_layers`)."""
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
    """Return the config of a model, which may be wrapped."""
    return get_attr_wrapped_model(model, "config", allow_none=False)


def get_torch_version() -> str:
    """Return torch's version, which compares as a version does."""
    return torch.__version__


class StragglerDetector:
    """Marks the parts of a script's step, and measures nothing: the trainer watches for slow ranks itself."""

    def __call__(self, bdata: bool = False) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def configure(self, *args: Any, enabled: bool = False, **kwargs: Any) -> None:
        """Refuse to be switched on."""
        if enabled:
            raise UserError("StragglerDetector cannot be enabled; pretrain reports slow ranks by itself.")


def get_batch_on_this_tp_rank(
    batch: dict[str, Tensor | None], *, broadcast_group: Group = None, **sizes_and_stage: Any
) -> dict[str, Any]:
    """Give every tensor-parallel rank the first one's `batch`, on the device.

    Megatron's other keywords say which tensors to expect; here the first rank tells the others. A dataset's
    `document_starts` come as the `attention_mask`.
    """
    group = parallel_state.default_groups().tp if broadcast_group is None else broadcast_group
    is_first, device = comm.rank(group) == 0, hardware.accelerator()
    outline = {
        name: value.to("meta") if isinstance(value, Tensor) and name != "document_starts" else value
        for name, value in batch.items()
    }
    shared: dict[str, Any] = comm.all_gather_objects(outline, group)[0]
    starts = shared.pop("document_starts", None)
    for name, value in shared.items():
        if isinstance(value, Tensor):
            own: Any = batch[name] if is_first else torch.empty_like(value, device=device)
            shared[name] = own.to(device).contiguous()
            comm.broadcast(shared[name], group)
    if shared.get("attention_mask") is None and starts is not None:
        shared["attention_mask"] = DocumentMask(starts, None, device)
    return shared


def flatten_batch_for_packed_sequences(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch that has no packed sequences, and refuse one that has."""
    _refuse_packed_sequences(batch)
    return batch


def _refuse_packed_sequences(batch: dict[str, Any]) -> None:
    if batch.get("cu_seqlens") is not None:
        raise UserError(
            "A batch with cu_seqlens is not supported here. Give the model a PackedSeqParams yourself, or "
            "let the dataset give an attention_mask."
        )


def get_batch_on_this_cp_rank(
    batch: dict[str, Tensor | None],
    cp_group: Group = None,
    *,
    is_hybrid_cp: bool = False,
    hybrid_cp_group_func: Any = None,
    use_per_sequence_balancing: bool = True,
) -> dict[str, Any]:
    """Keep this context-parallel rank's tokens of each [b, s] tensor, and its rows of `attention_mask`.

    Anything else stays whole, such as a blend's `dataset_id`, which has one value for each sample. Rows are
    always split whole: hybrid context parallelism, and the split of each packed sequence, are refused.
    """
    if is_hybrid_cp:
        raise UserError("is_hybrid_cp is not supported; give all samples one --context-parallel-size.")
    if not use_per_sequence_balancing:
        _refuse_packed_sequences(batch)
    group = parallel_state.default_groups().cp if cp_group is None else cp_group
    for name, value in batch.items():
        if isinstance(value, DocumentMask):
            batch[name] = value.own_rows(group)
        elif isinstance(value, Tensor) and value.ndim > 1:
            batch[name] = context_parallel.own_tokens(value, 2 if name == "attention_mask" else 1, group)
    return batch
