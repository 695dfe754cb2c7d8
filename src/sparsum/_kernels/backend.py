"""What a back end is. Each kernel is declared here, once, by the portable function that states its contract."""

# A member's type is that of its default, which mypy would have a protocol spell out again.
# mypy: disable-error-code="misc"

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsum._kernels.portable import coins, contractions, lookups, segments, slices, spgemm, spmm, structure
from sparsum._kernels.semirings import Semiring

# None stands for the identity.
Order = Tensor | None
# A kernel that is ready for operands of one dtype, shape and layout. It holds none of them.
Bound = Callable[..., Tensor]


class Compressed(NamedTuple):
    """A matrix's entries grouped along one dimension. The e-th of them is stored at order[e], or at e if None."""

    ptr: Tensor
    idx: Tensor
    order: Tensor | None


class Fused(NamedTuple):
    """A function with its first derivative."""

    # (*operands) -> (result, *arrays for `backward`)
    forward: Callable[..., tuple[Tensor, ...]]
    # (which gradients are wanted, the result's gradient, *operands, *those arrays) -> the operands' gradients
    backward: Callable[..., Sequence[Tensor | None]]


# Gives dropout's factor for each entry and head, the same on every call.
Coins = Callable[[], Tensor] | None


class Analysis:
    """A matrix's rows, and all that a back end has worked out from them. Each method binds a kernel to those."""

    # What it holds besides the rows.
    nbytes = 0

    def __init__(self, backend: "Backend", rows: Compressed, columns: int) -> None:
        self.backend, self.rows, self.columns = backend, rows, columns

    def spmm(self, values: Tensor, dense: Tensor, ring: Semiring | None = None) -> Bound:
        (ptr, idx, order), multiply = self.rows, self.backend.spmm
        return lambda values, dense: multiply(ptr, idx, values, order, dense, ring)

    def spmm_by_columns(self, values: Tensor, dense: Tensor) -> Bound:
        """As `spmm`, for a caller that would rather have a column-major result."""
        return self.spmm(values, dense)

    def fused_spmm(self, ring: Semiring, by_columns: Callable[[], Compressed]) -> Fused | None:
        """Of values in stored order and a matrix. None where the gradient has no kernel."""
        return None

    def fused_attention(
        self, by_columns: Callable[[], Compressed], like: Tensor, widths: Sequence[int], scale: float, coins: Coins
    ) -> Fused | None:
        """Of queries, keys and values, each heads x rows x width, and perhaps a bias. The rows are in stored order."""
        return None

    def transposed_spmm(self, values: Tensor, dense: Tensor) -> Bound | None:
        """A.T @ dense straight from A's rows, or None where the transpose's own rows would be faster."""
        return None

    def sddmm(self, left: Tensor, right: Tensor) -> Bound:
        return functools.partial(self.backend.sddmm, self.rows.ptr, self.rows.idx)

    def sum_rows(self, values: Tensor) -> Bound:
        """For rows in stored order."""
        return functools.partial(self.backend.segment_reduce, ptr=self.rows.ptr, reduce="sum")


class Backend(Protocol):
    # Whether a sum by index needs the indices sorted. If so, a caller that can keep their order should.
    sorts_to_scatter: bool = False
    # The ways in which its products can be made to share out rows, for benchmarks to compare.
    strategies: tuple[str, ...] = ()

    def analyse(self, rows: Compressed, columns: int) -> Analysis:
        return Analysis(self, rows, columns)

    def coalesce(self, coords: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Order, Order]:
        """The distinct columns of `coords` in row-major order, the stable order that sorts all, and its runs."""
        keys, order = self.sort_keys(self.linearize(coords, shape))
        keys, runs = self.unique_keys(keys)
        return self.unravel(keys, shape, dtype), order, runs

    def assemble(
        self, coords: Tensor, values: Tensor, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor] | None:
        """The distinct columns of unchecked `coords`, and a copy of their values' sums. None if any is out of range."""
        if any(low < 0 or high >= size for (low, high), size in zip(self.extents(coords), shape, strict=True)):
            return None
        distinct, order, runs = self.coalesce(coords, shape, dtype)
        if runs is None:
            return distinct, values.clone() if order is None else self.gather(values, order)
        return distinct, self.sum_runs(values, order, runs)

    def bind_sum_runs(self, values: Tensor, order: Order, ptr: Tensor) -> Bound:
        """`sum_runs` of vectors like `values`, for runs that will be summed again and again."""
        return lambda values: self.sum_runs(values, order, ptr)

    # These round, each back end in its own way.
    contract = staticmethod(contractions.contract)
    entry_dots = staticmethod(contractions.entry_dots)
    entry_sums = staticmethod(contractions.entry_sums)
    masked_spgemm = staticmethod(spgemm.masked_spgemm)
    scatter_sum = staticmethod(segments.scatter_sum)
    sddmm = staticmethod(spmm.sddmm)
    segment_reduce = staticmethod(segments.segment_reduce)
    spgemm_values = staticmethod(spgemm.spgemm_values)
    spgemm = staticmethod(spgemm.spgemm)
    spmm = staticmethod(spmm.spmm)

    # On the CPU, these give the same bits on every back end.
    best_in_rows = staticmethod(lookups.best_in_rows)
    checked_index = staticmethod(lookups.checked_index)
    checked_lines = staticmethod(lookups.checked_lines)
    compress_rows = staticmethod(structure.compress_rows)
    count_nonzero = staticmethod(segments.count_nonzero)
    densify = staticmethod(structure.densify)
    expand_rows = staticmethod(structure.expand_rows)
    extents = staticmethod(lookups.extents)
    find_diagonal = staticmethod(lookups.find_diagonal)
    find_entries = staticmethod(lookups.find_entries)
    gather = staticmethod(segments.gather)
    keep_entries = staticmethod(slices.keep_entries)
    kronecker = staticmethod(structure.kronecker)
    linearize = staticmethod(structure.linearize)
    merge = staticmethod(structure.merge)
    merge_add = staticmethod(structure.merge_add)
    random_bits = staticmethod(coins.random_bits)
    scatter = staticmethod(segments.scatter)
    slice_columns = staticmethod(slices.slice_columns)
    slice_rows = staticmethod(slices.slice_rows)
    sort_keys = staticmethod(structure.sort_keys)
    sort_rows = staticmethod(structure.sort_rows)
    stack_rows = staticmethod(slices.stack_rows)
    sum_runs = staticmethod(segments.sum_runs)
    take_columns = staticmethod(slices.take_columns)
    take_rows = staticmethod(slices.take_rows)
    take_triangle = staticmethod(slices.take_triangle)
    throw_coins = staticmethod(coins.throw_coins)
    top_of_rows = staticmethod(lookups.top_of_rows)
    transpose = staticmethod(structure.transpose)
    unique_keys = staticmethod(structure.unique_keys)
    unravel = staticmethod(structure.unravel)


class PortableBackend(Backend):
    """Plain torch: any device and dtype."""
