"""The bytes that one MoE layer sends between two nodes of four ranks, with and without one copy per node.

They are read from Linux's counters of the ranks' own TCP connections, so they include routing weights,
experts' numbers, counts and gloo's headers. The sizes are Qwen3-30B-A3B's, but for the experts' width.

    python benchmarks/node_bytes.py
"""

import multiprocessing
import os
import socket
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

RANKS, RANKS_PER_NODE = 8, 4
TOKENS, HIDDEN, EXPERTS, TOPK = 256, 2048, 128, 8
_JOURNEYS = 4  # A token and its result, and the gradient of each.
_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.


def measure() -> dict[str, float]:
    """Give the bytes of the `plain` path, those with one copy for `nodes`, and the `ideal` of bare rows."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", MoELayer.__module__])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, context) as ranks:
        return next(ranks.map(partial(_rank, folder), range(RANKS), timeout=120))


def _rank(folder: str, rank: int) -> dict[str, float]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), RANKS, rank)
    figures = measure_on_this_rank()
    dist.destroy_process_group()
    return figures


def measure_on_this_rank() -> dict[str, float]:
    """All eight ranks call this, and get the totals."""
    node = dist.get_rank() // RANKS_PER_NODE
    os.environ["GROUP_RANK"] = str(node)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS, distributed_timeout_minutes=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randn(TOKENS, 1, HIDDEN, generator=generator).bfloat16().requires_grad_()
    own, choices = {}, []
    for name, one_copy_per_node in ("plain", False), ("nodes", True):
        layer = _layer(one_copy_per_node)
        layer.on_routing = lambda routing, _: choices.append(routing.experts)
        remote = _connections_from_other_nodes(node)
        before = _settled_bytes(remote)
        layer(tokens)[0].sum().backward()
        own[name] = _settled_bytes(remote) - before
    crossing = (choices[-1] // (EXPERTS * RANKS_PER_NODE // RANKS) != node).any(1)
    own["ideal"] = _JOURNEYS * int(crossing.sum()) * HIDDEN * tokens.element_size()
    totals = torch.tensor(list(own.values()))
    dist.all_reduce(totals)
    parallel_state.destroy_model_parallel()
    return dict(zip(own, totals.tolist(), strict=True))


def _layer(one_copy_per_node: bool) -> MoELayer:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_ffn_hidden_size=8,
        bf16=True,
        params_dtype=torch.bfloat16,
        expert_model_parallel_size=RANKS,
        moe_token_dispatcher_type="alltoall",
        moe_one_copy_per_node=one_copy_per_node,
    )
    return MoELayer(config)


def _connections_from_other_nodes(node: int) -> list[socket.socket]:
    """Find them among this process's own open connections."""
    connections = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.is_socket():
            own = socket.socket(fileno=os.dup(int(link.name)))
            is_tcp = own.family != socket.AF_UNIX and own.type == socket.SOCK_STREAM
            if is_tcp and not own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                connections[own.getsockname(), own.getpeername()] = own
            else:
                own.close()
    ends: list = [None] * RANKS
    dist.all_gather_object(ends, list(connections))
    far = {(to, at) for rank in range(RANKS) if rank // RANKS_PER_NODE != node for at, to in ends[rank]}
    return [connection for pair, connection in connections.items() if pair in far]


def _settled_bytes(connections: list[socket.socket]) -> int:
    """Read the bytes received, while no rank is in the layer."""
    dist.barrier()
    states = [c.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size) for c in connections]
    dist.barrier()
    return sum(_BYTES_RECEIVED.unpack(state)[0] for state in states)


if __name__ == "__main__":
    figures = measure()
    for path, name in ("plain", "one copy for each rank"), ("nodes", "one copy for each node"):
        ratio = figures[path] / figures["ideal"]
        print(f"{name}: {figures[path]:,} bytes between the nodes, {ratio:.3f} rows per token and node")
