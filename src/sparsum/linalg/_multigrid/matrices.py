"""The forms that a matrix takes in multigrid: for the host's kernels, for sparse products, and for the cycle."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparsum._autograd.moves import gather
from sparsum._autograd.products import PLAIN, spmm
from sparsum._kernels import arrays, backend_for
from sparsum._pattern import Pattern
from sparsum._pattern.derived import derived, recall, remember
from sparsum._tensor import values_of, wrap

if TYPE_CHECKING:
    from sparsum._kernels.host.coarsening import Csr


class Linear(Protocol):
    """All that the cycle asks of an operator. The product is a new array, which the caller may overwrite."""

    def __matmul__(self, dense: Any, /) -> Any: ...


class Matrix(NamedTuple):
    """A CSR matrix outside autograd, whose product with a dense array goes straight to the bound kernel."""

    pattern: Pattern
    values: Tensor

    @classmethod
    def of(cls, tensor: Any) -> "Matrix":
        rows = tensor.tocsr()
        return cls(rows._pattern, values_of(rows).detach())

    def __matmul__(self, dense: Tensor) -> Tensor:
        return spmm.compute(self.pattern, PLAIN, self.values, dense)

    def times(self, other: "Matrix") -> "Matrix":
        """The sparse product. Its pattern is remembered for as long as the operands' live."""
        return Matrix.of(wrap(*self) @ wrap(*other))

    def times_once(self, other: "Matrix") -> "Matrix":
        """The same, for operands whose patterns will not be seen again."""
        (ptr, idx), (other_ptr, other_idx) = self.pattern.arrays, other.pattern.arrays
        multiply = backend_for(self.values).spgemm
        ptr, idx, values = multiply(ptr, idx, self.values, other_ptr, other_idx, other.values, other.shape[1])
        return Matrix(Pattern("csr", (self.shape[0], other.shape[1]), ptr, idx), values)

    def transposed(self) -> "Matrix":
        def build() -> tuple[Pattern, Tensor]:
            ptr, idx = self.pattern.arrays
            ptr, idx, order = backend_for(self.values, self.pattern.nnz).transpose(ptr, idx, self.shape[1])
            return Pattern("csr", self.shape[::-1], ptr, idx), order

        pattern, order = derived("rows of the transpose", [self.pattern], build)
        return Matrix(pattern, gather(self.values, order))

    def to(self, dtype: torch.dtype, device: torch.device = arrays.CPU) -> "Matrix":
        values = self.values if self.values.dtype == dtype else arrays.copy(self.values, dtype)
        if device == values.device:
            return Matrix(self.pattern, values)
        return Matrix(derived(("copy", device), [self.pattern], lambda: self.pattern.to(device)), values.to(device))

    def on_known_pattern(self, role: str, source: Pattern) -> "Matrix":
        """On the pattern that last had this role for `source`, if it is equal. Products then find theirs again."""
        known: Pattern | None = recall(role, [source])
        if known and known.shape == self.shape and all(map(torch.equal, known.arrays, self.pattern.arrays)):
            return Matrix(known, self.values)
        remember(role, [source], self.pattern)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pattern.shape

    @property
    def nbytes(self) -> int:
        return self.pattern.store.nbytes + self.values.nbytes

    @property
    def csr(self) -> "Csr":
        from sparsum._kernels.host.coarsening import as_csr

        ptr, idx = self.pattern.arrays
        return as_csr(ptr, idx, self.values)
