"""The batch-size and learning-rate schedules that a run's flags describe."""

from typing import Any

from megatron.core._step.batch_schedule import BatchSchedule
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.training._flags.args import Args


def batch_settings(args: Args, data_parallel_size: int) -> dict[str, Any]:
    """Give the arguments of `BatchSchedule`. Beside a stepped schedule, `global_batch_size` is a result."""
    stepped = args.step_batch_size_schedule is not None
    return {
        "micro_batch_size": args.micro_batch_size,
        "data_parallel_size": data_parallel_size,
        "global_batch_size": None if stepped else args.global_batch_size,
        "rampup_batch_size": args.rampup_batch_size,
        "step_batch_size_schedule": args.step_batch_size_schedule,
        "seq_length": args.seq_length,
        "decrease_batch_size_if_needed": args.decrease_batch_size_if_needed,
    }


def batch_schedule(args: Args) -> BatchSchedule:
    return BatchSchedule(**batch_settings(args, args.data_parallel_size))


def learning_rate_schedule(args: Args, optimizer: Any, batch_size: int) -> OptimizerParamScheduler:
    """Build the scheduler.

    Its clock counts samples, so a length in steps is multiplied by the final `batch_size`.
    """
    unit, size = ("iters", batch_size) if args.train_samples is None else ("samples", 1)
    run, decay, warmup, wsd = (
        getattr(args, f"{name}_{unit}") for name in ("train", "lr_decay", "lr_warmup", "lr_wsd_decay")
    )
    decay = (decay or run or warmup + 1) * size
    start_wd, end_wd = args.start_weight_decay, args.end_weight_decay
    if args.weight_decay_incr_style == "constant":
        start_wd = end_wd = args.weight_decay
    assert args.lr is not None and start_wd is not None and end_wd is not None
    return OptimizerParamScheduler(
        optimizer,
        init_lr=args.lr_warmup_init,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=warmup * size if args.lr_warmup_fraction is None else args.lr_warmup_fraction * decay,
        lr_decay_steps=decay,
        lr_decay_style=args.lr_decay_style,
        start_wd=start_wd,
        end_wd=end_wd,
        wd_incr_steps=(run or 0) * size,
        wd_incr_style=args.weight_decay_incr_style,
        use_checkpoint_opt_param_scheduler=args.use_checkpoint_opt_param_scheduler,
        override_opt_param_scheduler=args.override_opt_param_scheduler,
        wsd_decay_steps=None if wsd is None else wsd * size,
        lr_wsd_decay_style=args.lr_wsd_decay_style,
    )
