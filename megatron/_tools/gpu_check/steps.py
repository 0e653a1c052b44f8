"""Whole training steps of `pretrain_gpt.py`, on a Mixtral of a billion parameters, against Hugging Face's."""

import io
import json
import re
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megatron._tools.gpu_check.runner import Record, Setup
from megatron.core._base.options import options
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.transformer import TransformerConfig
from megatron.training import _pretrain
from megatron.training.global_vars import get_args


class _Model(NamedTuple):
    layers: int = 12
    hidden: int = 1024
    heads: int = 16
    groups: int = 4
    ffn: int = 768
    experts: int = 32
    topk: int = 4
    vocabulary: int = 32000
    length: int = 2048
    batch: int = 8
    steps: int = 30


_TOY = _Model(
    layers=1,
    hidden=16,
    heads=2,
    groups=1,
    ffn=16,
    experts=3,
    topk=2,
    vocabulary=64,
    length=4,
    batch=1,
    steps=2,
)
_LOSS_TOLERANCE = 0.02


def _model(setup: Setup) -> _Model:
    return _TOY if setup.toy else _Model()


def _run(m: _Model, *more: str) -> str:
    """Train, and return the log. No flag names a kernel, unless one of `more` does."""
    flags = f"""
        --num-layers {m.layers} --hidden-size {m.hidden} --num-attention-heads {m.heads}
        --group-query-attention --num-query-groups {m.groups} --ffn-hidden-size {m.ffn} --swiglu
        --num-experts {m.experts} --moe-router-topk {m.topk} --moe-aux-loss-coeff 0.01
        --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16
        --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
        --tokenizer-type NullTokenizer --vocab-size {m.vocabulary} --seq-length {m.length}
        --max-position-embeddings {m.length} --micro-batch-size {m.batch} --global-batch-size {m.batch}
        --train-iters {m.steps} --lr 1e-4 --log-interval 1 --eval-iters 0
    """
    with redirect_stdout(io.StringIO()) as log:
        _pretrain.main([*flags.split(), *more])
    return log.getvalue()


def _losses(log: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"\| lm loss: (\S+)", log)]


def _speed(setup: Setup, seconds: list[float]) -> Record:
    """Report the speed over the second half of the steps."""
    m = _model(setup)
    return {
        "tokens/s": m.batch * m.length / median(seconds[len(seconds) // 2 :]),
        "peak GiB": None if setup.toy else torch.cuda.max_memory_allocated() / 2**30,
    }


def choice(setup: Setup, case: str) -> Iterator[Record]:
    """Report what `auto` takes with empty caches, in a start with no steps that could hide it."""
    _run(_model(setup)._replace(layers=1, steps=0), "--mock-data")
    kernels = get_args()._kernels
    yield {"proof, seconds": kernels.seconds, "target": None if setup.toy else 60}
    for decision in kernels.decisions:
        labels = {"case": None, "operation": decision.request.case.operation}
        for refusal in decision.refusals:
            verdict = False if refusal.failed_its_proof else None
            yield labels | {"backend": refusal.kernel, "ok": verdict, "passed over": refusal.reason}
        yield labels | {"backend": decision.kernel, "chosen": decision.basis or "it needs no proof"}


def _on_random_tokens(setup: Setup, *flags: str) -> str:
    """Return the log of the whole model on uniformly random tokens, like the peer's."""
    m, prefix = _model(setup), Path(setup.folder, "tokens")
    builder, random = IndexedDatasetBuilder(f"{prefix}.bin", np.int32), np.random.default_rng(0)
    for _ in range(m.batch * (m.steps + 1)):
        builder.add_document(random.integers(m.vocabulary, size=m.length), [m.length])
    builder.finalize(f"{prefix}.idx")
    return _run(m, "--data-path", str(prefix), "--split", "1,0,0", *flags)


def _seconds(log: str) -> list[float]:
    return [float(ms) / 1000 for ms in re.findall(r"iteration \(ms\): (\S+)", log)]


def main_job(setup: Setup, case: str, backend: str = "auto") -> Iterator[Record]:
    log = _on_random_tokens(setup, "--moe-kernel", backend)
    losses, record = _losses(log), _speed(setup, _seconds(log))
    _keep(setup, backend, record | {"losses": losses})
    is_finite = len(losses) == _model(setup).steps and bool(np.isfinite(losses).all())
    yield {"ok": is_finite, "proof, seconds": get_args()._kernels.seconds} | record


def in_a_graph(setup: Setup, case: str) -> Iterator[Record]:
    """Run the main job again, with its passes replayed."""
    if not (eager := _kept(setup, "auto")):
        yield {"skipped": "the main job did not finish"}
        return
    log = _on_random_tokens(setup, "--cuda-graph-impl", "local", "--cuda-graph-warmup-steps", "0")
    if refusal := re.search(r"no CUDA graph, as .*", log):
        if setup.device.type == "cuda":
            yield {"ok": False, "problem": refusal[0]}
        else:
            yield {"skipped": refusal[0]}
        return
    record = _speed(setup, _seconds(log))
    gain = {"over eager steps": record["tokens/s"] / eager["tokens/s"]}
    yield _compared(_losses(log), eager["losses"]) | record | gain


def _keep(setup: Setup, name: str, value: Any) -> None:
    """Keep a value for a later task."""
    Path(setup.folder, f"{name}.json").write_text(json.dumps(value))


def _kept(setup: Setup, name: str) -> Any:
    path = Path(setup.folder, f"{name}.json")
    return json.loads(path.read_text()) if path.exists() else None


def _counting(setup: Setup, *flags: str) -> str:
    """Return the log of one layer that learns to count, on one NCCL rank."""
    if not dist.is_initialized():
        backend = "nccl" if setup.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return _run(_model(setup)._replace(layers=1), "--mock-data", *flags)


def _compared(losses: list[float], expected: list[float]) -> Record:
    if not losses or len(losses) != len(expected):
        return {"ok": False, "problem": f"it logged {len(losses)} steps of {len(expected)}"}
    error = float(np.abs(np.array(losses) / np.array(expected) - 1).max())
    return {"ok": error < _LOSS_TOLERANCE, "largest error": error}


def against_torch(setup: Setup, case: str) -> Iterator[Record]:
    """Compare the losses with default flags against those with the reference of every operation."""
    flags = [
        declared.flags[0] for field, declared in options(TransformerConfig) if field.name.endswith("_kernel")
    ]
    expected = _losses(_counting(setup, *(word for flag in flags for word in (flag, "torch"))))
    losses = _losses(_counting(setup))
    _keep(setup, "losses", losses)
    yield _compared(losses, expected)


def resumed(setup: Setup, case: str) -> Iterator[Record]:
    half, folder = _model(setup).steps // 2, str(Path(setup.folder, "checkpoint"))
    expected = _kept(setup, "losses") or _losses(_counting(setup))
    _counting(setup, "--exit-interval", str(half), "--save", folder, "--save-interval", "99")
    yield _compared(_losses(_counting(setup, "--load", folder)), expected[half:])


def hugging_face(setup: Setup, case: str) -> Iterator[Record]:
    """Time Hugging Face's defaults, all in bf16 with fused AdamW.

    It keeps no fp32 weights or gradients, as we do.
    """
    if find_spec("transformers") is None:
        yield {"skipped": "transformers is not installed"}
        return
    m, model = _model(setup), _mixtral(_model(setup), setup.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    seconds = []
    for tokens in torch.randint(m.vocabulary, (m.steps, m.batch, m.length), device=setup.device):
        start = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(setup.device).synchronize()
        seconds.append(time.perf_counter() - start)
    record, ours = _speed(setup, seconds), _kept(setup, "auto")
    if ours:
        record |= {
            "ours over theirs": ours["tokens/s"] / record["tokens/s"],
            "target": None if setup.toy else 1.5,
        }
    facts = {
        "parameters": f"{model.num_parameters():,}",
        "experts": getattr(model.config, "_experts_implementation", None),
    }
    yield facts | record


def _mixtral(m: _Model, device: torch.device) -> Any:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        num_hidden_layers=m.layers,
        hidden_size=m.hidden,
        num_attention_heads=m.heads,
        num_key_value_heads=m.groups,
        intermediate_size=m.ffn,
        num_local_experts=m.experts,
        num_experts_per_tok=m.topk,
        vocab_size=m.vocabulary,
        output_router_logits=True,
        use_cache=False,
    )
    with device:
        return MixtralForCausalLM(config).to(torch.bfloat16).train()
