"""Checkpoints that release 0.1 wrote, and how that release went on from them. Never write them again.

Two ranks saved each at iteration 3 of 6, in bf16 with the distributed optimizer; `common.json` has the flags.
The continuation is in fp32, whose rounding differs little between machines.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron._convert import native
from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.training._checkpoint import saved_flags
from megatron.training.tokenizer import build_tokenizer
from support.trainer import pretrain_each

FROZEN = Path(__file__).parent / "version1"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())


def test_version_1_trains_on_as_it_did(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    commands = [(EXPECTED["flags"], "--use-checkpoint-args --load", name) for name in EXPECTED["lm loss"]]
    runs = pretrain_each(commands, prepare=partial(os.chdir, copy))
    for losses, run in zip(EXPECTED["lm loss"].values(), runs, strict=True):
        assert run.column("iteration") == [4, 5, 6] and "may repeat" not in run.output
        assert run.column("lm loss") == pytest.approx(losses, rel=1e-5)


def tokenizer_of(folder):
    return build_tokenizer(
        SimpleNamespace(**saved_flags.tokenizer_flags(load_common_state_dict(folder), folder))
    )


def test_version_1_has_its_tokenizer():
    tokenizer = tokenizer_of(FROZEN / "grouped" / "iter_0000003")
    assert tokenizer.tokenize("the hat") == [28, 26, 7, 0, 19] and tokenizer.eod == 29


@pytest.mark.parametrize(
    "entry",
    [{"trust_remote_code": "yes"}, {"save": "here"}, {"vocab_file": "../mine"}, {"merge_file": "/mine"}],
)
def test_its_tokenizer_sets_no_other_flag_and_names_no_outside_file(entry, tmp_path):
    folder = shutil.copytree(FROZEN / "grouped" / "iter_0000003", tmp_path / "copy")
    common = json.loads((folder / "common.json").read_text())
    common["state"]["tokenizer"] |= entry
    (folder / "common.json").write_text(json.dumps(common))
    for load in tokenizer_of, native.load:
        with pytest.raises(UserError, match=f"{min(entry)} = .* may not"):
            load(folder)
