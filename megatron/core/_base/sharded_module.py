"""Base classes of modules whose weights may be split over ranks, and of their wrappers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

_MEGATRON_ATTRIBUTES = (
    "tensor_model_parallel",
    "partition_dim",
    "partition_stride",
    "sequence_parallel",
    "allreduce",
    "shared",
)


class Follower:
    """An attribute of a `ShardedModule` that is told of moves and casts, without being a child of it."""

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError


class ShardedModule(nn.Module):
    """`load_state_dict` takes this rank's part of a weight, or the whole weight with any vocabulary padding.

    It skips Megatron's `_extra_state` entries, which hold no weights.
    """

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if type(self).set_extra_state is nn.Module.set_extra_state:
            state_dict.pop(prefix + "_extra_state", None)
        for name, sharding in vars(self).get("_shardings", {}).items():
            given = state_dict.get(prefix + name)
            has_another_shape = isinstance(given, Tensor) and given.shape != sharding.local_shape
            if given is None and sharding.is_optional:
                state_dict[prefix + name] = torch.zeros(sharding.local_shape)
            elif has_another_shape and sharding.is_whole(given):
                state_dict[prefix + name] = sharding.local_part(given)
        with self._keeping_attributes():
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for attribute in vars(self).values():
            if isinstance(attribute, Follower):
                attribute.follow(fn)
        with self._keeping_attributes():
            return super()._apply(fn, recurse)

    @contextmanager
    def _keeping_attributes(self) -> Iterator[None]:
        """Torch makes new parameters when it leaves the meta device, or loads with `assign=True`."""
        earlier = dict(self._parameters)
        yield
        for name, old in earlier.items():
            new = self._parameters.get(name)
            if old is not None and new is not None and new is not old:
                kept = {key: value for key, value in vars(old).items() if key in _MEGATRON_ATTRIBUTES}
                vars(new).update(kept)


class Wrapper(nn.Module):
    """Stands in for `module`: same calls, and the same names in state dicts."""

    module: Any

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    def set_input_tensor(self, input_tensor: Any) -> None:
        self.module.set_input_tensor(input_tensor)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.sharded_state_dict(*args, **kwargs)


def runs_only(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Say whether calling `module` runs `forward` and nothing else, so a caller may take a short cut."""
    everywhere = nn.modules.module
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        everywhere._global_forward_hooks,
        everywhere._global_forward_pre_hooks,
        everywhere._global_backward_hooks,
        everywhere._global_backward_pre_hooks,
    )
    return type(module).forward is forward and "forward" not in module.__dict__ and not any(hooks)


class Around(partial):
    """Stands in for a module's `forward`, its last argument, and leaves the arguments and result alone."""


def shows_its_output(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Say whether a hook or a patch of the module would notice other keywords or results of `forward`."""
    called: Any = module.forward
    while isinstance(called, Around):
        called = called.args[-1]
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return getattr(called, "__func__", None) is not forward or any(hooks)


def inner(module: nn.Module) -> nn.Module:
    """Strip off our own wrappers only: a user's model may have weights beside a child called `module`."""
    return inner(module.module) if isinstance(module, Wrapper) else module
