"""The forward and backward passes of a training step, with or without pipeline stages."""

from megatron.core.pipeline_parallel.schedules import get_forward_backward_func

__all__ = ["get_forward_backward_func"]
