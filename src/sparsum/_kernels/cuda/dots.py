"""out[e, h] = the sum, over the columns, of the factors' product at entry e and head h: SDDMM and einsum's dots.

Every entry costs the same, so programs take equal numbers of them and no row is too long.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.backend import Bound
from sparsum._kernels.cuda.factors import Factor, lay_out, power_of_two_from, product
from sparsum._kernels.cuda.launch import THREADS, Launch

# Eight vectors are a whole cache line. More threads on one entry would only lengthen its reduction.
MOST_THREADS = 8
# Loads that a thread has under way at once, over all factors. More would cost registers, and so resident threads.
LOADS = 4


@triton.jit(do_not_specialize=["count", "vectors"])
def _dots(
    out: tl.tensor,
    sources: tl.tuple,
    indices: tl.tuple,
    row_strides: tl.tuple,
    head_strides: tl.tuple,
    column_strides: tl.tuple,
    count: tl.int64,
    heads: tl.tensor,
    vectors: tl.int64,
    DOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    dot = tl.program_id(0).to(tl.int64) * DOTS + tl.arange(0, DOTS)[:, None]
    entry, head, is_dot = dot // heads, dot % heads, dot < count
    total = tl.full((DOTS, COLUMNS), 0.0, tl.float32)
    if out.dtype.element_ty == tl.float64:
        total = total.to(tl.float64)
    strip = tl.full((), 0, tl.int64)
    while strip * COLUMNS < vectors * VECTOR:
        column = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        is_column = column < vectors * VECTOR
        term = product(
            sources,
            indices,
            row_strides,
            head_strides,
            column_strides,
            entry,
            is_dot,
            head,
            column,
            is_column,
            VECTOR,
            "mul",
        )
        total += tl.where(is_column, term, 0.0)
        strip += 1
    tl.store(out + dot, tl.sum(total, 1, keep_dims=True).to(out.dtype.element_ty), is_dot)


def bind_dots(shape: tuple[int, ...], factors: Sequence[Factor], heads: int, width: int) -> Bound:
    """The function of the factors' arrays. Its result has entries x heads elements, in `shape`."""
    count, dtype, device = math.prod(shape), factors[0][1].dtype, factors[0][1].device
    if count == 0 or width == 0:
        return lambda *_: arrays.zeros(dtype, *shape, device=device)
    strip, laid_out = lay_out(factors, width, MOST_THREADS)
    loads_for_one = power_of_two_from(len(factors)) * strip.columns // (strip.threads * strip.vector)
    each = THREADS // strip.threads * max(1, LOADS // loads_for_one)
    sizes = count, heads, width // strip.vector
    launch = Launch(_dots, -(-count // each), *laid_out, *sizes, each, strip.columns, strip.vector)

    def run(*sources: Tensor) -> Tensor:
        launch(out := arrays.empty(dtype, *shape, device=device), sources)
        return out

    return run
