"""Named scalars sent to TensorBoard and Weights & Biases. Either works without the other."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError, require
from megatron.training._flags.logs import LoggingConfig
from megatron.training._messages import own_log

# Scalars that TensorBoard also gets against consumed samples.
_TWINNED = {
    "lm loss",
    "learning-rate",
    "batch-size",
    "loss-scale",
    "grad-norm",
    "num-zeros",
    "params-norm",
    "world-size",
    "lm loss validation*",
}
# Scalars that are written only if a field of the config is set.
_SWITCHES = {
    "loss-scale": "log_loss_scale_to_tensorboard",
    "world-size": "log_world_size_to_tensorboard",
    "*-time": "log_timers_to_tensorboard",
    "throughput": "log_timers_to_tensorboard",
    "mem-*": "log_memory_to_tensorboard",
    "* validation* ppl": "log_validation_ppl_to_tensorboard",
    "moe/*_layer_*": "moe_per_layer_logging",
}


def missing_packages(config: LoggingConfig) -> Iterator[str]:
    """Yield a message for each package that the flags need and that is not installed. Imports none."""
    for flag, value, package in [
        ("--tensorboard-dir", config.tensorboard_dir, "tensorboard"),
        ("--wandb-project", config.wandb_project, "wandb"),
    ]:
        if value and find_spec(package) is None:
            yield f"{flag} {value} needs {package}; run pip install {package}, or remove the flag."


class ScalarWriters:
    """Sends scalars to both. Create it on one rank only. `flags` are recorded as the run's settings.

    A run that `went_back_to` an iteration has TensorBoard forget the later ones.
    A writer that fails is dropped.
    """

    def __init__(
        self, config: LoggingConfig, flags: Mapping[str, Any], went_back_to: int | None = None
    ) -> None:
        self._switched_off = [pattern for pattern, name in _SWITCHES.items() if not getattr(config, name)]
        self._tensorboard = self._wandb = None
        try:
            if config.tensorboard_dir:
                self._tensorboard = _open_tensorboard(config.tensorboard_dir, flags, went_back_to)
            if config.wandb_project:
                self._wandb = _open_wandb(config, flags)
        except UserError:
            self.close()
            raise

    def write(self, scalars: Mapping[str, float], iteration: int, consumed_samples: int) -> None:
        """Send the scalars, but for those whose `--log-*` flag is off."""
        if self._tensorboard is None and self._wandb is None:
            return
        wanted = {
            name: value
            for name, value in scalars.items()
            if not any(fnmatchcase(name, pattern) for pattern in self._switched_off)
        }
        if self._tensorboard is not None:
            with self._tolerant("_tensorboard"):
                for name, value in wanted.items():
                    self._tensorboard.add_scalar(name, value, iteration)
                    if any(fnmatchcase(name, pattern) for pattern in _TWINNED):
                        self._tensorboard.add_scalar(f"{name} vs samples", value, consumed_samples)
        if self._wandb is not None:
            with self._tolerant("_wandb"):
                self._wandb.log(wanted | {"samples vs steps": consumed_samples}, step=iteration)

    def close(self) -> None:
        """Flush and end both. A second call does nothing."""
        if self._tensorboard is not None:
            with self._tolerant("_tensorboard"):
                self._tensorboard.close()
        if self._wandb is not None:
            with self._tolerant("_wandb"):
                self._wandb.finish()
        self._tensorboard = self._wandb = None

    @contextmanager
    def _tolerant(self, writer: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library passes on what its own threads have met.
            own_log.warning(f"cannot write to {writer.lstrip('_')} ({error}); going on without it.")
            setattr(self, writer, None)


def _open_tensorboard(directory: str, flags: Mapping[str, Any], went_back_to: int | None) -> Any:
    module = require(
        "torch.utils.tensorboard", needed_for="--tensorboard-dir", install="pip install tensorboard"
    )
    try:
        writer = module.SummaryWriter(directory, max_queue=1000)
    except OSError as error:
        raise UserError(f"Cannot write to --tensorboard-dir {directory} ({error}); choose another.") from None
    if went_back_to is not None:
        events = require(
            "tensorboard.compat.proto.event_pb2",
            needed_for="--tensorboard-dir",
            install="pip install tensorboard",
        )
        for _ in range(2):  # TensorBoard takes the first such event of a folder for the run's start.
            restart = events.Event(session_log=events.SessionLog(status=events.SessionLog.START))
            writer.file_writer.add_event(restart, went_back_to + 1)
    for name, value in flags.items():
        writer.add_text(name, str(value))
    return writer


def _open_wandb(config: LoggingConfig, flags: Mapping[str, Any]) -> Any:
    wandb = require("wandb", needed_for="--wandb-project", install="pip install wandb")
    directory = Path(config.wandb_save_dir or Path(flags.get("save") or ".", "wandb"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            entity=config.wandb_entity or None,
            dir=directory,
            config=dict(flags),
        )
    except OSError as error:
        raise UserError(f"W&B cannot write to {directory} ({error}); set another --wandb-save-dir.") from None
    except wandb.Error as error:
        raise UserError(
            f"W&B could not start --wandb-project {config.wandb_project} ({error}). Run wandb login, or set "
            "WANDB_MODE=offline to log to files only."
        ) from None
