"""Where a run's checkpoints lie, which one it starts from, and what they record."""
