"""Run on every rank: multigrid is as good as the serial one however the rows are cut, and all ranks fail together."""

from functools import partial
from unittest import mock

import pytest
import torch
from oracle import dense
from serial_oracle import WORLD, assert_same, check, distribute
from systems import definite, general
from torch.linalg import LinAlgError

import sparsum as ss
from sparsum.distributed import _comm
from sparsum.linalg import amg, cg, gmres, ilu
from sparsum.linalg._multigrid import split_seeds

# Iterations on several ranks, over those of the serial program.
MOST_GROWTH = 1.25


def grid(side, across=1.0):
    line = ss.diags([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side), dtype=torch.float64)
    eye = ss.eye(side, dtype=torch.float64)
    return (across * torch.kron(line, eye) + torch.kron(eye, line)).tocsr()


def shuffled(A):
    order = torch.randperm(len(A))
    return A[order][:, order].tocsr()


def truss(side):
    """It floats, and has two unknowns at a node."""
    points = torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 2)
    i, j = (torch.cdist(points, points) < 1.5).triu(1).nonzero().T
    along, bars = points[j] - points[i], torch.arange(len(i)).repeat(4)
    unknowns = torch.cat([2 * j, 2 * j + 1, 2 * i, 2 * i + 1])
    strain = ss.coo_tensor((bars, unknowns), torch.cat([along.T, -along.T]).flatten(), (len(i), 2 * side**2))
    turn = torch.stack([-points[:, 1], points[:, 0]], 1).view(-1, 1)
    return (strain.T @ strain).tocsr(), torch.cat([torch.eye(2, dtype=torch.float64).repeat(side**2, 1), turn], 1)


def iterations(A, b, near_null):
    steps = []
    x = cg(A, b, rtol=1e-8, M=amg(A, near_null=near_null), callback=steps.append)
    assert (A @ x - b).norm() <= 2e-8 * b.norm()
    return len(steps)


def iterations_hardly_grow():
    cases = [(shuffled(grid(24)), None, "uneven"), (*truss(15), "uneven"), (grid(24, across=1e3), None, "even")]
    for A, modes, how in cases[: 1 if WORLD.size > 3 else None]:
        b = A @ dense(len(A))
        split_modes = None if modes is None else distribute(modes, "even")
        found = iterations(distribute(A, how), distribute(b, how), split_modes)
        assert found <= MOST_GROWTH * iterations(A, b, modes)


def nodes_between_chains_of_ranks_find_aggregates():
    A, b = shuffled(grid(24)), dense(24**2)
    with mock.patch.object(split_seeds, "CHAIN", max(1, WORLD.size // 2)):
        found = iterations(distribute(A, "even"), distribute(b, "even"), None)
    assert found <= MOST_GROWTH * iterations(A, b, None)


def the_cycle_is_symmetric_and_differentiable():
    A = grid(9).float()
    M = amg(distribute(A.tocsc(), "uneven"))
    whole = (M @ torch.eye(81)).gather()
    torch.testing.assert_close(whole, whole.T)
    assert torch.linalg.eigvalsh(whole).min() > 0
    assert M.nbytes > 0
    b = distribute(torch.ones(81), "even").requires_grad_()
    M(b).sum().backward()
    assert_same(b.grad, whole.sum(0))


def solutions_and_gradients():
    check(partial(cg, rtol=1e-11, M="amg"), grid(6), dense(36, 2), hows=("uneven", "even"))
    check(partial(cg, rtol=1e-11, M="amg"), definite(5), dense(5), hows=("uneven", "plain"))
    fixed = grid(6).to_dense()
    fixed[7] = torch.eye(36)[7]
    check(partial(gmres, rtol=1e-11, M="amg"), ss.asarray(fixed, format="csc"), dense(36), hows=("uneven", "even"))
    operands = general(5, "csc", torch.complex128), dense(5, dtype=torch.complex128)
    check(partial(gmres, rtol=1e-11, M="ilu"), *operands, hows=("uneven", "even"))
    check(lambda A, b: cg(A, b, rtol=1e-11, M=amg(A)), grid(6), dense(36), hows=("replicated", "plain"))


def ilu_factors_the_diagonal_blocks():
    whole, b = grid(4), dense(16)
    A = distribute(whole, "uneven")
    owners = torch.bucketize(torch.arange(16), torch.tensor(A._partition.offsets[1:]), right=True)
    assert_same(ilu(A) @ b, ilu(ss.asarray(whole.to_dense() * (owners[:, None] == owners))) @ b)


def errors_reach_every_rank():
    """Each fault lies in the last rows alone."""

    def changed(value, columns=(35,)):
        A = grid(6).to_dense()
        A[35, columns] = A[columns, 35] = value
        return distribute(ss.asarray(A, format="csr"), "even")

    modes = distribute(torch.cat([torch.ones(35), torch.tensor([torch.inf])]), "even")
    for error, message, fault in [
        (ValueError, "A holds NaN", lambda: amg(changed(torch.nan))),
        (ValueError, "A holds NaN", lambda: ilu(changed(torch.nan))),
        (LinAlgError, "diagonal element 35 is -1", lambda: amg(changed(-1))),
        (LinAlgError, "negative eigenvalue", lambda: amg(changed(-9, [34]))),
        (ValueError, "near_null holds NaN", lambda: amg(changed(4), near_null=modes)),
        (RuntimeError, "near_null must have the shape", lambda: amg(changed(4), near_null=modes[1:])),
    ]:
        with pytest.raises(error, match=message) as caught:
            fault()
        assert len(set(_comm.objects_of_all(WORLD, repr(caught.value)))) == 1


def run():
    torch.manual_seed(0)
    iterations_hardly_grow()
    if WORLD.size > 3:  # More ranks bring no new case, and wait long for one another on few cores.
        return
    nodes_between_chains_of_ranks_find_aggregates()
    the_cycle_is_symmetric_and_differentiable()
    solutions_and_gradients()
    ilu_factors_the_diagonal_blocks()
    errors_reach_every_rank()
