"""Reads and writes mesh files. Reading opens the one file, and follows no link to materials, textures or buffers.

trimesh reads only GLB here. Its other readers lose vertices after a byte order mark or an indent, resolve an OBJ's
relative indices from the end of the file, and accept a file that is cut short, all without a word.
"""

import io
import json
import math
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NoReturn

import numpy as np

from tilewright.errors import FileFormatError, is_out_of_memory
from tilewright.fields.files import read_start
from tilewright.fields.mesh import SUFFIXES, ply
from tilewright.fields.mesh.pairs import expand
from tilewright.fields.mesh.ply import Polygons
from tilewright.spec import format_bytes

MAX_BYTES = 256 << 20
MAX_TRIANGLES = 5_000_000
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_COMPRESSIONS = ("KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression")


def read(path: Path) -> np.ndarray:
    """The triangles, in float64. A polygon becomes a fan."""
    read_start(path, 64)
    if (size := path.stat().st_size) > MAX_BYTES:
        raise FileFormatError(path, f"{format_bytes(size)} is past the limit of {format_bytes(MAX_BYTES)} for a mesh")
    reader = {".obj": _obj, ".ply": ply.read, ".stl": _stl, ".glb": _glb, ".off": _off}[path.suffix.lower()]
    try:
        with np.errstate(all="ignore"):
            return _triangles(reader(read_start(path, size + 1)))
    except (ValueError, OverflowError) as error:
        raise FileFormatError(path, str(error)) from None


def require_format(path: Path, reach: float, cell: float) -> None:
    """`reach` is the largest coordinate that will be written, and `cell` the size of a triangle."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"--out for a mesh must end in one of {', '.join(SUFFIXES)}, got {path}")
    if suffix not in (".obj", ".off") and not (1e-30 < reach < 1e30 and reach * 2.0**-23 < cell / 8):
        raise ValueError(f"--out: {suffix} stores float32, too coarse for a mesh at {reach:.3g}; use .obj or .off")


def encode(vertices: np.ndarray, faces: np.ndarray, suffix: str) -> bytes:
    import trimesh

    kind = suffix.lower()[1:]
    digits = max(7 - math.floor(math.log10(np.ptp(vertices, axis=0).max())), 1)
    options = {"digits": digits} if kind in ("obj", "off") else {}
    contents = trimesh.Trimesh(vertices, faces, process=False).export(file_type=kind, **options)
    return contents.encode() if isinstance(contents, str) else contents


def _triangles(polygons: Polygons) -> np.ndarray:
    vertices, indices, sizes = (np.asarray(part) for part in polygons)
    counts = np.maximum(sizes.astype(np.int64) - 2, 0)
    if not counts.any():
        raise ValueError("the mesh is empty: it has " + ("points, but no faces" if len(vertices) else "no faces"))
    _require_few(int(counts.sum()))
    if (wrong := ~((indices >= 0) & (indices < len(vertices)) & (indices % 1 == 0))).any():
        face = np.searchsorted(np.cumsum(sizes), wrong.argmax(), side="right") + 1
        raise ValueError(f"face {face:,} names a vertex that is not among its {len(vertices):,}")
    if (wrong := ~np.isfinite(vertices).all(axis=1)).any():
        raise ValueError(f"vertex {wrong.argmax() + 1:,} is not finite: {vertices[wrong.argmax()].tolist()}")
    firsts = np.cumsum(sizes, dtype=np.int64) - sizes
    polygon, second = expand(firsts + 1, counts)
    corners = np.stack([firsts[polygon], second, second + 1], axis=1)
    return vertices.astype(np.float64)[indices.astype(np.int64)[corners]]


def _require_few(triangles: int) -> None:
    if triangles > MAX_TRIANGLES:
        raise ValueError(f"{triangles:,} triangles is past the limit of {MAX_TRIANGLES:,}")


def _text(data: bytes) -> str:
    # Only names and comments may hold anything but ASCII.
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))


def _listed(vertices: list[tuple[float, float, float]], faces: list[list[int]]) -> Polygons:
    indices = np.fromiter(chain.from_iterable(faces), np.int64)
    return Polygons(np.reshape(vertices, (-1, 3)), indices, np.array([len(face) for face in faces], np.int64))


def _point(words: list[str]) -> tuple[float, float, float]:
    x, y, z = words[:3]
    return float(x), float(y), float(z)


def _bad_line(number: int, words: list[str], expected: str) -> NoReturn:
    raise ValueError(f"line {number:,} should be {expected}, but is {' '.join(words)[:60]!r}") from None


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """The words of each line that has any, with its number."""
    numbered = enumerate((line.partition("#")[0].split() for line in io.StringIO(text)), 1)
    return ((number, words) for number, words in numbered if words)


def _obj(data: bytes) -> Polygons:
    vertices: list[tuple[float, float, float]] = []
    faces = []
    for number, words in _lines(re.sub(r"(?<=[\d \t])\\\n(?=[ \t]*[-+.\d])", " ", _text(data))):
        try:
            if words[0] == "v":
                vertices.append(_point(words[1:]))
            elif words[0] == "f":
                named = [int(word.partition("/")[0]) for word in words[1:]]
                faces.append([index + len(vertices) if index < 0 else index - 1 for index in named])
        except ValueError:
            _bad_line(number, words, "a vertex of three numbers" if words[0] == "v" else "a face of whole numbers")
    return _listed(vertices, faces)


def _off(data: bytes) -> Polygons:
    text, found = re.subn(r"\A((?:\s|#.*\n)*+)(?:ST)?C?N?OFF", r"\1", _text(data))
    if not found:
        raise ValueError('this is not an OFF file: it does not start with "OFF"')
    vertices: list[tuple[float, float, float]] = []
    faces: list[list[int]] = []
    counts = None
    for number, words in _lines(text):
        try:
            if counts is None:
                expected = "the counts of vertices and faces"
                counts = int(words[0]), int(words[1])
            elif len(vertices) < counts[0]:
                expected = "a vertex of three numbers"
                vertices.append(_point(words))
            elif len(faces) < counts[1]:
                expected = "a face: a count, and that many vertices"
                faces.append([int(words[1 + corner]) for corner in range(int(words[0]))])
        except (ValueError, IndexError):
            _bad_line(number, words, expected)
    if counts is not None and len(faces) < counts[1]:
        raise ValueError(f"the file is cut short: it has {len(faces):,} of its {counts[1]:,} faces")
    return _listed(vertices, faces)


def _stl(data: bytes) -> Polygons:
    count = int.from_bytes(data[80:84], "little")
    size = 84 + count * _STL_TRIANGLE.itemsize
    # Many binary files start with "solid" too.
    if len(data) != size and re.match(r"(?is)\s*solid.*?(facet\s+normal|endsolid)", _text(data[:4096])):
        corners, last = [], ""
        for number, words in _lines(_text(data).lower()):
            last = words[0] if words[0] in ("vertex", "endsolid") else last
            try:
                corners += [_point(words[1:])] if words[0] == "vertex" else []
            except ValueError:
                _bad_line(number, words, "a vertex of three numbers")
        if last != "endsolid" or len(corners) % 3:
            raise ValueError('the file is cut short: it lacks a vertex, or its last "endsolid"')
        return _soup(np.array(corners))
    if len(data) < size:
        raise ValueError(f"this is cut short, or is not an STL file: it has {len(data):,} of {size:,} bytes")
    return _soup(np.frombuffer(data, _STL_TRIANGLE, count, offset=84)["corners"])


def _glb(data: bytes) -> Polygons:
    import trimesh

    if data[:4] != b"glTF":
        raise ValueError('this is not a GLB file: it does not start with "glTF"')
    if len(data) < (size := int.from_bytes(data[8:12], "little")):
        raise ValueError(f"the file is cut short: it has {len(data):,} of {size:,} bytes")
    try:
        header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
        if used := [name for name in _COMPRESSIONS if name in header.get("extensionsRequired", ())]:
            raise NotImplementedError(f"it needs {used[0]}; export it with no compression")
        if any(not buffer.get("uri", "data:").startswith("data:") for buffer in header.get("buffers", ())):
            raise NotImplementedError("it keeps data in another file, and links are not followed; export one whole GLB")
        # An accessor with no data of its own stands for zeros, of any length.
        _require_few(max((accessor["count"] for accessor in header.get("accessors", ())), default=0) // 3)
        scene = trimesh.load_scene(io.BytesIO(data), file_type="glb", skip_materials=True, process=False)
        nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
        parts = [(matrix, scene.geometry[name]) for matrix, name in nodes if hasattr(scene.geometry[name], "faces")]
        _require_few(sum(len(part.faces) for _, part in parts))
        placed = [
            # A mirror image has its corners in the other order.
            (part.triangles @ matrix[:3, :3].T + matrix[:3, 3])[:, :: -1 if np.linalg.det(matrix) < 0 else 1]
            for matrix, part in parts
        ]
    # A damaged file can fail in any way.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(f"the GLB cannot be read: {error or type(error).__name__}") from None
    return _soup(np.concatenate([np.empty((0, 3, 3)), *placed]))


def _soup(triangles: np.ndarray) -> Polygons:
    corners = triangles.reshape(-1, 3)
    return Polygons(corners, np.arange(len(corners)), np.full(len(corners) // 3, 3))
