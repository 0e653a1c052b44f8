"""What a user of GPTModel relies on, beside its reference numbers."""

import pytest
import torch
import torch.nn.functional as F
from model_runs import (
    MLA,
    MOE,
    ROPE,
    SWIGLU,
    TINY,
    assert_same,
    call,
    enter,
    make_batch,
    make_config,
    make_model,
)

from megatron.core import tensor_parallel
from megatron.core._base.errors import UserError
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.module import Float16Module
from support.attention_cases import document_starts, other_documents
from support.ranks import launch
from support.reference import relative_error

NOISY = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "moe_input_jitter_eps": 0.1}
ATTENTIONS = {
    "grouped": {"num_query_groups": 2},
    "latent": MLA,
    "window": {"window_size": (5, 0)},
    "dropout": {"attention_dropout": 0.3},
}


def model_of(fields=(), **arguments):
    return make_model(make_config(**TINY | dict(fields)), **ROPE | arguments)


def train(model, steps, between=lambda: None, batch=None):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for step in range(steps):
        between()
        optimizer.zero_grad()
        loss = call(model, batch or make_batch(seed=step)).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kernel", ["auto", "grouped_mm", "torch"])
def test_global_generator_and_uninitialised_memory_change_nothing(kernel):
    def run(disturb):
        disturb()
        model = model_of(MOE | NOISY | MLA | {"mtp_num_layers": 1, "moe_kernel": kernel})
        return train(model, 3, disturb), dict(model.state_dict())

    state = torch.get_rng_state()
    losses, weights = run(lambda: None)
    assert torch.equal(torch.get_rng_state(), state)
    torch.use_deterministic_algorithms(True)  # Which fills every torch.empty with NaN.
    try:
        assert torch.empty(4).isnan().all()
        with torch.random.fork_rng():
            other_losses, other_weights = run(lambda: torch.nn.Linear(8, 8))
    finally:
        torch.use_deterministic_algorithms(False)
    assert other_losses == losses
    assert_same(other_weights, weights, 0)


def test_masks_differ_between_calls_and_weights_between_seeds():
    model, batch = model_of(MOE | NOISY), make_batch()
    assert not torch.equal(call(model, batch), call(model, batch))
    assert torch.equal(call(model.eval(), batch), call(model, batch))
    assert not torch.equal(model_of(seed=1).output_layer.weight, model_of(seed=2).output_layer.weight)


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("means", ["mask", "packing", "none"])
def test_one_document_cannot_see_another(attention, means):
    document, batch = torch.arange(16) >= 7, make_batch(rows=1)
    batch["position_ids"] = batch["position_ids"] - 7 * document
    if means == "mask":
        batch["attention_mask"] = other_documents(document_starts(16, [7]))
    packed = PackedSeqParams("thd", torch.tensor([0, 7, 16])) if means == "packing" else None
    edited = batch | {"tokens": batch["tokens"] + ~document}
    first, second = (
        call(model_of(ATTENTIONS[attention]), b, with_labels=False, packed_seq_params=packed)
        for b in (batch, edited)
    )
    assert torch.equal(first[:, 7:], second[:, 7:]) == (means != "none")


@pytest.mark.parametrize("attention", ["grouped", "latent", "window"])
def test_packed_sequences_equal_separate_ones(attention):
    model, batch = model_of(ATTENTIONS[attention] | {"mtp_num_layers": 1}), make_batch(rows=1)
    batch["loss_mask"] = torch.ones(1, 16)
    separate, mtp_sum = [], 0
    for part in (slice(0, 4), slice(4, 13), slice(13, 16)):
        separate.append(call(model, {key: value[:, part] for key, value in batch.items()}))
        mtp_sum += model.mtp.losses["mtp_1 loss"] * (part.stop - part.start - 1)
    ends = torch.tensor([0, 4, 13], dtype=torch.int32)
    for packed in (
        PackedSeqParams("thd", ends, ends, max_seqlen_q=9, max_seqlen_kv=9),
        PackedSeqParams("thd", torch.tensor([0, 3, 10]), cu_seqlens_q_padded=ends),
    ):
        torch.testing.assert_close(call(model, batch, packed_seq_params=packed), torch.cat(separate, 1))
        torch.testing.assert_close(model.mtp.losses["mtp_1 loss"], mtp_sum / 13)


def test_packed_seq_params_can_be_filled_again():
    model, batch = model_of(ATTENTIONS["grouped"]), make_batch(rows=1)
    reused = PackedSeqParams("thd", torch.tensor([0, 4, 16]))
    first = call(model, batch, with_labels=False, packed_seq_params=reused)
    reused.cu_seqlens_q[1] = 9
    fresh = PackedSeqParams("thd", torch.tensor([0, 9, 16]))
    expected = call(model, batch, with_labels=False, packed_seq_params=fresh)
    assert not torch.equal(first, expected)
    assert torch.equal(call(model, batch, with_labels=False, packed_seq_params=reused), expected)


class PassingOn(DotProductAttention):
    def forward(self, *inputs):
        return super().forward(*inputs)


class RunningSum(DotProductAttention):
    def forward(self, query, key, value, attention_mask):
        return query.cumsum(0).flatten(2)


def test_own_attention_that_would_see_across_packed_sequences_is_refused():
    model, batch = model_of(ATTENTIONS["grouped"]), make_batch(rows=1)
    packed = PackedSeqParams("thd", torch.tensor([0, 7, 16]))
    expected = call(model, batch, with_labels=False, packed_seq_params=packed)
    attention = model.decoder.layers[0].self_attention
    attention.core_attention.__class__ = PassingOn
    assert torch.equal(call(model, batch, with_labels=False, packed_seq_params=packed), expected)
    attention.core_attention.__class__ = RunningSum
    call(model, batch, with_labels=False)
    with pytest.raises(ValueError, match="see across the sequences"):
        call(model, batch, with_labels=False, packed_seq_params=packed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packed_seq_params": PackedSeqParams("thd", torch.tensor([0, 20]))}, "at most the row's 16"),
        ({"packed_seq_params": PackedSeqParams("thd", torch.tensor([0, 9, 4]))}, "must rise"),
        ({"packed_seq_params": PackedSeqParams("sbhd", torch.tensor([0, 16]))}, "thd"),
        ({"packed_seq_params": PackedSeqParams("thd", *torch.tensor([[0, 8], [0, 9]]))}, r"kv \[0, 9\]"),
        (
            {"packed_seq_params": PackedSeqParams("thd", *torch.tensor([[0, 7], [0, 7], [0, 8], [0, 9]]))},
            r"kv_padded \[0, 9\]",
        ),
        ({"attention_mask": torch.zeros(2, 1, 16, 16)}, "bool"),
        ({"attention_mask": torch.zeros(2, 16, dtype=torch.bool)}, r"\[b or 1, 1, 16, 16\]"),
        ({"position_ids": torch.full((2, 16), 32)}, "position 32 .* of 32"),
    ],
)
def test_bad_inputs_are_named(changes, message):
    batch = make_batch()
    inputs = {"input_ids": batch["tokens"], "position_ids": batch["position_ids"], "attention_mask": None}
    with pytest.raises(UserError, match=message):
        model_of(position_embedding_type="learned_absolute")(**inputs | changes)


@pytest.mark.parametrize("left", [0, 3, 300, 598, -1])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_window_equals_its_mask(left, dropout):
    """Long enough for the queries to go in several blocks."""
    batch, distance = make_batch(rows=1, length=600), torch.arange(600)[:, None] - torch.arange(600)
    fields = {"num_layers": 1, "num_attention_heads": 1, "attention_dropout": dropout}
    band = (distance < 0) | (distance > left % 600)
    expected = call(model_of(fields), batch | {"attention_mask": band[None, None]})
    for mask, right in ((None, 9), (torch.zeros(1, 1, 600, 600, dtype=torch.bool), 0)):
        windowed = model_of(fields | {"window_size": (left, right)})
        torch.testing.assert_close(call(windowed, batch | {"attention_mask": mask}), expected)


def test_second_mtp_depth_follows_its_formula():
    model, batch = model_of({"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.6}), make_batch()
    (0 * call(model, batch).sum()).backward()
    rotation = model.rotary_pos_emb(16)
    hidden = model.decoder(model.embedding(batch["tokens"], None), rotary_pos_emb=rotation)
    losses = []
    for depth, part in enumerate(model.mtp.layers, 1):
        tokens, labels, mask = (
            F.pad(batch[k][:, depth:], (0, depth)) for k in ("tokens", "labels", "loss_mask")
        )
        joined = torch.cat([part.enorm(model.embedding(tokens, None)), part.hnorm(hidden)], -1)
        hidden, _ = part.mtp_model_layer(joined @ part.eh_proj.weight.T, rotary_pos_emb=rotation)
        hidden = part.final_layernorm(hidden)
        each = F.cross_entropy(
            (hidden @ model.output_layer.weight.T).permute(1, 2, 0), labels, reduction="none"
        )
        losses.append((each * mask).sum() / mask.sum())
    torch.testing.assert_close(list(model.mtp.losses.values()), losses)
    expected = torch.autograd.grad(0.6 * sum(losses) / 2, model.parameters())
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def _vocabulary(layout):
    added = enter(layout)
    model = model_of(added, vocab_size=128 * added["tensor_model_parallel_size"], unpadded_vocab_size=65)
    batch = make_batch(vocabulary=65)
    for key, wrong in (("tokens", 65), ("tokens", 300), ("tokens", -1), ("labels", 65), ("labels", 300)):
        spoilt = batch[key].clone()
        spoilt[1, 3] = wrong
        with pytest.raises(UserError, match=f" {wrong} is outside the vocabulary of 65"):
            call(model, batch | {key: spoilt})
    logits = call(model, batch, with_labels=False)
    torch.testing.assert_close(
        tensor_parallel.vocab_parallel_cross_entropy(logits, batch["labels"]), call(model, batch)
    )
    return call(model, batch).detach(), call(model, batch, False, runtime_gather_output=True).detach()


def test_vocabulary_padding_is_left_out_and_wrong_ids_are_refused():
    batch = make_batch(vocabulary=65)
    unpadded = call(model_of(vocab_size=65), batch, with_labels=False)
    expected = F.cross_entropy(unpadded.mT, batch["labels"], reduction="none")
    for losses, logits in [_vocabulary("tp1"), *launch(2, _vocabulary, "tp2")]:
        torch.testing.assert_close(losses, expected)
        torch.testing.assert_close(logits[..., :65], unpadded)
        assert logits.isfinite().all() and not logits.softmax(-1)[..., 65:].any()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
@pytest.mark.parametrize("fp32_residual", [False, True])
def test_half_precision_follows_fp32(precision, tolerance, fp32_residual):
    fields = MOE | MLA | SWIGLU | {"mtp_num_layers": 1, "moe_router_topk": 4, "moe_aux_loss_coeff": 0.1}
    full = model_of(fields)
    half = model_of(fields | {precision: True, "fp32_residual_connection": fp32_residual})
    wrapped, batch = Float16Module(half.config, half), make_batch()
    assert wrapped.state_dict().keys() == full.state_dict().keys()
    assert call(wrapped, batch, with_labels=False).dtype == torch.float32
    assert call(wrapped, batch, with_labels=False, fp32_output=False).dtype.itemsize == 2
    got, expected = call(wrapped, batch), call(full, batch)
    assert got.dtype == torch.float32 and relative_error(got, expected) < tolerance
    (got.mean() + expected.mean()).backward()
    grads = [{key: p.grad for key, p in model.named_parameters()} for model in (half, full)]
    assert_same(*grads, 3 * tolerance)


def reported_config(**changes):
    """The call in the report of Megatron's Sinkhorn slowdown."""
    # fmt: off
    return TransformerConfig(**dict(  # noqa: C408
        tensor_model_parallel_size=1, context_parallel_size=1, pipeline_model_parallel_size=1,
        expert_model_parallel_size=2, num_layers=32, hidden_size=4096, num_attention_heads=32,
        layernorm_epsilon=1e-05, add_bias_linear=False, activation_func=F.silu, num_moe_experts=8, fp8=None,
        normalization="RMSNorm", moe_router_load_balancing_type="sinkhorn", moe_router_topk=2,
        moe_grouped_gemm=True, moe_aux_loss_coeff=0.0, moe_z_loss_coeff=None, moe_input_jitter_eps=None,
        moe_token_dropping=False,
    ) | changes)
    # fmt: on


def _train_reported_config():
    enter("ep2")
    spec = get_gpt_layer_local_spec(num_experts=8, moe_grouped_gemm=True)
    with torch.device("meta"):
        experts = GPTModel(reported_config(), spec, 32000, 4096).decoder.layers[31].mlp.experts
    assert experts.linear_fc1.weight.shape == (4, 16384, 4096)
    small = reported_config(num_layers=2, hidden_size=32, num_attention_heads=4)
    return train(GPTModel(small, spec, 64, 16), 8, batch=make_batch())


def test_the_reported_config_constructs_and_trains():
    config = reported_config()
    assert not config.gated_linear_unit
    assert (config.hidden_dropout, config.params_dtype) == (0.1, torch.float32)
    for losses in launch(2, _train_reported_config):
        assert losses[-1] < 0.8 * losses[0]
