"""The manual's commands run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from support.reference import ROOT

READING_ORDER = ["data", "checkpoints", "conversion", "diagnostics", "layouts"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = """
set -euo pipefail
python() { "$INTERPRETER" "$@"; }
megatron() { python -m megatron.cli "$@"; }
torchrun() { python -m torch.distributed.run "$@"; }
"""


@pytest.mark.more
def test_the_commands_take_a_text_to_a_model_that_transformers_runs(tmp_path):
    blocks = {page.stem: re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
    assert {name for name in blocks if blocks[name]} == set(READING_ORDER)
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in topics.values()))
    script = "".join([COMMANDS, *(block for name in READING_ORDER for block in blocks[name])])
    environment = os.environ | {
        "INTERPRETER": sys.executable,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=290
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for sign in ("at iteration 10\n", "'generated_text': 'The", "46,702,792,704 total", "OK: this layout"):
        assert sign in done.stdout
    assert (tmp_path / "report.html").exists()


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
