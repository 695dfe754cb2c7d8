"""A panel's part in a solve with one right-hand side, four columns at a time. Its speed is that of streaming L.

In a last group of fewer columns, the last one stands in for the others.
"""

from sparsum._kernels.cpu.runtime.compiler import inline
from sparsum._kernels.cpu.runtime.intrinsics import Lanes, Pointer, advance, prefetch
from sparsum._kernels.cpu.runtime.vectors import lane, lane_sums, load, load_indexed, multiply_add, zero_vector
from sparsum._kernels.host.cholesky.product import rounded

# How many entries beyond the next four columns are fetched ahead. Short columns defeat the CPU's own prefetcher.
PREFETCH_ENTRIES = 256


@inline
def _four_columns(block: Pointer, height: int, j: int, size: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    a = advance(block, j * height)
    b, c = advance(a, min(1, size - 1) * height), advance(a, min(2, size - 1) * height)
    return a, b, c, advance(a, (size - 1) * height)


@inline
def _fetch_sixteen(ahead: Pointer, at: int, four: Lanes) -> None:
    prefetch(ahead, at, four)
    prefetch(ahead, at + 8, four)


@inline
def forward_one(block: Pointer, height: int, width: int, rows: Pointer, x: Pointer, four: Lanes) -> None:
    own, one, j = advance(x, rows[0]), rounded(x, 1.0), 0
    while j < width:
        size = min(4, width - j)
        a, b, c, d = _four_columns(block, height, j, size)
        ahead = advance(a, size * height + PREFETCH_ENTRIES - 4 * j)
        _fetch_sixteen(ahead, 4 * j, four)
        q = r = s = rounded(x, 0.0)
        # A reciprocal does not wait for the unknown before, as a quotient would.
        own[j] = p = own[j] * (one / a[j])
        if size > 1:
            own[j + 1] = q = (own[j + 1] - a[j + 1] * p) * (one / b[j + 1])
            if size > 2:
                own[j + 2] = r = (own[j + 2] - a[j + 2] * p - b[j + 2] * q) * (one / c[j + 2])
                if size > 3:
                    own[j + 3] = s = (own[j + 3] - a[j + 3] * p - b[j + 3] * q - c[j + 3] * r) * (one / d[j + 3])
        i = j = j + size
        while i + 4 <= height:
            _fetch_sixteen(ahead, 4 * i, four)
            total = multiply_add(q, load(b, i, four), multiply_add(p, load(a, i, four), zero_vector(x, four)))
            total = multiply_add(s, load(d, i, four), multiply_add(r, load(c, i, four), total))
            for k in range(4):
                x[rows[i + k]] -= lane(total, k)
            i += 4
        for last in range(i, i + ((height - i) & 3)):
            x[rows[last]] -= (a[last] * p + b[last] * q) + (c[last] * r + d[last] * s)


@inline
def backward_one(block: Pointer, height: int, width: int, rows: Pointer, x: Pointer, four: Lanes) -> None:
    own, one, j = advance(x, rows[0]), rounded(x, 1.0), (width - 1) & -4
    while j >= 0:
        size = min(4, width - j)
        a, b, c, d = _four_columns(block, height, j, size)
        ahead = advance(a, -4 * height - PREFETCH_ENTRIES)
        _fetch_sixteen(ahead, 4 * j, four)
        # From the bottom up, so that the unknowns that were found last are needed last.
        sum_a = sum_b = sum_c = sum_d = zero_vector(x, four)
        i = height - 4
        while i >= j + size:
            _fetch_sixteen(ahead, 4 * i, four)
            known = load_indexed(x, rows, i, four)
            sum_a, sum_b = multiply_add(known, load(a, i, four), sum_a), multiply_add(known, load(b, i, four), sum_b)
            sum_c, sum_d = multiply_add(known, load(c, i, four), sum_c), multiply_add(known, load(d, i, four), sum_d)
            i -= 4
        sums = lane_sums(sum_a, sum_b, sum_c, sum_d)
        p, q, r, s = lane(sums, 0), lane(sums, 1), lane(sums, 2), lane(sums, 3)
        for last in range(j + size, j + size + ((height - j - size) & 3)):
            value = x[rows[last]]
            p, q, r, s = p + a[last] * value, q + b[last] * value, r + c[last] * value, s + d[last] * value
        if size > 1:
            if size > 2:
                if size > 3:
                    own[j + 3] = s = (own[j + 3] - s) * (one / d[j + 3])
                    p, q, r = p + a[j + 3] * s, q + b[j + 3] * s, r + c[j + 3] * s
                own[j + 2] = r = (own[j + 2] - r) * (one / c[j + 2])
                p, q = p + a[j + 2] * r, q + b[j + 2] * r
            own[j + 1] = q = (own[j + 1] - q) * (one / b[j + 1])
            p += a[j + 1] * q
        own[j] = (own[j] - p) * (one / a[j])
        j -= 4
