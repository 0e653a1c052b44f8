"""Flags for the length, batch size, schedules and end of a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm
from typing import TYPE_CHECKING

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role

if TYPE_CHECKING:
    from megatron.training._flags.args import Args

_BY_UNIT = ("lr_decay", "lr_warmup", "lr_wsd_decay")


def _iterations(word: str) -> list[int]:
    numbers = word.strip("[]").replace(",", " ").split()
    if not numbers or not all(number.isdecimal() for number in numbers):
        raise ValueError("give whole numbers with commas between them, such as 1000,1800")
    return sorted(set(map(int, numbers)))


def _check_units(c: "Args") -> Iterator[str]:
    if c.train_iters is None and c.train_samples is None and not c.skip_train:
        yield "The run has no length; give --train-iters or --train-samples."
    if c.train_iters is not None and c.train_samples is not None:
        yield f"--train-iters {c.train_iters} and --train-samples {c.train_samples}: give only one."
        return
    unit, other = ("iters", "samples") if c.train_samples is None else ("samples", "iters")
    for name in _BY_UNIT:
        if value := getattr(c, f"{name}_{other}"):
            flag = "--" + name.replace("_", "-")
            yield f"{flag}-{other} {value} does not go with --train-{unit}; use {flag}-{unit}."
    if c.lr_warmup_fraction is not None and (warmup := getattr(c, f"lr_warmup_{unit}")):
        yield f"--lr-warmup-fraction {c.lr_warmup_fraction} and --lr-warmup-{unit} {warmup}: give only one."


def validates(c: "Args") -> bool:
    return bool(c.eval_iters or c.full_validation)


def _check_validation(c: "Args") -> Iterator[str]:
    if names := c.validation_set_names:
        if not c.multiple_validation_sets:
            yield "--validation-set-names needs --multiple-validation-sets; add that, or drop it."
        if len(set(names)) < len(names):
            yield f"--validation-set-names {' '.join(names)} has a name twice; give each set its own."
    if c.dataloader_type == "external" and (c.full_validation or c.multiple_validation_sets):
        yield (
            "--full-validation and --multiple-validation-sets need datasets, and --dataloader-type external "
            "has iterators; drop one or the other."
        )


def _check_rate(c: "Args") -> Iterator[str]:
    if c.lr is None and not c.skip_train:
        yield "--lr is required. It is the peak learning rate; 3e-4 is a common start."


def _check_weight_decay(c: "Args") -> Iterator[str]:
    ends, style = (c.start_weight_decay, c.end_weight_decay), c.weight_decay_incr_style
    if style == "constant" and ends != (None, None):
        yield "--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine."
    if style != "constant" and None in ends:
        yield f"--weight-decay-incr-style {style} needs --start-weight-decay and --end-weight-decay."


def _check_gradient_precision(c: "Args") -> Iterator[str]:
    if c.grad_reduce_in_fp32 and (c.grad_reduce_in_bf16 or c.main_grads_dtype == "bf16"):
        yield "--accumulate-allreduce-grads-in-fp32 contradicts the flag for bf16 gradients; keep one."
    if c.main_grads_dtype == "bf16" and not c.bf16:
        yield "--main-grads-dtype bf16 needs --bf16; add that, or drop it."


def _check_length(c: "Args") -> Iterator[str]:
    if c.seq_length > c.max_position_embeddings:
        yield (
            f"--seq-length {c.seq_length} is more than --max-position-embeddings "
            f"{c.max_position_embeddings}; raise that."
        )


def check_sequence_split(c: "Args") -> Iterator[str]:
    cp, tp = c.context_parallel_size, c.tensor_model_parallel_size
    unit, reasons = 1, []
    if cp > 1:
        unit = 2 * cp
        reasons.append(f"2 x --context-parallel-size {cp}")
    if tp > 1 and (c.sequence_parallel or c.num_moe_experts):
        unit = lcm(unit, cp * tp)
        reasons.append(f"--tensor-model-parallel-size {tp}")
    if c.seq_length % unit:
        below = c.seq_length // unit * unit
        yield (
            f"--seq-length {c.seq_length} cannot be split over {' and '.join(reasons)}; "
            f"use a multiple of {unit}, such as {below or unit}."
        )


@dataclass(kw_only=True)
class RunFlags(Config):
    """Run: batch, length, evaluation and exit."""

    seq_length: int = option(
        None, "Tokens in each sample.", role=Role.DATA_ORDER, inherited=True, required=True, min=1, max=2**26
    )
    micro_batch_size: int = option(
        None, "Samples in one forward pass of a DP rank.", role=Role.LAYOUT, required=True, min=1, max=2**24
    )
    global_batch_size: int | None = option(
        None, "Samples in a step. Default: micro-batch x DP.", role=Role.DATA_ORDER, min=1, max=2**24
    )
    rampup_batch_size: list[int] | None = option(
        None,
        "START INCREMENT SAMPLES: grow to --global-batch-size over that many samples.",
        role=Role.DATA_ORDER,
    )
    step_batch_size_schedule: str | None = option(
        None, 'Batch sizes by token count: "0:768 250B:1536".', role=Role.DATA_ORDER
    )
    decrease_batch_size_if_needed: bool = option(
        False, "Round batch sizes down to whole micro-batches.", role=Role.DATA_ORDER
    )
    train_iters: int | None = option(
        None, "Length of the run, in steps.", role=Role.LENGTH, min=0, max=10**10
    )
    train_samples: int | None = option(
        None, "Length of the run, in samples.", role=Role.LENGTH, min=0, max=10**13
    )
    phase_transition_iterations: list[int] | None = option(
        None,
        'Save and stop at these iterations, as in "1000,1800". A resume there may bring other training data.',
        role=Role.LENGTH,
        parse=_iterations,
        min=1,
        max=10**10,
    )
    seed: int = option(
        1234, "Seed of the weights, dropout and data order.", role=Role.DATA_ORDER, min=1, below=2**32
    )
    eval_interval: int | None = option(
        None, "Steps between validations. Unset: only at the end.", role=Role.OPERATION, min=0
    )
    eval_iters: int = option(
        100, "Global batches in each evaluation; 0 turns it off.", role=Role.OPERATION, min=0, max=10**8
    )
    full_validation: bool = option(
        False, "Validate on every token once, instead of on --eval-iters batches.", role=Role.OPERATION
    )
    multiple_validation_sets: bool = option(
        False, "Report the loss of each validation prefix by itself.", role=Role.OPERATION
    )
    validation_set_names: list[str] | None = option(
        None, "A name for each of those, instead of its number.", role=Role.OPERATION
    )
    skip_train: bool = option(False, "Only evaluate.", role=Role.OPERATION)
    exit_interval: int | None = option(
        None, "Save and stop at each multiple of this many steps.", role=Role.OPERATION, min=1
    )
    exit_duration_in_mins: float | None = option(
        None, "Save and stop this long after the launch.", role=Role.OPERATION, above=0
    )
    exit_signal_handler: bool = option(
        False, "Stop cleanly on SIGTERM, as a run with --save always does.", role=Role.OPERATION
    )
    check_for_nan_in_loss_and_grad: bool = option(
        True,
        "Skip a step whose gradient is not finite, instead of stopping.",
        role=Role.OBJECTIVE,
        flags=("--no-check-for-nan-in-loss-and-grad",),
    )
    grad_reduce_in_bf16: bool = option(False, "With --bf16, keep gradients in bf16 too.", role=Role.PRECISION)
    main_grads_dtype: str = option(
        "fp32", "bf16 is --grad-reduce-in-bf16.", role=Role.PRECISION, choices=("fp32", "bf16")
    )
    distributed_timeout_minutes: float = option(
        10, "Longest wait for another rank.", role=Role.OPERATION, above=0
    )
    use_tp_pp_dp_mapping: bool = option(
        False, "Number ranks with pipeline stages before DP replicas.", role=Role.LAYOUT
    )

    _rules = (_check_length, check_sequence_split, _check_units, _check_validation, _check_gradient_precision)


@dataclass(kw_only=True)
class ScheduleFlags(Config):
    """Learning-rate and weight-decay schedules."""

    min_lr: float = option(0.0, "Learning rate at the end of the decay.", role=Role.OBJECTIVE, min=0)
    lr_decay_style: str = option(
        "linear",
        "Shape of the decay.",
        role=Role.OBJECTIVE,
        choices=("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    )
    lr_decay_iters: int | None = option(
        None, "End of the decay, warm-up included. Default: the run's.", role=Role.OBJECTIVE, min=1
    )
    lr_decay_samples: int | None = option(None, "The same, with --train-samples.", role=Role.OBJECTIVE, min=1)
    lr_warmup_iters: int = option(0, "Length of the linear warm-up.", role=Role.OBJECTIVE, min=0)
    lr_warmup_samples: int = option(0, "The same, with --train-samples.", role=Role.OBJECTIVE, min=0)
    lr_warmup_fraction: float | None = option(
        None, "The same, as a share of the decay.", role=Role.OBJECTIVE, min=0, below=1
    )
    lr_warmup_init: float = option(
        0.0, "Learning rate at the start of the warm-up.", role=Role.OBJECTIVE, min=0
    )
    lr_wsd_decay_iters: int | None = option(
        None,
        "Length of WSD's final decay.",
        role=Role.OBJECTIVE,
        when=lambda c: c.lr_decay_style == "WSD",
        min=0,
    )
    lr_wsd_decay_samples: int | None = option(
        None,
        "The same, with --train-samples.",
        role=Role.OBJECTIVE,
        when=lambda c: c.lr_decay_style == "WSD",
        min=0,
    )
    lr_wsd_decay_style: str = option(
        "exponential",
        "Shape of WSD's final decay.",
        role=Role.OBJECTIVE,
        when=lambda c: c.lr_decay_style == "WSD",
        choices=("exponential", "linear", "cosine", "minus_sqrt"),
    )
    start_weight_decay: float | None = option(
        None, "Weight decay at the start, if it rises.", role=Role.OBJECTIVE, min=0
    )
    end_weight_decay: float | None = option(
        None, "Weight decay at the end, if it rises.", role=Role.OBJECTIVE, min=0
    )
    weight_decay_incr_style: str = option(
        "constant", "How weight decay rises.", role=Role.OBJECTIVE, choices=("constant", "linear", "cosine")
    )

    _rules = (_check_rate, _check_weight_decay)
