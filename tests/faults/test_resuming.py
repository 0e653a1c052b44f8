"""A resume knows what it continues, and what was typed is never dropped."""

import json
import os
import random
from functools import partial

import pytest
import torch
from small_runs import LLAMA, QUIET, flip_a_bit, write_tokens

from megatron.core._base.options import options
from megatron.core._base.roles import Role
from megatron.training._flags.args import FLAG_GROUPS
from support.checkpoints import iterations, tensors
from support.token_files import print_samples
from support.trainer import MOE, jobs, pretrain, pretrain_each

EVALUATE = "--skip-train --eval-iters 2"


def test_a_typed_flag_wins_over_the_checkpoint_or_is_refused(run, tmp_path):
    base, load = ("pretrain", run, LLAMA), ("--use-checkpoint-args --load", tmp_path)
    without_positions = run.replace("--max-position-embeddings 16", "")
    _, refused, tuned, longer, longer_too = jobs(
        (*base, "--moe-router-topk 3 --exit-interval 2 --save", tmp_path),
        (*base, *load, "--moe-router-topk 2"),
        (*base, *load, "--moe-router-topk 2 --finetune"),
        (*base, *load, "--finetune --seq-length 32 --max-position-embeddings 32"),
        ("pretrain", without_positions, *load, "--finetune --seq-length 32"),
    )
    assert refused.status and "(moe_router_topk) is 2 now and 3" in refused.output
    assert "top-2 of 4" in tuned.output and "top-3 of 4" in longer.output
    assert len(longer.steps) == 4 and longer_too.column("lm loss") == longer.column("lm loss")


def test_what_was_not_typed_comes_from_the_checkpoint_and_changes_are_printed(run, tmp_path):
    typed = "--hidden-dropout 0.3 --moe-z-loss-coeff 0.1 --adam-beta2 0.9 --seed 5"
    bare = run.replace("--global-batch-size 4", "").replace("--moe-aux-loss-coeff 0.01", "")
    whole, _ = pretrain_each([(run, typed), (run, typed, "--exit-interval 2 --save", tmp_path)])
    resumed, changed = pretrain_each(
        [
            (bare, "--micro-batch-size 1 --load", tmp_path),
            (bare, "--hidden-dropout 0.2 --moe-aux-loss-coeff 0.5 --load", tmp_path),
        ]
    )
    (wider,) = pretrain_each([(bare, "--micro-batch-size 2 --load", tmp_path)], ranks=2)
    assert wider.column("lm loss") == pytest.approx(whole.column("lm loss")[2:], rel=1e-5)
    assert resumed.column("global batch size") == [4, 4] and "--hidden-dropout 0.3" in resumed.output
    assert "(hidden_dropout) is 0.2 now and 0.3" in changed.output
    assert "(moe_aux_loss_coeff) is 0.5 now and 0.01" in changed.output


def test_a_new_run_balances_unless_it_says_otherwise(run, tmp_path):
    bare = run.replace(MOE, "--num-experts 4")
    default, typed, off, _, resumed, none = pretrain_each(
        [
            (bare,),
            (run,),
            (bare, "--moe-aux-loss-coeff 0"),
            (bare, "--moe-aux-loss-coeff 0 --exit-interval 2 --save", tmp_path),
            (bare, "--load", tmp_path),
            (bare, "--moe-router-load-balancing-type none"),
        ]
    )
    assert "--moe-aux-loss-coeff is 0.01" in default.output
    assert default.column("lm loss") == typed.column("lm loss") != off.column("lm loss")
    assert resumed.column("lm loss") == off.column("lm loss")[2:] == none.column("lm loss")[2:]


def test_data_is_known_by_content_and_not_by_path(run, tmp_path):
    first, second = write_tokens(tmp_path / "first"), write_tokens(tmp_path / "second", seed=1)
    listed, save = tmp_path / "blend.txt", ("--save", tmp_path / "run")
    listed.write_text(f"1 {first} 1 {second}")
    base = "pretrain", run.partition("--data-path")[0], "--data-args-path", listed
    whole, _, _, moved, _, reweighted, _, rewritten, finished, allowed = jobs(
        base,
        (*base, *save, "--exit-interval 2"),
        partial(move_data, tmp_path),
        (*base, *save),
        partial(listed.write_text, f"3 {tmp_path}/moved 1 {second}"),
        (*base, "--ckpt-step 2 --load", tmp_path / "run"),
        partial(rewrite_data, tmp_path),
        (*base, "--ckpt-step 2 --load", tmp_path / "run"),
        (*base, *save),
        (*base, "--allow-resume-changes --ckpt-step 2 --load", tmp_path / "run"),
    )
    assert moved.column("lm loss") == whole.column("lm loss")[2:]
    for refused in reweighted, rewritten, finished:
        assert (
            refused.status
            and "other content" in refused.output
            and "--allow-resume-changes" in refused.output
        )
    assert allowed.column("iteration") == [3, 4]


def move_data(folder):
    for suffix in ".bin", ".idx":
        (folder / f"first{suffix}").rename(folder / f"moved{suffix}")
    (folder / "blend.txt").write_text(f"1 {folder}/moved 1 {folder}/second")


def rewrite_data(folder):
    write_tokens(folder / "moved", seed=2)
    (folder / "blend.txt").write_text(f"1 {folder}/moved 1 {folder}/second")


def test_a_run_that_is_made_longer_finishes_its_epoch_first(run, tmp_path):
    flags = (
        run,
        "--lr-decay-style constant --override-opt_param-scheduler --load",
        tmp_path,
        "--save",
        tmp_path,
    )
    commands = [
        (*flags, "--train-iters 25"),
        (*flags, "--train-iters 70 --exit-interval 30"),
        (*flags, "--train-iters 70"),
    ]
    output = "".join(part.output for part in pretrain_each(commands, prepare=print_samples))
    seen = [line for line in output.splitlines() if line.startswith("sample [")]
    in_an_epoch = (80 * 40 - 1) // 16
    assert len(seen) == 280 and len(set(seen[:in_an_epoch])) == in_an_epoch


def test_so_does_a_small_member_of_a_blend(run, tmp_path):
    large, small = write_tokens(tmp_path / "large", documents=900), write_tokens(tmp_path / "small", 1, 8)
    flags = (
        run,
        "--split 1 --data-path 0.96",
        large,
        "0.04",
        small,
        "--global-batch-size 40 --micro-batch-size 40",
    )
    flags += ("--override-opt_param-scheduler --save", tmp_path / "run")
    commands = [
        (*flags, "--train-iters 10 --exit-interval 8"),
        (*flags, "--train-iters 30 --exit-interval 11"),
    ]
    output = "".join(part.output for part in pretrain_each(commands, prepare=print_samples))
    seen = [line for line in output.splitlines() if line.startswith("sample [")]
    assert len(set(seen)) == len(seen) == 440 and "keep the order" in output


def test_a_command_that_went_back_restarts_after_its_step_is_pruned(run, tmp_path):
    back = (
        run,
        "--ckpt-step 1 --keep-last-checkpoints 1 --exit-interval 3 --load",
        tmp_path,
        "--save",
        tmp_path,
    )
    *_, restarted = pretrain_each(
        [(run, "--hidden-dropout 0 --save-interval 1 --save", tmp_path), back, back]
    )
    assert restarted.column("iteration") == [4]


def test_a_typed_tokenizer_flag_keeps_the_checkpoints_type(run, tmp_path):
    bare = run.replace("--tokenizer-type NullTokenizer --vocab-size 100", "--vocab-size 103")
    _, grown = pretrain_each(
        [(run, "--save", tmp_path), (bare, "--use-checkpoint-args --finetune --load", tmp_path)]
    )
    assert "3 tokens are new" in grown.output


def test_one_switch_starts_a_long_context_phase(run, tmp_path):
    base, change = (run, LLAMA, "--load", tmp_path), "--rotary-base 500000"
    _, refused, allowed, same = pretrain_each(
        [
            (run, LLAMA, "--exit-interval 2 --save", tmp_path),
            (*base, change),
            (*base, change, "--allow-resume-changes"),
            base,
        ],
        check=False,
    )
    assert refused.status and "--allow-resume-changes" in refused.output
    assert (
        allowed.column("consumed samples") == [12, 16] and "(rotary_base) is 500000.0 now" in allowed.output
    )
    # The moments are kept.
    assert allowed.column("lm loss") == pytest.approx(same.column("lm loss"), abs=1e-3)


def test_fine_tuning_adds_tokens_near_the_mean(run, tmp_path):
    flags = run, "--untie-embeddings-and-output-weights --make-vocab-size-divisible-by 8"
    pretrain(*flags, "--save", tmp_path / "old")
    grown = *flags, "--vocab-size 103 --tensor-model-parallel-size 2 --load", tmp_path / "old"
    tuning = *grown, "--finetune --lr 0 --save", tmp_path / "new"
    refused, _ = pretrain_each([grown, tuning], ranks=2, check=False)
    assert refused.status and "103 tokens now and 100" in refused.output
    old, new = tensors(tmp_path / "old", 4), tensors(tmp_path / "new", 4)
    for key in "embedding.word_embeddings.weight", "output_layer.weight":
        assert torch.equal(new[key][:100], old[key])
        torch.testing.assert_close(new[key][100:], old[key].mean(0).expand(3, -1))


def test_fine_tuning_drops_or_adds_a_prediction_head(run, tmp_path):
    head, tune = "--mtp-num-layers 1", "--finetune --load"
    _, _, kept, dropped, without, added = pretrain_each(
        [
            (run, LLAMA, head, "--save", tmp_path / "with"),
            (run, LLAMA, "--save", tmp_path / "without"),
            (run, LLAMA, head, tune, tmp_path / "with"),
            (run, LLAMA, tune, tmp_path / "with"),
            (run, LLAMA, tune, tmp_path / "without"),
            (run, LLAMA, head, tune, tmp_path / "without"),
        ]
    )
    assert dropped.steps[0]["lm loss"] == kept.steps[0]["lm loss"] and "mtp_1 loss" not in dropped.steps[0]
    assert added.steps[0]["lm loss"] == without.steps[0]["lm loss"] and "mtp_1 loss" in added.steps[0]


def test_upcycling_takes_the_published_flags(run, tmp_path):
    dense = run.partition("--data-path")[0].replace(MOE, ""), QUIET, LLAMA, "--mock-data --train-iters 150"
    tune = *dense, "--train-iters 1 --finetune --load", tmp_path
    routers = [
        "--moe-router-pre-softmax",
        "--moe-router-pre-softmax --moe-upcycling-granularity 2 --moe-router-topk 4",
        "--moe-router-pre-softmax --moe-router-topk 1 --moe-expert-capacity-factor 8",
        "--moe-router-load-balancing-type sinkhorn --moe-router-topk 1",
    ]
    upcycled = [(*tune, "--moe-use-upcycling --num-experts 8", router) for router in routers]
    trained, same, *others = pretrain_each([(*dense, "--save", tmp_path), tune, *upcycled])
    loss = same.steps[0]["lm loss"]
    assert loss < trained.steps[0]["lm loss"] - 2 and "width 16" in others[1].output
    assert [other.steps[0]["lm loss"] for other in others] == pytest.approx([loss] * 4, abs=0.02)


def test_only_evaluating_never_takes_random_or_stand_in_weights(run, tmp_path):
    base, root = ("pretrain", run), tmp_path / "run"
    _, named, own, nothing, _, *refused, resumed = jobs(
        (*base, "--save-interval 2 --save", root),
        (*base, EVALUATE, "--load", root),
        (*base, EVALUATE, "--save", root),
        (*base, EVALUATE),
        partial(flip_a_bit, root, 4),
        (*base, EVALUATE, "--load", root),
        (*base, "--pretrained-checkpoint", root),
        (*base, "--finetune --load", root),
        ("convert --load-dir", root, "--save-dir", tmp_path / "converted"),
        ("generate --load", root),
        (*base, "--load", root),
    )
    assert (
        own.evaluations == named.evaluations != {} and nothing.status and "random weights" in nothing.output
    )
    assert all(job.status and "--ckpt-step 2" in job.output for job in refused)
    assert resumed.column("iteration") == [3, 4]


def test_going_back_moves_the_later_checkpoints_aside(run, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    root, board = tmp_path / "run", tmp_path / "board"
    base = run, "--train-iters 8 --save-interval 2 --tensorboard-dir", board, "--load", root, "--save", root
    pretrain(*base)
    before = tensors(root, 8)
    again = (
        "--ckpt-step 2 --lr 1e-3 --override-opt_param-scheduler --keep-last-checkpoints 2 --exit-interval 6"
    )
    back = pretrain(*base, again)
    assert "iterations 4, 6, 8 are moved to" in back.output
    assert iterations(root) == [4, 6] and iterations(root / "abandoned-1") == [4, 6, 8]
    torch.testing.assert_close(tensors(root / "abandoned-1", 8), before, rtol=0, atol=0)
    curve = accumulator.EventAccumulator(str(board)).Reload().Scalars("lm loss")
    assert [point.step for point in curve] == [1, 2, 3, 4, 5, 6]


def test_the_multiples_of_the_retain_interval_stay(run, tmp_path):
    pretrain(run, "--train-iters 11 --save-interval 2 --save-retain-interval 4 --save", tmp_path)
    assert iterations(tmp_path) == [4, 8, 11]


def damage_line_two(path):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([lines[0], b"\0" * 30 + b"\n", *lines[2:]]))


def test_no_metrics_are_lost(run, tmp_path):
    notes, shared, root = tmp_path / "notes.txt", tmp_path / "all.jsonl", tmp_path / "run"
    notes.write_text("mine")
    *_, foreign = jobs(
        ("pretrain", run, "--exit-interval 3 --save", root),
        partial(damage_line_two, root / "metrics.jsonl"),
        ("pretrain", run, "--save", root),
        *(("pretrain", run, f"--train-iters {steps} --metrics-file", shared) for steps in (1, 2, 3)),
        ("pretrain", run, "--metrics-file", notes),
    )
    assert [json.loads(line)["iteration"] for line in (root / "metrics.jsonl").open()] == [1, 3, 4]
    copies = [tmp_path / name for name in ("all.jsonl.1", "all.jsonl.2", "all.jsonl")]
    assert [len(path.read_text().splitlines()) for path in copies] == [1, 2, 3]
    assert foreign.status and notes.read_text() == "mine"


def fill_the_boards_disk():
    from tensorboard.summary.writer.record_writer import RecordWriter

    def write(self, data, write=RecordWriter.write):
        if b"lm loss" in data:
            raise OSError(28, "No space left on device")
        write(self, data)

    RecordWriter.write = write


def hide_the_libraries_from_rank_0():
    from megatron.training._monitor import writers

    if os.environ["RANK"] == "0":
        writers.find_spec = lambda _: None


def test_tensorboard_never_ends_a_run(run, tmp_path):
    pytest.importorskip("tensorboard")
    full = pretrain(run, "--train-iters 9 --tensorboard-dir", tmp_path, prepare=fill_the_boards_disk)
    assert len(full.steps) == 9 and "cannot write to tensorboard" in full.output
    assert pretrain(run, "--tensorboard-dir", tmp_path, ranks=2, prepare=hide_the_libraries_from_rank_0).steps


def test_a_sinkhorn_model_evaluates_with_its_offsets(run, tmp_path):
    sinkhorn = "--moe-router-load-balancing-type sinkhorn"
    base, root = ("pretrain", run.replace(MOE, "--num-experts 4"), LLAMA), tmp_path / "run"
    _, refused, adopted, typed, exported = jobs(
        (*base, sinkhorn, "--save", root),
        (*base, EVALUATE, "--load", root),
        (*base, EVALUATE, "--use-checkpoint-args --load", root),
        (*base, EVALUATE, sinkhorn, "--load", root),
        ("convert --saver hf --load-dir", root, "--save-dir", tmp_path / "hf"),
    )
    assert refused.status and "--moe-router-load-balancing-type" in refused.output
    assert adopted.evaluations == typed.evaluations != {}
    assert tensors(root, 4)["decoder.layers.0.mlp.router.sinkhorn_offsets"].abs().min() > 0
    assert exported.status == 0 and "verified" in exported.output and "trust_remote_code" in exported.output


def other_values(field, declared, value, folder):
    """The words of a flag with another value than `value`, or None if there is none to make up."""
    flag = declared.flags[0]
    if flag == "--fp16":  # From the usual scale, these few steps would all overflow.
        return [flag, "--initial-loss-scale", "1024"]
    if flag == "--hang-timeout-seconds":  # A short one would end a job on a busy machine.
        return [flag, "600"]
    if isinstance(field.default, bool):
        return [flag]
    if others := [choice for choice in declared.choices if choice != value]:
        return [flag, str(others[0])]
    if declared.parse or not ("int" in str(field.type) or "float" in str(field.type)):
        return [flag, str(folder / field.name)] if field.name in ("metrics_file", "data_cache_path") else None
    if "int" in str(field.type):
        return [flag, str(2 * value if value else 2)]
    return [flag, str(value / 2 if value else 0.25)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.more) for seed in (1, 2, 3))])
def test_one_changed_flag_is_harmless_printed_or_refused_as_its_role_says(run, tmp_path, seed):
    base, root = ("pretrain", run, LLAMA, "--train-iters 6"), tmp_path / "run"
    whole, _ = jobs(base, (*base, "--exit-interval 3 --save", root))
    saved = json.loads((root / "iter_0000003/common.json").read_text())["state"]["args"]
    lottery, changes = random.Random(seed), []
    for field, declared in lottery.sample(options(*FLAG_GROUPS), 90):
        if field.name == "log_interval":  # The losses are read from the log.
            continue
        if declared.role is not Role.START and (
            change := other_values(field, declared, saved[field.name], tmp_path)
        ):
            changes.append((declared, change))
    resumed = jobs(
        *((*base, "--load", root, *change) for _, change in changes), prepare=partial(os.chdir, tmp_path)
    )
    expected, outcomes = whole.column("lm loss")[3:], set()
    for (declared, change), job in zip(changes, resumed, strict=True):
        losses, is_named = job.column("lm loss"), declared.flags[0] in job.output
        is_harmless = not job.status and losses == pytest.approx(expected[: len(losses)], rel=1e-5)
        outcomes.add("refused" if job.status else "harmless" if is_harmless else "printed")
        if job.status:
            assert is_named or declared.role in (Role.SPELLING, Role.TOKENIZER, Role.LAYOUT), (
                change,
                job.output,
            )
        elif declared.role is Role.PRECISION:
            assert losses == pytest.approx(expected, rel=1e-2), change
        elif declared.role in (Role.OBJECTIVE, Role.DATA_ORDER, Role.LENGTH) or declared.inherited:
            assert is_harmless or is_named, (change, job.output)
        elif change[0] == "--micro-batch-size":  # The balancing loss is taken over one.
            assert is_named
        else:
            assert is_harmless, change
    assert outcomes == {"refused", "harmless", "printed"}
