"""Least squares by LSMR. Damping is the undamped problem for A stacked on damp * I.

With P for the pseudo-inverse, r = b - A x and w = P^H x, the derivative at a constant rank is Golub and Pereyra's:

    dx = P (db - dA x)  +  P P^H dA^H r  +  (I - P A) dA^H w
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum._torch import without_autocast
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import change, constant_map, first_order_only, may_vary, refuse_transforms
from sparsum.linalg._iterative.batch import Batch, Scalars, add, batch_width, scale, scale_and_add, stacked
from sparsum.linalg._iterative.column import Limits, unit_of
from sparsum.linalg._iterative.matrix_free import passing_trivial, products_for_later
from sparsum.linalg._iterative.method import DEFAULT_RTOL, LEAST_PROGRESS, MARGIN, PATIENCE, not_converged
from sparsum.linalg._iterative.solve import (
    Dense,
    Matrix,
    checked_limits,
    derivative_limits,
    finite_columns,
    shaped_like,
)
from sparsum.linalg._layout import Operator, Vectors
from sparsum.linalg._operator import LinearMap, MatrixMap, conjugated, linear_map

# The vectors that it holds for each column.
VECTORS = 8
# Computing b - A x errs by this many roundings of its terms, which no x can take out of A^H r.
ROUNDINGS = 4
# Rounding slows the method by more than the usual limit allows for, where there are few unknowns.
FEWEST_UNKNOWNS = 10


@eager_only
def lsmr(
    A: Matrix,
    b: Dense,
    *,
    damp: float = 0.0,
    x0: Dense | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
) -> Any:
    """The shortest x that minimises `norm(b - A @ x) ** 2 + (damp * norm(x)) ** 2`, for an A of any shape and rank.

    With r for the true residual, it returns once `norm(r) <= max(rtol * norm(b), atol)` or, where no x fits so well,
    once `norm(A.mH @ r) <= rtol * norm(A) * norm(r)` up to the rounding of r. Otherwise it raises
    torch.linalg.LinAlgError, whose `x` and `residuals` are the last iterate and the norms of its residuals.

    Args:
        A: A sparse or distributed matrix, a linear function of one vector, or a SciPy LinearOperator.
        b: Of shape (m,) or (m, k). Columns advance together.
        damp: The weight of the penalty on x, as in ridge regression.
        x0: A first guess. As in SciPy, it is then `x - x0` that is damped and shortest. A function that is not square
            needs one, to tell the length of x.
        rtol: By default 1e-5.
        atol: A residual that is small enough whatever b is.
        maxiter: The most iterations for a column: by default ten for each row or column, whichever are fewer.
    """
    refuse_transforms("lsmr")
    width = len(x0) if isinstance(x0, Tensor) and x0.dim() else None
    operator = linear_map("lsmr", A, b, square=False, columns=width)
    rows = operator.inward(b, "b")
    limits = checked_limits(rtol, atol, maxiter, max(FEWEST_UNKNOWNS, min(operator.shape)))
    if isinstance(damp, Tensor) and damp.requires_grad:
        raise NotImplementedError("damp gets no gradient: to learn it, stack damp * ss.eye(n) under A")
    if not 0 <= damp < math.inf:
        raise ValueError(f"damp must be finite and at least 0, not {damp}")
    if isinstance(operator, MatrixMap) and not math.isfinite(operator.layout.largest(operator.values.detach())):
        raise checks.not_finite("A")
    columns, guess = finite_columns(operator, rows, "the right-hand side"), None
    if x0 is not None:
        guess = finite_columns(operator, operator.inward(x0, "x0", 1).detach(), "x0")
        if x0.shape[1:] != b.shape[1:]:
            raise RuntimeError(f"x0 must have a column for each of b's, but has the shape {tuple(x0.shape)}")
    with without_autocast():
        x = _Damped(operator, float(damp), limits, rows.dim()).solve(columns, guess)
    return shaped_like(operator, rows.dim(), 1, x)


class _Products(NamedTuple):
    multiply: Operator
    adjoint: Operator


class _Damped:
    """A stacked on damp * I. Each rank stacks its own rows of the two."""

    def __init__(self, A: LinearMap, damp: float, limits: Limits, ndim: int) -> None:
        self.A, self.damp, self.limits, self.ndim, self.height = A, damp, limits, ndim, A.own_length(0)

    def _products(self, product_of: Callable[[int], Operator]) -> _Products:
        multiply, adjoint, damp, height = product_of(0), conjugated(product_of(1), self.A.dtype), self.damp, self.height
        if not damp:
            return _Products(multiply, adjoint)
        return _Products(
            lambda x: torch.cat([multiply(x), damp * x]), lambda u: adjoint(u[:height]).add_(u[height:], alpha=damp)
        )

    def _padded(self, top: Tensor) -> Tensor:
        return torch.cat([top, top.new_zeros(self.A.own_length(1), top.shape[1])]) if self.damp else top

    def solve(self, b: Tensor, x0: Tensor | None) -> Tensor:
        A, products = self.A, self._products(self.A.product)
        sizes = [A.layout.norm(column) for column in b.detach().unbind(1)]

        def outward(step: Tensor) -> Any:
            return shaped_like(A, self.ndim, 1, step if x0 is None else x0 + step)

        with torch.no_grad():
            left = b.detach() if x0 is None else b.detach() - A.product()(x0)
            step = self._run("lsmr", products, self.limits, self._padded(left), A.own_length(1), outward, sizes)
        x = step if x0 is None else x0 + step
        if (torch.is_grad_enabled() or may_vary(b)) and may_vary(residual := b - (image := A.differentiable(x))):
            return self._with_derivatives(x, step, residual, may_vary(image), max(sizes, default=0))
        return x

    def _with_derivatives(self, x: Tensor, step: Tensor, r: Tensor, varies: bool, size_of_b: float) -> Tensor:
        A, product_of, limits = self.A, products_for_later(self.A), derivative_limits(self.limits, size_of_b)

        def solve(flip: int, b: Tensor) -> Tensor:
            products, length = self._products(product_of), A.own_length(1)
            if flip:
                products, length = _Products(*products[::-1]), self.height + length * bool(self.damp)
            run = functools.partial(self._run, "lsmr for a gradient", products, limits, length=length)
            return run(b.conj_physical()).conj_physical() if flip else run(b)

        def change_of_adjoint(vectors: Tensor) -> Tensor:
            return change(A.differentiable(vectors.detach().conj(), 1).conj())

        length = self.height + A.own_length(1) * bool(self.damp)
        inverse, moved = passing_trivial(A.layout, (A.own_length(1), length), solve), self._padded(change(r))
        if not varies:
            return x + constant_map(inverse, 0, moved)
        moved = moved + constant_map(inverse, 1, change_of_adjoint(r).conj()).conj()
        if not self.damp:  # Damping leaves no null space.
            turned = change_of_adjoint(constant_map(inverse, 1, step.conj()).conj())
            x, moved = x + turned, moved - constant_map(lambda flip, v: product_of(flip)(v), 0, turned)
        return first_order_only("lsmr", x + constant_map(inverse, 0, moved))

    def _run(
        self,
        name: str,
        products: _Products,
        limits: Limits,
        b: Tensor,
        length: int,
        outward: Callable[[Tensor], Any] = lambda x: x,
        sizes: list[float] | None = None,
    ) -> Tensor:
        layout, x, failures = self.A.layout, b.new_empty(length, b.shape[1]), {}
        width = batch_width(VECTORS * max(self.A.shape) * b.element_size())
        for first in range(0, b.shape[1], width):
            fits = {
                j: _Fit(layout, products, limits, b[:, j], length, (sizes[j] or None) if sizes else None)
                for j in range(first, min(first + width, b.shape[1]))
            }
            pending = list(fits.values())
            with np.errstate(all="ignore"):
                while pending := [fit for fit in pending if fit.goes_on()]:
                    _improve(layout, products, pending)
            for j, fit in fits.items():
                torch.mul(fit.x, fit.unit, out=x[:, j])
                if fit.failure:
                    failures[j] = fit.failure
        if failures:
            where = f" on {len(failures)} of {b.shape[1]} columns, first on column {min(failures)}" * (b.shape[1] > 1)
            residuals = [layout.norm(r) for r in (b - products.multiply(x)).unbind(1)]
            raise not_converged(f"{name} did not converge{where}: {failures[min(failures)]}", outward(x), residuals)
        if not math.isfinite(layout.largest(x)):
            raise checks.LinAlgError(f"the solution overflows {b.dtype}: scale the system")
        return x


class _Fit:
    """One right-hand side between runs, divided by `unit`. `norm_of_a` is the best lower bound so far."""

    def __init__(
        self, layout: Vectors, products: _Products, limits: Limits, b: Tensor, length: int, size: float | None
    ) -> None:
        self.layout, self.products, self.maxiter, self.unit = layout, products, limits.maxiter, unit_of(layout, b)
        self.b = self.r = (b / self.unit).contiguous()
        self.x, self.size = b.new_zeros(length), layout.norm(self.b) if size is None else size / self.unit
        self.rtol = DEFAULT_RTOL if limits.rtol is None else limits.rtol
        self.target = max(self.rtol * self.size, limits.atol / self.unit)
        self.norm_of_a, self.count, self.best, self.stalls, self.has_hit_aim = 0.0, 0, math.inf, 0, False
        self.failure: str | None = None

    def goes_on(self) -> bool:
        norm = self.layout.norm
        if (residual := norm(self.r)) <= self.target:
            return False
        slope, allowed = norm(self.products.adjoint(self.r)), self.rtol * residual
        if self.has_hit_aim:
            rounding = min(self.rtol, ROUNDINGS * torch.finfo(self.r.dtype).eps)
            allowed += rounding * (self.size + self.norm_of_a * norm(self.x))
        if slope <= self.norm_of_a * allowed < math.inf:
            return False
        self.best, self.stalls = (
            (slope, 0) if slope < self.best * (1 - LEAST_PROGRESS) else (self.best, self.stalls + 1)
        )
        if not math.isfinite(slope):
            cause = "NaN or infinity arose. Check A, or scale it"
        elif self.count >= self.maxiter:
            cause = "maxiter was reached. Raise it, scale A's columns to one size, or pass a damp"
        elif self.stalls >= PATIENCE:
            cause = f"it has stalled. If rounding in {self.r.dtype} is the limit, raise rtol or use double precision"
        else:
            return True
        self.failure = (
            f"after {self.count} iterations the relative residual is {residual / self.size:.1e}, and that of the "
            f"normal equations {slope / residual / (self.norm_of_a or 1):.1e}, where {self.rtol:.1e} was asked for; "
            f"{cause}"
        )
        return False


def _improve(layout: Vectors, products: _Products, fits: list[_Fit]) -> None:
    """One run, from the true residuals until the method's own estimates pass either test."""
    margins = np.array([MARGIN if fit.count else 1 for fit in fits])
    batch = Batch(layout, torch.zeros_like(stacked([fit.x for fit in fits])), margins * [fit.target for fit in fits])
    rtols = np.maximum(margins * fits[0].rtol, batch.limits.eps)
    budgets = np.array([fit.maxiter - fit.count for fit in fits], dtype=float)
    norms_of_a, has_hit_aim = np.array([fit.norm_of_a for fit in fits]), ~batch.is_active
    # Below one rounding of where it began, the method's own residual is fiction.
    aims = np.maximum(batch.aims, batch.limits.eps * batch.norms(r := stacked([fit.r for fit in fits]).clone()))
    for residuals, slopes, bounds in _iterate(products, batch, r):
        batch.iterations += 1
        norms_of_a = np.fmax(norms_of_a, bounds * batch.is_active)
        has_hit_aim |= batch.is_active & ((residuals <= aims) | (slopes <= rtols * norms_of_a * residuals))
        if not batch.keep(~has_hit_aim & np.isfinite(slopes) & (batch.iterations < budgets)):
            break
    for j, fit in enumerate(fits):
        step, iterations, _ = batch.ended[j]
        fit.r = fit.b - products.multiply(fit.x.add_(step))
        fit.count, fit.norm_of_a, fit.has_hit_aim = fit.count + iterations, float(norms_of_a[j]), bool(has_hit_aim[j])


def _iterate(products: _Products, batch: Batch, u: Tensor) -> Iterator[tuple[Scalars, Scalars, Scalars]]:
    """Fong and Saunders's method, in their names. Yields the norms of r and of A^H r, and a lower bound on A's."""
    beta = batch.norms(u)
    v = products.adjoint(scale(u, batch.ratio(1, beta)))
    alpha = batch.norms(v)
    h, h_bar = scale(v, batch.ratio(1, alpha)).clone(), torch.zeros_like(v)
    rho, rho_bar, c_bar, rho_dot = np.ones((4, len(beta)))
    s_bar, beta_dot, tau, theta_tilde, zeta = np.zeros((5, len(beta)))
    alpha_bar, zeta_bar, beta_ddot = alpha, alpha * beta, beta
    while True:
        # Golub and Kahan's bidiagonalisation.
        scale_and_add(u, -alpha * batch.is_active, products.multiply(v))
        bound = np.hypot(alpha, beta := batch.norms(u))
        scale_and_add(v, -beta * batch.is_active, products.adjoint(scale(u, batch.ratio(1, beta))))
        scale(v, batch.ratio(1, alpha := batch.norms(v)))

        # One rotation makes the bidiagonal upper, and one more does so for its transpose.
        old_rho, old_rho_bar, old_zeta = rho, rho_bar, zeta
        c, s, rho = _rotation(alpha_bar, beta)
        theta, alpha_bar, theta_bar = s * alpha, c * alpha, s_bar * rho
        c_bar, s_bar, rho_bar = _rotation(c_bar * rho, theta)
        zeta, zeta_bar = c_bar * zeta_bar, -s_bar * zeta_bar

        scale_and_add(h_bar, -batch.ratio(theta_bar / old_rho * rho, old_rho_bar), h)
        add(batch.x, batch.ratio(zeta / rho, rho_bar), h_bar)
        scale_and_add(h, -batch.ratio(theta, rho), v)

        # A third rotation gives the norm of r.
        c_tilde, s_tilde, rho_tilde = _rotation(rho_dot, theta_bar)
        tau = (old_zeta - theta_tilde * tau) / rho_tilde
        theta_tilde, rho_dot = s_tilde * rho_bar, c_tilde * rho_bar
        beta_dot, beta_ddot = c_tilde * c * beta_ddot - s_tilde * beta_dot, -s * beta_ddot
        yield np.hypot(beta_dot - (zeta - theta_tilde * tau) / rho_dot, beta_ddot), abs(zeta_bar), bound


def _rotation(a: Scalars, b: Scalars) -> tuple[Scalars, Scalars, Scalars]:
    length = np.hypot(a, b)
    return a / length, b / length, length
