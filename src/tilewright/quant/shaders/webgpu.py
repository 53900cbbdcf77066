"""Binds a weight, dense or quantised, for a shader that reads it through `matrix.wgsl` or `groups.wgsl`."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.quant.codebooks import codebook_on
from tilewright.quant.formats import Format, Planes
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

Weight = Array | Quantized

_DEQUANTIZE = Path(__file__).with_name("dequantize.wgsl")
_REPACK = Path(__file__).with_name("repack.wgsl")
_THREADS = 256


class Part(NamedTuple):
    """What a shader is compiled against for the rows of one format. `name` is their operand's."""

    name: str
    first_row: int  # in a stack, this and `rows` count within an expert
    rows: int
    experts: int
    format: Format
    planes: Planes
    is_aligned: bool  # to 16 bytes


def bind(name: str, weight: Weight, lanes: int) -> tuple[dict[str, Operand], tuple[Part, ...]]:
    """The operands to read, and the parts, of which a dense weight has none. `groups.wgsl` takes 8 lanes."""
    width = weight.shape[-1]
    if not isinstance(weight, Quantized):
        return {name: Operand(weight, lanes, width)}, ()
    reads, parts, first_row = {}, [], 0
    experts = max(math.prod(weight.shape[:-2]), 1)
    for index, (words, format) in enumerate(weight.parts):
        rows, is_aligned = len(words) // experts, words.offset % 4 == 0
        part = Part(f"{name}_part{index}", first_row, rows, experts, format, format.planes(width), is_aligned)
        reads[part.name] = Operand(words, raw=True)
        if lanes == 8 and format.element.low_words in (4, 8):
            # A binding has one element type, and a group is loaded as both single words and fours.
            reads[f"{part.name}_wide"] = Operand(words, 4, part.planes.row_words, raw=True)
        if format.element.lattice:
            reads[f"{part.name}_codebook"] = Operand(codebook_on(words.owner, format.name), raw=True)
        parts.append(part)
        first_row += rows
    return reads, tuple(parts)


def dequantize(weight: Quantized, dtype: str) -> Array:
    out, width = new_output(stored(weight), weight.shape, dtype), weight.shape[-1]
    reads, parts = bind("weight", weight, 4)
    launch(
        _DEQUANTIZE,
        ceil_div(out.size // 4, _THREADS),
        reads=reads,
        writes={"out": Operand(out, 4, width)},
        constants={"THREADS": _THREADS, "WIDTH": width, "PARTS": parts},
        params={"rows": math.prod(weight.shape[:-1])},
    )
    return out


def repack(blocks: Array, table: Array, words: Array, row_bytes: int) -> None:
    sizes = {"count": words.size, "row_words": words.shape[1], "row_bits": 8 * row_bytes}
    launch(
        _REPACK,
        ceil_div(words.size, _THREADS),
        reads={"blocks": Operand(blocks, raw=True), "table": Operand(table, raw=True)},
        writes={"words": Operand(words, raw=True)},
        constants={"THREADS": _THREADS},
        params={**sizes, "windows": len(table) // 2, "block_words": blocks.size},
    )
