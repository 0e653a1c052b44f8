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

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training import _pretrain
from megatron.training._tools.gpu_check.runner import Record, Setup, Task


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


_TOY = _Model(1, 16, 2, 1, 16, 3, 2, 64, 4, 1, 2)
_LOSS_TOLERANCE = 0.02


def tasks(fastest: str | None) -> list[Task]:
    backends = ["auto", fastest] if fastest else ["auto"]
    timings: list[Task] = [(ours, {"backend": backend}) for backend in backends]
    return [(hugging_face, {}), *timings, (same_losses, {"backend": backends[-1]})]


def _model(setup: Setup) -> _Model:
    return _TOY if setup.toy else _Model()


def _run(m: _Model, backend: str, *more: str) -> dict[str, list[float]]:
    """Each step's loss and milliseconds."""
    flags = f"""
        --num-layers {m.layers} --hidden-size {m.hidden} --num-attention-heads {m.heads}
        --group-query-attention --num-query-groups {m.groups} --ffn-hidden-size {m.ffn} --swiglu
        --num-experts {m.experts} --moe-router-topk {m.topk} --moe-aux-loss-coeff 0.01 --moe-kernel {backend}
        --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16
        --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
        --tokenizer-type NullTokenizer --vocab-size {m.vocabulary} --seq-length {m.length}
        --max-position-embeddings {m.length} --micro-batch-size {m.batch} --global-batch-size {m.batch}
        --train-iters {m.steps} --lr 1e-4 --log-interval 1 --eval-iters 0
    """
    with redirect_stdout(io.StringIO()) as log:
        _pretrain.main([*flags.split(), *more])
    patterns = {"loss": r"\| lm loss: (\S+)", "ms": r"per iteration \(ms\): (\S+)"}
    return {name: [*map(float, re.findall(pattern, log.getvalue()))] for name, pattern in patterns.items()}


def _speed(setup: Setup, seconds: list[float]) -> Record:
    """Over the second half of the steps."""
    m = _model(setup)
    return {
        "tokens/s": m.batch * m.length / median(seconds[len(seconds) // 2 :]),
        "peak GiB": None if setup.toy else torch.cuda.max_memory_allocated() / 2**30,
    }


def ours(setup: Setup, backend: str) -> Iterator[Record]:
    """On uniformly random tokens, like the peer."""
    m, prefix, peer = _model(setup), Path(setup.folder, backend), Path(setup.folder, "peer.json")
    builder, random = IndexedDatasetBuilder(f"{prefix}.bin", np.int32), np.random.default_rng(0)
    for _ in range(m.batch * (m.steps + 1)):
        builder.add_document(random.integers(m.vocabulary, size=m.length), [m.length])
    builder.finalize(f"{prefix}.idx")
    log = _run(m, backend, "--data-path", str(prefix), "--split", "1,0,0")
    record = _speed(setup, [ms / 1000 for ms in log["ms"]])
    ratio = record["tokens/s"] / json.loads(peer.read_text())["tokens/s"] if peer.exists() else None
    yield record | {"against Hugging Face": ratio, "target": None if setup.toy else 1.5}


def same_losses(setup: Setup, backend: str) -> Iterator[Record]:
    """One layer that learns to count, on one NCCL rank: against `auto`, and against itself when resumed."""
    dist.init_process_group("gloo" if setup.toy else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    m, folder = _model(setup)._replace(layers=1), str(Path(setup.folder, "checkpoint"))
    half = m.steps // 2
    expected, losses = (_run(m, name, "--mock-data")["loss"] for name in ("auto", backend))
    _run(m, backend, "--mock-data", "--exit-interval", str(half), "--save", folder, "--save-interval", "99")
    resumed = _run(m, backend, "--mock-data", "--load", folder)["loss"]
    for case, got, want in (("loss against auto", losses, expected), ("resumed", resumed, losses[half:])):
        error = float(np.abs(np.array(got) / np.array(want) - 1).max())
        yield {"case": case, "ok": len(got) == len(want) and error < _LOSS_TOLERANCE, "largest error": error}


def hugging_face(setup: Setup) -> Iterator[Record]:
    """Its defaults, all in bf16 with fused AdamW. It keeps no fp32 weights or gradients, as we do."""
    if find_spec("transformers") is None:
        yield {"case": "Hugging Face", "skipped": "transformers is not installed"}
        return
    m, model = _model(setup), _mixtral(_model(setup), setup.device)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for tokens in torch.randint(m.vocabulary, (m.steps, m.batch, m.length), device=setup.device):
        start = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(setup.device).synchronize()
        seconds.append(time.perf_counter() - start)
    record = _speed(setup, seconds)
    Path(setup.folder, "peer.json").write_text(json.dumps(record))
    facts = {
        "parameters": f"{model.num_parameters():,}",
        "experts": getattr(model.config, "_experts_implementation", None),
    }
    yield {"case": "Hugging Face"} | facts | record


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
