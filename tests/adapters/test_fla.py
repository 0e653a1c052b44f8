"""`--linear-attention-kernel fla`, against a stand-in for fla-core."""

import dataclasses
from importlib import import_module

import pytest
import torch
from adapter_support import install, uninstall

from megatron.core._kernels._proof import comparison
from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.delta_rule import DeltaRuleCase
from support.ranks import launch
from support.trainer import pretrain, run_here, words

CPU, LIBRARY = torch.device("cpu"), "fla.ops.gated_delta_rule"
CASE = DeltaRuleCase(
    dtype=torch.bfloat16, key_heads=2, value_heads=4, key_size=16, value_size=8, context_ranks=2
)
MODEL = """--bf16 --experimental-attention-variant gdn --linear-attention-freq 2 --linear-num-key-heads 2
    --linear-num-value-heads 4 --linear-key-head-dim 16 --linear-value-head-dim 8"""
FLA = "--linear-attention-kernel fla"


def fault(case=CASE):
    return comparison.fault(case, "fla", CPU, Workload(length=40, batch=2))


def _proofs():
    install()
    assert fault() is None
    library = import_module(LIBRARY)
    assert set(library.calls) == {(1, 131, 4, 8), (2, 80, 4, 8)}
    sound = library.chunk_gated_delta_rule
    library.chunk_gated_delta_rule = lambda q, k, v, **others: sound(q, k.flip(2), v, **others)
    assert fault().startswith("on a short sequence, its output is off")
    library.chunk_gated_delta_rule = lambda *qkv, g, **others: sound(*qkv, g=g * (g > -39), **others)
    assert fault().startswith("on documents, its output is off")


def test_the_proof_passes_the_adapter_and_fails_wrong_kernels():
    launch(1, _proofs)


def _trains_alike(flags):
    install()
    plain, fast = (run_here(words("pretrain", flags, MODEL, kernel)) for kernel in ("", FLA))
    assert "linear attention: torch" in plain.output and "linear attention: fla" in fast.output, fast.output
    calls = import_module(LIBRARY).calls
    assert calls.count((2, 16, 4, 8)) > 4 * 2  # Steps x micro-batches, after the proof.
    for column in ("lm loss", "grad norm"):
        assert len(fast.steps) == 4 and fast.column(column) == pytest.approx(plain.column(column), rel=2e-2)


def test_training_follows_torch(tiny_run):
    launch(1, _trains_alike, tiny_run)


def test_without_the_library_the_flag_is_refused(tiny_run):
    run = pretrain(tiny_run, MODEL, FLA, prepare=uninstall, check=False)
    assert run.status and f"{FLA} cannot be used" in run.output and "pip install 'fla-core" in run.output


@pytest.mark.parametrize(
    ("change", "reason"), [({"dtype": torch.float32}, "bf16 and fp16"), ({"key_size": 512}, "up to 256")]
)
def test_what_it_does_not_take_is_said(change, reason):
    assert reason in dataclasses.replace(CASE, **change).obstacle("fla", CPU)
