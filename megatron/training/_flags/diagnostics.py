"""The diagnostics' flags."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role


def _check_profile(c: "DiagnosticsConfig") -> Iterator[str]:
    if c.profile and c.profile_step_end <= c.profile_step_start:
        yield (
            f"--profile-step-end {c.profile_step_end} leaves nothing to trace; "
            f"make it larger than --profile-step-start {c.profile_step_start}."
        )


@dataclass
class DiagnosticsConfig(Config):
    """Diagnostics."""

    metrics_file: str | None = option(
        None,
        "One line of JSON for each step, for `megatron report`. Default: metrics.jsonl under --save.",
        role=Role.OPERATION,
        per_machine=True,
    )
    hang_timeout_seconds: float | None = option(
        None,
        "End the job, and name the rank at fault, when no rank makes progress for this long. "
        "Start-up is not watched. Unset: only name it, shortly before --distributed-timeout-minutes.",
        role=Role.OPERATION,
        above=0,
    )
    skip_spikes_above: float | None = option(
        None,
        "Skip a step whose gradient norm is this many times the recent median.",
        role=Role.OBJECTIVE,
        above=1,
    )
    kernel_audit_interval: int = option(
        1000,
        "Steps between comparisons of one layer's GPU experts with the reference; 0 is never.",
        role=Role.OPERATION,
        min=0,
    )
    manual_gc: bool = option(
        False, "Collect garbage only at --manual-gc-interval and before evaluations.", role=Role.SPEED
    )
    manual_gc_interval: int = option(
        0,
        "Steps between full garbage collections; 0 is 100, or with --manual-gc never.",
        role=Role.SPEED,
        min=0,
    )
    manual_gc_eval: bool = option(
        True,
        "With --manual-gc, do not collect before evaluations.",
        role=Role.SPEED,
        flags=("--no-manual-gc-eval",),
    )
    profile: bool = option(
        False, "Write a trace, into --tensorboard-dir, else --save, else this folder.", role=Role.OPERATION
    )
    profile_step_start: int = option(10, "The trace starts after this step.", role=Role.OPERATION, min=0)
    profile_step_end: int = option(12, "The trace ends with this step.", role=Role.OPERATION, min=0)
    profile_ranks: list[int] | None = option(
        None, "The ranks to trace. Default: all.", role=Role.OPERATION, min=0
    )

    _rules = (_check_profile,)
