"""P A Q = L U by SciPy's SuperLU, with the checks that SuperLU leaves out."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._direct import ordering
from sparsum.linalg._direct.factors import ROUNDINGS, Factors
from sparsum.linalg._direct.matrix import WITHOUT_FACTORS, Matrix, singular

# Columns that SuperLU updates together. With its own 20, clearing the work arrays dominates when factors are thin.
PANEL = 8
# SuperLU counts in 32 bits: its first guess at the factors' entries, 30 times A's, and the bytes of its work arrays.
LARGEST_COUNT = 2**31 - 1
MOST_ENTRIES = LARGEST_COUNT // 30
INDEX_BYTES_A_ROW, VALUES_A_ROW = 4 * (2 * PANEL + 5), PANEL + 1


def check_size(rows: int, entries: int, itemsize: int) -> None:
    most_rows = LARGEST_COUNT // max(INDEX_BYTES_A_ROW, VALUES_A_ROW * itemsize)
    if rows > most_rows or entries > MOST_ENTRIES:
        raise MemoryError(
            f"the matrix has {rows:,} rows and {entries:,} entries, but SuperLU's 32-bit sizes allow only "
            f"{most_rows:,} and {MOST_ENTRIES:,}, however much memory there is. {WITHOUT_FACTORS}"
        )


def _superlu(matrix: Any, strategy: ordering.Strategy) -> Any:
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix, panel_size=PANEL, **strategy)
    except (MemoryError, RuntimeError, SystemError) as error:
        if "singular" in str(error) or "failed to factorize" in str(error):
            raise singular("elimination met a pivot of zero") from None
        # SuperLU returns the bytes that it lacked as a status. Past 32 bits that reads as an invalid argument.
        if not isinstance(error, MemoryError) and not re.search("alloc|memory|invalid arg", str(error), re.IGNORECASE):
            raise
        raise MemoryError(
            f"the factors of a matrix with {matrix.shape[0]:,} rows and {matrix.nnz:,} entries outgrew the memory, or "
            f"SuperLU's 32-bit sizes. {WITHOUT_FACTORS}"
        ) from error


def _check_structure(matrix: Any) -> None:
    """SuperLU can read out of bounds when a column has no entry left to pivot on."""
    from sparsum._kernels.host.matching import structural_rank

    nonzeros, size = matrix if matrix.data.all() else matrix != 0, matrix.shape[0]
    if (rank := structural_rank(torch.from_numpy(nonzeros.indptr), torch.from_numpy(nonzeros.indices))) < size:
        raise singular(f"the places of its nonzeros allow a rank of only {rank}, out of {size}")


def _parity(permutation: Any) -> int:
    """A cycle of k places is k - 1 exchanges."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    size = len(permutation)
    graph = csr_array((np.ones(size), np.array(permutation), np.arange(size + 1, dtype=permutation.dtype)))
    return -1 if (size - connected_components(graph, connection="strong", return_labels=False)) % 2 else 1


class SuperLU(Factors):
    """The factors of a matrix that has at least one row. A singular one raises LinAlgError."""

    def __init__(self, matrix: Matrix, check_condition: bool) -> None:
        super().__init__(matrix, check_condition)
        check_size(matrix.size, len(matrix.stored.idx), matrix.dtype.itemsize)  # Before the copies that it is given.
        columns, orders = matrix.to_csc(), matrix.structure.column_orders
        if not matrix.stored.diagonal.all():
            _check_structure(columns)
        wide = columns.astype(np.promote_types(columns.dtype, np.float64), copy=False)
        sizes = type(columns)((np.abs(wide.data), columns.indices, columns.indptr), shape=columns.shape)
        for strategy in ordering.strategies(wide, sizes):
            # Where each row and column went, if they were renumbered before SuperLU saw them.
            self._places = orders.get(key := (matrix.major, strategy["permc_spec"]))
            if self._places is None:
                self._factors = _superlu(columns, strategy)
                orders[key] = self._factors.perm_c.copy()  # A view would keep the factors alive.
            else:
                self._factors = _superlu(ordering.renumbered(columns, self._places), strategy | ordering.AS_GIVEN)
            self.entries, self.probe = self._factors.nnz, self.probed(sizes)
            if self.probe.error <= ROUNDINGS * self.eps:  # Otherwise weak pivots may be to blame.
                break
        if check_condition:
            self.check_condition()

    def __reduce__(self) -> tuple[Any, ...]:
        """SciPy's factors cannot be copied, so a copy factors again."""
        return type(self), (self.matrix, self.checks_condition)

    def substitute(self, flip: int, b: Tensor) -> Tensor:
        given = b.clone().numpy()
        if self._places is not None:
            given[self._places] = given.copy()
        x = self._factors.solve(given, "NT"[flip])
        found = torch.from_numpy(x if self._places is None else x[self._places])
        return torch.empty_like(b, memory_format=torch.contiguous_format).copy_(found)

    def slogdet(self) -> tuple[complex, float]:
        pivots = self._factors.U.diagonal()
        pivots = pivots.astype(np.promote_types(pivots.dtype, np.float64))
        sign = np.sign(np.sign(pivots).prod()) * _parity(self._factors.perm_r) * _parity(self._factors.perm_c)
        return sign.item(), float(np.log(np.abs(pivots)).sum())
