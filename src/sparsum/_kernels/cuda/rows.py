"""out[r, h, c] = the sum, largest or least, over the entries of row r, of the factors' product at head h and column c.

SpMV, SpMM, segment reduction and einsum's sums are all this kernel, and the strategies are shapes of its tile.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsum._kernels import arrays
from sparsum._kernels.backend import Bound
from sparsum._kernels.cuda.factors import ACCUMULATORS, Factor, factor, lay_out, power_of_two_from, product
from sparsum._kernels.cuda.launch import THREADS, WARP, Launch
from sparsum._kernels.cuda.schedule import schedule_of

# Entries that a thread reads in one step. Their loads overlap, which hides the trip from index to dense row.
UNROLL = 4
# Fewer lanes than this would leave half of each 32-byte sector of indices unused.
FEWEST_LANES = 4
# The least is found as the largest of the negated terms.
SIGNS = {"sum": 0, "amax": 1, "amin": -1}


@triton.jit(do_not_specialize=["count", "programs", "vectors"])
def _reduce_rows(
    out: tl.tensor,
    partials: tl.tensor,
    sources: tl.tuple,
    starts: tl.tensor,
    stops: tl.tensor,
    targets: tl.tensor,
    order: tl.tensor,
    indices: tl.tuple,
    row_strides: tl.tuple,
    head_strides: tl.tuple,
    column_strides: tl.tuple,
    count: tl.int64,
    programs: tl.int32,
    heads: tl.tensor,
    vectors: tl.int64,
    SIGN: tl.constexpr,
    TEAMS: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    TIMES: tl.constexpr,
) -> None:
    # A team takes one head of one piece. The tile has a row for each of its lanes, which take neighbouring entries.
    first_team = (tl.program_id(0) % programs).to(tl.int64) * TEAMS
    column = (tl.program_id(0) // programs).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_column = column < vectors * VECTOR
    slot = tl.arange(0, TEAMS * LANES)[:, None]
    team, lane = first_team + slot // LANES, slot % LANES
    piece, head = team // heads, team % heads
    start = tl.load(starts + piece, piece < count, 0)
    if stops is None:
        length = tl.load(starts + piece + 1, piece < count, 0) - start
    else:
        length = tl.load(stops + piece, piece < count, 0) - start

    total = tl.full((TEAMS * LANES, COLUMNS), 0.0 if SIGN == 0 else float("-inf"), tl.float32)
    if out.dtype.element_ty == tl.float64:
        total = total.to(tl.float64)
    # Indices are computed afresh at each step. Were they carried round the loop, Triton would fix their layout and
    # pass them to the threads that need them through shared memory. Counting down cannot wrap.
    longest = tl.max(length)
    left = longest
    while left > 0:
        done = longest - left
        for step in tl.static_range(UNROLL):
            entry = start.to(tl.int64) + lane + done + step * LANES
            is_entry = length - done > lane + step * LANES
            if order is not None:
                entry = tl.load(order + entry, is_entry, 0).to(tl.int64)
            term = product(
                sources,
                indices,
                row_strides,
                head_strides,
                column_strides,
                entry,
                is_entry,
                head,
                column,
                is_column,
                VECTOR,
                TIMES,
            )
            if SIGN == 0:
                total += term
            else:
                term *= SIGN
                total = tl.where(is_entry & ((term > total) | (term != term)), term, total)
        left -= UNROLL * LANES

    by_lane = tl.reshape(total, (TEAMS, LANES, COLUMNS))
    if SIGN == 0:
        result = tl.sum(by_lane, 1)
    else:
        # A GPU's maximum passes over NaN.
        nan = tl.sum(tl.where(by_lane != by_lane, by_lane, 0.0), 1)
        result = tl.where(nan != nan, nan, tl.max(by_lane, 1) * SIGN)
        result = tl.where(tl.max(tl.reshape(length, (TEAMS, LANES, 1)), 1) > 0, result, 0.0)
    team = first_team + tl.arange(0, TEAMS)[:, None]
    target, head, is_piece = team // heads, team % heads, team // heads < count
    if targets is not None:
        target = tl.load(targets + target, is_piece, 0).to(tl.int64)
    if partials is not None:
        offset = ((-1 - target) * heads + head) * vectors * VECTOR + column
        tl.store(partials + offset, result, is_piece & (target < 0) & is_column)
    offset = (target * heads + head) * vectors * VECTOR + column
    tl.store(out + offset, result.to(out.dtype.element_ty), is_piece & (target >= 0) & is_column)


def lanes_for(terms: int, pieces: int, threads_in_lane: int) -> int:
    """Enough lanes to take a piece of the mean length in one step, within one warp."""
    wanted = max(FEWEST_LANES, power_of_two_from(terms // (pieces * UNROLL)))
    return max(1, min(wanted, WARP // power_of_two_from(threads_in_lane)))


def bind_rows(
    shape: tuple[int, ...],
    ptr: Tensor,
    order: Tensor | None,
    factors: Sequence[Factor],
    heads: int,
    width: int,
    reduce: str,
    times: str = "mul",
) -> Bound:
    """The function of the factors' arrays. Its result has rows x heads x width elements, in `shape`.

    Row r has the entries order[ptr[r]:ptr[r + 1]].
    """
    dtype, device = factors[0][1].dtype, ptr.device
    if 0 in shape or (schedule := schedule_of(ptr)).entries == 0:
        return lambda *_: arrays.zeros(dtype, *shape, device=device)
    strategy, wide, launches = schedule.strategy, ACCUMULATORS.get(dtype, torch.float32), []
    rounds = schedule.pieces if strategy == "even" else [(ptr, None, None, schedule.entries, 0)]
    for starts, stops, targets, terms, partial_rows in rounds:
        count = schedule.rows if targets is None else targets.numel()
        strip, laid_out = lay_out(factors, width, WARP)
        lanes = 1 if strategy == "lane" else lanes_for(terms, count, strip.threads * heads)
        teams = THREADS // (lanes * strip.threads)
        programs, strips = -(-count * heads // teams), -(-width // strip.columns)
        # Programs start in order, so one strip of the dense operand has the cache to itself.
        launch = Launch(
            _reduce_rows,
            programs * strips,
            *(starts, stops, targets, order, *laid_out),
            *(count, programs, heads, width // strip.vector),
            *(SIGNS[reduce], teams, lanes, UNROLL, strip.columns, strip.vector, times),
        )
        launches.append((launch, partial_rows))
        if partial_rows:
            order, factors = None, [factor(None, arrays.empty(wide, 0, heads, width, device=device), "rhc")]

    def run(*sources: Tensor | None) -> Tensor:
        out = arrays.empty(dtype, *shape, device=device)
        for launch, partial_rows in launches:
            partials = arrays.empty(wide, partial_rows * heads * width, device=device) if partial_rows else None
            launch(out, partials, sources)
            sources = (partials,)
        return out

    return run
