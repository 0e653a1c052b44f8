"""The output layer is called as in Megatron, may be hooked or replaced, and gives finite padding."""

import pytest
import torch
import torch.nn.functional as F
from model_runs import ROPE, TINY, call, enter, make_batch, make_config, make_model
from torch import nn

from megatron.core import tensor_parallel
from megatron.core._base.errors import UserError
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from support.ranks import launch

PADDED = {"vocab_size": 256, "unpadded_vocab_size": 65}


def build(fields=None, tied=False, **arguments):
    config = make_config(**TINY | {"num_layers": 1} | (fields or {}))
    return make_model(config, share_embeddings_and_output_weights=tied, **ROPE, **arguments)


class Head(nn.Linear):
    """Whole on every rank, as the value heads of RL trainers are."""

    def __init__(self, outputs, is_split=False):
        torch.manual_seed(0)
        super().__init__(32, outputs)
        self.is_split = is_split

    def forward(self, input_, weight=None, runtime_gather_output=None):
        values = super().forward(input_)
        if self.is_split:
            values = tensor_parallel.gather_from_sequence_parallel_region(values, False)
        return values, None


class Wrapped(nn.Sequential):
    def forward(self, *inputs, **keywords):
        return self[0](*inputs, **keywords)


def last_hidden(model, batch):
    return model.decoder(model.embedding(batch["tokens"], None), rotary_pos_emb=model.rotary_pos_emb(16))


def loss_and_gradients(model):
    losses = call(model, make_batch())
    losses.mean().backward()
    return losses.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("tied", [False, True])
def test_it_is_called_as_in_megatron(tied):
    model, hidden = build(tied=tied), torch.randn(16, 2, 32)
    weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
    logits, bias = model.output_layer(hidden, weight=weight if tied else None, runtime_gather_output=None)
    torch.testing.assert_close(logits, hidden @ weight.T)
    assert bias is None


def hooks_and_patches_see_logits(fields):
    def patch(layer, seen):
        forward = layer.forward
        layer.forward = lambda *a, **k: seen.append(result := forward(*a, **k)) or result

    def hook(layer, seen):
        layer.register_forward_hook(lambda _, inputs, result: seen.append(result))

    width = 256 // fields.get("tensor_model_parallel_size", 1)
    for watch, tied in (hook, False), (hook, True), (patch, True):
        fused, watched = (build(fields | {"mtp_num_layers": 1}, tied, **PADDED) for _ in range(2))
        watch(watched.output_layer, seen := [])
        torch.testing.assert_close(loss_and_gradients(watched), loss_and_gradients(fused))
        assert [(logits.shape, bias) for logits, bias in seen] == [((16, 2, width), None)] * 2


def test_hooks_and_patches_see_logits():
    hooks_and_patches_see_logits({})


def test_a_hook_may_change_the_logits():
    model, batch = build(), make_batch()
    logits = call(model, batch, with_labels=False)
    model.output_layer.register_forward_hook(lambda _, inputs, result: (result[0] / 2, None))
    expected = F.cross_entropy(logits.mT / 2, batch["labels"], reduction="none")
    torch.testing.assert_close(call(model, batch), expected)


def with_other_heads(fields):
    results, is_split = [], fields.get("sequence_parallel", False)
    for outputs in 1, 64:
        model = build(fields, tied=True)
        model.output_layer = Head(outputs, is_split)
        result = call(model, make_batch(), with_labels=outputs > 1)
        result.sum().backward()
        results += [result.detach(), model.decoder.layers[0].mlp.linear_fc2.weight.grad[:, :24]]
    model.output_layer = Head(1, is_split)
    with pytest.raises(UserError, match=r"(?i)label"):
        call(model, make_batch())
    return results


def test_another_head_takes_its_place():
    values, _, losses, _ = with_other_heads({})
    batch = make_batch()
    hidden = last_hidden(build(), batch).transpose(0, 1)
    torch.testing.assert_close(values, Head(1)(hidden)[0])
    expected = F.cross_entropy(Head(64)(hidden)[0].mT, batch["labels"], reduction="none")
    torch.testing.assert_close(losses, expected)


def test_a_head_must_return_a_pair():
    model = build()
    model.output_layer.register_forward_hook(lambda _, inputs, result: result[0])
    with pytest.raises(UserError, match=r"\(logits, None\)"):
        call(model, make_batch())


def padding_has_no_probability(fields):
    """The hidden states are ones, so a weight's rows are their logits."""
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        layer = build(fields, **PADDED).output_layer.to(dtype)
        weight = torch.zeros_like(layer.weight)
        for level in 0, 30, -100, -20000, -60000 if dtype == torch.float16 else -1e12:
            weight[:, 0] = torch.linspace(level - 5, level, len(weight))
            logits, _ = layer(torch.ones(2, 1, 32, dtype=dtype), weight, runtime_gather_output=True)
            for temperature in (0.01, 0.1, 0.7, 1, 2, 4) if level > -1000 else (1, 2):
                for scaled in logits / temperature, logits.float() / temperature:
                    probs = scaled.softmax(-1)
                    assert scaled.isfinite().all() and not probs[..., 65:].any(), (dtype, level, temperature)
                    assert (probs * scaled).sum(-1).isfinite().all()
                    torch.testing.assert_close(probs[..., :65], scaled[..., :65].softmax(-1))


def test_padding_has_no_probability():
    padding_has_no_probability({})


def test_entropy_and_its_gradient_ignore_padding():
    found = []
    for model in build(**PADDED), build(vocab_size=65):
        logits = call(model, make_batch(), with_labels=False)
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
        entropy.mean().backward()
        found.append((entropy, model.output_layer.weight.grad[:65]))
        assert not model.output_layer.weight.grad[65:].any()
    torch.testing.assert_close(*found)


def on_two_ranks():
    padding_has_no_probability(enter("tp2"))
    hooks_and_patches_see_logits(enter("tp2-sp"))
    heads = [with_other_heads(enter(layout)) for layout in ("tp2", "tp2-sp")]

    model = build(enter("pp2") | {"num_layers": 2, "pipeline_dtype": torch.float32}, tied=True)
    if model.post_process:
        with pytest.raises(UserError, match="tied embedding"):
            model.output_layer = Head(1)
        model.set_input_tensor(torch.randn(16, 2, 32))
        expected = call(model, make_batch())
        model.output_layer = Wrapped(model.output_layer)
        torch.testing.assert_close(call(model, make_batch()), expected)

    for fields in {"use_megatron_fsdp": True}, {"overlap_param_gather": True, "overlap_grad_reduce": True}:
        model = build(enter("dp2"))
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, **fields)
        DistributedDataParallel(model.config, ddp_config, model)
        assert model.output_layer.may_fuse_the_loss  # The library's own hooks do not cost it.
    return heads


@pytest.mark.more
def test_in_parallel():
    for heads in launch(2, on_two_ranks)[0]:
        torch.testing.assert_close(heads, with_other_heads({}), rtol=1e-4, atol=1e-4)


def test_the_model_takes_megatrons_arguments_in_their_order_and_refuses_a_cache():
    model, batch = build(**PADDED).eval(), make_batch()
    inputs = (batch["tokens"], None, None)
    passed_on = model(*inputs, None, None, None, None, {}, True, inference_params=None)
    assert torch.equal(passed_on, model(*inputs))
    for name in ("inference_context", "inference_params", "extra_block_kwargs"):
        with pytest.raises(UserError, match=name):
            model(*inputs, **{name: {"cache": 1}})
