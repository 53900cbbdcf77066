"""Runs torch's wrapper of `Optimizer.step` only when it has work: its profiler scope outlasts a table's launches."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from tilewright.ops.sparse_optimizer.lookup import TORCH_ONLY_HOOKS
from tilewright.runtime.fast_path import private

Step = TypeVar("Step", bound=Callable[..., Any])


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
    return (
        torch.compiler.is_compiling() or private.is_profiling() or private.has_step_hooks(optimizer, TORCH_ONLY_HOOKS)
    )
