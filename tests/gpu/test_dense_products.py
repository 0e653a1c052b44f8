"""On a GPU, no weight's gradient is rounded to 16 bits on its way, and the output layer stays aligned."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks._operations import call
from megatron.core._kernels.cross_entropy import linear_cross_entropy
from megatron.training._loop import Trainer
from support import rehearsal
from support.loss_cases import assert_matches, expected_linear, make_inputs
from support.rehearsal import operations
from support.trainer import MOCK, MOE, TINY, run_here, words

IN_TORCH = " ".join(
    f"--{operation}-kernel torch"
    for operation in ("moe", "router", "attention", "norm", "rope", "activation", "dropout", "loss")
)
# No activation has the shape of a weight: a micro-batch has 7 x 3 tokens.
SIZES = """
    --bf16 --seq-length 7 --max-position-embeddings 57 --micro-batch-size 3 --global-batch-size 6
    --train-iters 1 --ffn-hidden-size 48
"""
MODELS = {
    "biases, learnt positions and a dense layer": "--moe-layer-freq [0,1]",
    "a gated shared expert": "--moe-shared-expert-intermediate-size 56 --moe-shared-expert-gate --swiglu",
    "latent attention and two predictions": """
        --multi-latent-attention --q-lora-rank 24 --kv-lora-rank 40 --qk-head-dim 8 --qk-pos-emb-head-dim 8
        --v-head-dim 8 --position-embedding-type rope --disable-bias-linear --mtp-num-layers 1
        --untie-embeddings-and-output-weights""",
}


class Products(TorchDispatchMode):
    """Collects the operands and results of matrix products."""

    def __init__(self):
        super().__init__()
        self.matrices = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = call(operation, args, kwargs or {})
        if operation.overloadpacket.__name__ in ("mm", "addmm"):
            self.matrices += [value for value in (*args, result) if isinstance(value, torch.Tensor)]
        return result


def narrow_results_shaped_like_a_matrix(flags):
    forward_backward, compute, found = Trainer._forward_backward, operations._compute, set()

    def watched(trainer, *arguments, **keywords):
        shapes = {weight.shape[-2:] for weight in trainer.model[0].parameters() if weight.ndim > 1}
        shapes |= {shape[::-1] for shape in shapes}

        def computed(operator, *given):
            result = compute(operator, *given)
            if getattr(result, "dtype", None) == torch.bfloat16 and result.shape in shapes:
                found.add(f"{operator.overloadpacket.__name__} {list(result.shape)}")
            return result

        with patch.object(operations, "_compute", computed):
            return forward_backward(trainer, *arguments, **keywords)

    Trainer._forward_backward = watched
    run = run_here(["pretrain", *words(TINY, MOCK, MOE, SIZES, IN_TORCH, flags)])
    assert run.status == 0, run.output
    return found


@pytest.mark.parametrize("model", MODELS)
def test_no_16_bit_result_has_a_weights_shape(model):
    assert rehearsal.launch(1, narrow_results_shaped_like_a_matrix, MODELS[model]) == [set()]


def test_a_card_without_wide_products_shows_what_that_check_finds():
    (found,) = rehearsal.launch(1, narrow_results_shaped_like_a_matrix, "", capability=(7, 0))
    assert "mm [96, 32]" in found


@pytest.mark.parametrize("tokens", [4096, 8192])
def test_an_odd_vocabulary_leaves_the_output_products_aligned(tokens):
    """Qwen3's. The second batch takes several chunks."""
    with torch.device("meta"):
        hidden = torch.empty(tokens, 2048, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(151936, 2048, dtype=torch.bfloat16, requires_grad=True)
        weight.main_grad, labels = torch.empty(weight.shape), torch.zeros(tokens, dtype=torch.long)
    with Products() as products:
        linear_cross_entropy(hidden, weight, labels, 151669, kernel="torch").sum().backward()
    assert len(products.matrices) >= 3 * 3
    for matrix in products.matrices:
        numbers = *matrix.shape, max(matrix.stride()), matrix.storage_offset()
        assert not any(number % 8 for number in numbers), numbers


def loss_with_garbage_in_the_padding():
    hidden, weight, labels, grad = make_inputs(50, 64, torch.bfloat16)
    expected = expected_linear(hidden, weight, labels, grad, 50)
    weight.data[50:] = torch.tensor([1e4, torch.nan, torch.inf, -torch.inf]).repeat(2)
    hidden, weight = (x.detach().cuda().requires_grad_() for x in (hidden, weight))
    loss = linear_cross_entropy(hidden, weight, labels.cuda(), 50, kernel="torch")
    results = [loss, *torch.autograd.grad(loss, [hidden, weight], grad.cuda())]
    assert_matches([result.cpu() for result in results], expected, torch.bfloat16)


def test_the_padding_changes_no_result():
    rehearsal.launch(1, loss_with_garbage_in_the_padding)
