"""`load_state_dict` for sharded weights, with one unit whole at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron.core._base.sharding import placed_tensors
from megatron.core.distributed._passes import UnitBuckets
from megatron.core.distributed._unit_buckets import own_run, whole_weights


@contextmanager
def loading_by_unit(units: Sequence[UnitBuckets]) -> Iterator[None]:
    """Inside, a unit is gathered while its module loads."""
    with ExitStack() as hooks, ExitStack() as gathered:
        for holder in (unit.modules[0] for unit in units):
            hooks.enter_context(holder.register_load_state_dict_pre_hook(partial(_gather, gathered)))
            hooks.enter_context(holder.register_load_state_dict_post_hook(lambda *_: gathered.close()))
        yield


def _gather(gathered: ExitStack, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A weight that is given as this rank's run is taken before the gather, and then stands for itself."""
    stored = {placed.name: placed.tensor for placed in placed_tensors(module)}
    for name, parameter in stored.items():
        given, run = state_dict.get(prefix + name), own_run(parameter)
        if run is not None and isinstance(given, Tensor) and given.shape == run.values.shape:
            run.values.copy_(given.detach())
            state_dict[prefix + name] = parameter
    gathered.enter_context(whole_weights(stored.values()))
