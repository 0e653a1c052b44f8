import contextlib
import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron.core._base.errors import RunError, UserError
from megatron.core.dist_checkpointing import ShardedTensor, load
from megatron.training._checkpoint import store
from support.ranks import launch
from support.reference import REFERENCE

pytestmark = pytest.mark.filterwarnings("error")

TRACKER = "latest_checkpointed_iteration.txt"
SIZE = 40_000


def state(version):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    data = (torch.arange(SIZE) + version * SIZE).chunk(ranks)[rank]
    return {"w": ShardedTensor.from_rank_offsets("w", data, (0, rank, ranks)), "version": version}


def write_tokenizer(folder):
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.txt").write_text("a b c")


def save(root, *iterations, version=None, keep_last=None):
    for iteration in iterations:
        store.save(root, iteration, state(version or iteration), write_tokenizer)
        store.Retention(keep_last).prune(root, iteration)


def resume(root, iteration=None):
    """The version that a restart gets, once every element is checked to belong to it."""
    if (folder := store.find(root, iteration)) is None:
        return None
    loaded = load(state(-1), folder)
    assert torch.equal(loaded["w"], state(loaded["version"])["w"].data)
    assert (folder / "tokenizer" / "vocab.txt").read_text() == "a b c"
    return loaded["version"]


def resume_and_listen(root):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        return resume(root), printed.getvalue()


def listing(root):
    return sorted(os.listdir(root))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-2])


def test_megatrons_directory_convention(tmp_path, capsys):
    root = tmp_path / "new" / "run"
    assert store.find(root) is None and store.find(tmp_path) is None
    launch(2, save, root, 10, 20)
    assert listing(root) == ["iter_0000010", "iter_0000020", TRACKER]
    assert (root / TRACKER).read_text() == "20"
    assert launch(4, resume, root) == [20] * 4
    assert (resume(root), resume(root, 10), resume(root / "iter_0000010")) == (20, 10, 10)
    assert resume((root / "iter_0000010").rename(tmp_path / "best"), 10) == 10
    for place, iteration in (root, 15), (tmp_path / "best", 20), (tmp_path / "typo", 20):
        with pytest.raises(UserError, match=f"no checkpoint of iteration {iteration}"):
            store.find(place, iteration)
    with pytest.raises(UserError, match="it is a file"):
        store.find(root / TRACKER)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("text", [b"10\n", b"\xef\xbb\xbf10\r\n", b" 0000010 \n\n"])
def test_an_edited_tracker_is_followed(text, tmp_path):
    save(tmp_path, 10, 20)
    (tmp_path / TRACKER).write_bytes(text)
    assert resume_and_listen(tmp_path) == (10, "")


@pytest.mark.parametrize(
    ("text", "warning"), [(b"", "not an iteration"), (b"\xff", "not an"), (b"30", "iter_0000030")]
)
def test_a_wrong_tracker_is_named(text, warning, tmp_path):
    save(tmp_path, 10, 20)
    (tmp_path / TRACKER).write_bytes(text)
    version, printed = resume_and_listen(tmp_path)
    assert version == 20 and warning in printed


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, os.remove])
def test_damage_to_any_file_falls_back(damage, tmp_path):
    save(tmp_path, 10, 20)
    newest = tmp_path / "iter_0000030"
    for name in [
        "__0_0.distcp",
        ".metadata",
        "metadata.json",
        "common.json",
        "checksums.json",
        "tokenizer/vocab.txt",
    ]:
        save(tmp_path, 30)
        assert resume_and_listen(tmp_path) == (30, "")
        damage(newest / name)
        version, printed = resume_and_listen(tmp_path)
        assert version == 20 and f"{newest} is damaged" in printed
        assert name in printed or name == "checksums.json"
        for arguments in (tmp_path, 30), (newest,):
            with pytest.raises(UserError, match="iter_0000030 is damaged"):
                store.find(*arguments)


def test_all_ranks_fall_back_and_one_warns(tmp_path):
    launch(2, save, tmp_path, 10, 20, 30)
    flip_a_bit(tmp_path / "iter_0000030" / "__1_0.distcp")
    truncate(tmp_path / "iter_0000020" / "__0_0.distcp")
    (first, warning), second = launch(2, resume_and_listen, tmp_path)
    assert first == 10 and second == (10, "")
    assert warning.count("\n") == 1 and "__1_0.distcp does not match" in warning and "iter_0000020" in warning
    flip_a_bit(tmp_path / "iter_0000010" / "__1_0.distcp")
    with pytest.raises(UserError, match=r"iter_0000030.*iter_0000020.*iter_0000010 is damaged"):
        store.find(tmp_path)


def test_pruning_keeps_the_newest_whole_ones_and_all_it_does_not_own(tmp_path):
    (tmp_path / "iter_0000001" / "mp_rank_00").mkdir(parents=True)
    (tmp_path / "notes").mkdir()
    save(tmp_path, 90, 10, 20, 30)
    truncate(tmp_path / "iter_0000030" / "__0_0.distcp")
    save(tmp_path, 40, keep_last=2)
    assert listing(tmp_path) == [*(f"iter_{n:07d}" for n in (1, 20, 30, 40, 90)), TRACKER, "notes"]
    assert resume(tmp_path) == 40


def save_without_room_on_rank_1(root, iteration):
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    with pytest.raises(RunError, match=r"rank 1: .*File too large"):
        save(root, iteration, version=99, keep_last=1)


def save_with_failing_extra_files(root, iteration):
    with pytest.raises(RunError, match=r"rank 0: .*No such file"):
        store.save(root, iteration, state(99), lambda folder: shutil.copy(root / "absent", folder))


@pytest.mark.parametrize("failing_save", [save_without_room_on_rank_1, save_with_failing_extra_files])
@pytest.mark.parametrize("iteration", [20, 30])
def test_a_failed_save_changes_nothing(failing_save, iteration, tmp_path):
    save(tmp_path, 10, 20)
    launch(2, failing_save, tmp_path, iteration)
    assert listing(tmp_path) == ["iter_0000010", "iter_0000020", TRACKER]
    assert resume_and_listen(tmp_path) == (20, "")


def before_each_file_operation(root, action):
    """Call `action()` whenever this process is about to open, make, move or delete something."""
    busy = False

    def hook(event, arguments):
        nonlocal busy
        by_path = event in ("open", "os.mkdir", "os.rename") and str(root) in str(arguments[0])
        if not busy and (by_path or event in ("os.remove", "os.rmdir")):
            busy = True
            action()
            busy = False

    sys.addaudithook(hook)


def save_with_snapshots(root, iteration, snapshots):
    seen = []

    def copy_if_changed():
        if (names := sorted(root.rglob("*"))) not in seen[-1:]:
            seen.append(names)
            shutil.copytree(root, snapshots / f"{len(seen):03}")

    before_each_file_operation(root, copy_if_changed)
    save(root, iteration, version=99, keep_last=1)


@pytest.mark.parametrize(("earlier", "iteration"), [((), 10), ((10, 20), 30), ((10, 20), 20)])
def test_a_crash_at_any_instant_leaves_a_whole_checkpoint(earlier, iteration, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Saves time; the power stays on.
    root, snapshots = tmp_path / "run", tmp_path / "snapshots"
    root.mkdir()
    save(root, *earlier)
    launch(1, save_with_snapshots, root, iteration, snapshots)
    outcomes = []
    for crashed in [*sorted(snapshots.iterdir()), root]:
        outcomes.append(resume_and_listen(crashed))
        save(crashed, 40, keep_last=1)
        assert listing(crashed) == ["iter_0000040", TRACKER]
    assert [key for key, _ in itertools.groupby(outcomes)] == [(max(earlier, default=None), ""), (99, "")]


def save_and_be_killed(root, victim, moment):
    count = itertools.count()
    if dist.get_rank() == victim:
        before_each_file_operation(
            root, lambda: next(count) == moment and os.kill(os.getpid(), signal.SIGKILL)
        )
    save(root, 20, version=99, keep_last=1)


@pytest.mark.parametrize(("victim", "moment"), [(1, 0), (1, 1), (0, 8), (0, 28)])
def test_sigkill_inside_a_save(victim, moment, tmp_path):
    """Rank 1 dies before writing or hashing its shard; rank 0 among the files, or between the two renames."""
    save(tmp_path, 10, 20)
    with pytest.raises(AssertionError, match=r"exit codes .*-9"):
        launch(2, save_and_be_killed, tmp_path, victim, moment)
    assert resume_and_listen(tmp_path) == (20, "")
    launch(2, save, tmp_path, 20, version=21)
    assert resume(tmp_path) == 21 and listing(tmp_path) == ["iter_0000010", "iter_0000020", TRACKER]


def test_a_newer_format_is_neither_skipped_nor_overwritten(tmp_path):
    save(tmp_path, 10, 20)
    marker = tmp_path / "iter_0000020" / "metadata.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2}))
    for call in store.find, lambda root: save(root, 20):
        with pytest.raises(UserError, match=r"iter_0000020 is in checkpoint format version 2.*Upgrade"):
            call(tmp_path)


@pytest.mark.parametrize(
    "name", ["torch_dist_single", "torch_dist_tp2_ep2", "torch_single", "torch_pp2", "torch_tp2_ep2"]
)
def test_nvidia_checkpoints_are_refused_by_name(name, tmp_path):
    root = REFERENCE / f"checkpoint/{name}"
    (tmp_path / "release").symlink_to(root / "iter_0000010")
    (tmp_path / TRACKER).write_text("release")
    for arguments in (root,), (root, 10), (root / "iter_0000010",), (tmp_path,):
        with pytest.raises(UserError, match="NVIDIA"):
            store.find(*arguments)


def test_everything_is_synced_before_it_is_published(tmp_path, monkeypatch):
    synced = {}

    def record(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = status.st_size, (tmp_path / "iter_0000010").exists()

    monkeypatch.setattr(os, "fsync", record)
    save(tmp_path, 10)
    for path in tmp_path.rglob("*"):
        assert synced[path.stat().st_ino] == (path.stat().st_size, False), path
    assert synced[tmp_path.stat().st_ino][1]


def renames_of_a_save(root):
    moved = []
    sys.addaudithook(lambda event, paths: event == "os.rename" and moved.append(Path(paths[1]).name))
    save(root, 10)
    return moved


def test_a_save_moves_its_files_once(tmp_path):
    """torch writes the index under another name first."""
    assert launch(1, renames_of_a_save, tmp_path) == [[".metadata", "iter_0000010", TRACKER]]
