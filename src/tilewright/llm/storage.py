"""Decides how a device holds each weight, packed or dense, and what that costs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.llm.stored import Stored
from tilewright.quant.encoding import fitting_format
from tilewright.quant.formats import Format
from tilewright.spec import Shape, format_bytes, itemsize


class Request(NamedTuple):
    """One array that a family asks for: its parts, end to end."""

    parts: list[Stored]
    shape: Shape
    is_matrix: bool  # and not a router, where a small error would change which experts run
    may_mix_formats: bool


class Storage(NamedTuple):
    dtype: str
    quantize: str | None
    has_kernels: bool  # the reference would decode a packed weight at every call

    def formats(self, request: Request) -> list[Format] | None:
        """Each part's, if together they make a weight that the kernels take."""
        found = [format for part in request.parts if (format := self._format(part))] if request.is_matrix else []
        return found if len(found) == len(request.parts) and (request.may_mix_formats or len(set(found)) == 1) else None

    def bytes_held(self, request: Request) -> int:
        if self.has_kernels and (formats := self.formats(request)):
            return sum(
                4 * part.rows * format.planes(part.width).row_words
                for part, format in zip(request.parts, formats, strict=True)
            )
        return math.prod(request.shape) * itemsize(self.dtype)

    def description(self, requests: Sequence[Request]) -> str:
        names = {format.name for request in requests for format in self.formats(request) or () if self.has_kernels}
        return " and ".join(sorted(names)) or self.dtype

    def notice(self, requests: Sequence[Request]) -> str | None:
        """What it costs to decode the weights that are quantised in the file, and that no kernel takes."""
        parts = [
            part
            for request in requests
            if request.is_matrix and not self.formats(request)
            for part in request.parts
            if not part.encoding.dtype
        ]
        if not parts:
            return None
        codes = sorted({part.encoding.code for part in parts if not part.encoding.format})
        cause = f"no kernel takes {' or '.join(codes)}" if codes else "no kernel takes this file's mix of types"
        held = format_bytes(sum(part.size for part in parts) * itemsize(self.dtype))
        stored = format_bytes(sum(part.rows * part.row_bytes for part in parts))
        advice = '; quantize="q4_k" (--quantize q4_k) packs them again' if self.has_kernels else ""
        return f"{cause}, so {stored} of weights are decoded at load, and take {held} of memory in {self.dtype}{advice}"

    def _format(self, part: Stored) -> Format | None:
        own, wanted = part.encoding.format, fitting_format(self.quantize, part.width) if self.quantize else None
        # Rounding again loses accuracy, so it must gain memory.
        return own if wanted is None or (own and own.bits <= wanted.bits) else wanted
