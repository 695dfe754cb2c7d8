"""Finds the wanted eigenpairs of a pencil: locks pairs until none better is left, and checks them."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.lanczos import Transform, lanczos
from sparsum.linalg._eigen.pencil import TIE, Pairs, Pencil, Unresolved
from sparsum.linalg._layout import Operator

# How much each `which` wants a value, of w or of 1 / (w - sigma).
MERITS: dict[str, Callable[[Array], Array]] = {
    "LM": np.abs,
    "SM": lambda values: -np.abs(values),
    "LA": np.positive,
    "SA": np.negative,
}
# In products with A, rounding in an eigenvalue this many times another blurs that one.
PRODUCT_SPREAD = 1e6
# The fewest Lanczos vectors for products, with which restarts are many and lose much.
PRODUCT_BASIS = 30
# Up to this size, or to twice k, a dense solve is the first choice.
SMALL = 20
# The most runs that lock only eigenvalues which are in the way.
MOST_DETOURS = 100
# Up to this size a dense solve takes seconds, so it is the last resort.
LARGEST_DENSE = 2000
# SciPy's default.
RESTARTS_PER_UNKNOWN = 10
OUT_OF_REACH = "cannot reach the eigenvalues of penalties, or of unknowns without mass, from sigma: lower k"


# Gives accurate pairs that include the wanted ones, and rough ones that do not.
Route = Callable[[], tuple[Pairs, Pairs]]


class Spectrum(NamedTuple):
    """The wanted pairs in rising order, how large the terms of each value are, and the runners-up that were seen."""

    values: Array
    vectors: Tensor
    scales: Array
    others: Array
    # Whether products found them, with no penalty in the way. Products can then find their derivatives too.
    by_products: bool = True

    def labels(self, widths: Array) -> Array:
        """Equal among values that follow one another within both their widths."""
        return np.cumsum([False, *(np.diff(self.values) > np.minimum(widths[:-1], widths[1:]))])

    def copies(self) -> list[list[int]]:
        return groups(self.labels(TIE * self.scales))


class Wanted(NamedTuple):
    k: int
    which: str
    sigma: float | None
    # A gradient needs to know whether a copy of the last eigenvalue was left out.
    needs_runner_up: bool
    tol: float = 0
    maxiter: int | None = None

    def for_gradient(self) -> "Wanted":
        """Only values in full precision show which are copies."""
        return self._replace(needs_runner_up=True, tol=0)

    def ranking(self, values: Array, scales: Array) -> Array:
        """From the most wanted. An eigenvalue on sigma counts as above it, whichever way it was rounded."""
        if self.sigma is not None:
            distances = values - self.sigma
            with np.errstate(divide="ignore", over="ignore"):
                values = 1 / np.where(np.abs(distances) <= TIE * scales, np.abs(distances), distances)
        return np.argsort(-MERITS[self.which](values), kind="stable")


def groups(labels: Array) -> list[list[int]]:
    """The places in each run of two or more equal labels."""
    runs = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
    return [run.tolist() for run in runs if len(run) > 1]


class Transformation(Protocol):
    merit: Callable[[Array], Array]

    def image(self, values: Array) -> Array:
        """The operator's eigenvalues, for the pencil's."""

    def beside(self, locked: Pairs) -> tuple[Transform, Operator]:
        """The operator for the space beside these pairs, and what clears a vector of rounding that it would magnify."""


class Products:
    """inv(M) A, whose eigenvalues are the pencil's."""

    def __init__(self, pencil: Pencil, which: str) -> None:
        self.pencil, self.merit, self.solve = pencil, MERITS[which], pencil.mass_solver()

    def image(self, values: Array) -> Array:
        return values

    def beside(self, locked: Pairs) -> tuple[Transform, Operator]:
        purify = functools.partial(self.pencil.without, locked.take(np.abs(locked.values) > PRODUCT_SPREAD))

        def is_resolved(values: Array) -> Array:
            return np.abs(values) + 1 >= np.abs(values).max() / PRODUCT_SPREAD  # type: ignore[no-any-return]

        def apply(vector: Tensor) -> Tensor:
            return self.solve(self.pencil.times(purify(vector)))

        return Transform(apply, self.merit, is_resolved, PRODUCT_BASIS), purify


def first_to_succeed(name: str, pencil: Pencil, wanted: Wanted, routes: Iterable[Route]) -> Spectrum:
    """In the user's units."""
    unit, failures = pencil.value_scale, []
    for route in routes:
        try:
            pairs, rough = route()
            scales = pencil.scales(pairs) + pencil.floor
            best, rest = np.split(wanted.ranking(pairs.values, scales), [wanted.k])
            best = best[np.argsort(pairs.values[best], kind="stable")]
            (values, vectors), others = pairs.take(best), pairs.take(rest).joined(rough)
            pencil.check(Pairs(values, vectors), others, wanted.tol)
            return Spectrum(values * unit, vectors / pencil.mass_scale**0.5, scales[best] * unit, others.values * unit)
        except Unresolved as failure:
            failures.append(failure)
    raise LinAlgError(f"{name} {failures[0]}")


def with_dense(pencil: Pencil, wanted: Wanted, routes: Iterable[Route]) -> Iterable[Route]:
    """A dense solve in place of the routes if the pencil is small, and after them if it is not large."""
    is_small = pencil.space.size <= max(2 * wanted.k + 1, SMALL)
    if not is_small:
        yield from routes
    if is_small or (wanted.maxiter is None and pencil.space.size <= LARGEST_DENSE):
        yield lambda: (pencil.ritz_pairs(pencil.space.identity()), pencil.no_pairs())


def searches(pencil: Pencil, wanted: Wanted, start: Tensor | None, make: Callable[[], Transformation]) -> list[Route]:
    """Pairs that were locked at a loose tolerance can spoil later ones, so a search without one comes second."""
    tolerances = dict.fromkeys([wanted.tol, 0])
    return [functools.partial(_search, pencil, wanted._replace(tol=tol), start, make) for tol in tolerances]


def _search(
    pencil: Pencil, wanted: Wanted, guess: Tensor | None, make: Callable[[], Transformation]
) -> tuple[Pairs, Pairs]:
    """One run can miss copies of a repeated eigenvalue, so runs go on until one finds nothing better."""
    space, locked, operator = pencil.space, pencil.no_pairs(), make()
    maxiter = wanted.maxiter or RESTARTS_PER_UNKNOWN * space.size
    peak = 0 if guess is None else space.layout.largest(guess)
    for seed in range(2 * wanted.k + MOST_DETOURS):
        if len(locked.values) == space.size:
            return locked, pencil.no_pairs()
        transform, purify = operator.beside(locked)
        missing, bar = wanted.k - len(locked.values), -np.inf
        if missing <= 0:
            last = locked.take(wanted.ranking(locked.values, pencil.scales(locked) + pencil.floor)[[wanted.k - 1]])
            bar = float(operator.merit(operator.image(last.values))[0])
        is_guessed = peak > 0 and not seed
        start = purify(
            guess.to(space.device, space.dtype) / peak if guess is not None and is_guessed else space.noise(seed)
        )
        basis, are_wanted = lanczos(pencil, transform, locked.vectors, start, max(missing, 1), bar, wanted.tol, maxiter)
        if not basis.shape[1]:  # Solves see nothing of huge eigenvalues, and have found all the others.
            if is_guessed:
                continue
            if missing > 0:
                raise Unresolved(OUT_OF_REACH)
            return locked, pencil.no_pairs()
        try:
            found = pencil.ritz_pairs(purify(basis))
        except LinAlgError:
            raise Unresolved("lost its basis. Check that M is positive definite, and move any sigma") from None
        if missing <= 0 and are_wanted:
            rivals = last.joined(found)
            scales = pencil.scales(rivals) + pencil.floor
            if wanted.ranking(rivals.values, scales)[0] == 0 or np.ptp(rivals.values) <= pencil.tie * scales.min():
                return locked, found
        # A missed copy would be no better. But a guess may lack the best vector altogether, as a symmetric one can.
        if wanted.k == 1 and missing > 0 and are_wanted and not (wanted.needs_runner_up or is_guessed):
            return locked.joined(found), pencil.no_pairs()
        locked = locked.joined(found)
    raise Unresolved(f"met too many eigenvalues that blur the wanted ones: {pencil.remedy}")
