"""Megatron's own unit tests, on gloo ranks. `megatrons_unit_tests.toml` must explain each one that fails."""

import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from their_tests import Ending, run_files

from support.clients import megatron_lm_files, needs
from support.ranks import launch
from support.reference import ROOT

TABLE = tomllib.loads(Path(__file__).with_name("megatrons_unit_tests.toml").read_text())
KINDS = "manual", "private", "gpu"


def unpack(folder, area):
    paths = [
        f"tests/unit_tests/{file}" for file in TABLE["helpers"] + area["files"] + area.get("helpers", [])
    ]
    megatron_lm_files(folder, *paths)
    for package in [folder / "tests", *filter(Path.is_dir, (folder / "tests").rglob("*"))]:
        (package / "__init__.py").touch()
    for name, sizes in area.get("shrunk", {}).items():
        (file,) = (folder / "tests").rglob(name)
        file.write_text(
            re.sub(
                r"\b\d+\b", lambda number, sizes=sizes: str(sizes.get(number[0], number[0])), file.read_text()
            )
        )


def on_all_ranks(by_rank):
    """A test has passed only if it has on every rank."""
    endings = {}
    for name in by_rank[0]:
        found = [of_a_rank[name] for of_a_rank in by_rank]
        failures = [ending for ending in found if ending.outcome == "failed"]
        endings[name] = (failures or found)[0]
    return endings


def sort(endings, rows):
    """Count the tests by kind, and list where the table is wrong.

    A row is for the tests whose id matches `tests`. Each must fail, with an error that matches `error` of one
    of its rows.
    """
    counts, problems, used = Counter(), [], []
    for name, (outcome, detail) in endings.items():
        listed = [row for row in rows if re.search(row["tests"], name)]
        fitting = [row for row in listed if re.search(row["error"], detail)]
        if outcome == "failed" and fitting:
            counts[fitting[0]["kind"]] += 1
            used.append(fitting[0])
        elif outcome == "failed":
            problems.append(f"{name} fails, and is not sorted: {detail}")
        elif outcome == "passed" and listed:
            problems.append(f"{name} is listed, but passes")
        else:
            counts[outcome] += 1
    problems += [f"No test needs the row {row['tests']}: {row['error']}" for row in rows if row not in used]
    return counts, problems


@pytest.mark.slow
@pytest.mark.timeout(1800)
@needs("pytest-mock")
@pytest.mark.parametrize("name", TABLE["area"])
def test_each_failure_of_megatrons_tests_is_sorted(name, tmp_path):
    area = TABLE["area"][name]
    unpack(tmp_path, area)
    endings = on_all_ranks(launch(area["ranks"], run_files, tmp_path, area["files"], timeout=1700))
    counts, problems = sort(endings, area.get("failing", []))
    assert not problems, "\n".join(problems)
    assert dict(counts) == area["counts"]


def test_the_manual_states_each_difference():
    pages = "megatron.md", "library.md", "routing.md", "own-router.md"
    manual = " ".join(word for page in pages for word in (ROOT / "docs" / page).read_text().split())
    for row in (row for area in TABLE["area"].values() for row in area.get("failing", [])):
        assert row["kind"] in KINDS and row["why"]
        assert row["kind"] != "manual" or row["why"] in manual, row["why"]


def test_the_manual_has_the_counts():
    for name, area in TABLE["area"].items():
        counts = [str(area["counts"].get(kind, 0)) for kind in ("passed", "skipped", *KINDS)]
        assert " | ".join([name.replace("_", " "), *counts]) in (ROOT / "docs/megatron.md").read_text()


def test_an_unsorted_failure_and_a_listed_pass_are_noticed():
    rows = [{"tests": "listed", "error": "known", "kind": "private"}, {"tests": "gone", "error": ""}]
    endings = {
        "listed 1": Ending("failed", "known"),
        "listed 2": Ending("failed", "new"),
        "listed 3": Ending("passed"),
        "other 1": Ending("failed", "known"),
        "other 2": Ending("passed"),
    }
    counts, problems = sort(endings, rows)
    assert counts == {"private": 1, "passed": 1}
    assert [problem[:8] for problem in problems] == ["listed 2", "listed 3", "other 1 ", "No test "]
