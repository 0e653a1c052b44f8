"""Learning-rate and weight-decay schedules. A "step" here is one sample, as in Megatron."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import cos, pi, sqrt
from typing import Any

from megatron.core._base.errors import ConfigError

__all__ = ["OptimizerParamScheduler", "get_canonical_lr_for_logging"]

# The share of the way from the end value back to the start value, given the share of the decay done.
_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + cos(pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - sqrt(done),
}
_STYLES = {
    "lr_decay_style": ("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    "wd_incr_style": ("constant", "linear", "cosine"),
    "lr_wsd_decay_style": tuple(_CURVES),
}
# Each saved setting, with the flags that it comes from.
_SETTINGS = {
    "init_lr": "--lr-warmup-init",
    "max_lr": "--lr",
    "min_lr": "--min-lr",
    "lr_warmup_steps": "--lr-warmup-iters, -samples or -fraction, in samples",
    "lr_decay_steps": "--lr-decay-iters or -samples, else the run's length, in samples",
    "lr_decay_style": "--lr-decay-style",
    "start_wd": "--start-weight-decay, else --weight-decay",
    "end_wd": "--end-weight-decay, else --weight-decay",
    "wd_incr_steps": "--train-iters or --train-samples, in samples",
    "wd_incr_style": "--weight-decay-incr-style",
    "wsd_decay_steps": "--lr-wsd-decay-iters or -samples, in samples",
    "lr_wsd_decay_style": "--lr-wsd-decay-style",
}


def get_canonical_lr_for_logging(param_groups: Iterable[Mapping[str, Any]]) -> float | None:
    """Return the learning rate of the first group that has the optimizer's `default_config`, if any has."""
    return next((group.get("lr") for group in param_groups if group.get("default_config")), None)


class OptimizerParamScheduler:
    """Sets `lr` and `weight_decay` on each of `optimizer.param_groups`.

    A group may carry its own `max_lr` and `min_lr`, and the factors `lr_mult` and `wd_mult`.
    """

    def __init__(
        self,
        optimizer: Any,
        init_lr: float,
        max_lr: float,
        min_lr: float,
        lr_warmup_steps: float,
        lr_decay_steps: int,
        lr_decay_style: str,
        start_wd: float,
        end_wd: float,
        wd_incr_steps: int,
        wd_incr_style: str,
        use_checkpoint_opt_param_scheduler: bool = True,
        override_opt_param_scheduler: bool = False,
        wsd_decay_steps: int | None = None,
        lr_wsd_decay_style: str | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.init_lr = init_lr
        self.max_lr = max_lr
        self.min_lr = min_lr
        self.lr_warmup_steps = lr_warmup_steps
        self.lr_decay_steps = lr_decay_steps
        self.lr_decay_style = lr_decay_style
        self.start_wd = start_wd
        self.end_wd = end_wd
        self.wd_incr_steps = wd_incr_steps
        self.wd_incr_style = wd_incr_style
        self.use_checkpoint_opt_param_scheduler = use_checkpoint_opt_param_scheduler
        self.override_opt_param_scheduler = override_opt_param_scheduler
        self.wsd_decay_steps = wsd_decay_steps
        self.lr_wsd_decay_style = lr_wsd_decay_style
        self.num_steps = 0
        if problems := list(_problems(self.state_dict())):
            raise ConfigError(problems)
        self.step(0)

    def get_lr(self, param_group: Mapping[str, Any]) -> float:
        """Return the group's learning rate now, before its `lr_mult`."""
        high = param_group.get("max_lr", self.max_lr)
        low = param_group.get("min_lr", self.min_lr)
        now, warmup, end = self.num_steps, self.lr_warmup_steps, self.lr_decay_steps
        if warmup > 0 and now <= warmup:
            return self.init_lr + (high - self.init_lr) * now / warmup
        if self.lr_decay_style == "constant":
            return high
        if now > end:
            return low
        if self.lr_decay_style == "inverse-square-root":
            return max(low, high * sqrt(max(warmup, 1) / max(now, 1)))
        start, curve = warmup, self.lr_decay_style
        if curve == "WSD":
            assert self.wsd_decay_steps is not None and self.lr_wsd_decay_style is not None
            start, curve = end - self.wsd_decay_steps, self.lr_wsd_decay_style
        if now <= start:
            return high
        done = (now - start) / (end - start)
        return low + (high - low) * _CURVES[curve](done)

    def get_wd(self) -> float:
        """Return the weight decay now, before a group's `wd_mult`."""
        if self.wd_incr_style == "constant" or self.num_steps >= self.wd_incr_steps:
            return self.end_wd
        done = 1 - _CURVES[self.wd_incr_style](self.num_steps / self.wd_incr_steps)
        return self.start_wd + (self.end_wd - self.start_wd) * done

    def step(self, increment: int) -> None:
        """Advance by `increment` samples and update the optimizer."""
        self.num_steps += increment
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr(group) * group.get("lr_mult", 1.0)
            group["weight_decay"] = self.get_wd() * group.get("wd_mult", 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in [*_SETTINGS, "num_steps"]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move to the saved position.

        Settings stay with `override_opt_param_scheduler`, else are the saved ones with
        `use_checkpoint_opt_param_scheduler`, else must agree. Those not saved stay, as Megatron saves fewer.
        """
        saved = {name: state_dict[name] for name in _SETTINGS if name in state_dict}
        differing = {name: value for name, value in saved.items() if value != getattr(self, name)}
        if differing and not self.override_opt_param_scheduler:
            if not self.use_checkpoint_opt_param_scheduler:
                raise ConfigError([self._disagreement(differing)])
            if problems := list(_problems(self.state_dict() | differing)):
                raise ConfigError([f"With the checkpoint's schedule, {problem}" for problem in problems])
            vars(self).update(differing)
        self.num_steps = state_dict["num_steps"]
        self.step(0)

    def _disagreement(self, saved: Mapping[str, Any]) -> str:
        lines = [
            f"  {name} ({_SETTINGS[name]}) is {getattr(self, name)} now and {value} in the checkpoint"
            for name, value in saved.items()
        ]
        way_out = (
            "Pass --override-opt_param-scheduler to use the new values, "
            "or --use-checkpoint-opt_param-scheduler to use the saved ones."
        )
        return "\n".join(["The schedule differs from the checkpoint's:", *lines, way_out])


def _problems(values: Mapping[str, Any]) -> Iterator[str]:
    def named(name: str) -> str:
        return f"{name} {values[name]} ({_SETTINGS[name]})"

    unused = () if values["lr_decay_style"] == "WSD" else ("wsd_decay_steps", "lr_wsd_decay_style")
    if unset := [name for name in _SETTINGS if values[name] is None and name not in unused]:
        yield from (f"{name} ({_SETTINGS[name]}) is required." for name in unset)
        return
    for name in (name for name in _SETTINGS if name not in unused):
        if name in _STYLES and values[name] not in _STYLES[name]:
            yield f"{named(name)} is not supported; choose from {', '.join(_STYLES[name])}."
        elif name not in _STYLES and not values[name] >= 0:
            yield f"{named(name)} must be at least 0."
    for low, high in [("min_lr", "max_lr"), ("init_lr", "max_lr"), ("start_wd", "end_wd")]:
        if values[low] > values[high]:
            yield f"{named(low)} must not be above {named(high)}."
    if values["lr_warmup_steps"] >= values["lr_decay_steps"]:
        yield f"{named('lr_warmup_steps')} must be below {named('lr_decay_steps')}, which includes it."
    if values["wd_incr_style"] == "constant" and values["start_wd"] < values["end_wd"]:
        yield f"{named('wd_incr_style')} needs {named('start_wd')} to equal {named('end_wd')}."
