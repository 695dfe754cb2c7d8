"""eigsh: its arguments, and the search that suits each kind of A."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum._torch import transforms_active
from sparsum.linalg import _checks as checks
from sparsum.linalg._eigen.arguments import checked_guess, checked_k, checked_limits, mass_matrix
from sparsum.linalg._eigen.derivative import Problem, differentiable_pairs, is_tracked, mixed
from sparsum.linalg._eigen.hermitian import OfEntries, OfFunction
from sparsum.linalg._eigen.host_pencil import hermitian_part
from sparsum.linalg._eigen.host_search import eigenpairs
from sparsum.linalg._eigen.product_pencil import ProductPencil
from sparsum.linalg._eigen.search import MERITS, Products, Spectrum, Wanted, first_to_succeed, searches, with_dense
from sparsum.linalg._eigen.space import Space
from sparsum.linalg._iterative.solve import Dense, Matrix
from sparsum.linalg._operator import FunctionMap, MatrixMap, linear_map


@eager_only
def eigsh(
    A: Matrix | Callable[[Tensor], Tensor],
    k: int = 6,
    *,
    M: Matrix | None = None,
    sigma: float | None = None,
    which: Literal["LM", "SM", "LA", "SA"] = "LM",
    v0: Dense | None = None,
    maxiter: int | None = None,
    tol: float = 0.0,
) -> tuple[Tensor, Any]:
    """k eigenvalues of `A @ v == w * (M @ v)` in rising order, and their M-orthonormal vectors as columns.

    Both are differentiable in A and M. Raises torch.linalg.LinAlgError if the iteration does not converge.

    Args:
        A: A sparse symmetric or Hermitian matrix. Without sigma it may also be distributed, a SciPy LinearOperator, or
            a function that multiplies a vector like v0.
        M: A sparse positive definite matrix. By default, the identity.
        sigma: Find the eigenvalues nearest to this, by factoring `A - sigma * M`.
        which: Largest or smallest, in magnitude or algebraically. With sigma it refers to `1 / (w - sigma)`.
        v0: The vector to start from, or zeros for none. It gives a function A its size, dtype and device.
        maxiter: The most restarts of each Lanczos run: 10 n by default.
        tol: The relative residual that is enough. 0 means full precision, which recording a gradient also brings.
    """
    if callable(A) and v0 is None and not hasattr(A, "shape"):
        raise TypeError("eigsh needs v0 beside a function A, to tell its size and dtype: zeros will do")
    operator = linear_map("eigsh", A, v0)
    k, (mass, of_m) = checked_k(k, operator.shape[0]), mass_matrix(operator, M)
    if which not in MERITS:
        raise ValueError(f"which must be one of {', '.join(map(repr, MERITS))}, not {which!r}")
    if sigma is not None and not math.isfinite(sigma := float(sigma)):
        raise ValueError(f"sigma must be finite, not {sigma}")
    can_factor = isinstance(operator, MatrixMap) and not checks.is_distributed(A)
    if not can_factor and (sigma is not None or which == "SM"):
        raise NotImplementedError(
            'eigsh factors A for sigma and for which="SM", so it needs a matrix that one process holds: build or '
            'gather() one, or pass which="SA" for the low end of the spectrum'
        )
    space, guess = Space.of(operator), checked_guess(operator, v0)
    wanted = Wanted(k, which, sigma, False, *checked_limits(tol, maxiter))
    if isinstance(operator, MatrixMap):
        problem = Problem(space, OfEntries(operator, "A"), mass, can_factor)
        values, vectors = _of_matrix(problem, operator.values, of_m, wanted, guess)
    else:
        assert isinstance(operator, FunctionMap)
        values, vectors = _of_function(Problem(space, OfFunction(operator), mass), of_m, wanted, guess)
    return values, operator.outward(vectors * space.phases(vectors))


def _by_products(pencil: ProductPencil, wanted: Wanted, guess: Tensor | None) -> Spectrum:
    routes = searches(pencil, wanted, guess, lambda: Products(pencil, wanted.which))
    return mixed(first_to_succeed("eigsh", pencil, wanted, with_dense(pencil, wanted, routes)))


def _of_matrix(
    problem: Problem, values: Tensor, masses: Tensor | None, wanted: Wanted, start: Tensor | None
) -> tuple[Tensor, Tensor]:
    A, M = problem.A, problem.M
    assert isinstance(A, OfEntries)
    wanted = wanted.for_gradient() if is_tracked(values, masses) else wanted

    def find(of_a: Tensor, of_m: Tensor | None, guess: Tensor | None) -> Spectrum:
        if not problem.can_factor:
            pencil = ProductPencil(problem.space, A.product(of_a, checks_symmetry=True), A.eps, M, of_m)
            return _by_products(pencil, wanted, guess)
        stiffness = hermitian_part(A.A.layout.pattern, of_a, "A")
        mass = None if M is None or of_m is None else hermitian_part(M.A.layout.pattern, of_m, "M")
        return mixed(eigenpairs(stiffness, mass, wanted, guess))

    return differentiable_pairs(problem, find, values, masses, start)


def _of_function(problem: Problem, of_m: Tensor | None, wanted: Wanted, guess: Tensor | None) -> tuple[Tensor, Tensor]:
    A, space = problem.A, problem.space
    assert isinstance(A, OfFunction)
    if transforms_active():
        raise NotImplementedError("eigsh cannot take a function A under torch.func: use torch.autograd, or a matrix")
    track = is_tracked(A.A.differentiable(space.noise(0).to(A.A.dtype)), of_m)
    with torch.no_grad():
        pencil = ProductPencil(space, A.product(), A.eps, problem.M, of_m)
        pencil.probe_symmetry()
        spectrum = _by_products(pencil, wanted.for_gradient() if track else wanted, guess)
    image = A.A.differentiable(spectrum.vectors.to(A.A.dtype))
    if track:
        A.freeze()
    return differentiable_pairs(problem, lambda *_: spectrum, image, of_m)
