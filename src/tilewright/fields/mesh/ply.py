"""Reads the vertices and faces of a PLY file: text or binary, with faces of any mix of sizes."""

import codecs
import re
import struct
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

_CODES = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d",
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "float32": "f", "float64": "d",
}  # fmt: skip
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Polygons(NamedTuple):
    vertices: np.ndarray
    indices: np.ndarray  # of every polygon's corners, one polygon after another
    sizes: np.ndarray


class _Property(NamedTuple):
    name: str
    code: str
    size_code: str | None  # of a list's length


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


# For each property, its values end to end, and how many of them each row has.
_Columns = dict[str, tuple[np.ndarray, np.ndarray]]


def read(data: bytes) -> Polygons:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    end = re.search(rb"end_header[ \t]*(\r\n?|\n|\Z)", data[: 1 << 20])
    if end is None or not data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"ply"):
        raise ValueError('this is not a PLY file: it has no header from "ply" to "end_header"')
    order, elements = _header(data[: end.start()])
    body = data[end.end() :]
    if order == _ORDERS["ascii"]:
        # From here on, text is a binary file in which everything is a double.
        try:
            body = np.array(body.split(), np.float64).tobytes()
        except ValueError as error:
            raise ValueError(f"its data must be numbers: {str(error)[:80]}") from None
    found: dict[str, _Columns] = {}
    offset = 0
    for element in elements:
        if element.rows and element.properties and not {"vertex", "face"} <= found.keys():
            try:
                found[element.name], offset = _columns(body, offset, element, order)
            except (struct.error, ValueError, OverflowError):
                cause = f"it lacks some of its {element.rows:,} rows of {element.name!r}"
                raise ValueError(f"the file is cut short or damaged: {cause}") from None
    vertex, face, nothing = found.get("vertex", {}), found.get("face", {}), np.empty(0)
    if vertex and not {"x", "y", "z"} <= vertex.keys():
        raise ValueError("its vertices lack x, y or z")
    vertices = np.stack([vertex[axis][0] if vertex else nothing for axis in "xyz"], axis=1)
    corners = face.get("vertex_indices", face.get("vertex_index")) if face else (nothing, nothing)
    if corners is None:
        raise ValueError("its faces lack vertex_indices")
    return Polygons(vertices, *corners)


def _header(header: bytes) -> tuple[str, list[_Element]]:
    order = None
    elements: list[_Element] = []

    def code(name: str) -> str:
        return "d" if order == _ORDERS["ascii"] else _CODES[name]

    for line in header.splitlines():
        try:
            match line.decode("latin-1").split():
                case ["format", name, *_]:
                    order = _ORDERS[name]
                case ["element", name, rows] if rows.isdigit():
                    elements.append(_Element(name, int(rows), []))
                case ["property", "list", size, kind, name]:
                    elements[-1].properties.append(_Property(name, code(kind), code(size)))
                case ["property", kind, name]:
                    elements[-1].properties.append(_Property(name, code(kind), None))
                case ["element" | "property", *_]:
                    raise LookupError
        except LookupError:
            raise ValueError(f"its header has a line that is not understood: {line[:60].decode('latin-1')!r}") from None
    if order is None:
        raise ValueError("its header names no format")
    return order, elements


def _columns(body: bytes, offset: int, element: _Element, order: str) -> tuple[_Columns, int]:
    """An element's data, and where it ends. It is one array if each row's lists are as long as the first row's."""
    if element.rows * len(element.properties) > len(body) - offset:
        raise ValueError
    first, _ = _row(body, offset, element, order)
    fields: list[Any] = []
    for (name, code, size_code), values in zip(element.properties, first, strict=True):
        fields += [(f"{name} size", order + size_code)] if size_code else []
        fields.append((name, order + code, (len(values),)))
    layout = np.dtype(fields)
    if (end := offset + element.rows * layout.itemsize) <= len(body):
        table = np.frombuffer(body, layout, element.rows, offset)
        lists = [name for name, _, size_code in element.properties if size_code]
        if all((table[f"{name} size"] == table[name].shape[1]).all() for name in lists):
            names = [name for name, *_ in element.properties]
            return {name: (table[name].ravel(), np.full(element.rows, table[name].shape[1])) for name in names}, end
    rows = []
    for _ in range(element.rows):
        row, offset = _row(body, offset, element, order)
        rows.append(row)
    return {
        name: (np.fromiter(chain.from_iterable(column), np.float64), np.array([len(values) for values in column]))
        for (name, *_), column in zip(element.properties, zip(*rows, strict=True), strict=True)
    }, offset


def _row(body: bytes, offset: int, element: _Element, order: str) -> tuple[list[tuple[Any, ...]], int]:
    row = []
    for _, code, size_code in element.properties:
        size = 1
        if size_code:
            size = int(struct.unpack_from(order + size_code, body, offset)[0])
            offset += struct.calcsize(order + size_code)
        row.append(struct.unpack_from(f"{order}{size}{code}", body, offset))
        offset += size * struct.calcsize(order + code)
    return row, offset
