"""Now and then, one layer's experts are compared with the reference on a real micro-batch."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from megatron.core._base.errors import RunError
from megatron.core._base.sharding import stored_parameters
from megatron.core._parallel import comm
from megatron.core.distributed._unit_buckets import whole_weights
from megatron.core.transformer.moe._experts import RoutedExperts
from megatron.training._flags.args import Args

_NEVER_AUDITED = None, "torch", "cpp"


class KernelMismatchError(RunError):
    """Raised on all ranks at the same step, before the optimizer has taken it."""


def is_due(args: Args) -> bool:
    """Say whether the coming step is audited, alike on all ranks."""
    interval = args.kernel_audit_interval
    if not interval or args.fp8 or args._kernels.names.get("experts") in _NEVER_AUDITED:
        return False
    return (args.iteration + 1) % interval == 0


def begin(args: Args, model: Sequence[Any]) -> RoutedExperts | None:
    """Have one of this rank's layers record its next pass. They take turns."""
    layers = [module for chunk in model for module in chunk.modules() if isinstance(module, RoutedExperts)]
    if not layers:
        return None
    rounds, index = divmod(args.iteration // args.kernel_audit_interval, len(layers))
    layers[index].record_next_pass(turn=rounds)
    return layers[index]


def finish(args: Args, layer: RoutedExperts | None) -> None:
    """Raise on all ranks if a recorded pass differs from the reference. It is a collective."""
    problems = comm.all_gather_objects(None if layer is None else _problem(layer), comm.world())
    for rank, problem in enumerate(problems):
        if problem:
            raise KernelMismatchError(
                f"iteration {args.iteration + 1}: on rank {rank}, the experts' kernel "
                f"{args._kernels.names['experts']} no longer agrees with the reference: {problem}. "
                "The step was not applied. Check that GPU with `megatron gpu-check`, or go on with another "
                "--moe-kernel."
            )


def _problem(layer: RoutedExperts) -> str | None:
    """Audit the layer, if there is room. A check must not end a run that would have fitted without it."""
    try:
        with whole_weights(stored_parameters(layer)):
            return layer.audit()
    except torch.OutOfMemoryError:
        logging.getLogger("megatron").warning(
            "The experts' audit was skipped, as its reference does not fit."
        )
        return None
