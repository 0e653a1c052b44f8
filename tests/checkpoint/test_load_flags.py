"""The load flags and bad input, through the trainer."""

import shutil
import sys

import pytest
from saved_runs import curve, write_corpus

from megatron.core.dist_checkpointing import _checksums
from megatron.training.arguments import parse_args, validate_args
from support.checkpoints import folder, iterations
from support.trainer import MOE, pretrain_each, run_here, words

MODEL = f"{MOE} --hidden-dropout 0 --attention-dropout 0 --eval-iters 1 --train-iters 4"
AT_THE_END = "iteration 4 on test set"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """The flags, folder and log of a run that saved iterations 2 and 4."""
    root = tmp_path_factory.mktemp("trained")
    return f"{tiny} {MODEL}", root, pretrain_each([(tiny, MODEL, "--save-interval 2 --save", root)])[0]


def run_all(base, **commands):
    runs = pretrain_each([(base, *flags) for flags in commands.values()], check=False)
    return dict(zip(commands, runs, strict=True))


def assert_refused(run, *messages):
    assert run.status and not run.steps and all(message in run.output for message in messages), run.output


def snapshot(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_what_each_flag_loads(trained, tmp_path):
    base, root, whole = trained
    middle, release = ("--load", root, "--ckpt-step 2"), tmp_path / "imported"
    shutil.copytree(folder(root, 4), release / "release")
    (release / "latest_checkpointed_iteration.txt").write_text("release")
    runs = run_all(
        base,
        step=(*middle, "--log-startup-details", "--ckpt-format torch --dist-ckpt-strictness log_all"),
        no_optim=(*middle, "--no-load-optim"),
        override=(*middle, "--lr 0.02 --override-opt_param-scheduler"),
        keep=(*middle, "--lr 0.02 --use-checkpoint-opt_param-scheduler"),
        neither=(*middle, "--lr 0.02"),
        evaluate=("--load", root, "--skip-train"),
        frozen=("--load", root, "--finetune --lr 0"),
        finetune=("--load", root, "--finetune"),
        pretrained=("--pretrained-checkpoint", root, "--load", tmp_path / "a", "--save", tmp_path / "a"),
        pretrained_step=("--pretrained-checkpoint", root, "--ckpt-step 2 --skip-train --load", tmp_path),
        evaluate_step=(*middle, "--skip-train"),
        release=("--load", release),
    )
    assert_refused(runs.pop("neither"), "is 0.02 now and 0.01 in the checkpoint", "--override-opt_param")
    assert not any(run.status for run in runs.values()), [run.output for run in runs.values() if run.status]
    rates, losses = whole.column("learning rate"), whole.column("lm loss")
    assert curve(runs["step"]) == curve(runs["keep"]) == curve(whole)[2:]
    assert "one checkpoint format" in runs["step"].output
    assert runs["override"].column("learning rate") == pytest.approx([2 * rate for rate in rates[2:]])
    fresh = runs["no_optim"]
    assert fresh.column("iteration") == [3, 4] and fresh.column("learning rate") == rates[:2]
    assert fresh.column("lm loss")[0] == losses[2] and fresh.column("lm loss")[1] != losses[3]
    assert not runs["evaluate"].steps and runs["evaluate"].evaluations == whole.evaluations
    assert runs["frozen"].evaluations[AT_THE_END] == whole.evaluations[AT_THE_END]
    tuned = runs["finetune"]
    assert tuned.column("consumed samples") == [4, 8, 12, 16] and tuned.column("learning rate") == rates
    assert tuned.column("lm loss")[0] == runs["frozen"].column("lm loss")[0] != losses[0]
    assert curve(runs["pretrained"]) == curve(runs["release"]) == curve(tuned)
    early = [list(runs[name].evaluations.values()) for name in ("pretrained_step", "evaluate_step")]
    assert early[0] == early[1] != list(whole.evaluations.values())


@pytest.mark.parametrize(
    "model",
    [
        "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 4 "
        "--window-size 3,0 --qk-layernorm-full-width --group-query-attention --num-query-groups 2 --swiglu",
        "--multi-latent-attention --position-embedding-type rope --q-lora-rank 8 --kv-lora-rank 8 "
        "--qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 6 --mscale-all-dim 1 --mtp-num-layers 1 "
        "--normalization RMSNorm --disable-bias-linear --num-experts 4 --moe-layer-freq [0,1]",
    ],
    ids=["yarn", "latent"],
)
def test_the_checkpoint_gives_the_whole_model(model, tiny, tmp_path):
    common = "--eval-iters 1 --train-iters 2 --init-method-std 0.3"
    bare = tiny[tiny.index("--data-path") :], "--micro-batch-size 2 --global-batch-size 4", common
    first, second = pretrain_each(
        [
            (tiny, model, common, "--save", tmp_path),
            (*bare, "--use-checkpoint-args --skip-train --load", tmp_path),
        ]
    )
    assert second.evaluations == first.evaluations != {}


def test_taking_the_flags_reads_no_tensors_and_still_falls_back(tiny, tmp_path, monkeypatch, capsys):
    """Each rank takes them alone, before the ranks can share the hashing. fp16 saves plain tensors too."""
    flags = tiny, "--fp16 --initial-loss-scale 8 --save-interval 1"
    (whole,) = pretrain_each([(*flags, MOE, "--save", tmp_path)])
    common, shard = folder(tmp_path, 4) / "common.json", folder(tmp_path, 3) / "__0_0.distcp"
    common.write_text(common.read_text().replace('"num_moe_experts": 4', '"num_moe_experts": 8'))
    shard.write_bytes(bytes(shard.stat().st_size))
    flags += "--use-checkpoint-args --load", tmp_path
    hashed, sha256 = set(), _checksums._sha256
    monkeypatch.setattr(_checksums, "_sha256", lambda path: hashed.add(path.suffix) or sha256(path))
    monkeypatch.setattr(sys, "argv", ["train.py", *words(*flags)])
    assert validate_args(parse_args()).num_moe_experts == 4
    assert ".distcp" not in hashed and capsys.readouterr().err == ""
    (resumed,) = pretrain_each([flags])
    assert curve(resumed) == curve(whole)[2:] and resumed.output.count("iter_0000003 is damaged") == 1


def test_bad_input_is_named(trained, tmp_path):
    base, root, _ = trained
    load, typo, own = ("--load", root), tmp_path / "typo", tmp_path / "own"
    cases = {
        "(num_layers) is 1 now and 2 in": (*load, "--num-layers 1"),
        "(num_layers) is 3 now and 2 in": (*load, "--num-layers 3 --finetune"),
        "(num_moe_experts) is 2 now and 4|(swiglu) is given now": (*load, "--num-experts 2 --swiglu"),
        "(num_attention_heads) is 2 now and 4": (*load, "--num-attention-heads 2"),
        "(moe_router_topk) is 3 now and 2|--finetune": (*load, "--moe-router-topk 3"),
        "is rope now and learned_absolute|no place": (*load, "--position-embedding-type rope --finetune"),
        "101 tokens now and 100": (*load, "--vocab-size 101"),
        "--optimizer is sgd now and adam": (*load, "--optimizer sgd"),
        "no checkpoint of iteration 3|holds 2, 4": (*load, "--ckpt-step 3"),
        f"--load {typo} holds no checkpoint": ("--load", typo, "--save", own),
        "typo holds no checkpoint; check": ("--load", typo, "--pretrained-checkpoint", root),
        f"--pretrained-checkpoint {typo} holds no": ("--pretrained-checkpoint", typo),
        "--exit-on-missing-checkpoint needs": ("--load", own, "--save", own, "--exit-on-missing-checkpoint"),
        "--ckpt-step 0 needs a checkpoint": ("--ckpt-step 0",),
    }
    for messages, run in run_all(base, **cases).items():
        assert_refused(run, *messages.split("|"))
    assert not own.exists()


def test_damage_is_named_and_resume_falls_back(trained, tmp_path):
    base, original, whole = trained
    root = shutil.copytree(original, tmp_path / "run")
    described = run_here(["describe", str(root), "--tensors", "--all"])
    expected = ["iteration 4, after 16 samples", "--num-experts 4", "adam (exp_avg, exp_avg_sq)"]
    expected += ["layers.1.mlp.experts.linear_fc2.weight float32 [4, 32, 32]", "iter_0000002: all match"]
    assert described.status == 0 and all(text in described.output for text in expected), described.output
    shard = folder(root, 4) / "__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert_refused(run_here(["describe", "--load", str(root)]), "__0_0.distcp does not match its checksum")
    assert run_here(["describe", str(root), "--ckpt-step", "2"]).status == 0
    assert_refused(run_here(["describe", str(tmp_path)]), "holds no checkpoint")
    runs = run_all(base, asked=("--load", root, "--ckpt-step 4"), resumed=("--load", root, "--save", root))
    assert_refused(runs["asked"], "iter_0000004 is damaged")
    assert f"warning: {folder(root, 4)} is damaged (__0_0.distcp" in runs["resumed"].output
    assert curve(runs["resumed"]) == curve(whole)[2:]
    assert run_here(["describe", "--all", str(root)]).status == 0


def test_a_change_of_the_data_order_is_reported_or_refused_before_training(trained, tmp_path):
    base, root, _ = trained
    write_corpus(tmp_path / "other", seed=1)
    load = "--load", root, "--ckpt-step 2"
    longer, other = run_all(
        base,
        longer=(*load, "--train-iters 5 --override-opt_param-scheduler"),
        other=(*load, "--data-path 2", tmp_path / "other", "1", tmp_path / "other"),
    ).values()
    assert "(train_iters) is 5 now and 4" in longer.output[: longer.output.index("] iteration")]
    assert_refused(other, "(data_path) is 2 ", "may repeat some samples")


def test_restarts_of_a_command_that_begins_elsewhere_resume(trained, tmp_path):
    base, original, whole = trained
    in_place, rewound = (shutil.copytree(original, tmp_path / name) for name in ("in_place", "rewound"))
    shutil.rmtree(folder(in_place, 2))
    starts = {
        "finetune": ("--finetune --no-load-optim --load", original, "--save", tmp_path / "finetune"),
        "in_place": ("--finetune --load", in_place, "--save", in_place, "--keep-last-checkpoints 1"),
        "pretrained": ("--pretrained-checkpoint", original, "--save", tmp_path / "pretrained"),
        "no_load": ("--save", tmp_path / "no_load"),
    }
    commands = [(base, "--train-iters 3 --finetune --load", original)]
    commands += [(base, "--train-iters 3", *f, x) for f in starts.values() for x in ("--exit-interval 2", "")]
    commands += [(base, "--ckpt-step 2 --exit-interval 1 --load", rewound, "--save", rewound)] * 2
    tuned, *runs, third, fourth = pretrain_each(commands)
    for name, first, second in zip(starts, runs[::2], runs[1::2], strict=True):
        assert second.column("iteration") == [3] and "resumes there" in second.output, name
        assert name == "no_load" or curve(first, second) == curve(tuned), name
    assert curve(third, fourth) == curve(whole)[2:]
    assert iterations(in_place) == [3, 4] and snapshot(folder(in_place, 4)) == snapshot(folder(original, 4))


def test_the_first_command_resumes_after_one_that_loaded_its_folder(trained, tmp_path):
    base, _, whole = trained
    first = base, "--exit-interval 1 --save", tmp_path
    assert curve(*pretrain_each([first, (*first, "--load", tmp_path), first])) == curve(whole)[:3]


def test_another_runs_checkpoints_are_never_overwritten(trained, tmp_path):
    base, original, _ = trained
    root = shutil.copytree(original, tmp_path / "run")
    runs = run_all(
        f"{base} --keep-last-checkpoints 1 --save {root}",
        fresh=("--seed 5",),
        in_place=("--finetune --load", root),
        from_elsewhere=("--load", original),
        pretrained=("--pretrained-checkpoint", original),
    )
    for run in runs.values():
        assert_refused(run, f"--save {root} holds another run's checkpoints", f"--load {root}")
    assert "differs in --seed)" in runs["fresh"].output and snapshot(root) == snapshot(original)


def test_a_run_that_saves_only_weights_can_restart(trained, tmp_path):
    base, _, whole = trained
    own = "--load", tmp_path, "--save", tmp_path, "--exit-interval 2"
    runs = run_all(base, first=(*own, "--no-save-optim"), without=own, second=(*own, "--no-save-optim"))
    assert_refused(runs["without"], "holds only weights", "--no-load-optim")
    assert "starting from random weights" in runs["first"].output
    assert "moments restart at 0" in runs["second"].output
    assert runs["second"].column("learning rate") == whole.column("learning rate")[2:]
    assert runs["second"].column("lm loss")[0] == whole.column("lm loss")[2]
    assert "optimizer:  not saved" in run_here(["describe", str(tmp_path)]).output
