"""The manual's commands run, and its links lead somewhere."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from support.ports import reserved_port
from support.reference import ROOT
from support.trainer import Run

READING_ORDER = ["data", "checkpoints", "continuing", "conversion", "diagnostics", "layouts", "planner"]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = """
set -euo pipefail
python() { "$INTERPRETER" "$@"; }
torchrun() { python -m torch.distributed.run "$@"; }
megatron() { "$INTERPRETER" %s "$@"; }
"""
# The text is sampled, and an apostrophe in it changes its quotes.
GENERATED = re.compile("""'generated_text': ['"]The""")


def commands(page):
    return re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)


def follow(names, folder, installed=None):
    """Run the commands of these pages as one script, and return what it prints.

    They use this checkout, or else the package and the command that pip has put into `installed`.
    """
    program = shlex.quote(str(installed / "bin/megatron")) if installed else "-m megatron.cli"
    blocks = (block for name in names for block in commands(ROOT / f"docs/{name}.md"))
    environment = os.environ | {
        "INTERPRETER": sys.executable,
        "PYTHONPATH": str(installed or ROOT),
        "OMP_NUM_THREADS": "1",
        "HF_MODULES_CACHE": str(folder / "modules"),
    }
    script = "".join([COMMANDS % program, *blocks])
    with reserved_port() as port:
        environment["PORT"] = str(port)
        done = subprocess.run(
            ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=290
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_the_first_moe(output, folder):
    assert Run(output, 0).column("lm loss")[0] == pytest.approx(math.log(1024), abs=0.05)
    assert Run(output, 0).evaluations["iteration 300 on validation set"] < 5
    for sign in ("296,256 total, 148,800 active", "experts: cpp", "\nThe return statement"):
        assert sign in output
    assert (folder / "report.html").exists() and (folder / "checkpoints/startup.log").exists()


def check_the_first_router(output, folder):
    *_, last = Run(output, 0).steps
    assert last["lm loss"] < 6 and 0 < last["unevenness"] < 1 and 1 / 8 < last["first choice"] < 1
    assert output.count("OK: this layout") == output.count("FAILED: ") == output.count("Caught.") == 1
    assert "my_router:Importance" in (folder / "report.html").read_text()


def check_the_first_cluster(output, folder):
    one, two, four = (Run((folder / f"{name}.log").read_text(), 0) for name in ("one", "two", "four"))
    assert two.column("iteration") + four.column("iteration") == [1, 10, 11, 20]
    losses = [two.steps[-1]["lm loss"], four.steps[-1]["lm loss"]]
    assert losses == pytest.approx(one.column("lm loss")[1:], rel=1e-5)
    assert "does not fit on h100" in output and "Layouts that fit" in output


WALK_THROUGHS = {
    "first-moe": check_the_first_moe,
    "first-router": check_the_first_router,
    "first-cluster": check_the_first_cluster,
}


def walk_through(name, folder, installed=None):
    WALK_THROUGHS[name](follow([name], folder, installed), folder / "runs" / name)


@pytest.mark.more
@pytest.mark.parametrize("name", WALK_THROUGHS)
def test_a_walk_through_runs_by_itself(name, tmp_path):
    walk_through(name, tmp_path)


@pytest.mark.slow
def test_the_walk_throughs_run_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "build", "runs", "*.egg-info"))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=1800)

    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    shutil.rmtree(source)
    where = python("-c", "import megatron._cpu_kernels as k, megatron.cli as c; print(k, c)")
    assert where.count(str(site)) == 2
    for name in WALK_THROUGHS:
        walk_through(name, tmp_path, site)


def test_every_page_with_commands_is_followed():
    assert {page.stem for page in PAGES if commands(page)} == {*READING_ORDER, *WALK_THROUGHS, "experiments"}


@pytest.mark.more
def test_the_commands_take_a_text_to_a_model_that_transformers_runs(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in topics.values()))
    output = follow(READING_ORDER, tmp_path)
    for sign in ("at iteration 10\n", "46,702,792,704 total", "OK: this layout"):
        assert sign in output
    assert GENERATED.search(output) and (tmp_path / "report.html").exists()


@pytest.mark.more
def test_the_experiment_goes_from_parquet_to_a_report_and_an_export(tmp_path):
    import pyarrow.parquet

    (tmp_path / "corpus").mkdir()
    texts = list(topics.values())
    for shard in range(2):
        table = pyarrow.table({"text": texts[shard::2]})
        pyarrow.parquet.write_table(table, tmp_path / f"corpus/{shard}.parquet")
    output = follow(["experiments"], tmp_path)
    assert "verified" in output and GENERATED.search(output)

    (annealed,) = json.loads((tmp_path / "annealed.json").read_text()).values()
    in_training = re.findall(r"iteration 80 on validation set \| lm loss value: (\S+)", output)
    assert len(in_training) == 4 and annealed["loss"] == pytest.approx(float(in_training[-1]), abs=1e-5)
    assert annealed["loss"] < math.log(1024) - 1
    page = (tmp_path / "report.html").read_text()
    for sign in ("--moe-router-load-balancing-type", "--lr-decay-style", "runs/expert-bias", "ypical tokens"):
        assert sign in page


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_or_a_heading_and_the_readme_lists_every_page():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
        assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_no_install_command_looks_for_this_package_on_an_index():
    sources = [path for folder in ("megatron", "examples") for path in (ROOT / folder).rglob("*.py")]
    for path in [*PAGES, *sources]:
        assert not re.search(r"pip install \W?megatron-moe", path.read_text()), path
