"""A step that is not finite, or a spike, is named and never applied."""

import hashlib
import re

import torch
from staging import before, lines, rank, records, step

from megatron.core.optimizer import MegatronOptimizer
from megatron.training import _gpt, _loop, get_args
from support.trainer import pretrain, pretrain_each

GO_ON = "--no-check-for-nan-in-loss-and-grad"


def print_state_after_each_step():
    train_step = _loop.Trainer.train_step

    def printing(trainer, data):
        result, digest = train_step(trainer, data), hashlib.sha256(str(get_args().recent_grad_norms).encode())
        state = [x for shard in trainer.optimizer.state_dict()["state"].values() for x in shard.values()]
        for tensor in [*trainer.model[0].state_dict().values(), *state]:
            digest.update(tensor.float().numpy().tobytes())
        print("state", digest.hexdigest())
        return result

    _loop.Trainer.train_step = printing


def stage_nan_in_an_expert():
    def poison(optimizer, **_):
        if (rank(), step()) == (1, 3):
            layer = optimizer.model_chunks[0].module.module.decoder.layers[1]
            layer.mlp.experts.linear_fc2.weight.main_grad[0, 0, 0] = torch.nan

    before(MegatronOptimizer, "step", poison)
    print_state_after_each_step()


def test_a_nan_in_one_ranks_expert_is_named_and_changes_nothing(tiny_moe, tmp_path):
    flags = "--bf16 --expert-model-parallel-size 2 --moe-router-enable-expert-bias --skip-spikes-above 100"
    flags += " --moe-router-score-function sigmoid --metrics-file"
    commands = [
        (tiny_moe, flags, tmp_path / "a", "--log-interval 10"),
        (tiny_moe, flags, tmp_path / "b", GO_ON),
    ]
    stops, goes_on = pretrain_each(commands, ranks=2, prepare=stage_nan_in_an_expert, check=False)
    named = r"iteration 3 \(samples 8 to 11\).* in decoder\.layers\.1\.mlp\S*fc2\.weight \(rank 1\)"
    assert stops.status == 1 and len(re.findall(f"error on rank [01]: {named}", stops.output)) == 2
    assert re.match(named, records(tmp_path / "a")[1]["findings"][-1])
    assert goes_on.status == 0 and len(re.findall(f"warning: {named}", goes_on.output)) == 1
    assert goes_on.column("number of skipped iterations") == [0, 0, 1, 0]
    assert goes_on.column("number of nan iterations") == [0, 0, 1, 0]
    states = lines(goes_on, "state")
    for first, second, third, fourth in (states[:4], states[4:]):
        assert first != second == third != fourth
    skipped, applied = records(tmp_path / "b")[2:]
    assert skipped["applied"] is False and skipped["grad norm"] is None
    assert applied["applied"] is True and applied["grad norm"] is not None


def change_loss(change):
    loss = _gpt._loss

    def changed(*arguments):
        total, tokens, _ = loss(*arguments)
        total = change(total)
        return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}

    _gpt._loss = changed


def stage_infinite_loss_with_a_finite_gradient():
    change_loss(lambda loss: loss + (torch.inf if (rank(), step()) == (1, 2) else 0))
    print_state_after_each_step()


def test_an_infinite_loss_is_not_applied_even_if_its_gradient_is_finite(tiny_moe):
    run = pretrain(tiny_moe, GO_ON, ranks=2, prepare=stage_infinite_loss_with_a_finite_gradient)
    assert lines(run, "warning: iteration") == [
        "warning: iteration 2 (samples 4 to 7): step skipped, as the loss is not finite on rank 1."
    ]
    states = lines(run, "state")
    assert states[0] == states[1] != states[2]


def stage_spike():
    change_loss(lambda loss: loss * (1000 if (rank(), step()) == (1, 7) else 1))


def test_a_spike_is_skipped_on_request_also_straight_after_a_resume(tiny_moe, tmp_path):
    plain = tiny_moe, "--train-iters 8"
    rule = *plain, "--skip-spikes-above 10"
    resuming = *rule, "--exit-interval 6 --save", tmp_path, "--load", tmp_path
    off, whole, _, resumed = pretrain_each([plain, rule, resuming, resuming], ranks=2, prepare=stage_spike)
    assert not any(off.column("number of skipped iterations"))
    assert whole.column("number of skipped iterations") == [0] * 6 + [1, 0]
    [line] = lines(whole, "warning: iteration 7 (samples 24 to 27)")
    assert "spike" in line and lines(resumed, "warning: iteration") == [line]
    assert resumed.steps[-1]["lm loss"] == whole.steps[-1]["lm loss"] != off.steps[-1]["lm loss"]
    [skipped] = [record for record in records(tmp_path / "metrics.jsonl") if not record["applied"]]
    assert skipped["skipped samples"] == [24, 27]


def stage_lasting_rise():
    change_loss(lambda loss: loss * (1000 if step() > 6 else 1))


def test_a_lasting_rise_is_not_skipped_for_ever(tiny_moe):
    run = pretrain(tiny_moe, "--train-iters 16 --skip-spikes-above 10", prepare=stage_lasting_rise)
    assert run.column("number of skipped iterations") == [0] * 6 + [1] * 6 + [0] * 4
