"""eigsh and its derivatives.

For eigenpairs A V = M V diag(w) with V^H M V = I, and gradients g of w and h of V, each column of Z solves

    (A - w M) z = h - M V (V^H h),  V^H M z = 0.

With X = V^H h, and G from clusters.py for what happens within V's span:

    grad A = (V G - Z) V^H,     grad M = -(V (G diag(w) + X / 2) - Z diag(w)) V^H,     Hermitian, on their patterns.
"""

import functools
import math
from collections.abc import Callable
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
from sparsum.linalg._direct.solve import as_scipy, solve
from sparsum.linalg._eigen.clusters import PARTING, Clusters, check_copies, rotation
from sparsum.linalg._eigen.pencil import couplings, typical
from sparsum.linalg._eigen.search import MERITS, Spectrum, Wanted, eigenpairs
from sparsum.linalg._layout import in_double, noise

# Relative to a row's largest entry. It lets through rounding in single precision, and gradcheck's steps.
MOST_ASYMMETRY = 1e-4


def _hermitian_part(pattern: Pattern, values: Tensor, name: str) -> Any:
    if not values.isfinite().all():
        raise checks.not_finite(name)
    matrix = as_scipy(pattern, in_double(values))
    mirror = matrix.conj().T
    gaps, sizes = abs(matrix - mirror).tocoo(), abs(matrix).maximum(abs(mirror)).max(axis=0).toarray().ravel()
    # Row by row, so that one huge entry excuses no others. A row that is all rounding is judged as a typical one.
    sizes = np.maximum(sizes, min(typical(sizes), typical(couplings(matrix))))
    if gap := gaps.data[gaps.data > MOST_ASYMMETRY * np.maximum(sizes[gaps.row], sizes[gaps.col])].max(initial=0):
        raise checks.LinAlgError(
            f"eigsh needs a symmetric or Hermitian {name}, but it differs from {name}.mH by up to {gap:.1e}: "
            f"pass ({name} + {name}.mH) / 2"
        )
    return (matrix / 2 + mirror / 2).tocsc()


def _hermitian_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    return sddmm(pattern, (), torch.cat([left, right], 1), torch.cat([right, left], 1).conj()) / 2


def _response(A: Tensor, M: Tensor, value: Tensor, cluster: Tensor, reach: float, load: Tensor) -> Tensor:
    """z, for a load that is orthogonal to the cluster's vectors. A - w M is singular along those.

    A dense border of them would fill the factors. So springs hold the unknowns that they move most, and a small
    system takes the springs' forces out again.
    """
    count, anchors, rest = cluster.shape[1], torch.zeros_like(cluster), cluster.detach()
    for j in range(count):  # Gaussian elimination picks rows that are independent.
        row = int(rest[:, j].abs().argmax())
        anchors[row, j], rest = 1, rest - rest[:, j, None] * (rest[row] / rest[row, j])
    stiffness = (A.diagonal().abs() + reach * M.diagonal().abs()).detach().to(A.dtype) @ anchors
    shifted, border = A - value * M, torch.cat([M @ cluster, anchors], 1)
    try:
        solved = solve((shifted + shifted.mH) / 2 + diags(anchors @ stiffness), torch.cat([load[:, None], border], 1))
    except checks.LinAlgError as error:
        raise checks.LinAlgError(
            f"the eigenvalue {value.item():.6g} is repeated and k leaves out a copy, so its eigenvector has no "
            "gradient: choose k to take all the copies or none"
        ) from error
    small = border.mH @ solved
    compliance = torch.cat([torch.zeros_like(stiffness), 1 / stiffness]).diag()
    return solved[:, 0] - solved[:, 1:] @ torch.linalg.solve(small[:, 1:] - compliance, small[:, 0])  # type: ignore[no-any-return]


def _responses(A: Tensor, M: Tensor, clusters: Clusters, w: Tensor, v: Tensor, h: Tensor) -> Tensor:
    weighted, columns = M @ v, []
    for i, load in enumerate((h - weighted @ (v.mH @ h)).T):
        # A zero gradient needs no solve, unless it is itself being differentiated.
        if v.shape[1] < len(v) and (h[:, i].any() or (h.requires_grad and not clusters.is_cut[i])):
            cluster = v[:, np.flatnonzero(clusters.labels == clusters.labels[i]).tolist()]
            columns.append(_response(A, M, w[i], cluster, clusters.reaches[i], load))
        else:
            columns.append(torch.zeros_like(load))
    z = torch.stack(columns, 1)
    return z - v @ (weighted.mH @ z)


class _Eigenpairs(Function):
    @staticmethod
    def forward(
        of_a: Tensor, of_m: Tensor | None, patterns: list[Pattern], find: Callable[[Any, Any], Spectrum], track: bool
    ) -> tuple[Tensor, Tensor, Clusters]:
        A = _hermitian_part(patterns[0], of_a, "A")
        spectrum = find(A, None if of_m is None else _hermitian_part(patterns[1], of_m, "M"))
        eps = torch.finfo(of_a.dtype).eps
        clusters = Clusters.of(spectrum, eps)
        values = clusters.parted(spectrum.values) if track and eps < PARTING else spectrum.values
        return torch.tensor(values).to(of_a.real), torch.tensor(spectrum.vectors).to(of_a).contiguous(), clusters

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Clusters]) -> None:
        ctx.patterns, ctx.clusters = inputs[2], output[2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:2], *output[:2])

    @staticmethod
    @eager_only
    def backward(ctx: Any, g: Tensor | None, h: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (of_a, of_m, w, v), patterns, clusters = ctx.saved_tensors, ctx.patterns, ctx.clusters
        g, eps = torch.zeros_like(w) if g is None else g, torch.finfo(w.dtype).eps
        check_copies(clusters, w, g, h, eps)
        if h is None:
            for_a, for_m = g * v, -w * g * v
        else:
            # The shifted systems are far worse conditioned than the eigenvectors are.
            w, wide, g, h = map(in_double, (w, v, g, h))
            A = wrap(patterns[0], in_double(of_a))
            M = eye(len(v), dtype=A.dtype, device=v.device) if of_m is None else wrap(patterns[1], in_double(of_m))
            G, z = rotation(clusters, w, wide, g, h, eps), _responses(A, M, clusters, w, wide, h)
            for_a, for_m = (wide @ G - z).to(v.dtype), (z * w - wide @ (G * w + wide.mH @ h / 2)).to(v.dtype)
        return (
            _hermitian_outer(patterns[0], for_a, v) if ctx.needs_input_grad[0] else None,
            _hermitian_outer(patterns[1], for_m, v) if ctx.needs_input_grad[1] else None,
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

    Both are differentiable in A and M. Raises torch.linalg.LinAlgError if the iteration does not converge.

    Args:
        A: A sparse symmetric or Hermitian matrix.
        M: A sparse positive definite matrix. By default, the identity.
        sigma: Find the eigenvalues nearest to this, by factoring `A - sigma * M`.
        which: Largest or smallest, in magnitude or algebraically. With sigma it refers to `1 / (w - sigma)`.
        maxiter: The most restarts of each Lanczos run: 10 n by default.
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
    of_a = values_of(A)
    track = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (of_a, of_m))
    find = functools.partial(eigenpairs, wanted=Wanted(k, which, sigma, track), maxiter=maxiter)
    values, vectors, _ = _Eigenpairs.apply(of_a, of_m, patterns, find, track)  # type: ignore[no-untyped-call]
    # Each vector's sign, or phase, is set against a fixed direction, so that it moves smoothly with the matrix.
    phases = (noise(len(vectors), 0).to(vectors)[:, None] * vectors).sum(0)
    return values, vectors * torch.where(phases == 0, 1, phases).sgn().conj()
