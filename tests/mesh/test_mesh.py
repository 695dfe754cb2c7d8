"""Meshes, their adjacency matrices, and OFF files."""

import gzip

import numpy as np
import pytest
import torch
from places import PUBLIC_DATA

import sparsum as ss

MESHES = PUBLIC_DATA / "meshes"
VERTICES = [[0, 0, 0], [1.5, 0, 0], [1, 1, 0], [0, 1, 0], [2, 2, -0.25]]
FACES = [[0, 1, 2, 3], [1, 4, 2]]
CLEAN = "OFF\n5 2 0\n0 0 0\n1.5 0 0\n1 1 0\n0 1 0\n2 2 -0.25\n4 0 1 2 3\n3 1 4 2\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "a.off").write_bytes(text.encode())
        return ss.mesh.load(tmp_path / "a.off", **options)

    return write_and_load


@pytest.mark.parametrize(
    ("faces", "edges"),
    [
        (torch.tensor([[0, 1, 2], [0, 2, 3]]), [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3)]),
        (np.array([[0, 1, 2, 3]], np.uint8), [(0, 1), (1, 2), (2, 3), (0, 3)]),
        (FACES, [(0, 1), (1, 2), (2, 3), (0, 3), (1, 4), (2, 4)]),
        ([[0, 0, 1], [2], [3, 4]], [(0, 1), (3, 4)]),
        ([], []),
    ],
)
def test_adjacency(faces, edges):
    expected = torch.zeros(5, 5)
    for i, j in edges:
        expected[i, j] = expected[j, i] = 1
    A = ss.mesh.Mesh(VERTICES, faces).adjacency()
    torch.testing.assert_close(A.to_dense(), expected)
    assert (A.format, A.nnz) == ("csr", 2 * len(edges))


TETRAHEDRON = [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("faces", "expected"),
    [
        (TETRAHEDRON, []),
        (TETRAHEDRON[1:], [0, 1, 2]),
        ([[0, 1, 2], [0, 1, 3], [0, 3, 2], [1, 2, 3]], []),
        ([*TETRAHEDRON, [0, 1, 4]], [0, 1, 4]),
        ([[0, 1, 2, 3], [0, 3, 4], [0, 4, 1]], [1, 2, 3, 4]),
        ([[0, 1, 2], [0, 1], [1, 2, 2], [2, 0, 0], [3], [3, 4]], [0, 1, 2]),
        ([[0, 2, 2, 1], *TETRAHEDRON[1:]], []),
        ([], []),
    ],
    ids=["closed", "hole", "flipped face", "fin", "polygon", "collapsed faces", "repeated corner", "no faces"],
)
def test_boundary(faces, expected):
    mesh = ss.mesh.Mesh(VERTICES, faces)
    mesh.boundary().fill_(9)
    torch.testing.assert_close(mesh.boundary(), torch.tensor(expected, dtype=torch.int64))


@pytest.mark.parametrize(
    ("faces", "kept", "renumbered"),
    [([[4, 1, 3], [3]], [1, 3, 4], [[2, 0, 1], [1]]), (FACES, [0, 1, 2, 3, 4], FACES), ([], [], [])],
)
def test_without_unused_vertices(faces, kept, renumbered, device):
    def loss(points):
        return ss.mesh.Mesh(points, faces).without_unused_vertices().vertices.square().sum()

    points = torch.tensor(VERTICES, requires_grad=True)
    mesh = ss.mesh.Mesh(points, faces)
    (expected,) = torch.autograd.grad(points[kept].square().sum(), points)
    if device.type == "cpu":
        torch.testing.assert_close(torch.func.grad(loss)(points), expected)
    torch.testing.assert_close(torch.autograd.grad(loss(points), points)[0], expected)
    found = mesh.without_unused_vertices()
    assert torch.equal(found.vertices, points[kept])
    assert [face.tolist() for face in found.faces] == renumbered
    assert torch.equal(found.mass().values(), mesh.mass().values()[kept])


def test_vertices_are_kept_and_faces_copied():
    vertices, faces = torch.rand(3, 3, requires_grad=True), torch.tensor([[0, 1, 2]])
    mesh = ss.mesh.Mesh(vertices, faces)
    faces.fill_(9)
    mesh.faces.fill_(9)
    assert mesh.vertices is vertices
    assert mesh.faces.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("vertices", "faces", "error", "cause"),
    [
        (VERTICES, [[0, 1, 2], [0, 5, 1]], ValueError, "face 1 names vertex 5"),
        (VERTICES, torch.tensor([[0, 1, -1]]), ValueError, "face 0 names vertex -1"),
        (VERTICES, [[0, 1, 2], []], ValueError, "face 1 has no corners"),
        (VERTICES, [0, 1, 2], ValueError, "face 0 must be"),
        (VERTICES, [[0, 1, 2.5]], TypeError, "integers"),
        ([1.0, 2.0], [], ValueError, r"shape \(V, 3\)"),
    ],
)
def test_bad_meshes(vertices, faces, error, cause):
    with pytest.raises(error, match=cause):
        ss.mesh.Mesh(vertices, faces)


SPELLINGS = {
    "clean": CLEAN,
    "fused": CLEAN.replace("OFF\n", "OFF"),
    "one line": CLEAN.replace("OFF\n", "OFF "),
    "no keyword": CLEAN.replace("OFF\n", ""),
    "no edge count": CLEAN.replace("5 2 0", "5 2"),
    "colours": "COFF\n5 2 0\n" + CLEAN.split("\n", 2)[2].replace("\n", " 0.5 0 1 1\n"),
    "comments": "# OFF by hand\n" + CLEAN.replace("\n", " # note\n\n"),
    "title": "Office chair\nOff the shelf\n" + CLEAN.lower(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spreadsheet": CLEAN.replace(" ", ";").replace(".", ",").replace("\n", ";;\n"),
    "commas": CLEAN.replace(" ", ","),
    "final space": CLEAN[:-1] + " ",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(load, text):
    mesh = load(text)
    assert (mesh.vertices.dtype, mesh.vertices.tolist()) == (torch.float64, VERTICES)
    assert [face.tolist() for face in mesh.faces] == FACES


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no 'OFF' header"),
        ("OFF\n", 1, "expected the counts"),
        ("OFF BINARY\n", 1, "BINARY"),
        ("4OFF\n0 0 0\n", 1, "three dimensions"),
        (f"OFF\n{10**11} 0 0\n1 2 3\n", 3, "ends after 1 of the 100,000,000,000 vertices"),
        (CLEAN.replace("5 2 0", "5 3 0"), 9, "ends after 2 of the 3 faces"),
        (CLEAN.replace("5 2 0", "5 1 0"), 9, "extra data"),
        (CLEAN.replace("1.5 0 0", "1.5 0"), 4, "at least 3 numbers"),
        (CLEAN.replace("1.5 0 0", "1.5e 0 0"), 4, "not a number"),
        (CLEAN.replace("3 1 4 2", "3 5 4 2"), 9, "names vertex 5"),
        (CLEAN.replace("4 0 1 2 3", "3 0 1 -1"), 8, "names vertex -1"),
        (CLEAN.replace("3 1 4 2", "3 1 4"), 9, "3 corners, but lists 2"),
        (CLEAN.replace("3 1 4 2", f"{10**11} 1 4"), 9, "but lists 2"),
        (CLEAN.replace("3 1 4 2", "0"), 9, "0 corners"),
        (CLEAN.replace("3 1 4 2", "3 1 4 2.5"), 9, "not an integer"),
    ],
)
def test_errors_give_file_line_and_cause(load, text, line, cause):
    with pytest.raises(ValueError, match=rf"a\.off, line {line}: .*{cause}"):
        load(text)


def test_welding_is_opt_in_and_keeps_the_order(load):
    text = "OFF 6 2 0\n1 0 0\n0 1 0\n0 0 0\n0 1 0\n1 -0.0 0\n1 1 0\n3 0 1 2\n3 3 4 5\n"
    assert len(load(text).vertices) == 6
    mesh = load(text, weld=True, dtype=torch.float32)
    assert mesh.vertices.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0]]
    assert mesh.faces.tolist() == [[0, 1, 2], [1, 0, 3]]
    assert mesh.adjacency().dtype == torch.float32


def test_an_empty_mesh(load):
    assert load("OFF 0 0 0", weld=True).adjacency().shape == (0, 0)


def test_a_compressed_mesh(tmp_path):
    (tmp_path / "a.OFF.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert ss.mesh.load(tmp_path / "a.OFF.gz").vertices.tolist() == VERTICES


@pytest.mark.skipif(not MESHES.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("name", "vertices", "faces", "edges"),
    [
        ("bathtub_0002_fused", 700, 664, 1346),
        ("bunny", 3485, 6966, 10449),
        ("comments", 8, 6, 12),
        ("diamond_coff", 6, 8, 12),
        ("fandisk_quads", 766, 764, 1528),
        ("monitor_0001", 798, 728, 1476),
    ],
)
def test_real_meshes(name, vertices, faces, edges):
    mesh = ss.mesh.load(MESHES / f"{name}.off")
    assert (len(mesh.vertices), len(mesh.faces), mesh.adjacency().nnz) == (vertices, faces, 2 * edges)
