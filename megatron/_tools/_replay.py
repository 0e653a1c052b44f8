"""A few real training steps of a miniature run, recorded on one process and compared on many."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron._tools._miniature import VOCABULARY
from megatron.core._base.options import defaults, options
from megatron.core._base.roles import OF_THE_SPLIT, Role
from megatron.core._base.sharding import Sharding
from megatron.core._parallel import comm
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.utils import get_model_config
from megatron.training import _gpt, checkpointing, global_vars, initialize, training
from megatron.training._data import gpt_datasets, splitting
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training._flags.checkpoint import CheckpointFlags
from megatron.training._flags.run import ScheduleFlags
from megatron.training._monitor import totals

Flags = dict[str, Any]
Record = dict[str, np.ndarray]
_LEARNING_RATE = 1e-2
_NOISE_SHARE = 1e-3
"""A tiny gradient is judged against this share of the largest, since some are 0 but for rounding."""


@dataclass(frozen=True)
class Trial:
    dtype: torch.dtype
    steps: int
    tolerance: float
    compares_weights: bool


TRIALS = (Trial(torch.float64, 3, 1e-9, True), Trial(torch.float32, 1, 1e-4, False))
"""In fp32, Adam turns the rounding of a gradient near 0 into a whole step, so weights are not compared."""


@dataclass(frozen=True)
class Comparison:
    tensors: int
    worst: float
    """max|difference| / max|one process's value|, over all tensors."""
    first_failure: str | None


def record(flags: Flags) -> list[Record]:
    """Record each trial's whole tensors, from one process with no parallelism, overlap or recomputation."""
    plain = defaults(OF_THE_SPLIT, *FLAG_GROUPS) | defaults(list(Role), DistributedDataParallelConfig)
    plain |= defaults({Role.SPEED}, ModelParallelConfig)
    plain["micro_batch_size"] = flags["micro_batch_size"]  # The balancing losses are taken over it.
    return [{seen.name: seen.as_whole() for seen in _observe(flags | plain, trial)} for trial in TRIALS]


def compare(flags: Flags, records: list[Record]) -> list[Comparison]:
    """Run on every rank. Each checks all that it holds, copies included."""
    results = []
    for trial, expected in zip(TRIALS, records, strict=True):
        peaks = {name: float(np.abs(value).max()) for name, value in expected.items()}
        largest = max(peak for name, peak in peaks.items() if "gradient of" in name)
        own: dict[str, float] = {}
        for seen in _observe(flags, trial):
            floor = _NOISE_SHARE * largest if "gradient of" in seen.name else _LEARNING_RATE
            known = seen.name in expected
            error = seen.distance(expected[seen.name]) / max(peaks[seen.name], floor) if known else np.inf
            own[seen.name] = max(own.get(seen.name, 0.0), np.inf if np.isnan(error) else error)
        results.append(_verdict(comm.all_gather_objects(own, comm.world()), list(expected), trial))
    return results


def _verdict(by_rank: list[dict[str, float]], expected: list[str], trial: Trial) -> Comparison:
    failures, worst = [], 0.0
    for name in dict.fromkeys([*expected, *(name for errors in by_rank for name in errors)]):
        holders = [(errors[name], rank) for rank, errors in enumerate(by_rank) if name in errors]
        error, rank = max(holders, default=(np.inf, None))
        worst = max(worst, error)
        if error > trial.tolerance:
            where = "is on no rank" if rank is None else f"differs by {error:.1e} on rank {rank}"
            failures.append(f"{name} {where}")
    return Comparison(len(expected), worst, next(iter(failures), None))


@dataclass(frozen=True)
class _Seen:
    """The elements `span` of this rank's flattened part of a tensor."""

    name: str
    values: Tensor
    sharding: Sharding
    span: slice

    def as_whole(self) -> np.ndarray:
        return self.values[: np.prod(self.sharding.shape, dtype=int)].view(self.sharding.shape).numpy()

    def distance(self, whole: np.ndarray) -> float:
        expected = self.sharding.local_part(torch.tensor(whole)).flatten()[self.span]
        return float((self.values - expected).abs().max())


def _seen(name: str, tensor: Tensor, sharding: Sharding | None = None, span: range | None = None) -> _Seen:
    part = slice(None) if span is None else slice(span.start, span.stop)
    values = tensor.detach().flatten().to("cpu", copy=True)
    return _Seen(name, values, sharding or Sharding((tensor.numel(),)), part)


def _observe(flags: Flags, trial: Trial) -> Iterator[_Seen]:
    """Train, and yield the tensors in the order in which a fault would first show.

    Gradients come last layer first.
    """
    trainer, data = _start(flags, trial)
    gradients: list[_Seen] = []

    def finalize(*arguments: Any, **keywords: Any) -> None:
        finalize_model_grads(*arguments, **keywords)
        prefix, shards = f"step {trainer.args.iteration + 1}: gradient of ", trainer.optimizer.shards
        gradients[:] = (_seen(prefix + s.placed.key, s.grad, s.placed.sharding, s.span) for s in shards)

    for config in map(get_model_config, trainer.model):
        config.finalize_model_grads_func = finalize
    yield from _weights(trainer.model, "initial ")
    for number in range(1, trial.steps + 1):
        step = trainer.train_step(data)
        for (name, layer), value in totals.averages([step.totals])[0].items():
            if "loss" in name:
                where = f" of layer {layer}" if layer else ""
                yield _seen(f"step {number}: {name}{where}", torch.tensor(value))
        yield from gradients
        yield _seen(f"step {number}: gradient norm", torch.tensor(step.grad_norm, dtype=torch.float64))
        if trial.compares_weights:
            yield from _weights(trainer.model, f"step {number}: updated ")


def _weights(model: list[Any], prefix: str) -> list[_Seen]:
    held = (tensor for tensor in checkpointing.weights_of(model) if tensor.data.numel())
    return [_seen(prefix + tensor.key, tensor.data, tensor.sharding, tensor.flat_range) for tensor in held]


def _start(flags: Flags, trial: Trial) -> tuple[Any, splitting.Split]:
    """Start the real trainer, on random documents, at a learning rate that moves every weight visibly."""
    args = validation.read([])
    update = vars(args).update
    update(flags, **defaults(list(Role), ScheduleFlags, CheckpointFlags))
    update({field.name: None for field, declared in options(*FLAG_GROUPS) if declared.per_machine})
    update(defaults({Role.PRECISION, Role.TOKENIZER, Role.OPERATION}, *FLAG_GROUPS))
    update(rampup_batch_size=None, step_batch_size_schedule=None, train_samples=None, skip_train=False)
    update(train_iters=trial.steps, lr=_LEARNING_RATE, lr_decay_style="constant", eval_iters=0)
    update(phase_transition_iterations=None)
    update(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY, split=None, dataloader_type="single")
    update({field.name: "auto" for field, declared in options(*FLAG_GROUPS) if "auto" in declared.choices})
    update(world_size=comm.size(comm.world()))
    validation.validate(args)
    args.params_dtype = trial.dtype
    with contextlib.redirect_stdout(io.StringIO()):
        initialize.start(args)
    trainer = training.build_trainer(args, _gpt.model_provider, _gpt.forward_step)
    config = gpt_datasets.dataset_config(args, global_vars.get_tokenizer())

    def datasets(sizes: list[int]) -> list[Any]:
        return BlendedMegatronDatasetBuilder(_RandomDataset, sizes, lambda: True, config).build()

    data = splitting.build(args, datasets, len(trainer.model), trainer.failures)[0]
    assert data is not None
    return trainer, data


class _RandomDocuments:
    def __init__(self) -> None:
        random = np.random.RandomState(0)
        self.sequence_lengths = random.randint(2, 24, size=300).astype(np.int32)
        ids = (random.randint(VOCABULARY - 1, size=length - 1) for length in self.sequence_lengths)
        self._documents = [np.append(text, VOCABULARY - 1) for text in ids]

    def __len__(self) -> int:
        return len(self._documents)

    def get(self, idx: int, offset: int, length: int | None) -> np.ndarray:
        return self._documents[idx][offset:][:length]


class _RandomDataset(GPTDataset):
    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> Any:
        return _RandomDocuments()
