"""Which ranks share a node."""

import os

import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core._parallel.nodes import Nodes, hops
from support.ranks import launch

WORLD = [list(range(8))]


@pytest.mark.parametrize(
    "of_rank, partition, spanned, spread",
    [
        ((0,) * 8, WORLD, 1, (1, 8)),
        ((0, 0, 0, 0, 1, 1, 1, 1), WORLD, 2, (2, 4)),
        ((0, 0, 0, 0, 1, 1, 1, 1), [[0, 1, 2, 3], [4, 5, 6, 7]], 1, (1, 4)),
        ((0, 0, 0, 0, 1, 1, 1, 1), [[0, 2, 4, 6], [1, 3, 5, 7]], 2, (2, 2)),
        (tuple(range(8)), WORLD, 8, (8, 1)),
        ((0, 0, 0, 0, 0, 1, 1, 1), WORLD, 2, None),
        ((0, 0, 1, 1, 0, 0, 1, 1), WORLD, 2, None),
        ((0, 0, 0, 0, 0, 0, 1, 1), [[0, 1, 2, 3], [4, 5, 6, 7]], 2, None),
    ],
)
def test_how_groups_lie_on_nodes(of_rank, partition, spanned, spread):
    assert (Nodes(of_rank).spanned_by(partition), Nodes(of_rank).spread_of(partition)) == (spanned, spread)


def test_the_hops_of_a_group():
    partition = [[0, 1, 2, 3, 4, 5]]
    across, within = hops(partition, Nodes.of_size(6, 2).spread_of(partition))
    assert (across, within) == ([[0, 2, 4], [1, 3, 5]], [[0, 1], [2, 3], [4, 5]])


def _nodes_under_each_launcher():
    found = []
    for setting in {}, {"LOCAL_WORLD_SIZE": "2"}, {"GROUP_RANK": str(min(dist.get_rank(), 1))}:
        os.environ.update(setting)
        parallel_state.initialize_model_parallel()
        found.append(parallel_state.nodes().of_rank)
        parallel_state.destroy_model_parallel()
    return found


def test_nodes_are_those_of_the_launchers():
    assert launch(3, _nodes_under_each_launcher) == [[(0, 0, 0), (0, 0, 1), (0, 1, 1)]] * 3


def _nodes_before_a_gpu_is_chosen():
    """NCCL would put every rank on the first GPU."""
    dist.get_backend, dist.all_gather_object, torch.cuda.current_device = lambda group: "nccl", None, None
    return _nodes_under_each_launcher()


def test_they_are_found_without_a_collective_on_the_gpus():
    assert launch(3, _nodes_before_a_gpu_is_chosen) == [[(0, 0, 0), (0, 0, 1), (0, 1, 1)]] * 3
