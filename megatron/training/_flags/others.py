"""Megatron's other flags: those that have no effect here, and those that are refused."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Kind = type | tuple[str, ...]
"""What a flag takes: nothing (bool), one number or word, any words (list), or one of some choices."""


def _switches(flags: str) -> dict[str, Kind]:
    return dict.fromkeys(flags.split(), bool)


NO_EFFECT: dict[str, dict[str, Kind]] = {
    "the fastest kernels and fusions are chosen automatically": _switches("""
        --use-mcore-models --enable-experimental --use-flash-attn --attention-softmax-in-fp32
        --apply-query-key-layer-scaling --moe-grouped-gemm --moe-use-legacy-grouped-gemm --moe-permute-fusion
        --moe-router-fusion --cross-entropy-loss-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --no-rope-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
        --use-fused-weighted-squared-relu --use-cpu-initialization --use-precision-aware-optimizer
        --te-rng-tracker""")
    | {
        "--transformer-impl": ("local", "transformer_engine"),
        "--attention-backend": ("flash", "fused", "unfused", "local", "auto"),
        "--cross-entropy-fusion-impl": ("native", "te"),
    },
    "--cuda-graph-impl always captures all of a step's forward and backward passes": {
        "--cuda-graph-scope": list,
        "--cuda-graph-modules": list,
    },
    "communication has one implementation, whose back end follows the device": _switches("""
        --moe-enable-deepep --moe-shared-expert-overlap --overlap-moe-expert-parallel-comm
        --delay-wgrad-compute --ddp-average-in-collective --ddp-pad-buckets-for-high-nccl-busbw
        --tp-comm-overlap --no-overlap-p2p-communication --no-align-grad-reduce --no-align-param-gather
        --no-delay-grad-reduce --delay-param-gather --no-async-tensor-model-parallel-allreduce
        --no-scatter-gather-tensors-in-pipeline --disable-gloo-process-groups --use-sharp""")
    | {
        "--distributed-backend": ("nccl", "gloo"),
        "--moe-flex-dispatcher-backend": ("deepep", "hybridep", "ncclep"),
        "--cp-comm-type": list,
        "--local-rank": int,
        "--local_rank": int,
    },
    "to save memory, use --use-distributed-optimizer, recomputation or more model parallelism": _switches("""
        --use-torch-fsdp2 --use-megatron-fsdp --optimizer-cpu-offload --distribute-saved-activations""")
    | {"--empty-unused-memory-level": ("0", "1", "2")},
    "FP8 casts the weights at each use, and always pads the experts' rows": _switches("""
        --fp8-param-gather --moe-router-padding-for-fp8 --moe-router-padding-for-quantization"""),
    "one thread reads ahead, and masks are built on the device": {
        "--num-workers": int,
        "--no-create-attention-mask-in-dataloader": bool,
    },
    "it belongs to another tokenizer": {"--tiktoken-pattern": ("v1", "v2")},
    "this library's one checkpoint format is used, which loads in any layout": _switches("""
        --auto-detect-ckpt-format --use-dist-ckpt --dist-ckpt-optim-fully-reshardable
        --no-load-rng --no-save-rng
        --use-persistent-ckpt-worker --ckpt-fully-parallel-save --no-ckpt-fully-parallel-save
        --ckpt-fully-parallel-load --ckpt-assume-constant-structure""")
    | {
        "--ckpt-format": ("torch", "torch_dist", "torch_dcp", "fsdp_dtensor"),
        "--dist-ckpt-format": str,
        "--dist-ckpt-strictness": str,
    },
    "diagnostics have their own flags": _switches("""
        --no-barrier-with-level-1-timing --log-batch-size-to-tensorboard --log-learning-rate-to-tensorboard
        --no-log-learnig-rate-to-tensorboard --no-one-logger --use-pytorch-profiler""")
    | {
        "--logging-level": int,
        "--tensorboard-queue-size": int,
        "--rerun-mode": ("disabled", "validate_results", "report_stats"),
    },
}  # fmt: skip
"""By the reason why they change nothing."""

REFUSED = {
    "--batch-size": "Use --micro-batch-size.",
    "--warmup": "Use --lr-warmup-fraction.",
    "--model-parallel-size": "Use --tensor-model-parallel-size.",
    "--checkpoint-activations": "Use --recompute-granularity full, with its method and number of layers.",
    "--standalone-embedding-stage": "Use --pipeline-model-parallel-layout, with E alone in the first stage.",
    "--moe-extended-tp": "Use --expert-tensor-parallel-size.",
    "--use-legacy-models": "There is one model implementation; drop it.",
}
"""With the way out."""

KINDS = {flag: kind for kinds in NO_EFFECT.values() for flag, kind in kinds.items()}
_DEFAULTS = {
    "distributed_backend": "nccl",
    "transformer_impl": "transformer_engine",
    "ckpt_format": "torch_dist",
    "num_workers": 2,
    "use_legacy_models": False,
    "fp16_lm_cross_entropy": False,
    "spec": None,
    "yaml_cfg": None,
}
"""Megatron's, of what scripts modelled on its own read."""


def problems(given: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for flag, words in given.items():
        if flag in REFUSED:
            yield f"{flag} is not supported. {REFUSED[flag]}"
        elif expected := _unmet(KINDS[flag], words):
            yield f"{' '.join([flag, *words])}: give {expected}."


def as_attributes(given: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Under Megatron's names, for users' own scripts to read. `--no-x` is `x = False`."""
    values: dict[str, Any] = dict(_DEFAULTS)
    for flag, kind in KINDS.items():
        name, words = flag[2:].replace("-", "_"), given.get(flag)
        if kind is bool:
            values[name] = words is not None
            values.setdefault(name.removeprefix("no_"), words is None)
        elif not words or _unmet(kind, words):
            values.setdefault(name, None)
        else:
            values[name] = list(words) if kind is list else int(words[0]) if kind is int else words[0]
    return values


def _unmet(kind: Kind, words: Sequence[str]) -> str | None:
    if kind is bool:
        return "it no value, as it is a switch" if words else None
    if isinstance(kind, tuple):
        return None if len(words) == 1 and words[0] in kind else f"one of {', '.join(kind)}"
    if kind is int:
        return None if len(words) == 1 and words[0].removeprefix("-").isdecimal() else "one whole number"
    return None if kind is list or len(words) == 1 else "exactly one value"
