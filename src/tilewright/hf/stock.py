"""What the swapped parts need to know of stock modules, and the warning with which they hand work back."""

import warnings

import torch
from torch import nn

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
    """Whether someone would miss the call, if a fused kernel did this module's work."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(each) for each in hooks) or hasattr(module, "_hf_hook")


def is_recording() -> bool:
    """Whether a graph is being made, so that no value may be read on the host."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


# Under torch.compile this runs once, while the graph is traced.
@torch.compiler.assume_constant_result
def warn_of_stock(part: str, reason: str) -> None:
    warnings.warn(f"tilewright hands {part} to transformers' own code: {reason}", stacklevel=2)
