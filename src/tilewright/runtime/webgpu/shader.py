"""Turns a .wgsl file into a pipeline: a generated prelude, the file, and an entry point that calls its `run`.

Shader files are preprocessed by Jinja, with `#if`, `#for`, `#include` and `{{ value }}`. They see each constant,
each operand (None if it is absent) and SUBGROUPS. `include/frame.wgsl` documents what the prelude defines.
"""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import wgpu

from tilewright.runtime.shader.launch import Variant
from tilewright.runtime.shader.templates import preprocess
from tilewright.runtime.webgpu import native

INCLUDE = Path(__file__).with_name("include")
_STRUCT_CODES = {"u32": "I", "i32": "i", "f32": "f"}


class Features(NamedTuple):
    """The traits of an adapter that change a shader's text."""

    subgroups: bool
    float_atomics: bool


class Pipeline(NamedTuple):
    pipeline: Any
    layout: Any
    immediates: struct.Struct


def render(variant: Variant) -> str:
    names = variant.names() | {"SUBGROUPS": variant.traits.subgroups}
    return preprocess(INCLUDE / "frame.wgsl", INCLUDE, {"variant": variant}) + preprocess(variant.path, INCLUDE, names)


def build(device: Any, variant: Variant) -> Pipeline:
    writable = [binding.writable for binding in variant.bindings for _ in range(binding.segments)]
    writable += [True] if variant.fault else []
    layout = device.create_bind_group_layout(
        entries=[
            {
                "binding": slot,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": "storage" if is_written else "read-only-storage"},
            }
            for slot, is_written in enumerate(writable)
        ]
    )
    immediates = struct.Struct("<" + "".join(_STRUCT_CODES[kind] for _, kind in variant.params))
    pipeline = device.create_compute_pipeline(
        label=variant.path.stem,
        layout=device.create_pipeline_layout(bind_group_layouts=[layout], immediate_size=immediates.size),
        compute={"module": native.compile_shader(device, variant.path.stem, render(variant)), "entry_point": "main"},
    )
    return Pipeline(pipeline, layout, immediates)
