"""Several layouts against one process, with one launch for all of them."""

from megatron._tools import _miniature, _replay, _world
from megatron._tools.verify_layout import VerifyFlags
from support.ranks import launch
from support.trainer import words


def _record_each(all_flags):
    return [_replay.record(flags) for flags in all_flags]


def _compare_each(all_flags, all_records):
    return [_replay.compare(flags, records) for flags, records in zip(all_flags, all_records, strict=True)]


def assert_each_equals_one_process(ranks, model, layouts):
    commands = [words(model, layout, f"--world-size {ranks}") for layout in layouts]
    all_flags = [_miniature.shrink(_world.read(argv, "test", VerifyFlags))[0] for argv in commands]
    (records,) = launch(1, _record_each, all_flags)
    found = launch(ranks, _compare_each, all_flags, records, timeout=200)[0]
    for layout, (float64, float32) in zip(layouts, found, strict=True):
        assert float64.worst <= 1e-9, (float64.first_failure, layout)
        assert float32.worst <= 1e-4, (float32.first_failure, layout)
