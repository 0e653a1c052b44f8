"""The metrics file, the report drawn from it, and the profiler's trace."""

import gc
import json
import sys
import threading

import numpy as np
import pytest
import torch
from pages import Page
from staging import lines, records

from megatron.training._monitor.metrics_file import MetricsFile
from megatron.training._monitor.monitor import Diagnosis
from megatron.training._monitor.records import tables
from megatron.training._monitor.timings import KINDS, PHASES
from support.ranks import launch
from support.trainer import pretrain, pretrain_each, run_here, words

HOSTILE = '<img src=x onerror=alert(1)> $a^ & "b"'
TIMED = {"seconds", "tokens per second", "MFU (%)", "time", "findings", "run"}


@pytest.fixture(scope="module")
def folder(tiny_moe, tmp_path_factory):
    """With an unbroken run, and one that went on to step 5 and was then resumed from step 2."""
    folder = tmp_path_factory.mktemp("runs")
    flags = tiny_moe, "--train-iters 6 --log-interval 4 --eval-iters 1 --eval-interval 2 --save-interval 2"
    again = *flags, "--save", folder / HOSTILE, "--load", folder / HOSTILE
    commands = [
        (*flags, "--save", folder / "whole"),
        (*again, "--exit-interval 5"),
        (*again, "--ckpt-step 2"),
    ]
    pretrain_each([(*command, "--expert-model-parallel-size 2") for command in commands], ranks=2)
    return folder


def test_a_resumed_run_has_the_unbroken_runs_lines(folder):
    whole, resumed = (
        [{name: x for name, x in r.items() if name not in TIMED} for r in records(run / "metrics.jsonl")]
        for run in (folder / "whole", folder / HOSTILE)
    )
    assert [record["iteration"] for record in whole] == [1, 2, 3, 4, 5, 6] and resumed == whole
    assert [record["iteration"] for record in whole if "validation" in record] == [2, 4, 6]
    assert whole[0]["layers"]["load_balancing_loss"].keys() == {"0", "1"} and "test" in whole[-1]


def test_a_cut_line_is_dropped_and_another_runs_file_is_kept(tmp_path):
    path = tmp_path / "metrics.jsonl"
    whole = "".join(f'{{"iteration": {n}, "findings": [], "a": {n}}}\n' for n in (1, 2))
    path.write_text(earlier := whole + '{"iteration": 3, "a"')
    file = MetricsFile(path, 0)
    file.close()
    assert path.read_text() == "" and (tmp_path / "metrics.jsonl.1").read_text() == earlier
    path.write_text(earlier)
    file = MetricsFile(path, 3)
    file.write(4, {"a": float("nan")})
    assert [(record["iteration"], record["a"]) for record in records(path)] == [(1, 1), (2, 2), (4, None)]
    file.close()


def test_a_failed_write_is_only_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    MetricsFile(tmp_path / "file" / "metrics.jsonl", 0).write(1, {})
    assert "cannot write" in capsys.readouterr().err


def test_large_tables_are_written_only_now_and_then():
    found = Diagnosis(np.ones((1024, len(PHASES), len(KINDS))), list(range(58)), np.ones((58, 256), int), {})
    written = [tables(found, 64, step) for step in range(90)]
    assert sum("time" in record for record in written) == 2 and "expert load" in written[0]
    assert len(json.dumps(written)) / 90 < 12_000


def test_bad_flags_are_reported_together(tiny_moe, tmp_path):
    flags = "--hang-timeout-seconds 0 --skip-spikes-above 1 --profile --profile-step-end 3 --metrics-file"
    run = pretrain(tiny_moe, flags, tmp_path, check=False)
    assert run.status == 2 and "4 problems" in run.output


def test_another_layer_count_than_the_checkpoints_is_named(tiny_moe, folder):
    run = pretrain(tiny_moe, "--num-layers 1 --load", folder / "whole", check=False)
    assert run.status and "--num-layers (num_layers) is 1 now and 2 in the checkpoint" in run.output


def test_the_report_is_self_contained_and_shows_names_as_text(folder):
    pytest.importorskip("matplotlib")
    steps = records(folder / "whole" / "metrics.jsonl")
    steps[0]["run"]["summary"], steps[2]["findings"] = "<script>:<script>", ["</li><script>slow"]
    (copy := folder / "copy.jsonl").write_text("".join(json.dumps(s) + "\n" for s in steps) + '{"iterat')
    assert run_here(["report", str(folder / HOSTILE), str(copy)]).status == 0
    page = Page(folder / HOSTILE / "report.html")
    assert HOSTILE in page.text and "</li><script>slow" in page.text and not {"img", "script"} & {*page.tags}
    assert page.links and all(link.startswith(("#", "data:")) for link in page.links)
    assert page.tags.count("svg") == 6 * 3 + 2 * 3 and f"{steps[-1]['lm loss']:.4f}" in page.text
    assert all(words in page.text for words in ("Throughput", "Time per phase", "Expert load", "top-2 of 4"))


def test_the_report_cuts_a_long_list_of_findings_short(tmp_path):
    pytest.importorskip("matplotlib")
    findings = [f"warning: finding {number}." for number in range(1051)]
    (tmp_path / "m").write_text(json.dumps({"iteration": 1, "findings": findings}) + "\n")
    assert run_here(words("report", tmp_path / "m")).status == 0
    page = Page(tmp_path / "report.html")
    assert page.tags.count("li") == 51 and "finding 49." in page.text and "and 1,001 more" in page.text
    assert "warning" not in page.text


def test_the_report_draws_a_single_step_of_a_dense_model(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "m").write_text('{"iteration": 1, "lm loss": null}\n')
    assert run_here(words("report", tmp_path / "m", "--output", tmp_path / "new" / "page.html")).status == 0
    page = Page(tmp_path / "new" / "page.html")
    assert page.tags.count("svg") == 1 and "nan" in page.text.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no"),
        ("", "no steps yet"),
        ("[]\n", "Line 1"),
        ('{"iteration": 1, "time": 3}\n', "Line 1"),
    ],
)
def test_the_report_names_bad_input(tmp_path, text, message):
    pytest.importorskip("matplotlib")
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    run = run_here(words("report", tmp_path))
    assert run.status == 1 and message in run.output and not (tmp_path / "report.html").exists()


def test_without_matplotlib_the_report_says_how_to_get_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in run_here(words("report", folder / "whole")).output


def test_the_trace_names_the_phases_of_the_chosen_steps_and_ranks(tiny_moe, tmp_path):
    plain = tiny_moe, "--expert-model-parallel-size 2"
    flags = "--profile --profile-step-start 1 --profile-step-end 3 --profile-ranks 1 --save"
    traced, late = pretrain_each([(*plain, flags, tmp_path), (*plain, "--profile")], ranks=2)
    [path] = tmp_path.glob("*.trace.json")
    names = [event.get("name") for event in json.loads(path.read_text())["traceEvents"]]
    assert path.name.startswith("rank1") and names.count("router") == 2 * 2
    assert {"data", "forward", "dispatch", "experts", "combine", "backward", "optimizer", "all-gather"} <= {
        *names
    }
    assert traced.column("lm loss") == late.column("lm loss") and "will trace nothing" in late.output
    assert not lines(late, "profile:")


def what_a_run_leaves(argv):
    before = torch.get_rng_state(), list(gc.callbacks)
    assert run_here(argv).status == 0
    threads = [thread.name for thread in threading.enumerate() if "watchdog" in thread.name]
    same = torch.equal(before[0], torch.get_rng_state()) and before[1] == gc.callbacks
    return same, threads, gc.isenabled(), gc.get_freeze_count()


def test_a_run_leaves_the_process_as_it_found_it(tiny_moe):
    assert launch(2, what_a_run_leaves, words("pretrain", tiny_moe)) == [(True, [], True, 0)] * 2
