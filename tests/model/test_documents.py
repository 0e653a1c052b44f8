"""Attention that stops at documents: the same model as with a dense mask, in memory linear in the length."""

import copy
import pickle

import pytest
import torch
from model_runs import MLA, MOE, ROPE, TINY, call, enter, make_batch, make_config, make_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._step.microbatches import Microbatch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.utils import get_batch_on_this_cp_rank
from support.attention_cases import dense_attention, document_starts, other_documents
from support.ranks import launch

CPU = torch.device("cpu")
STARTS = document_starts(16, [1, 7, 8], [11])
NOISY = {"attention_dropout": 0.2, "hidden_dropout": 0.1}
MODELS = {
    "grouped": MOE | NOISY | {"num_query_groups": 2, "mtp_num_layers": 1},
    "latent": MLA | {"recompute_granularity": "selective"},
    "window": {"window_size": (3, 0), "attention_kernel": "torch"} | NOISY,
}


def model_of(fields=None):
    return make_model(make_config(**TINY | (fields or {})), **ROPE)


def results(model, batch, **more):
    losses = call(model, batch, **more)
    losses.sum().backward()
    return losses.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


class Watch(TorchDispatchMode):
    """Counts operators, and notes the most elements in any result."""

    def __init__(self):
        super().__init__()
        self.operators = self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.operators, self.largest = self.operators + 1, max([self.largest, *sizes])
        return result


def watched_step(fields, length, cuts, means):
    """The watch, and the bytes saved for backward."""
    model, batch, saved = model_of(fields), make_batch(length=length), {}
    starts = document_starts(length, cuts, cuts[1:])

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    packed = PackedSeqParams("thd", torch.tensor([0, *cuts, length])) if means == "sequences" else None
    with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        if means == "documents":
            batch["attention_mask"] = DocumentMask(starts, None, CPU)
        if means == "mask":
            batch["attention_mask"] = other_documents(starts)
        results(model, batch, packed_seq_params=packed)
    return watch, sum(saved.values())


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("means", ["documents", "sequences", "window", "mask"])
def test_memory_is_linear_in_the_length_unless_a_mask_is_passed(kernel, means):
    fields = {"num_layers": 1, "num_attention_heads": 1, "attention_dropout": 0.1, "attention_kernel": kernel}
    fields |= {"window_size": (200, 0)} if means == "window" else {}
    (short, short_saved), (long, long_saved) = (
        watched_step(fields, length, [5, 99], means) for length in (512, 1024)
    )
    is_linear = means != "mask"
    assert (long.largest <= 2 * short.largest) == is_linear
    assert (long_saved <= 2 * short_saved) == is_linear


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("means", ["documents", "sequences"])
def test_more_documents_take_no_more_operators(kernel, means):
    fields = {"num_layers": 1, "attention_kernel": kernel}
    _, few, many = (watched_step(fields, 64, cuts, means)[0] for cuts in ([9], [9], [*range(1, 64, 2)]))
    assert few.operators == many.operators


@pytest.mark.parametrize("name", MODELS)
def test_documents_train_as_their_mask_does(name):
    mask = DocumentMask(STARTS, None, CPU)
    described = results(model_of(MODELS[name]), make_batch() | {"attention_mask": mask})
    masked = results(model_of(MODELS[name]), make_batch() | {"attention_mask": other_documents(STARTS)})
    assert_close(described, masked, rtol=1e-5, atol=1e-5)
    assert mask._dense is None
    assert not torch.allclose(described[0], call(model_of(MODELS[name]), make_batch()), atol=1e-2)


def on_a_context_rank():
    fields, found = MODELS["grouped"] | enter("cp2"), []
    group = parallel_state.get_context_parallel_group()
    for mask in DocumentMask(STARTS, None, CPU), other_documents(STARTS):
        batch = get_batch_on_this_cp_rank(make_batch() | {"attention_mask": mask}, group)
        found.append(results(model_of(fields), batch))
        assert getattr(batch["attention_mask"], "_dense", None) is None
    return found


def test_so_they_do_on_context_parallel_ranks():
    whole = call(model_of(MODELS["grouped"]), make_batch() | {"attention_mask": other_documents(STARTS)})
    chunks = whole.detach().chunk(4, dim=1)
    for rank, (described, masked) in enumerate(launch(2, on_a_context_rank)):
        assert_close(described, masked, rtol=1e-5, atol=1e-5)
        assert_close(described[0], torch.cat([chunks[rank], chunks[3 - rank]], dim=1))


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("shape", [(2, 1), (1, 1), (2, 4)])
def test_a_callers_mask_alone_says_what_is_seen(kernel, shape):
    """It may show later tokens, and hide a whole row."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(16, 2, heads, 8, generator=generator) for heads in (4, 2, 2))
    mask = torch.rand(*shape, 16, 16, generator=generator) < 0.6
    mask[0, :, 5] = True
    module = DotProductAttention(make_config(**TINY, num_query_groups=2, attention_kernel=kernel), 1)
    expected, _ = dense_attention(query, key, value, mask, 8**-0.5)
    assert_close(module(query, key, value, mask), expected.flatten(2))


def test_a_kernel_that_takes_no_mask_refuses_one():
    module, x = DotProductAttention(make_config(**TINY, attention_kernel="flash"), 1), torch.ones(4, 1, 4, 8)
    with pytest.raises(UserError, match="flash takes no attention_mask"):
        module(x, x, x, torch.zeros(1, 1, 4, 4, dtype=torch.bool))


def test_other_code_finds_an_ordinary_tensor():
    expected = other_documents(STARTS)
    uses = [
        lambda mask: ~~mask,
        lambda mask: torch.cat([mask[:1], mask[1:]]),
        lambda mask: torch.zeros(()).masked_fill(mask, 1).bool(),
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: pickle.loads(pickle.dumps(mask)),
        copy.deepcopy,
    ]
    for use in uses:
        assert torch.equal(use(DocumentMask(STARTS, None, CPU)), expected)


def test_a_change_to_the_mask_counts():
    losses = []
    for mask in DocumentMask(STARTS, None, CPU), other_documents(STARTS):
        mask[:, :, :, 0] = False
        mask |= torch.arange(16) == 12
        losses.append(call(model_of(), make_batch() | {"attention_mask": mask}))
    assert_close(*losses)


def test_a_callers_own_attention_gets_the_values():
    class Own(torch.nn.Module):
        def forward(self, query, key, value, mask):
            return dense_attention(query, key, value, mask, 8**-0.5)[0].flatten(2)

    model, batch = model_of(), make_batch()
    expected = call(model, batch | {"attention_mask": other_documents(STARTS)})
    model.decoder.layers[1].self_attention.core_attention = Own()
    assert_close(call(model, batch | {"attention_mask": DocumentMask(STARTS, None, CPU)}), expected)


@pytest.mark.more
@pytest.mark.parametrize("fields", [NOISY, MODELS["latent"]], ids=["dropout", "latent"])
def test_a_compiled_layer_is_one_graph_for_all_documents(fields, compiler):
    layer = model_of(fields).decoder.layers[0]
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    x = torch.randn(16, 2, 32, requires_grad=True)
    for starts in STARTS, document_starts(16, [], [*range(16)]):
        microbatch = Microbatch(first_sample=0, boundaries=DocumentMask(starts, None, CPU).boundaries(None))
        outputs = [run(x, microbatch=microbatch)[0] for run in (compiled, layer)]
        gradients = [torch.autograd.grad(output.square().sum(), x) for output in outputs]
        assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]), rtol=1e-4, atol=1e-4)
    assert compiler.frame_count == 1
