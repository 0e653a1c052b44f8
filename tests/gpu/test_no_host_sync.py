"""Whole bf16 steps on a device that holds no values, so that every read from it shows.

The device is `meta`, since autograd cannot run backward on fake `cuda` tensors without a driver. Our code
asks only whether a tensor is on the CPU, so it takes a GPU's branches.
"""

import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.core import _comm, _device, _rng, tensor_parallel
from megatron.core._kernels import backends, experts
from megatron.core._kernels.linear import wide_linear
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._loop import Trainer
from support.ranks import launch
from support.trainer import MOCK, TINY, run_here, words

META = torch.device("meta")
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "perform_initialization": False}
SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}


def launch_nothing(patch):
    """Triton's launch code runs, and only the kernels do not."""
    from triton.runtime.interpreter import InterpretedFunction

    from megatron.core._kernels._triton.operations import OPERATIONS

    def run(self, *arguments, **keywords):
        assert all(x.device == META for x in arguments if isinstance(x, torch.Tensor))

    patch(InterpretedFunction, "run", run)
    patch(experts, "check_experts", lambda *kind: None)
    patch(backends, "_checked_kernel", lambda backend, operation, *kind: OPERATIONS[operation][0])


@pytest.fixture(params=["auto", "triton_fused"])
def backend(request, monkeypatch):
    if request.param != "auto":
        pytest.importorskip("triton")
        launch_nothing(monkeypatch.setattr)
    return request.param


def test_forward_and_backward_on_fake_tensors(backend):
    """Fake tensors raise on a read and on an operand that was left on the CPU."""
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        num_moe_experts=4,
        moe_aux_loss_coeff=0.01,
        moe_kernel=backend,
        finalize_model_grads_func=finalize_model_grads,
        **BF16,
    )

    def forward_step(batches, model):
        ids = torch.zeros(2, 16, dtype=torch.long, device=META)
        return model(ids, ids, None, labels=ids), lambda losses: (losses.mean(), {})

    with FakeTensorMode():
        with META:
            model = GPTModel(
                config, get_gpt_decoder_block_spec(config), 128, 16, position_embedding_type="rope"
            )
        model = DistributedDataParallel(
            config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
        )
        before = [parameter.main_grad._version for parameter in model.parameters()]
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=[model],
            num_microbatches=1,
            seq_length=16,
            micro_batch_size=2,
        )
    assert all(p.main_grad._version > version for p, version in zip(model.parameters(), before, strict=True))


class Watch(TorchDispatchMode):
    """Notes where a GPU would wait, by file, and answers each read with ones. Mixing devices is an error."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def note(self):
        files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe())]
        self.waits[next(file.name for file in files if {"core", "training"} & {*file.parts[-5:]})] += 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            self.note()
            return 1
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            if args[0].is_meta or not kwargs.get("non_blocking"):
                self.note()
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.is_meta or x.ndim or operation is aten.copy_.default}
        assert len(devices) < 2, f"{operation} mixes devices"
        return operation(*args, **kwargs)


class Uploads(TorchFunctionMode):
    """A tensor made from host data waits for the copy, but on `meta` no operation shows that."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        makers = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor
        if function in makers and result.is_meta and result is not args[0]:
            self.watch.note()
        return result


def waits_in_a_step(commands):
    """For each command line of `pretrain_gpt.py`, the waits in its second step."""
    _device.accelerator = _comm.device = lambda *group: META
    tensor_parallel.model_parallel_cuda_manual_seed = _rng.set_seed  # `meta` has no generators.
    waits, train_step = [], Trainer.train_step

    def start(name, group, result, collective, *arguments):
        assert _comm.size(group) == 1 or all(x.is_meta for x in arguments if torch.is_tensor(x)), name
        return _comm.Pending(result)

    def watched_step(self, data):
        with Watch() as watch, Uploads(watch):
            step = train_step(self, data)
        waits.append(dict(watch.waits))
        return step

    def run(self, stack, train, *others):
        train_step(self, train)  # The first step moves constants to the device.
        watched_step(self, train)

    _comm._start, Trainer.run = start, run
    _comm.start_point_to_point = lambda sends, receives, group: _comm.Pending(lambda: receives)
    if any("triton" in flags for flags in commands):
        launch_nothing(setattr)
    for flags in commands:
        common = f"{TINY} {MOCK} --bf16 --num-experts 8"
        with Watch():  # For the reads while the run is set up.
            ran = run_here(["pretrain", *words(common, flags)])
        assert ran.status == 0, ran.output
    return waits


ONE_BATCH = "--global-batch-size 2 --num-layers 1"
ROPE = "--position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear"
SINKHORN = "--moe-router-load-balancing-type sinkhorn --moe-sinkhorn-max-iters 2"
ROUTING = [
    "--moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.01 --moe-input-jitter-eps 0.01 --log-num-zeros-in-grad",
    f"{SINKHORN} {ROPE} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    """--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01 --moe-router-dtype fp32
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-shared-expert-intermediate-size 32 --calculate-per-token-loss
    --multi-latent-attention --mtp-num-layers 1 --position-embedding-type rope""",
    """--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.01 --reset-attention-mask
    --moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity --eod-mask-loss""",
]


def test_a_step_waits_only_for_the_gradient_norm():
    (waits,) = launch(1, waits_in_a_step, [f"{ONE_BATCH} {flags}" for flags in ROUTING], strict=False)
    assert waits == [{"optimizer.py": 1}] * len(ROUTING)


def test_so_does_a_step_in_triton():
    pytest.importorskip("triton")
    flags = f"{ONE_BATCH} {SINKHORN} {ROPE} --moe-kernel triton"
    assert launch(1, waits_in_a_step, [flags], strict=False) == [[{"optimizer.py": 1}]]


def test_expert_parallelism_adds_one_wait_for_each_layer():
    layouts = [
        "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --use-distributed-optimizer",
        """--expert-model-parallel-size 2 --moe-token-dispatcher-type allgather --global-batch-size 2
        --context-parallel-size 2""",
    ]
    for waits in launch(2, waits_in_a_step, layouts, strict=False):
        assert waits == [{"token_dispatcher.py": 2, "optimizer.py": 1}] * 2


@pytest.mark.slow
def test_a_large_layout_adds_no_more():
    flags = f"""
        {ROPE} {SINKHORN} --num-layers 4 --tensor-model-parallel-size 2 --sequence-parallel
        --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --use-distributed-optimizer
        --overlap-grad-reduce --overlap-param-gather --expert-model-parallel-size 2
        --expert-tensor-parallel-size 1 --moe-token-dispatcher-type alltoall
    """
    assert (
        launch(4, waits_in_a_step, [flags], strict=False)
        == [[{"token_dispatcher.py": 4, "optimizer.py": 1}]] * 4
    )


def test_the_watch_sees_a_wait():
    flags = f"{ONE_BATCH} --moe-kernel torch --disable-bias-linear"
    ((waits,),) = launch(1, waits_in_a_step, [flags], strict=False)
    assert waits == {"_experts_torch.py": 6, "optimizer.py": 1}


@pytest.mark.parametrize(
    ("hidden", "ffn", "count", "topk", "router"),
    [(4096, 14336, 8, 2, None), (2048, 1024, 64, 8, None), (2048, 768, 128, 8, "fp32")],
    ids=["Mixtral", "OLMoE", "Qwen3-30B-A3B"],
)
def test_a_layer_saves_its_input_and_the_first_product(backend, hidden, ffn, count, topk, router):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=4,
        num_moe_experts=count,
        moe_ffn_hidden_size=ffn,
        moe_router_topk=topk,
        moe_router_dtype=router,
        moe_aux_loss_coeff=0.01,
        moe_kernel=backend,
        **BF16,
        **SWIGLU,
    )
    with META:
        layer, x = MoELayer(config), torch.empty(8192, 1, hidden, dtype=torch.bfloat16, requires_grad=True)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.untyped_storage()) or t, lambda t: t):
        layer(x)
    saved -= {parameter.untyped_storage() for parameter in layer.parameters()}
    assert 1 <= sum(s.nbytes() for s in saved) / 8192 / (2 * hidden + 4 * topk * ffn) < 1.15


def test_a_wide_router_has_the_gradients_of_a_cast():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, grad = (
        torch.randn(s, generator=generator) for s in [(5, 2, 8), (3, 8), (3,), (5, 2, 3)]
    )
    leaves = [t.requires_grad_() for t in (x.bfloat16(), weight, bias)]
    got, want = wide_linear(*leaves, torch.float32), F.linear(leaves[0].float(), weight, bias)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, grad)] for y in (got, want)))
