"""A flag's role, and when it is read: at start-up, on a resume, and against what the model computes."""

import pytest
import torch

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import option, options
from megatron.core._base.roles import OF_THE_MODEL, OF_THE_SPLIT, Role
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.training._flags import validation
from support.trainer import MOCK, MOE, TINY, pretrain_each, words

SMALL = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 8}
MODELS = {
    "GPT": SMALL,
    "MoE": SMALL | {"num_moe_experts": 4, "position_embedding_type": "rope", "swiglu": True},
    "latent": SMALL | {"multi_latent_attention": True, "rope_type": "rope", "add_bias_linear": False},
}


def test_an_option_must_have_a_role():
    with pytest.raises(TypeError, match="role"):
        option(1, "Help.")


def other_value(field, declared, value):
    if declared.choices:
        return next(choice for choice in declared.choices if choice != value)
    if field.type is bool:
        return not value
    if field.type in (float, float | None):
        return 0.5 if value is None else value / 2 + 0.125
    return (value or 1) * 2 if field.type in (int, int | None) else value


def logits(config, weights=None):
    model_parallel_cuda_manual_seed(1)
    model = build_model(config).eval()
    model.load_state_dict(weights or model.state_dict())
    tokens = torch.arange(8)[None]
    return model(tokens, tokens, None)[..., :11], model.state_dict()


@pytest.mark.parametrize("name", MODELS)
def test_a_flag_that_no_checkpoint_compares_leaves_the_model_as_it_is(name):
    base = GPTConfig.from_flags(MODELS[name], vocab_size=11)
    (expected, weights), tried = logits(base), 0
    for field, declared in options(GPTConfig):
        is_compared = declared.role in OF_THE_MODEL and declared.is_read(base)
        if is_compared or declared.role in (*OF_THE_SPLIT, Role.SPELLING, Role.SPEED) or declared.names_code:
            continue
        change = {field.name: other_value(field, declared, getattr(base, field.name))}
        try:
            config = GPTConfig.from_flags(MODELS[name] | change, vocab_size=11)
            assert config.mlp_activation  # It refuses a clamp or an offset that has no gate to act on.
        except UserError:
            continue
        if not config.fp8 and field.name != "ffn_hidden_size":  # That is the default width of an expert.
            torch.testing.assert_close(logits(config, weights)[0], expected, msg=str(change))
            tried += 1
    assert tried > 30


def checked(flags):
    return validation.validate(validation.read(words(TINY, MOCK, flags)), validation.BuiltInModel)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num-query-groups 2", "--group-query-attention is not given"),
        ("--rope-scaling-factor 32", "--use-rope-scaling is not given"),
        ("--rotary-scaling-factor 4 --position-embedding-type rope", "--position-embedding-type is rope"),
        ("--rotary-base 1e6", "--position-embedding-type is learned_absolute"),
        ("--lr-wsd-decay-iters 3", "--lr-decay-style is linear"),
        ("--moe-router-topk 4", "--num-experts is not given"),
        ("--moe-router-class mine:Router", "--num-experts is not given"),
        ("--kv-lora-rank 64", "--multi-latent-attention is not given"),
    ],
)
def test_a_value_that_would_not_be_read_is_refused(flags, cause):
    with pytest.raises(ConfigError, match=rf"{flags.split()[0]} \S+ would have no effect, as .*{cause}"):
        checked(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-query-groups 4 --rotary-base 10000 --moe-aux-loss-coeff 0 --moe-expert-capacity-factor -1",
        "--num-experts 0 --moe-router-topk 4 --moe-aux-loss-coeff 0.01",
        "--swiglu --no-bias-gelu-fusion --initial-loss-scale 4096",
    ],
    ids=["the value in effect", "experts switched off", "as Megatron's scripts have it"],
)
def test_what_misleads_nobody_is_accepted(flags):
    assert checked(flags).num_query_groups == 4


def test_a_resume_goes_by_the_role_of_what_changed(tmp_path):
    sinkhorn = "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0"
    capacity, base = "--moe-expert-capacity-factor 1", (TINY, MOCK, MOE)
    load, load_capped = ("--load", tmp_path / "usual"), ("--load", tmp_path / "capped")
    commands = {
        "first": ("--exit-interval 2 --save", tmp_path / "usual"),
        "capped": (capacity, "--exit-interval 2 --save", tmp_path / "capped"),
        "whole, capped": (capacity,),
        "mode": (*load, sinkhorn),
        "mode, fine-tuned": (*load, sinkhorn, "--finetune"),
        "capacity": load_capped,
        "capacity, adopted": (*load_capped, "--use-checkpoint-args"),
        "objective": (*load, "--hidden-dropout 0 --moe-router-load-balancing-type seq_aux_loss"),
        "speed": (*load, "--moe-kernel torch --recompute-activations --log-throughput"),
    }
    runs = dict(
        zip(commands, pretrain_each([(*base, *c) for c in commands.values()], check=False), strict=True)
    )
    assert runs["mode"].status and "is sinkhorn now and aux_loss in" in runs["mode"].output
    assert "note: --moe-router-load-balancing-type" in runs["mode, fine-tuned"].output
    assert runs["capacity"].status and "is None now and 1.0 in" in runs["capacity"].output
    assert runs["capacity, adopted"].column("lm loss") == runs["whole, capped"].column("lm loss")[2:]
    assert "(hidden_dropout) is 0.0 now and 0.1 in" in runs["objective"].output
    assert "is seq_aux_loss now and aux_loss in" in runs["objective"].output
    assert "in the checkpoint" not in runs["speed"].output
    assert all(runs[name].column("iteration") == [3, 4] for name in ("objective", "speed"))
