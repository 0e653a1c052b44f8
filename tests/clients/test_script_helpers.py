"""The refusals behind the names that Megatron's scripts call. The scripts themselves run in a slow test."""

import sys

import pytest
import torch

from megatron.core._base.errors import RunError, UserError
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import (
    StragglerDetector,
    flatten_batch_for_packed_sequences,
    get_batch_on_this_cp_rank,
)
from megatron.training import pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.checkpointing import load_checkpoint
from support.ranks import launch
from support.trainer import MOCK, TINY, run_here, words

REFUSED = {
    "use_kitchen": lambda: get_gpt_layer_with_transformer_engine_spec(use_kitchen=True),
    "s3_cache_path": lambda: GPTDatasetConfig(0, 8, tokenizer=object(), s3_cache_path="cache"),
    "cu_seqlens": lambda: flatten_batch_for_packed_sequences({"cu_seqlens": torch.tensor([[0, 8]])}),
    "is_hybrid_cp": lambda: get_batch_on_this_cp_rank({}, is_hybrid_cp=True),
    "StragglerDetector": lambda: StragglerDetector().configure(1, 0, enabled=True),
    "rotary_base": lambda: setattr(gpt_config_from_args(None), "rotary_base", 5),
    "model_cfg": lambda: pretrain_cfg_container_from_args(None, {}),
    "non_loss_data_func": lambda: pretrain(None, print, None, print, non_loss_data_func=print),
    "strict": lambda: load_checkpoint([], None, None, strict=False),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_lack_is_refused_by_name(name):
    with pytest.raises(UserError, match=name):
        REFUSED[name]()


def test_a_result_that_a_script_rejects_ends_the_run():
    check = get_rerun_state_machine().validate_result
    check(torch.tensor(1.0), torch.isnan, "found NaN")
    check(torch.tensor(torch.nan), torch.isnan, "found NaN", fatal=False)
    with pytest.raises(RunError, match="found NaN"):
        check(torch.tensor(torch.nan), torch.isnan, "found NaN")


def mistaken_scripts(folder):
    assert not run_here(words("pretrain", TINY, MOCK, "--train-iters 1 --save", folder)).status
    sys.argv = words("script.py --use-checkpoint-args --micro-batch-size 1 --load", folder)
    with pytest.raises(UserError, match="has no length"):
        pretrain(parse_and_validate_args(), print, None, print)
    sys.argv = words("script.py", TINY, MOCK)
    with pytest.raises(UserError, match=r"get_embedding_ranks gives \[0, 1\]"):
        pretrain(parse_and_validate_args(), print, None, print, get_embedding_ranks=lambda ranks: [0, 1])


@pytest.mark.more
def test_pretrain_refuses_a_run_without_a_length_and_other_embedding_ranks(tmp_path):
    launch(1, mistaken_scripts, tmp_path)
