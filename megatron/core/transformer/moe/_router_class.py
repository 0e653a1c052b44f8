"""Which router a layer is built with: that of `--moe-router-class`, or that of its spec."""

import dataclasses

from torch import nn

from megatron.core._base import own_code
from megatron.core._base.errors import UserError
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe._own_parameters import sum_gradients_over_tp
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig


def router_class(config: TransformerConfig) -> type[TopKRouter]:
    """Import and check the class that `moe_router_class` names. Without one, it is `TopKRouter`."""
    if config.moe_router_class is None:
        return TopKRouter
    given = f"--moe-router-class {config.moe_router_class}"
    module, colon, name = config.moe_router_class.partition(":")
    if not (module and colon and name):
        raise UserError(f"{given} is not of the form MODULE:CLASS, such as my_router:Threshold.")
    found = own_code.find(module, name, given)
    if not isinstance(found, type) or not issubclass(found, TopKRouter):
        raise UserError(f"{given} must be a subclass of megatron.core.transformer.moe.router.TopKRouter.")
    return found


def router_spec(config: TransformerConfig, in_spec: ModuleSpec | type) -> ModuleSpec | type:
    """Return what to build for a layer whose spec has the router `in_spec`."""
    if config.moe_router_class is None:
        return in_spec
    wanted = router_class(config)
    spec = in_spec if isinstance(in_spec, ModuleSpec) else ModuleSpec(in_spec)
    if spec.module not in (TopKRouter, wanted):
        other = getattr(spec.module, "__name__", spec.module)
        raise UserError(
            f"--moe-router-class {config.moe_router_class} names one router, and the layer's spec names "
            f"another, {other}; drop one of them."
        )
    return dataclasses.replace(spec, module=wanted)


def place_router(router: nn.Module, layer_number: int | None, groups: ProcessGroupCollection) -> None:
    """Fit a newly built router into its layer, of which its constructor may have taken no notice."""
    if not isinstance(router, TopKRouter):
        sum_gradients_over_tp(router)
        return
    if router.pg_collection.tp_cp is not groups.tp_cp:
        raise UserError(
            f"{type(router).__name__} runs on other process groups than its layer; let its __init__ take "
            "**place, and call super().__init__(config, **place)."
        )
    if router.layer_number is None:
        router.set_layer_number(layer_number)
