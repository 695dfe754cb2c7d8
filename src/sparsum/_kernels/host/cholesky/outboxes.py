"""Private copies of the unknowns that a solve's job shares with the jobs above it, so that no two threads add to one.

The copies follow the n unknowns in one array. A job's parent collects them on the way up, and on the way down the job
fills them from its parent's.
"""

from typing import NamedTuple

import torch

from sparsum._kernels.cpu.runtime.compiler import Task
from sparsum._kernels.cpu.runtime.intrinsics import Pointer
from sparsum._kernels.cpu.runtime.launch import SERIAL, Kernel
from sparsum._kernels.host.cholesky.schedule import Jobs
from sparsum._kernels.host.cholesky.structure import Panels, offsets, rows_of, shape_of
from sparsum._kernels.host.cholesky.tree import integers


class Outboxes(NamedTuple):
    """`rows` are the panels' rows as their job knows them, and `home` is each copy as the job's parent knows it."""

    copies: int
    ptr: Pointer
    home: Pointer
    rows: Pointer
    child_ptr: Pointer
    children: Pointer


@Kernel
def _redirect(task: Task, n: int, panels: Panels, jobs: Jobs, boxes: Outboxes, alias: Pointer) -> int:
    for job in range(jobs.total):
        root = jobs.members[jobs.ptr[job + 1] - 1]
        height, width = shape_of(panels, root)
        shared = rows_of(panels, root)
        for i in range(width, height):
            boxes.home[boxes.ptr[job] + i - width] = shared[i]
            alias[shared[i]] = n + boxes.ptr[job] + i - width
        for member in range(jobs.ptr[job], jobs.ptr[job + 1]):
            for at in range(panels.row_ptr[jobs.members[member]], panels.row_ptr[jobs.members[member] + 1]):
                boxes.rows[at] = alias[panels.rows[at]]
        for child in range(boxes.child_ptr[job], boxes.child_ptr[job + 1]):
            for copy in range(boxes.ptr[boxes.children[child]], boxes.ptr[boxes.children[child] + 1]):
                boxes.home[copy] = alias[boxes.home[copy]]
        for i in range(width, height):
            alias[shared[i]] = shared[i]
    return 0


def plan_outboxes(n: int, panels: Panels, jobs: Jobs) -> Outboxes:
    roots = jobs.members[jobs.ptr[1:] - 1]
    ptr = offsets((panels.row_ptr.diff() - panels.first.diff())[roots])
    child_ptr, copies = offsets(jobs.parent.bincount(minlength=jobs.total)), int(ptr[-1])
    children = jobs.parent.argsort(stable=True)
    boxes = Outboxes(copies, ptr, integers(copies), integers(len(panels.rows)), child_ptr, children)
    _redirect(SERIAL, n, panels, jobs, boxes, torch.arange(n, dtype=torch.int32, device="cpu"))
    return boxes
