"""Parameter groups: which rule, learning rate and weight decay each parameter gets."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from megatron.core._base.sharding import Placed
from megatron.core.optimizer._rule import UpdateRule
from megatron.core.optimizer._rules import RULES
from megatron.core.optimizer.optimizer_config import OptimizerConfig

_VOCABULARY_MATRICES = ("embedding.word_embeddings.weight", "output_layer.weight")


class _Kind(Enum):
    DECAYED = auto()
    UNDECAYED = auto()
    DECOUPLED = auto()


@dataclass(eq=False)
class Group:
    rule: UpdateRule
    settings: dict[str, Any]
    """Its entry in the optimizer's `param_groups`, which the scheduler changes."""


class Groups:
    """Holds the same groups on every rank, whatever parameters the rank has.

    The chosen rule has one with weight decay, one without, and with `decoupled_lr` a third. Its fallback, if
    it names one, has as many again.
    """

    def __init__(self, config: OptimizerConfig) -> None:
        self._config = config
        kinds = [_Kind.DECAYED, _Kind.UNDECAYED]
        if config.decoupled_lr is not None:
            kinds.append(_Kind.DECOUPLED)
        self._rules = {config.optimizer: RULES[config.optimizer](config)}
        if fallback := self._rules[config.optimizer].fallback:
            self._rules[fallback] = RULES[fallback](config)
        self._groups = {
            (name, kind): Group(rule, self._settings(name, kind))
            for name, rule in self._rules.items()
            for kind in kinds
        }

    def all(self) -> list[Group]:
        return list(self._groups.values())

    def of(self, parameter: Placed) -> Group:
        """Return the group that updates this parameter."""
        name = self._config.optimizer
        rule = self._rules[name]
        if rule.fallback and not rule.takes(parameter):
            name = rule.fallback
        return self._groups[name, self._kind(parameter)]

    def _kind(self, parameter: Placed) -> _Kind:
        # Biases go by name as well as by shape, since those of stacked experts are matrices.
        if parameter.tensor.ndim <= 1 or parameter.key.endswith(".bias"):
            return _Kind.UNDECAYED
        is_marked = getattr(parameter.tensor, "is_embedding_or_output_parameter", False)
        is_vocabulary = is_marked or parameter.key.endswith(_VOCABULARY_MATRICES)
        if is_vocabulary and self._config.decoupled_lr is not None:
            return _Kind.DECOUPLED
        return _Kind.DECAYED

    def _settings(self, rule_name: str, kind: _Kind) -> dict[str, Any]:
        config = self._config
        wd_mult = 0.0 if kind is _Kind.UNDECAYED else 1.0
        settings = {
            "params": [],
            "rule": rule_name,
            "lr": config.lr,
            "lr_mult": 1.0,
            "is_decoupled_lr": kind is _Kind.DECOUPLED,
            "weight_decay": config.weight_decay * wd_mult,
            "wd_mult": wd_mult,
            **self._rules[rule_name].settings(),
        }
        if kind is _Kind.DECOUPLED:
            settings["lr"] = settings["max_lr"] = config.decoupled_lr
            if config.decoupled_min_lr is not None:
                settings["min_lr"] = config.decoupled_min_lr
        return settings
