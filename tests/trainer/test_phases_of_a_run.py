"""`--phase-transition-iterations`, and a decay that branches from a kept checkpoint."""

import hashlib
import json
from collections import Counter

import pytest

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from support import token_files
from support.token_files import print_samples
from support.trainer import pretrain_each

MODEL = """
    --num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 4 --max-position-embeddings 4
    --micro-batch-size 4 --lr 1e-2 --lr-decay-style constant --log-interval 1 --eval-iters 0 --split 1
    --tokenizer-type NullTokenizer --vocab-size 3000 --override-opt_param-scheduler
"""
TOKENS = {"a": 401, "b": 401, "c": 81}
"""Every token differs, so a sample names its set. An epoch has 100, 100 and 20 samples."""


@pytest.fixture
def sets(tmp_path):
    def write(first, name):
        tokens = list(range(first, first + TOKENS[name]))
        return token_files.write(tmp_path / name, [tokens[n : n + 7] for n in range(0, len(tokens), 7)])

    return [write(1000 * number, name) for number, name in enumerate(TOKENS)]


def runs(*commands, **options):
    return pretrain_each([(MODEL, *command) for command in commands], prepare=print_samples, **options)


def seen(*runs, of=None):
    lines = (line for run in runs for line in run.output.splitlines() if line.startswith("sample ["))
    rows = [json.loads(line.removeprefix("sample")) for line in lines]
    return [row for row in rows if of is None or row[0] // 1000 == "abc".index(of)]


def megatrons_samples(prefix, size, count):
    config = GPTDatasetConfig(1234, 4, ([str(prefix)], None), split="1", tokenizer=object())
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [size, 0, 0], lambda: True, config).build()[0]
    return [dataset[number]["tokens"].tolist() for number in range(count)]


def folder(path):
    return "--load", path, "--save", path


@pytest.mark.parametrize(
    "batch", ["--global-batch-size 8", "--global-batch-size 8 --rampup-batch-size 4 4 12"]
)
def test_each_set_goes_on_where_it_stopped_through_three_mixes(sets, tmp_path, batch):
    a, b, c = sets
    plan = (batch, "--train-iters 16 --phase-transition-iterations 11,5", *folder(tmp_path / "run"))
    first, second, third = runs(
        (*plan, "--data-path 1", a, "1", b), (*plan, "--data-path 1", c, "3", a), (*plan, "--data-path", b, a)
    )
    assert [run.column("iteration")[-1] for run in (first, second, third)] == [5, 11, 16]
    assert "exiting at iteration 5" in first.output and "warning" not in second.output + third.output
    assert len(seen(second, of="a")) == 36 and seen(third, of="a") and seen(third, of="b")
    for name, prefix in zip("abc", sets, strict=True):
        read = seen(first, second, third, of=name)
        assert read == megatrons_samples(prefix, 1, len(read))


def test_new_data_is_read_as_megatron_reads_it(sets, tmp_path):
    a, _, c = sets
    plan = (
        "--global-batch-size 8 --train-iters 12 --phase-transition-iterations 4",
        *folder(tmp_path / "run"),
    )
    first, second = runs((*plan, "--data-path", c), (*plan, "--data-path", a))
    assert seen(first) == megatrons_samples(c, 32, 32) and seen(second) == megatrons_samples(a, 64, 64)


def test_a_set_finishes_its_epoch_before_it_repeats_and_resumes_are_exact(sets, tmp_path):
    a, _, c = sets
    plan = "--train-iters 26 --phase-transition-iterations 3"
    mix, fork = ("--data-path 1", a, "1", c), ("--ckpt-step 3 --load", tmp_path / "run")
    broken = (plan, *mix, *fork, "--save", tmp_path / "broken")
    first, whole, *pieces, longer = runs(
        (plan, "--data-path", c, "--save", tmp_path / "run"),
        (plan, *mix, *fork),
        (*broken, "--exit-interval 5"),
        (*broken, "--exit-interval 17"),
        (*broken,),
        (*mix, "--train-iters 40", *folder(tmp_path / "broken")),
    )
    assert seen(*pieces) == seen(whole)
    assert [loss for run in pieces for loss in run.column("lm loss")] == whole.column("lm loss")
    small = seen(first, whole, longer, of="c")
    assert len(small) == 86 and small[:20] == megatrons_samples(c, 1, 20) != small[20:40]
    assert max(Counter(token for row in small[:60] for token in row).values()) == 3
    assert seen(whole, longer, of="a") == megatrons_samples(a, 1, 74)


def test_what_would_repeat_or_skip_is_refused(sets, tmp_path):
    a, b, _ = sets
    plan, load = "--train-iters 6 --phase-transition-iterations 4", ("--load", tmp_path / "run")
    _, _, early, late, shorter, allowed, cyclic, other, unread = runs(
        (plan, "--data-path", a, "--save-interval 1 --save", tmp_path / "run"),
        (plan, "--data-path", a, "--save-interval 1", *folder(tmp_path / "run")),
        (plan, "--data-path", b, *load, "--ckpt-step 3"),
        (plan, "--data-path", b, *load, "--ckpt-step 5"),
        (plan, "--data-path", a, *load, "--ckpt-step 4 --seq-length 2"),
        (plan, "--data-path", a, *load, "--ckpt-step 4 --seq-length 2 --allow-resume-changes"),
        (plan, "--data-path", a, *load, "--ckpt-step 4 --dataloader-type cyclic"),
        (plan, "--data-path", b, *load, "--ckpt-step 4 --dataloader-type cyclic --seq-length 2"),
        ("--train-iters 6 --phase-transition-iterations 4,x --data-path", a),
        check=False,
    )
    assert early.status and "--phase-transition-iterations 3" in early.output
    assert late.status and "other content" in late.output
    assert shorter.status and "has been read before, but --seq-length" in shorter.output
    assert cyclic.status and "keeps no place" in cyclic.output
    assert allowed.column("iteration") == other.column("iteration") == [5, 6]
    assert unread.status and "give whole numbers" in unread.output


def test_a_decay_branches_from_a_kept_checkpoint_in_one_command(sets, tmp_path):
    a, b, _ = sets
    trunk = tmp_path / "trunk"
    (whole,) = runs(("--train-iters 30 --save-interval 5 --exit-interval 10 --data-path", a, "--save", trunk))

    def content():
        return {
            path: hashlib.sha256(path.read_bytes()).digest() for path in trunk.rglob("*") if path.is_file()
        }

    before = content()
    decay = "--ckpt-step 5 --train-iters 9 --lr-decay-iters 9 --lr-decay-style WSD"
    decay += " --lr-wsd-decay-iters 4 --lr-wsd-decay-style linear"
    mix = ("--phase-transition-iterations 5 --data-path 1", a, "1", b, "--save", tmp_path / "annealed")
    same, stopped, restarted = runs(
        (decay, "--load", trunk, "--data-path", a, "--save", tmp_path / "decayed"),
        (decay, "--load", trunk, *mix, "--exit-interval 7"),
        (decay, "--load", trunk, *mix),
    )
    assert content() == before and seen(same) == seen(whole)[20:36]
    assert same.column("lm loss")[:2] == whole.column("lm loss")[5:7]  # The second needs the moments.
    assert same.column("learning rate") == pytest.approx([7.5e-3, 5e-3, 2.5e-3, 0])
    assert restarted.column("iteration") == [8, 9]
    assert seen(stopped, restarted, of="a") == seen(whole)[20:28]
