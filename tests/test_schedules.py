"""Learning-rate, weight-decay and batch-size schedules."""

import json
import random
from types import SimpleNamespace

import pytest

from megatron.core import num_microbatches_calculator as calculator
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._step.batch_schedule import BatchSchedule
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from support.reference import REFERENCE

SETTINGS = {
    "init_lr": 0.0,
    "max_lr": 1.0,
    "min_lr": 0.2,
    "lr_warmup_steps": 10,
    "lr_decay_steps": 110,
    "lr_decay_style": "linear",
    "start_wd": 0.1,
    "end_wd": 0.1,
    "wd_incr_steps": 110,
    "wd_incr_style": "constant",
}


def reference(name):
    cases = json.loads((REFERENCE / f"schedules/{name}.json").read_text())
    assert cases
    return cases


def scheduler(groups=None, **changes):
    return OptimizerParamScheduler(SimpleNamespace(param_groups=groups or [{}]), **SETTINGS | changes)


def saved_at_60(**changes):
    original = scheduler(**changes)
    original.step(60)
    return json.loads(json.dumps(original.state_dict()))


@pytest.fixture(autouse=True)
def _no_calculator():
    calculator.destroy_num_microbatches_calculator()
    yield
    calculator.destroy_num_microbatches_calculator()


def test_learning_rate_and_weight_decay_equal_megatrons():
    for case in reference("lr_wd"):
        group = {}
        schedule = scheduler([group], **case["args"])
        for row in case["rows"]:
            got = [schedule.num_steps, group["lr"], group["weight_decay"]]
            assert got == pytest.approx(row, rel=1e-9, abs=0), case["args"]
            schedule.step(increment=case["increment"])


def test_groups_have_their_own_bounds_and_factors():
    groups = [{}, {"max_lr": 4.0, "min_lr": 2.0}, {"lr_mult": 0.5, "wd_mult": 0.0}]
    scheduler(groups).step(60)
    assert [group["lr"] for group in groups] == pytest.approx([0.6, 3.0, 0.3])
    assert [group["weight_decay"] for group in groups] == [0.1, 0.1, 0.0]


def test_loading_sets_the_position_rather_than_adding_to_it():
    resumed = scheduler(use_checkpoint_opt_param_scheduler=False)
    resumed.step(7)
    for _ in range(2):
        resumed.load_state_dict(saved_at_60())
    assert (resumed.num_steps, resumed.optimizer.param_groups[0]["lr"]) == (60, pytest.approx(0.6))


@pytest.mark.parametrize(
    ("switch", "lr"), [("use_checkpoint_opt_param_scheduler", 0.6), ("override_opt_param_scheduler", 1.1)]
)
def test_a_switch_settles_whose_schedule_wins(switch, lr):
    resumed = scheduler(max_lr=2.0, **{"use_checkpoint_opt_param_scheduler": False, switch: True})
    resumed.load_state_dict(saved_at_60())
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(lr)


def test_a_disagreement_names_every_field_and_changes_nothing():
    resumed = scheduler(max_lr=2.0, lr_decay_style="cosine", use_checkpoint_opt_param_scheduler=False)
    before = resumed.state_dict()
    with pytest.raises(ConfigError) as error:
        resumed.load_state_dict(saved_at_60())
    for part in [
        "max_lr (--lr) is 2.0 now and 1.0 in",
        "is cosine now and linear in",
        "--override-opt_param-scheduler",
        "--use-checkpoint-opt_param-scheduler",
    ]:
        assert part in str(error.value)
    assert "min_lr" not in str(error.value) and resumed.state_dict() == before


def test_settings_that_megatron_does_not_save_are_kept():
    wsd = {"lr_decay_style": "WSD", "wsd_decay_steps": 100, "lr_wsd_decay_style": "linear"}
    state = saved_at_60(**wsd)
    del state["init_lr"], state["wsd_decay_steps"], state["lr_wsd_decay_style"]
    resumed = scheduler(**wsd, use_checkpoint_opt_param_scheduler=False)
    resumed.load_state_dict(state)
    assert resumed.get_lr({}) == pytest.approx(0.6)
    with pytest.raises(ConfigError, match="--lr-wsd-decay-iters"):
        scheduler().load_state_dict(state)


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({"min_lr": 2.0}, "--min-lr"),
        ({"max_lr": None}, "--lr"),
        ({"max_lr": float("nan")}, "--lr"),
        ({"lr_warmup_steps": 110}, "--lr-warmup-iters"),
        ({"lr_decay_style": "step"}, "--lr-decay-style"),
        ({"lr_decay_style": "WSD"}, "--lr-wsd-decay-iters"),
        ({"end_wd": 0.2}, "--weight-decay-incr-style"),
    ],
)
def test_impossible_learning_rate_schedules_are_refused(changes, flag):
    with pytest.raises(ConfigError, match=flag):
        scheduler(**changes)


@pytest.mark.parametrize("name", ["microbatches", "rampup"])
def test_batch_sizes_equal_megatrons(name):
    for case in reference(name):
        calculator.init_num_microbatches_calculator(rank=0, **case["args"])
        schedule = BatchSchedule(**case["args"])
        for iteration, (consumed, *expected) in enumerate(case["rows"]):
            calculator.update_num_microbatches(consumed, consistency_check=True)
            assert expected == [
                calculator.get_current_global_batch_size(),
                calculator.get_current_running_global_batch_size(),
                calculator.get_num_microbatches(),
            ]
            assert schedule.samples_for(iteration) == consumed
            assert schedule.iterations_for(consumed) == iteration
        assert schedule.final == case["rows"][-1][2]
        calculator.destroy_num_microbatches_calculator()


def test_ramp_up_equals_the_formula_applied_step_by_step():
    draw = random.Random(0)
    for _ in range(200):
        first, increment, count = draw.randint(2, 9), draw.randint(1, 9), draw.randint(1, 15)
        samples, target = draw.choice([draw.randint(1, 20), draw.randint(1, 400)]), first + count * increment
        schedule = BatchSchedule(
            1, 2, target, [first, increment, samples], decrease_batch_size_if_needed=True
        )
        sizes = [first + increment * int(at / (samples / count)) for at in range(samples + 1)]
        assert [schedule.nominal(at) for at in range(samples + 2)] == [*sizes, target]
        consumed = 0
        for iteration in range(60):
            size = (sizes[consumed] if consumed <= samples else target) // 2 * 2
            assert schedule.samples_for(iteration) == consumed
            assert (
                schedule.iterations_for(consumed) == schedule.iterations_for(consumed + size - 1) == iteration
            )
            assert schedule.samples_for(60 - iteration, consumed) == schedule.samples_for(60)
            assert schedule.iterations_for(schedule.samples_for(60), consumed) == 60 - iteration
            assert schedule.iterations_for(0, consumed) == 0
            consumed += size


def test_long_runs_are_counted_without_walking_them():
    schedule = BatchSchedule(1, 8, step_batch_size_schedule="4t:16, 0:8", seq_length=4)
    assert schedule.samples_for(10**15) == 10**12 + 16 * (10**15 - 10**12 // 8)
    assert schedule.iterations_for(10**12 + 33) == 10**12 // 8 + 2


def test_token_thresholds_round_down_to_samples():
    schedule = BatchSchedule(1, 1, step_batch_size_schedule="0:1 10K:2", seq_length=128)
    assert [schedule.nominal(77), schedule.nominal(78)] == [1, 2]


def test_degenerate_batch_schedules_are_constant():
    assert BatchSchedule(2, 3).running(0) == 6
    assert BatchSchedule(2, 1, 8, [8, 2, 100]).running(0) == BatchSchedule(2, 1, 8, [2, 2, 0]).running(0) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batch_size": 10}, "--global-batch-size 10: .*--micro-batch-size 2 .* use 8 or 12"),
        ({"global_batch_size": 3, "decrease_batch_size_if_needed": True}, "for 3 use 4"),
        ({"global_batch_size": 0}, "at least 1"),
        ({"global_batch_size": 12, "rampup_batch_size": [4, 2, 99]}, "6 use 4 or 8; for 10 use 8 or 12"),
        ({"global_batch_size": 16, "rampup_batch_size": [4, 8, 99]}, "--global-batch-size 12 or 20"),
        ({"global_batch_size": 4, "rampup_batch_size": [8, 4, 99]}, "start at 4 or less"),
        ({"global_batch_size": 8, "rampup_batch_size": [4, 0, 99]}, "increment above 0"),
        ({"global_batch_size": 8, "rampup_batch_size": [4, 4, -1]}, "sample count"),
        ({"global_batch_size": 8, "rampup_batch_size": [4, 4]}, "sample count"),
        ({"global_batch_size": 4 * 10**9, "rampup_batch_size": [4, 4, 99]}, "at most 100000"),
        ({"step_batch_size_schedule": "0:4 1T:6"}, "for 6 use 4 or 8"),
        ({"step_batch_size_schedule": "0:0"}, "for 0 use 4"),
        ({"step_batch_size_schedule": "0:4 1G:8"}, "1G:8 is not THRESHOLD:SIZE"),
        ({"step_batch_size_schedule": "5:4"}, "threshold 0"),
        ({"step_batch_size_schedule": ""}, "threshold 0"),
        ({"step_batch_size_schedule": "0:4 7:8", "seq_length": 8}, "two thresholds"),
        ({"step_batch_size_schedule": "0:4", "global_batch_size": 4}, "remove it or --global-batch-size"),
    ],
)
def test_impossible_batch_schedules_are_refused_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        BatchSchedule(2, 2, **settings)


def test_the_calculator_says_when_it_is_missing_or_exists():
    with pytest.raises(UserError, match="init_num_microbatches_calculator"):
        calculator.get_num_microbatches()
    calculator.init_num_microbatches_calculator(0, None, 8, 2, 1)
    with pytest.raises(UserError, match="destroy_num_microbatches_calculator"):
        calculator.init_num_microbatches_calculator(0, None, 8, 2, 1)
