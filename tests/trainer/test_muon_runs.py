"""Muon and muP through the trainer: flags, layouts, checkpoints, timers and the rehearsal."""

import re

import pytest
import torch
from test_layouts import MUON as VARIANTS
from test_layouts import MUP, SIZE

from megatron.core._base.errors import ConfigError
from megatron.training._flags import validation
from support import checkpoints, rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.trainer import MOCK, MOE, TINY, pretrain_each, words

MUON = f"{TINY} {MOCK} {MOE} --optimizer muon --muon-extra-scale-factor 0.2"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
OVERLAPPED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"


def checked(*flags):
    return validation.validate(validation.read(words(TINY, MOCK, *flags)))


def test_the_flags_have_megatrons_defaults_and_old_spellings():
    args = checked("--optimizer dist_muon --overlap-param-gather --muon-use-syrk --muon-tp-mode distributed")
    assert (args.optimizer, args.use_distributed_optimizer) == ("muon", True)
    assert (args.muon_momentum, args.muon_nesterov, args.muon_split_qkv) == (0.9, False, True)
    assert checked("--no-weight-decay-cond-type apply_wd_to_qk_layernorm").apply_wd_to_qk_layernorm
    for flags, cause in ("--muon-nesterov", "--optimizer is adam"), ("--mup-output-mult 2", "--use-mup is"):
        with pytest.raises(ConfigError, match=f"would have no effect, as {cause}"):
            unread = validation.read(words(TINY, MOCK, flags))
            validation.validate(unread, validation.BuiltInModel)


@pytest.mark.parametrize(
    "flags",
    [
        f"--world-size 4 {TP2} {OVERLAPPED} --swiglu --group-query-attention {VARIANTS[1]}",
        pytest.param(
            f"""--world-size 4 --pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2
            --global-batch-size 4 --mtp-num-layers 1 {VARIANTS[3]}""",
            marks=pytest.mark.more,
        ),
        f"""--world-size 2 {TP2} --multi-latent-attention --position-embedding-type rope --mtp-num-layers 1
        --untie-embeddings-and-output-weights {MUP}""",
    ],
    ids=["TP, split optimizer", "positions on two stages", "muP"],
)
def test_a_layout_trains_the_same_model(flags):
    assert_same_as_one_process(miniature(SIZE, "--num-layers 4 --micro-batch-size 1", flags), float32=True)


def test_a_run_resumes_bitwise_and_not_with_another_optimizer(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    common = MUON, "--bf16 --muon-nesterov --expert-model-parallel-size 2", OVERLAPPED
    again = *common, "--load", broken, "--save", broken, "--exit-interval 2"
    adam = TINY, MOCK, MOE, "--optimizer adam --bf16 --ckpt-step 2 --load", broken
    commands = [
        (*common, "--timing-log-level 1 --save", whole),
        again,
        again,
        (*adam, "--no-load-optim"),
        adam,
    ]
    runs = unbroken, first, second, fresh, refused = pretrain_each(commands, ranks=2, check=False)
    assert [run.status for run in runs[:4]] == [0] * 4, [run.output for run in runs]
    assert first.column("lm loss") + second.column("lm loss") == unbroken.column("lm loss")
    torch.testing.assert_close(checkpoints.tensors(broken, 4), checkpoints.tensors(whole, 4), rtol=0, atol=0)
    assert re.search(r"optimizer-muon \.+: \(\d", unbroken.output)
    assert fresh.column("iteration") == [3, 4]
    assert refused.status and "--optimizer is adam now and muon in" in refused.output


def test_a_run_goes_on_in_another_layout(tmp_path):
    """In fp32 the iteration multiplies rounding errors by up to 493, hence the bound on the tensors."""
    common = MUON, "--attention-dropout 0 --adam-eps 1e-4 --swiglu"
    source, layouts = (
        tmp_path / "source",
        [TP2, "--pipeline-model-parallel-size 2", "--context-parallel-size 2"],
    )
    commands = [(*common, OVERLAPPED, "--save-interval 2 --save", source)]
    for number, layout in enumerate(layouts):
        commands.append((*common, layout, "--ckpt-step 2 --load", source, "--save", tmp_path / str(number)))
    whole, *resumed = pretrain_each(commands, ranks=2)
    expected = checkpoints.tensors(source, 4)
    experts = "decoder.layers.0.mlp.experts.linear_fc1"
    assert expected[f"optimizer.state.momentum_buffer.{experts}.weight"].shape == (4, 64, 32)
    assert f"optimizer.state.exp_avg.{experts}.bias" in expected
    assert f"optimizer.state.exp_avg.{experts}.weight" not in expected
    for number, run in enumerate(resumed):
        assert run.column("lm loss") == pytest.approx(whole.column("lm loss")[2:], rel=1e-5)
        tensors = checkpoints.tensors(tmp_path / str(number), 4)
        assert tensors.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (tensors[key] - tensor).abs().max() <= 1e-3 * tensor.abs().max(), (layouts[number], key)


@pytest.mark.more
def test_on_rehearsed_cards_muon_adds_no_wait_and_trains_alike():
    operations = "router", "attention", "norm", "rope", "activation", "dropout", "loss"
    kernels = " ".join(f"--{operation}-kernel torch" for operation in operations)
    common = MUON, "--bf16 --num-layers 1 --train-iters 3 --log-interval 3 --attention-dropout 0", kernels
    layouts = "", f"{OVERLAPPED} --muon-nesterov --timing-log-level 1", f"{TP2} {MUP}"
    on_cards = [(*common, "--moe-kernel grouped_mm", layout) for layout in layouts]
    expected = pretrain_each([(*common, layout) for layout in layouts], ranks=2)
    for run, on_cpus in zip(rehearsal.pretrain_each(on_cards, ranks=2), expected, strict=True):
        for steps in run.waits:  # Split experts have waits of their own.
            assert [wait.file for wait in steps[-1] if wait.file != "token_dispatcher.py"] == ["optimizer.py"]
        assert run.column("lm loss") == pytest.approx(on_cpus.column("lm loss"), rel=2e-3)
