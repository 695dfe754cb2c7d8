"""The derivatives of eigenpairs, for eigsh, lobpcg and svds.

For eigenpairs A V = M V diag(w) with V^H M V = I, and gradients g of w and h of V, each column of Z solves

    (A - w M) z = h - M V (V^H h),  V^H M z = 0.

With X = V^H h, and G from clusters.py for what happens within V's span:

    grad A = (V G - Z) V^H,     grad M = -(V (G diag(w) + X / 2) - Z diag(w)) V^H,     Hermitian, on their patterns.

Z's own derivatives are solves of the same kind, so any order follows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._ops.create.generate import eye
from sparsum._tensor import eager_only, wrap
from sparsum._torch import without_autocast
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._eigen import responses
from sparsum.linalg._eigen.clusters import PARTING, Clusters, check_copies, rotation
from sparsum.linalg._eigen.hermitian import Hermitian, OfEntries
from sparsum.linalg._eigen.search import Spectrum
from sparsum.linalg._eigen.space import Space, on_host
from sparsum.linalg._layout import Operator, in_double, noise

# From the tensors of A and M and a guess, below any torch.func transform.
Find = Callable[[Tensor, Tensor | None, Tensor | None], Spectrum]


@dataclass(frozen=True)
class Problem:
    space: Space
    A: Hermitian
    M: OfEntries | None = None
    can_factor: bool = False
    precondition: Operator | None = None

    def weighted(self, of_m: Tensor | None, x: Tensor) -> Tensor:
        return x if self.M is None or of_m is None else self.M.times(of_m, x)


def is_tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def differentiable_pairs(
    problem: Problem, find: Find, of_a: Tensor, of_m: Tensor | None = None, guess: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The values in rising order, and the vectors."""
    return _Eigenpairs.apply(of_a, of_m, guess, problem, find, is_tracked(of_a, of_m))[:2]  # type: ignore[no-untyped-call, no-any-return]


def mixed(spectrum: Spectrum) -> Spectrum:
    """Copies get a basis that is special to no loss, so that a gradient shows whether the loss depends on it."""
    vectors = spectrum.vectors
    for group in spectrum.copies():
        turn = np.linalg.qr(noise(len(group) ** 2, 0).double().numpy().reshape(len(group), -1))[0]
        vectors[:, group] = vectors[:, group] @ vectors.new_tensor(turn)
    return spectrum


class _Eigenpairs(Function):
    @staticmethod
    def forward(
        of_a: Tensor, of_m: Tensor | None, guess: Tensor | None, problem: Problem, find: Find, track: bool
    ) -> tuple[Tensor, Tensor, Clusters]:
        with without_autocast():
            spectrum, eps = find(of_a, of_m, guess), torch.finfo(of_a.dtype).eps
        clusters = Clusters.of(problem.space, spectrum, eps)
        values = clusters.parted(spectrum.values) if track and eps < PARTING else spectrum.values
        return of_a.real.new_tensor(values), spectrum.vectors.to(of_a).contiguous(), clusters

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Clusters]) -> None:
        ctx.problem, ctx.clusters = inputs[3], output[2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:2], *output[:2])

    @staticmethod
    @eager_only
    def backward(ctx: Any, g: Tensor | None, h: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (of_a, of_m, w, v), problem, clusters = ctx.saved_tensors, ctx.problem, ctx.clusters
        space, eps = problem.space, torch.finfo(w.dtype).eps
        g = torch.zeros_like(w) if g is None else g
        space.check_agreement(g)
        check_copies(space, clusters, w, g, h, eps)
        if h is None:
            for_a = space.shared(g) * v
            for_m = None if of_m is None else -space.shared(w) * for_a
        else:
            # The shifted systems are far worse conditioned than the eigenvectors are.
            w, v, g, h = map(in_double, (w, v, g, h))
            X, norms = space.inner(v, h), torch.stack([space.norms(x.detach()) for x in (h, v)])
            G, z = rotation(clusters, w, g, X, norms, eps), _responses(problem, clusters, of_a, of_m, w, v, h)
            for_a = v @ space.shared(G) - z
            for_m = None if of_m is None else z * space.shared(w) - v @ space.shared(G * w + X / 2)
        for factor in (for_a, for_m):
            if factor is not None and factor.requires_grad and not problem.A.has_second_derivative:
                factor.register_hook(_refuse_second_derivative)
        return (
            problem.A.gradient(for_a, v) if ctx.needs_input_grad[0] else None,
            problem.M.gradient(for_m, v) if ctx.needs_input_grad[1] else None,
            *[None] * 4,
        )


def _refuse_second_derivative(_: Tensor) -> None:
    raise NotImplementedError(
        "eigsh has only a first derivative for a function A: pass a matrix, or detach the gradient"
    )


def _responses(
    problem: Problem, clusters: Clusters, of_a: Tensor, of_m: Tensor | None, w: Tensor, v: Tensor, h: Tensor
) -> Tensor:
    """Z. The projections on either side carry all the derivatives in V."""
    space, weighted = problem.space, problem.weighted(of_m, v)
    loads = h - weighted @ space.shared(space.inner(v, h))
    z = _Shifted.apply(of_a, of_m, w, v, loads, problem, clusters)  # type: ignore[no-untyped-call]
    return z - v @ space.shared(space.inner(weighted, z))  # type: ignore[no-any-return]


class _Shifted(Function):
    """Solves (A - w M) z = load, for loads that are orthogonal to V. The result is known only up to V's span."""

    @staticmethod
    def forward(
        of_a: Tensor, of_m: Tensor | None, w: Tensor, v: Tensor, loads: Tensor, problem: Problem, clusters: Clusters
    ) -> Tensor:
        z, peaks = torch.zeros_like(loads), on_host(problem.space.peaks(loads))
        if not np.isfinite(peaks).all():  # GradScaler overflows on purpose, and looks for this.
            return z.fill_(torch.nan)
        # A vector that the loss leaves alone needs no solve. check_copies has seen that it leaves cut ones alone.
        if len(w) < problem.space.size and (used := np.flatnonzero((peaks > 0) & ~clusters.is_cut).tolist()):
            z[:, used] = _solve(problem, clusters, of_a, of_m, w, v, loads[:, used], used)
        return z

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.problem, ctx.clusters = inputs[5:7]
        ctx.save_for_backward(*inputs[:4], output)

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (of_a, of_m, w, v, z), problem = ctx.saved_tensors, ctx.problem
        space, y = problem.space, _responses(problem, ctx.clusters, of_a, of_m, w, v, gradient)
        return (
            problem.A.gradient(-y, z) if ctx.needs_input_grad[0] else None,
            problem.M.gradient(y * space.shared(w), z) if ctx.needs_input_grad[1] else None,
            space.dots(y, problem.weighted(of_m, z)),
            None,
            y,
            None,
            None,
        )


def _solve(
    problem: Problem,
    clusters: Clusters,
    of_a: Tensor,
    of_m: Tensor | None,
    w: Tensor,
    v: Tensor,
    loads: Tensor,
    used: list[int],
) -> Tensor:
    A, M, eps = problem.A, problem.M, torch.finfo(of_a.dtype).eps
    if clusters.by_products:
        weigh = (lambda x: x) if M is None or of_m is None else M.product(of_m)
        scales = w.new_tensor(clusters.scales[used]) * (1 if M is None else problem.space.norms(v[:, used]) ** -2)
        try:
            return responses.by_products(
                problem.space, A.product(of_a), weigh, problem.precondition, w[used], v, loads, scales, eps, A.eps
            )
        except LinAlgError:
            if not problem.can_factor:
                raise
    assert isinstance(A, OfEntries)
    stiffness = wrap(A.A.layout.pattern, in_double(of_a))
    mass = (
        eye(len(v), dtype=v.dtype, device=v.device)
        if M is None or of_m is None
        else wrap(M.A.layout.pattern, in_double(of_m))
    )
    return responses.by_factors(stiffness, mass, clusters, w, v, loads, used)
