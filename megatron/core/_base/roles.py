"""What a flag is for. Resumes, restarts, the converters, the planner and the flag reference go by this."""

from enum import Enum


class Role(Enum):
    """Each value is the role's name in the flag reference."""

    SHAPE = "shape"
    """What the weights are. No checkpoint loads with another value."""
    BEHAVIOUR = "behaviour"
    """What the same weights compute. Only fine-tuning may change it."""
    OBJECTIVE = "objective"
    """What is minimised, and how. A resume prints a change."""
    DATA_ORDER = "data order"
    """Sample n is a function of it. A resume warns of a change."""
    LENGTH = "length"
    """Of the run. A resume warns of a change, which can reorder the data, but it stays the same run."""
    START = "start"
    """How the run began."""
    TOKENIZER = "tokenizer"
    PRECISION = "precision"
    LAYOUT = "layout"
    """How the work is split over ranks and micro-batches."""
    PLACEMENT = "placement"
    """Which pipeline stage has which layers."""
    RECOMPUTATION = "recomputation"
    SPEED = "speed"
    OPERATION = "operation"
    """Logging, evaluating, saving and stopping, and the flags of the tools."""
    SPELLING = "spelling"
    """It stands for another flag."""
    NO_EFFECT = "no effect"
    """It is accepted for Megatron's sake. Its help is the reason why it changes nothing."""


OF_THE_MODEL = frozenset({Role.SHAPE, Role.BEHAVIOUR})
OF_THE_RUN = OF_THE_MODEL | {Role.OBJECTIVE, Role.DATA_ORDER, Role.START}
"""A command that differs in one of these is another run, and no restart."""
OF_THE_SPLIT = frozenset({Role.LAYOUT, Role.PLACEMENT, Role.RECOMPUTATION})
"""What the planner may choose."""
