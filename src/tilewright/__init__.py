"""Fused GPU kernels with one interface. public.py lists it, and imports neither torch nor wgpu.

The names load on first use, so that a command imports only what it needs, and does so after it can handle Ctrl-C.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# These import torch.
_TORCH_MODULES = ("hf", "nn", "optim", "tcnn")

if TYPE_CHECKING:
    from tilewright.public import *  # noqa: F403


def __getattr__(name: str) -> object:
    names = __dir__()
    if name in _TORCH_MODULES:
        return importlib.import_module(f"tilewright.{name}")
    if name not in names:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    public = importlib.import_module("tilewright.public")
    for name in (*public.__all__, "__all__"):
        globals().setdefault(name, getattr(public, name))
    return list(globals())
