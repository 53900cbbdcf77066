"""Reads and writes mesh files. Reading opens the one file, and follows no link to materials, textures or buffers.

trimesh reads STL and GLB, after checks for what it would drop or misplace. OBJ, OFF and PLY are parsed here, because
trimesh splits their polygons into fans before a caller can see them, which fills a concave one. It also resolves an
OBJ's negative indices from the end of the file, and cannot read a binary PLY that mixes triangles with quads.
"""

import codecs
import io
import json
import math
import re
import struct
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import mapbox_earcut
import numpy as np
import trimesh

from tilewright.errors import FileFormatError, is_out_of_memory
from tilewright.fields.fitting.task import MESH_SUFFIXES
from tilewright.fields.fitting.winding import area_vectors
from tilewright.reading import read_start, require_content
from tilewright.spec import format_bytes

MAX_BYTES = 256 << 20
MAX_TRIANGLES = 5_000_000
# Statements that make or include surfaces which are not polygons.
_OBJ_REFUSED = ("surf", "bsp", "bzp", "cdp", "call", "csh")
_GLTF_HARMLESS = re.compile(r"[A-Z]+_(materials|textures?|lights)_.*|KHR_mesh_quantization")
_GLTF_NORMALIZED = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}
_GLTF_FAN = 6
_PLY_CODES = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d",
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "float32": "f", "float64": "d",
}  # fmt: skip
_PLY_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Polygons(NamedTuple):
    vertices: Any
    indices: Any  # of every polygon's corners, one polygon after another
    sizes: Any


def read(path: Path) -> np.ndarray:
    """The triangles, in float64, as (count, 3 corners, 3 axes)."""
    if (size := require_content(path)) > MAX_BYTES:
        raise FileFormatError(path, f"{format_bytes(size)} is past the limit of {format_bytes(MAX_BYTES)} for a mesh")
    reader = {".obj": _obj, ".ply": _ply, ".stl": _stl, ".glb": _glb, ".off": _off}[path.suffix.lower()]
    try:
        with np.errstate(all="ignore"):
            return _triangles(reader(read_start(path, size + 1)))
    except (ValueError, OverflowError) as error:
        raise FileFormatError(path, str(error)) from None


def require_format(path: Path, reach: float, cell: float) -> None:
    """`reach` is the largest coordinate that will be written, and `cell` the size of a triangle."""
    suffix = path.suffix.lower()
    if suffix not in MESH_SUFFIXES:
        raise ValueError(f"--out for a mesh must end in one of {', '.join(MESH_SUFFIXES)}, got {path}")
    if suffix not in (".obj", ".off") and not (1e-30 < reach < 1e30 and reach * 2.0**-23 < cell / 8):
        raise ValueError(f"--out: {suffix} stores float32, too coarse for a mesh at {reach:.3g}; use .obj or .off")


def encode(vertices: np.ndarray, faces: np.ndarray, suffix: str) -> bytes:
    kind = suffix.lower()[1:]
    digits = max(7 - math.floor(math.log10(np.ptp(vertices, axis=0).max())), 1)
    options = {"digits": digits} if kind in ("obj", "off") else {}
    contents = trimesh.Trimesh(vertices, faces, process=False).export(file_type=kind, **options)
    return contents.encode() if isinstance(contents, str) else contents


def _triangles(polygons: _Polygons) -> np.ndarray:
    vertices = np.asarray(polygons.vertices, np.float64).reshape(-1, 3)
    indices, sizes = np.asarray(polygons.indices), np.asarray(polygons.sizes, np.int64)
    if not (sizes > 2).any():
        raise ValueError("the mesh is empty: it has " + ("points, but no faces" if len(vertices) else "no faces"))
    _require_few(int(np.maximum(sizes - 2, 0).sum()))
    if (wrong := ~((indices >= 0) & (indices < len(vertices)) & (indices % 1 == 0))).any():
        face = np.searchsorted(np.cumsum(sizes), wrong.argmax(), side="right") + 1
        raise ValueError(f"face {face:,} names a vertex that is not among its {len(vertices):,}")
    if (wrong := ~np.isfinite(vertices).all(axis=1)).any():
        raise ValueError(f"vertex {wrong.argmax() + 1:,} is not finite: {vertices[wrong.argmax()].tolist()}")
    corners, starts, counts = vertices[indices.astype(np.int64)], np.cumsum(sizes) - sizes, np.maximum(sizes - 2, 0)
    triangles, firsts = np.empty((counts.sum(), 3, 3)), np.cumsum(counts) - counts
    for size in np.unique(sizes[sizes > 2]):
        faces = np.flatnonzero(sizes == size)
        rings = corners[starts[faces, None] + np.arange(size)]
        triangles[firsts[faces, None] + np.arange(size - 2)] = rings[:, None] if size == 3 else _split(rings, faces)
    return triangles


def _split(rings: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Polygons of one size, as (count, size - 2, 3, 3). A fan serves unless some of it faces backwards."""
    size = rings.shape[1]
    fan = np.stack([np.zeros(size - 2, int), np.arange(1, size - 1), np.arange(2, size)], axis=1)
    triangles = rings[:, fan]
    areas = area_vectors(triangles.reshape(-1, 3, 3)).reshape(len(rings), -1, 3)
    normals = areas.sum(axis=1)
    folded = np.flatnonzero((np.einsum("pta,pa->pt", areas, normals) < 0).any(axis=1))
    if size == 4:
        triangles[folded] = rings[folded][:, (fan + 1) % 4]
        return triangles
    for at in folded:
        triangles[at] = rings[at][_ear_clipped(rings[at], normals[at], faces[at])]
    return triangles


def _ear_clipped(ring: np.ndarray, normal: np.ndarray, face: int) -> np.ndarray:
    """The indices of its triangles, which turn the way that the polygon does."""
    across = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
    axes = np.stack([across, np.cross(normal, across)], axis=1)
    flat = (ring - ring[0]) @ (axes / np.linalg.norm(axes, axis=0))
    ears = mapbox_earcut.triangulate_float64(flat, np.array([len(ring)], np.uint32))
    ears = np.sort(ears.astype(int).reshape(-1, 3), axis=1)
    covered, whole = np.abs(np.linalg.det(flat[ears[:, 1:]] - flat[ears[:, :1]])).sum() / 2, np.linalg.norm(normal)
    if abs(covered - whole) > 1e-3 * whole + 1e-6 * np.ptp(flat) ** 2:
        raise ValueError(f"face {face + 1:,} crosses itself, so its surface is undefined; export it as triangles")
    flipped = np.linalg.det(flat[ears[:, 1:]] - flat[ears[:, :1]]) < 0
    ears[flipped] = ears[flipped, ::-1]
    # A corner on a straight edge may be left out. A triangle with no area keeps it joined to the next face.
    used = np.unique(ears).tolist() or [0]
    gaps = pairwise([*used, used[0] + len(ring)])
    slivers = [(first, corner, corner + 1) for first, last in gaps for corner in range(first + 1, last)]
    found = np.concatenate([ears, np.array(slivers, int).reshape(-1, 3) % len(ring), np.zeros((len(ring), 3), int)])
    return found[: len(ring) - 2]


def _require_few(triangles: int) -> None:
    if triangles > MAX_TRIANGLES:
        raise ValueError(f"it has {triangles:,} triangles or more, which is past the limit of {MAX_TRIANGLES:,}")


def _text(data: bytes) -> str:
    # Only names and comments may hold anything but ASCII.
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _blocks(text: str) -> Iterator[str]:
    """Whole lines, a megabyte or so at a time."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + (1 << 20)) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """The words of each line that has any, with its number."""
    lines = chain.from_iterable(map(io.StringIO, _blocks(text)))
    return ((number, words) for number, line in enumerate(lines, 1) if (words := line.partition("#")[0].split()))


def _bad_line(number: int, words: list[str], expected: str) -> NoReturn:
    raise ValueError(f"line {number:,} should be {expected}, but is {' '.join(words)[:60]!r}") from None


def _obj(data: bytes) -> _Polygons:
    text = _text(data)
    if "\\\n" in text:
        text = re.sub(r"\\\n(?=[ \t]*[-+.\d])", " ", text)
    # Counting faces is nearly free, and counting their corners takes a tenth of the time that parsing does.
    _require_few(text.count("\nf "))
    count = 0
    for block in _blocks(text):
        faces = re.findall(r"\n[ \t]*[fF][oO]?[ \t][^#\n]*", "\n" + block)
        _require_few(count := count + len("".join(faces).split()) - 3 * len(faces))
    vertices, indices, sizes = array("d"), array("q"), array("q")
    for number, words in _lines(text):
        keyword = words[0].lower()
        if keyword in _OBJ_REFUSED:
            raise ValueError(f"line {number:,}: the statement {keyword!r} is not implemented; export it as polygons")
        try:
            if keyword == "v":
                x, y, z = map(float, words[1:4])
                vertices.extend((x, y, z))
            elif keyword in ("f", "fo"):
                named = [int(word.partition("/")[0]) for word in words[1:]]
                indices.extend([index + len(vertices) // 3 if index < 0 else index - 1 for index in named])
                sizes.append(len(named))
        except ValueError:
            _bad_line(number, words, "a vertex of three numbers" if keyword == "v" else "a face of whole numbers")
    return _Polygons(vertices, indices, sizes)


def _off(data: bytes) -> _Polygons:
    text = _text(data)
    if (found := re.match(r"((?:\s|#.*\n)*+)(?:ST)?C?N?(4?n?)OFF([ \t]+BINARY)?", text)) is None:
        raise ValueError('this is not an OFF file: it does not start with "OFF"')
    if found[2] or found[3]:
        raise ValueError(f"{found[0][found.end(1) :]} is not implemented; export it as a plain OFF")
    vertices, indices, sizes = array("d"), array("q"), array("q")
    lines = _lines(found[1] + text[found.end() :])
    number, words = next(lines, (1, ["0", "0"]))
    if len(words) < 2 or not (words[0].isdecimal() and words[1].isdecimal()):
        _bad_line(number, words, "the counts of vertices and faces")
    vertex_count, face_count = int(words[0]), int(words[1])
    _require_few(face_count)
    # A face's first word counts its corners. Reading only that is many times faster than parsing.
    firsts = chain.from_iterable(re.findall(r"(?m)^[ \t]*([^\s#]+)", block) for block in _blocks(text[found.end() :]))
    corners = Counter(islice(firsts, min(1 + vertex_count, len(text)), None))
    _require_few(sum(max(int(word) - 2, 0) * count for word, count in corners.items() if word.isdecimal()))
    for number, words in lines:
        if len(vertices) == 3 * vertex_count and len(sizes) == face_count:
            _bad_line(number, words, f"absent, since the header counts {face_count:,} faces")
        try:
            if is_vertex := len(vertices) < 3 * vertex_count:
                x, y, z = map(float, words[:3])
                vertices.extend((x, y, z))
            else:
                sizes.append(int(words[0]))
                indices.extend([int(words[1 + corner]) for corner in range(sizes[-1])])
        except (ValueError, IndexError):
            _bad_line(number, words, "a vertex of three numbers" if is_vertex else "a count, and that many vertices")
    if len(sizes) < face_count:
        raise ValueError(f"the file is cut short: it has {len(sizes):,} of its {face_count:,} faces")
    return _Polygons(vertices, indices, sizes)


def _stl(data: bytes) -> _Polygons:
    count = int.from_bytes(data[80:84], "little")
    size, expected = 84 + 50 * count, count
    # Many binary files start with "solid" too.
    if len(data) != size and re.match(r"(?is)\s*solid.*?(facet\s+normal|endsolid)", _text(data[:4096])):
        text = _text(data).lower()
        _require_few(expected := text.count("endloop"))
        if text.rfind("endsolid") < text.rfind("endloop") or "endsolid" not in text:
            raise ValueError('the file is cut short: it lacks its last "endsolid"')
        # As one solid with no name, since trimesh takes a name's words for keywords.
        data = ("solid\n" + re.sub(r"(?m)^[ \t]*(end)?solid.*", "", text) + "\nendsolid\n").encode()
    elif not size <= len(data) < size + 50:
        raise ValueError(f"this is cut short, or is not an STL file: it has {len(data):,} bytes, and counts {size:,}")
    else:
        _require_few(count)
        data = data[:size]
    try:
        corners = trimesh.exchange.stl.load_stl(io.BytesIO(data)).get("vertices", ())
    except ValueError as error:
        raise ValueError(f"each vertex must be three numbers: {error}") from None
    if len(corners) != 3 * expected:
        raise ValueError(f"its {expected:,} facets should have three vertices each, but have {len(corners):,} in all")
    return _soup(corners)


def _soup(corners: Any) -> _Polygons:
    return _Polygons(corners, np.arange(len(corners)), np.full(len(corners) // 3, 3))


def _glb(data: bytes) -> _Polygons:
    if data[:4] != b"glTF":
        raise ValueError('this is not a GLB file: it does not start with "glTF"')
    if len(data) < (size := int.from_bytes(data[8:12], "little")):
        raise ValueError(f"the file is cut short: it has {len(data):,} of {size:,} bytes")
    try:
        end = 20 + int.from_bytes(data[12:16], "little")
        header, chunks = json.loads(data[20:end]), data[end:size]
        _require_plain_gltf(header)
        nodes = header.get("nodes", [])
        # trimesh gives the transform of each node that has a name, and stops at one that has a camera.
        for index, node in enumerate(nodes):
            node["name"] = str(index)
            node.pop("camera", None)
        # A mesh for each primitive, so that each can be found by name.
        primitives = [mesh["primitives"] for mesh in header.get("meshes", ())]
        placements = [(index, node.pop("mesh")) for index, node in enumerate(nodes) if "mesh" in node]
        header["meshes"] = [
            {"name": f"{mesh}.{at}", "primitives": [primitive]}
            for mesh, listed in enumerate(primitives)
            for at, primitive in enumerate(listed)
            if primitive.get("mode", 4) >= 4 and "POSITION" in primitive["attributes"]
        ]
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 4)
        edited = data[:8] + struct.pack("<II4s", 20 + len(text) + len(chunks), len(text), b"JSON") + text + chunks
        scene = trimesh.load_scene(io.BytesIO(edited), file_type="glb", skip_materials=True, process=False)
        parts = []
        for index, mesh in placements:
            if str(index) not in scene.graph:
                continue
            matrix = (
                _bind_pose(header, index, scene, chunks[8:]) if "skin" in nodes[index] else scene.graph[str(index)][0]
            )
            for at, primitive in enumerate(primitives[mesh]):
                if (part := scene.geometry.get(f"{mesh}.{at}")) is not None:
                    positions = header["accessors"][primitive["attributes"]["POSITION"]]
                    unit = _GLTF_NORMALIZED[positions["componentType"]] if positions.get("normalized") else 1
                    parts.append((part, matrix[:3, :3] / unit, matrix[:3, 3]))
        _require_few(sum(len(part.faces) for part, _, _ in parts))
        # A mirror image has its corners in the other order.
        placed = [
            (part.triangles @ to.T + shift)[:, :: -1 if np.linalg.det(to) < 0 else 1] for part, to, shift in parts
        ]
    # A damaged file can fail in any way.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(f"the GLB cannot be read: {str(error) or type(error).__name__}") from None
    return _soup(np.concatenate([np.empty((0, 3, 3)), *placed]).reshape(-1, 3))


def _require_plain_gltf(header: dict[str, Any]) -> None:
    """Refuses what trimesh would pass over in silence."""
    nodes, meshes, accessors = (header.get(key, []) for key in ("nodes", "meshes", "accessors"))
    for name in header.get("extensionsRequired", ()):
        if not _GLTF_HARMLESS.fullmatch(name):
            raise ValueError(f"it needs {name}; export it with no compression and no such extension")
    if any(not buffer.get("uri", "data:").startswith("data:") for buffer in header.get("buffers", ())):
        raise ValueError("it keeps data in another file, and links are not followed; export one whole GLB")
    # An accessor with no data of its own stands for zeros, of any length.
    _require_few(max((accessor["count"] for accessor in accessors), default=0) // 3)
    children = [child for node in nodes for child in node.get("children", ())]
    children += (header.get("scenes") or [{}])[header.get("scene", 0)].get("nodes", ())
    if len(set(children)) < len(children):
        raise ValueError("a node has two parents, which glTF forbids")
    for node in nodes:
        for name in ("EXT_mesh_gpu_instancing", "KHR_node_visibility"):
            if name in node.get("extensions", ()):
                raise ValueError(f"{name} is not implemented; export it without that extension")
        if "mesh" not in node:
            continue
        if any(node.get("weights", meshes[node["mesh"]].get("weights", ()))):
            raise ValueError("morph targets with weights are not implemented; apply them before the export")
        for primitive in meshes[node["mesh"]]["primitives"]:
            if primitive.get("mode") == _GLTF_FAN:
                raise ValueError("TRIANGLE_FAN is not implemented; export it as triangles")
            for index in {primitive["attributes"].get("POSITION"), primitive.get("indices")} - {None}:
                if "sparse" in accessors[index] or "bufferView" not in accessors[index]:
                    raise ValueError("a sparse or compressed accessor is not implemented; export it with plain ones")


def _bind_pose(header: dict[str, Any], node: int, scene: Any, binary: bytes) -> np.ndarray:
    """Its joints place a skinned mesh, and its own node does not. Unposed, they all place it alike."""
    skin = header["skins"][header["nodes"][node]["skin"]]
    matrices = np.array([scene.graph[str(joint)][0] for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        accessor = header["accessors"][skin["inverseBindMatrices"]]
        start = header["bufferViews"][accessor["bufferView"]].get("byteOffset", 0) + accessor.get("byteOffset", 0)
        matrices = matrices @ np.frombuffer(binary, "<f4", matrices.size, start).reshape(-1, 4, 4).mT
    if np.abs(matrices - matrices[0]).max() > 1e-3 * np.abs(matrices[0, :3]).max():
        raise ValueError("a skin that is not in its bind pose is not implemented; apply the pose before the export")
    return matrices[0]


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


def _ply(data: bytes) -> _Polygons:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    end = re.search(rb"(?<=[\r\n])[ \t]*end_header[ \t]*(\r\n?|\n|\Z)", data[: 1 << 20])
    if end is None or not data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"ply"):
        raise ValueError('this is not a PLY file: it has no header from "ply" to "end_header"')
    order, elements = _ply_header(data[: end.start()])
    _require_few(sum(element.rows for element in elements if element.name == "face"))
    body = data[end.end() :]
    if order == _PLY_ORDERS["ascii"]:
        # From here on, text is a binary file in which everything is a double.
        try:
            body = b"".join(np.array(block.split(), np.float64).tobytes() for block in _blocks(_text(body)))
        except ValueError as error:
            raise ValueError(f"its data must be numbers: {str(error)[:80]}") from None
    found: dict[str, _Columns] = {}
    offset = 0
    for element in elements:
        if element.rows and element.properties:
            try:
                found[element.name], offset = _ply_columns(body, offset, element, order)
            except (struct.error, ValueError, OverflowError):
                cause = f"it lacks some of its {element.rows:,} rows of {element.name!r}"
                raise ValueError(f"the file is cut short or damaged: {cause}") from None
    if len(body) - offset > 2:
        raise ValueError("the file is damaged: it has more rows than its header counts")
    if "vertex" in found and not {"x", "y", "z"} <= found["vertex"].keys():
        raise ValueError("its vertices lack x, y or z")
    vertices = np.stack([found["vertex"][axis][0] for axis in "xyz"], axis=1) if "vertex" in found else ()
    parts = [(np.empty(0, int), np.empty(0, int))]
    for name in found.keys() & {"face", "tristrips"}:
        if (corners := found[name].get("vertex_indices", found[name].get("vertex_index"))) is None:
            raise ValueError("its faces lack vertex_indices")
        parts.append(corners if name == "face" else _unstripped(*corners))
    return _Polygons(vertices, *map(np.concatenate, zip(*parts, strict=True)))


def _unstripped(indices: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangle strips, each of which ends with its row or at a -1."""
    _require_few(len(indices) - 3 * int((indices == -1).sum()) - 2 * len(sizes))
    ended = np.insert(indices.astype(np.int64), np.cumsum(sizes), -1)
    strips = [strip[:-1] for strip in np.split(ended, np.flatnonzero(ended == -1) + 1) if len(strip) > 3]
    faces = trimesh.util.triangle_strips_to_faces(strips) if strips else np.empty((0, 3), int)
    return faces.ravel(), np.full(len(faces), 3)


def _ply_header(header: bytes) -> tuple[str, list[_Element]]:
    order = None
    elements: list[_Element] = []

    def code(name: str) -> str:
        return "d" if order == _PLY_ORDERS["ascii"] else _PLY_CODES[name]

    for line in header.splitlines():
        try:
            match line.decode("latin-1").split():
                case ["format", name, *_]:
                    order = _PLY_ORDERS[name]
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


def _ply_columns(body: bytes, offset: int, element: _Element, order: str) -> tuple[_Columns, int]:
    """An element's data, and where it ends. It is one array if each row's lists are as long as the first row's."""
    if element.rows * len(element.properties) > len(body) - offset:
        raise ValueError
    first, _ = _ply_row(body, offset, element, order)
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
        row, offset = _ply_row(body, offset, element, order)
        rows.append(row)
    return {
        name: (np.fromiter(chain.from_iterable(column), np.float64), np.array([len(values) for values in column]))
        for (name, *_), column in zip(element.properties, zip(*rows, strict=True), strict=True)
    }, offset


def _ply_row(body: bytes, offset: int, element: _Element, order: str) -> tuple[list[tuple[Any, ...]], int]:
    row = []
    for _, code, size_code in element.properties:
        size = 1
        if size_code:
            size = int(struct.unpack_from(order + size_code, body, offset)[0])
            offset += struct.calcsize(order + size_code)
        row.append(struct.unpack_from(f"{order}{size}{code}", body, offset))
        offset += size * struct.calcsize(order + code)
    return row, offset
