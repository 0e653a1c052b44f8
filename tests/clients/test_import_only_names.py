"""Clients import far more than they use. The import works, and using what we lack is an error."""

import abc
import dataclasses
import importlib
import inspect
from typing import Optional

import pytest
import torch

from megatron.core._base import import_only
from megatron.core._base.errors import UserError
from megatron.core._base.import_only_names import REFUSED
from megatron.core.transformer import ModuleSpec, build_module


def test_every_name_imports_and_hides_nothing_real():
    for path, name in import_only.NAMES:
        module = importlib.import_module(f"megatron.{path}")
        value = import_only.look_up(module.__name__, name)
        assert getattr(module, name) is value, f"{path} has its own {name}: take it out of the table"


def test_every_refusal_has_the_name_and_a_way_out():
    for way_out, modules in REFUSED.items():
        for path, names in modules.items():
            for name in names.split():
                with pytest.raises(UserError) as refusal:
                    getattr(importlib.import_module(f"megatron.{path}"), name)(1, size=2)
                assert name in str(refusal.value) and way_out in str(refusal.value)


def test_a_refused_class_serves_at_import_time_but_has_no_instances():
    from megatron.core.extensions.transformer_engine import TENorm

    class Mine(torch.nn.Module, TENorm, abc.ABC):
        def __init__(self, other: TENorm | None = None, more: Optional[TENorm[int]] = None):  # noqa: UP045
            pass

    @dataclasses.dataclass
    class Request(TENorm):
        size: int = 0

    assert not isinstance(torch.nn.Identity(), TENorm) and issubclass(Mine, TENorm)
    for build in Mine, Request, lambda: build_module(ModuleSpec(TENorm)):
        with pytest.raises(UserError, match="does not have Megatron's TENorm"):
            build()
    with pytest.raises(AttributeError, match=r"TENorm\.apply does not exist.*gpt_layer_specs"):
        TENorm.apply()


def test_probes_are_told_no():
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.utils import is_te_min_version

    assert HAVE_TE is False and is_te_min_version("0.1") is False
    with pytest.raises(ImportError):
        from megatron.core.distributed import TorchFullyShardedDataParallel  # noqa: F401
    with pytest.raises(ImportError):
        from megatron.core.inference.contexts import Unheard  # noqa: F401
    with pytest.raises(ImportError):
        from megatron.core.utils import unheard  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("megatron.core.inference.unheard")


def test_a_module_of_ours_keeps_its_source():
    assert "def unwrap_model" in inspect.getsource(importlib.import_module("megatron.core.utils"))
