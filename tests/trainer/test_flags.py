"""Megatron's derived values, and what a wrong command line is told."""

import pytest
import torch

from megatron.core._base.errors import ConfigError
from megatron.training import initialize
from megatron.training._data import gpt_datasets
from megatron.training._flags import schedules, validation
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training.arguments import core_transformer_config_from_args
from support.trainer import MOCK, NULL_TOKENIZER, words

BASE = """--num-layers 8 --hidden-size 8192 --num-attention-heads 64 --seq-length 64
    --max-position-embeddings 64 --micro-batch-size 2 --lr 1e-3"""


def checked(*flags, world=1, base=(BASE, MOCK, "--train-iters 100")):
    args = validation.read(words(*base, *flags))
    args.world_size = world
    return initialize.checked(args, gpt_datasets.DataFiles)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"ffn_hidden_size": 32768, "global_batch_size": 16, "num_query_groups": 64, "kv_channels": 128}),
        (
            "--swiglu --num-experts 8",
            {"ffn_hidden_size": 21824, "moe_ffn_hidden_size": 21824, "num_experts": 8},
        ),
        ("--num-query-groups 8", {"num_query_groups": 64}),
        ("--group-query-attention", {"num_query_groups": 1}),
        ("--sequence-parallel", {"sequence_parallel": False}),
        (
            "--num-experts 0 --moe-expert-capacity-factor -1",
            {"num_experts": None, "moe_expert_capacity_factor": None},
        ),
        (
            "--tensor-model-parallel-size 2 --num-experts 8 --expert-model-parallel-size 4",
            {"data_parallel_size": 4},
        ),
        ("--bf16", {"grad_reduce_in_fp32": True, "params_dtype": torch.bfloat16}),
        ("--bf16 --grad-reduce-in-bf16", {"grad_reduce_in_fp32": False}),
        ("--fp16", {"check_for_nan_in_loss_and_grad": False}),
        ("--fp16 --loss-scale 128", {"check_for_nan_in_loss_and_grad": True}),
        ("--use-rotary-position-embeddings --no-position-embedding", {"position_embedding_type": "rope"}),
        (
            "--moe-layer-recompute",
            {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe"]},
        ),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
            {"virtual_pipeline_model_parallel_size": 4},
        ),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4",
            {"virtual_pipeline_model_parallel_size": None},
        ),
        ("--multi-latent-attention", {"kv_lora_rank": 32, "q_lora_rank": None, "rotary_scaling_factor": 1.0}),
        ("--seed=7 --seed 9 --norm-epsilon 1e-6 --local_rank 3", {"seed": 9, "layernorm_epsilon": 1e-6}),
    ],
)
def test_derived_values_are_megatrons(flags, expected):
    args = checked(flags, world=8)
    assert {name: getattr(args, name) for name in expected} == expected
    core_transformer_config_from_args(args)


def test_a_length_in_samples_gives_whole_steps_through_the_ramp():
    flags = "--train-samples 100 --global-batch-size 8 --rampup-batch-size 4 4 20"
    assert checked(flags, base=(BASE, MOCK)).train_iters == 5 + 10


def test_a_stepped_schedule_outlasts_the_global_batch_size_that_is_derived_from_it():
    args = checked("--step-batch-size-schedule 0:4,512:8")
    assert (args.global_batch_size, schedules.batch_schedule(args).samples_for(3)) == (8, 4 + 4 + 8)


def test_all_problems_come_together_and_each_once():
    with pytest.raises(ConfigError) as raised:
        checked(
            "--lr fast --num-experts 6 --expert-model-parallel-size 4 --num-layer 3 --global-batch-size 9",
            "--warmup 0.1 --attention-backend turbo --hidden-dropout 1.5 --bf16 --fp16 --optimizer soap",
            world=4,
        )
    named = [
        "--lr fast",
        "--num-experts 6 cannot be split over --expert-model-parallel-size 4; sizes that work: 1, 2, 3, 6",
        "did you mean --num-layers?",
        "for 9 use 8 or 16",
        "Use --lr-warmup-fraction",
        "--attention-backend turbo",
        "--hidden-dropout 1.5",
        "--fp16 and --bf16",
        "--optimizer soap",
    ]
    assert [sum(text in problem for problem in raised.value.problems) for text in named] == [1] * len(named)
    assert len(raised.value.problems) == len(named)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-samples 10", "give only one"),
        ("--lr-warmup-samples 10", "use --lr-warmup-iters"),
        ("--lr-warmup-iters 100", "must be below"),
        ("--min-lr 1", "must not be above"),
        ("--lr-decay-style WSD", "--lr-wsd-decay-iters"),
        ("--start-weight-decay 0.1", "--weight-decay-incr-style"),
        ("--seq-length 128", "--max-position-embeddings 64"),
        ("--context-parallel-size 2 --seq-length 30", "a multiple of 4, such as 28"),
        ("--tensor-model-parallel-size 4 --num-experts 4 --seq-length 30", "a multiple of 4"),
        ("--no-position-embedding", "--position-embedding-type none"),
        ("--position-embedding-type rope --rotary-percent 0.01", "an even number"),
        ("--position-embedding-type rope --rope-type yarn", "--position-embedding-type yarn"),
        ("--position-embedding-type mrope", "not supported"),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 3", "work: 1, 2, 4"),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
            "--num-virtual-stages-per-pipeline-rank 2",
            "both set the virtual stages",
        ),
        ("--step-batch-size-schedule 0:8 --global-batch-size 8", "sets every batch size"),
        ("--data-path a", "--data-path and --mock-data"),
        ("--split 1,x", "--split 1,x"),
        ("--dataloader-type external", "megatron.training.pretrain"),
        ("--use-legacy-models", "--use-legacy-models is not supported"),
        ("--use-flash-attn yes", "switch"),
        ("--save /dev/null/run", "cannot be written"),
    ],
)
def test_a_wrong_flag_is_named_with_a_way_out(flags, message):
    with pytest.raises(ConfigError, match=message):
        checked(flags, world=4)


def test_any_single_flag_with_any_value_is_accepted_or_explained():
    names = {field.name: declared.flags[0] for field, declared in validation.options(*FLAG_GROUPS)}
    outcomes = set()
    for flag in names.values():
        for value in ("", "0", "-1", "3"):
            try:
                args = validation.read(words(BASE, MOCK, "--train-iters 100 --num-experts 8", flag, value))
                core_transformer_config_from_args(validation.validate(args))
                outcomes.add("accepted")
            except ConfigError as error:
                assert "--" in str(error), (flag, value)
                outcomes.add("explained")
    assert outcomes == {"accepted", "explained"}


def test_a_data_path_with_its_suffix_is_corrected(corpus):
    prefix = corpus.split()[-1]
    with pytest.raises(ConfigError, match=f"Did you mean {prefix}[?]"):
        checked(f"--data-path {prefix}.bin", base=(BASE, NULL_TOKENIZER, "--train-iters 1"))


def test_the_rank_that_writes_the_metrics_checks_their_file():
    with pytest.raises(ConfigError, match="no file that can be written"):
        checked("--metrics-file .", world=1)
