"""The part of the gradient that turns the returned eigenvectors into one another.

With X = V^H h, it is G[j, i] = (X - X^H)[j, i] / (2 (w[i] - w[j])), and G[i, i] = g[i]. Within a cluster that is 0 / 0,
and the limit is not zero if the loss weighs the vectors by their eigenvalues, as a heat kernel does. Autograd shows
that limit only if the copies differ, so in double precision the forward pass parts them. Single precision has no
digits to spare for that, and the limit is inferred from g.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.lu import Array
from sparsum.linalg._eigen.search import Spectrum, groups
from sparsum.linalg._eigen.space import Space, on_host

# Rounding cannot tell values apart within this share of their scales, or within two roundings of their dtype.
LEAST_GAP = 1e-12
# The roundings of many entries mostly cancel. They seldom reach this many times the root of their sum of squares.
DEVIATIONS = 8
# Relative to a value's reach. It costs the values their eleventh digit, and gives G six.
PARTING = 1e-10
# In roundings of a value's reach: under this gap, the quotient G has fewer than three digits.
BLURRED = 1000
# A smooth loss changes by at most this many times its size over a value's reach.
STEEPEST = 1e3
# The roundings that X - X^H may hold.
ROUNDINGS = 2
# Gradients that agree this well are equal.
SAME_GRADIENT = 1e-5
# How closely g must follow a form, to be taken for it.
FIT = 3e-3
ONE_VECTOR = "one of its vectors has no gradient: use only their span, as V @ V.mH does, or detach them"


@dataclass(frozen=True)
class Clusters:
    """Each array has an entry for each eigenvalue, in rising order."""

    labels: Array  # Equal within a cluster, whose vectors are treated as one span.
    ties: Array  # Equal among the copies of one value.
    is_cut: Array  # Whether a copy was left out.
    reaches: Array  # The distance over which a loss is expected to vary: the value's size, or its distance to the next.
    copies: list[list[int]]  # The places of values that are equal in double precision, whose vectors were mixed.
    scales: Array
    by_products: bool

    @classmethod
    def of(cls, space: Space, spectrum: Spectrum, eps: float) -> "Clusters":
        values, vectors, scales, others, by_products = spectrum
        widths = max(LEAST_GAP, 2 * eps) * scales
        distances = np.abs(values[:, None] - np.concatenate([values, others]))
        nearest = np.where(distances <= widths[:, None], np.inf, distances).min(1)
        reaches = np.maximum(np.abs(values), np.minimum(nearest, np.where(scales > 0, scales, nearest)))
        reaches[np.isinf(reaches)] = 1
        close = np.maximum(widths, max(2 * PARTING, BLURRED * eps) * reaches)
        # A tie refuses gradients, so it takes the likely rounding, where a cluster takes the worst.
        shares = (vectors.abs() / space.peaks(vectors)).square()
        likely = np.minimum(1, DEVIATIONS * on_host(space.norms(shares) / space.total(shares.sum(0)))) * scales
        same = np.maximum(LEAST_GAP * scales, 2 * eps * np.maximum(likely, np.abs(values)))
        labels, ties = spectrum.labels(close), spectrum.labels(same)
        has_copy_outside = (distances[:, len(values) :] <= same[:, None]).any(1)
        return cls(labels, ties, np.isin(ties, ties[has_copy_outside]), reaches, spectrum.copies(), scales, by_products)

    def parted(self, values: Array) -> Array:
        values = values.copy()
        for group in groups(self.labels):
            if not self.is_cut[group].all():  # Those have no gradient, and may be singular values of 0.
                values[group] += PARTING * self.reaches[group].min() * (np.array(group) - np.mean(group))
        return values


def _no_gradient(value: Tensor, cause: str) -> Exception:
    return LinAlgError(f"the eigenvalue {value.item():.6g} is repeated, or nearly so, and {cause}")


def check_copies(space: Space, clusters: Clusters, w: Tensor, g: Tensor, h: Tensor | None, eps: float) -> None:
    """Raises if the loss uses a part of a repeated eigenvalue's copies, which has no derivative."""
    has_vector = torch.zeros_like(g, dtype=torch.bool) if h is None else space.peaks(h) != 0
    for i in np.flatnonzero(clusters.is_cut).tolist():
        if has_vector[i] or g[i].abs() > eps * g.abs().max():
            raise _no_gradient(w[i], "k leaves out a copy, so there is no gradient: choose k to take all or none")
    for group in clusters.copies:
        if has_vector[group].any() and not has_vector[group].all():
            raise _no_gradient(w[group[0]], ONE_VECTOR)
    for group in groups(clusters.ties):
        # With the vectors in use, a symmetric loss may give each copy another g. Then `rotation` judges.
        if not has_vector[group].any():
            _check_alike(clusters, group, w, g, eps)


def _check_alike(clusters: Clusters, group: list[int], w: Tensor, g: Tensor, eps: float) -> None:
    slack = STEEPEST * max(eps, (w[group[-1]] - w[group[0]]).item() / clusters.reaches[group].min())
    low, high = g[group].aminmax()
    # At a loss's minimum, as a variance's, all of g comes from the gaps and cannot serve as their measure.
    is_stationary = low != 0 != high and high - low <= slack
    if high - low > max(slack, SAME_GRADIENT) * g.abs().max() and not is_stationary:
        raise _no_gradient(w[group[0]], "one copy has no gradient: use all the copies alike, or perturb A to part them")


def rotation(clusters: Clusters, w: Tensor, g: Tensor, X: Tensor, norms: Tensor, eps: float) -> Tensor:
    """G. `norms` has a row for h's columns and one for v's. `eps` is that of the dtype in which the loss saw w."""
    gaps = w - w[:, None]
    skew, is_close = (X - X.mH) / 2, torch.tensor(clusters.labels == clusters.labels[:, None], device=w.device)
    G = torch.where(is_close, 0, skew / torch.where(is_close, 1, gaps)) + g.diag_embed()
    for group in groups(clusters.labels):
        block, value = (torch.tensor(group, device=w.device)[:, None], group), w[group[0]]
        size = norms[:, group].amax(1).prod().item()
        if not size > 0:
            continue
        noise, reach = ROUNDINGS * eps * size, clusters.reaches[group].min()
        if (skew[block].abs() > size * STEEPEST * (eps + gaps[block].abs() / reach).clamp(max=eps**0.5 / 10)).any():
            raise _no_gradient(value, ONE_VECTOR)
        if eps < PARTING:  # The copies were parted.
            within = torch.where(skew[block].abs() > noise, skew[block] / gaps[block].where(gaps[block] != 0, 1), 0)
            # Weights on the span that set the copies' g apart would turn their vectors too.
            is_mixed = (X[block].triu(1).abs() > SAME_GRADIENT * size).any()
            if is_mixed and within.abs().max() < SAME_GRADIENT * (g[group].max() - g[group].min()):
                for tie in groups(clusters.ties[group]):
                    _check_alike(clusters, [group[i] for i in tie], w, g, eps)
        else:
            within = _inferred(value, g[group], X[block] - skew[block], noise * STEEPEST, reach)
        G = G.index_put((block[0], block[0].T), within - within.diag().diag(), accumulate=True)
        if G.requires_grad:
            G.register_hook(lambda _, value=value: _refuse_second_derivative(value))
    return G


def _refuse_second_derivative(value: Tensor) -> None:
    raise _no_gradient(value, "its vectors have only a first derivative: detach the gradient")


def _inferred(value: Tensor, g: Tensor, X: Tensor, noise: float, reach: float) -> Tensor:
    """G within a cluster, from its diagonal g. One weight f(w) on the span makes G a multiple of X."""
    diagonal, slack = X.diag().real, FIT * g.abs().max()
    if (X - diagonal.diag()).abs().max() <= noise and g.max() - g.min() <= slack:
        return torch.zeros_like(X)
    weighted = X * (g @ diagonal / (diagonal @ diagonal))
    is_weighted, is_plain = (weighted.diag().real - g).abs().max() <= slack, g.max() - g.min() <= slack
    if g.abs().max() * reach <= noise or (is_plain and not is_weighted):
        return torch.zeros_like(X)
    if is_weighted and not is_plain:
        return weighted
    raise _no_gradient(value, "single precision cannot tell how the loss weighs its vectors: convert A with .double()")
