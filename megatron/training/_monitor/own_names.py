"""The names that a user's router cannot give to a loss or a metric, since a report has such a field."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from megatron.core._base.errors import UserError
from megatron.core.transformer.moe._router_losses import LOSS_NAMES
from megatron.core.transformer.moe._routing_pass import SINKHORN_METRICS
from megatron.training._monitor.totals import Key

_FIELDS = """
    consumed samples, elapsed time per iteration (ms), throughput per GPU (TFLOP/s/GPU), learning rate,
    global batch size, lm loss, loss scale, grad norm, num zeros, params norm, number of skipped iterations,
    number of nan iterations, tokens per second, time left, MFU (%), max over mean load, idle experts,
    dropped share, load entropy, rank imbalance, rank imbalance with replicas,

    iteration, applied, skipped samples, seconds, findings, layers, expert load, rank load, time, validation,
    validation loss, test, run,

    learning-rate, batch-size, loss-scale, grad-norm, num-zeros, params-norm, world-size, throughput,
    samples vs steps, * vs samples, *-time, mem-*, moe/*_layer_*, * validation, * validation ppl
"""
"""Patterns for the fields of the log line, then of the metrics file, then of TensorBoard and W&B."""


def is_built_in(name: str) -> bool:
    """Say whether the log line, the metrics file or TensorBoard can have a field of this name."""
    return any(fnmatchcase(name, pattern.strip()) for pattern in _FIELDS.split(","))


def own_names(keys: Collection[Key], routers: Sequence[str]) -> list[str]:
    """Pick the names that the classes called `routers` added. One that is taken is an error."""
    of_the_model = {name for name, layer in keys if not layer}
    of_layers = dict.fromkeys(name for name, layer in keys if layer)
    own = [name for name in of_layers if name not in LOSS_NAMES and name not in SINKHORN_METRICS]
    for name in own:
        if name in of_the_model or is_built_in(name):
            raise UserError(
                f"{' or '.join(routers)} gives add_loss or add_metric the name {name!r}, which is "
                "that of a built-in field of the log; choose another."
            )
    return own
