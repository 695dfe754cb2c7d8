"""How eigenvectors move out of their span: each column of Z solves (A - w M) z = load, beside all the vectors."""

import numpy as np
import torch
from torch import Tensor

from sparsum._ops.create.generate import diags
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.solve import solve
from sparsum.linalg._eigen.clusters import Clusters
from sparsum.linalg._eigen.columns_cg import solve_columns
from sparsum.linalg._eigen.pencil import MOST_ROUNDINGS
from sparsum.linalg._eigen.space import Space
from sparsum.linalg._layout import Operator

# The relative residual in double precision. The error is at most this times the spectrum's width over the gap.
TOLERANCE = 1e-12


def by_products(
    space: Space,
    A: Operator,
    M: Operator,
    precondition: Operator | None,
    w: Tensor,
    v: Tensor,
    loads: Tensor,
    scales: Tensor,
    eps: float,
    product_eps: float,
) -> Tensor:
    """Beside the vectors of the outermost eigenvalues, A - w M is definite. So conjugate gradients apply.

    `w` and `scales` have an entry for each load. `eps` is that of the result's dtype.
    """
    # Vectors that were rounded to single precision would give no exact projection.
    v = v @ torch.linalg.inv(torch.linalg.cholesky(space.inner(v, M(v)))).mH
    weighted = M(v)

    def unloaded(forces: Tensor) -> Tensor:
        return torch.addmm(forces, weighted, space.inner(v, forces), alpha=-1)

    def direction(residuals: Tensor) -> Tensor:
        z = residuals if precondition is None else precondition(residuals)
        return z if z is residuals and weighted is v else torch.addmm(z, v, space.inner(weighted, z), alpha=-1)

    def shifted(z: Tensor) -> Tensor:
        return A(z).addcmul_(M(z), w, value=-1)

    # A load that a second projection still shrinks lay wholly along the vectors, and what is left is rounding.
    once = unloaded(loads)
    twice, rounding = unloaded(once), MOST_ROUNDINGS * product_eps * scales
    loads = twice * (2 * space.peaks(twice) > space.peaks(once))
    z = solve_columns(space, shifted, loads, max(TOLERANCE, eps), rounding, direction, unloaded)
    if z is None:
        raise LinAlgError(
            "the solve for the vectors' gradient did not converge. A value that k leaves out may lie too near one that "
            "it takes: raise k, and use the vectors that you need. A preconditioner must be positive definite"
        )
    return z


def by_factors(
    A: Tensor, M: Tensor, clusters: Clusters, w: Tensor, v: Tensor, loads: Tensor, used: list[int]
) -> Tensor:
    """For the eigenvalues at the places `used`, each of which has a load and costs a factorisation."""
    columns = []
    for i, load in zip(used, loads.T, strict=True):
        cluster = v[:, np.flatnonzero(clusters.labels == clusters.labels[i]).tolist()]
        columns.append(_by_factors(A, M, w[i], cluster, clusters.reaches[i], load))
    return torch.stack(columns, 1)


def _by_factors(A: Tensor, M: Tensor, value: Tensor, cluster: Tensor, reach: float, load: Tensor) -> Tensor:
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
    except LinAlgError as error:
        raise LinAlgError(
            f"the eigenvalue {value.item():.6g} is repeated and k leaves out a copy, so its eigenvector has no "
            "gradient: choose k to take all the copies or none"
        ) from error
    small = border.mH @ solved
    compliance = torch.cat([torch.zeros_like(stiffness), 1 / stiffness]).diag()
    return solved[:, 0] - solved[:, 1:] @ torch.linalg.solve(small[:, 1:] - compliance, small[:, 0])  # type: ignore[no-any-return]
