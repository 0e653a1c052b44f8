"""Parameter groups: which rule, learning rate and weight decay each parameter gets."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from megatron.core._base.sharding import Placed
from megatron.core.optimizer import _parameters
from megatron.core.optimizer._rule import UpdateRule
from megatron.core.optimizer._rules import RULES
from megatron.core.optimizer.optimizer_config import OptimizerConfig


class _Kind(Enum):
    DECAYED = auto()
    UNDECAYED = auto()
    DECOUPLED = auto()
    HIDDEN = auto()
    """Decayed too. Only muP tells these from the others."""


@dataclass(eq=False)
class Group:
    rule: UpdateRule
    settings: dict[str, Any]
    """Its entry in the optimizer's `param_groups`, which the scheduler changes."""


class Groups:
    """Holds the same groups on every rank, whatever parameters the rank has.

    The chosen rule has one with weight decay and one without. `decoupled_lr` adds one, and so does a muP
    `width` other than 1. The rule's fallback, if it names one, has as many again.
    """

    def __init__(self, config: OptimizerConfig, width: float = 1.0) -> None:
        self._config, self._width = config, width
        kinds = [_Kind.DECAYED, _Kind.UNDECAYED]
        if config.decoupled_lr is not None:
            kinds.append(_Kind.DECOUPLED)
        if width != 1:
            kinds.append(_Kind.HIDDEN)
        self.rule = RULES[config.optimizer](config)
        self._rules = {config.optimizer: self.rule}
        if fallback := self.rule.fallback:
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
        if self.rule.fallback and not self.rule.takes(parameter):
            name = self.rule.fallback
        return self._groups[name, self._kind(parameter)]

    def _kind(self, parameter: Placed) -> _Kind:
        config = self._config
        if _parameters.is_bias_or_gain(parameter):
            decays = config.apply_wd_to_qk_layernorm and _parameters.is_of_a_qk_norm(parameter)
            return _Kind.DECAYED if decays else _Kind.UNDECAYED
        if config.decoupled_lr is not None and _parameters.is_embedding_or_output(parameter):
            return _Kind.DECOUPLED
        if self._width != 1 and _parameters.is_hidden(parameter):
            return _Kind.HIDDEN
        return _Kind.DECAYED

    def _settings(self, rule_name: str, kind: _Kind) -> dict[str, Any]:
        config, rule = self._config, self._rules[rule_name]
        wd_mult = 0.0 if kind is _Kind.UNDECAYED else 1.0
        settings = {
            "params": [],
            "rule": rule_name,
            "lr": config.lr,
            "lr_mult": 1.0,
            "is_decoupled_lr": kind is _Kind.DECOUPLED,
            "default_config": kind is _Kind.DECAYED,
            "weight_decay": config.weight_decay * wd_mult,
            "wd_mult": wd_mult,
            **rule.settings(),
        }
        if kind is _Kind.DECOUPLED:
            settings["lr"] = settings["max_lr"] = config.decoupled_lr
            if config.decoupled_min_lr is not None:
                settings["min_lr"] = config.decoupled_min_lr
        elif self._width != 1:
            settings |= rule.mup_settings(kind is _Kind.HIDDEN, self._width)
            if config.lr is not None:
                settings["lr"] = config.lr * settings["lr_mult"]
        return settings
