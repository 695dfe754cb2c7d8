"""torch.linalg's shapes: batches of matrices and of right-hand sides, and solves from the right."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsum._ops.product.matmul import block_diagonal
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, values_of
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import System
from sparsum.linalg._direct.structure import shared_by_members

# With fewer entries, Python's steps for each matrix cost more than analysing them all as the blocks of one.
FEWEST_TO_SHARE = 2000


def members(batch: SparseTensor) -> list[tuple[Pattern, Tensor]]:
    """Each matrix's pattern and values, in row-major order."""
    if pattern := shared_by_members(batch._pattern):
        return [(pattern, values) for values in values_of(batch).reshape(-1, pattern.nnz).unbind()]
    matrices = batch.flatten(0, -3).unbind()
    return [(matrix._pattern, values_of(matrix)) for matrix in matrices]  # type: ignore[attr-defined, arg-type]


def check_sides(A: SparseTensor, b: Tensor, left: bool) -> None:
    checks.check_like(A, b, "b")
    size = A.shape[-1]
    if b.dim() < 2 or b.shape[-2 if left else -1] != size:
        raise RuntimeError(
            f"the right-hand side must have {size} {'rows' if left else 'columns'} to match A, "
            f"but has the shape {tuple(b.shape)}"
        )


def solve_batch(A: SparseTensor, b: Tensor, left: bool, system_of: Callable[[Pattern], System]) -> Tensor:
    """A X = B, or X A = B, with torch's broadcasting."""
    check_sides(A, b, left)
    b, flip, count = b if left else b.mT, int(not left), math.prod(A.shape[:-2])
    if A.dim() == 2:
        columns = b.movedim(-2, 0)
        x = system_of(A._pattern).solve(flip, values_of(A), columns.flatten(1)).reshape(columns.shape).movedim(0, -2)
        return x if left else x.mT
    batch = torch.broadcast_shapes(A.shape[:-2], b.shape[:-2])
    b = b.expand(*batch, -1, -1)
    if b.numel() and A._pattern.nnz >= FEWEST_TO_SHARE * count and shared_by_members(A._pattern):
        systems = [(system_of(pattern), values) for pattern, values in members(A)]
        owners = torch.arange(count, device="cpu").view(A.shape[:-2]).expand(batch).flatten().tolist()
        sides = zip((systems[owner] for owner in owners), b.flatten(0, -3).unbind(), strict=True)
        x = torch.stack([system.solve(flip, values, side) for (system, values), side in sides])
    else:
        blocks = A.expand(*batch, -1, -1).flatten(0, -3)
        assert isinstance(blocks, SparseTensor)
        whole = block_diagonal(blocks)
        x = system_of(whole._pattern).solve(flip, values_of(whole), b.flatten(0, -2))
    return x.reshape(b.shape) if left else x.reshape(b.shape).mT
