"""The training, validation and test samples of a run, read ahead of the steps."""
