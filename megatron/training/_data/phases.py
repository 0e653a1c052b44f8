"""The phases of `--phase-transition-iterations`. Each reads training data of its own from its start."""

from typing import NamedTuple

from megatron.training._flags import schedules
from megatron.training._flags.args import Args
from megatron.training._messages import log


class Phase(NamedTuple):
    iteration: int = 0
    """The steps before it."""
    first_sample: int = 0
    """The samples before it. They are recorded, since earlier batches may have had any size."""


def begins_now(args: Args) -> bool:
    return args.iteration in (args.phase_transition_iterations or ())


def current(args: Args) -> Phase:
    """Find the phase of the next step. Between transitions it is the checkpoint's, whatever the flag says."""
    if begins_now(args):
        return Phase(args.iteration, args.consumed_train_samples)
    return of_checkpoint(args)


def of_checkpoint(args: Args) -> Phase:
    return Phase(*args._resumed.get("phase") or ())


def used_samples(args: Args) -> int:
    """Count the samples that the run has read of this phase's data."""
    return args.consumed_train_samples - current(args).first_sample


def needed_samples(args: Args) -> int:
    """Count those that it will have read when the phase or the run ends."""
    steps = max((_next_transition(args) or args.train_iters) - args.iteration, 0)
    at_the_end = schedules.batch_schedule(args).samples_for(steps, args.consumed_train_samples)
    return at_the_end - current(args).first_sample


def requested_samples(args: Args) -> int:
    """Give the size of the phase's data as Megatron asks for it, since the sample order depends on that."""
    phase = current(args)
    if _next_transition(args) or (phase.iteration and not args.train_samples):
        return max(needed_samples(args), 1)
    return max((args.train_samples or args.train_iters * args.global_batch_size) - phase.first_sample, 0)


def _next_transition(args: Args) -> int | None:
    ahead = (n for n in args.phase_transition_iterations or () if args.iteration < n < args.train_iters)
    return min(ahead, default=None)


def enter(args: Args) -> None:
    """Note the phase for checkpoints, and say what is unusual about it."""
    phase = current(args)
    if phase.iteration:
        args._recorded["phase"] = list(phase)
    if begins_now(args):
        log.info(f"A new phase begins after iteration {phase.iteration:,}.")
    if missed := [n for n in args.phase_transition_iterations or () if phase.iteration < n < args.iteration]:
        log.warning(
            f"The checkpoint is past --phase-transition-iterations {missed[-1]}, where its run began no "
            f"phase. It stays in the phase that began at iteration {phase.iteration:,}."
        )
    if (end := _next_transition(args)) and not args.save:
        log.warning(
            f"The run will stop at the phase transition {end:,}, and there is no --save to go on from."
        )
