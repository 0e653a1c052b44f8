"""Whole runs of the trainer."""

import re
import resource
import sys

import numpy as np
import pytest
import torch

from megatron.training._data import gpt_datasets
from support import checkpoints
from support.ranks import launch
from support.reference import cases, load_case, relative_error
from support.trainer import MOCK, MOE, TINY, call_no_link_slow, pretrain, pretrain_each, run_here, words


def train_from_reference(flags, weights, text):
    """Megatron's 0.19 call of `pretrain`, with the built-in model and step, on the reference's batches."""
    from megatron.core.enums import ModelType
    from megatron.training import _gpt, _loop, pretrain
    from megatron.training._monitor import totals

    rows, models, steps = text.flatten(0, 1).long(), [], []
    constant = {"loss_mask": torch.ones(rows.shape[1] - 1), "position_ids": torch.arange(rows.shape[1] - 1)}
    samples = [{"tokens": row[:-1], "labels": row[1:]} | constant for row in rows]
    train_step = _loop.Trainer.train_step

    def provider(pre_process, post_process, config):
        models.append(_gpt.model_provider(pre_process, post_process, None, config))
        models[0].load_state_dict(weights)
        return models[0]

    def recorded(trainer, data):
        rate, step = trainer.optimizer.param_groups[0]["lr"], train_step(trainer, data)
        means = totals.averages([step.totals])[0]
        balance = [value for (name, _), value in means.items() if name == "load_balancing_loss"]
        steps.append({"lr": rate, "lm_loss": float(means["lm loss", 0]), "grad_norm": step.grad_norm})
        steps[-1] |= {"load_balancing_loss": np.mean(balance)} if balance else {}
        return step

    _loop.Trainer.train_step = recorded
    sys.argv = ["train.py", *words(flags, "--no-bias-gelu-fusion --eval-iters 0")]
    pretrain(
        None, lambda sizes: (samples, None, None), ModelType.encoder_or_decoder, _gpt.forward_step, provider
    )
    return steps, models[0].state_dict()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", cases("training"))
def test_training_gives_megatrons_numbers(name, ranks):
    case, tensors = load_case("training", name)
    initial = load_case(*case["initial"].split("/"))[1]
    weights = {
        key.removeprefix("state."): value for key, value in initial.items() if key.startswith("state.")
    }
    steps, final = launch(ranks, train_from_reference, case["flags"], weights, tensors["text"])[0]
    tolerances = {"lr": 1e-9, "lm_loss": 1e-5, "load_balancing_loss": 1e-5, "grad_norm": 1e-4}
    for ours, theirs in zip(steps, case["steps"], strict=True):
        assert ours == {key: pytest.approx(value, rel=tolerances[key]) for key, value in theirs.items()}
    for key, expected in ((key[6:], value) for key, value in tensors.items() if key.startswith("final.")):
        expert = re.fullmatch(r"(.*)local_experts\.(\d+)\.(.*)", key)
        got = final[expert[1] + expert[3]][int(expert[2])] if expert else final[key]
        assert relative_error(got, expected) <= (1e-3 if key.endswith("linear_qkv.bias") else 1e-4), key


def disturb():
    """Unrelated draws before the model and between steps, and NaN in all fresh memory."""
    from megatron.training import _loop

    train_step = _loop.Trainer.train_step

    def drawing(trainer, data):
        torch.nn.Linear(8, 8)
        return train_step(trainer, data)

    torch.manual_seed(5)
    torch.nn.Linear(8, 8)
    _loop.Trainer.train_step = drawing
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()


def train_and_sample(flags, folder, disturbed):
    if disturbed:
        disturb()
    state = torch.get_rng_state()
    run = run_here(["pretrain", *words(flags, "--save", folder)])
    sample = run_here(["generate", "--load", str(folder), "--prompt", "3 4 5", "--ignore-eod"])
    assert run.status == sample.status == 0, run.output + sample.output
    assert disturbed or torch.equal(state, torch.get_rng_state())
    return run.column("lm loss"), sample.output.split("\n\n")[1], checkpoints.tensors(folder, 4)


def test_unrelated_draws_and_dirty_memory_change_nothing(corpus, tmp_path):
    flags = " ".join(
        [TINY, MOE, corpus, "--moe-input-jitter-eps 0.1 --dataloader-type cyclic --eval-iters 1"]
    )
    (clean,), (disturbed,) = (launch(1, train_and_sample, flags, tmp_path / str(d), d) for d in (False, True))
    assert clean[:2] == disturbed[:2] and len(clean[1].split()) == 3 + 64
    torch.testing.assert_close(disturbed[2], clean[2], rtol=0, atol=0)


def resident_growth(flags):
    """In kibibytes."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert run_here(["pretrain", *flags]).status == 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's heap is prepared")
def test_the_reserved_heap_takes_no_memory_even_where_torch_fills_empty_tensors():
    assert launch(1, resident_growth, words(TINY, MOCK, "--deterministic-mode"))[0] < 2**19


def test_the_log_has_megatrons_fields_and_a_short_start(corpus):
    flags = """--train-iters 40 --log-interval 20 --eval-interval 20 --eval-iters 2 --log-throughput
        --timing-log-level 1 --moe-grouped-gemm --use-flash-attn
        --rampup-batch-size 4 4 40 --global-batch-size 8
        --expert-model-parallel-size 2 --moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0"""
    run = pretrain(TINY, MOE, corpus, flags, ranks=2, prepare=call_no_link_slow)
    assert run.column("iteration") == [1, 20, 40]
    assert run.column("consumed samples") == [4, 10 * 4 + 10 * 8, 10 * 4 + 30 * 8]
    assert run.column("lm loss")[-1] < 0.75 * run.column("lm loss")[0]
    assert all(1 <= rounds <= 30 for rounds in run.column("sinkhorn_rounds"))
    assert {"throughput per GPU (TFLOP/s/GPU)", "tokens per second", "time left", "grad norm"} <= set(
        run.steps[0]
    )
    ends = [f"iteration 40 on {split} set" for split in ("validation", "test")]
    assert list(run.evaluations) == ["iteration 20", "iteration 40", *ends]
    assert re.search(r"\n    all-grads-sync \.+: \([\d.]+, [\d.]+\)\n", run.output)
    start = run.output[: run.output.index(" [20")]
    assert len(start.splitlines()) <= 22 and start.count("--moe-grouped-gemm") == 1
    layer = 4 * 32 + (32 * 96 + 96) + (32 * 32 + 32) + (4 * 32 + 4)
    dense, expert = 100 * 32 + 16 * 32 + 2 * 32 + 2 * layer, 2 * (32 * 32 + 32)
    assert f"{dense + 8 * expert:,} total, {dense + 4 * expert:,} active" in start


def test_half_precision_follows_fp32_and_fp16_backs_off_from_overflow(corpus):
    variants = ["", "--bf16", "--fp16 --loss-scale 128", "--fp16 --initial-loss-scale 1e7 --hysteresis 1"]
    fp32, bf16, fp16, dynamic = pretrain_each([(TINY, MOE, corpus, "--train-iters 12", v) for v in variants])
    for run in bf16, fp16:
        assert run.column("lm loss") == pytest.approx(fp32.column("lm loss"), rel=0.02)
        assert run.column("lm loss") != fp32.column("lm loss")
    skipped = dynamic.column("number of skipped iterations")
    assert skipped[0] == 1 and skipped[-1] == 0
    assert dynamic.column("loss scale")[-1] == pytest.approx(1e7 / 2 ** sum(skipped), abs=0.1)
    assert dynamic.column("learning rate")[0] == 1e-2


@pytest.mark.parametrize(
    "flags", ["--reset-attention-mask --reset-position-ids", "--dataloader-inter-document-masking"]
)
def test_a_masked_document_does_not_see_the_one_before(flags, write_corpus):
    corpus = write_corpus([[7, 8, 9, 10, 99]] * 100)
    (losses,) = launch(1, token_losses, words(TINY, MOE, corpus, flags))
    torch.testing.assert_close(losses[5:9], losses[:4])
    (unmasked,) = launch(1, token_losses, words(TINY, MOE, corpus, "--reset-position-ids"))
    assert not torch.allclose(unmasked[5:9], unmasked[:4], rtol=1e-5, atol=0)


def token_losses(argv):
    """Of a sample that begins with a whole document."""
    from megatron.training import _gpt, get_model, initialize
    from megatron.training._flags import validation

    initialize.start(validation.validate(validation.read(argv)))
    dataset = gpt_datasets.datasets([20, 0, 0])[0]
    sample = next(dataset[i] for i in range(len(dataset)) if dataset[i]["tokens"][0] == 7)
    model = get_model(_gpt.model_provider, wrap_with_ddp=False)[0].eval()
    return _gpt.forward_step(iter([torch.utils.data.default_collate([sample])]), model)[0][0].detach()


def test_an_id_beyond_the_vocabulary_is_named_under_tensor_parallelism(write_corpus):
    corpus = write_corpus([[1, 2, 300, 4] * 8] * 20)
    run = pretrain(TINY, corpus, "--tensor-model-parallel-size 2", ranks=2, check=False)
    assert run.status and re.search(
        r"corpus holds token id 300 in document .*, outside .* of 100", run.output
    )


def test_too_little_data_is_found_before_the_first_step(write_corpus):
    first, second = (write_corpus([range(50)] * 10, name).split()[-1] for name in "ab")
    blend = write_corpus([range(50)] * 10), f"--data-path {first} {second} --train-iters 50"
    short, cyclic = pretrain_each([(TINY, *blend), (TINY, *blend, "--dataloader-type cyclic")], check=False)
    assert short.status and "needs 200 training samples" in short.output and not short.steps
    assert not cyclic.status and len(cyclic.steps) == 50


def each_rank_its_own(command_lines):
    return run_here(["pretrain", *command_lines[torch.distributed.get_rank()]])


def test_ranks_that_disagree_on_flags_or_data_find_out_at_the_start(write_corpus):
    one, same, other = (
        write_corpus([range(n, n + 50)] * 40, f"{name}/data")
        for name, n in zip("abc", (0, 0, 1), strict=True)
    )
    edited = write_corpus([range(50)] * 39 + [[7, *range(1, 50)]], "d/data")
    for second, message in [
        (words(TINY, edited), "the train data is 99 samples with checksum"),
        (words(TINY, one, "--lr 0.5"), "--lr is 0.01 on rank 0 and 0.5 on rank 1"),
        (words(TINY, other), "the train data is 99 samples with checksum"),
        (words(TINY, same), None),
    ]:
        for run in launch(2, each_rank_its_own, [words(TINY, one), second]):
            assert (run.status and message in run.output and not run.steps) if message else run.status == 0


def test_scalars_reach_tensorboard_for_every_step(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = "--log-interval 1 --moe-per-layer-logging --eval-iters 1 --log-progress --tensorboard-dir"
    each = pretrain(TINY, MOE, corpus, "--log-interval 1")
    run = pretrain(TINY, MOE, corpus, flags, tmp_path / "events", "--log-interval 3 --save", tmp_path / "run")
    assert run.column("lm loss")[1] == pytest.approx(np.mean(each.column("lm loss")[:3]))
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [event.value for event in events.Scalars("lm loss")] == pytest.approx(each.column("lm loss"))
    assert {"moe/load_balancing_loss_layer_1", "lm loss validation"} <= set(events.Tags()["scalars"])
    assert "Saved checkpoint\tIteration: 4" in (tmp_path / "run/progress.txt").read_text()


def generate_each(folder, variants):
    return [
        run_here(["generate", "--load", str(folder), "--max-new-tokens", "6", *flags]) for flags in variants
    ]


def test_a_trained_model_continues_its_text_repeatably(write_corpus, tmp_path):
    corpus = write_corpus([[*range(10, 30), 99]] * 100)
    flags = "--train-iters 60 --hidden-dropout 0 --pipeline-model-parallel-size 2 --bf16 --save"
    pretrain(TINY, MOE, corpus, flags, tmp_path / "run", ranks=2)
    hot = ["--temperature", "9", "--seed"]
    variants = [["--prompt", "12 13", "--temperature", "0"], ["--prompt", "27 28", "--top-k", "1"]]
    variants += [[*hot, "1"], [*hot, "1"], [*hot, "2"], ["--prompt", "words"], ["--ckpt-step", "3"]]
    (runs,) = launch(1, generate_each, tmp_path / "run", variants)
    greedy, ending, first, again, other = (run.output.split("\n\n")[1] for run in runs[:5])
    assert (greedy, ending) == ("12 13 14 15 16 17 18 19", "27 28 29 99")
    assert first == again != other
    assert re.search(r"top-2 of 4.*\n6 tokens in .* ms per token", runs[0].output, re.DOTALL)
    assert runs[5].status and "whole numbers" in runs[5].output
    assert runs[6].status and "holds 60" in runs[6].output
