"""The cost of the operations that all parts of a model share, and of the ring collectives."""

from megatron.core._kernels import _cpp
from megatron.training._plan.costs import Cost, Work, chain, kernel, sent, transfer
from megatron.training._plan.run import Run


def exchanged(run: Run, group: str, whole: float) -> Work:
    """An all-gather to `whole` bytes, or a reduce-scatter from them."""
    ranks = run.groups[group]
    return sent(group, whole * (ranks - 1) / ranks)


def summed(run: Run, group: str, size: float) -> Work:
    """An all-reduce."""
    return exchanged(run, group, 2 * size)


def gather(run: Run, group: str, whole: float) -> Cost:
    """An all-gather whose gradient is reduce-scattered, or the other way round."""
    return transfer(exchanged(run, group, whole), exchanged(run, group, whole))


def enter_tp(run: Run, whole: float) -> Cost:
    if run.args.sequence_parallel:
        return gather(run, "tp", whole)
    return transfer(backward=summed(run, "tp", whole))


def leave_tp(run: Run, whole: float) -> Cost:
    return gather(run, "tp", whole) if run.args.sequence_parallel else transfer(summed(run, "tp", whole))


def weight_gradient(run: Run, size: float) -> float:
    """A product in the weights' precision, which a CPU makes before adding it to a wider gradient."""
    rounds = run.device.is_cpu and run.grad_width != run.width and not multiplies_in_cpp(run)
    return size * run.width if rounds else 0


def multiplies_in_cpp(run: Run) -> bool:
    return run.has_cpp and _cpp.multiplies_faster(run.args.params_dtype, run.tokens, run.args.hidden_size)


def linear(run: Run, tokens: int, inputs: float, outputs: float, kept: float | None = None) -> Cost:
    """It keeps its input, unless `kept` says otherwise."""
    size = inputs * outputs
    kept = tokens * inputs * run.width if kept is None else kept
    passing = tokens * (inputs + outputs) * run.width + weight_gradient(run, size)
    return kernel(kept, passing, 2 * tokens * size, size * run.grad_width)


def fp8_copies(run: Run) -> int:
    """Of a weight, until backward. Only Blackwell, with one scale a tensor, needs no transposed one."""
    return 1 if run.device.name == "b200" and run.args.fp8_recipe in ("delayed", "tensorwise") else 2


def _in_fp8(run: Run, product: Cost, inputs: float, outputs: float) -> Cost:
    """Transformer Engine keeps a byte for each element of the whole input, and of the weight's copies."""
    kept = (run.tokens + fp8_copies(run) * outputs) * inputs if run.args.fp8 else product.kept
    return product._replace(kept=kept, peak=product.peak - product.kept + kept)


def column(run: Run, inputs: int, outputs: float, keeps_input: bool = True) -> Cost:
    """`outputs` is this rank's share. Of a gathered input only the own slice is kept, and gathered again."""
    whole, own = (tokens * inputs * run.width for tokens in (run.tokens, run.own_tokens))
    product = _in_fp8(run, linear(run, run.tokens, inputs, outputs, own * keeps_input), inputs, outputs)
    if not run.args.sequence_parallel:
        return chain(enter_tp(run, whole), product)
    again = transfer(backward=exchanged(run, "tp", whole * (not run.args.fp8)))
    return chain(enter_tp(run, whole), again, product.beside(whole + (whole if run.device.is_cpu else own)))


def row(run: Run, inputs: float) -> Cost:
    hidden = run.args.hidden_size
    product = _in_fp8(run, linear(run, run.tokens, inputs, hidden), inputs, hidden)
    return chain(product, leave_tp(run, run.tokens * hidden * run.width))


def activation(run: Run, elements: float) -> Cost:
    """For `elements` outputs."""
    kept, passing = (2, 4) if run.args.swiglu else (1, 4) if run.args.squared_relu else (1, 2)
    return kernel(kept * elements * run.width, passing * elements * run.width, calls=2)


def mlp(run: Run, width: int, keeps_input: bool = True) -> Cost:
    own = width / run.tp
    first = column(run, run.args.hidden_size, own * (1 + run.args.swiglu), keeps_input)
    return chain(first, activation(run, run.tokens * own), row(run, own))


def norm(run: Run, elements: float, width: int | None = None) -> Cost:
    """One kernel, which keeps its input."""
    size = elements * (width or run.width)
    return kernel(size, 2 * size)


def dropout(run: Run) -> Cost:
    elements = run.own_tokens * run.args.hidden_size
    if not run.args.hidden_dropout:
        return Cost()
    # It keeps a number for each row, but not as a saved tensor, so recomputation stops before it.
    cost = kernel(8 * run.own_tokens, 2 * elements * run.width)
    return Cost(cost.kept, backward=cost.backward, tail=cost.forward)


def selectively(run: Run, parts: tuple[str, ...], cost: Cost, inputs: float) -> Cost:
    return cost.recomputed(inputs) if is_recomputed(run, parts) else cost


def is_recomputed(run: Run, parts: tuple[str, ...]) -> bool:
    chosen = run.args.recompute_modules or ["core_attn"]
    return run.args.recompute_granularity == "selective" and any(part in chosen for part in parts)
