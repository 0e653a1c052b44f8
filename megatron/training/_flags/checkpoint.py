"""Flags for saving and loading."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.training._flags import paths

if TYPE_CHECKING:
    from megatron.training._flags.args import Args


def _folder(name: str | None) -> Path | None:
    return None if name is None else Path(name).resolve()


def _check_schedule_source(c: "Args") -> Iterator[str]:
    if c.override_opt_param_scheduler and c.use_checkpoint_opt_param_scheduler:
        yield "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler: give only one."


def _check_source(c: "Args") -> Iterator[str]:
    if c.load is None and c.pretrained_checkpoint is None:
        needing = {
            f"--ckpt-step {c.ckpt_step}": c.ckpt_step is not None,
            "--use-checkpoint-args": c.use_checkpoint_args,
            "--moe-use-upcycling": c.moe_use_upcycling,
        }
        for flag in (flag for flag, value in needing.items() if value):
            yield f"{flag} needs a checkpoint; give --load or --pretrained-checkpoint."


def _check_retention(c: "Args") -> Iterator[str]:
    if c.save_retain_interval and (not c.save_interval or c.save_retain_interval % c.save_interval):
        yield (
            f"--save-retain-interval {c.save_retain_interval} must be a multiple of --save-interval; give "
            "one."
        )


def _check_upcycling(c: "Args") -> Iterator[str]:
    if c.moe_use_upcycling and not c.num_moe_experts:
        yield "--moe-use-upcycling needs experts to fill; give --num-experts."


@dataclass(kw_only=True)
class CheckpointFlags(Config):
    """Checkpoints."""

    save: str | None = option(
        None, "Folder to save checkpoints in.", role=Role.OPERATION, absolute=paths.plain
    )
    save_interval: int | None = option(
        None, "Steps between saves. The end of the run is always saved.", role=Role.OPERATION, min=1
    )
    save_interval_minutes: float | None = option(
        None,
        "Also save when this long has passed since the last save. Later saves replace such a checkpoint. "
        "Default: 30, unless --save-interval is given.",
        role=Role.OPERATION,
        above=0,
        derive=lambda c: None if c.save_interval else 30,
    )
    save_retain_interval: int | None = option(
        None,
        "Keep the checkpoints at multiples of this many steps. Of the others keep the last, or "
        "--keep-last-checkpoints.",
        role=Role.OPERATION,
        min=1,
    )
    keep_last_checkpoints: int | None = option(
        None, "Delete all but this many, once a later step has gone well.", role=Role.OPERATION, min=1
    )
    async_save: bool = option(
        False, "Write checkpoints in the background, from a copy in host memory.", role=Role.OPERATION
    )
    no_save_optim: bool = option(False, "Save only the weights.", role=Role.OPERATION)
    load: str | None = option(
        None,
        "Folder to resume from. It may be empty only if it is also --save.",
        role=Role.START,
        effect=lambda c: _folder(c.load),
        absolute=paths.plain,
    )
    ckpt_step: int | None = option(None, "Load this iteration instead of the latest.", role=Role.START, min=0)
    exit_on_missing_checkpoint: bool = option(
        False, "Stop if there is nothing to load, even in --save.", role=Role.OPERATION
    )
    pretrained_checkpoint: str | None = option(
        None,
        "Fine-tune from this folder while --load is empty.",
        role=Role.START,
        effect=lambda c: _folder(c.pretrained_checkpoint),
        absolute=paths.plain,
    )
    finetune: bool = option(False, "Load only the weights, and start at iteration 0.", role=Role.START)
    no_load_optim: bool = option(False, "Resume with a fresh optimizer and schedule.", role=Role.START)
    allow_resume_changes: bool = option(
        False,
        "Keep the optimizer and the position although the model's behaviour or the data has changed.",
        role=Role.OPERATION,
    )
    use_checkpoint_args: bool = option(
        False,
        "Take the model's flags and tokenizer from the checkpoint, but for those typed.",
        role=Role.OPERATION,
    )
    override_opt_param_scheduler: bool = option(
        False,
        "On resume, use the schedule of the flags.",
        role=Role.OPERATION,
        flags=("--override-opt_param-scheduler", "--override-opt-param-scheduler"),
    )
    use_checkpoint_opt_param_scheduler: bool = option(
        False,
        "On resume, use the schedule of the checkpoint.",
        role=Role.OPERATION,
        flags=("--use-checkpoint-opt_param-scheduler", "--use-checkpoint-opt-param-scheduler"),
    )
    moe_use_upcycling: bool = option(
        False, "Start the experts as copies of a dense checkpoint's MLP.", role=Role.START
    )
    moe_upcycling_granularity: int = option(
        1,
        "Experts that share one copy of the dense MLP. It gives --moe-ffn-hidden-size its default.",
        role=Role.START,
        min=1,
    )

    _rules = (_check_retention, _check_schedule_source, _check_source, _check_upcycling)
