"""Run on every rank: eigsh and svds give the serial values and gradients, and fail together."""

import pytest
import torch
from oracle import sparse
from serial_oracle import WORLD, check, distribute, gathered
from systems import bar, general
from torch.linalg import LinAlgError

import sparsum as ss
from sparsum.linalg import eigsh, svds

# The least that is not solved densely. Every step waits for all ranks, so matrices are made to converge in few.
SIZE = 21


def few_values(dtype, format, size=SIZE):
    """Three eigenvalues stand above one that fills the rest."""
    vectors = torch.linalg.qr(torch.randn(size, 3, dtype=dtype)).Q
    return ss.asarray(vectors * torch.tensor([5, 3, 2]) @ vectors.mH + torch.eye(size), format=format)


def flat(*results):
    return torch.cat([gathered(x).flatten() for x in results])


def values_and_gradients():
    check(lambda A: flat(*eigsh(A, 2)), few_values(torch.complex128, "csc"), hows=["uneven"])
    M = ss.eye(5, dtype=torch.float64) + bar(5) / 9
    check(
        lambda A, M: flat(*eigsh(A, 1, M=M, which="SA")), bar(5) + ss.diags(M[0].to_dense()), M, hows=["uneven", "even"]
    )
    for shape, dtype, format, center in [
        ((7, 4), torch.float64, "csr", True),
        ((6, 4), torch.complex128, "csc", False),
    ]:
        A = sparse(*shape, dtype=dtype, format=format, density=0.8)
        check(lambda A, center=center: flat(*svds(A, 2, center=center)), A, hows=["uneven"])


def second_derivatives():
    def curvature(A, weights):
        U, s, _ = svds(A * weights, 1, center=True)
        return torch.autograd.grad(gathered(U)[0] * s, weights, create_graph=True)[0]

    A = sparse(5, 3, dtype=torch.float64, format="csr", density=0.8)
    check(curvature, A, torch.rand(3, dtype=A.dtype), hows=["uneven", "plain"])


def errors_reach_every_rank():
    last = ss.diags(torch.tensor([1, 1, 1, 1, torch.nan]))
    for function, A, options, error, message in [
        (eigsh, last, {}, ValueError, "A holds NaN"),
        (svds, last, {}, ValueError, "A holds NaN"),
        (eigsh, general(5), {}, LinAlgError, "symmetric"),
        (eigsh, bar(5), {"sigma": 0}, NotImplementedError, "gather"),
    ]:
        with pytest.raises(error, match=message):
            function(distribute(A, "even"), 2, **options)
    w, _ = eigsh(distribute(bar(5), "even").requires_grad_(), 1)
    with pytest.raises(ValueError, match="different gradients"):
        (w * WORLD.rank).sum().backward()


def run():
    torch.manual_seed(0)
    if WORLD.size in (2, 3):  # More ranks bring no new case, and wait long for one another on few cores.
        values_and_gradients()
        second_derivatives()
        errors_reach_every_rank()
