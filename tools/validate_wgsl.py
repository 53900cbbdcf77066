"""Gives Tint, the WGSL compiler of Dawn and Chromium, every shader variant that the cases launch. None is run.

python tools/validate_wgsl.py [CASE_NAME_PART]
Those for the least adapter also become pipelines, on Dawn's null device, which has exactly WebGPU's minimum limits.
For the others, that device measures the workgroup memory, which must fit the adapter.
"""

import math
import os
import re
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
# The cases' arrays lie on wgpu, which leaves Dawn's one instance to the null device.
os.environ["TILEWRIGHT_WEBGPU"] = "wgpu"

import wgpudawn
from adapters import (
    AMD,
    APPLE,
    INTEL,
    LARGE_GPU,
    LEAST_GPU,
    LEAST_WITH_FLOAT16,
    NVIDIA,
    SOFTWARE,
    launches,
    uses_tensor_cores,
)
from wgpudawn.backends.dawn.extras import set_instance_extras

from tilewright.ops._common import catalog
from tilewright.runtime.webgpu import shader


def variants_of(cases):
    """For each variant, the case that launches it with the least workgroup memory, and how much that is."""
    found = {}
    for case in cases:
        # A case's own settings may ask for more than the least adapter has.
        is_forced = any(key.startswith("webgpu.") for key in case.force)
        least = () if is_forced else (LEAST_GPU, LEAST_WITH_FLOAT16, INTEL)
        # Arrays that a case spreads over small bindings may need more than Apple's ten.
        apple = () if "webgpu.device.binding_bytes" in case.force else (APPLE,)
        for adapter, variants in launches(case, (*least, LARGE_GPU, SOFTWARE, NVIDIA, AMD, *apple)):
            room = math.inf if is_forced else adapter["shared_bytes"]
            for variant in variants:
                if variant not in found or room < found[variant][1]:
                    found[variant] = str(case), room
    return found


def null_device():
    set_instance_extras(enable_toggles=["allow_unsafe_apis"])
    with mock.patch.dict(os.environ, WGPU_BACKEND_TYPE="Null"):
        features = ["subgroups", "subgroup-size-control", "shader-f16", "chromium-experimental-subgroup-matrix"]
        device = wgpudawn.gpu.request_adapter_sync().request_device_sync(required_features=features)
    assert device.limits["max-compute-workgroup-storage-size"] == LEAST_GPU["shared_bytes"]
    return device


def probe(code, threads):
    """Adds an entry point that has the shader's workgroup memory, and needs no tensor cores."""
    uses = "".join(f"_ = &{name}; " for name in re.findall(r"var<workgroup> (\w+)", code))
    return f"{code}\n@compute @workgroup_size({threads}) fn probe() {{ {uses}}}"


def validate(device, variant, room):
    # The null device has the least limits, and a larger adapter may take more threads.
    threads = "THREADS" if room == LEAST_GPU["shared_bytes"] else "(THREADS + 3) / 4"
    module = device.create_shader_module(code=probe(shader.render(variant, "Tint"), threads))
    if room == LEAST_GPU["shared_bytes"] and not uses_tensor_cores(variant):
        device.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "main"})
    elif room < math.inf:
        try:
            device.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "probe"})
        except wgpudawn.GPUValidationError as error:
            used = re.search(r"workgroup storage \((\d+) bytes\)", str(error))
            if not used or int(used[1]) > room:
                raise


def main(only=""):
    variants = variants_of(case for case in catalog.cases() if "webgpu" in case.backends and only in str(case))
    device, rejected = null_device(), 0
    for variant, (case, room) in variants.items():
        try:
            validate(device, variant, room)
        except wgpudawn.GPUValidationError as error:
            rejected += 1
            print(f"{variant.path.name} in {case}, with {room} bytes: {error}")
    print(f"Tint accepts {len(variants) - rejected} of {len(variants)} variants")
    return rejected > 0 or not variants


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
