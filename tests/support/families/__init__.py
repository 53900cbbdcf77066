"""Families that bring their own tiny models and their own GGUF layout. Each module here has `MODELS`."""

import importlib
import pkgutil

MODELS = {
    name: tiny
    for found in pkgutil.iter_modules(__path__)
    for name, tiny in importlib.import_module(f"{__name__}.{found.name}").MODELS.items()
}
