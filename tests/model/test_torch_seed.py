"""Until Megatron's seed is set, torch's decides the weights, alike in every layout."""

import pytest
import torch
from model_runs import MOE, TINY, enter, make_config

from megatron.core._base.errors import UserError
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.moe.moe_layer import MoELayer
from support.ranks import launch

SEEDS = (1, 2**40, 1)


def build(fields):
    config = make_config(**TINY | MOE | fields | {"num_layers": 1, "mtp_num_layers": 1})
    return GPTModel(config, get_gpt_decoder_block_spec(config), 64, 16)


def wrap(model):
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)


def weights_by_seed(layout):
    fields, found = enter(layout), []
    for seed in SEEDS:
        torch.manual_seed(seed)
        found.append(build(fields).sharded_state_dict())
    return [{name: (part.sharding, part.data) for name, part in state.items()} for state in found]


def on_two_ranks():
    found = [weights_by_seed(layout) for layout in ("dp2", "tp2-sp-ep2-etp1")]
    enter("dp2")
    routers = []
    for seed in 2, 3, 2:
        torch.manual_seed(seed)
        routers.append(MoELayer(make_config(**TINY | MOE)).router.weight.tolist())
    assert routers[0] == routers[2] != routers[1]

    model = build({})
    torch.manual_seed(torch.distributed.get_rank())  # For the data, once the weights are drawn.
    wrap(model)
    model = build({})
    torch.manual_seed(0)
    with pytest.raises(UserError, match="different seeds"):
        wrap(model)
    return found


def test_torchs_seed_decides_every_weight_in_every_layout():
    (alone,) = launch(1, weights_by_seed, "tp1")
    for name, (_, weight) in alone[0].items():
        is_drawn = bool(weight.std() > 0)
        assert torch.equal(weight, alone[2][name][1]) and torch.equal(weight, alone[1][name][1]) != is_drawn
    for of_a_layout in (found for rank in launch(2, on_two_ranks) for found in rank):
        for state, whole in zip(of_a_layout, alone, strict=True):
            for name, (sharding, weight) in state.items():
                assert torch.equal(weight, sharding.local_part(whole[name][1])), name
