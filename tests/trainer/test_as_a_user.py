"""Real interpreters, torchrun and the examples."""

import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch.distributed as dist

from support.ports import reserved_port
from support.ranks import launch
from support.reference import ROOT, outside_text
from support.trainer import MOCK, MOE, NULL_TOKENIZER, TINY, Run, pretrain, torchrun, words

OPTIONAL = ["transformers", "tokenizers", "tensorboard", "wandb", "triton", "matplotlib", "plotly"]


def python(*arguments, timeout=280, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


@pytest.fixture(autouse=True)
def the_checkout_is_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.more
def test_the_demo_trains_on_a_users_text_and_samples(tmp_path):
    texts = (f"Sentence number {n} is followed by sentence number {n + 1}. " * 20 for n in range(100))
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in texts)
    (tmp_path / "my text.jsonl").write_text(lines, encoding="utf-8-sig")
    done = python(ROOT / "examples/demo.py", "--data", "my text.jsonl", "--steps", 20, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    run = Run(done.stdout, 0)
    assert "EP 2" in run.output and "ms per token" in run.output
    assert run.evaluations["iteration 20 on validation set"] < run.steps[0]["lm loss"] - 1


@pytest.mark.parametrize("texts", [["One long book. " * 50], ["ab", ["cd", "ef"], "ghijk"]])
def test_the_demo_cuts_up_a_corpus_too_short_to_spare_a_document_for_validation(texts, tmp_path):
    demo = runpy.run_path(str(ROOT / "examples/demo.py"))
    cut = demo["with_enough_documents"](demo["write_lines"](tmp_path / "few", texts), tmp_path)
    passages = [json.loads(line)["text"] for line in cut.read_text().splitlines()]
    assert len(passages) >= 10 and "".join(passages) in (texts[0], "ab\ncd\nef\nghijk")
    assert demo["with_enough_documents"](cut, tmp_path / "unused") == cut


def test_the_required_packages_are_enough_and_nothing_warns(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "1 2 3 4 5 6 7 8 9"}\n' * 200)
    jobs = [
        words("preprocess --input in.jsonl --output-prefix data --workers 1", NULL_TOKENIZER),
        words("pretrain", TINY, MOE, NULL_TOKENIZER, "--data-path data_text_document --save run"),
        words("generate --load run"),
        words("pretrain --help"),
    ]
    script = f"""
import sys, threading
sys.modules.update(dict.fromkeys({OPTIONAL}))
import torch, megatron.core.models.gpt, megatron.core.optimizer, megatron.training.training
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
from megatron.cli import main
for job in {jobs}:
    main(job)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "warn" not in done.stderr.lower() and "--moe-router-topk" in done.stdout


def test_a_run_on_a_cpu_loads_no_compiler(tmp_path):
    """Triton alone would add 70 MB to each rank."""
    script = f"""
import sys
from megatron.cli import main
main({words("pretrain", TINY, MOE, MOCK)})
assert not {{"triton", "torch._dynamo"}} & sys.modules.keys()
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_user_error_has_no_traceback():
    done = python(ROOT / "pretrain_gpt.py", "--num-layers", "2")
    assert done.returncode == 2 and "--hidden-size is required" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_exception_on_one_rank_ends_the_job_with_that_error_in_view(corpus, tmp_path):
    (tmp_path / "faulty.py").write_text("""
import os, sys
from megatron.cli import main
from megatron.core.transformer.moe.router import TopKRouter
if os.environ["RANK"] == "1":
    TopKRouter.routing = lambda *_: {}["the cause"]
main(["pretrain", *sys.argv[1:]])
""")
    run = torchrun(2, tmp_path / "faulty.py", TINY, MOE, corpus, "--expert-model-parallel-size 2")
    assert run.status and "KeyError: 'the cause'" in run.output.partition("Root Cause")[2]


@pytest.mark.more
def test_torchruns_summary_ends_with_the_users_mistake():
    run = torchrun(2, "pretrain_gpt.py", "--num-layers 2")
    cause = run.output.partition("Root Cause")[2]
    assert "--hidden-size is required" in cause and "Traceback" not in cause


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


@pytest.mark.more
def test_two_machines_with_their_own_caches_train_as_one(corpus, port, tmp_path):
    (tmp_path / "tiny.flags").write_text(
        f"# A comment.\r\n{TINY} {MOE} --moe-layer-freq [1]*2 # Another.\r\n"
    )
    settings = {"NODES": "2", "RANKS_PER_NODE": "1", "HEAD": "127.0.0.1", "PORT": str(port), "RESTARTS": "0"}
    command = [ROOT / "examples/multi_node.sh", tmp_path / "tiny.flags", *words(corpus)]
    command += ["--expert-model-parallel-size", "2", "--save", tmp_path / "run", "--data-cache-path"]
    environment = os.environ | settings | {"PYTHON": sys.executable, "PET_LOCAL_ADDR": "127.0.0.1"}
    agents = [
        subprocess.Popen([*command, tmp_path / cache], env=environment, stdout=subprocess.PIPE, text=True)
        for cache in ("cache0", "cache1")
    ]
    try:
        run = Run("".join(agent.communicate(timeout=200)[0] for agent in agents), 0)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert any((tmp_path / "cache0").iterdir()) and any((tmp_path / "cache1").iterdir())
    assert run.column("lm loss") == pytest.approx(pretrain(TINY, MOE, corpus).column("lm loss"), rel=1e-5)


def run_example(name, argv):
    """On ranks that are already joined, which spares the start of torchrun."""
    dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None
    sys.argv = [name, *argv]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return output.getvalue()


def test_the_example_with_its_own_model_learns_and_resumes(tmp_path):
    usage = (ROOT / "examples/own_model.py").read_text().split("own_model.py")[1].split("\n\n")[0]
    argv = words(usage.replace("\\", ""), "--save", tmp_path, "--load", tmp_path)
    first = Run("".join(launch(2, run_example, "own_model.py", [*argv, "--exit-interval", "20"])), 0)
    rest = Run("".join(launch(2, run_example, "own_model.py", argv)), 0)
    assert first.steps[0]["lm loss"] > 4 and rest.steps[0]["iteration"] == 21
    assert rest.evaluations["iteration 60 on test set"] < 0.1


def test_the_example_with_its_own_loop_learns_and_saves(tmp_path):
    losses = re.findall(r"loss ([\d.]+)", "".join(launch(4, run_example, "own_loop.py", [str(tmp_path)])))
    assert len(losses) == 20 and float(losses[-1]) < float(losses[0]) / 4
    assert (tmp_path / ".metadata").exists()


@pytest.mark.more
def test_the_character_example_learns_any_text_and_plots(tmp_path):
    (tmp_path / "text").write_text("Größe und Maß, 大小.\r\n" * 200, "utf-8-sig", newline="")
    flags = "text --steps 16 --models dense sinkhorn"
    done = python(ROOT / "examples/characters.py", *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    dense, sinkhorn = map(float, re.findall(r"validation loss ([\d.]+)", done.stdout))
    assert dense < 2.4 and sinkhorn < 2.4
    assert "vocabulary 16," in (tmp_path / "runs/characters/dense.log").read_text()
    assert (tmp_path / "runs/characters/comparison.png").stat().st_size


@pytest.mark.slow
def test_nanogpts_published_loss_is_reproduced(tmp_path):
    text = outside_text("data/tinyshakespeare.txt")
    done = python(ROOT / "examples/characters.py", text, "--models", "dense", cwd=tmp_path, timeout=3600)
    assert float(re.search(r"validation loss ([\d.]+)", done.stdout)[1]) == pytest.approx(1.88, abs=0.04)
