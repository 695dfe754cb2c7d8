"""OBJ, PLY and STL files: as programs write them, as people save them, and damaged."""

import gzip
import re
import struct
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from places import PUBLIC_DATA

import sparsum as ss
from sparsum._text import lines as _text
from sparsum.mesh import _binary, _ply

MESHES = PUBLIC_DATA / "meshes"
VERTICES = [[0, 0, 0], [1.5, 0, 0], [1, 1, 0], [0, 1, 0], [2, 2, -0.25]]
POLYGONS = [[0, 1, 2, 3], [1, 4, 2]]
TRIANGLES = [[0, 1, 2], [0, 2, 3], [1, 4, 2]]
seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


def obj(vertices=VERTICES, faces=POLYGONS):
    return lines([*(["v", *point] for point in vertices), *(["f", *(c + 1 for c in face)] for face in faces)])


def ply(vertices=VERTICES, faces=POLYGONS, order=""):
    encoding = {"": "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    header = (
        f"ply\nformat {encoding} 1.0\ncomment end_header\nelement vertex {len(vertices)}\nproperty uchar red\n"
        f"property float x\nproperty double y\nproperty float32 z\nelement face {len(faces)}\nproperty short flag\n"
        "property list uchar int vertex_indices\nproperty list int float texcoord\n"
        "element edge 1\nproperty int vertex1\nproperty int vertex2\nend_header\n"
    )
    records = [("Bfdf", [255, *point]) for point in vertices]
    records += [(f"hB{len(face)}ii2f", [7, len(face), *face, 2, 0.5, 0.25]) for face in faces] + [("2i", [0, 1])]
    if not order:
        return header.encode() + lines(row for _, row in records)
    return header.encode() + b"".join(struct.pack(order + layout, *row) for layout, row in records)


def stl(vertices=VERTICES, faces=TRIANGLES, binary=False):
    if binary:
        rows = (struct.pack("<12fH", 0, 0, 1, *(x for c in face for x in vertices[c]), 0) for face in faces)
        return b"solid part\n".ljust(80) + struct.pack("<I", len(faces)) + b"".join(rows)
    loops = (lines(["  vertex", *vertices[c]] for c in face) for face in faces)
    facets = b"".join(b"facet normal 0 0 1\nouter loop\n" + loop + b"endloop\nendfacet\n" for loop in loops)
    return b"solid part\n" + facets + b"endsolid part\n"


TEXTS = {"obj": obj(), "ply": ply(), "stl": stl()}
BINARIES = [("ply", ply(order="<")), ("ply", ply(order=">")), ("stl", stl(binary=True))]
OBJ, PLY, STL = TEXTS.values()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")

    def write_and_load(suffix, content):
        (folder / f"a.{suffix}").write_bytes(content)
        mesh = ss.mesh.load(folder / f"a.{suffix}")
        return mesh.vertices.tolist(), [face.tolist() for face in mesh.faces]

    return write_and_load


SPELLINGS = {
    "clean": lambda text: text,
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "old mac": lambda text: text.replace(b"\n", b"\r"),
    "upper case": bytes.upper,
    "title": lambda text: b"Caf\xe9 chair, 2nd version\n\n" + text,
    "comments": lambda text: text.replace(b"\n", b" # note\n\n"),
    "tabs": lambda text: text.replace(b" ", b"\t"),
    "commas": lambda text: re.sub(rb"(?m)^ +", b"", text).replace(b" ", b","),
    "spreadsheet": lambda text: re.sub(rb"(?<=\S) ", b";", text).replace(b".", b",").replace(b"\n", b";;\n"),
    "fortran": lambda text: text.replace(b"1.5", b"+.15D+01"),
    "final space": lambda text: text[:-1] + b" ",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("suffix", TEXTS)
def test_spellings(load, suffix, spelling):
    assert load(suffix, SPELLINGS[spelling](TEXTS[suffix])) == (VERTICES, TRIANGLES if suffix == "stl" else POLYGONS)


@pytest.mark.parametrize(("suffix", "content"), [*TEXTS.items(), *BINARIES], ids=range(6))
def test_compressed(load, suffix, content):
    assert load(f"{suffix.upper()}.gz", gzip.compress(content)) == (
        VERTICES,
        TRIANGLES if suffix == "stl" else POLYGONS,
    )
    with pytest.raises(ValueError, match="cannot unpack"):
        load(f"{suffix}.gz", gzip.compress(content)[:-9])


@pytest.mark.parametrize(
    "content",
    [
        obj(faces=[]) + b"vt 0 0\nvn 0 0 1\nf 1/1 2/1 3/1 4/1\nf 2//1 5/1/1 3/-1/-1\n",
        obj(VERTICES[:4], []) + b"f -4 -3 -2 -1\nv 2 2 -0.25 1 0.5 0\nf -4 -1 3\n",
        b"mtllib a b.mtl\no cube\n" + OBJ.replace(b"f 2", b"g top\nusemtl red\ns off\nl 1 2\nf 2"),
        OBJ.replace(b"f 1 2 3", b"f 1\\\n2 \\ \n 3").replace(b"v 1.5", b"v \\\n1.5"),
        obj([], POLYGONS) + obj(faces=[]),
    ],
    ids=["slashes", "negative", "groups", "continued", "faces first"],
)
def test_obj_forms(load, content):
    with mock.patch.object(_text, "BLOCK", 1):
        assert load("obj", content) == (VERTICES, POLYGONS)
    assert load("obj", content) == (VERTICES, POLYGONS)


def test_undeclared_numbers_may_follow_a_face_but_not_its_corners(load):
    assert load("ply", PLY.replace(b"0.5 0.25\n", b"0.5 0.25 1 1\n")) == (VERTICES, POLYGONS)
    with pytest.raises(ValueError, match="line 21: expected 6 numbers"):
        load("ply", PLY.replace(b"property list int float texcoord\n", b""))


def test_several_solids_and_plane_points(load):
    assert load("stl", stl(faces=TRIANGLES[:1]) + stl(faces=TRIANGLES[1:])) == (VERTICES, TRIANGLES)
    cloud = b"ply\nformat ascii 1.0\nelement vertex 1\nproperty int y\nproperty int x\nend_header\n1 2\n"
    assert load("ply", cloud) == ([[2, 1]], [])


@pytest.mark.parametrize("case", [bytes.lower, bytes.upper, bytes.title])
@pytest.mark.parametrize(
    ("suffix", "usual", "other"),
    [
        ("stl", b"endloop", b"end loop"),
        ("stl", b"endfacet", b"end\tfacet"),
        ("stl", b"end", b"end  "),
        ("stl", b"outer loop", b"outerloop"),
        ("stl", b"facet normal", b"facetnormal"),
        ("ply", b"end_header", b"end header"),
        ("ply", b"vertex_indices", b"vertex_index"),
    ],
)
def test_keywords_in_one_word_or_two(load, suffix, usual, other, case):
    assert load(suffix, case(TEXTS[suffix].replace(usual, other))) == load(suffix, TEXTS[suffix])


@pytest.mark.parametrize("respell", [bytes, bytes.upper, lambda header: header.replace(b"_", b" ")], ids=range(3))
@pytest.mark.parametrize("first", b"\n\r \0")
@pytest.mark.parametrize("newline", [b"\n", b"\r", b"\r\n"])
def test_binary_data_may_start_with_any_byte(load, newline, first, respell):
    header = b"ply\nformat binary_little_endian 1.0\nelement vertex 1\nproperty float x\nproperty float y\nend_header\n"
    x = 1 + first * 2**-23
    for end in [b"", b"\n", newline]:
        assert load("ply", respell(header).replace(b"\n", newline) + struct.pack("<2f", x, 2) + end) == ([[x, 2]], [])


@pytest.mark.parametrize("order", ["", "<"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(b"red", b"X"), (b"red", b"Z"), (b"texcoord", b"Flag"), (b"flag", b"Vertex_Indices"), (b"vertex2", b"VERTEX1")],
)
def test_properties_that_differ_only_in_case(load, old, new, order):
    assert load("ply", ply(order=order).replace(old, new)) == (VERTICES, POLYGONS)


OFF = b"OFF\n5 2 0\n" + lines(VERTICES) + lines([len(face), *face] for face in POLYGONS)
WITH_NULS = {
    "stl name": ("stl", STL.replace(b"part", b"part\0", 1)),
    "stl padded name": ("stl", STL.replace(b"solid part", b"solid".ljust(90, b"\0"), 1)),
    "stl end": ("stl", STL + b"\0"),
    "stl padded end": ("stl", STL[:-1] + bytes(500)),
    "obj comment": ("obj", b"# made by\0\n" + OBJ),
    "obj name": ("obj", b"o part\0\n" + OBJ),
    "obj end": ("obj", OBJ + b"\0"),
    "off comment": ("off", b"# made by\0\n" + OFF),
    "off end": ("off", OFF + b"\0"),
    "ply comment": ("ply", PLY.replace(b"comment", b"comment made by\0")),
    "ply end": ("ply", PLY + b"\0"),
    "binary ply comment": ("ply", ply(order="<").replace(b"comment", b"comment made by\0")),
    "binary stl end": ("stl", stl(binary=True) + bytes(7)),
}


@pytest.mark.parametrize(("suffix", "content"), WITH_NULS.values(), ids=WITH_NULS)
def test_a_nul_in_a_title_or_at_the_end(load, suffix, content):
    assert load(suffix, content) == (VERTICES, TRIANGLES if suffix == "stl" else POLYGONS)


@pytest.mark.parametrize("title", [b"solid a\nfacet normal 0 0 1\nouter loop\nendloop\n", b"solid a\nendsolid a\n"])
def test_a_binary_title_may_look_like_text(load, title):
    assert load("stl", title.ljust(80, b"\0") + stl(binary=True)[80:]) == (VERTICES, TRIANGLES)


ERRORS = [
    ("ply", PLY.replace(b"uchar red", b"uchar x"), "line 6", "declared twice"),
    ("ply", PLY.replace(b"red", b"X").replace(b"float32 z", b"float32 Z"), "line 4", "which of 'X x y Z'"),
    ("ply", PLY.replace(b"texcoord", b"vertex_index"), "line 9", "rename all but vertex_indices"),
    ("ply", ply(order="<") + b"\0", r"byte \d+", "extra data"),
    ("stl", STL.replace(b"endloop", b"end facet", 1), "line 7", "expected 'endloop'"),
    ("obj", b"", "line 1", "no vertices"),
    ("obj", BINARIES[2][1], "line 2", "binary"),
    ("obj", OBJ + b"f 1 2 6\nf 1 2 3\n", "line 8", "names vertex 6, but there are 5"),
    ("obj", OBJ + b"f 0 1 2\n", "line 8", "names vertex 0"),
    ("obj", OBJ + b"f -6 1 2\nv 0 0 0\n", "line 8", "only 5 vertices come before"),
    ("obj", OBJ + b"f 1 2", "line 8", "at least 3 corners"),
    ("obj", OBJ + b"f 1 2 3/x", "line 8", "not a number"),
    ("obj", OBJ + b"f 1 2 3 \\", "line 8", "ends after a backslash"),
    ("obj", b"g a\\\n" + OBJ, "line 2", "backslash"),
    ("obj", OBJ + b"v", "line 8", "no coordinates"),
    ("obj", OBJ + b"v 1 2", "line 8", "3 numbers"),
    ("obj", OBJ + b"v 1 2 3e", "line 8", "not a number"),
    ("obj", OBJ + b"surf 0 1 0 1 1 2 3 4", "line 8", "free-form"),
    ("obj", OBJ.replace(b"v 0", b"v0", 1), "line 1", "not an OBJ statement"),
    ("ply", OBJ, "line 1", "no 'ply' header"),
    ("ply", PLY.replace(b"ascii", b"text"), "line 2", "expected 'format'"),
    ("ply", PLY.replace(b"double", b"real"), "line 7", "expected a type"),
    ("ply", PLY.replace(b"float x", b"float u"), "line 4", "x and y"),
    ("ply", PLY.replace(b"vertex_indices", b"ids"), "line 9", "vertex_indices"),
    ("ply", PLY.replace(b"element face", b"element tristrips"), "line 9", "strips"),
    ("ply", PLY.replace(b"edge 1", b"edge 100000000000"), "line 24", "ends after 1 of the 100,000,000,000"),
    ("ply", PLY.replace(b"vertex 5", b"vertex 6"), "line 22", "expected 4 numbers"),
    ("ply", PLY.replace(b"7 3 1", b"7 100000000000 1"), "line 23", "should have 100000000000"),
    ("ply", PLY + b"1 2\n", "line 25", "extra data"),
    ("ply", ply(faces=[[0, 1, 2], [0, 1, 5]]), "line 23", "names vertex 5"),
    ("ply", ply(faces=[[]]), "line 22", "no corners"),
    ("ply", ply(faces=[[0, 1, -1]], order=">"), r"byte \d+", "names vertex -1"),
    ("ply", ply(order="<").replace(b"vertex 5", b"vertex 100000000000"), r"byte \d+", "of the 100,000,000,000"),
    ("ply", ply(order="<") + b"more", r"byte \d+", "extra data"),
    ("ply", PLY.replace(b"ascii", b"binary_big_endian"), r"byte \d+", "ends after"),
    ("stl", OBJ, "line 7", "no 'solid' header"),
    ("stl", STL.replace(b"  vertex 1.5 0 0\n", b"", 1), "line 6", "expected 'vertex'"),
    ("stl", STL.replace(b"1.5 0 0", b"1.5 0"), "line 5", "3 numbers"),
    ("stl", STL.removesuffix(b"endsolid part\n"), "line 22", "before 'endsolid'"),
    ("stl", STL.decode().encode("utf-16"), "line 1", "UTF-16"),
    ("stl", bytes(80) + b"\xff" * 4 + bytes(50), "byte 134", "ends after 1 of the 4,294,967,295 triangles"),
    ("stl", bytes(134), "byte 84", "extra data"),
]


@pytest.mark.parametrize(("suffix", "content", "place", "cause"), ERRORS, ids=[row[3] for row in ERRORS])
def test_errors_give_file_place_and_cause(load, suffix, content, place, cause):
    with pytest.raises(ValueError, match=rf"a\.{suffix}, {place}: .*{cause}"):
        load(suffix, content)


def test_limits(load):
    with pytest.raises(ValueError, match="continued line is longer than the limit"):
        load("obj", b"f \\\n" + (b"1 " * 1000 + b"\\\n") * 600)
    with pytest.raises(ValueError, match="faces is longer than the limit"):
        load("ply", ply(faces=[[0] * 3], order="<")[:-20] + b"\x7f" * (_binary.WINDOW + 4))


@pytest.mark.parametrize(("suffix", "content"), [("ply", PLY[:-2]), ("stl", STL[:-6]), *BINARIES], ids=range(5))
def test_every_truncation_is_refused(load, suffix, content):
    for length in range(len(content)):
        with pytest.raises(ValueError, match=rf"a\.{suffix}, (line|byte) \d+: "):
            load(suffix, content[:length])


@seeded
@given(
    st.lists(st.lists(st.floats(allow_nan=False, width=32), min_size=3, max_size=3), min_size=5, max_size=30),
    st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=5), max_size=30),
    st.sampled_from([1, 50, 4096]),
)
def test_round_trips(load, vertices, faces, block):
    with mock.patch.object(_text, "BLOCK", block), mock.patch.object(_binary, "WINDOW", 400):
        assert load("obj", obj(vertices, faces)) == (vertices, faces)
        for order in ["", "<", ">"]:
            assert load("ply", ply(vertices, faces, order)) == (vertices, faces)
        for binary in [False, True]:
            points, triangles = load("stl", stl(vertices, [face[:3] for face in faces], binary))
            assert [[points[c] for c in face] for face in triangles] == [[vertices[c] for c in f[:3]] for f in faces]
            assert len(set(map(tuple, points))) == len(points)


@settings(seeded, max_examples=600)
@given(
    st.data(),
    st.sampled_from([*TEXTS.items(), *BINARIES, *(("ply", ply(faces=TRIANGLES, order=o)) for o in ["", "<"])]),
)
def test_damaged_files_are_refused_or_read_alike_by_every_parser(load, data, sample):
    def outcome():
        try:
            return repr(load(suffix, content))
        except ValueError as error:
            return str(error)

    suffix, content = sample
    junk = st.text('019 \n.,;e-/\\#"vf', max_size=3).map(str.encode) | st.binary(max_size=2) | st.just(b"9" * 19)
    for _ in range(data.draw(st.integers(1, 2))):
        at = len(content) - data.draw(st.integers(0, len(content)))
        content = content[:at] + data.draw(junk) + content[at + data.draw(st.integers(0, 2)) :]
    fast = outcome()
    with mock.patch.multiple(_ply, _equal_rows=lambda *_: None, _equal_bounds=lambda *_: None):
        assert outcome() == fast
    assert re.match(rf"\(\[|.*a\.{suffix}, (line|byte) \d+: ", fast)


@pytest.mark.skipif(not MESHES.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("name", "vertices", "faces"),
    [
        ("armadillo.obj", 43243, 86482),
        ("spot.obj", 2930, 5856),
        ("fuze_ascii.ply", 502, 1000),
        ("teapot.stl", 480, 894),
    ],
)
def test_real_meshes(name, vertices, faces):
    mesh = ss.mesh.load(MESHES / name)
    assert (len(mesh.vertices), len(mesh.faces)) == (vertices, faces)
    assert mesh.laplacian().values().isfinite().all()
