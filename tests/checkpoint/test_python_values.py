"""What other trainers keep beside their weights: their `args`, and the states of their generators."""

import enum
import json
import random
import signal
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing import ShardedObject, load, load_common_state_dict, save
from megatron.core.transformer.enums import AttnBackend, ModelType
from megatron.training._flags import validation
from support.trainer import MOCK, MOE, TINY, words


class Phase(enum.Enum):
    warm = object()


def test_a_namespace_comes_back_equal(tmp_path):
    args = Namespace(
        params_dtype=torch.bfloat16,
        device=torch.device("cuda", 1),
        enums=[AttnBackend.auto, ModelType.encoder_or_decoder, Phase.warm, signal.SIGTERM],
        save=Path("/runs/a b"),
        inner=Namespace(window=(4, 0), deeper=SimpleNamespace(limit=float("inf")), _own=None),
        skipped={3, 1},
        digest=b"\x00\xff",
        numbers=[np.int64(2**62 + 1), np.float32(0.1), np.True_],
        looks_tagged={"$python": "set", "$content": []},
    )
    save({"args": args}, tmp_path)
    loaded = load_common_state_dict(tmp_path)["args"]
    assert loaded == args and list(map(type, loaded.numbers)) == [np.int64, np.float32, np.bool_]


def test_the_trainers_own_args_come_back_under_megatrons_names(tmp_path):
    args = validation.validate(validation.read(words(TINY, MOE, MOCK, "--bf16")))
    args.iteration = 3
    save({"args": args}, tmp_path)
    loaded = load_common_state_dict(tmp_path)["args"]
    assert (loaded.num_experts, loaded.iteration, loaded.params_dtype) == (4, 3, torch.bfloat16)
    assert validation.values(loaded) == validation.values(args)


@pytest.mark.parametrize("per_rank", [False, True])
def test_generators_go_on_where_they_were(tmp_path, per_rank):
    python, legacy, of_torch = random.Random(1), np.random.RandomState(2), torch.Generator().manual_seed(3)
    modern = np.random.Generator(np.random.Philox(4))

    def draws():
        return python.gauss(0, 1), legacy.randn(), modern.random(), torch.rand(1, generator=of_torch).item()

    def wrapped(states):
        return {"rng": ShardedObject("rng_state", states, (1,), (0,)) if per_rank else states}

    draws()  # The first two now hold a spare normal number.
    states = [python.getstate(), legacy.get_state(), modern.bit_generator.state, of_torch.get_state()]
    save(wrapped(states), tmp_path)
    expected = [draws() for _ in range(3)]
    states = load(wrapped(None), tmp_path)["rng"]
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    of_torch.set_state(states[3])
    assert [draws() for _ in range(3)] == expected


def test_tensors_in_a_namespace_keep_their_dtype_and_shape(tmp_path):
    tensors = [
        torch.tensor(0.1).bfloat16(),
        torch.arange(6).view(2, 3).T,
        torch.empty(0, 2),
        torch.eye(2)[0, :1],
    ]
    save({"args": Namespace(tensors=tensors)}, tmp_path)
    torch.testing.assert_close(load_common_state_dict(tmp_path)["args"].tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("enum", ["tabnanny", "Phase", "warm"], "first import a tabnanny"),
        ("enum", ["os", "getcwd", "a"], "getcwd.a"),
        ("ndarray", ["O", [0], ""], "an array of 'O'"),
        ("torch.dtype", "torch.load", "torch.load"),
        ("pickle", "", "unknown kind"),
    ],
)
def test_a_checkpoint_cannot_name_code(tmp_path, kind, content, message):
    save({"a": 1}, tmp_path)
    state = {"a": {"$python": kind, "$content": content}}
    (tmp_path / "common.json").write_text(json.dumps({"state": state, "objects": {}}))
    with pytest.raises(UserError, match=message):
        load_common_state_dict(tmp_path)
    assert "tabnanny" not in sys.modules
