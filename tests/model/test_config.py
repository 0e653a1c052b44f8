"""Impossible settings are refused with their flags and values, in Python and on the command line."""

import pytest
from model_runs import MLA, MOE, TINY, make_config, make_model

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import resolve
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training._flags.command_line import read

SINKHORN = MOE | {"moe_router_load_balancing_type": "sinkhorn"}
PP2 = {"pipeline_model_parallel_size": 2}
TP2 = {"tensor_model_parallel_size": 2}
LAYOUT = "pipeline_model_parallel_layout"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_expert_rank_capacity_factor": 1.0}, "use moe_expert_capacity_factor"),
        ({"num_query_groups": 3}, "--num-query-groups 3; sizes that work: 1, 2, 4"),
        (TP2 | {"ffn_hidden_size": 7}, "--ffn-hidden-size 7 .* --tensor-model-parallel-size 2"),
        ({"sequence_parallel": True}, "--sequence-parallel needs"),
        ({"fp16": True, "bf16": True}, "--fp16 and --bf16"),
        ({"hidden_dropout": 1.0}, "--hidden-dropout 1.0 .* below 1"),
        ({"fp8": "e5m2"}, "--fp8-format e5m2 is not supported"),
        ({"window_size": (4,)}, "--window-size .* two numbers"),
        ({"window_size": (-2, 0)}, "--window-size -2"),
        ({"mtp_num_layers": -1}, "--mtp-num-layers -1"),
        ({"beta_fast": 0.5}, "--yarn-beta-fast 0.5"),
        ({"recompute_granularity": "full"}, "--recompute-method"),
        (PP2 | {"num_layers": 3}, "--num-layers 3 .* stage counts that work: 1, 3"),
        (PP2 | {LAYOUT: "Et|ttL"}, "has 3 layers, but --num-layers is 2"),
        (PP2 | {LAYOUT: "Et|tmL"}, "--mtp-num-layers 0"),
        (PP2 | {LAYOUT: "Ettm|L", "mtp_num_layers": 1}, "on the last stage"),
        (PP2 | {LAYOUT: "E(t*999999)*999999|L"}, "expands to over"),
        (MOE | {"expert_model_parallel_size": 3}, "--num-experts 4 .* sizes that work: 1, 2, 4"),
        (MOE | {"moe_router_topk": 5}, "--moe-router-topk 5 is more"),
        (MOE | {"moe_router_topk": 1}, "--moe-router-pre-softmax"),
        (MOE | {"moe_layer_freq": [1]}, "--moe-layer-freq has 1 entries"),
        (MOE | {"moe_router_enable_expert_bias": True}, "sigmoid"),
        (MOE | {"moe_router_num_groups": 2}, "give both"),
        (MOE | {"moe_aux_loss_coeff": [0.1, 0.2]}, "one --moe-aux-loss-coeff for each"),
        (MOE | {"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": -1.0}, "needs --moe"),
        (SINKHORN | {"moe_aux_loss_coeff": 0.1}, "--moe-aux-loss-coeff 0.1 does not combine"),
        (SINKHORN | {"moe_expert_capacity_factor": 1.0}, "--moe-expert-capacity-factor 1.0 does not"),
        (MLA | {"num_query_groups": 2}, "--num-query-groups 2 does not combine"),
        (MLA | {"qk_pos_emb_head_dim": 3}, "--qk-pos-emb-head-dim 3"),
        (MLA | {"rotary_interleaved": True}, "--rotary-interleaved does not"),
    ],
)
def test_one_mistake_gives_one_message(fields, message):
    with pytest.raises(ConfigError, match=message) as error:
        make_config(**TINY | fields)
    assert len(error.value.problems) == 1


def test_mistakes_are_reported_together():
    with pytest.raises(ConfigError) as error:
        make_config(**TINY | MOE | {"moe_router_topk": 9, "num_query_groups": 3, "normalization": "None"})
    assert len(error.value.problems) == 3


def parse(flags):
    classes = [TransformerConfig, MLATransformerConfig]
    line = read(f"--num-layers 2 --hidden-size 32 --num-attention-heads 4 {flags}".split(), classes, "", "")
    return line.values, line.problems + resolve(line.values, classes, line.unreadable)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-experts 0 --mtp-num-layers 0 --moe-router-topk 1 --moe-layer-freq 0",
        "--num-experts 4 --moe-router-load-balancing-type sinkhorn --moe-expert-capacity-factor -1",
        "--num-query-groups 2 --rotary-interleaved",
        "--multi-latent-attention --num-attention-heads 5",
        "--mtp-num-layers 2 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|tm*2L",
    ],
)
def test_rules_accept_raw_flags(flags):
    assert parse(flags)[1] == []


def test_heads_that_do_not_divide_the_width_are_refused_only_on_the_command_line():
    assert make_config(**TINY | {"num_attention_heads": 5}).kv_channels == 6
    (problem,) = parse("--num-attention-heads 5")[1]
    assert "--hidden-size 32 cannot be split over --num-attention-heads 5" in problem


def test_window_and_layer_pattern_flags():
    values, problems = parse("--window-size 7,0 --num-experts 4 --moe-layer-freq ([0]+[1]*1)")
    assert (values.window_size, values.moe_layer_freq, problems) == ((7, 0), [0, 1], [])
    assert len(parse("--window-size 7 --num-experts 4 --moe-layer-freq print(1)")[1]) == 2


def test_values_that_mean_off_become_none():
    config = make_config(
        **TINY, num_moe_experts=0, mtp_num_layers=0, moe_expert_capacity_factor=-1, moe_layer_freq=[1]
    )
    assert config.num_moe_experts is config.mtp_num_layers is config.moe_expert_capacity_factor is None
    assert config.moe_layer_pattern == [False, False]


def test_latent_attention_has_megatrons_defaults():
    config = MLATransformerConfig(**TINY)
    assert config.multi_latent_attention and (config.normalization, config.rope_type) == ("RMSNorm", "yarn")
    assert (config.q_lora_rank, config.kv_lora_rank, config.rotary_scaling_factor) == (512, 512, 40)


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"num_layers": 8, "virtual_pipeline_model_parallel_size": 2}, [2, 2, 2, 2]),
        ({"num_layers": 5, "num_layers_in_last_pipeline_stage": 1}, [4, 1]),
        ({"num_layers": 5, "account_for_embedding_in_pipeline_split": True}, [2, 3]),
        ({"num_layers": 61, LAYOUT: "Et|(tt|)*30mL", "mtp_num_layers": 1}, [1, *[2] * 30, 0]),
    ],
)
def test_layer_placement(fields, counts):
    config = make_config(**TINY | PP2 | fields)
    for stage, count in enumerate(counts):
        assert get_num_layers_to_build(config, *divmod(stage, 2)) == count
        assert get_transformer_layer_offset(config, *divmod(stage, 2)) == sum(counts[:stage])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_model(make_config(**TINY | TP2)), "initialize_model_parallel"),
        (lambda: make_model(make_config(**TINY), position_embedding_type="mrope"), "mrope"),
        (lambda: make_model(make_config(**TINY | MLA), rope_scaling=True), "--use-rope-scaling"),
        (lambda: make_model(make_config(**TINY), position_embedding_type="rope", rotary_percent=0.4), "even"),
        (lambda: GPTModel(make_config(**TINY | MLA), get_gpt_layer_local_spec(), 64, 16), "layer spec"),
        (lambda: make_model(TransformerConfig(**TINY, multi_latent_attention=True)), "MLATransformerConfig"),
        (lambda: Float16Module(make_config(**TINY), make_model(make_config(**TINY))), "bf16=True"),
    ],
)
def test_parts_that_do_not_fit_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()
