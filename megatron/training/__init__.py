"""The trainer behind `pretrain_gpt.py`, and the other command-line jobs."""
