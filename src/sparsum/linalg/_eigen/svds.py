"""The largest singular triplets.

They are found as eigenpairs of A^H A, on the shorter side. Squaring blurs small values, but only beside large ones that
are not yet locked, so the search goes down in levels. They are differentiated as the eigenpairs (s, [u; v] / sqrt(2))
of [0 A; A^H 0], which squares nothing.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum.linalg import _checks as checks
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.arguments import checked_guess, checked_k, checked_limits, matrix_map
from sparsum.linalg._eigen.derivative import Problem, differentiable_pairs, is_tracked, mixed
from sparsum.linalg._eigen.hermitian import PROBE_SEED, Hermitian, products, sampled
from sparsum.linalg._eigen.lanczos import Transform, orthogonalize
from sparsum.linalg._eigen.pencil import EPS, Pairs, Pencil, Unresolved
from sparsum.linalg._eigen.search import MERITS, PRODUCT_BASIS, Spectrum, Wanted, first_to_succeed, searches
from sparsum.linalg._eigen.space import Space, on_host
from sparsum.linalg._iterative.solve import Dense, Matrix
from sparsum.linalg._layout import Operator, in_double
from sparsum.linalg._operator import MatrixMap

# One run resolves the squares within this factor of its largest, at a cost of two digits in the residuals.
LEVEL = 1e4
# Relative to A's norm, a singular value under this is what rounding in the locked vectors leaves of a 0.
ZERO = 5e-13
# Relative to A's norm.
MOST_RESIDUAL = 1e-10
# The loss of orthogonality that is let stand. It is far under ZERO.
SLACK = 3e-14
# They estimate A's norm, which serves only as a unit.
POWER_STEPS = 2


class _Augmented(Hermitian):
    """[0 C; C^H 0], where C is A, less its columns' means if it is centred."""

    def __init__(self, A: MatrixMap, center: bool) -> None:
        self.A, self.center, self.spaces = A, center, (Space.of(A, 0), Space.of(A, 1))

    def centred(self, left: Tensor) -> Tensor:
        rows = self.spaces[0]
        if not self.center:
            return left
        means = rows.total(left.sum(0)) / rows.size
        return left - (rows.shared(means) if means.requires_grad else means)

    def sides(self, values: Tensor) -> tuple[Operator, Operator]:
        """The products with C and C^H."""
        plain, adjoint = products(self.A, values)
        return (lambda x: self.centred(plain(x))), (lambda y: adjoint(self.centred(y)))

    def halves(self, stacked: Tensor) -> tuple[Tensor, ...]:
        return tuple(stacked.split([space.length for space in self.spaces]))

    def product(self, tensor: Tensor) -> Operator:
        plain, adjoint = self.sides(in_double(tensor))

        def multiply(stacked: Tensor) -> Tensor:
            u, v = self.halves(stacked)
            return torch.cat([plain(v), adjoint(u)])

        return multiply

    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        (left_u, left_v), (right_u, right_v) = self.halves(left), self.halves(right)
        return sampled(self.A, self.centred(torch.cat([left_u, right_u], 1)), torch.cat([right_v, left_v], 1))


class _Gram(Pencil):
    """B^H B, where B is whichever of C and C^H is tall. It is its own spectral transformation."""

    remedy = "tol"

    def __init__(self, operator: _Augmented, values: Tensor) -> None:
        largest = operator.A.layout.largest(values)
        if not math.isfinite(largest):
            raise checks.not_finite("A")
        self.unit = math.ldexp(0.5, math.frexp(max(largest, torch.finfo(values.dtype).tiny))[1])
        values, self.merit = in_double(values) / self.unit, MERITS["LA"]
        self.is_wide = operator.spaces[0].size < operator.spaces[1].size
        order = -1 if self.is_wide else 1
        (self.long, self.space), (self.forth, self.back) = operator.spaces[::order], operator.sides(values)[::order]
        # Rounding follows the norm of A itself, which may far exceed C's. It is at least the largest entry.
        (forth, back), vector, self.norm = products(operator.A, values)[::order], self.space.noise(PROBE_SEED), 1.0
        for _ in range(POWER_STEPS):
            vector = back(forth(vector / (self.space.layout.norm(vector) or 1)))
            self.norm = max(self.norm, math.sqrt(self.space.layout.norm(vector)))
        self.floor = (ZERO * self.norm) ** 2 / self.tie

    def times(self, vectors: Tensor) -> Tensor:
        return self.back(self.forth(vectors))

    def scales(self, pairs: Pairs) -> Array:
        return self.norm * np.sqrt(np.abs(pairs.values))

    def image(self, values: Array) -> Array:
        return values

    def beside(self, locked: Pairs) -> tuple[Transform, Operator]:
        def is_resolved(values: Array) -> Array:
            return np.abs(values) * LEVEL >= np.abs(values).max()  # type: ignore[no-any-return]

        return Transform(self.times, self.merit, is_resolved, PRODUCT_BASIS, self.floor, SLACK), lambda vector: vector

    def ritz_pairs(self, basis: Tensor) -> Pairs:
        """A run's vectors are Ritz vectors already. Their values are more accurate as squared lengths."""
        images = self.forth(basis)
        return Pairs(on_host(self.long.dots(images, images)), basis)

    def check(self, pairs: Pairs, others: Pairs, tol: float = 0) -> None:
        """Completes the triplets, keeps them, and raises unless both of their residuals are small."""
        short, images = pairs.vectors, self.forth(pairs.vectors)
        rows, values = images.T.flip(0).contiguous(), np.zeros(len(pairs.values))
        for i, row in enumerate(rows):  # From the largest down, since rounding in those swamps the small.
            values[-1 - i] = length = orthogonalize(self.long, rows[:i], row)[1]
            if length <= ZERO * self.norm:  # Any vector beside the others will do.
                values[-1 - i], length = 0, orthogonalize(self.long, rows[:i], row.copy_(self.long.noise(i)))[1]
            row /= length
        long, s = rows.flip(0).T.contiguous(), self.space.tensor(values)
        errors = on_host(self.long.norms(images - long * s).maximum(self.space.norms(self.back(long) - short * s)))
        if not (errors <= np.maximum(tol * values, MOST_RESIDUAL * self.norm)).all():
            raise Unresolved(f"did not converge: a residual is {errors.max() / self.norm:.1e} of A's norm")
        self.triplets = Pairs(values, torch.cat([short, long] if self.is_wide else [long, short]) * math.sqrt(0.5))


def _spectrum(operator: _Augmented, values: Tensor, wanted: Wanted, guess: Tensor | None) -> Spectrum:
    gram = _Gram(operator, values)
    squares = first_to_succeed("svds", gram, wanted, searches(gram, wanted, guess, lambda: gram))
    s, vectors = gram.triplets.take(np.argsort(gram.triplets.values, kind="stable"))
    # The augmented matrix also has each value's negative, and zeros if A is not square.
    others = np.concatenate([np.sqrt(squares.others), -s[:1], [0.0] * (gram.long.size > gram.space.size)])
    return mixed(Spectrum(s * gram.unit, vectors, np.maximum(s, gram.norm) * gram.unit, others * gram.unit))


@eager_only
def svds(
    A: Matrix,
    k: int = 6,
    *,
    center: bool = False,
    v0: Dense | None = None,
    maxiter: int | None = None,
    tol: float = 0.0,
) -> tuple[Any, Tensor, Tensor]:
    """The k largest singular values s in rising order, as `U, s, Vh`, with `A @ Vh.mH == U * s`.

    All three are differentiable in A. Raises torch.linalg.LinAlgError if the iteration does not converge.

    Args:
        A: A sparse matrix of shape (m, n). If it is distributed, U is a DNDarray, and every rank gets s and Vh.
        k: How many, up to min(m, n).
        center: Subtract each column's mean, as PCA does. The centred matrix is never formed.
        v0: The vector to start from, of length min(m, n).
        maxiter: The most restarts of each Lanczos run: 10 min(m, n) by default.
        tol: The residual that is enough, relative to each s. 0 means the dtype's precision.
    """
    matrix = matrix_map("svds", A, square=False)
    k, (tol, maxiter) = checked_k(k, min(matrix.shape), "singular values"), checked_limits(tol, maxiter)
    operator, start = (
        _Augmented(matrix, center),
        checked_guess(matrix, v0, axis=int(matrix.shape[0] >= matrix.shape[1])),
    )
    eps, (rows, columns) = torch.finfo(matrix.dtype).eps, operator.spaces
    wanted = Wanted(k, "LA", None, False, tol or (eps if eps > EPS else 0), maxiter)
    wanted = wanted.for_gradient() if is_tracked(matrix.values) else wanted
    s, stacked = differentiable_pairs(
        Problem(rows.stacked_on(columns), operator),
        lambda values, _, guess: _spectrum(operator, values, wanted, guess),
        matrix.values,
        guess=start,
    )
    U, V = operator.halves(stacked * (math.sqrt(2) * columns.phases(operator.halves(stacked)[1])))
    right = matrix.outward(V.clone(), 1)
    return matrix.outward(U.clone()), s, (right.gather() if checks.is_distributed(right) else right).mH.resolve_conj()
