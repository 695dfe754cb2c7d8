"""torch.linalg's solvers and determinants, on sparse operands."""

import torch
from torch import Tensor

from sparsum._tensor import SparseTensor, implements, values_of
from sparsum.linalg import _checks as checks
from sparsum.linalg._direct import determinant, triangular
from sparsum.linalg._direct import solve as direct
from sparsum.linalg._direct.batches import members
from sparsum.linalg._direct.factoring import Factoring


@implements(torch.linalg.solve)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    B = checks.dense_operand("solve", B)
    if not isinstance(A, SparseTensor):
        return torch.linalg.solve(A, B, left=left)  # type: ignore[no-any-return]
    if left:
        return direct.solve(A, B)
    return direct.solve_from(checks.square_matrix("solve", A, batched=True), B, left)


@implements(torch.linalg.solve_triangular)
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    B = checks.dense_operand("solve_triangular", B)
    if not isinstance(input, SparseTensor):
        return torch.linalg.solve_triangular(input, B, upper=upper, left=left, unitriangular=unitriangular)  # type: ignore[no-any-return]
    A = checks.square_matrix("solve_triangular", input, batched=True)
    return triangular.solve_triangular(A, B, upper, left, unitriangular)


def _slogdet(function: str, matrix: Tensor) -> tuple[Tensor, Tensor]:
    A = checks.square_matrix(function, matrix, batched=True)
    matrices = [(A._pattern, values_of(A))] if A.dim() == 2 else members(A)
    if not matrices:
        nothing = values_of(A).reshape(A.shape[:-2])
        return nothing.clone(), nothing.real.clone()
    parts = [determinant.slogdet(Factoring(pattern, check_condition=False), values) for pattern, values in matrices]
    signs, logarithms = (torch.stack(each).view(A.shape[:-2]) for each in zip(*parts, strict=True))
    return signs, logarithms


@implements(torch.linalg.slogdet)
def linalg_slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    return torch.return_types.linalg_slogdet(_slogdet("slogdet", A))  # type: ignore[attr-defined, no-any-return]


@implements(torch.slogdet, Tensor.slogdet)
def slogdet(input: Tensor) -> tuple[Tensor, Tensor]:
    return torch.return_types.slogdet(_slogdet("slogdet", input))


@implements(torch.logdet, Tensor.logdet)
def logdet(input: Tensor) -> Tensor:
    return determinant.logdet(*_slogdet("logdet", input))
