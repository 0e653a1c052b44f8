"""No graph's gradients reach the optimizer until a replay has matched the eager passes on all ranks.

Each capture is compared on its own step. The first of a size is compared on the next step too, where the
batch, the weights and the sample numbers are new, so that anything frozen by the capture shows. Eager passes
never run while a graph lives, since both sets of activations might not fit.
"""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.phases import phase
from megatron.core._parallel import comm
from megatron.core._step.timing import timed
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer._qk_clip import largest_logits_in
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import _gpt
from megatron.training._flags import graphs
from megatron.training._flags.args import Args
from megatron.training._graphs import passes
from megatron.training._graphs.outcome import Outcome
from megatron.training._graphs.passes import Captured, Inputs, Results
from megatron.training._messages import log
from megatron.training.global_vars import get_timers
from megatron.training.utils import print_rank_0

_LONGEST_REASON = 200


def is_possible(args: Args, forward_step: Callable[..., Any], own_routers: Sequence[str]) -> bool:
    """Say whether to try a graph. If one is asked for in vain, warn of the reason."""
    if not graphs.is_asked_for(args):
        return False
    reason = args._kernels.against_graphs
    if forward_step is not _gpt.forward_step and not args.spec:
        reason = "the script has its own forward_step, whose Python a replay would leave out"
    if own_routers:
        reason = f"{own_routers[0]} is a router of your own, whose Python a replay would leave out"
    if reason:
        _announce_eager(reason)
    return not reason


def _announce_eager(reason: str) -> None:
    log.warning(f"no CUDA graph, as {reason}. The steps run eagerly, with the same results.")


class StepGraph:
    """Runs a step's passes as a graph, once that is proved. Every rank makes the same calls.

    `loads` is the tensor in which the log counts the experts' tokens.
    """

    def __init__(self, args: Args, model: Sequence[Any], optimizer: Any, loads: Tensor) -> None:
        self._args, self._model, self._optimizer = args, model, optimizer
        modules = [module for chunk in model for module in chunk.modules()]
        self._routers = [module for module in modules if isinstance(module, TopKRouter)]
        for_the_bias = [router.local_tokens_per_expert for router in self._routers]
        self._counts = [loads, *(counts for counts in for_the_bias if counts is not None)]
        self._end_of_warm_up = args.iteration + args.cuda_graph_warmup_steps
        self._captured: Captured | None = None
        self._proved_microbatches = 0
        self._has_failed = False

    @property
    def takes_this_step(self) -> bool:
        return not self._has_failed and self._args.iteration >= self._end_of_warm_up

    def release(self) -> None:
        """Free the graph's memory. The next step captures again."""
        self._captured = None

    def forward_backward(self, iterators: Sequence[Any], microbatches: int) -> Results:
        """Accumulate and reduce a step's gradients. The next step overwrites the results."""
        with timed(get_timers(), "forward-backward", 1):
            batches = [[next(iterator) for _ in range(microbatches)] for iterator in iterators]
            one = torch.ones((), dtype=torch.float64, device=hardware.accelerator())
            inputs = Inputs(batches, self._args.consumed_train_samples, self._optimizer.scale_loss(one))
            with phase("parameter-sync"):
                for chunk in self._model:
                    chunk.finish_param_sync()
            if self._captured and self._captured.microbatches != microbatches:
                self.release()
            if self._captured and self._proved_microbatches == microbatches:
                results = self._captured.replay(inputs)
            else:
                with phase("capture"):
                    results = self._prove(inputs)
            finalize_model_grads(self._model, results.tokens)
        return results

    def _prove(self, inputs: Inputs) -> Results:
        """Compare a graph with the eager passes, and leave the step's gradients whatever becomes of it."""
        of_last_steps_graph = self._outcome_of_a_replay(inputs)
        results = self._eager(inputs)
        expected, dtype = self._outcome(results), self._args.params_dtype
        if any(comm.all_gather_objects(not expected.is_finite(), comm.world())):
            return results  # An overflow proves nothing, so the next step tries again.
        stale = of_last_steps_graph.difference_from(expected, dtype) if of_last_steps_graph else None
        if problem := _first_among_ranks(stale) or _first_among_ranks(self._capture(inputs)):
            return self._give_up(problem, inputs)
        results = self._replay(inputs)
        if problem := _first_among_ranks(self._outcome(results).difference_from(expected, dtype)):
            return self._give_up(problem, inputs)
        if of_last_steps_graph:
            self._proved_microbatches = len(inputs.batches[0])
            print_rank_0(
                f"CUDA graph: from iteration {self._args.iteration + 1}, one graph holds the passes of "
                f"{self._proved_microbatches} micro-batches; its replays matched the eager passes."
            )
        return results

    def _outcome_of_a_replay(self, inputs: Inputs) -> Outcome | None:
        return self._outcome(self._replay(inputs)) if self._captured else None

    def _outcome(self, results: Results) -> Outcome:
        return Outcome.of(results, self._model, self._counts)

    def _capture(self, inputs: Inputs) -> str | None:
        """Capture the passes, and return the reason if that failed."""
        self._start_again()
        problem = None
        try:
            self._captured = Captured(self._args, self._model, inputs)
        except RuntimeError as error:
            first_line = str(error).strip().partition("\n")[0]
            problem = f"its capture failed ({first_line[:_LONGEST_REASON]})"
        gc.collect()
        passes.accumulate_on_this_stream(self._model)
        return problem

    def _replay(self, inputs: Inputs) -> Results:
        assert self._captured
        self._start_again()
        return self._captured.replay(inputs)

    def _eager(self, inputs: Inputs) -> Results:
        self.release()
        self._start_again()
        return passes.run(self._args, self._model, inputs)

    def _give_up(self, problem: str, inputs: Inputs) -> Results:
        _announce_eager(problem)
        self._has_failed = True
        return self._eager(inputs)

    def _start_again(self) -> None:
        """Take back whatever passes have added up since the step began."""
        for chunk in self._model:
            chunk.zero_grad_buffer()
        for counts in self._counts:
            counts.zero_()
        for logits in largest_logits_in(self._model):
            logits.so_far.zero_()
        for router in self._routers:
            router.forget_step()


def _first_among_ranks(own: str | None) -> str | None:
    for rank, problem in enumerate(comm.all_gather_objects(own, comm.world())):
        if problem:
            return f"on rank {rank} {problem}" if rank else problem
    return None
