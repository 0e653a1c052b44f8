"""The cost of one micro-batch in a chunk of the model."""

from functools import cache
from itertools import groupby

from megatron.core._kernels.cross_entropy import CPU_CHUNK_BYTES, GPU_CHUNK_BYTES
from megatron.core.transformer._recompute import layer_runs
from megatron.training._plan import experts, pieces
from megatron.training._plan.attention import attention, boundary_bytes
from megatron.training._plan.costs import FLOPS, Cost, chain, kernel, scaled, total, transfer
from megatron.training._plan.run import Chunk, Run


class Model:
    """With `worst`, for the routing that is worst for this rank, in every layer at once."""

    def __init__(self, run: Run, worst: bool = False) -> None:
        self.run, self.worst = run, worst
        self.layer, self.chunk = cache(self._layer), cache(self._chunk)

    def _chunk(self, chunk: Chunk) -> Cost:
        run = self.run
        parts = [Cost(boundary_bytes(run), boundary_bytes(run))]
        parts.append(_embedding(run) if chunk.is_first else Cost())
        spans = layer_runs(run.args, len(chunk.layers))
        for (layers, is_recomputed), repeats in groupby(
            (chunk.layers[s.start : s.stop], r) for s, r in spans
        ):
            cost = chain(*(self.layer(kind).repeated(len(list(same))) for kind, same in groupby(layers)))
            parts.append(
                (cost.recomputed(run.stream) if is_recomputed else cost).repeated(len(list(repeats)))
            )
        if chunk.is_last:
            parts += [_stream_norm(run), self._further_tokens(), _loss(run)]
        return chain(*parts)

    def _layer(self, kind: str) -> Cost:
        run, normed = self.run, self.run.own_tokens * self.run.args.hidden_size * self.run.width
        if kind == "moe":
            mlp = pieces.selectively(run, ("moe",), experts.moe(run, self.worst), normed)
        else:
            mlp = pieces.selectively(run, ("mlp",), pieces.mlp(run, run.args.ffn_hidden_size), normed)
        norm, dropout = _stream_norm(run), pieces.dropout(run)
        return chain(norm, attention(run), dropout, norm, mlp, dropout).beside(run.stream)

    def _further_tokens(self) -> Cost:
        """Multi-token prediction."""
        run, hidden = self.run, self.run.args.hidden_size
        if not (depths := run.args.mtp_num_layers):
            return Cost()
        joined = pieces.exchanged(run, "tp", run.tokens * hidden * run.width)
        depth = chain(
            _stream_norm(run).repeated(2),
            pieces.column(run, 2 * hidden, hidden / run.tp),
            transfer(joined, joined if run.args.sequence_parallel else {}),
            self.layer(run.layers[-1]),
            _stream_norm(run),
        )
        if run.args.recompute_granularity == "full":
            depth = depth.recomputed(2 * run.stream)
        shifts = pieces.exchanged(run, "cp", run.tokens * run.cp * 4 * 8 + 2 * depths * 3 * 4)
        return chain(transfer(shifts), chain(_embedding(run), depth, _loss(run)).repeated(depths))


def _stream_norm(run: Run) -> Cost:
    return pieces.norm(run, run.own_tokens * run.args.hidden_size, run.stream_width)


def _embedding(run: Run) -> Cost:
    """Backward makes a gradient as large as the table, unless it can add rows to the whole step's."""
    row = run.args.hidden_size * run.width
    table = 0 if run.grad_width >= 4 else run.vocab_rows
    lookup = kernel(8 * run.tokens, (table + run.tokens) * row)
    return chain(lookup, pieces.leave_tp(run, run.tokens * row), pieces.dropout(run))


def _loss(run: Run) -> Cost:
    """The logits become their own gradient in place. One chunk is kept, and the rest computed again."""
    hidden, on_gpu = run.args.hidden_size, not run.device.is_cpu
    rows = run.vocab_rows if on_gpu else run.real_vocab_rows
    limit = GPU_CHUNK_BYTES if on_gpu else CPU_CHUNK_BYTES
    chunk = min(run.tokens, max(limit // (run.vocab_rows * run.width), 1))
    logits, inputs, again = chunk * rows, run.tokens * hidden, 1 - chunk / run.tokens
    passing = chunk * hidden * 4 + pieces.weight_gradient(run, rows * hidden)
    passing += (inputs + min(chunk, run.tokens - chunk) * rows) * run.width
    flops, sums = 2 * inputs * rows, pieces.exchanged(run, "tp", run.tp * 3 * run.tokens * 4)
    return chain(
        pieces.enter_tp(run, inputs * run.width),
        transfer(sums, scaled(total(sums, {FLOPS: flops}), again)),
        kernel((inputs + logits) * run.width, passing, flops, run.tokens * rows * run.width, calls=20),
    )
