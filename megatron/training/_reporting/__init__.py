"""What a run prints, and what it sends to TensorBoard and W&B."""
