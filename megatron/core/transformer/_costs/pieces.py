"""The cost of the operations that all parts of a model share, and of the ring collectives."""

from megatron.core._kernels import _cpp
from megatron.core._kernels.activation import quick_gelu, squared_relu
from megatron.core.transformer._costs.cost import (
    Cost,
    Work,
    chain,
    counted,
    kernel,
    sent,
    transfer,
    with_weight_pass,
)
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._recompute import is_recomputed


def exchanged(s: Scenario, group: str, whole: float) -> Work:
    """Count the traffic of an all-gather to `whole` bytes, or of a reduce-scatter from them."""
    ranks = s.groups[group]
    return sent(group, whole * (ranks - 1) / ranks)


def summed(s: Scenario, group: str, size: float) -> Work:
    """Count the traffic of an all-reduce of `size` bytes."""
    return exchanged(s, group, 2 * size)


def gather(s: Scenario, group: str, whole: float) -> Cost:
    """State the cost of an all-gather whose gradient is reduce-scattered, or the other way round."""
    return transfer(exchanged(s, group, whole), exchanged(s, group, whole))


def enter_tp(s: Scenario, whole: float) -> Cost:
    if s.config.sequence_parallel:
        return gather(s, "tp", whole)
    return transfer(backward=summed(s, "tp", whole))


def leave_tp(s: Scenario, whole: float) -> Cost:
    return gather(s, "tp", whole) if s.config.sequence_parallel else transfer(summed(s, "tp", whole))


def weight_gradient(s: Scenario, size: float) -> float:
    """Count the bytes of a CPU's product in the weights' precision, before it joins a wider gradient."""
    rounds = s.is_cpu and s.grad_width != s.width and not multiplies_in_cpp(s)
    return size * s.width if rounds else 0


def multiplies_in_cpp(s: Scenario) -> bool:
    return s.has_cpp and _cpp.multiplies_faster(s.config.params_dtype, s.tokens, s.config.hidden_size)


def linear(s: Scenario, tokens: int, inputs: float, outputs: float, kept: float | None = None) -> Cost:
    """State the cost of a linear layer. It keeps its input, unless `kept` says otherwise."""
    size = inputs * outputs
    kept = tokens * inputs * s.width if kept is None else kept
    operands, flops = tokens * (inputs + outputs) * s.width, 2 * tokens * size
    product = kernel(kept, operands + weight_gradient(s, size), flops, size * s.grad_width)
    return counted(with_weight_pass(product, operands), flops)


def fp8_copies(s: Scenario) -> int:
    """Count a weight's FP8 copies. Only Blackwell, with one scale a tensor, needs no transposed one."""
    return 1 if s.is_blackwell and s.config.fp8_recipe in ("delayed", "tensorwise") else 2


def _in_fp8(s: Scenario, product: Cost, inputs: float, outputs: float) -> Cost:
    """Transformer Engine keeps a byte for each element of the whole input, and of the weight's copies."""
    kept = (s.tokens + fp8_copies(s) * outputs) * inputs if s.config.fp8 else product.kept
    return product._replace(kept=kept, peak=product.peak - product.kept + kept)


def column(s: Scenario, inputs: int, outputs: float, keeps_input: bool = True) -> Cost:
    """State the cost of a column-parallel layer, of whose outputs this rank has `outputs`.

    Of a gathered input only the own slice is kept, and gathered again.
    """
    whole, own = (tokens * inputs * s.width for tokens in (s.tokens, s.own_tokens))
    kept = own if keeps_input else 0
    product = _in_fp8(s, linear(s, s.tokens, inputs, outputs, kept), inputs, outputs)
    if not s.config.sequence_parallel:
        return chain(enter_tp(s, whole), product)
    again = transfer(backward=exchanged(s, "tp", 0 if s.config.fp8 else whole))
    return chain(enter_tp(s, whole), again, product.beside(whole + (whole if s.is_cpu else own)))


def row(s: Scenario, inputs: float) -> Cost:
    hidden = s.config.hidden_size
    product = _in_fp8(s, linear(s, s.tokens, inputs, hidden), inputs, hidden)
    return chain(product, leave_tp(s, s.tokens * hidden * s.width))


def activation(s: Scenario, elements: float) -> Cost:
    """State the cost of an activation with `elements` outputs."""
    is_gated = s.config.gated_linear_unit
    kept = 2 if is_gated else 1
    passing = 4 if is_gated or s.config.activation_func is squared_relu else 2
    if s.is_cpu:
        passing += activation_copies(s)
    return kernel(kept * elements * s.width, passing * elements * s.width, calls=2)


def activation_copies(s: Scenario) -> int:
    """Count the further output-sized tensors that torch makes for a clamp, an offset or quick GELU."""
    c = s.config
    halves = 2 if c.activation_func_clamp_value else int(c.glu_linear_offset != 0)
    return halves + (c.activation_func is quick_gelu)


def norm(s: Scenario, elements: float, width: int | None = None) -> Cost:
    """State the cost of a norm: one kernel, which keeps its input."""
    size = elements * (width or s.width)
    return kernel(size, 2 * size)


def stream_norm(s: Scenario) -> Cost:
    return norm(s, s.own_tokens * s.config.hidden_size, s.stream_width)


def dropout(s: Scenario) -> Cost:
    elements = s.own_tokens * s.config.hidden_size
    if not s.config.hidden_dropout:
        return Cost()
    # It keeps a number for each row, but not as a saved tensor, so recomputation stops before it.
    cost = kernel(8 * s.own_tokens, 2 * elements * s.width)
    return Cost(cost.kept, backward=cost.backward, tail=cost.forward)


def selectively(s: Scenario, parts: tuple[str, ...], cost: Cost, inputs: float) -> Cost:
    return cost.recomputed(inputs) if is_recomputed(s.config, parts) else cost
