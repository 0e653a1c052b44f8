"""The optimizer's settings."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.optimizer._muon import COEFFICIENTS, SCALES
from megatron.core.optimizer._rules import RULES
from megatron.core.timers import Timers

__all__ = ["OptimizerConfig"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.uint8}


def _uses_adam(c: "OptimizerConfig") -> bool:
    return c.optimizer in ("adam", "muon")


def _uses_muon(c: "OptimizerConfig") -> bool:
    return c.optimizer == "muon"


def spell_out_optimizer(c: "OptimizerConfig") -> None:
    """Replace the old name of distributed Muon, in place."""
    if c.optimizer == "dist_muon":
        c.optimizer, c.use_distributed_optimizer = "muon", True


def _check_loss_scale(c: "OptimizerConfig") -> Iterator[str]:
    if c.loss_scale is None and c.min_loss_scale > c.initial_loss_scale:
        yield (
            f"--min-loss-scale {c.min_loss_scale} is above --initial-loss-scale {c.initial_loss_scale}; "
            "lower the first or raise the second."
        )


def _check_decoupled_lr(c: "OptimizerConfig") -> Iterator[str]:
    if c.decoupled_min_lr is not None and c.decoupled_lr is None:
        yield f"--decoupled-min-lr {c.decoupled_min_lr} needs --decoupled-lr; add that, or drop it."
    elif c.decoupled_lr is not None and (c.decoupled_min_lr or 0) > c.decoupled_lr:
        yield f"--decoupled-min-lr {c.decoupled_min_lr} must not be above --decoupled-lr {c.decoupled_lr}."


@dataclass(kw_only=True)
class OptimizerConfig(Config):
    """Optimizer.

    Chooses the update rule, and sets its learning rate, weight decay, clipping and loss scale.

    The `*_dtype` options also take torch dtypes, and keep their names.
    """

    optimizer: str = option(
        "adam",
        "The update rule. adam is AdamW, and dist_muon is muon with --use-distributed-optimizer.",
        role=Role.OBJECTIVE,
        choices=(*RULES, "dist_muon"),
    )
    lr: float | None = option(None, "Learning rate at the end of the warm-up.", role=Role.OBJECTIVE, min=0)
    min_lr: float | None = option(
        None, "Learning rate at the end of the decay. Default: 0.", role=Role.OBJECTIVE, min=0
    )
    decoupled_lr: float | None = option(
        None, "--lr of the word embedding and the output layer.", role=Role.OBJECTIVE, min=0
    )
    decoupled_min_lr: float | None = option(
        None, "--min-lr of the word embedding and the output layer.", role=Role.OBJECTIVE, min=0
    )
    weight_decay: float = option(
        0.01, "Weight decay of everything but biases and vectors.", role=Role.OBJECTIVE, min=0
    )
    apply_wd_to_qk_layernorm: bool = option(
        False, "Decay the weights of the query and key norms too.", role=Role.OBJECTIVE
    )
    adam_beta1: float = option(
        0.9,
        "Decay of Adam's mean gradient.",
        role=Role.OBJECTIVE,
        when=_uses_adam,
        tolerated=True,
        min=0,
        below=1,
    )
    adam_beta2: float = option(
        0.999,
        "Decay of Adam's mean squared gradient.",
        role=Role.OBJECTIVE,
        when=_uses_adam,
        tolerated=True,
        min=0,
        below=1,
    )
    adam_eps: float = option(
        1e-8,
        "Added to Adam's denominator.",
        role=Role.OBJECTIVE,
        when=_uses_adam,
        tolerated=True,
        above=0,
    )
    adam_kernel: str = option(
        "auto",
        "Back end of Adam. auto is ours on a CPU, else torch's.",
        role=Role.SPEED,
        choices=("auto", "apex"),
    )
    sgd_momentum: float = option(
        0.9, "Momentum of SGD.", role=Role.OBJECTIVE, when=lambda c: c.optimizer == "sgd", min=0
    )
    muon_momentum: float = option(
        0.95, "Decay of Muon's mean gradient.", role=Role.OBJECTIVE, when=_uses_muon, min=0, below=1
    )
    muon_nesterov: bool = option(
        False, "Muon's momentum is Nesterov's.", role=Role.OBJECTIVE, when=_uses_muon
    )
    muon_split_qkv: bool = option(
        True,
        "Orthogonalise linear_qkv as one matrix, and not its queries, keys and values apart.",
        role=Role.OBJECTIVE,
        when=_uses_muon,
        flags=("--muon-no-split-qkv",),
    )
    muon_scale_mode: str = option(
        "spectral",
        "How the size of Muon's update follows a matrix's shape.",
        role=Role.OBJECTIVE,
        when=_uses_muon,
        choices=tuple(SCALES),
    )
    muon_extra_scale_factor: float = option(
        1.0,
        "Factor on Muon's update. With spectral, 0.2 gives about AdamW's size.",
        role=Role.OBJECTIVE,
        when=_uses_muon,
        min=0,
    )
    muon_coefficient_type: str = option(
        "quintic",
        "The polynomials of the Newton-Schulz iteration.",
        role=Role.OBJECTIVE,
        when=_uses_muon,
        choices=tuple(COEFFICIENTS),
    )
    muon_num_ns_steps: int = option(
        5, "Rounds of that iteration.", role=Role.OBJECTIVE, when=_uses_muon, min=1, max=100
    )
    muon_scalar_optimizer: str = option(
        "adam",
        "The rule for what Muon leaves: the word embedding, the output layer, and all but matrices.",
        role=Role.OBJECTIVE,
        when=_uses_muon,
        choices=("adam",),
    )
    muon_fp32_matmul_prec: str = option(
        "medium",
        "A 16-bit run iterates in bf16, or with high in fp32. An fp32 run iterates in fp32.",
        role=Role.PRECISION,
        when=_uses_muon,
        choices=("low", "medium", "high"),
    )
    muon_tp_mode: str = option(
        "duplicated",
        "All three give the same update: each matrix is orthogonalised whole, on one rank.",
        role=Role.NO_EFFECT,
        choices=("blockwise", "duplicated", "distributed"),
    )
    muon_use_syrk: bool = option(False, "Megatron's hint about speed, without effect.", role=Role.NO_EFFECT)
    clip_grad: float = option(
        1.0, "Scale the gradient down to this L2 norm. 0 turns clipping off.", role=Role.OBJECTIVE, min=0
    )

    loss_scale: float | None = option(
        None, "A fixed loss scale. Default: dynamic with --fp16.", role=Role.PRECISION, above=0
    )
    initial_loss_scale: float = option(
        2.0**32,
        "Where the dynamic loss scale starts.",
        role=Role.PRECISION,
        when=lambda c: c.fp16,
        tolerated=True,
        above=0,
    )
    min_loss_scale: float = option(
        1.0,
        "Floor of the dynamic loss scale.",
        role=Role.PRECISION,
        when=lambda c: c.fp16,
        tolerated=True,
        above=0,
    )
    loss_scale_window: float = option(
        1000,
        "Steps without overflow before the loss scale doubles.",
        role=Role.PRECISION,
        when=lambda c: c.fp16,
        tolerated=True,
        min=1,
    )
    hysteresis: int = option(
        2,
        "Overflows before the loss scale starts to halve.",
        role=Role.PRECISION,
        when=lambda c: c.fp16,
        tolerated=True,
        min=1,
    )

    main_params_dtype: str | torch.dtype = option(
        "fp32", "Precision of master weights.", role=Role.PRECISION, choices=("fp32",)
    )
    exp_avg_dtype: str | torch.dtype = option(
        "fp32", "How Adam's mean gradient is stored.", role=Role.PRECISION, choices=("fp32", "bf16", "fp16")
    )
    exp_avg_sq_dtype: str | torch.dtype = option(
        "fp32",
        "How Adam's mean squared gradient is stored.",
        role=Role.PRECISION,
        choices=("fp32", "bf16", "fp16"),
    )

    fp16: bool = False
    """Scale the loss dynamically, unless `loss_scale` is set."""
    use_distributed_optimizer: bool = False
    log_num_zeros_in_grad: bool = False
    timers: Timers | None = None

    # Each weight's own dtype decides whether it has a master copy, so these two have no effect.
    bf16: bool = False
    params_dtype: torch.dtype = torch.float32

    # Megatron's speed settings. They are accepted and have no effect here.
    use_precision_aware_optimizer: bool = False
    store_param_remainders: bool = True
    main_grads_dtype: torch.dtype = torch.float32
    overlap_param_gather: bool = False
    overlap_param_gather_with_optimizer_step: bool = False
    barrier_with_L1_time: bool = False

    _rules = (_check_loss_scale, _check_decoupled_lr)

    def __post_init__(self) -> None:
        spell_out_optimizer(self)
        names = {dtype: name for name, dtype in _DTYPES.items()}
        for field in ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"):
            given = getattr(self, field)
            setattr(self, field, names.get(given, given))
        super().__post_init__()
