"""What llama.cpp's converter writes for each family, and what llama.cpp builds in that no key says."""

import importlib
import pkgutil

from tilewright.llm.loading.gguf.architectures.common import Architecture

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
# By general.architecture.
ARCHITECTURES: dict[str, Architecture] = {
    name: each for module in _MODULES for name, each in getattr(module, "ARCHITECTURES", {}).items()
}
