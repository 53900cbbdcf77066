"""Binds a weight, dense or packed, for a shader that reads it through `matrix.wgsl`."""

from typing import NamedTuple

from tilewright.quant.formats import Format, Planes
from tilewright.quant.weight import Quantized
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand

Weight = Array | Quantized


class Part(NamedTuple):
    """What a shader is compiled against for the rows of one format. `name` is their operand's."""

    name: str
    first_row: int
    format: Format
    planes: Planes
    is_aligned: bool  # to 16 bytes


def bind(name: str, weight: Weight, lanes: int) -> tuple[dict[str, Operand], tuple[Part, ...]]:
    """The operands to read, and the parts, of which a dense weight has none. Tiles take 4 lanes, and mat-vecs 8."""
    width = weight.shape[-1]
    if not isinstance(weight, Quantized):
        return {name: Operand(weight, lanes, width)}, ()
    reads, parts, first_row = {}, [], 0
    for index, (words, format) in enumerate(weight.parts):
        part = Part(f"{name}_part{index}", first_row, format, format.planes(width), words.offset % 4 == 0)
        reads[part.name] = Operand(words, raw=True)
        if lanes == 8:
            # A binding has one element type, and a mat-vec loads both single words and fours.
            reads[f"{part.name}_wide"] = Operand(words, 4, part.planes.row_words, raw=True)
        parts.append(part)
        first_row += len(words)
    return reads, tuple(parts)
