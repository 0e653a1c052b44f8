"""`--norm-kernel apex` and `--adam-kernel apex`, against stand-ins for apex."""

import sys
from importlib import import_module

import pytest
import torch
from adapter_support import install, uninstall

from megatron.core._base.errors import UserError
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import Norm
from support.ranks import launch
from support.trainer import pretrain, run_here, words

APEX = "--norm-kernel apex --adam-kernel apex"
NORMS = "apex.normalization.fused_layer_norm"


def train(*flags):
    return run_here(["pretrain", *words(*flags)])


def _trains_alike(flags, kind, tolerance):
    install()
    plain = train(flags)
    assert "apex" not in sys.modules and "amp_C" not in sys.modules
    fused = train(flags, APEX)
    assert len(fused.steps) == 4, fused.output
    for column in ("lm loss", "grad norm"):
        assert fused.column(column) == pytest.approx(plain.column(column), rel=tolerance)
    assert set(import_module("amp_C").calls) == {1, 2, 3, 4}
    assert import_module(NORMS).calls.count(kind) > 4 * 5  # Steps x norms, so not only the first check.


@pytest.mark.parametrize(
    ("flags", "kind", "tolerance"),
    [
        ("--weight-decay 0.5 --clip-grad 0.3 --adam-eps 1e-3 --apply-layernorm-1p", "layer", 1e-3),
        ("--bf16 --normalization RMSNorm --qk-layernorm --fp32-residual-connection", "rms", 2e-2),
    ],
)
def test_training_follows_torch(tiny_run, flags, kind, tolerance):
    launch(1, _trains_alike, f"{tiny_run} {flags}", kind, tolerance)


def test_without_apex_both_flags_are_refused_with_the_other_errors(tiny_run):
    run = pretrain(tiny_run, APEX, "--hidden-dropout 2", prepare=uninstall, check=False)
    assert run.status and "3 problems" in run.output
    assert "--norm-kernel apex needs fused_layer_norm_cuda" in run.output
    assert "--adam-kernel apex needs amp_C" in run.output


def _library_refusal():
    install(runs_on="cuda")
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, norm_kernel="apex")
    with pytest.raises(UserError, match="--norm-kernel apex needs a GPU"):
        Norm(config, 8, 1e-5)(torch.ones(2, 8))


def test_a_layer_refuses_apex_on_a_cpu():
    launch(1, _library_refusal)


def _wrong_kernels(tiny_run):
    install()
    norms, optimizers = import_module(NORMS), import_module("amp_C")
    rms, adam = norms.fused_rms_norm_affine, optimizers.multi_tensor_adam
    norms.fused_rms_norm_affine = lambda x, gain, shape, eps: rms(x, gain, shape)
    optimizers.multi_tensor_adam = lambda *arguments: adam(*arguments[:-1], 0.0)
    for flag in ("--norm-kernel apex", "--adam-kernel apex"):
        run = train(tiny_run, flag, "--normalization RMSNorm")
        assert run.status and not run.steps and flag in run.output, run.output
        assert "is wrong on this machine" in run.output


def test_a_wrong_kernel_stops_the_run(tiny_run):
    launch(1, _wrong_kernels, tiny_run)
