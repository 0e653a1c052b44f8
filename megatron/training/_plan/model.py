"""The cost of one micro-batch in a chunk of the model, put together from those that its parts state."""

import dataclasses
from functools import cache
from itertools import groupby

from megatron.core.transformer._costs.cost import Cost, chain, cost_of, sent, transfer
from megatron.core.transformer._recompute import layer_runs
from megatron.training._plan import replicas, sharded
from megatron.training._plan.run import Chunk, Run


class Model:
    """Adds up the costs. With `worst`, the routing is the worst for this rank in every layer at once."""

    def __init__(self, run: Run, worst: bool = False) -> None:
        self.run = run
        self.scenario = dataclasses.replace(
            run.scenario, worst_routing=worst, imbalance=replicas.imbalance(run)
        )
        self.layer, self.chunk = cache(self._of_layer), cache(self._of_chunk)
        self.layers = cache(self._of_layers)

    def _of_chunk(self, chunk: Chunk) -> Cost:
        s, model = self.scenario, self.run.inventory.model
        boundaries = 8 * s.tokens + 48 * s.seq_length if s.has_documents else 0
        parts = [Cost(boundaries, boundaries)]
        if chunk.is_first:
            parts.append(cost_of(model.embedding, s))
        parts.append(self.layers(chunk))
        if chunk.is_last:
            parts.append(model.cost_after_the_layers(s))
        to_the_next = sent("pp", 0 if chunk.is_last else s.stream)
        to_the_previous = sent("pp", 0 if chunk.is_first else s.stream)
        return chain(*parts, sharded.passes(self.run, chunk), transfer(to_the_next, to_the_previous))

    def _of_layers(self, chunk: Chunk) -> Cost:
        s, parts = self.scenario, []
        spans = layer_runs(s.config, len(chunk.layers))
        runs = ((chunk.layers[span.start : span.stop], is_recomputed) for span, is_recomputed in spans)
        for (kinds, is_recomputed), repeats in groupby(runs):
            cost = chain(*(self.layer(kind).repeated(len(list(same))) for kind, same in groupby(kinds)))
            cost = cost.recomputed(s.stream) if is_recomputed else cost
            parts.append(cost.repeated(len(list(repeats))))
        return chain(*parts)

    def _of_layer(self, kind: int) -> Cost:
        return cost_of(self.run.inventory.model.decoder.layers[kind], self.scenario)
