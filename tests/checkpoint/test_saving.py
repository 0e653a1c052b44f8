"""When the trainer saves and stops, and saves in the background."""

import errno
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from saved_runs import EP2, HARDEST, assert_identical, stored

from megatron.core import parallel_state
from megatron.core._parallel import comm
from megatron.training import get_args
from megatron.training._checkpoint import store
from megatron.training._loop import Trainer
from support.checkpoints import iterations
from support.trainer import pretrain, pretrain_each


def before_each_step(action):
    step = Trainer.train_step
    Trainer.train_step = lambda self, *more: (action(get_args().iteration + 1), step(self, *more))[1]


def signal_rank_1_in_step_2():
    def action(step):
        if (step, dist.get_rank(), get_args().exit_signal_handler) == (2, 1, True):
            os.kill(os.getpid(), signal.SIGTERM)

    before_each_step(action)


def test_the_exit_flags_save_and_stop(tiny, tmp_path):
    cases = {
        "--exit-signal-handler --async-save": [2],
        "--exit-duration-in-mins 1e-9": [1],
        "--exit-interval 3 --save-interval 1 --keep-last-checkpoints 2": [2, 3],
    }
    roots = [tmp_path / str(number) for number in range(len(cases))]
    commands = [(tiny, flags, "--save", root) for flags, root in zip(cases, roots, strict=True)]
    runs = pretrain_each(commands, ranks=2, prepare=signal_rank_1_in_step_2)
    for kept, root, run in zip(cases.values(), roots, runs, strict=True):
        assert iterations(root) == kept and store.find(root).name == f"iter_{kept[-1]:07d}"
        assert run.column("iteration")[-1] == kept[-1] and f"exiting at iteration {kept[-1]}" in run.output


def hold_the_writer_until_step_4():
    """Also checks that it keeps off the groups of training."""
    go, save, gather = threading.Event(), store.save, comm.all_gather_objects

    def held(*arguments):
        assert not get_args().async_save or go.wait(30), "training waited for the save"
        return save(*arguments)

    def checked(value, group):
        if threading.current_thread() is not threading.main_thread():
            assert all(
                group is not g for g in [comm.world(), *vars(parallel_state.default_groups()).values()]
            )
        return gather(value, group)

    store.save, comm.all_gather_objects = held, checked
    before_each_step(lambda step: step == 4 and get_args().async_save and go.set())


def test_training_goes_on_while_a_copy_is_written(tiny, tmp_path):
    common = tiny, HARDEST, EP2, "--save-interval 2 --save"
    commands = [(*common, tmp_path / "now"), (*common, tmp_path / "later", "--async-save")]
    pretrain_each(commands, ranks=2, prepare=hold_the_writer_until_step_4)
    for iteration in 2, 4:
        assert_identical(stored(tmp_path / "later", iteration), stored(tmp_path / "now", iteration))


def fill_the_disk_of_rank_1_after_one_save():
    save = torch.save

    def failing(tensor, file, **options):
        if dist.get_rank() == 1 and any(Path(get_args().save).glob(".iter_0000006.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensor, file, **options)

    torch.save = failing
    before_each_step(lambda step: step == 7 and let_the_writer_end())


def let_the_writer_end():
    for thread in threading.enumerate():
        if thread.name == "checkpoint-writer":
            thread.join(30)


def test_a_full_disk_stops_the_run_and_keeps_the_earlier_checkpoint(tiny, tmp_path):
    """The failure surfaces in the save, in the first step after it, or when the run ends."""
    cases = {"--train-iters 9": 6, "--train-iters 9 --async-save": 7, "--train-iters 6 --async-save": 6}
    common = tiny, HARDEST, EP2, "--save-interval 3 --keep-last-checkpoints 1"
    commands = [(*common, flags, "--save", tmp_path / str(n)) for n, flags in enumerate(cases)]
    runs = pretrain_each(commands, ranks=2, prepare=fill_the_disk_of_rank_1_after_one_save, check=False)
    for number, (last, run) in enumerate(zip(cases.values(), runs, strict=True)):
        root = tmp_path / str(number)
        assert run.status == 1 and run.output.count("No space left") == 2, run.output
        assert run.column("iteration")[-1] == last
        assert [path.name for path in root.glob("*iter_*")] == ["iter_0000003"]
        assert store.find(root).name == "iter_0000003"


def slow_disk(seconds):
    save = store.save
    store.save = lambda *arguments: (time.sleep(seconds), save(*arguments))[1]


def test_the_wait_for_a_stuck_disk_has_a_limit(tiny, tmp_path):
    flags = tiny, "--async-save --distributed-timeout-minutes 0.02 --save", tmp_path
    run = pretrain(*flags, prepare=partial(slow_disk, 600), check=False)
    assert run.status == 1 and "did not end within --distributed-timeout-minutes 0.02" in run.output


def fail_in_step_3_while_saving():
    def action(step):
        if step == 3:
            raise OSError("the data has gone")

    slow_disk(0.5)
    before_each_step(action)


def test_a_failing_run_finishes_its_save(tiny, tmp_path):
    flags = tiny, "--async-save --save-interval 2 --save", tmp_path
    run = pretrain(*flags, prepare=fail_in_step_3_while_saving, check=False)
    assert run.status == 1 and "the data has gone" in run.output and iterations(tmp_path) == [2]
