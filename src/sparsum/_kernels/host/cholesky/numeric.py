"""The numeric factorisation: its jobs in order, small panels by the launch and large ones singly."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.memory import empty
from sparsum._kernels.cpu.runtime.scratch import Scratch, Words
from sparsum._kernels.host.cholesky.large_panels import factor_large_panel
from sparsum._kernels.host.cholesky.product import OVERRUN
from sparsum._kernels.host.cholesky.schedule import YIELD, Board, crew
from sparsum._kernels.host.cholesky.small_panels import FACTORED, Work, factor_jobs
from sparsum._kernels.host.cholesky.symbolic import LAUNCH_FLOPS, Symbolic


class NotDefiniteError(ArithmeticError):
    """The pivot of `row`, in the matrix's own numbering, is not a positive number."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"the matrix is not positive definite: the pivot of row {self.row} is not a positive number"


def factor_values(symbolic: Symbolic, values: Tensor, progress: Callable[[float], object] | None) -> Tensor:
    """The panels of L, for real contiguous values."""
    factor, workers = empty(values.dtype, symbolic.stored + OVERRUN), symbolic.workers()
    factor[symbolic.stored :].zero_()
    done, maps_size = empty(torch.int64, len(symbolic.panels.first)).zero_(), symbolic.n + len(symbolic.ramp)
    pattern, jobs = (symbolic.n, symbolic.panels, symbolic.updates, symbolic.entries), symbolic.jobs
    job, before, barriers = 0, symbolic.work_before, [*symbolic.large_jobs, jobs.total]
    while job < jobs.total:
        scratch = Scratch()  # Anew, since `progress` may run kernels of its own.
        maps, bench = scratch.empty(torch.int32, workers * maps_size), symbolic.bench(scratch, values.dtype, workers)
        work = Work(*pattern, values, factor, maps, maps_size, Board(Words([job]), done, YIELD))
        stop = min(bisect_left(before, before[job] + LAUNCH_FLOPS), barriers[bisect_left(barriers, job)])
        if stop > job:
            has_failed = factor_jobs(crew(workers), work, jobs, stop, bench) > 0
        else:
            panel, stop = int(jobs.members[jobs.ptr[job]]), job + 1
            done[panel] = outcome = factor_large_panel(work, panel, workers, bench)
            has_failed = outcome != FACTORED
        if has_failed:
            raise NotDefiniteError(int(symbolic.graph.order[int(done.min()) + symbolic.n]))
        job = stop
        if progress is not None:
            progress(before[job] / before[-1])
    return factor
