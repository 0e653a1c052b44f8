"""Runs files of Megatron's unit tests inside one of our ranks, and says how each test ended."""

import ast
import gc
import importlib
import inspect
import os
import random
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron.core import num_microbatches_calculator, parallel_state, tensor_parallel
from support.cuda_on_cpu import map_cuda_to_cpu


class Ending(NamedTuple):
    outcome: str
    """passed, failed or skipped."""
    detail: str = ""


def _seed(seed_, data_parallel_random_init=False):
    assert not data_parallel_random_init
    random.seed(seed_)
    np.random.seed(seed_)
    torch.manual_seed(seed_)
    tensor_parallel.model_parallel_cuda_manual_seed(seed_)


# Private names that their set-up code uses. No test is about them.
SCAFFOLDING = {
    "megatron.training.initialize": {"_set_random_seed": _seed},
    "megatron.core.transformer.moe.moe_utils": {"clear_aux_losses_tracker": lambda: None},
    "megatron.core.transformer.moe.fused_a2a": dict.fromkeys(
        ["HAVE_DEEP_EP", "HAVE_HYBRIDEP", "HAVE_TE_EP"], False
    ),
    "megatron.core.safe_globals": {"safe_numpy_load": np.load},
    "megatron.core.pipeline_parallel.schedules": {"custom_backward": None},  # They replace it with a mock.
}


class _Absent(type):
    """Lets a file import a name that we lack, so that only the tests that use the name fail."""

    def __call__(cls, *arguments, **keywords):
        raise NameError(f"{cls.__name__} is absent")

    def __getattr__(cls, attribute):
        raise AttributeError(f"{cls.__name__} is absent, and so is its {attribute}")


def _module(path):
    try:
        return importlib.import_module(path)
    except ImportError:
        module = sys.modules[path] = ModuleType(path)
        module.__path__ = []
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(_module(parent), name, module)
        return module


def _fill_in_imports(file):
    """Stand in for what `file` imports from Megatron outside any `try`, if we lack it."""
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                if alias.name.startswith("megatron"):
                    _module(alias.name)
        elif isinstance(statement, ast.ImportFrom) and statement.module.startswith(
            ("megatron", "tools", "pretrain")
        ):
            module = _module(statement.module)
            for alias in statement.names:
                try:
                    __import__(statement.module, fromlist=[alias.name])
                    getattr(module, alias.name)
                except (ImportError, AttributeError):
                    setattr(module, alias.name, _Absent(alias.name, (), {}))


class _CudaIsTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


def _pretend_to_have_cards(folder):
    """Their code sees a card for each rank, so that it does not skip. Ours still sees none."""
    map_cuda_to_cpu()

    def is_theirs():
        return inspect.currentframe().f_back.f_back.f_code.co_filename.startswith(str(folder))

    new_group, gather = dist.new_group, dist.all_gather_into_tensor

    def gather_on_gloo(whole, part, *given, **named):
        is_stacked = whole.ndim > part.ndim > 0  # NCCL takes either shape.
        return gather(whole.flatten(0, 1) if is_stacked else whole, part.detach(), *given, **named)

    def new_group_on_gloo(*given, **named):
        if named.get("backend") == "nccl":  # With NCCL, each rank may name only the group that it is in.
            named |= {"backend": "gloo", "use_local_synchronization": True}
        return new_group(*given, **named)

    torch.cuda.is_available = lambda: is_theirs()
    torch.cuda.device_count = lambda: dist.get_world_size() if is_theirs() else 0
    torch.cuda.synchronize = lambda device=None: None
    dist.new_group = new_group_on_gloo
    dist.all_gather_into_tensor = gather_on_gloo


class _Plugin:
    """Stands in for their conftest.py files, which are never loaded: they download test data."""

    def __init__(self, folder):
        self._folder, self.endings = folder, {}
        self._meeting = dist.new_group(timeout=timedelta(seconds=50))

    @pytest.fixture
    def tmp_path_dist_ckpt(self):
        return self._folder / "shared by the ranks"

    def pytest_collectreport(self, report):
        assert not report.failed, report.longreprtext

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        """Take the outcome, and give pytest a bare report, as formatting tracebacks is most of its time."""
        name = item.nodeid.removeprefix("tests/unit_tests/")
        if self.endings.get(name, Ending("passed")).outcome == "passed":
            self.endings[name] = self._ending(call.excinfo)
        outcome = "passed" if call.excinfo is None else "failed"
        return pytest.TestReport(item.nodeid, item.location, {}, outcome, None, call.when)

    def _ending(self, raised):
        if raised is None:
            return Ending("passed")
        if raised.errisinstance(pytest.skip.Exception):
            return Ending("skipped", str(raised.value))
        frames = traceback.extract_tb(raised.tb)
        lines = [frame.line for frame in frames if frame.filename.startswith(str(self._folder))]
        return Ending("failed", f"{raised.typename}: {raised.value} @ {''.join(lines[-1:])}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        """Leave nothing to the next test. Their destructors make collectives, so all ranks run them here."""
        result = yield
        sys.last_type = sys.last_value = sys.last_traceback = sys.last_exc = None
        if item.instance is not None:  # Its layers would keep their groups, each with its threads.
            vars(item.instance).clear()
        gc.collect()
        try:
            dist.barrier(self._meeting)
        except RuntimeError:
            pytest.exit(f"The ranks have parted in {item.nodeid}")
        parallel_state.destroy_model_parallel()
        num_microbatches_calculator.destroy_num_microbatches_calculator()
        for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD, self._meeting}:
            dist.destroy_process_group(group)
        return result

    def pytest_collection_finish(self):
        gc.freeze()
        gc.disable()


def run_files(folder, files):
    """Run `files`, which lie under tests/unit_tests in `folder`. Return each test's `Ending` by its id."""
    os.chdir(folder)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.path.insert(0, str(folder))
    _pretend_to_have_cards(folder)
    for path, names in SCAFFOLDING.items():
        vars(_module(path)).update(names)
    for file in sorted(Path("tests").rglob("*.py")):
        _fill_in_imports(file)
    plugin = _Plugin(folder)
    options = [
        "--noconftest",
        "--assert=plain",
        "-c",
        os.devnull,
        "--rootdir",
        str(folder),
        "-p",
        "pytest_mock",
    ]
    options += [
        "-p",
        "no:cacheprovider",
        "-p",
        "no:terminal",
        "--basetemp",
        f"temporary of rank {dist.get_rank()}",
    ]
    os.environ.pop("PYTEST_ADDOPTS", None)  # Those options are meant for the run that started this one.
    with _CudaIsTheCpu():
        status = pytest.main([*options, *(f"tests/unit_tests/{file}" for file in files)], [plugin])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), (
        status,
        list(plugin.endings.items())[-1:],
    )
    return plugin.endings
