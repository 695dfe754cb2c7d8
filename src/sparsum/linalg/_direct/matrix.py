"""A finite square matrix on the host, by rows or by columns, and what its errors say of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._kernels.arrays import CPU, copy
from sparsum._pattern import Pattern
from sparsum._torch import is_zero_tensor
from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._direct.structure import structure_of

WITHOUT_FACTORS = "Use cg, bicgstab or gmres, or eigsh without sigma and M, which need no factors"


def on_host(array: Tensor) -> Tensor:
    """A contiguous array whose memory holds its values. Autograd can pass zeros that have no memory."""
    is_lazy = array.is_conj() or array.is_neg() or is_zero_tensor(array)
    if is_lazy or not array.is_contiguous():
        array = copy(array)
    return array if array.is_cpu else array.to(CPU)


def singular(evidence: str) -> Exception:
    return LinAlgError(
        f"the matrix is singular: {evidence}. Fix some unknowns, or add a small multiple of ss.eye to it"
    )


def empty_lines(pattern: Pattern, values: Tensor) -> str | None:
    """Words for the rows, or else the columns, that hold no nonzero. It takes no memory for each row."""
    for dim, name in enumerate(["row", "column"]):
        used = pattern.coordinate(dim)[values != 0].unique()
        if count := pattern.shape[dim] - len(used):
            first = int((used == torch.arange(len(used), device=used.device)).sum())
            which = f"{name} {first} is empty" if count == 1 else f"{count:,} {name}s are empty, from {name} {first} on"
            return f"{which} (on a mesh, without_unused_vertices() removes those of vertices that no face uses)"
    return None


class Rows(NamedTuple):
    """CSR arrays, with each row's sum of sizes and the real part of its diagonal in double precision."""

    ptr: Tensor
    idx: Tensor
    values: Tensor
    sums: Tensor
    diagonal: Tensor


def _measured(ptr: Tensor, idx: Tensor, values: Tensor) -> Rows:
    from sparsum._kernels.host.residuals import row_sizes

    sums, diagonal, is_finite = row_sizes(ptr, idx, values)
    if not is_finite:
        raise not_finite("A")
    return Rows(ptr, idx, values, sums, diagonal)


class Matrix:
    """`stored` holds its rows, or its columns if `major` is 1. The values are not copied, and must not change."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.structure, self.major = structure_of(pattern), pattern.major
        self.size, self.dtype = pattern.shape[0], values.dtype
        self.stored = _measured(self.structure.ptr, self.structure.idx, on_host(values))
        self._across: Rows | None = None

    def note_symmetric(self) -> None:
        self._across = self.stored

    def rows(self, flip: int) -> Rows:
        """Its rows, or its transpose's."""
        if flip == self.major:
            return self.stored
        if self._across is None:
            ptr, idx, order = self.structure.transposed
            self._across = _measured(ptr, idx, gather(self.stored.values, order))
        return self._across

    def to_csc(self) -> Any:
        from scipy.sparse import csc_array

        ptr, idx, values, *_ = self.rows(1)
        # numpy() would make the user's own values unresizable.
        return csc_array((values.clone().numpy(), idx.numpy(), ptr.numpy()), shape=(self.size, self.size))
