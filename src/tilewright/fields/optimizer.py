"""Turns an "optimizer" configuration into Adam's settings, a schedule for its rate, and an average of the weights."""

from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.fields.schema import Component
from tilewright.ops.field_training.contract import Adam

_MAX_STEP = 2**32 - 1


class Decay(NamedTuple):
    """The rate is multiplied by `base` at step `start`, and then every `interval` steps up to `end`."""

    base: float
    start: int
    interval: int
    end: int

    def factor(self, steps_done: int) -> float:
        last = min(steps_done, self.end)
        return 1.0 if last < self.start else self.base ** ((last - self.start) // self.interval + 1)


class Optimizer(NamedTuple):
    adam: Adam
    decay: Decay | None
    average_decay: float | None

    def rate_factor(self, steps_done: int) -> float:
        return 1.0 if self.decay is None else self.decay.factor(steps_done)


def build_optimizer(config: object) -> Optimizer:
    component = Component("optimizer", config)
    wrappers: dict[str, Component] = {}
    while component.otype != "Adam":
        if wrappers.setdefault(component.otype, component) is not component:
            raise UnsupportedError(f"{component.where}: a second {component.otype} is not implemented; remove one")
        component = Component("optimizer", component["nested"], f"{component.where}.nested")
    decay, average = wrappers.get("ExponentialDecay"), wrappers.get("Ema")
    if average is not None:
        # Either value is met, since the average is always float32.
        average.flag("full_precision")
    return Optimizer(
        _adam(component),
        None if decay is None else _decay(decay),
        None if average is None else average.number("decay", 0, below=1),
    )


def _adam(component: Component) -> Adam:
    component.require_off("adabound")
    flags = {key: component.flag(key) for key in Adam._fields if key.endswith("_params")}
    betas = {key: component.number(key, 0, below=1) for key in ("beta1", "beta2")}
    others = {key: component.number(key, 0) for key in Adam._fields if key not in flags and key not in betas}
    return Adam(**flags, **betas, **others)  # type: ignore[arg-type]


def _decay(component: Component) -> Decay:
    base = component.number("decay_base", 0)
    if base > 1:
        raise ValueError(f"{component.where}: decay_base must be at most 1, got {base}")
    start, end = (component.count(key, 0, _MAX_STEP) for key in ("decay_start", "decay_end"))
    return Decay(base, start, component.count("decay_interval", 1, _MAX_STEP), end)
