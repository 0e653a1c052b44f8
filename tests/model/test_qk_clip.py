"""QK-clip in a user's own loop: with a learning rate of 0, only the clip moves a weight."""

import pytest
import torch
import torch.utils.checkpoint
from model_runs import MLA, ROPE, TINY, call, make_batch, make_config, make_model
from torch.testing import assert_close

from megatron.core._base.errors import UserError
from megatron.core._kernels import attention as kernels
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.qk_clip import clip_qk
from support.attention_cases import outside_window

BASE = TINY | {"num_layers": 1, "num_attention_heads": 8, "add_bias_linear": False, "qk_clip": True}
KINDS = {
    "plain": {},
    "grouped, gated, windowed": {"num_query_groups": 4, "attention_output_gate": True, "window_size": (3, 0)},
    "latent": MLA,
    "latent, direct queries": MLA | {"q_lora_rank": None},
}
BATCHES = [make_batch(seed=seed) for seed in range(2)]


class Loop:
    def __init__(self, dtype=torch.float64, optimizer="adam", **fields):
        self.config = make_config(**BASE | fields, params_dtype=dtype, bf16=dtype == torch.bfloat16)
        model = make_model(self.config, **ROPE)
        self.attention = model.decoder.layers[0].self_attention
        self.model = DistributedDataParallel(self.config, DistributedDataParallelConfig(), model)
        settings = OptimizerConfig(optimizer=optimizer, lr=0.0, bf16=self.config.bf16)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def step(self, batches=BATCHES, **limits):
        """Return each head's largest logit, from the inputs of the core and not from its record."""
        core, found = self.attention.core_attention, []

        def measure(_, inputs):
            query, key = (x.detach().double() for x in inputs[:2])
            key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
            scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * core.softmax_scale
            hidden = outside_window(16, 16, *self.config.window_size or ())
            found.append(scores.masked_fill(hidden, -torch.inf).amax((0, 2, 3)))

        self.optimizer.zero_grad()
        with core.register_forward_pre_hook(measure):
            for batch in batches:
                call(self.model, batch).mean().backward()
        self.optimizer.step(**limits)
        return torch.stack(found).amax(0)

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.attention.named_parameters()}

    @property
    def recorded(self):
        return self.attention.core_attention.largest_logits.of_last_step


def of_groups(largest, config):
    return largest.view(config.num_query_groups, -1).amax(1)


def with_half_clipped(**fields):
    """Return a loop whose threshold half of the groups pass, and which those are."""
    probe = Loop(**fields, qk_clip_threshold=1e6)
    largest = of_groups(probe.step(), probe.config)
    threshold = largest.quantile(0.5).item()
    return Loop(**fields, qk_clip_threshold=threshold), largest > threshold


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_batch_then_reaches_the_threshold_and_other_heads_keep_their_bits(kind, dtype, tolerance):
    loop, clipped = with_half_clipped(dtype=dtype, qk_clip_alpha=0.3, **KINDS[kind])
    config, before = loop.config, loop.weights()
    first = loop.step()
    assert_close(loop.recorded, first, rtol=tolerance, atol=0)
    after, second = loop.weights(), of_groups(loop.step(), config)
    assert_close(second, of_groups(first, config).clamp(max=config.qk_clip_threshold), rtol=tolerance, atol=0)

    e = (config.qk_clip_threshold / of_groups(first, config)).clamp(max=1)[:, None]
    if config.multi_latent_attention:
        queries = "linear_q_up_proj.weight" if config.q_lora_rank else "linear_q_proj.weight"
        powers = {queries: [0.3] * 8 + [1] * 4, "linear_kv_up_proj.weight": [0.7] * 8 + [0] * 6}
    else:
        rows = 4 * 8 // config.num_query_groups
        of_the_gates = [0] * rows if config.attention_output_gate else []
        powers = {"linear_qkv.weight": [0.3] * rows + of_the_gates + [0.7] * 4 + [0] * 4}
    for name, old in before.items():
        factors = e ** torch.tensor(powers.get(name, [0]), dtype=torch.float64)
        untouched = (factors == 1).flatten() if name in powers else slice(None)
        assert torch.equal(after[name][untouched], old[untouched]), name
        if name in powers:
            assert (factors < 1).any(1).tolist() == clipped.tolist()
            assert_close(after[name].double(), old * factors.view(-1, 1), rtol=tolerance, atol=0)


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_the_master_is_clipped_too_or_the_next_step_would_undo_it(optimizer):
    loop = Loop(torch.bfloat16, optimizer, qk_clip_threshold=0.5)
    assert loop.step().min() > 1
    loop.config.qk_clip_threshold = 1e6
    for _ in range(2):
        assert_close(loop.step(), torch.full((8,), 0.5, dtype=torch.float64), rtol=0.05, atol=0)


def test_a_skipped_step_clips_nothing_and_is_forgotten():
    loop = Loop(qk_clip_threshold=0.5)
    before, both = loop.weights(), loop.step(max_grad_norm=1e-9)
    assert_close(loop.weights(), before, rtol=0, atol=0)
    one = loop.step(BATCHES[:1])
    assert (one < both).any()
    assert_close(loop.recorded, one)


def test_a_step_that_is_finalized_twice_counts_all_its_passes():
    once, twice = (Loop(qk_clip_threshold=0.5) for _ in range(2))
    once.step()
    for batch in BATCHES:
        call(twice.model, batch).mean().backward()
        finalize_model_grads([twice.model])
    twice.optimizer.step()
    assert_close(twice.weights(), once.weights(), rtol=0, atol=0)


def test_clip_qk_after_our_optimizer_only_reports():
    loop = Loop(qk_clip_threshold=0.5)
    largest, clipped = loop.step(), loop.weights()
    assert clip_qk([loop.model]) == pytest.approx(largest.max().item())
    assert_close(loop.weights(), clipped, rtol=0, atol=0)


def step_with_torch(model, optimizer):
    for batch in BATCHES:
        call(model, batch).mean().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_clip_qk_after_a_torch_optimizer_clips_as_ours_does(kind):
    loop = Loop(qk_clip_threshold=0.5, **KINDS[kind])
    model = make_model(loop.config, **ROPE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        largest = loop.step()
        step_with_torch(model, optimizer)
        assert clip_qk([model]) == pytest.approx(largest.max().item())
        assert_close(dict(model.decoder.layers[0].self_attention.named_parameters()), loop.weights())


def test_forgetting_clip_qk_is_an_error():
    model = make_model(make_config(**BASE), **ROPE)
    step_with_torch(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(UserError, match="call clip_qk"):
        call(model, BATCHES[0])


def test_evaluation_does_not_count():
    loop = Loop(qk_clip_threshold=0.5)
    with torch.no_grad():
        call(loop.model, BATCHES[0])
    call(loop.model.eval(), BATCHES[0])
    assert not loop.attention.core_attention.largest_logits.so_far.any()


def test_logits_below_zero_clip_nothing():
    loop = Loop(qk_clip_threshold=1e-3)
    loop.attention.core_attention.register_forward_pre_hook(lambda _, x: (x[0].abs(), -x[1].abs(), *x[2:]))
    before = loop.weights()
    assert loop.step().max() < 0
    assert_close(loop.weights(), before, rtol=0, atol=0)


def test_logging_alone_clips_nothing():
    loop = Loop(qk_clip=False, log_max_attention_logit=True, qk_clip_threshold=1e-3)
    before, largest = loop.weights(), loop.step()
    assert_close(loop.recorded, largest)
    assert_close(loop.weights(), before, rtol=0, atol=0)


def test_recomputation_does_not_search_again(monkeypatch):
    searches, search = [], kernels.attention_and_log_sum_exp
    monkeypatch.setattr(kernels, "attention_and_log_sum_exp", lambda *x: searches.append(1) or search(*x))
    loop = Loop(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    largest = loop.step()
    assert_close(loop.recorded, largest)
    assert len(searches) == len(BATCHES)


def test_a_pass_that_torchs_reentrant_checkpoint_delays_still_counts():
    attention = Loop().attention
    hidden = torch.ones(4, 1, 32, dtype=torch.float64, requires_grad=True)
    torch.utils.checkpoint.checkpoint(
        lambda x: attention(x, None)[0], hidden, use_reentrant=True
    ).sum().backward()
    assert attention.core_attention.largest_logits.so_far.any()


@pytest.mark.parametrize(
    ("fields", "named"), [({"qk_layernorm": True}, "--qk-layernorm"), ({"add_qkv_bias": True}, "biases")]
)
def test_it_warns_where_it_does_less_than_it_promises(fields, named):
    with pytest.warns(UserWarning, match=named):
        Loop(**fields)
