"""What direct solvers find from a pattern alone, kept for as long as the pattern lives.

It is apart from `Pattern.cached`, whose budget suits index arrays: an analysis would evict those, and they it.
"""

import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sparsum._kernels import backend_for
from sparsum._kernels.arrays import CPU
from sparsum._kernels.backend import Compressed
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source
from sparsum._pattern.combine import union
from sparsum._pattern.pattern import CACHE_ALLOWANCE_BYTES, Store, outside_transforms

if TYPE_CHECKING:
    from sparsum._kernels.host.cholesky import Symbolic

# The largest analysis that is kept, beside the pattern's own bytes. A mesh's is a fraction of this. One that is
# larger has so much fill that factoring takes far longer than analysing again.
MOST_TIMES_OWN_SIZE = 32


class Closure(NamedTuple):
    """The union of a pattern and its transpose. Entry e faces mirror[e], and is the pattern's source[e], or -1."""

    ptr: Tensor
    idx: Tensor
    mirror: Tensor
    source: Source


def _transposed(ptr: Tensor, idx: Tensor) -> Compressed:
    other_ptr, other_idx, order = backend_for(idx, len(idx)).transpose(ptr, idx, len(ptr) - 1)
    if torch.equal(ptr, other_ptr) and torch.equal(idx, other_idx):
        return Compressed(ptr, idx, order)
    return Compressed(other_ptr, other_idx, order)


class Structure:
    """A square pattern's major lines on the host, so that a CSR matrix and its CSC transpose share one."""

    def __init__(self, ptr: Tensor, idx: Tensor) -> None:
        self.ptr, self.idx, self.size = ptr.to(CPU), idx.to(CPU), len(ptr) - 1
        # The order of columns that SuperLU chose, for each major dimension and strategy.
        self.column_orders: dict[tuple[int, str], Any] = {}
        self._symbolic: Symbolic | None = None

    @cached_property
    def transposed(self) -> Compressed:
        return _transposed(self.ptr, self.idx)

    @cached_property
    def closure(self) -> Closure:
        (ptr, idx, mirror), source = self.transposed, None
        if idx is not self.idx:
            shape = (self.size, self.size)
            halves = [Pattern("csr", shape, self.ptr, self.idx), Pattern("csr", shape, ptr, idx)]
            whole, (source, _) = union(halves, shape, "csr")
            ptr, idx, mirror = _transposed(*whole.arrays)
        assert mirror is not None
        return Closure(ptr, idx, mirror, source)

    def symbolic(self) -> "Symbolic":
        """The Cholesky analysis of the closure."""
        from sparsum._kernels.host.cholesky import analyse

        symbolic = self._symbolic or outside_transforms(lambda: analyse(self.closure.ptr, self.closure.idx))
        if symbolic.nbytes <= CACHE_ALLOWANCE_BYTES + MOST_TIMES_OWN_SIZE * (self.ptr.nbytes + self.idx.nbytes):
            self._symbolic = symbolic
        return symbolic


_structures: weakref.WeakKeyDictionary[Store, Structure] = weakref.WeakKeyDictionary()
_members: weakref.WeakKeyDictionary[Store, Pattern | None] = weakref.WeakKeyDictionary()


def structure_of(pattern: Pattern) -> Structure:
    return _structures.get(pattern.store) or _structures.setdefault(pattern.store, Structure(*pattern.lines))


def shared_by_members(batch: Pattern) -> Pattern | None:
    """The pattern that every matrix of a batch has, if there is one. Their values then follow one another."""

    def find() -> Pattern | None:
        if not batch.nnz or batch.nnz % (count := batch.numel // batch.shape[-1] ** 2):
            return None
        coords = batch.coords().view(len(batch.shape), count, -1)
        is_shared = (coords[-2:] == coords[-2:, :1]).all() and (coords[:-2] == coords[:-2, :, :1]).all()
        return Pattern.from_sorted(coords[-2:, 0], batch.shape[-2:], "csr") if is_shared else None

    if batch.store not in _members:
        _members[batch.store] = outside_transforms(find)
    return _members[batch.store]
