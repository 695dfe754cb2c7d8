"""A pencil that is known by its products: a function, a distributed matrix, or one that stays on its device."""

import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError, not_finite
from sparsum.linalg._eigen.columns_cg import solve_columns
from sparsum.linalg._eigen.hermitian import OfEntries, probes, row_sizes
from sparsum.linalg._eigen.pencil import EPS, MOST_ASYMMETRY, MOST_ROUNDINGS, Pencil, indefinite_mass
from sparsum.linalg._eigen.space import Space
from sparsum.linalg._layout import Operator, in_double

# The quantile of the rows that counts as typical. It is low, since penalties may sit on most of them.
TYPICAL = 0.01


class ProductPencil(Pencil):
    remedy = "use torch.lobpcg with a preconditioner, or a sigma on a matrix that one process holds"

    def __init__(self, space: Space, A: Operator, eps: float, M: OfEntries | None, of_m: Tensor | None) -> None:
        self.space, self.eps, self._multiply, self._weigh = space, eps, A, None
        rows = row_sizes(A(probes(space)))
        if not space.layout.largest(rows) < torch.inf:
            raise not_finite("A")
        self.masses = torch.ones_like(rows)
        if M is not None and of_m is not None:
            self._weigh, masses = M.product(of_m, checks_symmetry=True), in_double(M.A.layout.diagonal(of_m)).real
            if space.total((masses <= 0).sum()):
                raise indefinite_mass()
            self.mass_scale = space.quantile(masses, 0.5)
            self.masses = masses / self.mass_scale
        self._scale = space.quantile(rows / self.masses, TYPICAL)
        self.rows, self.value_scale = rows / self._scale, self._scale / self.mass_scale

    def times(self, vectors: Tensor) -> Tensor:
        return self._multiply(vectors).div_(self._scale)

    def weighted(self, vectors: Tensor) -> Tensor:
        return vectors if self._weigh is None else self._weigh(vectors).div_(self.mass_scale)

    def mass_solver(self) -> Operator:
        if self._weigh is None:
            return super().mass_solver()
        roots = self.masses.rsqrt()[:, None]

        def scaled(x: Tensor) -> Tensor:
            return roots * self.weighted(roots * x)

        def solve(vector: Tensor) -> Tensor:
            x = solve_columns(self.space, scaled, roots * vector[:, None], EPS, MOST_ROUNDINGS * EPS)
            if x is None:
                raise indefinite_mass()
            return (roots * x)[:, 0]

        return solve

    def probe_symmetry(self) -> None:
        """u^H (A v) = (A u)^H v, with the rows scaled to one size. The residuals show what this misses."""
        roots = (self.rows + self.masses).rsqrt()[:, None]
        noise = probes(self.space)
        images = roots * self.times(roots * noise)
        small = self.space.inner(noise, images)
        if (small - small.mH).abs().max() > MOST_ASYMMETRY * self.space.norms(images).max():
            raise LinAlgError("eigsh needs a function that is linear, and symmetric or Hermitian, and this one is not")
