"""How far a run has come. The trainer moves it, and checkpoints record it."""

from dataclasses import dataclass, field


@dataclass
class Position:
    iteration: int = 0
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0
    recent_grad_norms: list[float] = field(default_factory=list)
    """What `--skip-spikes-above` compares a step with."""
