"""The user's M as an operator on a rank's own rows, for the system and for its transpose."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import wrap
from sparsum.linalg._approximate_inverse import ApproximateInverse
from sparsum.linalg._checks import LinAlgError, is_distributed
from sparsum.linalg._incomplete import ilu
from sparsum.linalg._layout import Layout, Operator
from sparsum.linalg._multigrid.amg import amg

NAMES = ("jacobi", "amg", "ilu")


def as_callable(M: Any, shape: torch.Size) -> Callable[[Any], Any] | None:
    """None for no preconditioner, and for one that is named."""
    if M is None or (isinstance(M, str) and M in NAMES):
        return None
    M = asarray(M) if is_foreign_sparse(M) else M
    if isinstance(M, Tensor) or is_distributed(M):
        if M.shape != shape:
            raise RuntimeError(f"a matrix M must have A's shape {tuple(shape)}, not {tuple(M.shape)}")
        return functools.partial(operator.matmul, M)
    if not callable(M):
        kind = ValueError if isinstance(M, str) else TypeError
        raise kind(
            'M must be "jacobi", "amg", "ilu", a matrix near the inverse of A, or a function that applies one, '
            f"not {M!r}"
        )
    return M  # type: ignore[no-any-return]


def jacobi(layout: Layout, values: Tensor) -> Operator:
    inverse = layout.diagonal(values).reciprocal()
    if layout.over_ranks((~inverse.isfinite()).sum()):
        raise LinAlgError('M="jacobi" divides by the diagonal, which holds a zero: use another M, or none')
    return lambda b: b * (inverse if b.dim() == 1 else inverse[:, None])


def named(name: str, layout: Layout, values: Tensor) -> tuple[Operator, Operator]:
    """For the layout's matrix and for its transpose. Both take [n] or [n, k], in double precision too."""
    if name == "jacobi":
        return (jacobi(layout, values),) * 2
    matrix = wrap(layout.pattern, values)
    inverse: ApproximateInverse
    if layout.is_split:
        from sparsum.linalg._split_preconditioners import of_block

        inverse = of_block(name, layout.where.partition, matrix)
    else:
        inverse = amg(matrix) if name == "amg" else ilu(matrix)
    return inverse._apply, lambda b: inverse._apply(b.conj_physical(), is_adjoint=True).conj_physical()


def transposed(apply: Operator, like: Tensor) -> Operator:
    """The transpose of a linear function, from autograd. One that autograd cannot follow stands in for its own."""
    with torch.enable_grad():
        origin = torch.zeros_like(like, requires_grad=True)
        try:
            image = apply(origin.clone())
        except RuntimeError:  # As from .numpy(). Any other fault is raised again when the solver calls it.
            image = like
    if not image.requires_grad:
        return lambda vector: apply(vector.conj_physical()).conj()
    return lambda vector: torch.autograd.grad(image, origin, vector.conj(), retain_graph=True)[0].conj()
