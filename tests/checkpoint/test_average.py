"""`megatron average` against the mean of the tensors as torch's own reader gives them."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from megatron._tools import average
from support.trainer import MOCK, MOE, TINY, pretrain_each, run_here, words

MODEL = TINY, MOCK, MOE, "--untie-embeddings-and-output-weights --swiglu --save-interval 1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("average")
    pretrain_each([(*MODEL, "--tensor-model-parallel-size 2 --bf16 --save", root / "split")], ranks=2)
    pretrain_each(
        [(*MODEL, "--save", root / "whole"), (*MODEL, "--moe-router-topk 3 --save", root / "other")]
    )
    return root


def weights(folder, scratch):
    dcp_to_torch_save(folder, scratch / "tensors.pt")
    tensors = torch.load(scratch / "tensors.pt")
    return {
        key: x[:100] if len(x) > 100 else x for key, x in tensors.items() if not key.startswith("optimizer")
    }


def test_checkpoints_of_any_layout_and_type_give_their_weighted_mean(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(average, "_BLOCK_ELEMENTS", 700)
    folders = [runs / "whole/iter_0000001", runs / "whole/iter_0000004", runs / "split/iter_0000004"]
    done = run_here(
        words("average --weights 1 2 5 --load", *folders[:2], runs / "split", "--save", tmp_path / "mean")
    )
    assert not done.status, done.output
    a, b, c = (weights(folder, tmp_path) for folder in folders)
    mean = weights(tmp_path / "mean/iter_0000000", tmp_path)
    assert mean.keys() == a.keys()
    for key in a:
        expected = (a[key].double() + 2 * b[key].double() + 5 * c[key].double()) / 8
        assert torch.equal(mean[key], expected.float()), key


def test_the_last_checkpoints_of_a_run_give_a_model_that_trains(runs, tmp_path):
    assert not run_here(words("average --last 2 --load", runs / "whole", "--save", tmp_path / "mean")).status
    third, fourth = (weights(runs / f"whole/iter_000000{n}", tmp_path) for n in (3, 4))
    for key, mean in weights(tmp_path / "mean/iter_0000000", tmp_path).items():
        assert torch.equal(mean, ((third[key].double() + fourth[key].double()) / 2).float())
    (run,) = pretrain_each([(TINY, "--mock-data --use-checkpoint-args --load", tmp_path / "mean")])
    assert run.column("iteration") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--load whole other", "--moe-router-topk is 2 in the first and 3 in the second"),
        ("--load whole", "or --last N"),
        ("--load whole --last 9", "holds only iterations 1, 2, 3, 4"),
        ("--load whole nowhere", "--load nowhere holds no checkpoint"),
        ("--load whole split --weights 1", "--weights needs 2 numbers"),
        ("--load whole split --save other", "other already holds something"),
    ],
)
def test_what_cannot_be_averaged_is_refused_and_nothing_is_written(flags, named, runs, monkeypatch):
    monkeypatch.chdir(runs)
    before = sorted(runs.rglob("*"))
    done = run_here(words("average --save mean", flags))
    assert done.status and named in done.output
    assert sorted(runs.rglob("*")) == before
