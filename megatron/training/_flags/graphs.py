"""The flags of CUDA graphs, and the other flags that rule a graph out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.training._flags.run import validates

if TYPE_CHECKING:
    from megatron.training._flags.args import Args

_SHORTEST_INTERVAL = 3
"""Between eager passes, each of which costs a new capture."""


@dataclass
class GraphFlags(Config):
    """CUDA graphs."""

    cuda_graph_impl: str = option(
        "none",
        "Any but none replays a step's forward and backward passes as one CUDA graph, where it can.",
        role=Role.SPEED,
        choices=("none", "local", "transformer_engine", "full_iteration"),
    )
    enable_cuda_graph: bool = option(
        False,
        "The same as --cuda-graph-impl local.",
        role=Role.SPEED,
        flags=("--enable-cuda-graph", "--external-cuda-graph"),
    )
    cuda_graph_warmup_steps: int = option(3, "Eager steps before the first capture.", role=Role.SPEED, min=0)


def is_asked_for(args: "Args") -> bool:
    return args.cuda_graph_impl != "none" or args.enable_cuda_graph


def obstacle(args: "Args") -> str | None:
    """Say why the flags rule a graph out.

    Whatever the host decides anew in each pass, a replay would repeat as it was at the capture.
    """
    if args.num_moe_experts and args.expert_model_parallel_size * args.expert_tensor_parallel_size > 1:
        return (
            "the host reads how many tokens go to each rank's experts; a graph needs "
            "--expert-model-parallel-size 1 and --expert-tensor-parallel-size 1"
        )
    if args.spec:
        return "--spec gives parts of your own, whose Python a replay would leave out"
    if args.attention_dropout:
        return "attention's dropout is seeded on the host; a graph needs --attention-dropout 0"
    if args.reset_attention_mask or args.dataloader_inter_document_masking:
        return "the host works out where each micro-batch's documents lie, to keep their attention apart"
    if args.fp8:
        return "Transformer Engine keeps part of FP8's state on the host"
    if args.timing_log_level > 1:
        return "--timing-log-level 2 waits for the GPU in each pass"
    eager_intervals = {
        "--eval-interval": validates(args) and args.eval_interval,
        "--kernel-audit-interval": args.kernel_audit_interval,
    }
    for flag, interval in eager_intervals.items():
        if interval and interval < _SHORTEST_INTERVAL:
            return f"{flag} {interval} leaves no steps to replay"
    return None
