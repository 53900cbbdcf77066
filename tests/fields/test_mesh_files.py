"""Mesh files, as exporters and editors write them."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh

from tilewright import FileFormatError
from tilewright.fields.fitting import mesh_io, sdf
from tilewright.fields.fitting.sdf import Solid
from tilewright.fields.fitting.task import MESH_SUFFIXES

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


def glb(points=PYRAMID.triangles, primitive=(), accessor=(), more=b"", **header):
    """One primitive with no indices. `more` is the data of the second buffer view."""
    data = np.asarray(points, "<i2" if accessor else "<f4").tobytes()
    positions = {"bufferView": 0, "componentType": 5126, "type": "VEC3", "count": np.size(points) // 3}
    matrices = {"bufferView": 1, "componentType": 5126, "type": "MAT4", "count": len(more) // 64}
    plain = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, **dict(primitive)}]}],
        "accessors": [positions | dict(accessor), matrices],
        "bufferViews": [
            {"buffer": 0, "byteLength": len(part), "byteOffset": at} for part, at in ((data, 0), (more, len(data)))
        ],
        "buffers": [{"byteLength": len(data + more)}],
    }
    text = json.dumps(plain | header).encode()
    chunks = [(text + b" " * (-len(text) % 4), b"JSON"), (data + more, b"BIN\0")]
    body = b"".join(struct.pack("<I4s", len(chunk), kind) + chunk for chunk, kind in chunks)
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body


def skinned(second_joint):
    """In its bind pose, the second joint is 1 along x from the first. The mesh's own transform does not count."""
    inverses = np.float32([np.eye(4), trimesh.transformations.translation_matrix([-1, 0, 0]).T])
    nodes = [{"children": [1, 2], "translation": [0, 0, 7]}, {"translation": second_joint}]
    nodes.append({"mesh": 0, "skin": 0, "scale": [9, 9, 9]})
    return glb(more=inverses.tobytes(), nodes=nodes, skins=[{"joints": [0, 1], "inverseBindMatrices": 1}])


def polygon_file(suffix, vertices, faces, element="face"):
    sized = lines(vertices) + lines([len(face), *face] for face in faces)
    if suffix == "obj":
        return lines(vertices, "v ") + lines(([index + 1 for index in face] for face in faces), "f ")
    if suffix == "off":
        return f"OFF\n{len(vertices)} {len(faces)} 0\n{sized}"
    header = ply_header("ascii").replace("property uchar red\n", "").replace("vertex 5", f"vertex {len(vertices)}")
    return header.replace("face 5", f"{element} {len(faces)}") + sized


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
        return mesh_io.read(path)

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


U = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]


def prism(outline, height=2):
    count = len(outline)
    walls = [[at, (at + 1) % count, (at + 1) % count + count, at + count] for at in range(count)]
    vertices = np.array([(x, y, z) for z in (0, height) for x, y in outline], float)
    return vertices, [list(range(count))[::-1], list(range(count, 2 * count)), *walls]


@pytest.mark.parametrize("suffix", ["obj", "off", "ply"])
def test_the_notch_of_a_concave_cap_is_empty(read, suffix):
    solid = Solid(read(suffix, polygon_file(suffix, *prism(U))))
    points = (np.array([[1.5, y, z] for y in (1.6, 2, 2.5) for z in (0.03, 1, 1.97)]) - solid.origin) / solid.size
    np.testing.assert_allclose(solid.size * solid.signed_distances(points, np.zeros(9, int)), 0.5, atol=1e-9)


@pytest.mark.parametrize(
    ("outline", "area"),
    [
        (U, 7),
        ([(0, 0), (1, 0), (2, 0), *U[1:4], (2, 2), *U[4:], (0, 2), (0, 1)], 7),
        ([(0, 0), (2, 1), (4, 0), (2, 3)], 4),
        ([(0, 0), (3, 0), (3, 3), (0, 3), (0, 0), (1, 1), (1, 2), (2, 2), (2, 1), (1, 1)], 8),
    ],
    ids=["U", "corners on straight edges", "a dart", "a keyhole"],
)
def test_a_polygon_is_covered_once_from_any_corner_and_in_any_plane(read, outline, area):
    turn = trimesh.transformations.euler_matrix(0.3, 2.6, 0.8)[:3, :3]
    for start in range(len(outline)):
        vertices, faces = prism(outline[start:] + outline[:start])
        for matrix in (np.eye(3), turn):
            triangles = read("obj", polygon_file("obj", vertices @ matrix, faces))
            assert np.linalg.det(triangles).sum() / 6 == pytest.approx(2 * area)
            assert trimesh.triangles.area(triangles[: len(outline) - 2]).sum() == pytest.approx(area)
            assert not len(sdf._repaired(triangles / 20 + 0.5)[1])


def test_triangle_strips(read):
    square = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]
    for suffix, contents, count in (
        ("ply", polygon_file("ply", square, [[0, 1, 2, 3, -1, 0, 1, 2], [1, 3, 2]], "tristrips"), 4),
        ("glb", glb(square, {"mode": 5}), 2),
    ):
        assert trimesh.triangles.cross(read(suffix, contents)).tolist() == [[0, 0, 1]] * count


def test_a_glbs_nodes_skins_and_quantized_positions(read):
    moved = np.add(PYRAMID.triangles, [0, 0, 7])
    camera = {"camera": 0, "translation": [0, 0, 7], "children": [1]}
    lens = {"type": "perspective", "perspective": {"yfov": 1, "znear": 1, "aspectRatio": 1}}
    # The last node is in no scene.
    np.testing.assert_allclose(read("glb", glb(nodes=[camera, {"mesh": 0}, {"mesh": 0}], cameras=[lens])), moved)
    np.testing.assert_allclose(read("glb", skinned([1, 0, 0])), moved)
    quantized = glb(
        PYRAMID.triangles * 32767 / 2,
        accessor={"componentType": 5122, "normalized": True},
        nodes=[{"mesh": 0, "scale": [2, 2, 2], "translation": [0, 0, 7]}],
        extensionsRequired=["KHR_mesh_quantization", "KHR_texture_basisu"],
    )
    np.testing.assert_allclose(read("glb", quantized), moved, atol=1e-4)


def test_a_glb_places_each_part_and_a_mirrored_one_still_faces_out(read):
    scene = trimesh.Scene()
    scene.add_geometry(PYRAMID, transform=np.diag([-2.0, 1, 1, 1]))
    scene.add_geometry(PYRAMID, transform=trimesh.transformations.translation_matrix([5, 0, 0]))
    triangles = read("glb", scene.export(file_type="glb"))
    assert (triangles[..., 0].min(), triangles[..., 0].max()) == (-4, 7)
    assert np.linalg.det(triangles).sum() / 6 == pytest.approx(3 * PYRAMID.volume)


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_what_is_written_reads_back_at_any_scale(read, suffix):
    contents = mesh_io.encode(VERTICES * 1e-9, np.array(TRIANGLES), suffix)
    np.testing.assert_allclose(read(suffix[1:], contents), PYRAMID.triangles * 1e-9, rtol=1e-6)


def test_float32_is_refused_for_a_small_mesh_far_away():
    mesh_io.require_format(Path("a.obj"), reach=5e6, cell=0.1)
    with pytest.raises(ValueError, match="stores float32"):
        mesh_io.require_format(Path("a.stl"), reach=5e6, cell=0.1)


@pytest.mark.parametrize(
    ("cause", "suffix", "contents"),
    [
        ("the file is empty", "obj", ""),
        ("points, but no faces", "obj", lines(VERTICES, "v ")),
        ("the mesh is empty", "stl", bytes(84)),
        ("the mesh is empty", "ply", polygon_file("ply", VERTICES, [])),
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
        ("face 1 crosses itself", "obj", polygon_file("obj", prism(U)[0], [[0, 2, 1, 7, 4]])),
        ("'surf' is not implemented", "obj", TEXTS["obj"] + "surf 0 1 0 1 1 2 3 4"),
        ("4OFF is not implemented", "off", "4" + TEXTS["off"]),
        ("header counts 4 faces", "off", TEXTS["off"].replace("5 5 0", "5 4 0")),
        ("more rows than its header", "ply", TEXTS["ply"].replace("face 5", "face 4")),
        ("and counts 84", "stl", BINARY_STL[:80] + bytes(4) + BINARY_STL[84:]),
        ("three vertices each", "stl", TEXTS["stl"].replace("endloop", "vertex 1 2 3\nendloop", 3)),
        ("three numbers", "stl", TEXTS["stl"].replace("1.5", "1,5")),
        ("past the limit", "off", "OFF\n5 6000000 0\n"),
        ("past the limit", "ply", TEXTS["ply"].replace("face 5", "face 6000000")),
        ("TRIANGLE_FAN", "glb", glb(primitive={"mode": 6})),
        ("sparse", "glb", glb(accessor={"sparse": {"count": 1}})),
        ("morph targets", "glb", glb(nodes=[{"mesh": 0, "weights": [0.5]}])),
        ("gpu_instancing", "glb", glb(nodes=[{"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {}}}])),
        ("two parents", "glb", glb(nodes=[{"mesh": 0, "children": [0]}])),
        ("not in its bind pose", "glb", skinned([1, 1, 0])),
        ("the GLB cannot be read", "glb", glb_with(bufferViews=[])),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unusable_file_is_named_with_its_cause(read, cause, suffix, contents):
    with pytest.raises(FileFormatError, match=f"a.{suffix}: .*{cause}"):
        read(suffix, contents)


@pytest.mark.parametrize("face", ["f\\\n1 2 3 4", "f 1// 2// 3//\\\n 4//"])
def test_an_objs_line_may_be_continued_after_any_word(read, face):
    assert len(read("obj", f"v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n{face}\n")) == 2


def test_an_offs_corners_are_counted_before_they_are_parsed(read):
    with pytest.raises(FileFormatError, match="5,000,004 triangles"):
        read("off", "OFF # a\n1 2 0\n9000000 0 0\n\n3000004 unread\n# b\n 2000004 unread\n")


def test_too_many_triangles_are_refused_before_they_are_parsed(read, monkeypatch):
    monkeypatch.setattr(mesh_io, "_lines", lambda _: pytest.fail("parsing began"))
    with pytest.raises(FileFormatError, match="past the limit of 5,000,000"):
        read("obj", TEXTS["obj"] + ("f" + " 1 2" * 51 + "\n") * 50_000)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "a.obj").open("wb") as file:
        file.truncate(mesh_io.MAX_BYTES + 1)
    with pytest.raises(FileFormatError, match="past the limit"):
        mesh_io.read(tmp_path / "a.obj")
