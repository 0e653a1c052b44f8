"""The table that compares runs, and the tokens and FLOPs that curves are drawn against."""

import json
import shutil

import pytest
from pages import Page, printed_rows
from staging import records

from megatron._report import charts, comparison, history
from megatron.core import dist_checkpointing
from support.reference import ROOT
from support.trainer import pretrain_each, run_here, words


@pytest.fixture(scope="module")
def folder(tiny_moe, tmp_path_factory):
    """`ramp` is resumed at step 3. `short` branches there with shorter samples, and `twig` from `short`."""
    folder = tmp_path_factory.mktemp("runs")
    common = tiny_moe.replace("--train-iters 4", "--train-samples 22"), "--rampup-batch-size 2 2 6"
    ramp = *common, "--save-interval 3 --save", folder / "ramp", "--load", folder / "ramp"
    short = *common, "--seq-length 8 --allow-resume-changes --save-interval 1 --moe-aux-loss-coeff 0.5"
    sets = "--multiple-validation-sets --validation-set-names web --full-validation --eval-interval 7"
    pretrain_each(
        [
            (*ramp, "--exit-interval 3"),
            ramp,
            (*short, "--load", folder / "ramp/iter_0000003", "--save", folder / "short"),
            (*short, "--load", folder / "short/iter_0000005", "--save", folder / "twig", sets),
        ]
    )
    return folder


def places(path):
    return history.load("run", path).progress.places


def write(path, steps):
    path.write_text("".join(json.dumps(step) + "\n" for step in steps))
    return path


def table(*paths):
    runs = [history.load(str(path), path) for path in paths]
    return printed_rows("\n".join(comparison.of(runs).lines()))


def test_tokens_and_flops_follow_ramps_resumes_and_branches(folder):
    ramp, short, twig = (places(folder / name / "metrics.jsonl") for name in ("ramp", "short", "twig"))
    assert ramp["tokens"] == {1: 32, 2: 64, 3: 96, 4: 160, 5: 224, 6: 288, 7: 352}
    assert short["tokens"] == {4: 96 + 32, 5: 96 + 64, 6: 96 + 96, 7: 96 + 128}
    assert twig["tokens"] == {step: short["tokens"][step] for step in (6, 7)}
    for name, found in (("ramp", ramp), ("short", short), ("twig", twig)):
        state = dist_checkpointing.load_common_state_dict(folder / name / "iter_0000006")
        assert found["flops"][6] == state["num_floating_point_operations_so_far"]


def test_the_metrics_of_earlier_releases_give_the_same_places(folder, tmp_path):
    steps = records(folder / "ramp/metrics.jsonl")
    assert len([step["run"].pop("start") for step in steps if "run" in step]) == 2
    assert places(write(tmp_path / "old", steps)) == places(folder / "ramp/metrics.jsonl")
    for name in ("grouped", "latent"):
        run = ROOT / "tests/checkpoint/version1" / name
        state = dist_checkpointing.load_common_state_dict(run / "iter_0000003")
        found = places(run / "metrics.jsonl")
        assert found["tokens"][3] == state["consumed_train_samples"] * state["args"]["seq_length"]
        assert found["flops"][3] == state["num_floating_point_operations_so_far"]


def test_an_old_metrics_file_causes_no_import(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    first = records(folder / "ramp/metrics.jsonl")[0]
    del first["run"]["start"]
    first["run"]["flags"]["moe_router_class"] = "planted:Router"
    assert places(write(tmp_path / "router", [first]))["flops"]
    first["run"]["flags"]["spec"] = ["planted", "spec"]
    assert not places(write(tmp_path / "spec", [first]))["flops"]
    run = run_here(words("report", tmp_path / "spec", "--x-axis flops"))
    assert run.status and "do not give their FLOPs" in run.output


def test_a_curve_is_drawn_at_its_places(folder):
    pytest.importorskip("matplotlib")
    runs = [history.load(name, folder / name / "metrics.jsonl") for name in ("ramp", "short")]
    axes = charts.curves.__wrapped__(runs, "tokens", [run.series["lm loss"] for run in runs], None, False)
    losses = [step["lm loss"] for step in records(folder / "short/metrics.jsonl")]
    assert axes.lines[1].get_xydata().T.tolist() == [[128, 160, 192, 224], losses]


def test_the_terminal_and_the_page_show_the_flags_that_differ_and_the_results(folder, tmp_path):
    pytest.importorskip("matplotlib")
    output = tmp_path / "page.html"
    run = run_here(words("report", folder / "ramp", folder / "short", "--x-axis FLOPs --output", output))
    rows, page = printed_rows(run.output), Page(output)
    flags = {name: cells for name, cells in rows.items() if name.startswith("--")}
    assert flags == {"--moe-aux-loss-coeff": ["0.01", "0.5"], "--seq-length": ["16", "8"]}
    assert rows["run"] == ["ramp", "short"] and rows["tokens"] == ["352", "224"]
    assert rows["started from"][0] == "none" and rows["started from"][1].endswith("ramp/iter_0000003")
    last = [records(folder / name / "metrics.jsonl")[-1] for name in rows["run"]]
    assert rows["training loss"] == [f"{step['lm loss']:.4f}" for step in last]
    assert rows["max over mean load"] == [f"{step['max over mean load']:.2f}" for step in last]
    assert page.checked == ["axis-flops"] and page.tags.index("table") < page.tags.index("svg")
    assert all(cell in page.text for name, cells in rows.items() if name != "run" for cell in [name, *cells])


def test_a_named_validation_set_of_a_real_run_has_its_row(folder):
    paths = [folder / name / "metrics.jsonl" for name in ("short", "twig")]
    rows, loss = table(*paths), records(paths[1])[-1]["validation-web"]["lm loss"]
    assert rows["validation loss: web"] == ["-", f"{loss:.4f}"] and rows["--full-validation"] == ["no", "yes"]


def test_an_old_run_differs_in_no_flag_that_came_later(tmp_path):
    old = shutil.copy(ROOT / "tests/checkpoint/version1/grouped/metrics.jsonl", tmp_path / "old")
    first = records(old)[0]
    first["run"]["flags"] |= {"router_kernel": "auto", "lr": 0.5}
    assert [name for name in table(old, write(tmp_path / "new", [first])) if name.startswith("--")] == [
        "--lr"
    ]


def job(iteration, **flags):
    return {"iteration": iteration, "lm loss": 3.0, "run": {"summary": "", "flags": flags}}


def test_flags_that_change_are_unread_or_are_long(tmp_path):
    shards = [f"data/shard{number}" for number in range(1000)]
    rows = table(
        write(tmp_path / "a", [job(1, lr=0.1, data_path=shards), job(2, lr=0.2, data_path=shards)]),
        write(
            tmp_path / "b", [job(1, lr=0.1, data_path=["x", *shards], num_moe_experts=8, moe_router_topk=1)]
        ),
        write(tmp_path / "c", [job(1, lr=0.1, data_path=shards[:-1], num_moe_experts=8, moe_router_topk=4)]),
    )
    assert rows["--lr"] == ["0.1, then 0.2", "0.1", "0.1"] and rows["--moe-router-topk"] == ["-", "1", "4"]
    assert len(set(rows["--data-path"])) == 3 and max(map(len, rows["--data-path"])) < 80


def test_each_validation_set_has_a_row_and_a_diverged_run_shows_no_earlier_loss(tmp_path):
    sets = {"validation-web": {"lm loss": 2.5, "tokens": 9}, "validation-code": {"lm loss": 1.5}}
    rows = table(
        write(tmp_path / "a", [job(1) | sets, {"iteration": 2, "lm loss": None}]),
        write(tmp_path / "b", [job(1) | {"validation": {"lm loss": 4}, "test": {"lm loss": 5}}]),
    )
    assert rows["training loss"] == ["nan", "3.0000"] and rows["test loss"] == ["-", "5.0000"]
    assert rows["validation loss"] == ["-", "4.0000"]
    assert rows["validation loss: web"] == ["2.5000 at step 1", "-"] and "validation loss: code" in rows


def test_names_of_runs_sets_and_flags_stay_text(tmp_path):
    pytest.importorskip("matplotlib")
    hostile = "<script>$\\frac{$ \x1b[2J\u202e\udcff \u6f22"
    shown = "<script>$\\frac{$ \\x1b[2J\\u202e\\udcff \u6f22"
    first = write(
        tmp_path / hostile, [job(1, split=f"a{hostile}") | {f"validation-{hostile}": {"lm loss": 1}}]
    )
    run = run_here(words("report", first, write(tmp_path / "b", [job(1, split="1")])))
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    for text in (run.output, page.text):
        assert f"a{shown}" in text and f"validation loss: {shown}" in text and not {*"\x1b\u202e"} & {*text}
