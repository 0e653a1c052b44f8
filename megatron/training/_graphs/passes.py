"""A step's forward and backward passes, without the reduction of the gradients, eagerly or as a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.phases import phase
from megatron.core._step import cuda_graph
from megatron.core._step.microbatches import Metrics
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from megatron.training import _gpt
from megatron.training._flags.args import Args


class Inputs(NamedTuple):
    """All that differs between two steps of one size, other than the model's own tensors."""

    batches: list[list[Mapping[str, Tensor]]]
    """For each model chunk, the micro-batches."""
    first_sample: int | Tensor
    loss_scale: Tensor


class Results(NamedTuple):
    """Besides these, the passes add to the gradients and to the counts of the experts' tokens."""

    reports: list[Any]
    metrics: list[Metrics]
    tokens: Tensor | None
    """What `finalize_model_grads` takes."""


def run(args: Args, model: Sequence[Any], inputs: Inputs) -> Results:
    metrics: list[Metrics] = []
    tokens: list[Tensor | None] = []
    settings: dict[str, Callable[..., Any] | None] = {
        "timers": None,
        "grad_scale_func": lambda loss: loss * inputs.loss_scale,
        "finalize_model_grads_func": lambda _, counted: tokens.append(counted),
    }
    with ExitStack() as stack:
        for chunk in model:
            stack.enter_context(_changed(get_model_config(chunk), settings))
            stack.enter_context(chunk.no_sync())
        reports = get_forward_backward_func()(
            forward_step_func=_gpt.forward_step,
            data_iterator=[iter(batches) for batches in inputs.batches],
            model=model,
            num_microbatches=len(inputs.batches[0]),
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            first_sample=inputs.first_sample,
            metrics=metrics,
        )
    return Results(reports, metrics, tokens[0])


class Captured:
    """The graph reads its inputs from tensors of its own. It holds the activations' memory throughout."""

    def __init__(self, args: Args, model: Sequence[Any], like: Inputs) -> None:
        device = hardware.accelerator()
        self.microbatches = len(like.batches[0])
        self._batches = [[_zeros_like(batch, device) for batch in batches] for batches in like.batches]
        self._first_sample = torch.zeros((), dtype=torch.int64, device=device)
        self._loss_scale = torch.zeros_like(like.loss_scale)

        def work() -> Results:
            accumulate_on_this_stream(model)
            return run(args, model, Inputs(self._batches, self._first_sample, self._loss_scale))

        self._graph, self._results = cuda_graph.capture(work)

    def replay(self, inputs: Inputs) -> Results:
        """Run the passes on `inputs`. The next replay overwrites the results."""
        with phase("data"):
            for own_batches, batches in zip(self._batches, inputs.batches, strict=True):
                for own_batch, batch in zip(own_batches, batches, strict=True):
                    for name, tensor in own_batch.items():
                        tensor.copy_(batch[name], non_blocking=True)
            self._first_sample.fill_(inputs.first_sample)
            self._loss_scale.copy_(inputs.loss_scale)
        with phase("graph"):
            self._graph.replay()
        return self._results


def accumulate_on_this_stream(model: Sequence[Any]) -> None:
    """Renew the gradient hooks, for a capture and again after it.

    No earlier pass's autograd graph may be left.
    """
    for chunk in model:
        chunk.renew_gradient_hooks()


def _zeros_like(batch: Mapping[str, Tensor], device: torch.device) -> Mapping[str, Tensor]:
    return {name: torch.zeros_like(tensor, device=device) for name, tensor in batch.items()}


@contextmanager
def _changed(config: Any, fields: Mapping[str, Any]) -> Iterator[None]:
    earlier = {name: getattr(config, name) for name in fields}
    vars(config).update(fields)
    try:
        yield
    finally:
        vars(config).update(earlier)
