"""Rank groups equal Megatron's, and a layout that cannot be says what can."""

import json
import random
import re

import pytest

from megatron.core._base.errors import ConfigError
from megatron.core._parallel.layout import Layout, layout_problems
from megatron.core.parallel_state import RankGenerator
from support.reference import REFERENCE

SIZES = ("world", "tp", "cp", "pp", "ep", "etp", "order")
AXIS_OF_FLAG = {
    "--tensor-model-parallel-size": "tp",
    "--context-parallel-size": "cp",
    "--pipeline-model-parallel-size": "pp",
    "--expert-model-parallel-size": "ep",
    "--expert-tensor-parallel-size": "etp",
}


def reference_cases(valid):
    cases = json.loads((REFERENCE / "schedules/rank_groups.json").read_text())
    chosen = [case for case in cases if case["valid"] == valid]
    assert chosen
    return [({name: case[name] for name in SIZES}, case.get("groups")) for case in chosen]


def test_groups_equal_megatrons():
    for sizes, groups in reference_cases(valid=True):
        layout = Layout(**sizes)
        for name in groups.keys() - {"embedding", "position_embedding"}:
            assert layout.ranks(*name.split("_")) == groups[name], (sizes, name)


def test_rank_generator_equals_megatrons():
    for sizes, groups in reference_cases(valid=True):
        of = Layout(**sizes)
        dense = RankGenerator(tp=of.tp, ep=1, dp=of.dp, pp=of.pp, cp=of.cp, order=of.order)
        experts = RankGenerator(tp=of.etp, ep=of.ep, dp=of.edp, pp=of.pp, cp=1, order=of.order)
        assert dense.get_ranks("tp-dp-cp") == groups["tp_dp_cp"]
        assert dense.get_ranks("pp") == experts.get_ranks("pp") == groups["pp"]
        assert experts.get_ranks("tp-ep") == groups["etp_ep"]
    assert RankGenerator(2, 1, 2, 1, 1, "dp-tp", rank_offset=4).get_ranks("tp") == [[4, 6], [5, 7]]


def test_layouts_that_megatron_refuses_are_refused():
    for sizes, _ in reference_cases(valid=False):
        with pytest.raises(ConfigError, match=f"world size {sizes['world']}"):
            Layout(**sizes)


def test_groups_follow_megatrons_formula():
    layout = Layout(96, tp=2, cp=3, pp=4, ep=2, etp=3)
    strides = {"tp": 1, "cp": 2, "dp": 6, "etp": 1, "ep": 3, "edp": 6, "pp": 24}
    for axis, stride in strides.items():
        size = getattr(layout, axis)
        firsts = [rank for rank in range(96) if rank // stride % size == 0]
        assert layout.ranks(axis) == [[first + stride * i for i in range(size)] for first in firsts]


def test_expert_tensor_size_defaults_to_the_tensor_size():
    assert Layout(8, tp=2, ep=2).etp == 2


def test_every_suggested_layout_works():
    draw, refused = random.Random(0), 0
    for _ in range(150):
        sizes = {axis: draw.choice([1, 1, 2, 3, 4, 8]) for axis in ("tp", "cp", "pp", "ep")}
        sizes |= {"world": draw.choice([1, 2, 6, 8, 48]), "etp": draw.choice([None, 1, 2])}
        sizes["order"] = draw.choice(["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"])
        problems = list(layout_problems(**sizes))
        if not problems:
            layout = Layout(**sizes)
            assert (
                len(layout.ranks("edp")) * layout.edp == len(layout.ranks("dp")) * layout.dp == layout.world
            )
            continue
        refused += 1
        for way in problems[0].partition("that work: ")[2].split("; "):
            change = {AXIS_OF_FLAG[flag]: int(size) for flag, size in re.findall(r"(--\S+) (\d+)", way)}
            Layout(**sizes | (change or {"world": int(re.search(r"on (\d+) ranks", way)[1])}))
    assert 50 < refused < 150


def test_one_mistake_gives_one_message_with_a_way_out():
    assert list(layout_problems(2, ep=4)) == [
        "--expert-model-parallel-size 4 does not divide the world size 2. Nearest layouts that work: "
        "--expert-model-parallel-size 2; --expert-model-parallel-size 1; these sizes on 4 ranks."
    ]
    [problem] = layout_problems(4, tp=3)
    assert "expert" not in problem


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tp": 0}, "--tensor-model-parallel-size 0"),
        ({"etp": 0}, "--expert-tensor-parallel-size 0"),
        ({"order": "tp-xp-dp"}, "tp-xp-dp"),
        ({"cp": 2, "order": "tp-dp-pp"}, "each axis in use"),
        ({"pp": 2, "ep": 2, "order": "tp-cp-ep-pp-dp"}, "different pipeline stages"),
    ],
)
def test_bad_sizes_and_orders_are_named(sizes, message):
    with pytest.raises(ConfigError, match=message):
        Layout(8, **sizes)


def test_axes_of_different_grids_do_not_mix():
    with pytest.raises(ValueError, match="cp, ep"):
        Layout(4, cp=2, ep=2).ranks("cp", "ep")
