"""torch.linalg's solvers, on sparse operands."""

import torch
from torch import Tensor

from sparsum._ops.create.generate import eye
from sparsum._tensor import SparseTensor, implements
from sparsum.linalg import _checks as checks
from sparsum.linalg._direct import solve as direct


@implements(torch.linalg.solve)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    B = checks.dense_operand("solve", B)
    if not isinstance(A, SparseTensor):
        return torch.linalg.solve(A, B, left=left)  # type: ignore[no-any-return]
    if left:
        return direct.solve(A, B)
    return direct.solve_batch(checks.square_matrix("solve", A, batched=True), B, left)


@implements(torch.linalg.solve_triangular)
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    B = checks.dense_operand("solve_triangular", B)
    if not isinstance(input, SparseTensor):
        return torch.linalg.solve_triangular(input, B, upper=upper, left=left, unitriangular=unitriangular)  # type: ignore[no-any-return]
    A = checks.square_matrix("solve_triangular", input, batched=True)
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    if unitriangular:
        triangle = triangle + eye(A.shape[-1], dtype=A.dtype, device=A.device)
    assert isinstance(triangle, SparseTensor)
    return direct.solve_batch(triangle, B, left, is_triangular=True)
