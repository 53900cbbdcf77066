"""Runs torch's wrapper of `Optimizer.step` only when it has work: its profiler scope outlasts a table's launches."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from tilewright.runtime.fast_path import private

Step = TypeVar("Step", bound=Callable[..., Any])

_TORCH = importlib.import_module("torch.optim.optimizer")


def hooked_on_demand(step: Step) -> Step:
    if not private.ENABLED:
        return step
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def call(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        # torch wraps a subclass's own step, which has then run the hooks.
        is_wanted = _is_watched(optimizer) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(step)
        return (hooked if is_wanted else step)(optimizer, *args, **kwargs)

    vars(call)["hooked"] = True
    return cast(Step, call)


def _is_watched(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch.autograd._profiler_enabled()
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _TORCH._global_optimizer_post_hooks
        or not all(hasattr(hook, "is_only_for_torch") for hook in _TORCH._global_optimizer_pre_hooks.values())
    )
