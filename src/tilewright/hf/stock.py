"""What the swapped parts need to know of stock modules, and the warning with which they hand work back."""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

# What a config calls our attention and our experts.
IMPLEMENTATION = "tilewright"
# The attribute that holds a module's swapped forward method.
OURS = "_tilewright_forward"
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def activation_of(act_fn: object) -> str | None:
    """Our name for an activation, if we have it and a call of it does nothing more."""
    if isinstance(act_fn, nn.Module) and is_altered(act_fn):
        return None
    return "silu" if act_fn is nn.functional.silu else _ACTIVATIONS.get(type(act_fn).__name__)


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


def has_hooks(module: nn.Module) -> bool:
    return any(len(each) for each in hook_tables(module))


def forward_slot(module: nn.Module) -> str:
    """With a device map, accelerate owns `forward`, and calls the one that it has put aside."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def is_replaced(module: nn.Module) -> bool:
    slot = forward_slot(module)
    return slot in module.__dict__ and getattr(module.__dict__[slot], "__func__", None) is not type(module).forward


def is_altered(module: nn.Module) -> bool:
    """Whether a call may do more than its class says, so that no fused kernel can do its work."""
    return is_replaced(module) or has_hooks(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a call is `F.linear` on its weight and bias, and nothing else."""
    if type(module) is not nn.Linear or type(module.weight) not in (nn.Parameter, torch.Tensor):
        return False
    return not (is_altered(module) or hasattr(module, "_hf_hook"))


def is_only_ours(module: nn.Module) -> bool:
    """Whether a call runs a swapped forward method, and nothing else."""
    forward, ours = module.__dict__.get("forward"), module.__dict__.get(OURS)
    # torch.compile cannot compare two partials, and a replica's is a new one.
    return (
        ours is not None
        and isinstance(forward, functools.partial)
        and forward.func is ours.func
        and not has_hooks(module)
    )


def pop_cache(kwargs: dict[str, Any]) -> Any:
    """Its name depends on the module, and on the release."""
    caches = [kwargs.pop(name, None) for name in ("cache", "past_key_values", "cache_params")]
    return next((each for each in caches if each is not None), None)


@functools.cache
def _models_in(file: str) -> list[type[PreTrainedModel]]:
    classes = [each for each in getattr(sys.modules.get(file), "__dict__", {}).values() if isinstance(each, type)]
    return [each for each in classes if issubclass(each, PreTrainedModel) and each.__module__ == file]


@torch.compiler.assume_constant_result
def lacks_sdpa(file: str) -> bool:
    """Whether this Python module defines models, and all of them are written for eager attention alone."""
    return bool(models := _models_in(file)) and not any(model._supports_sdpa for model in models)


def is_recording() -> bool:
    """Whether a graph is being made, so that no value may be read on the host."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


# Under torch.compile this runs once, while the graph is traced.
@torch.compiler.assume_constant_result
def warn_of_stock(part: str, reason: str) -> None:
    warnings.warn(f"tilewright hands {part} to transformers' own code: {reason}", stacklevel=2)
