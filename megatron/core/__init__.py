"""The library: models, parallelism, optimizers, datasets and checkpoints."""
