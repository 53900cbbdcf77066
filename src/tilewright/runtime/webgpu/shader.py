"""Turns a .wgsl file into a pipeline: a generated prelude, the file, and an entry point that calls its `run`.

Shader files are preprocessed by Jinja, with `#if`, `#for`, `#include` and `{{ value }}`. They see each constant,
each operand (None if it is absent) and SUBGROUPS. `include/frame.wgsl` documents what the prelude defines.
"""

import struct
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.runtime.shader.launch import Variant
from tilewright.runtime.shader.templates import preprocess
from tilewright.runtime.webgpu.aliases import Aliases, rename
from tilewright.runtime.webgpu.native import api, implementation

INCLUDE = Path(__file__).with_name("include")
_STRUCT_CODES = {"u32": "I", "i32": "i", "f32": "f"}


class Features(NamedTuple):
    """What changes a shader's text on WebGPU alone: traits of the adapter, and which buffers are the same."""

    subgroups: bool
    float_atomics: bool
    immediate_bytes: int
    aliases: Aliases


class Pipeline(NamedTuple):
    pipeline: Any
    layout: Any
    params: struct.Struct
    has_uniform: bool


def has_uniform(variant: Variant) -> bool:
    """Whether the params are too many for immediates, and come in a uniform buffer, after every other binding."""
    return 4 * len(variant.params) > variant.traits.immediate_bytes


def render(variant: Variant, compiler: str = implementation.COMPILER) -> str:
    frame = {"variant": variant, "compiler": compiler, "has_uniform": has_uniform(variant)}
    names = variant.names() | {"SUBGROUPS": variant.traits.subgroups}
    prelude = rename(preprocess(INCLUDE / "frame.wgsl", INCLUDE, frame), variant.bindings, variant.traits.aliases)
    return prelude + preprocess(variant.path, INCLUDE, names)


def build(device: Any, variant: Variant) -> Pipeline:
    name, uniform = variant.path.stem, has_uniform(variant)
    kinds = [
        "storage" if each.writable else "read-only-storage" for each in variant.bindings for _ in range(each.segments)
    ]
    kinds += ["storage"] * bool(variant.fault) + ["uniform"] * uniform
    layout = device.create_bind_group_layout(
        entries=[
            {"binding": slot, "visibility": api.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for slot, kind in enumerate(kinds)
            if slot not in dict(variant.traits.aliases)
        ]
    )
    params = struct.Struct("<" + "".join(_STRUCT_CODES[kind] for _, kind in variant.params))
    pipeline = device.create_compute_pipeline(
        label=name,
        layout=device.create_pipeline_layout(bind_group_layouts=[layout], immediate_size=0 if uniform else params.size),
        compute={"module": implementation.compile_shader(device, name, render(variant)), "entry_point": "main"},
    )
    return Pipeline(pipeline, layout, params, uniform)
