"""DeepEP's `Buffer` over gloo, with the signatures and the assertions of version 2.1's source.

A result that is asked for with `async_finish` holds nonsense until its event has been waited for.
"""

import os

import torch
import torch.distributed as dist

topk_idx_t = torch.int64
_RANKS = 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160
_NVLINK_PEERS = 8
calls = []


def _host_assert(condition):
    if not condition:
        raise RuntimeError("Failed: Assertion error in DeepEP")


class Config:
    def __init__(self, num_sms):
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return self.num_sms // 2 * min(num_ranks, _NVLINK_PEERS) * 256 * hidden_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        return self.num_sms * 128 * hidden_bytes * (num_ranks // _NVLINK_PEERS) * (num_ranks > _NVLINK_PEERS)


class EventOverlap:
    def __init__(self, is_async, *tensors):
        self._late = [(t, t.clone()) for t in tensors if t is not None] if is_async else None
        for tensor, _ in self._late or ():
            tensor.fill_(float("nan") if tensor.is_floating_point() else 12345)

    def current_stream_wait(self):
        assert self._late is not None
        for tensor, values in self._late:
            tensor.copy_(values)


class Buffer:
    num_sms = 20

    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24):
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self._spans_nodes = self.group_size > _NVLINK_PEERS
        _host_assert(num_nvl_bytes % 128 == num_rdma_bytes % 128 == 0 and not low_latency_mode)
        _host_assert((num_rdma_bytes > 0) == self._spans_nodes)
        _host_assert(not self._spans_nodes or num_qps_per_rank >= Buffer.num_sms)
        nodes = [None] * self.group_size
        dist.all_gather_object(nodes, os.environ.get("GROUP_RANK"), group)
        _host_assert(all(node == nodes[rank - rank % _NVLINK_PEERS] for rank, node in enumerate(nodes)))
        calls.append("buffer")

    @staticmethod
    def set_num_sms(new_num_sms):
        assert new_num_sms % 2 == 0, "The SM count must be even"
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in _RANKS, f"Unsupported number of EP ranks: {num_ranks}"
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts, previous_event=None, async_finish=False):
        _host_assert(topk_idx.dtype == topk_idx_t and topk_idx.ndim == 2 and topk_idx.is_contiguous())
        _host_assert(num_experts % self.group_size == 0 and bool((topk_idx < num_experts).all()))
        chosen = (topk_idx[..., None] == torch.arange(num_experts)).any(1)
        in_rank = chosen.unflatten(1, (self.group_size, -1)).any(2)
        by_node = in_rank.unflatten(1, (-1, _NVLINK_PEERS)).any(2).sum(0).int() if self._spans_nodes else None
        return in_rank.sum(0).int(), by_node, chosen.sum(0).int(), in_rank, EventOverlap(async_finish)

    def dispatch(
        self, x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None,
        num_tokens_per_expert=None, topk_idx=None, topk_weights=None, *, async_finish=False,
    ):  # fmt: skip
        self._check(x, topk_weights)
        calls.append("dispatch")
        if handle is not None:
            assert topk_idx is None and topk_weights is None
            rows = self._there(x, handle)
            return rows, None, None, None, None, EventOverlap(async_finish, rows)
        _host_assert(num_tokens_per_rank.dtype == num_tokens_per_expert.dtype == torch.int32)
        _host_assert((num_tokens_per_rdma_rank is not None) == self._spans_nodes)
        _host_assert(topk_idx.dtype == topk_idx_t and topk_idx.shape == topk_weights.shape)
        local, one_each = len(num_tokens_per_expert) // self.group_size, [1] * self.group_size
        _host_assert(local <= (64 if self._spans_nodes else 128) and is_token_in_rank.dtype == torch.bool)
        received = self._exchange(num_tokens_per_rank, one_each, one_each).tolist()
        loads = self._exchange(num_tokens_per_expert.view(-1, local), one_each, one_each).sum(0).tolist()
        handle = is_token_in_rank.T.nonzero()[:, 1], num_tokens_per_rank.tolist(), received, len(x)
        rows, ids, weights = (self._there(tensor, handle) for tensor in (x, topk_idx, topk_weights))
        is_here = ids // local == self.rank
        ids, weights = torch.where(is_here, ids - self.rank * local, -1), weights * is_here
        return rows, ids, weights, loads, handle, EventOverlap(async_finish, rows, ids, weights)

    def combine(self, x, handle, topk_weights=None, *, async_finish=False):
        self._check(x, topk_weights)
        calls.append("combine")
        sums = self._back(x, handle)
        weights = None if topk_weights is None else self._back(topk_weights, handle)
        return sums, weights, EventOverlap(async_finish, sums, weights)

    def _check(self, x, weights):
        assert not (
            torch.are_deterministic_algorithms_enabled()
            and torch.utils.deterministic.fill_uninitialized_memory
        )
        _host_assert(x.dtype == torch.bfloat16 and x.ndim == 2 and x.is_contiguous())
        row_bytes = 2 * x.shape[1]
        if self._spans_nodes:
            _host_assert(row_bytes % 512 == 0 and row_bytes + 8 + 32 * 8 + 8 <= 16384)
        else:
            _host_assert(row_bytes % 32 == 0 and row_bytes // 2 + 8 <= 8192)
        config = self.get_dispatch_config(self.group_size)
        _host_assert(config.get_nvl_buffer_size_hint(row_bytes, self.group_size) <= self.num_nvl_bytes)
        _host_assert(config.get_rdma_buffer_size_hint(row_bytes, self.group_size) <= self.num_rdma_bytes)
        if weights is not None:
            _host_assert(weights.dtype == torch.float32 and weights.is_contiguous())
            _host_assert(len(weights) == len(x) and weights.shape[1] <= 32)

    def _there(self, tensor, handle):
        token_of_row, sent, received, _ = handle
        return self._exchange(tensor[token_of_row], sent, received)

    def _back(self, rows, handle):
        token_of_row, sent, received, tokens = handle
        _host_assert(len(rows) == sum(received))
        returned = self._exchange(rows, received, sent).float()
        return returned.new_zeros(tokens, rows.shape[1]).index_add_(0, token_of_row, returned).to(rows.dtype)

    def _exchange(self, rows, sent, received):
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self.group)
        return result
