"""A signal cuts a step of paired or split passes short, and the run saves the step before."""

from functools import partial

import pytest
import torch
from small_runs import before_each_pass
from test_endings_with_a_save import signal_and_crawl

from support.checkpoints import tensors
from support.trainer import pretrain_each


@pytest.mark.more
@pytest.mark.parametrize(
    ("layout", "feature"),
    [
        ("--expert-model-parallel-size 2", "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"),
        ("--pipeline-model-parallel-size 2", "--pipeline-schedule zero-bubble"),
    ],
    ids=["paired", "split"],
)
def test_the_step_is_given_up_and_the_checkpoint_is_the_plain_paths(run, tmp_path, layout, feature):
    flags = run, layout, "--micro-batch-size 1 --global-batch-size 48 --overlap-grad-reduce"
    commands = [
        (*flags, feature, "--save", tmp_path / "cut"),
        (*flags, "--exit-interval 2 --save", tmp_path / "whole"),
    ]
    stopped, _ = pretrain_each(commands, ranks=2, prepare=before_each_pass(partial(signal_and_crawl, True)))
    assert "exiting at iteration 2: received SIGTERM" in stopped.output
    assert "crawled 20;" not in stopped.output
    torch.testing.assert_close(tensors(tmp_path / "cut", 2), tensors(tmp_path / "whole", 2), rtol=0, atol=0)
