"""When code of the user's own keeps passes from being paired unasked."""

from megatron.core.models.gpt._config import has_own_code
from megatron.training._flags.args import Args


def against_pairs(args: Args) -> str | None:
    """Give the reason, if a run that is right and fits without pairs might not with them."""
    if args.recompute_granularity and (args._has_own_script or has_own_code(args)):
        return "your own code may keep values for recomputation that the next forward pass would replace"
    holds_more = args.pipeline_model_parallel_size > 1 and not args.virtual_pipeline_model_parallel_size
    if holds_more and (args._has_own_script or args.spec):
        return "more micro-batches would be in flight, in a model of your own"
    return None
