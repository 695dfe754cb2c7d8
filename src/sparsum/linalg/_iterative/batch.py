"""Columns that advance together: each has its own recurrence, and they share the products and the sums over ranks.

Vectors have the shape [n, k], or [n] for one column. Scalars are NumPy arrays of k numbers in double precision, with
the same bits on every rank, so that all take the same branches.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsum.linalg._layout import Operator, Vectors

Scalars: TypeAlias = NDArray[Any]

# Wider batches gain no more from a product, and wait longer for their slowest column.
MOST_COLUMNS = 32
# Columns go in smaller groups where a method's vectors for them would take more than this.
MOST_BYTES = 1 << 31
# About a shared cache, given that half of a method's vectors are idle. A narrower batch than this fills no register.
CACHED_BYTES, FEWEST_COLUMNS = 48 << 20, 8
# With fewer entries a row, the product is the smaller part of an iteration.
SHORT_ROW = 12
# Smaller arrays do not repay loading a kernel.
FEWEST_FOR_KERNELS = 1 << 14


def batch_width(column_bytes: int, is_bound_by_vectors: bool = False) -> int:
    """Where vectors take most of the time, a batch gains less than it loses by falling out of the cache."""
    if is_bound_by_vectors and (cached := CACHED_BYTES // max(1, column_bytes)):
        return min(MOST_COLUMNS, cached) if cached >= FEWEST_COLUMNS else 1
    return max(1, min(MOST_COLUMNS, MOST_BYTES // max(1, column_bytes)))


def stacked(columns: Sequence[Tensor]) -> Tensor:
    """One transposition moves less memory than writing each column across all the rows."""
    return columns[0] if len(columns) == 1 else torch.stack(list(columns)).T.contiguous()


def unstacked(vectors: Tensor) -> Sequence[Tensor]:
    return [vectors] if vectors.dim() == 1 else vectors.T.contiguous().unbind()


def column_of(vectors: Tensor, j: int) -> Tensor:
    return vectors if vectors.dim() == 1 else vectors[:, j]


def scaling(factors: Tensor) -> Operator:
    """The product with a diagonal matrix."""
    return lambda vectors: vectors * (factors if vectors.dim() == 1 else factors[:, None])


def _suit_kernels(x: Tensor, y: Tensor) -> bool:
    is_plain = x.is_cpu and x.is_contiguous() and y.is_contiguous() and not (x.is_neg() or y.is_neg())
    return is_plain and x.is_floating_point() and x.dtype == y.dtype and x.numel() >= FEWEST_FOR_KERNELS


def _own_dots(x: Tensor, y: Tensor) -> Tensor:
    """In double precision for columns, whichever way a rank computes them."""
    if x.dim() == 1:
        return torch.vdot(x, y)
    if _suit_kernels(x, y):
        from sparsum._kernels.host import columns

        return columns.dots(x, y)
    return torch.linalg.vecdot(x, y, dim=0).to(torch.promote_types(x.dtype, torch.float64))  # type: ignore[no-any-return]


def _update(y: Tensor, of_y: Scalars | float, x: Tensor, of_x: Scalars | float) -> None:
    """One of the factors is the number 1."""
    if _suit_kernels(x, y):
        from sparsum._kernels.host import columns

        columns.update(y, of_y, x, of_x)
    elif isinstance(of_y, float):
        y.addcmul_(x, y.new_tensor(of_x))
    else:
        torch.addcmul(x, y, y.new_tensor(of_y), out=y)


def add(y: Tensor, factors: Scalars, x: Tensor) -> None:
    """y += factors * x."""
    if y.dim() == 1:
        y.add_(x, alpha=factors.item())
    else:
        _update(y, 1.0, x, factors)


def scale_and_add(y: Tensor, factors: Scalars, x: Tensor) -> None:
    """y = factors * y + x."""
    if y.dim() == 1:
        torch.add(x, y, alpha=factors.item(), out=y)
    else:
        _update(y, factors, x, 1.0)


def scale(y: Tensor, factors: Scalars) -> Tensor:
    return y.mul_(factors.item() if y.dim() == 1 else y.new_tensor(factors))


class Batch:
    """One run of a method, which improves `x` in place. A column that has stopped gets factors of 0 from then on."""

    def __init__(self, layout: Vectors, x: Tensor, aims: Sequence[float] | Scalars) -> None:
        self.layout, self.x, self.aims, self.limits = layout, x, np.array(aims), torch.finfo(x.dtype)
        self.is_active, self.iterations = np.ones(len(aims), bool), 0
        # For each column that has stopped: its x, its iterations, and why the method does not suit it, if so.
        self.ended: dict[int, tuple[Tensor, int, str | None]] = {}

    def keep(self, goes_on: Scalars, cause: str | None = None) -> bool:
        """Stops the other columns, and says whether any is left."""
        if all(goes_on.tolist()):
            return len(self.ended) < len(self.aims)
        for j in np.flatnonzero(self.is_active & ~goes_on).tolist():
            # A copy, which NaN in what is left of its recurrence cannot reach.
            self.ended[j] = self.x if self.x.dim() == 1 else self.x[:, j].clone(), self.iterations, cause
            self.is_active[j] = False
        return len(self.ended) < len(self.aims)

    def ratio(self, top: Scalars | float, bottom: Scalars) -> Scalars:
        """The quotient, or 0 where the dtype cannot hold it."""
        quotient = top / bottom
        if len(quotient) == 1 and abs(quotient.item()) < self.limits.max:
            return quotient
        return np.where(self.is_active & (abs(quotient) < self.limits.max), quotient, 0)

    def dots(self, *pairs: tuple[Tensor, Tensor]) -> Scalars:
        """Each pair's x^H y, in one sum over the ranks and one wait for the device."""
        parts = _own_dots(*pairs[0]) if len(pairs) == 1 else torch.stack([_own_dots(*pair) for pair in pairs])
        return np.array(self.layout.over_ranks(parts).tolist()).reshape(len(pairs), -1)

    def dot(self, x: Tensor, y: Tensor) -> Scalars:
        return np.array(self.layout.over_ranks(_own_dots(x, y)).tolist(), ndmin=1)

    def norms(self, vectors: Tensor) -> Scalars:
        if vectors.dim() == 1:
            return np.array([self.layout.norm(vectors)])
        squares = self.dot(vectors, vectors).real
        norms, is_in_range = np.sqrt(squares), (self.limits.tiny / self.limits.eps < squares) & (squares < np.inf)
        for j in np.flatnonzero(self.is_active & ~is_in_range).tolist():
            norms[j] = self.layout.norm(vectors[:, j])
        return norms  # type: ignore[no-any-return]
