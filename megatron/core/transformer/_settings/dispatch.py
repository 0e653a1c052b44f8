"""The settings of the tokens' way to experts on other nodes."""

from dataclasses import dataclass

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role


@dataclass(kw_only=True)
class DispatchSettings(Config):
    """Model: the way to experts on other nodes."""

    moe_one_copy_per_node: bool = option(
        True,
        "Send a token straight to each rank that needs it, not once to each node and on from there.",
        role=Role.SPEED,
    )
    moe_flex_dispatcher_backend: str = option(
        "deepep",
        "The library of the flex dispatcher. Without DeepEP, and for the others, alltoall runs.",
        role=Role.SPEED,
        choices=("deepep", "hybridep", "ncclep"),
    )
    moe_enable_deepep: bool = option(
        False, "The older spelling of --moe-flex-dispatcher-backend deepep.", role=Role.SPEED
    )
    moe_flex_dispatcher_num_sms: int | None = option(
        None, "The GPU's multiprocessors that DeepEP uses. Default: its own, 20.", role=Role.SPEED
    )
    moe_deepep_num_sms: int | None = option(
        None, "The older spelling of --moe-flex-dispatcher-num-sms.", role=Role.SPEED
    )
