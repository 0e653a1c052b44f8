"""Sharded weights on rehearsed cards, where a buffer that is used or freed before its wait is a failure."""

import pytest
import torch
from rehearsed_runs import RECOMPUTED, STEPS, TORCH_KERNELS, rehearsed

from support.trainer import MOCK


@pytest.mark.more
def test_sharded_weights_give_the_bits_of_whole_ones_and_are_audited(tmp_path):
    """With one micro-batch on two ranks, and no tied weight, both add in the same order."""
    flags = f"""{MOCK} {RECOMPUTED} --untie-embeddings-and-output-weights --clip-grad 0 --async-save
        {TORCH_KERNELS} --moe-kernel grouped_mm --kernel-audit-interval 2 --eval-iters 1
        --eval-interval {STEPS}"""
    sharded, whole = (
        rehearsed(tmp_path / flag.strip("-"), flags, flag, ranks=2, limits_waits=False)
        for flag in ("--use-megatron-fsdp", "--use-distributed-optimizer")
    )
    assert "stay whole" not in sharded.run.output and "experts: grouped_mm" in sharded.run.output
    assert sharded.run.evaluations == whole.run.evaluations != {}
    torch.testing.assert_close(sharded.tensors, whole.tensors, rtol=0, atol=0)
