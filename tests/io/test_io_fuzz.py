"""Seeded property tests of the text readers."""

import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsum as ss
from sparsum._text import lines as _text
from sparsum._text import numbers
from sparsum.mesh._off import read_off

seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)
blocks = st.sampled_from([1, 20, 4096])


def read_matrix_market(path):
    A = ss.io.load(path, format="coo")
    return A.indices().numpy(), A.values().numpy(), tuple(A.shape)


SAMPLES = [
    (read_matrix_market, b"%%MatrixMarket matrix coordinate real symmetric\n3 3 3\n1 1 1.5\n2 1 -2e3\n3 2 .25\n"),
    (read_matrix_market, b"%%MatrixMarket matrix coordinate integer general\n3 3 2\n1 1 15\n2 3 -2\n"),
    (read_matrix_market, b"%%MatrixMarket matrix array complex skew-symmetric\n2 2\n1 2.5\n"),
    (read_off, b"OFF\n4 2 0\n0 0 0\n1 0 0.5\n1 1 0\n0 1e1 0\n3 0 1 2\n3 0 2 3\n"),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "a.mtx"


@seeded
@given(
    st.data(), st.booleans(), st.sampled_from([" ", "\t", ";", ","]), st.sampled_from(["\n", "\r\n", "\n\n"]), blocks
)
def test_matrices_round_trip_exactly(path, data, integer, separator, end, block):
    value = st.integers(-(2**63), 2**63 - 1) if integer else st.floats()
    entries = data.draw(st.dictionaries(st.tuples(st.integers(1, 4), st.integers(1, 5)), value))
    rows = [(4, 5, len(entries)), *((*position, number) for position, number in entries.items())]
    lines = [f"%%MatrixMarket matrix coordinate {'integer' if integer else 'real'} general"]
    path.write_text(end.join(lines + [separator.join(map(repr, row)) for row in rows]), newline="")
    with mock.patch.object(_text, "BLOCK", block):
        A = ss.io.load(path, format="coo")
    assert list(map(tuple, (A.indices().T + 1).tolist())) == sorted(entries)
    np.testing.assert_array_equal(A.values(), [entries[position] for position in sorted(entries)])


@seeded
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False)] * 3), min_size=5, max_size=8),
    st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=5), max_size=5),
    st.sampled_from(["", " 255 0 0", " 0.5 0.5 0.5 1"]),
    blocks,
)
def test_meshes_round_trip_exactly(path, vertices, faces, colour, block):
    rows = [" ".join(map(repr, row)) + colour for row in [*vertices, *([len(face), *face] for face in faces)]]
    path = path.with_suffix(".off")
    path.write_text("\n".join([f"COFF {len(vertices)} {len(faces)} 0", *rows]))
    with mock.patch.object(_text, "BLOCK", block):
        mesh = ss.mesh.load(path)
    assert list(map(tuple, mesh.vertices.tolist())) == vertices
    assert [face.tolist() for face in mesh.faces] == faces


def outcome(reader, path):
    try:
        return tuple(reader(path))
    except ValueError as error:
        return str(error)


@settings(seeded, max_examples=600)
@given(st.data(), st.sampled_from(SAMPLES))
def test_damaged_files_are_refused_or_read_alike_by_every_parser(path, data, sample):
    reader, content = sample
    junk = st.text('019 \t\r\n.,;eD+-%#"x', max_size=3).map(str.encode) | st.binary(max_size=2) | st.just(b"9" * 19)
    for _ in range(data.draw(st.integers(1, 2))):
        at = len(content) - data.draw(st.integers(0, len(content)))
        content = content[:at] + data.draw(junk) + content[at + data.draw(st.integers(0, 2)) :]
    path.write_bytes(content)
    fast = outcome(reader, path)
    with mock.patch.object(numbers, "arrow_columns", return_value=None):
        slow = outcome(reader, path)
    np.testing.assert_equal(fast, slow)
    assert not isinstance(fast, str) or re.match(rf"{re.escape(str(path))}, line \d+: ", fast)
