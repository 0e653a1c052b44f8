"""The logging flags."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.training._flags import paths


def _check_wandb(c: "LoggingConfig") -> Iterator[str]:
    if c.wandb_project and not c.wandb_exp_name:
        yield f"--wandb-project {c.wandb_project} needs a name for the run; add --wandb-exp-name."
    # An empty project is how launch scripts turn W&B off while leaving its other flags in place.
    if c.wandb_project is None:
        flags = {
            "--wandb-exp-name": c.wandb_exp_name,
            "--wandb-entity": c.wandb_entity,
            "--wandb-save-dir": c.wandb_save_dir,
        }
        if given := " ".join(f"{flag} {value}" for flag, value in flags.items() if value):
            yield f"{given} would log nothing to W&B; add --wandb-project, or remove them."


@dataclass
class LoggingConfig(Config):
    """Logging."""

    log_interval: int = option(100, "Steps between log lines.", role=Role.OPERATION, min=1)
    log_throughput: bool = option(
        False, "Also log TFLOP/s per device, tokens per second and time left.", role=Role.OPERATION
    )
    log_params_norm: bool = option(False, "Also log the L2 norm of the parameters.", role=Role.OPERATION)
    log_num_zeros_in_grad: bool = option(
        False, "Also log how many gradient elements are zero.", role=Role.OPERATION
    )
    log_progress: bool = option(
        False, "Record starts and saves in progress.txt in the --save directory.", role=Role.OPERATION
    )
    log_startup_details: bool = option(
        False,
        "Also print what startup.log in the --save directory gets: links, versions and every setting.",
        role=Role.OPERATION,
    )
    timing_log_level: int = option(
        0,
        "Timers to print: 0 none, 1 the phases of a step, 2 also each microbatch's.",
        role=Role.OPERATION,
        choices=(0, 1, 2),
    )
    timing_log_option: str = option(
        "minmax", "Which ranks' times to print.", role=Role.OPERATION, choices=("max", "minmax", "all")
    )
    tensorboard_dir: str | None = option(
        None,
        "Write TensorBoard events to this directory.",
        role=Role.OPERATION,
        per_machine=True,
        absolute=paths.plain,
    )
    tensorboard_log_interval: int = option(
        1, "Steps between scalars, for TensorBoard and W&B.", role=Role.OPERATION, min=1
    )
    log_timers_to_tensorboard: bool = option(
        False, "Also write the step time, throughput and timers.", role=Role.OPERATION
    )
    log_memory_to_tensorboard: bool = option(
        False, "Also write the device memory in use.", role=Role.OPERATION
    )
    log_validation_ppl_to_tensorboard: bool = option(
        False, "Also write the validation perplexity.", role=Role.OPERATION
    )
    log_world_size_to_tensorboard: bool = option(
        False, "Also write the number of ranks.", role=Role.OPERATION
    )
    log_loss_scale_to_tensorboard: bool = option(
        True,
        "Do not write the loss scale.",
        role=Role.OPERATION,
        flags=("--no-log-loss-scale-to-tensorboard",),
    )
    moe_per_layer_logging: bool = option(False, "Also write each layer's router losses.", role=Role.OPERATION)
    wandb_project: str | None = option(
        None, "Send scalars to this Weights & Biases project.", role=Role.OPERATION, may_be_empty=True
    )
    wandb_exp_name: str | None = option(
        None, "Name of the W&B run.", role=Role.OPERATION, may_be_empty=True, per_machine=True
    )
    wandb_entity: str | None = option(
        None, "W&B user or team that owns the project.", role=Role.OPERATION, may_be_empty=True
    )
    wandb_save_dir: str | None = option(
        None,
        "Directory for W&B's files; by default wandb under --save.",
        role=Role.OPERATION,
        may_be_empty=True,
        per_machine=True,
        absolute=paths.plain,
    )

    _rules = (_check_wandb,)
