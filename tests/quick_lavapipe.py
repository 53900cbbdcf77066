"""Makes Mesa's software driver compile sooner. Most shaders here run once, on a few numbers."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from tilewright.runtime.webgpu.adapters import adapters

_CACHE = os.environ.get("MESA_SHADER_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
# Subgroups of 4 lanes, the fewest that a shader must allow for, compile a quarter sooner than those of 8.
NARROW = {"LP_NATIVE_VECTOR_WIDTH": "128", "MESA_SHADER_CACHE_DIR": f"{_CACHE}/mesa_128"}


def _narrow_webgpu(manifest):
    """Cooperative matrices need 8 lanes, and the driver keeps its width in a global. So WebGPU loads a copy of it."""
    description = json.loads(manifest.read_text())
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "lvp_icd.json")
        description["ICD"]["library_path"] = shutil.copy(manifest.parent / description["ICD"]["library_path"], folder)
        copy.write_text(json.dumps(description))
        with mock.patch.dict(os.environ, NARROW, VK_DRIVER_FILES=str(copy)):
            adapters()


def install():
    # Unoptimised, a shader compiles a quarter sooner.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    # scripts/software-vulkan.sh names this driver, and only where there is no GPU.
    manifest = Path(os.environ.get("VK_DRIVER_FILES", ""))
    if manifest.name.startswith("lvp_icd.") and "LP_NATIVE_VECTOR_WIDTH" not in os.environ:
        _narrow_webgpu(manifest)
