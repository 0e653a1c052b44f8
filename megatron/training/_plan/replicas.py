"""What replicas of hot experts cost a rank, and how far they level the experts' load."""

from megatron.core._step.replicas import price_of_a_copy
from megatron.core.transformer._costs.cost import Work, sent, total
from megatron.core.transformer._costs.pieces import summed
from megatron.core.transformer._moe_features import spare_slots
from megatron.training._plan.run import Chunk, Run


def imbalance(run: Run) -> float:
    """Return the busiest rank's load over the mean. Its experts are taken to be equally busy.

    A few hot experts are easier to level than that.
    """
    if not _makes_copies(run):
        return run.routed_imbalance
    return max(run.routed_imbalance * (1 - _movable(run) / _local_experts(run)), 1)


def slot_bytes(run: Run, chunks: tuple[Chunk, ...]) -> int:
    """Count the copies' weights, and their gradients in fp32."""
    if not (slots := spare_slots(run.config)):
        return 0
    experts = sum(weight.size for chunk in chunks for weight in run.weights(chunk) if weight.is_expert)
    return slots * experts // _local_experts(run) * (run.width + 4)


def traffic(run: Run, chunks: tuple[Chunk, ...], layers: int) -> Work:
    """Count what replicas send.

    Once a step the MoE `layers` agree on their loads, lend the weights and take the gradients back.
    """
    if not spare_slots(run.config):
        return {}
    loads = summed(run.scenario, "tp_dp_cp", 8 * (run.ep * _local_experts(run) + 1) * layers)
    copies = slot_bytes(run, chunks) if _makes_copies(run) else 0
    return total(loads, sent("ep", copies, 4 * layers))


def _makes_copies(run: Run) -> bool:
    """Say whether a copy would take enough tokens off the busiest rank to pay for itself."""
    if not spare_slots(run.config):
        return False
    c, price = run.config, run.config.moe_replica_price
    if price is None:
        price = price_of_a_copy(run.device.is_cpu, run.in_node("ep") < run.ep)
    tokens = run.args.global_batch_size * run.args.seq_length // run.groups["expt_dp"]
    mean = tokens * c.moe_router_topk / run.ep
    excess = (run.routed_imbalance - 1) * mean
    of_an_expert = run.routed_imbalance * mean / _local_experts(run)
    return min(excess, of_an_expert) > price


def _movable(run: Run) -> int:
    return spare_slots(run.config) * (run.ep - 1)


def _local_experts(run: Run) -> int:
    return (run.config.num_moe_experts or 0) // run.ep
