"""Turns a .slang file into a pipeline: a generated prelude with the entry point, then the file, which defines `run`.

Shader files are preprocessed by Jinja. They see each constant, each operand (None if it is absent) and TRAITS.
`include/frame.slang` documents what the prelude defines.
"""

import hashlib
import struct
from pathlib import Path
from typing import Any, NamedTuple

import slangpy

from tilewright.runtime.shader.launch import Variant
from tilewright.runtime.shader.templates import preprocess

INCLUDE = Path(__file__).with_name("include")
_STRUCT_CODES = {"uint64_t": "Q", "uint": "I", "int": "i", "float": "f"}


class Pipeline(NamedTuple):
    pipeline: Any
    root: Any
    params: Any  # a cursor into `root`
    layout: struct.Struct


def render(variant: Variant) -> str:
    names = variant.names() | {"TRAITS": variant.traits}
    frame = preprocess(INCLUDE / "frame.slang", INCLUDE, {"variant": variant, "is_pushed": _is_pushed(variant)})
    return frame + preprocess(variant.path, INCLUDE, names | {"OPERANDS": names})


def link(session: Any, variant: Variant) -> Any:
    source = render(variant)
    module = session.load_module_from_source(
        f"{variant.path.stem}_{hashlib.sha256(source.encode()).hexdigest()}", source
    )
    return session.link_program([module], [module.entry_point("main")])


def build(device: Any, variant: Variant) -> Pipeline:
    program = link(device.slang_session, variant)
    pipeline = device.create_compute_pipeline(program)
    root = device.create_root_shader_object(program)
    cursor = slangpy.ShaderCursor(root)
    params = cursor.find_entry_point(0)["pushed"] if _is_pushed(variant) else cursor["params"].dereference()
    return Pipeline(pipeline, root, params, _layout(variant))


def _layout(variant: Variant) -> struct.Struct:
    return struct.Struct("<" + "".join(_STRUCT_CODES[kind] for _, kind in variant.params))


def _is_pushed(variant: Variant) -> bool:
    """Whether the params fit in push constants. If not, they travel in a uniform buffer."""
    return _layout(variant).size <= variant.traits.push_bytes
