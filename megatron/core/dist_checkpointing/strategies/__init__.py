"""Megatron's ways to save and load. There is one way here, so a strategy has no effect."""
