"""Count what one layer asks of an H100, and model the rate of a whole step. It needs no GPU.

    python -m benchmarks.gpu_budget [--model MODEL ...] [--setup SETUP ...] [--list]

The real layers run forward and backward on meta tensors. docs/performance.md has the rules of counting.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import comb
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import _step_model
from benchmarks._meta_h100 import META, SETUPS, h100
from benchmarks._operations import ALL_TO_ALL, GEMM, GLUE, HOST_READ, Experts, Operation, Recorder
from megatron._tools import plan as plan_tool
from megatron.core import parallel_state
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.training._plan.plan import Plan
from megatron.training.arguments import core_transformer_config_from_args

RECIPES = Path(__file__).resolve().parents[1] / "examples" / "recipes"
_DOCUMENT = 100
"""Tokens in each, where a row is packed with documents."""


@dataclass(frozen=True)
class Recipe:
    name: str
    gpus: int
    tokens: int
    """In the tokenizer, which has fewer than the table has rows."""
    table_rows: int
    moe_kernel: str = "auto"

    def plan(self, more_flags: str = "") -> Plan:
        recipe = ["--yaml-cfg", str(RECIPES / f"{self.name}.yaml")]
        own = f"--world-size {self.gpus} --vocab-size {self.table_rows} --moe-kernel {self.moe_kernel}"
        return plan_tool.read([*recipe, *own.split(), *more_flags.split()])


MODELS = {
    "mixtral": Recipe("mixtral-8x7b", 64, 32000, 32000),
    "qwen3": Recipe("qwen3-30b-a3b", 32, 151669, 151936),
}


@dataclass(frozen=True)
class Listing:
    """One micro-batch, forward and backward."""

    kernels: dict[str, str]
    layer: list[Operation]
    layer_with_documents: list[Operation]
    embedding: list[Operation]
    output: list[Operation]


def list_operations(recipe: Recipe, setup: str, ep: int) -> Listing:
    flags = f"--num-layers 1 --pipeline-model-parallel-size 1 --expert-model-parallel-size {ep}"
    args = recipe.plan(flags).run.args
    config = core_transformer_config_from_args(args)
    config.perform_initialization = False
    tokens, hidden, ffn = args.seq_length, config.hidden_size, config.moe_ffn_hidden_size
    matrices = (2 * ffn, hidden), (hidden, ffn)
    experts = Experts((args.num_moe_experts or 0) // ep, tokens * config.moe_router_topk, matrices)
    recorder = Recorder(experts, partial(_balanced_splits, config, tokens))
    ids = torch.empty(1, tokens, dtype=torch.long, device=META)
    stream = torch.empty(tokens, 1, hidden, dtype=config.params_dtype, device=META, requires_grad=True)

    def stage(spec: Any, pre_process: bool, post_process: bool) -> GPTModel:
        with META:
            model = GPTModel(
                config,
                spec,
                recipe.table_rows,
                tokens,
                pre_process,
                post_process,
                position_embedding_type="rope",
                unpadded_vocab_size=recipe.tokens,
            )
        model.set_input_tensor(stream)
        return model

    with _ranks(ep), h100(setup, recorder) as kernels:
        no_layers = TransformerBlockSubmodules([])
        first, last = stage(no_layers, True, False), stage(no_layers, False, True)
        middle = stage(get_gpt_decoder_block_spec(config), False, False)
        (layer,) = middle.decoder.layers
        calls = []
        layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        with recorder:  # To learn what the model passes to a layer.
            middle(ids, ids, None)
            middle(ids, ids, DocumentMask(torch.arange(tokens)[None] // _DOCUMENT * _DOCUMENT, None, META))
        (arguments, keywords), (_, with_documents) = calls
        return Listing(
            kernels,
            _record(recorder, middle, stream, lambda: layer(*arguments, **keywords)[0]),
            _record(recorder, middle, stream, lambda: layer(*arguments, **with_documents)[0]),
            _record(recorder, first, stream, lambda: first(ids, ids, None)),
            _record(recorder, last, stream, lambda: last(ids, ids, None, labels=ids)),
        )


def _record(
    recorder: Recorder, model: GPTModel, stream: Tensor, forward: Callable[[], Tensor]
) -> list[Operation]:
    """Record the second of two passes, since the first moves constants to the device."""
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    with DistributedDataParallel(model.config, ddp_config, model).no_sync():
        for _ in range(2):
            stream.grad, recorder.operations = None, []
            with recorder:
                output = forward()
                output.backward(torch.empty_like(output))
    return recorder.operations


@contextmanager
def _ranks(ep: int) -> Iterator[None]:
    """Make this process the first of `ep` ranks, whose collectives return at once."""
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=ep)
    try:
        parallel_state.initialize_model_parallel(expert_model_parallel_size=ep)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _balanced_splits(config: TransformerConfig, tokens: int, asked: Tensor) -> Tensor:
    """Return what the dispatcher would read if every choice of experts were equally likely."""
    experts, topk = config.num_moe_experts or 0, config.moe_router_topk
    ranks = config.expert_model_parallel_size
    if asked.shape != (2, 2, ranks):
        raise RuntimeError(f"The host reads a tensor of shape {list(asked.shape)}; say here what it holds.")
    passes_a_rank_by = comb(experts - experts // ranks, topk) / comb(experts, topk)
    rows, choices = round(tokens * (1 - passes_a_rank_by)), tokens * topk // ranks
    return torch.tensor([rows, choices], dtype=asked.dtype).view(1, 2, 1).repeat(2, 1, ranks)


def counts(operations: Sequence[Operation]) -> dict[str, float]:
    kinds = Counter(operation.kind for operation in operations)
    return {
        "operations": len(operations),
        "non-GEMM GB": sum(operation.bytes for operation in operations if operation.kind == GLUE) / 1e9,
        "GEMM TFLOP": sum(operation.flops for operation in operations if operation.kind == GEMM) / 1e12,
        "all-to-alls": kinds[ALL_TO_ALL],
        "host reads": kinds[HOST_READ],
    }


def measure(recipe: Recipe, setup: str, lists: bool) -> dict[str, Any]:
    plan = recipe.plan()
    args = plan.run.args
    alone, spread = (list_operations(recipe, setup, ep) for ep in (1, plan.run.ep))
    if lists:
        _print_listing(f"{recipe.name}, {setup}: a layer", alone.layer, plan)
        _print_listing(f"{recipe.name}, {setup}: a layer with EP {plan.run.ep}", spread.layer, plan)
        _print_listing(f"{recipe.name}, {setup}: the embedding", spread.embedding, plan)
        _print_listing(f"{recipe.name}, {setup}: the output layer and loss", spread.output, plan)
    uses = _step_model.step(plan, spread.layer, spread.embedding, spread.output)
    per_token = flops_per_token(core_transformer_config_from_args(args), args.seq_length, recipe.table_rows)
    flops = per_token * args.seq_length * args.global_batch_size / recipe.gpus
    step = _step_model.total(uses)
    return {
        "kernels": spread.kernels,
        "layer": counts(alone.layer),
        "layer with documents": counts(alone.layer_with_documents),
        "layer with EP": counts(spread.layer),
        "modelled TFLOP/s": flops / step / 1e12,
        "shares of a step": {use: uses[use] / step for use in sorted(uses, key=lambda use: -uses[use])},
    }


def _print_listing(title: str, operations: Sequence[Operation], plan: Plan) -> None:
    print(f"\n{title}\n{'':4}{'operation':<34}{'kind':<12}{'by':<19}{'MB':>9}{'model us':>10}  from")
    for number, operation in enumerate(operations, 1):
        names = f"{operation.name[:33]:<34}{operation.kind:<12}{operation.engine:<19}"
        microseconds = 1e6 * _step_model.seconds(operation, plan)
        print(f"{number:<4}{names}{operation.bytes / 1e6:9.1f}{microseconds:10.0f}  {operation.place}")


def _print_result(title: str, result: dict[str, Any]) -> None:
    print(f"\n{title}")
    print("  " + "; ".join(f"{operation}: {kernel}" for operation, kernel in result["kernels"].items()))
    for part in ("layer", "layer with documents", "layer with EP"):
        print(f"  {part}: " + ", ".join(f"{value:.3g} {name}" for name, value in result[part].items()))
    shares = ", ".join(f"{use} {share:.1%}" for use, share in result["shares of a step"].items())
    print(f"  modelled step: {result['modelled TFLOP/s']:.0f} TFLOP/s ({shares})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS), help="What is installed.")
    parser.add_argument("--moe-kernel", default="auto", help="To count another back end of the experts.")
    parser.add_argument("--list", action="store_true", help="Print every operation.")
    parser.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")
    options = parser.parse_args()
    results: dict[str, dict[str, Any]] = {model: {} for model in options.model}
    for model in options.model:
        recipe = replace(MODELS[model], moe_kernel=options.moe_kernel)
        for setup in options.setup:
            results[model][setup] = measure(recipe, setup, options.list)
            if not options.json:
                _print_result(f"{recipe.name}, {SETUPS[setup]}", results[model][setup])
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
