"""eigsh and its derivatives.

For an eigenpair A v = w M v with v^H M v = 1, and gradients g of w and h of v:

    (A - w M) z = h - M v (v^H h),  v^H M z = 0,        u = g v - z
    grad A = u v^H,     grad M = -(w u + Re(v^H h) v / 2) v^H,     both made Hermitian, on their patterns.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._autograd.products import sddmm
from sparsum._ops.create.generate import diags, eye
from sparsum._pattern import Pattern
from sparsum._tensor import eager_only, values_of, wrap
from sparsum.linalg import _checks as checks
from sparsum.linalg._arpack import MERITS, Pencil, typical
from sparsum.linalg._direct import as_scipy, solve
from sparsum.linalg._layout import noise

# Relative to a row's largest entry. It lets through rounding in single precision, and gradcheck's steps.
MOST_ASYMMETRY = 1e-4


def _hermitian_part(pattern: Pattern, values: Tensor, name: str) -> Any:
    if not values.isfinite().all():
        raise checks.not_finite(name)
    matrix = as_scipy(pattern, values.to(torch.promote_types(values.dtype, torch.float64)))
    mirror = matrix.conj().T
    gaps, sizes = abs(matrix - mirror).tocoo(), abs(matrix).maximum(abs(mirror)).max(axis=0).toarray().ravel()
    # Row by row, so that one huge entry excuses no others. A row that is all rounding is judged as a typical one.
    sizes = np.maximum(sizes, typical(sizes))
    if gap := gaps.data[gaps.data > MOST_ASYMMETRY * np.maximum(sizes[gaps.row], sizes[gaps.col])].max(initial=0):
        raise checks.LinAlgError(
            f"eigsh needs a symmetric or Hermitian {name}, but it differs from {name}.mH by up to {gap:.1e}: "
            f"pass ({name} + {name}.mH) / 2"
        )
    return ((matrix + mirror) / 2).tocsc()


def _hermitian_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    return sddmm(pattern, (), torch.cat([left, right], 1), torch.cat([right, left], 1).conj()) / 2


def _response(A: Tensor, M: Tensor, value: Tensor, vector: Tensor, gradient: Tensor) -> Tensor:
    """z, by Nelson's method: fixing the unknown where v is largest makes the singular system regular."""
    pinned = torch.zeros_like(vector)
    pinned[vector.abs().argmax()] = 1
    free, weighted, shifted = 1 - pinned, M @ vector, A - value * M
    matrix = (shifted + shifted.mH) * (free[:, None] / 2) * free + diags(pinned)
    try:
        z = solve(matrix, free * (gradient - weighted * torch.vdot(vector, gradient)))
    except checks.LinAlgError as error:
        raise checks.LinAlgError(
            f"the eigenvalue {value.item():.6g} is repeated, so its eigenvector has no gradient: "
            "detach the vectors, or use only those of simple eigenvalues"
        ) from error
    return z - vector * torch.vdot(weighted, z)


class _Eigenpairs(Function):
    @staticmethod
    def forward(
        of_a: Tensor, of_m: Tensor | None, patterns: list[Pattern], count: int, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        A = _hermitian_part(patterns[0], of_a, "A")
        M = None if of_m is None else _hermitian_part(patterns[1], of_m, "M")
        values, vectors = Pencil(A, M, **options).eigenpairs(count)
        return torch.tensor(values).to(of_a.real), torch.tensor(vectors).to(of_a).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.patterns = inputs[2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:2], *output)

    @staticmethod
    @eager_only
    def backward(ctx: Any, g: Tensor | None, h: Tensor | None) -> tuple[Tensor | None, ...]:
        (of_a, of_m, w, v), patterns = ctx.saved_tensors, ctx.patterns
        u, stretch = torch.zeros_like(v) if g is None else g * v, 0
        if h is not None:
            A = wrap(patterns[0], of_a)
            M = eye(len(v), dtype=v.dtype, device=v.device) if of_m is None else wrap(patterns[1], of_m)
            # A zero gradient needs no solve, unless it is itself being differentiated.
            pairs = zip(w, v.T, h.T, strict=True)
            z = [_response(A, M, *pair) if pair[2].requires_grad or pair[2].any() else pair[2] for pair in pairs]
            u, stretch = u - torch.stack(z, 1), (v.conj() * h).sum(0).real / 2
        return (
            _hermitian_outer(patterns[0], u, v) if ctx.needs_input_grad[0] else None,
            _hermitian_outer(patterns[1], -(w * u + stretch * v), v) if ctx.needs_input_grad[1] else None,
            None,
            None,
            None,
        )


@eager_only
def eigsh(
    A: Tensor,
    k: int = 6,
    *,
    M: Tensor | None = None,
    sigma: float | None = None,
    which: Literal["LM", "SM", "LA", "SA"] = "LM",
    maxiter: int | None = None,
) -> tuple[Tensor, Tensor]:
    """k eigenvalues of `A @ v == w * (M @ v)` in rising order, and their M-orthonormal vectors as columns.

    Both are differentiable in A and M. Raises torch.linalg.LinAlgError if ARPACK does not converge.

    Args:
        A: A sparse symmetric or Hermitian matrix.
        M: A sparse positive definite matrix. By default, the identity.
        sigma: Find the eigenvalues nearest to this, by factoring `A - sigma * M`.
        which: Largest or smallest, in magnitude or algebraically. With sigma it refers to `1 / (w - sigma)`.
        maxiter: The most restarts of ARPACK: 10 n by default.
    """
    A, k = checks.square_matrix("eigsh", A), checks.checked_count(k, "k")
    patterns, of_m = [A._pattern], None
    if M is not None:
        M = checks.square_matrix("eigsh", M, "M")
        if M.shape != A.shape:
            raise RuntimeError(f"M must have A's shape {tuple(A.shape)}, not {tuple(M.shape)}")
        checks.check_like(A, M, "M")
        patterns, of_m = [*patterns, M._pattern], values_of(M)
    if k > A.shape[0]:
        raise ValueError(f"k is {k}, but A has only {A.shape[0]} eigenvalues")
    if which not in MERITS:
        raise ValueError(f"which must be one of {', '.join(map(repr, MERITS))}, not {which!r}")
    if sigma is not None and not math.isfinite(sigma := float(sigma)):
        raise ValueError(f"sigma must be finite, not {sigma}")
    maxiter = None if maxiter is None else checks.checked_count(maxiter, "maxiter")
    options = {"sigma": sigma, "which": which, "maxiter": maxiter}
    values, vectors = _Eigenpairs.apply(values_of(A), of_m, patterns, k, options)  # type: ignore[no-untyped-call]
    # Each vector's sign, or phase, is set against a fixed direction, so that it moves smoothly with the matrix.
    phases = (noise(len(vectors), 0).to(vectors)[:, None] * vectors).sum(0)
    return values, vectors * torch.where(phases == 0, 1, phases).sgn().conj()
