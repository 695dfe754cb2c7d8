"""A panel of a large supernode, which all threads work on together, mostly in torch's BLAS."""

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer, advance
from sparsum._kernels.cpu.runtime.launch import Kernel, share, split
from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.host.cholesky.product import Bench, own_bench
from sparsum._kernels.host.cholesky.schedule import crew
from sparsum._kernels.host.cholesky.small_panels import FACTORED, Work, subtract_update
from sparsum._kernels.host.cholesky.structure import count_below, rows_of, shape_of

# An update of this many multiplications repays the calls from Python that hand it to BLAS.
BLAS_PRODUCT = 1 << 24
# Shares of a panel's rows for each thread. The first rows receive the most updates.
SHARES_PER_WORKER = 4


@Kernel
def _subtract_small(task: Task, work: Work, panel: int, triples: Pointer, count: int, benches: Bench) -> int:
    height, rows = shape_of(work.panels, panel)[0], rows_of(work.panels, panel)
    bench, local = own_bench(benches, task.worker), advance(work.maps, task.worker * work.maps_size)
    first, last = share(task, height)
    for i in range(height):
        local[rows[i]] = i
    for update in range(count if first < last else 0):
        triple = advance(triples, 3 * update)
        size, theirs = shape_of(work.panels, triple[0])[0], rows_of(work.panels, triple[0])
        low, high = count_below(theirs, size, rows[first]), count_below(theirs, size, rows[last - 1] + 1)
        if low < high:
            subtract_update(work, panel, triple, low, high, local, bench)
    return 0


@Kernel
def _scatter(task: Task, block: Pointer, height: int, places: Pointer, product: Pointer, m: int, n: int) -> int:
    first, last = share(task, n)
    for j in range(first, last):
        for i in range(j, m):
            block[places[j] * height + places[i]] -= product[j * m + i]
    return 0


def _view(work: Work, panel: int) -> tuple[Tensor, Tensor]:
    """A panel's transpose, and its rows."""
    (start, stop), (low, high) = (
        ptr[panel : panel + 2].tolist() for ptr in (work.panels.value_ptr, work.panels.row_ptr)
    )
    return work.factor[start:stop].view(-1, high - low), work.panels.rows[low:high]


def _subtract_large(work: Work, panel: int, triples: list[list[int]]) -> None:
    block, rows = _view(work, panel)
    memory = empty(block.dtype, block.numel())
    for source, start, stop in triples:
        theirs, their_rows = _view(work, source)
        left, right, m, n = theirs[:, start:stop].T, theirs[:, start:], len(their_rows) - start, stop - start
        if m == len(rows):
            block.addmm_(left, right, alpha=-1)
        else:
            product = torch.mm(left, right, out=memory[: m * n].view(n, m))
            _scatter(split(m * n), block, len(rows), torch.searchsorted(rows, their_rows[start:]), product, m, n)


def factor_large_panel(work: Work, panel: int, workers: int, bench: Bench) -> int:
    """Factor a panel whose sources are all finished, and return what it should publish."""
    block, rows = _view(work, panel)
    own = slice(*work.entries.ptr[panel : panel + 2].tolist())
    block.zero_().view(-1)[work.entries.place[own]] = work.values[work.entries.source[own]]

    triples = work.updates.triples.view(-1, 3)[slice(*work.updates.ptr[panel : panel + 2].tolist())]
    source, start, stop = triples.long().T
    heights, widths = (ptr[source + 1] - ptr[source] for ptr in (work.panels.row_ptr, work.panels.first))
    is_large = (heights - start) * (stop - start) * widths >= BLAS_PRODUCT
    small = triples[~is_large]
    _subtract_small(crew(workers, SHARES_PER_WORKER), work, panel, small, len(small), bench)
    _subtract_large(work, panel, triples[is_large].tolist())

    width = len(block)
    corner, status = torch.linalg.cholesky_ex(block[:, :width].T)
    # Not every LAPACK stops at a pivot that is NaN or infinite.
    good = min(int(corner.diagonal().isfinite().cumprod(0).sum()), int(status) - 1 if status else width)
    if good < width:
        return int(rows[good]) - work.n
    block[:, :width] = corner.T
    block[:, width:] = torch.linalg.solve_triangular(corner.T, block[:, width:].T, upper=True, left=False).T
    return FACTORED
