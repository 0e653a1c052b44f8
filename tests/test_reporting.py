"""The log line, logging flags, scalar writers and the FLOP count."""

import dataclasses
import sys
from datetime import datetime
from unittest import mock

import pytest

from megatron.core._base.errors import ConfigError, UserError
from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.transformer import TransformerConfig
from megatron.training._flags.command_line import build, parse
from megatron.training._flags.logs import LoggingConfig
from megatron.training._monitor.lines import Speed, evaluation_block, log_line
from megatron.training._monitor.records import Step
from megatron.training._monitor.writers import ScalarWriters, missing_packages

STEP = Step(
    iteration=10,
    consumed_samples=2560,
    batch_size=256,
    totals={},
    applied=True,
    learning_rate=3e-4,
    loss_scale=1.0,
    grad_norm=1.23456,
    num_zeros=None,
    values={"lm loss": 10.5},
)
MIXTRAL = {
    "num_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "kv_channels": 128,
    "ffn_hidden_size": 14336,
    "gated_linear_unit": True,
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 14336,
    "moe_router_topk": 2,
    "moe_shared_expert_intermediate_size": None,
}
OPTIONAL_SCALARS = {
    "--log-world-size-to-tensorboard": {"world-size"},
    "--log-timers-to-tensorboard": {"iteration-time", "optimizer-time", "throughput"},
    "--log-memory-to-tensorboard": {"mem-allocated-bytes"},
    "--log-validation-ppl-to-tensorboard": {"lm loss validation ppl"},
    "--moe-per-layer-logging": {"moe/z_loss_layer_0"},
    "--no-log-loss-scale-to-tensorboard": {"loss-scale"},
}


def logging_config(*argv):
    return build(LoggingConfig, parse([str(word) for word in argv], [LoggingConfig], "test", ""))


def line_of(*steps, train_iters=500, throughput=False):
    speed = Speed(seconds_per_step=1.23456, tflops_per_device=412.34, tokens_per_second=9000, mfu=41.68)
    return log_line(datetime(2026, 1, 2, 3, 4, 5, 60), steps, train_iters, speed, throughput)


def read_events(directory):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = accumulator.EventAccumulator(str(directory)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_the_log_line_is_megatrons():
    assert line_of(STEP) == (
        " [2026-01-02 03:04:05.000060] iteration       10/     500 | consumed samples:         2560 |"
        " elapsed time per iteration (ms): 1234.6 | learning rate: 3.000000E-04 | global batch size:   256 |"
        " lm loss: 1.050000E+01 | loss scale: 1.0 | grad norm: 1.235 |"
        " number of skipped iterations:   0 | number of nan iterations:   0 | MFU (%): 41.7 |"
    )


def test_optional_fields_keep_megatrons_order_and_ours_come_last():
    skipped = dataclasses.replace(STEP, applied=False, values={"lm loss": 99.0})
    extras = {"num_zeros": 0, "params_norm": 7.0, "health": {"idle experts": 1}}
    last = dataclasses.replace(STEP, values={"z_loss": 0.0, "lm loss": 10.5}, **extras)
    line = line_of(skipped, skipped, last, train_iters=10 + 75_966, throughput=True)
    assert line.partition("(ms): 1234.6 |")[2] == (
        " throughput per GPU (TFLOP/s/GPU): 412.3 | learning rate: 3.000000E-04 | global batch size:   256 |"
        " lm loss: 1.050000E+01 | z_loss: 0.000000E+00 | loss scale: 1.0 | grad norm: 1.235 | num zeros: 0 |"
        " params norm: 7.000 | number of skipped iterations:   2 | number of nan iterations:   0 |"
        " tokens per second: 9000.0 | time left: 26h03m05s | MFU (%): 41.7 | idle experts: 1 |"
    )
    assert "lm loss" not in line_of(skipped)


def test_the_evaluation_block_is_megatrons():
    above, line, below = evaluation_block("iteration 1000", {"lm loss": 2.345678}).splitlines()
    assert (
        line
        == " validation loss at iteration 1000 | lm loss value: 2.345678E+00 | lm loss PPL: 1.044035E+01 | "
    )
    assert above == below and set(above) == {"-"}
    assert "PPL: 4.851652E+08" in evaluation_block("iteration 0", {"lm loss": 1e9})
    assert "PPL: NAN" in evaluation_block("iteration 0", {"lm loss": float("nan")})


def test_flops_of_mixtral():
    assert flops_per_token(TransformerConfig(**MIXTRAL), 4096, 32000) == 79_706_456_064


def test_flops_of_dense_mixed_and_shared_layers():
    def flops(**changes):
        return flops_per_token(TransformerConfig(**MIXTRAL | changes), 2048, 50000)

    gpt = {"num_query_groups": 32, "ffn_hidden_size": 4 * 4096, "gated_linear_unit": False}
    dense = flops(**gpt, num_moe_experts=None, moe_ffn_hidden_size=None)
    assert dense == 72 * 32 * 4096**2 + 6 * 32 * 2048 * 4096 + 6 * 4096 * 50000
    assert flops(moe_layer_freq=2, ffn_hidden_size=2 * 14336) == flops()
    assert (
        flops(moe_router_topk=1, moe_router_pre_softmax=True, moe_shared_expert_intermediate_size=14336)
        == flops()
    )


def test_logging_flags_are_checked_together():
    with pytest.raises(ConfigError) as error:
        logging_config("--log-interval", 0, "--timing-log-level", 3, "--wandb-project", "p")
    assert len(error.value.problems) == 3 and "--wandb-exp-name" in error.value.problems[2]
    with pytest.raises(ConfigError, match="add --wandb-project"):
        logging_config("--wandb-exp-name", "run")
    assert not logging_config("--wandb-project", "", "--wandb-exp-name", "run").wandb_project


def test_absent_packages_are_named_only_when_needed(monkeypatch):
    config = LoggingConfig(tensorboard_dir="events", wandb_project="p", wandb_exp_name="run")
    for package in ("tensorboard", "wandb"):
        monkeypatch.setitem(sys.modules, package, None)
    tensorboard, wandb = missing_packages(config)
    assert "pip install tensorboard" in tensorboard and "pip install wandb" in wandb
    assert not list(missing_packages(LoggingConfig()))
    ScalarWriters(LoggingConfig(), {}).write({"lm loss": 1.0}, 1, 8)


def test_tensorboard_gets_scalars_by_step_and_by_sample(tmp_path):
    pytest.importorskip("tensorboard")
    writers = ScalarWriters(logging_config("--tensorboard-dir", tmp_path), {"lr": 0.1})
    writers.write({"lm loss": 4.0, "z_loss": 0.5}, 1, 8)
    writers.write({"lm loss": 3.0}, 2, 16)
    writers.close()
    writers.close()
    assert read_events(tmp_path) == {
        "lm loss": [(1, 4.0), (2, 3.0)],
        "lm loss vs samples": [(8, 4.0), (16, 3.0)],
        "z_loss": [(1, 0.5)],
    }


@pytest.mark.parametrize("flag", OPTIONAL_SCALARS)
def test_each_switch_controls_its_own_scalars(flag, tmp_path):
    pytest.importorskip("tensorboard")
    names = set().union(*OPTIONAL_SCALARS.values())
    writers = ScalarWriters(logging_config("--tensorboard-dir", tmp_path, flag), {})
    writers.write(dict.fromkeys(names, 1.0), 1, 8)
    writers.close()
    assert read_events(tmp_path).keys() & names == {"loss-scale"} ^ OPTIONAL_SCALARS[flag]


def test_wandb_works_without_tensorboard(wandb, tmp_path):
    config = logging_config("--wandb-project", "p", "--wandb-exp-name", "run")
    writers = ScalarWriters(config, {"save": str(tmp_path), "lr": 0.1})
    run = wandb.run
    assert (run.offline, run.project, run.name, run.config["lr"]) == (True, "p", "run", 0.1)
    with mock.patch.object(run, "log", wraps=run.log) as log:
        writers.write({"lm loss": 4.0, "world-size": 2}, 3, 24)
    writers.close()
    log.assert_called_once_with({"lm loss": 4.0, "samples vs steps": 24}, step=3)
    [record] = (tmp_path / "wandb").glob("wandb/offline-run-*/*.wandb")
    assert b"samples vs steps" in record.read_bytes()


def test_writers_that_cannot_start_name_a_way_out(wandb, tmp_path):
    pytest.importorskip("tensorboard")
    (file := tmp_path / "file").touch()
    with pytest.raises(UserError, match="--tensorboard-dir"):
        ScalarWriters(LoggingConfig(tensorboard_dir=str(file)), {})
    config = LoggingConfig(wandb_project="p", wandb_exp_name="run")
    with pytest.raises(UserError, match="--wandb-save-dir"):
        ScalarWriters(config, {"save": str(file)})
    with (
        mock.patch.object(wandb, "init", side_effect=wandb.errors.UsageError("no key")),
        pytest.raises(UserError, match="WANDB_MODE=offline"),
    ):
        ScalarWriters(config, {"save": str(tmp_path)})
