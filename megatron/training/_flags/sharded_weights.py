"""What Megatron's FSDP flags come to, beside the other flags of a run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.core.distributed.distributed_data_parallel_config import STRATEGIES, Sharded, asked_for
from megatron.training._flags import graphs

if TYPE_CHECKING:
    from megatron.training._flags.args import Args


def imply(args: "Args") -> None:
    """Set what the FSDP flags stand for. It runs before the checks, on any values."""
    if (strategy := args.data_parallel_sharding_strategy) not in STRATEGIES:
        args.data_parallel_sharding_strategy = "no_shard"
        args._notes.append(
            f"--data-parallel-sharding-strategy {strategy} is none of {', '.join(STRATEGIES)}; no_shard runs."
        )
    args.use_distributed_optimizer |= asked_for(args) >= Sharded.STATE


def settle_the_schedule(args: "Args") -> None:
    """Replace a schedule that sharded gradients rule out. It runs after the checks."""
    splits = args.pipeline_schedule == "zero-bubble" and args.pipeline_model_parallel_size > 1
    if splits and in_effect(args) >= Sharded.GRADIENTS:
        args.pipeline_schedule = "1f1b"
        args._notes.append(
            "The pipeline runs 1F1B, as zero-bubble would keep a stage's sharded gradients whole."
        )


def in_effect(args: "Args") -> Sharded:
    return min(asked_for(args), Sharded.STATE) if _obstacle(args) else asked_for(args)


def remarks(args: "Args") -> Iterator[str]:
    if asked_for(args) >= Sharded.GRADIENTS and (reason := _obstacle(args)):
        yield f"Weights and gradients stay whole, as {reason}."
    elif asked_for(args) >= Sharded.GRADIENTS and args.delay_wgrad_compute:
        yield "With sharded gradients, --delay-wgrad-compute puts them off only until the end of their layer."
    if "data_parallel_sharding_strategy" in args._line.given and not args.use_megatron_fsdp:
        yield "--data-parallel-sharding-strategy has no effect without --use-megatron-fsdp."


def _obstacle(args: "Args") -> str | None:
    if args.skip_train:
        return "this run does not train"
    if _most_copies(args) == 1:
        return "no two ranks hold the same ones"
    if args.fp8:
        return "FP8's layers keep views of them"
    if graphs.is_asked_for(args) and not graphs.obstacle(args):
        return "a CUDA graph needs them at fixed addresses; drop --cuda-graph-impl to shard them"
    return None


def _most_copies(args: "Args") -> int:
    """Count the ranks that hold the same part of a dense weight, or of an expert if those are more."""
    parts = args.tensor_model_parallel_size
    if args.num_moe_experts:
        parts = min(parts, args.expert_model_parallel_size * args.expert_tensor_parallel_size)
    return args.world_size // (parts * args.pipeline_model_parallel_size)
