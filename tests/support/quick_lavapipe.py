"""Makes Mesa's software driver compile sooner. Most shaders here run once, on a few numbers."""

import ctypes
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from tilewright.runtime.webgpu.adapters import adapters

_CACHE = os.environ.get("MESA_SHADER_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
# The driver's settings for WebGPU. Subgroups of 4 lanes, the fewest that a shader must allow for, compile a quarter
# sooner than those of 8. Simplifying a shader pays for itself, if its machine code is then made the quick way.
NARROW = {"LP_NATIVE_VECTOR_WIDTH": "128", "GALLIVM_PERF": "", "MESA_SHADER_CACHE_DIR": f"{_CACHE}/mesa_128"}
_QUICK_MACHINE_CODE = (
    "-fast-isel -regalloc=fast -optimize-regalloc=false -enable-misched=false -disable-cgp -disable-lsr "
    "-disable-machine-cse -disable-machine-licm -disable-machine-sink -disable-block-placement -disable-branch-fold "
    "-disable-peephole -disable-early-taildup -disable-tail-duplicate"
)


def _load_for_webgpu(manifest):
    """Cooperative matrices need 8 lanes, and the driver keeps its width in a global. So WebGPU loads a copy of it."""
    description = json.loads(manifest.read_text())
    with tempfile.TemporaryDirectory() as folder:
        driver = description["ICD"]["library_path"] = shutil.copy(description["ICD"]["library_path"], folder)
        copy = Path(folder, manifest.name)
        copy.write_text(json.dumps(description))
        with mock.patch.dict(os.environ, NARROW, VK_DRIVER_FILES=str(copy)):
            adapters()
        return ctypes.CDLL(driver)


def _set_llvm_options(driver, options):
    """The driver has no setting for these. LLVM passes over any that it does not know."""
    words = [word.encode() for word in ("lavapipe", *options.split())]
    driver.LLVMParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), None)


def install():
    """Set LP_NATIVE_VECTOR_WIDTH=256 to run WebGPU on the driver as it is."""
    # For Vulkan, and for other processes: unoptimised, a shader compiles a quarter sooner.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    manifest = Path(os.environ.get("VK_DRIVER_FILES", ""))
    is_ours = ".tools" in manifest.parts  # scripts/software-vulkan.sh names it, and only where there is no GPU
    if is_ours and "LP_NATIVE_VECTOR_WIDTH" not in os.environ:
        _set_llvm_options(_load_for_webgpu(manifest), _QUICK_MACHINE_CODE)
