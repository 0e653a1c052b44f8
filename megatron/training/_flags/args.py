"""The flat namespace of a run's settings, which `get_args` returns, and the groups of flags in it."""

import dataclasses
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from megatron.core._base.options import Config, options
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt._config import GPTConfig
from megatron.training._flags import spellings
from megatron.training._flags.chat import ChatFlags
from megatron.training._flags.checkpoint import CheckpointFlags
from megatron.training._flags.command_line import CommandLine
from megatron.training._flags.data import DataFlags
from megatron.training._flags.diagnostics import DiagnosticsConfig
from megatron.training._flags.graphs import GraphFlags
from megatron.training._flags.logs import LoggingConfig
from megatron.training._flags.no_effect import NoEffectFlags, RefusedFlags
from megatron.training._flags.optimizer import OptimizerFlags
from megatron.training._flags.run import RunFlags, ScheduleFlags
from megatron.training._flags.settings_file import SettingsFileFlags
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training._position import Position

FLAG_GROUPS: tuple[type[Config], ...] = (
    GPTConfig,
    DistributedDataParallelConfig,
    RunFlags,
    ScheduleFlags,
    OptimizerFlags,
    DataFlags,
    ChatFlags,
    TokenizerConfig,
    CheckpointFlags,
    LoggingConfig,
    DiagnosticsConfig,
    GraphFlags,
    spellings.Spellings,
)
"""What a checkpoint records. A field that several groups declare is as the first has it."""
ALL_GROUPS: tuple[type[Config], ...] = (SettingsFileFlags, *FLAG_GROUPS, NoEffectFlags, RefusedFlags)
_FIELDS = {field.name for field, _ in options(*FLAG_GROUPS)}
FIELD_OF = {
    name: field.name
    for field, declared in options(*FLAG_GROUPS)
    if field.default is not True and (name := declared.flags[0][2:].replace("-", "_")) not in _FIELDS
}
"""The fields that Megatron's scripts know by the name of their flag, such as `args.num_experts`."""


_OF_THE_POSITION = {field.name for field in dataclasses.fields(Position)}


if TYPE_CHECKING:

    class _Declared(  # type: ignore[misc]  # Some groups declare the same field.
        GPTConfig,
        DistributedDataParallelConfig,
        RunFlags,
        ScheduleFlags,
        OptimizerFlags,
        DataFlags,
        ChatFlags,
        TokenizerConfig,
        CheckpointFlags,
        LoggingConfig,
        DiagnosticsConfig,
        GraphFlags,
        spellings.Spellings,
        Position,
    ):
        """Gives mypy the type of each setting."""

else:
    _Declared = object


class Args(Namespace, _Declared):  # type: ignore[misc]
    """Reads and writes a setting under either of its names, and shows the run's position as Megatron does."""

    rank: int
    world_size: int
    data_parallel_size: int
    global_batch_size: int
    train_iters: int
    padded_vocab_size: int
    _line: CommandLine
    _position: Position
    _notes: list[str]
    """To print once the ranks have met."""
    _set_by_script: set[str]
    _has_own_script = False
    """The model and its passes come from a script, and need not be what the flags describe."""
    _awaits_its_ranks = False
    """`parse_and_validate_args` has made these, and `initialize_megatron` is to start with them."""
    _only_loads = False
    """A script names a checkpoint, and no training."""
    _own_flags: dict[str, Any]
    """The values given to the flags that a script adds, by flag."""
    _recorded: dict[str, Any]
    """What the run's checkpoints hold beside its flags and its state."""
    _resumed: dict[str, Any]
    """What a resume has learnt from its checkpoint."""

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_POSITION:
            return getattr(self._position, name)
        return object.__getattribute__(self, FIELD_OF.get(name, name))

    def __dir__(self) -> list[str]:
        other_names = [name for name, field in FIELD_OF.items() if field in vars(self)]
        return [*super().__dir__(), *other_names, *_OF_THE_POSITION]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_POSITION:
            setattr(self._position, name, value)
        else:
            vars(self)[FIELD_OF.get(name, name)] = value
