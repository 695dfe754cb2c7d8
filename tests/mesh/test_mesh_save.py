"""Saved meshes come back as they were, and what a format cannot hold is refused."""

import gzip
import math
import struct

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsum as ss
from sparsum.mesh import Mesh, _stl, _write_rows
from sparsum.mesh._load import READERS
from sparsum.mesh._save import WRITERS

pytestmark = pytest.mark.host
EXACT = ["off", "obj", "ply"]
SQUARE = [[0.0, 0], [1, 0], [1, 1], [0, 1]]
FACES = {
    "triangles": [[2, 1, 0], [4, 1, 2], [1, 1, 2], [2, 1, 0]],
    "quads": [[0, 1, 2, 4], [5, 4, 2, 1]],
    "mixed": [[0, 1, 2, 4], [1, 4, 2], [5, 0, 1, 2, 4]],
    "255 corners": [list(range(255))],
    "256 corners": [list(range(256))],
    "none": [],
}


@pytest.fixture
def again(tmp_path, monkeypatch):
    for module in (_write_rows, _stl):
        monkeypatch.setattr(module, "CHUNK", 2)

    def save_and_load(suffix, mesh):
        ss.mesh.save(tmp_path / f"a.{suffix}", mesh)
        return ss.mesh.load(tmp_path / f"a.{suffix}")

    return save_and_load


def faces_of(mesh):
    return [face.tolist() for face in mesh.faces]


def test_every_format_that_is_read_is_written():
    assert list(WRITERS) == list(READERS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("faces", FACES.values(), ids=FACES)
@pytest.mark.parametrize("suffix", EXACT)
def test_round_trip(again, suffix, faces, dtype):
    points = torch.randn(3, 256, dtype=dtype).T.requires_grad_()
    found = again(suffix, Mesh(points, faces))
    assert torch.equal(found.vertices, points.double())
    assert faces_of(found) == faces


@pytest.mark.parametrize("faces", [FACES["triangles"], FACES["mixed"]])
@pytest.mark.parametrize("suffix", EXACT)
def test_extreme_numbers(again, suffix, faces):
    points = np.array([[-0.0, 5e-324, 1.7976931348623157e308], [math.nan, math.inf, -math.inf]] * 3)
    assert repr(again(suffix, Mesh(points, faces)).vertices.tolist()) == repr(points.tolist())


@pytest.mark.parametrize("faces", [[[0], [1]], [[0, 1]], [[3], [0, 1], [0, 1, 2]]])
@pytest.mark.parametrize("suffix", ["off", "ply"])
def test_faces_of_one_or_two_corners(again, suffix, faces):
    assert faces_of(again(suffix, Mesh(SQUARE, faces))) == faces


@pytest.mark.parametrize("suffix", ["off", "ply", "stl"])
def test_an_empty_mesh(again, suffix):
    assert again(suffix, Mesh(torch.empty(0, 3), [])).vertices.shape == (0, 3)


@pytest.mark.parametrize("packing", ["", ".GZ", ".bz2"])
@pytest.mark.parametrize("suffix", [*EXACT, "STL"])
def test_a_plane_mesh_in_any_packing(again, suffix, packing):
    found = again(suffix + packing, Mesh(SQUARE, [[0, 1, 2], [0, 2, 3]]))
    assert (found.vertices.tolist(), faces_of(found)) == ([[x, y, 0] for x, y in SQUARE], [[0, 1, 2], [0, 2, 3]])


PLY_HEADER = (
    b"ply\nformat binary_little_endian 1.0\nelement vertex 3\nproperty float x\nproperty float y\nproperty float z\n"
    b"element face 1\nproperty list uchar int vertex_indices\nend_header\n"
)
COORDINATES = struct.pack("<9f", 0, 0, 0, 0, 2, 0, 0.5, 0, 0)
FILES = {
    "off": b"OFF\n3 1 0\n0.0 0.0 0.0\n0.0 2.0 0.0\n0.5 0.0 0.0\n3 0 1 2\n",
    "obj": b"v 0.0 0.0 0.0\nv 0.0 2.0 0.0\nv 0.5 0.0 0.0\nf 1 2 3\n",
    "ply": PLY_HEADER + COORDINATES + struct.pack("<B3i", 3, 0, 1, 2),
    "stl": struct.pack("<80sI3f", b"Binary STL", 1, 0, 0, -1) + COORDINATES + bytes(2),
}


@pytest.mark.parametrize("suffix", FILES)
def test_the_bytes_that_other_programs_see(tmp_path, suffix):
    ss.mesh.save(path := tmp_path / f"a.{suffix}.gz", Mesh([[0, 0], [0, 2], [0.5, 0]], [[0, 1, 2]]))
    assert gzip.decompress(path.read_bytes()) == FILES[suffix]


def test_stl_keeps_each_triangle_in_float32_and_no_unused_vertex(again):
    points = torch.randn(6, 3, dtype=torch.float64)
    points[3] = math.nan
    found = again("stl", Mesh(points, FACES["triangles"]))
    assert len(found.vertices) == 4
    assert torch.equal(found.vertices[found.faces], points[torch.tensor(FACES["triangles"])].float().double())


OUTLINES = {
    "square": (SQUARE, 1),
    "dart": ([[0, 0], [2, 1], [4, 0], [2, 3]], 4),
    "comb": (
        [[0, 0], [2, 0], [5, 0], [5, 3], [4, 3], [4, 1], [3, 1], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3], [0, 3]],
        11,
    ),
    "keyhole": ([[0, 0], [3, 0], [3, 3], [0, 3], [0, 0], [1, 1], [1, 2], [2, 2], [2, 1], [1, 1]], 8),
}


@pytest.mark.parametrize(("outline", "area"), OUTLINES.values(), ids=OUTLINES)
def test_stl_covers_a_polygon_and_no_more(again, outline, area):
    """From every first corner and in both orientations, on a tilted plane."""
    n = len(outline)
    points = torch.tensor(outline, dtype=torch.float64) @ torch.tensor([[0.6, 0, 0.8], [0, 1, 0]], dtype=torch.float64)
    rings = [torch.arange(n).roll(shift) for shift in range(n)]
    found = again("stl", Mesh(points, rings + [ring.flip(0) for ring in rings]))
    a, b, c = found.vertices[found.faces].unbind(1)
    areas = (torch.linalg.cross(b - a, c - a) @ a.new_tensor([-0.8, 0, 0.6]) / 2).view(2, n, n - 2)
    assert_close(areas.abs().sum(2), a.new_full((2, n), area), rtol=1e-6, atol=0)
    assert_close(areas.sum(2), a.new_tensor([[area], [-area]]).expand(2, n), rtol=1e-6, atol=0)


def test_stl_keeps_the_outline_of_a_polygon_that_crosses_itself(again):
    found = again("stl", Mesh([[0.0, 0], [3, 3], [3, 0], [0, 1]], [[0, 1, 2, 3]]))
    assert (len(found.vertices), len(found.faces)) == (4, 2)


@pytest.mark.parametrize(
    ("suffix", "vertices", "faces", "cause"),
    [
        ("obj", SQUARE, [[0, 1, 2], [0, 1]], "face 1 has 2: save as .off"),
        ("stl", SQUARE, [[0]], "face 0 has 1: save as .off"),
        ("obj", np.empty((0, 3)), [], "empty mesh"),
        ("stl", SQUARE, [], "no faces"),
        *(("stl", [[x, 0], *SQUARE], [[0, 1, 2]], "NaN, infinite or too large") for x in (math.nan, math.inf, 1e39)),
        ("stl", np.array(SQUARE) + 5e6 + 0.1, [[0, 1, 2]], "by 0.1 in a mesh of size 1: centre"),
        ("stl", np.array(SQUARE) * 1e-50, [[0, 1, 2]], "would move a vertex"),
        *((suffix, SQUARE, [[0, 1, 2], np.zeros(2**19, int)], "face 1 needs a line longer") for suffix in EXACT),
        ("vtk", SQUARE, [], "expected .off or .obj or .ply or .stl"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, suffix, vertices, faces, cause):
    (path := tmp_path / f"a.{suffix}").write_bytes(b"old")
    with pytest.raises(ValueError, match=rf"a\.{suffix}: .*{cause}"):
        ss.mesh.save(path, Mesh(np.array(vertices), faces))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_swapped_arguments(tmp_path):
    with pytest.raises(TypeError, match="needs a Mesh as mesh"):
        ss.mesh.save(Mesh(SQUARE, []), tmp_path / "a.off")
