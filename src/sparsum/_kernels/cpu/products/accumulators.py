"""Two ways to collect the columns of one row of a sparse product, and to write them out in order.

A light row lists its columns as they first appear, and ranks the list with vector comparisons: quadratic, but with
no branch to mispredict. A heavy row sets bits in a bitmap, 64 columns at a time, from a copy of B packed the same
way; two summary levels above the bitmap let the reader skip its empty stretches.
"""

from sparsum._kernels.cpu.products.operators import Ring, nothing, plus, times
from sparsum._kernels.cpu.runtime.compiler import inline
from sparsum._kernels.cpu.runtime.intrinsics import (
    Lanes,
    Pointer,
    advance,
    count_bits,
    lane_count,
    lowest_bit,
    widen,
)
from sparsum._kernels.cpu.runtime.vectors import count_above, load, store, zero_vector

# Up to this many multiplications, ranking a row's columns costs less than walking a bitmap.
LIGHT_ROW = 192
# A light row's list of columns, or of their ranks, with room for a last vector to overhang.
LIST_SIZE = LIGHT_ROW + 64
# Most words hold fewer columns than this, so reading this many from each leaves no branch to mispredict.
BITS_AT_ONCE = 4


@inline
def list_columns(
    start: int,
    stop: int,
    idx: Pointer,
    seen: Pointer,
    stamp: int,
    listed: Pointer,
    count: int,
    scale: float,
    values: Pointer,
    sums: Pointer,
    ring: Ring,
) -> int:
    """Append one row of B's columns that do not yet bear this row's stamp, and add its values to any `sums`."""
    while start < stop:
        column = listed[count] = idx[start]
        count += seen[column] != stamp
        seen[column] = stamp
        if sums is not None:
            sums[column] = plus(ring, times(ring, scale, values[start]), sums[column])
        start += 1
    return count


@inline
def write_listed(
    listed: Pointer, count: int, sums: Pointer, idx: Pointer, values: Pointer, lanes: Lanes, ring: Ring
) -> None:
    ranks, start = advance(listed, LIST_SIZE), 0
    while start + lane_count(lanes) < count:
        low, high = load(listed, start, lanes), load(listed, start + lane_count(lanes), lanes)
        below_low = below_high = zero_vector(listed, lanes)
        for i in range(count):
            below_low, below_high = count_above(low, listed[i], below_low), count_above(high, listed[i], below_high)
        store(ranks, start, below_low)
        store(ranks, start + lane_count(lanes), below_high)
        start += 2 * lane_count(lanes)
    if start < count:
        columns, below, i = load(listed, start, lanes), zero_vector(listed, lanes), 0
        while i < count:
            below, i = count_above(columns, listed[i], below), i + 1
        store(ranks, start, below)
    while count:
        count -= 1
        column, rank = listed[count], ranks[count]
        idx[rank], values[rank], sums[column] = column, sums[column], nothing(ring, sums, None)


@inline
def mark_words(start: int, stop: int, words: Pointer, masks: Pointer, bitmap: Pointer, span: int, count: int) -> int:
    """Set one packed row's bits. The words that were empty until now are listed at bitmap[span:]."""
    while start < stop:
        word = words[start]
        before = bitmap[word]
        bitmap[word], bitmap[span + count] = before | masks[start], word
        start, count = start + 1, count + (before == 0)
    return count


@inline
def count_marked(bitmap: Pointer, span: int, count: int) -> int:
    columns = 0
    while count:
        count -= 1
        word = bitmap[span + count]
        columns, bitmap[word] = columns + count_bits(bitmap[word]), 0
    return columns


@inline
def write_marked(
    bitmap: Pointer, span: int, count: int, spare: Pointer, sums: Pointer, idx: Pointer, values: Pointer, ring: Ring
) -> int:
    """Returns the number of columns. They pass through `spare`, where a word's may overhang."""
    summary, top, block, at = advance(bitmap, 2 * span), advance(bitmap, 3 * span), span, 0
    for i in range(count):
        word = bitmap[span + i]
        summary[word >> 6] |= 1 << (word & 63)
        top[word >> 12] |= 1 << ((word >> 6) & 63)
        block = min(block, word >> 12)
    while count:
        groups, top[block] = top[block], 0
        while groups:
            group, groups = (block << 6) + lowest_bit(groups), groups & (groups - 1)
            present, summary[group] = summary[group], 0
            while present:
                word, present = (group << 6) + lowest_bit(present), present & (present - 1)
                bits, bitmap[word], count = bitmap[word], 0, count - 1
                end = at + count_bits(bits)
                while at < end:
                    for i in range(BITS_AT_ONCE):
                        spare[at + i], bits = (word << 6) + lowest_bit(bits), bits & (bits - 1)
                    at += BITS_AT_ONCE
                at = end
        block += 1
    for i in range(at):
        column = spare[i]
        idx[i], values[i], sums[column] = column, sums[column], nothing(ring, sums, None)
    return at


@inline
def add_row(scale: float, start: int, stop: int, idx: Pointer, values: Pointer, sums: Pointer, ring: Ring) -> None:
    while start < stop:
        sums[idx[start]] = plus(ring, times(ring, scale, values[start]), sums[idx[start]])
        start += 1


@inline
def add_rows(
    entry: int,
    stop: int,
    a_idx: Pointer,
    a_values: Pointer,
    ptr: Pointer,
    idx: Pointer,
    values: Pointer,
    sums: Pointer,
    ring: Ring,
) -> None:
    while entry < stop:
        k = a_idx[entry]
        add_row(a_values[entry], widen(ptr[k]), widen(ptr[k + 1]), idx, values, sums, ring)
        entry += 1


@inline
def write_shifted(count: int, shift: int, sums: Pointer, idx: Pointer, values: Pointer, ring: Ring) -> None:
    """Write a row whose columns are those of the row just written, plus `shift`."""
    i = 0
    while i < count:
        column = idx[i - count] + shift
        idx[i], values[i], sums[column], i = column, sums[column], nothing(ring, sums, None), i + 1
