"""Mesh files, as exporters and editors write them."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh

from tilewright import FileFormatError
from tilewright.fields.mesh import SUFFIXES, files

# A pyramid: a square, and four triangles.
VERTICES = np.array([[0, 0, 0], [2, 0, 0], [2, 2, 0], [0, 2, 0], [1, 1, 1.5]])
FACES = [[0, 1, 4], [0, 3, 2, 1], [1, 2, 4], [2, 3, 4], [3, 0, 4]]
TRIANGLES = [[0, 1, 4], [0, 3, 2], [0, 2, 1], *FACES[2:]]
PYRAMID = trimesh.Trimesh(VERTICES, TRIANGLES, process=False)


def lines(rows, start="", end=""):
    return "".join(f"{start}{' '.join(map(str, row))}{end}\n" for row in rows)


def ply_header(form):
    return (
        f"ply\nformat {form} 1.0\ncomment TextureFile skin.png\nelement vertex 5\nproperty float x\nproperty float y\n"
        "property double z\nproperty uchar red\nelement face 5\nproperty list uchar int vertex_indices\nend_header\n"
    )


def binary_ply(order):
    rows = [struct.pack(f"{order}ffdB", *vertex, 255) for vertex in VERTICES]
    rows += [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in FACES]
    return ply_header(f"binary_{'big' if order == '>' else 'little'}_endian").encode() + b"".join(rows)


def glb_with(**changes):
    data = PYRAMID.export(file_type="glb")
    end = 20 + int.from_bytes(data[12:16], "little")
    header = json.dumps(json.loads(data[20:end]) | changes).encode()
    header += b" " * (-len(header) % 4)
    return (
        data[:8] + struct.pack("<II4s", len(data) - end + 20 + len(header), len(header), b"JSON") + header + data[end:]
    )


SIZED = lines([len(face), *face] for face in FACES)
TEXTS = {
    "obj": lines(VERTICES, "v ")
    + "mtllib skin.mtl\nvt 0 0\n"
    + lines(([f"{i + 1}/1" for i in f] for f in FACES), "f "),
    "off": "OFF\n# a comment\n5 5 0\n" + lines(VERTICES) + SIZED,
    "ply": ply_header("ascii") + lines(VERTICES, end=" 255") + SIZED,
    "stl": PYRAMID.export(file_type="stl_ascii"),
}
BINARY_STL = PYRAMID.export(file_type="stl")


@pytest.fixture
def read(tmp_path):
    def read(suffix, contents):
        (path := tmp_path / f"a.{suffix}").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return files.read(path)

    return read


@pytest.mark.parametrize("suffix", TEXTS)
def test_text_reads_the_same_however_it_was_saved(read, suffix):
    text = TEXTS[suffix]
    saved = [text, text.replace("\n", "\r\n"), text.replace("\n", "\r"), text.replace(" ", "\t"), text.rstrip()]
    saved += [text.replace("\n", " \n\n  "), text.encode("utf-8-sig"), text.encode("utf-16")]
    for contents in saved:
        np.testing.assert_array_equal(read(suffix.upper(), contents), PYRAMID.triangles)


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [
        ("ply", binary_ply("<")),
        ("ply", binary_ply(">")),
        ("stl", b"solid" + BINARY_STL[5:] + b"\n"),
        ("off", TEXTS["off"].replace("OFF\n# a comment\n", "OFF")),
        ("obj", b"# caf\xe9 C:\\\n" + TEXTS["obj"].replace("f 1/1 ", "f 1/1 \\\n").encode()),
        ("obj", "".join(lines(triangle, "v ") + "f -3 -2 -1\n" for triangle in PYRAMID.triangles)),
        ("glb", glb_with(images=[{"uri": "skin.png"}])),
    ],
    ids=lambda value: value if len(value) == 3 else "",
)
def test_other_forms(read, suffix, contents):
    np.testing.assert_array_equal(read(suffix, contents), PYRAMID.triangles)


def test_a_glb_places_each_part_and_a_mirrored_one_still_faces_out(read):
    scene = trimesh.Scene()
    scene.add_geometry(PYRAMID, transform=np.diag([-2.0, 1, 1, 1]))
    scene.add_geometry(PYRAMID, transform=trimesh.transformations.translation_matrix([5, 0, 0]))
    triangles = read("glb", scene.export(file_type="glb"))
    assert (triangles[..., 0].min(), triangles[..., 0].max()) == (-4, 7)
    assert np.linalg.det(triangles).sum() / 6 == pytest.approx(3 * PYRAMID.volume)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_reads_back_at_any_scale(read, suffix):
    contents = files.encode(VERTICES * 1e-9, np.array(TRIANGLES), suffix)
    np.testing.assert_allclose(read(suffix[1:], contents), PYRAMID.triangles * 1e-9, rtol=1e-6)


def test_float32_is_refused_for_a_small_mesh_far_away():
    files.require_format(Path("a.obj"), reach=5e6, cell=0.1)
    with pytest.raises(ValueError, match="stores float32"):
        files.require_format(Path("a.stl"), reach=5e6, cell=0.1)


@pytest.mark.parametrize(
    ("cause", "suffix", "contents"),
    [
        ("the file is empty", "obj", ""),
        ("points, but no faces", "obj", lines(VERTICES, "v ")),
        ("the mesh is empty", "stl", bytes(84)),
        ("the mesh is empty", "ply", TEXTS["ply"].replace("face 5", "face 0")),
        ("vertex 5 is not finite", "obj", TEXTS["obj"].replace("1.5", "nan")),
        ("vertex 5 is not finite", "ply", TEXTS["ply"].replace("1.5", "inf")),
        ("line 5 should be a vertex", "obj", TEXTS["obj"].replace("1.5", "1,5")),
        ("face 6 names a vertex", "obj", TEXTS["obj"] + "f 0 1 2"),
        ("face 6 names a vertex", "obj", TEXTS["obj"] + "f 1 2 6"),
        ("cut short", "off", TEXTS["off"][:-8]),
        ("cut short", "ply", TEXTS["ply"][:-8]),
        ("cut short", "ply", binary_ply("<")[:-1]),
        ("cut short", "ply", TEXTS["ply"].replace("vertex 5", f"vertex {1 << 70}")),
        ("cut short", "stl", TEXTS["stl"][:-30]),
        ("cut short", "stl", BINARY_STL[:-1]),
        ("cut short", "glb", glb_with()[:-4]),
        ("its faces lack vertex_indices", "ply", TEXTS["ply"].replace("vertex_indices", "corners")),
        ("not a PLY file", "ply", "hello"),
        ("links are not followed", "glb", glb_with(buffers=[{"uri": "other.bin", "byteLength": 4}])),
        ("needs KHR_draco", "glb", glb_with(extensionsRequired=["KHR_draco_mesh_compression"])),
        ("past the limit", "glb", glb_with(accessors=[{"count": 1 << 40, "componentType": 5126, "type": "VEC3"}])),
        ("the GLB cannot be read", "glb", glb_with(bufferViews=[])),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unusable_file_is_named_with_its_cause(read, cause, suffix, contents):
    with pytest.raises(FileFormatError, match=f"a.{suffix}: .*{cause}"):
        read(suffix, contents)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "a.obj").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(FileFormatError, match="past the limit"):
        files.read(tmp_path / "a.obj")
