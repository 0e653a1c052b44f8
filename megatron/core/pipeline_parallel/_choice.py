"""Which schedule a config gets, and why not the one that it asks for.

The config may be the trainer's arguments, or a plain `ModelParallelConfig` that knows nothing of experts.
"""

from collections.abc import Iterator

from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.pipeline_parallel._tables import Pair, Schedule

_OVERLAP, _DELAY = "--overlap-moe-expert-parallel-comm", "--delay-wgrad-compute"
_ZERO_BUBBLE = "--pipeline-schedule zero-bubble"
_FP8_SPLITS_NOTHING = "FP8's layers compute both of their gradients at once"


def schedule_of(
    c: ModelParallelConfig, ranks: int, chunks: int, microbatches: int, forward_only: bool = False
) -> Schedule:
    if forward_only:
        return Schedule(ranks, chunks, microbatches, forward_only=True)
    paired = c.overlap_moe_expert_parallel_comm and overlap_obstacle(c) is None
    return Schedule(ranks, chunks, microbatches, paired=paired, split=_splits(c, ranks))


def delays_weight_gradients(c: ModelParallelConfig) -> bool:
    """Say whether a backward pass computes them behind its own transfers."""
    return c.delay_wgrad_compute and _delay_obstacle(c) is None


def overlap_obstacle(c: ModelParallelConfig) -> str | None:
    if not c.allow_moe_overlap:
        return "--no-overlap-moe-expert-parallel-comm is given too"
    if getattr(c, "fp8", None):
        return "Transformer Engine keeps the state of one FP8 pass for the whole process"
    return _nothing_to_hide(c)


def notes(c: ModelParallelConfig, microbatches: int) -> Iterator[str]:
    """Give a line for each of these features that is asked for and cannot apply."""
    ranks = c.pipeline_model_parallel_size
    reasons = {}
    if c.overlap_moe_expert_parallel_comm:
        reasons[_OVERLAP] = overlap_obstacle(c)
        if not reasons[_OVERLAP] and not _has_pairs(c, microbatches):
            reasons[_OVERLAP] = f"too few micro-batches in a step ({microbatches}) to pair two passes"
    if c.delay_wgrad_compute:
        reasons[_DELAY] = _delay_obstacle(c)
    if c.pipeline_schedule == "zero-bubble":
        reasons[_ZERO_BUBBLE] = _split_obstacle(c, ranks)
    for flag, reason in reasons.items():
        if reason:
            yield f"{flag} has no effect here: {reason}"


def could_be_paired(c: ModelParallelConfig, microbatches: int) -> bool:
    """Say whether nobody has asked for pairs, and there would be some."""
    is_open = not c.overlap_moe_expert_parallel_comm and overlap_obstacle(c) is None
    return is_open and _has_pairs(c, microbatches)


def _has_pairs(c: ModelParallelConfig, microbatches: int) -> bool:
    ranks, chunks = c.pipeline_model_parallel_size, c.virtual_pipeline_model_parallel_size or 1
    last_table = Schedule(ranks, chunks, microbatches, paired=True).table(ranks - 1)
    return any(isinstance(action, Pair) for action in last_table)


def _nothing_to_hide(c: ModelParallelConfig) -> str | None:
    if not getattr(c, "num_moe_experts", None):
        return "the model has no experts"
    if c.expert_model_parallel_size * c.expert_tensor_parallel_size == 1:
        return "no token leaves its rank with --expert-model-parallel-size 1"
    return None


def _delay_obstacle(c: ModelParallelConfig) -> str | None:
    if _splits(c, c.pipeline_model_parallel_size):
        return f"{_ZERO_BUBBLE} delays them further"
    return _FP8_SPLITS_NOTHING if getattr(c, "fp8", None) else _nothing_to_hide(c)


def _splits(c: ModelParallelConfig, ranks: int) -> bool:
    return c.pipeline_schedule == "zero-bubble" and _split_obstacle(c, ranks) is None


def _split_obstacle(c: ModelParallelConfig, ranks: int) -> str | None:
    if ranks == 1:
        return "there is no pipeline with --pipeline-model-parallel-size 1"
    return _FP8_SPLITS_NOTHING if getattr(c, "fp8", None) else None
