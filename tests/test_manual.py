"""The manual's commands run, and its links lead somewhere."""

import json
import math
import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from support.reference import ROOT

READING_ORDER = ["data", "checkpoints", "conversion", "diagnostics", "layouts", "planner"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = """
set -euo pipefail
python() { "$INTERPRETER" "$@"; }
megatron() { python -m megatron.cli "$@"; }
torchrun() { python -m torch.distributed.run "$@"; }
"""


def commands(page):
    return re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)


def follow(names, folder):
    """Run the commands of these pages as one script, and return what it prints."""
    script = "".join([COMMANDS, *(block for name in names for block in commands(ROOT / f"docs/{name}.md"))])
    environment = os.environ | {
        "INTERPRETER": sys.executable,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "HF_MODULES_CACHE": str(folder / "modules"),
    }
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=290
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_page_with_commands_is_followed():
    assert {page.stem for page in PAGES if commands(page)} == {*READING_ORDER, "experiments"}


@pytest.mark.more
def test_the_commands_take_a_text_to_a_model_that_transformers_runs(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in topics.values()))
    output = follow(READING_ORDER, tmp_path)
    for sign in ("at iteration 10\n", "'generated_text': 'The", "46,702,792,704 total", "OK: this layout"):
        assert sign in output
    assert (tmp_path / "report.html").exists()


@pytest.mark.more
def test_the_experiment_goes_from_parquet_to_a_report_and_an_export(tmp_path):
    import pyarrow.parquet

    (tmp_path / "corpus").mkdir()
    texts = list(topics.values())
    for shard in range(2):
        table = pyarrow.table({"text": texts[shard::2]})
        pyarrow.parquet.write_table(table, tmp_path / f"corpus/{shard}.parquet")
    output = follow(["experiments"], tmp_path)
    assert "verified" in output and "'generated_text': 'The" in output

    (annealed,) = json.loads((tmp_path / "annealed.json").read_text()).values()
    in_training = re.findall(r"iteration 80 on validation set \| lm loss value: (\S+)", output)
    assert len(in_training) == 4 and annealed["loss"] == pytest.approx(float(in_training[-1]), abs=1e-5)
    assert annealed["loss"] < math.log(1024) - 1
    page = (tmp_path / "report.html").read_text()
    for sign in ("--moe-router-load-balancing-type", "--lr-decay-style", "runs/expert-bias", "ypical tokens"):
        assert sign in page


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
