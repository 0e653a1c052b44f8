"""A recipe has the parameters of its published model, and exports as that model's family."""

import json
import re

import pytest

from megatron.core.models._families import choice
from megatron.core.models._families.flags import config_of
from megatron.training._flags import validation
from support.reference import ROOT
from support.trainer import run_here, words

PUBLISHED = {
    "qwen3-8b": ("qwen3", 8_190_735_360),
    "glm-4.5-air": ("glm4_moe", 106_852_245_504),
    "glm-4.7-flash": ("glm4_moe_lite", 29_943_390_976),
    "minimax-m2": ("minimax_m2", 228_689_764_864 - 62 * 256),
    "kimi-k2": ("kimi_k2", 1_026_408_209_408),
    "gpt-oss-20b": ("gpt_oss", 20_914_757_184),
    "qwen3-next-80b-a3b": ("qwen3_next", 79_674_391_296),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", 34_660_610_688),
}
"""Without multi-token prediction, and without the expert biases, which MiniMax's count includes."""


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_planner_gives_the_published_count_and_the_family_fits(name):
    recipe, (kind, parameters) = ROOT / f"examples/recipes/{name}.yaml", PUBLISHED[name]
    gpus = re.search(r"on (\d+) GPUs", recipe.read_text())[1]
    done = run_here(words("plan --json --world-size", gpus, "--yaml-cfg", recipe))
    assert not done.status, done.output
    plan = json.loads(done.output)
    assert plan["parameters"] == parameters and plan["fits"]
    ours = config_of(vars(validation.read(words("--yaml-cfg", recipe))))
    assert choice.choose(ours, {"model_type": kind}, lambda: False).kind == kind
