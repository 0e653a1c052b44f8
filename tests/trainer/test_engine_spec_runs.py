"""The trainer and its tools take a model from Transformer Engine's spec as they do the usual one."""

import json

import pytest

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from support.trainer import MOCK, MOE, TINY, jobs

ENGINE = f"--spec {__name__} engine_layers"


def engine_layers(config):
    return get_gpt_decoder_block_spec(config, use_transformer_engine=True)


@pytest.mark.more
def test_it_trains_resumes_plans_and_samples_alike(tmp_path):
    model = TINY, MOE, MOCK, "--mtp-num-layers 1 --position-embedding-type rope"
    commands = [
        ("pretrain", *model, "--transformer-impl local"),
        ("pretrain", *model, ENGINE, "--exit-interval 2 --save", tmp_path),
        ("pretrain", *model, ENGINE, "--load", tmp_path),
        ("plan", *model, "--world-size 1 --json"),
        ("plan", *model, ENGINE, "--world-size 1 --json"),
        ("generate", ENGINE, "--max-new-tokens 3 --ignore-eod --load", tmp_path),
    ]
    usual, first, rest, usual_plan, plan, sampled = jobs(*commands)
    assert first.column("lm loss") + rest.column("lm loss") == usual.column("lm loss")
    assert json.loads(plan.output) == json.loads(usual_plan.output)
    assert "3 tokens in" in sampled.output
