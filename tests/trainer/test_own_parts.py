"""`--spec` and `--moe-router-class`: parts from outside the package, in the trainer and in every tool."""

import json
import os
import sys
from functools import partial

import pytest
import torch

from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import _gpt, get_args, pretrain
from megatron.training._data import gpt_datasets
from support.layouts import assert_same_as_one_process, miniature
from support.own_parts import TanhExperts
from support.ranks import launch
from support.trainer import MOCK, MOE, TINY, jobs, pretrain_each, words

TOY = "--spec support.own_parts toy_attention"
MIXTRAL = f"""{TINY} {MOE} {MOCK} --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights"""
SPLIT_SEQUENCES = (
    "--world-size 4 --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2"
)
ROUTER = """
import pathlib, torch
from megatron.core.transformer.moe.router import TopKRouter
pathlib.Path("imported").touch()
class Warm(TopKRouter):
    def __init__(self, config, **place):
        super().__init__(config, **place)
        self.temperature = torch.nn.Parameter(torch.ones(config.num_moe_experts))
    def choose(self, logits):
        weights, experts = (logits / self.temperature).softmax(-1).topk(self.topk)
        return experts, weights
"""


def test_a_toy_attention_trains_saves_resumes_plans_and_samples(tmp_path):
    run, saved = ("pretrain", MIXTRAL, TOY), tmp_path / "run"
    whole, frozen, _, resumed, usual, plan, usual_plan, sampled, described = jobs(
        run,
        (*run, "--lr 0"),
        (*run, "--exit-interval 2 --save", saved),
        (*run, "--load", saved),
        ("pretrain", MIXTRAL),
        ("plan", MIXTRAL, TOY, "--world-size 1 --json"),
        ("plan", MIXTRAL, "--world-size 1 --json"),
        ("generate", TOY, "--max-new-tokens 3 --ignore-eod --load", saved),
        ("describe", saved),
    )
    assert resumed.column("lm loss") == whole.column("lm loss")[2:] != usual.column("lm loss")[2:]
    assert frozen.column("lm loss")[0] == whole.column("lm loss")[0]
    assert frozen.column("lm loss")[1:] != whole.column("lm loss")[1:]
    planned, planned_usual = json.loads(plan.output), json.loads(usual_plan.output)
    assert planned["unknown_parts"] == ["MeanOfThePast"] and planned_usual["unknown_parts"] == []
    assert planned["parameters"] == planned_usual["parameters"] + 2 * (32 * 32 + 32 - 4 * 32 * 32)
    assert f"{planned['parameters']:,} total" in whole.output
    assert "3 tokens in" in sampled.output and TOY in described.output


@pytest.mark.parametrize(
    ("spec", "layout"),
    [
        ("all_own", "--world-size 4 --tensor-model-parallel-size 2 --expert-model-parallel-size 2"),
        (
            "all_own",
            "--world-size 4 --tensor-model-parallel-size 2 --sequence-parallel "
            "--pipeline-model-parallel-size 2",
        ),
        pytest.param(
            "all_own",
            """--world-size 4 --context-parallel-size 2 --expert-model-parallel-size 4 --mtp-num-layers 1
            --moe-token-dispatcher-type alltoall --use-distributed-optimizer --overlap-grad-reduce""",
            marks=pytest.mark.more,
        ),
        pytest.param(
            "toy_attention",
            "--world-size 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
            marks=pytest.mark.more,
        ),
        ("toy_attention", SPLIT_SEQUENCES),
        ("plain_core", f"{SPLIT_SEQUENCES} --reset-attention-mask --recompute-granularity selective"),
        pytest.param("parallel_toy", SPLIT_SEQUENCES, marks=pytest.mark.more),
        ("own_core", "--world-size 2 --context-parallel-size 2 --window-size 3,0"),
    ],
    ids=[
        "TP, EP",
        "SP, PP",
        "CP, EP",
        "plain, TP, PP",
        "plain, SP, CP",
        "plain core",
        "parallel layers",
        "subclass",
    ],
)
def test_own_parts_train_the_same_model_in_a_layout(spec, layout):
    run = miniature(
        MIXTRAL, "--moe-layer-freq 2 --global-batch-size 8 --spec support.own_parts", spec, layout
    )
    (record,) = assert_same_as_one_process(run)
    assert any(name.endswith(("temperature", "mix.weight")) for name in record)


def test_own_experts_compute_the_weighted_sum():
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, num_moe_experts=4)
    model_parallel_cuda_manual_seed(1)
    layer, x = MoELayer(config, MoESubmodules(experts=TanhExperts)), torch.randn(5, 2, 8)
    experts, tokens = layer.experts, x.flatten(0, 1)
    of_all = torch.einsum(
        "etf,ehf->eth", torch.einsum("th,efh->etf", tokens, experts.up).tanh(), experts.down
    )
    expected = torch.einsum("te,eth->th", layer.router(x)[0], of_all) * experts.for_all
    torch.testing.assert_close(layer(x)[0].flatten(0, 1), expected, rtol=1e-5, atol=1e-9)


def test_a_spec_that_cannot_be_used_is_named():
    cases = {
        "--spec support.own_parts": "give a module and a name",
        "--spec nowhere layer": "there is no module nowhere",
        "--spec own_parts.py layer": "without .py",
        "--spec support.own_parts absent": "has no absent",
        "--spec support.own_parts a_number": "of the type int",
        "--spec support.own_parts only_attention": "MeanOfThePast'>, which is no layer",
        "--spec support.own_parts too_few": "gives 1 layers, and this pipeline stage has 2",
        "--spec support.own_parts usual_moe_layer --moe-layer-freq 2": "would ignore --moe-layer-freq",
        "--spec support.own_parts usual_moe_layer --num-experts 0": "needs experts",
        "--spec support.own_parts usual_dense_layer": "would ignore --num-experts 4",
        "--spec support.own_parts usual_moe_layer --qk-layernorm": "would ignore --qk-layernorm",
        "--spec support.own_parts no_pair": "NoPair.forward must return (output, bias or None)",
        "--moe-router-class nowhere:Router": "there is no module nowhere",
    }
    runs = pretrain_each([(MIXTRAL, flags) for flags in cases], check=False)
    for run, message in zip(runs, cases.values(), strict=True):
        assert run.status and message in run.output and not run.steps, run.output


def test_parts_that_a_layout_would_change_are_refused():
    cases = {
        "plain_layer --num-experts 0 --context-parallel-size 2": "PlainLayer would see only part of each",
        "swish --num-experts 0 --tensor-model-parallel-size 2": "Swish has the plain parameter beta",
        "listed_experts --expert-model-parallel-size 2": "experts.each.2.weight, in MoELayer, is absent",
    }
    commands = [(MIXTRAL, "--spec support.own_parts", flags) for flags in cases]
    for run, message in zip(pretrain_each(commands, ranks=2, check=False), cases.values(), strict=True):
        assert run.status and message in run.output and not run.steps, run.output


def test_an_own_attention_gets_the_window_in_its_mask():
    flags = MIXTRAL, "--attention-dropout 0 --train-iters 1 --init-method-std 0.5"
    own = "--spec support.own_parts own_core"
    runs = pretrain_each([(*flags, "--window-size 3,0"), (*flags, own, "--window-size 3,0"), (*flags, own)])
    usual, windowed, whole = (run.column("lm loss")[0] for run in runs)
    assert windowed == pytest.approx(usual, abs=1e-4) and whole != pytest.approx(usual, abs=1e-3)


def test_an_own_parts_random_numbers_repeat():
    first, second = pretrain_each([(MIXTRAL, "--spec support.own_parts noisy")] * 2)
    assert first.column("lm loss") == second.column("lm loss")


def test_a_flag_that_only_own_code_could_read_is_compared(tmp_path):
    run = "pretrain", MIXTRAL, TOY, "--save", tmp_path, "--load", tmp_path
    _, resumed = jobs((*run, "--exit-interval 2 --rope-scaling-factor 2"), (*run, "--rope-scaling-factor 5"))
    assert resumed.status and "(rope_scaling_factor) is 5.0 now and 2.0" in resumed.output


def test_a_spec_of_the_usual_layers_changes_nothing():
    flags = "", "--spec local", "--spec support.own_parts usual_moe_layer"
    usual, local, given = (run.column("lm loss") for run in pretrain_each([(MIXTRAL, f) for f in flags]))
    assert usual == local == given


def test_a_checkpoint_records_its_router_and_never_imports_it(tmp_path):
    (tmp_path / "mine.py").write_text(ROUTER)
    own, run = "--moe-router-class mine:Warm", ("pretrain", MIXTRAL)
    go_to = partial(jobs, prepare=partial(os.chdir, tmp_path))
    go_to((*run, own, "--save own --exit-interval 2"), (*run, "--save usual --exit-interval 2"))
    (tmp_path / "imported").unlink()

    refused = go_to(
        (*run, "--load own"),
        (*run, "--load own --use-checkpoint-args"),
        ("generate --load own",),
        ("convert --load-dir own --saver hf --save-dir exported --verify",),
    )
    assert all(job.status and "mine:Warm" in job.output for job in refused), refused
    assert not (tmp_path / "imported").exists() and not (tmp_path / "exported").exists()

    resumed, sampled, swapped, to_own, to_usual = go_to(
        (*run, own, "--load own --use-checkpoint-args"),
        ("generate --load own", own),
        (*run, own, "--load usual"),
        (*run, own, "--load usual --finetune"),
        (*run, "--load own --finetune"),
    )
    assert resumed.column("iteration") == [3, 4] and sampled.status == 0 and swapped.status
    assert "note: --moe-router-class (moe_router_class) is mine:Warm now and None" in to_own.output
    assert "note: The checkpoint lacks 2 tensors" in to_own.output and len(to_own.steps) == 4
    assert "note: The model has no place for 2 tensors" in to_usual.output and len(to_usual.steps) == 4


class Halved(TopKRouter):
    def choose(self, logits):
        experts, weights = super().choose(logits)
        return experts, weights / 2


def script(flags, router, rotary_base):
    def provider(config):
        spec = get_gpt_layer_local_spec(num_experts=4)
        spec.submodules.mlp.submodules.router = router
        rows = get_args().padded_vocab_size
        return GPTModel(config, spec, rows, 16, position_embedding_type="rope", rotary_base=rotary_base)

    sys.argv = ["script.py", *words(*flags)]
    pretrain(gpt_datasets.datasets, provider, ModelType.encoder_or_decoder, _gpt.forward_step)


def test_a_router_that_a_script_builds_in_is_recorded_too(tmp_path):
    launch(1, script, (MIXTRAL, "--exit-interval 2 --save", tmp_path / "run"), Halved, 10000)
    exported, resumed, sampled = jobs(
        ("convert --saver hf --verify --load-dir", tmp_path / "run", "--save-dir", tmp_path / "hf"),
        ("pretrain", MIXTRAL, "--load", tmp_path / "run"),
        ("generate --load", tmp_path / "run"),
    )
    assert all(job.status and ":Halved" in job.output for job in (exported, resumed, sampled))
    launch(1, script, (MIXTRAL, "--load", tmp_path / "run"), Halved, 10000)


def patch_routers(how):
    def lowest(logits):
        weights, experts = logits.softmax(-1).topk(2, largest=False)
        return experts, weights

    build = TopKRouter.set_layer_number

    def build_and_patch(router, number):
        build(router, number)
        if how == "lowest":
            router.choose = lowest
        else:
            router.register_forward_hook(lambda _, inputs, pair: (pair[0] / 2, pair[1]))

    TopKRouter.set_layer_number = build_and_patch


@pytest.mark.parametrize("how", ["lowest", "a hook"])
def test_a_router_that_was_patched_is_not_exported(how, tmp_path):
    pretrain_each([(MIXTRAL, "--save", tmp_path / "run")], prepare=partial(patch_routers, how))
    (exported,) = jobs(("convert --saver hf --load-dir", tmp_path / "run", "--save-dir", tmp_path / "hf"))
    assert exported.status and how in exported.output


def test_the_export_is_the_model_that_a_script_built_and_not_that_of_its_flags(tmp_path):
    launch(1, script, (MIXTRAL, "--save", tmp_path / "run"), TopKRouter, 500)
    exported, resumed = jobs(
        ("convert --saver hf --load-dir", tmp_path / "run", "--save-dir", tmp_path / "hf"),
        ("pretrain", MIXTRAL, "--load", tmp_path / "run"),
    )
    assert exported.status == 0 and json.loads((tmp_path / "hf/config.json").read_text())["rope_theta"] == 500
    assert "(rotary_base) is 10000 now and 500" in resumed.output


def test_a_model_that_drops_tokens_is_exported_only_as_dropless(tmp_path):
    export = "convert --saver hf --load-dir", tmp_path / "run", "--save-dir", tmp_path / "hf"
    _, refused, asked = jobs(
        ("pretrain", MIXTRAL, "--moe-expert-capacity-factor 1 --save", tmp_path / "run"),
        export,
        (*export, "--dropless"),
    )
    assert refused.status and "Add --dropless" in refused.output
    assert asked.status == 0 and "MixtralForCausalLM" in asked.output
