"""Which router a layer is built with: that of `--moe-router-class`, or that of its spec."""

import dataclasses

from megatron.core._base import own_code
from megatron.core._base.errors import UserError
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
