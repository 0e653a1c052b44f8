"""What belongs to one step: the micro-batch, the batch schedule, timing and CUDA graphs."""
