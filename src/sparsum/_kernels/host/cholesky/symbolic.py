"""The analysis: all that a factorisation and its solves can know from the pattern alone."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.cpu.runtime.launch import Width
from sparsum._kernels.cpu.runtime.scratch import Scratch
from sparsum._kernels.host.cholesky.complex_pairs import paired_pattern
from sparsum._kernels.host.cholesky.outboxes import Outboxes, plan_outboxes
from sparsum._kernels.host.cholesky.product import LEAST_SIDE, OVERRUN, Bench, packing_size, register_lanes
from sparsum._kernels.host.cholesky.schedule import Jobs, cut_into_jobs, longest_chains
from sparsum._kernels.host.cholesky.structure import (
    Entries,
    Panels,
    Updates,
    lay_out,
    list_updates,
    panel_of_columns,
    place_entries,
)
from sparsum._kernels.host.cholesky.supernodes import PANEL_WIDTH, find_panels
from sparsum._kernels.host.cholesky.tree import Graph, elimination_tree, renumbered

# What starting a panel or an update, and clearing and scaling an entry, cost in the time of a tile's flops.
FLOPS_PER_START, FLOPS_PER_ENTRY = 2000, 40
# A job of the factorisation takes from about 20 microseconds to 10 milliseconds.
JOB_FLOPS = (1 << 19, 1 << 28)
# Above a chain with one part in this many of all the work, threads can only overlap on successive panels. So there
# each panel that repays handing over is a job.
CHAIN_PARTS, HANDOVER_FLOPS = 32, 1 << 17
# A launch ends after about this many flops, so that Ctrl-C is heard.
LAUNCH_FLOPS = 1 << 33
# What starting a panel costs a solve in the time of streaming an entry, and the range of a job's entries.
ENTRIES_PER_START = 40
JOB_ENTRIES = (1 << 13, 1 << 62)
# Rows are numbered in 32 bits, with room for the outboxes.
MOST_ROWS = 1 << 30


@dataclass(frozen=True, eq=False)
class Symbolic:
    """`factor_entries` and `flops` are L's own. `stored` includes the zeros that its panels hold."""

    n: int
    factor_entries: int
    flops: int
    stored: int
    widest: int
    graph: Graph
    panels: Panels
    updates: Updates
    entries: Entries
    jobs: Jobs
    # The work of all jobs before each one, and of all.
    work_before: list[int]
    # The jobs that are one panel of a large supernode, in order.
    large_jobs: list[int]
    solve_jobs: Jobs
    outboxes: Outboxes
    # 0, 1, 2... to beyond the tallest panel's height.
    ramp: Tensor

    @cached_property
    def nbytes(self) -> int:
        def size(part: Any) -> int:
            return sum(map(size, part)) if isinstance(part, tuple) else part.nbytes if isinstance(part, Tensor) else 0

        return sum(size(getattr(self, field.name)) for field in fields(self))

    @cached_property
    def paired(self) -> "Symbolic":
        """The analysis of the real matrix that stands for a complex one."""
        return analyse(*paired_pattern(self.graph))

    @cached_property
    def diagonal_places(self) -> Tensor:
        """Where the factor holds each row's pivot."""
        panels, rank = self.panels, self.graph.rank
        panel = panel_of_columns(panels.first).index_select(0, rank)
        starts, firsts, heights = (
            x.index_select(0, panel) for x in (panels.value_ptr, panels.first, panels.row_ptr.diff())
        )
        return torch.addcmul(starts, rank - firsts, heights + 1)

    def workers(self) -> int:
        return max(1, min(torch.get_num_threads(), self.jobs.total // 2))

    def peak_bytes(self, dtype: torch.dtype) -> int:
        """The factor and the workspace that making it takes."""
        tallest = len(self.ramp)
        if dtype.is_complex:
            # An estimate, since the pairs' own analysis may be more than memory holds.
            return 4 * (self.peak_bytes(dtype.to_real()) + self.nbytes) + 2 * len(self.graph.idx) * dtype.itemsize
        each = packing_size(self.widest) * dtype.itemsize + 4 * (self.n + tallest)
        shared = self.stored + OVERRUN + bool(self.large_jobs) * tallest * self.widest
        return shared * dtype.itemsize + 8 * len(self.panels.first) + self.workers() * each

    def bench(self, scratch: Scratch, dtype: torch.dtype, workers: int) -> Bench:
        size = packing_size(self.widest)
        return Bench(scratch.empty(dtype, workers * size), size, self.ramp, register_lanes(dtype), Width(4))


def analyse(ptr: Tensor, idx: Tensor, order: Tensor | None = None) -> Symbolic:
    """Analyse a symmetric CSR pattern with both its triangles. `order[k]` is the row to eliminate k-th."""
    if (n := len(ptr) - 1) > MOST_ROWS:
        raise ValueError(f"a Cholesky factor has at most {MOST_ROWS:,} rows, not {n:,}: use an iterative solver")
    if order is None:
        from sparsum._kernels.host.ordering import fill_reducing_order

        order = fill_reducing_order(ptr, idx)
    graph = Graph(n, ptr.to(torch.int64).contiguous(), idx.to(torch.int32).contiguous(), None, None)
    graph = renumbered(graph, order.to(torch.int32, copy=True).contiguous())
    tree = elimination_tree(graph)
    order, first, column_above = find_panels(graph, tree)
    graph, widths = renumbered(graph, order), first.diff()
    panel_of = panel_of_columns(first)
    parent = panel_of[column_above]
    panels = lay_out(graph, first, panel_of, parent)
    entries = place_entries(graph, panels)
    updates, work = list_updates(panels, panel_of)

    sizes = panels.value_ptr.diff()
    work += sizes * (widths + FLOPS_PER_ENTRY) + FLOPS_PER_START * (1 + updates.ptr.diff())
    large = (widths > PANEL_WIDTH).nonzero()[:, 0]
    ends = (work >= HANDOVER_FLOPS) & (longest_chains(parent, work) >= work.sum() // CHAIN_PARTS)
    jobs, job_of = cut_into_jobs(parent, work, *JOB_FLOPS, ends, alone=large if len(large) else None)
    solve_jobs, _ = cut_into_jobs(parent, sizes + ENTRIES_PER_START, *JOB_ENTRIES)
    return Symbolic(
        n=n,
        factor_entries=int(tree.count.sum()),
        flops=int(tree.count.double().square().sum()),
        stored=int(panels.value_ptr[-1]),
        widest=int(widths.max()) if n else 0,
        graph=graph,
        panels=panels,
        updates=updates,
        entries=entries,
        jobs=jobs,
        work_before=[0, *work[jobs.members].cumsum(0)[jobs.ptr[1:] - 1].tolist()],
        large_jobs=sorted(job_of[large].tolist()),
        solve_jobs=solve_jobs,
        outboxes=plan_outboxes(n, panels, solve_jobs),
        ramp=torch.arange(LEAST_SIDE + (int(panels.row_ptr.diff().max()) if n else 0), dtype=torch.int32, device="cpu"),
    )
