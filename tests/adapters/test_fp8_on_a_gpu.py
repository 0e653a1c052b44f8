"""What FP8 experts ask of a GPU: counted on meta tensors without the library's own work, and rehearsed."""

from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from adapter_support import install
from torch.multiprocessing.reductions import StorageWeakRef

from megatron._tools import plan as plan_tool
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import _costs
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from support import rehearsal
from support.ranks import launch

pytest.importorskip("triton")

TOKENS = 4096
MODELS = {
    "mixtral": {"hidden_size": 4096, "ffn_hidden_size": 14336, "num_moe_experts": 8, "moe_router_topk": 2},
    "qwen3": {"hidden_size": 2048, "ffn_hidden_size": 768, "num_moe_experts": 128, "moe_router_topk": 8},
}
COMMON = {"num_layers": 1, "num_attention_heads": 32, "bf16": True, "params_dtype": torch.bfloat16}
COMMON |= {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}


class Count(NamedTuple):
    """Of one layer's experts, forward and backward."""

    kinds: Counter
    glue_bytes: int
    kept_bytes: int


def count(model, setup, fields):
    from benchmarks._meta_h100 import META, h100
    from benchmarks._operations import GLUE, Experts, Recorder

    install()
    config = TransformerConfig(**COMMON | MODELS[model] | fields, perform_initialization=False)
    hidden, ffn, experts, topk = MODELS[model].values()
    matrices = (2 * ffn, hidden), (hidden, ffn)
    # Half of the experts have a row too many, and the others one too few.
    ends = (TOKENS * topk // experts + torch.tensor([1, -1]).repeat(experts // 2)).cumsum(0).int()
    recorder, kept = Recorder(Experts(experts, TOKENS * topk, matrices), lambda _: ends), {}

    def keep(tensor):
        kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    with h100(setup, recorder):
        with META:
            layer = MoELayer(config).experts
            tokens = torch.empty(TOKENS, hidden, dtype=torch.bfloat16, requires_grad=True)
            probs = torch.empty(TOKENS, topk, requires_grad=True)
            routing = Routing(torch.empty(TOKENS, topk, dtype=torch.long), probs)
        for weight in layer.parameters():
            weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
        recorder.operations.clear()
        with recorder, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = layer(tokens, routing, None)
            output.backward(torch.empty_like(output))
    assert all(weight.grad is None for weight in layer.parameters())
    kinds = Counter(operation.kind for operation in recorder.operations)
    glue = sum(operation.bytes for operation in recorder.operations if operation.kind == GLUE)
    return Count(kinds, glue, sum(kept.values()))


def count_all():
    cases = [(model, setup) for model in MODELS for setup in ("triton", "fallback")]
    in_fp8 = {case: count(*case, {"fp8": "hybrid"}) for case in cases}
    return in_fp8 | {(model, "bf16"): count(model, "triton", {"moe_kernel": "triton"}) for model in MODELS}


@pytest.fixture(scope="module")
def counts():
    return launch(1, count_all)[0]


@pytest.mark.parametrize("model", MODELS)
def test_fp8_has_no_more_glue_than_bf16_and_one_host_read(counts, model):
    fused, fallback, bf16 = (counts[model, setup] for setup in ("triton", "fallback", "bf16"))
    assert fused.kinds["host read"] == fallback.kinds["host read"] == 1
    assert fused.kinds["glue"] <= bf16.kinds["glue"] + 3 and fallback.kinds["glue"] <= 42
    assert fused.glue_bytes <= bf16.glue_bytes
    assert fallback.glue_bytes <= {"mixtral": 8.1e9, "qwen3": 2.6e9}[model]


@pytest.mark.parametrize("model", MODELS)
def test_the_plan_has_what_the_experts_keep(counts, model):
    hidden, ffn, experts, topk = MODELS[model].values()
    flags = f"""
        --num-layers 1 --num-attention-heads 32 --hidden-size {hidden} --ffn-hidden-size {ffn} --swiglu
        --num-experts {experts} --moe-router-topk {topk} --disable-bias-linear --bf16 --fp8-format hybrid
        --seq-length {TOKENS} --max-position-embeddings {TOKENS} --micro-batch-size 1 --vocab-size 1024
        --world-size 1 --device h100"""
    run = plan_tool.read(flags.split()).run
    planned = _costs.of_experts(run.scenario)
    assert planned.kept == pytest.approx(counts[model, "triton"].kept_bytes, rel=0.002)


def install_on_the_card():
    install(runs_on="cuda")


@pytest.mark.more
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--fp8-recipe delayed"),
        (2, "--fp8-recipe tensorwise --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"),
        (2, "--fp8-recipe blockwise --expert-model-parallel-size 2 --moe-token-dispatcher-type allgather"),
    ],
)
def test_a_rehearsed_run_takes_our_kernels_and_waits_once_a_layer(tiny_run, ranks, layout):
    others = "--norm-kernel torch --rope-kernel torch --dropout-kernel torch --loss-kernel torch"
    flags = tiny_run, "--bf16 --train-iters 3 --fp8-format hybrid", others, layout
    commands = [flags, (*flags, "--moe-kernel transformer_engine")]
    fused, plain = rehearsal.pretrain_each(commands, ranks, install_on_the_card, limits_waits=False)
    assert "experts: triton" in fused.output and "experts: torch" in plain.output
    passes = 2 * 2 // ranks  # Layers x micro-batches.
    launches = {name: fused.launches[name] / (3 * ranks * passes) for name in ("_act", "_dact", "_product")}
    assert launches == {"_act": 1, "_dact": 1, "_product": 0} and not plain.launches["_act"]
    for column in ("lm loss", "grad norm"):
        assert fused.column(column) == pytest.approx(plain.column(column), rel=2e-2)
    for of_rank in fused.waits:
        assert len(of_rank[-1]) == passes + 1, of_rank[-1]  # And the gradient's norm.
