"""Launch settings are pure functions of shape, dtype and device. Tests and sweeps can force any field of one."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Plan = TypeVar("Plan")

forced_settings: dict[str, object] = {}
_applied: set[str] = set()


def launch_rule(name: str) -> Callable[[Callable[Arguments, Plan]], Callable[Arguments, Plan]]:
    """Cache a function that returns a NamedTuple, and let `forced({f"{name}.{field}": value})` override a field."""

    def decorate(rule: Callable[Arguments, Plan]) -> Callable[Arguments, Plan]:
        cached: Any = functools.lru_cache(maxsize=1024)(rule)

        @functools.wraps(rule)
        def choose(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan:
            plan = cached(*args, **kwargs)
            if not forced_settings:
                return plan
            keys = {field: key for field in plan._fields if (key := f"{name}.{field}") in forced_settings}
            _applied.update(keys.values())
            return plan._replace(**{field: forced_settings[key] for field, key in keys.items()})

        return choose

    return decorate


@contextmanager
def forced(settings: Mapping[str, object]) -> Iterator[None]:
    """Override launch settings in this process. A setting that no rule used is an error, so a typo cannot pass."""
    before = dict(forced_settings)
    forced_settings.update(settings)
    _applied.difference_update(settings)
    try:
        yield
    finally:
        forced_settings.clear()
        forced_settings.update(before)
    if unused := sorted(set(settings) - _applied):
        raise ValueError(f"no launch used the forced settings {unused}")
