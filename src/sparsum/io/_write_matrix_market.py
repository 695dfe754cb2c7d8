"""Writing Matrix Market files, in any form that holds the entries without loss."""

import io
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from sparsum._text.lines import MAX_UNPACKED
from sparsum._text.numbers import Array
from sparsum.io._entries import CHUNK, Entries, widened
from sparsum.io._format import Saved
from sparsum.io._matrix_market import SKEW, SYMMETRIES, Header, array_length, form_fault, mirror_images

_DTYPES = {"real": np.float64, "integer": np.int64, "complex": np.complex128, "pattern": np.float64}
_CHOICES = {"layout": ("coordinate", "array"), "field": tuple(_DTYPES), "symmetry": SYMMETRIES}


def write_matrix_market(
    stream: BinaryIO, saved: Saved, layout: str = "coordinate", field: str | None = None, symmetry: str = "general"
) -> None:
    entries, shape = saved.entries(), saved.shape
    field = natural_field(entries.values) if field is None else field
    _check_form(shape, layout, field, symmetry)
    if symmetry != "general":
        _check_symmetry(entries._replace(values=widened(entries.values)), symmetry)
        entries = entries.take(entries.indices[0] >= entries.indices[1])
    n_rows = len(entries.values) if layout == "coordinate" else array_length(shape, symmetry)
    stream.write(matrix_market_header(Header(layout, field, symmetry, shape, n_rows)))
    if layout == "array":
        stream.writelines(_array_body(entries, field, symmetry))
    else:
        stream.writelines(coordinate_body(chunk, field) for chunk in entries.chunks())


def natural_field(values: Array) -> str:
    return {"f": "real", "c": "complex"}.get(values.dtype.kind, "integer")


def matrix_market_header(header: Header) -> bytes:
    kind = "matrix" if len(header.shape) == 2 else "vector"
    counts = (*header.shape, header.n_rows) if header.layout == "coordinate" else header.shape
    banner = f"%%MatrixMarket {kind} {header.layout} {header.field} {header.symmetry}"
    return f"{banner}\n{' '.join(map(str, counts))}\n".encode()


def coordinate_body(entries: Entries, field: str) -> bytes:
    """A row for each of `entries`, of which there must be some."""
    from scipy.sparse import coo_array

    values = _in_field(entries.values, field)
    if len(entries.shape) == 2:
        return _scipy_rows(coo_array((values, entries.indices), shape=entries.shape), field)
    # SciPy writes no vectors. As a matrix of one row, each of its lines starts with "1 ".
    (index,) = entries.indices
    rows = _scipy_rows(coo_array((values, (np.zeros_like(index), index)), shape=(1, *entries.shape)), field)
    return rows[2:].replace(b"\n1 ", b"\n")


def _array_body(entries: Entries, field: str, symmetry: str) -> Iterator[bytes]:
    """Every element, down the columns. The symmetric kinds list only the lower triangle."""
    if not entries.values.all():
        raise ValueError("an array cannot tell stored zeros from others: save A.eliminate_zeros(), or coordinates")
    size = entries.shape[0]
    rows = entries.indices[0].astype(np.int64)
    cols = entries.indices[1].astype(np.int64) if len(entries.shape) == 2 else np.zeros_like(rows)
    positions = cols * size + rows
    if symmetry != "general":
        positions -= (cols + 1) * (cols + (2 if symmetry == SKEW else 0)) // 2
    order = positions.argsort()
    positions, length = positions[order], array_length(entries.shape, symmetry)
    for start in range(0, length, CHUNK):
        inside = slice(*positions.searchsorted([start, start + CHUNK]))
        column: Array = np.zeros(min(CHUNK, length - start), _DTYPES[field])
        column[positions[inside] - start] = _in_field(entries.values[order[inside]], field)
        yield _scipy_rows(column[:, None], field)


def _scipy_rows(matrix: Any, field: str) -> bytes:
    from scipy.io import mmwrite

    stream = io.BytesIO()
    mmwrite(stream, matrix, field=field, symmetry="general")
    stream.seek(0)
    while stream.readline().startswith(b"%"):  # which also consumes the size line
        pass
    return stream.read()


def _in_field(values: Array, field: str) -> Array:
    values = widened(values)
    if field == "pattern":
        held, lost = np.ones(len(values)), values != 1
    elif field == natural_field(values):
        return values
    else:
        with np.errstate(invalid="ignore"):
            held = values.real.astype(_DTYPES[field])
            lost = _differ(held.real.astype(values.dtype), values)
        # A cast from 2**63 saturates on some processors, which would hide the loss.
        if "integer" in (field, natural_field(values)):
            lost |= values.real.astype(np.float64) >= 2.0**63
    if lost.any():
        remedy = "A.with_values(torch.ones(A.nnz))" if field == "pattern" else "it without field="
        raise ValueError(f"field={field!r} cannot hold the value {values[lost.argmax()]}: save {remedy}")
    return held


def _differ(a: Array, b: Array) -> Array:
    """Like !=, but a NaN equals a NaN."""
    if np.iscomplexobj(a):
        return _differ(a.real, b.real) | _differ(a.imag, b.imag)
    return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))


def _check_form(shape: tuple[int, ...], layout: str, field: str, symmetry: str) -> None:
    for (name, allowed), word in zip(_CHOICES.items(), (layout, field, symmetry), strict=True):
        if word not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {word!r}")
    if len(shape) > 2:
        raise ValueError(f"Matrix Market holds matrices and vectors, but the shape is {shape}: save as .tns or .npz")
    if fault := form_fault(len(shape) == 1, layout, field, symmetry):
        raise ValueError(fault)
    if symmetry != "general" and shape[0] != shape[1]:
        raise ValueError(f"a {symmetry} matrix must be square, but the shape is {shape}")
    if symmetry == "hermitian" and field != "complex":
        raise ValueError("a hermitian file must be complex: pass symmetry='symmetric' or field='complex'")
    if layout == "array" and len(b"0\n") * math.prod(shape) > MAX_UNPACKED:
        raise ValueError(f"an array of shape {shape} passes the limit of {MAX_UNPACKED:,} bytes: save coordinates")


def _check_symmetry(entries: Entries, symmetry: str) -> None:
    (rows, cols), values, (size, _) = entries
    keys = rows.astype(np.int64) * size + cols
    order = keys.argsort(kind="stable")
    keys = keys[order]
    for (i, j), own, _ in entries.chunks():
        wanted = j.astype(np.int64) * size + i
        at = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        absent = keys[at] != wanted
        wrong = absent | _differ(values[order[at]], mirror_images(own, symmetry))
        if symmetry == SKEW:  # NaN and the least int64 are their own negatives
            wrong |= ((i == j) & (own != 0)) | ((own == -(2**63)) & (own.dtype == np.int64))
        if wrong.any():
            k = wrong.argmax()
            other = "is not stored" if absent[k] else f"is {values[order[at[k]]]}"
            mirror = "" if i[k] == j[k] else f" and A[{j[k]}, {i[k]}] {other}"
            raise ValueError(
                f"the matrix is not {symmetry}, as A[{i[k]}, {j[k]}] is {own[k]}{mirror}: save it without symmetry="
            )
