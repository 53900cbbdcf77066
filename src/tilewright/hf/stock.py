"""What the swapped parts need to know of stock modules, and the warning with which they hand work back."""

import functools
import sys
import warnings

import torch
from torch import nn
from transformers import PreTrainedModel

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
}


def activation_of(module: nn.Module) -> str | None:
    """Our name for a feed-forward module's activation, if we have it."""
    return _ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__)


def has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(each) for each in hooks)


def forward_slot(module: nn.Module) -> str:
    """With a device map, accelerate owns `forward`, and calls the one that it has put aside."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def is_altered(module: nn.Module) -> bool:
    """Whether a call may do more than its class says, so that no fused kernel can do its work."""
    slot = forward_slot(module)
    if slot in module.__dict__ and getattr(module.__dict__[slot], "__func__", None) is not type(module).forward:
        return True
    return has_hooks(module)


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
