"""Run on every rank: the iterative solvers give the serial solution and gradients, and fail together."""

from functools import partial
from unittest import mock

import pytest
import torch
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, check, distribute
from systems import bar, definite, general, penalised
from torch.linalg import LinAlgError

import sparsum as ss
import sparsum.distributed as sd
from sparsum.linalg import bicgstab, cg, expm_multiply, gmres, lsmr, minres
from sparsum.linalg._iterative import split

# Few unknowns mean few iterations, each of which waits for all ranks. From three ranks up, one holds no row.
SIZE = 5
CASES = [
    (cg, definite, "csr", torch.float64, (), ("even", "uneven"), None),
    (cg, definite, "csc", torch.complex128, (), ("uneven", "plain"), "jacobi"),
    (minres, definite, "csr", torch.float64, (2,), ("uneven", "even"), "jacobi"),
    (bicgstab, general, "csr", torch.complex128, (), ("uneven", "replicated"), lambda r: r / 2),
    (gmres, general, "csc", torch.complex128, (2,), ("uneven", "even"), "jacobi"),
    (gmres, general, "csr", torch.float64, (), ("replicated", "plain"), None),
]


def solutions_and_gradients():
    for method, build, format, dtype, columns, hows, M in CASES:
        operands = build(SIZE, format, dtype), dense(SIZE, *columns, dtype=dtype)
        assert isinstance(check(partial(method, rtol=1e-11, M=M), *operands, hows=hows), sd.DNDarray)


def least_squares_and_the_exponential():
    for shape, format, damp, columns in [((SIZE, 3), "csr", 0, ()), ((3, SIZE), "csc", 0.5, (2,))]:
        operands = ss.asarray(sparse(*shape, density=0.9), format=format), dense(shape[0], *columns)
        check(partial(lsmr, damp=damp, rtol=1e-11), *operands, hows=("uneven", "even"))
    check(expm_multiply, general(SIZE, "csc") / 20, dense(SIZE), hows=("uneven", "even"))


def cg_takes_two_sums_an_iteration():
    A, b, counts = distribute(bar(12), "even"), dense(12), []
    with mock.patch.object(split, "combined", wraps=split.combined) as combined:
        cg(A, b, M="jacobi", callback=lambda x: counts.append(combined.call_count))
    assert counts[5] - counts[1] == (8 if WORLD.size > 1 else 0)


def second_derivatives():
    def curvature(A, b):
        b = b.clone().requires_grad_()
        (slope,) = torch.autograd.grad(gmres(A, b, rtol=1e-11).square().sum(), b, create_graph=True)
        return slope

    check(curvature, general(SIZE), dense(SIZE), hows=("uneven", "plain"))


def a_guess_a_callback_and_a_matrix_as_preconditioner():
    A, b, iterates = definite(SIZE), dense(SIZE), []
    inverse = distribute(ss.asarray(A.to_dense().inverse()), "uneven")
    x = cg(distribute(A, "even"), b, x0=distribute(b, "uneven"), M=inverse, callback=iterates.append)
    assert len(iterates) == 1
    assert_same(iterates[0], x.gather())
    assert_same(x, ss.linalg.solve(A, b))


def a_penalty_on_one_rank_in_single_precision():
    A, b = penalised(bar(SIZE, torch.float32), [0], 1e30), torch.ones(SIZE)
    b[0] = 1e30
    torch.testing.assert_close(cg(distribute(A, "uneven"), b).gather(), ss.linalg.solve(A, b), rtol=1e-4, atol=0)


def errors_reach_every_rank():
    """Each fault lies in the last row alone."""
    ones = torch.ones(SIZE)

    def ending_in(number):
        return torch.cat([ones[1:], torch.tensor([number])])

    for last, b, options, error, message in [
        (torch.nan, ones, {}, ValueError, "A holds NaN"),
        (1, ending_in(torch.inf), {}, ValueError, "right-hand side holds NaN"),
        (-1, ones, {}, LinAlgError, "indefinite"),
        (0, ones, {"M": "jacobi"}, LinAlgError, "diagonal"),
        (2, ones, {"maxiter": 1}, LinAlgError, "residual"),
    ]:
        with pytest.raises(error, match=message):
            cg(distribute(ss.diags(ending_in(last)), "even"), distribute(b, "even"), **options)
    for direct in (ss.linalg.solve, torch.linalg.solve):
        with pytest.raises(NotImplementedError, match="gather"):
            direct(distribute(ss.eye(SIZE), "even"), ones)
    with pytest.raises(NotImplementedError, match="gather"):
        cg(ss.eye(SIZE), sd.array(ones, split=0))


def run():
    torch.manual_seed(0)
    if WORLD.size > 3:  # More ranks bring no new case, and wait long for one another on few cores.
        return
    solutions_and_gradients()
    least_squares_and_the_exponential()
    cg_takes_two_sums_an_iteration()
    second_derivatives()
    a_guess_a_callback_and_a_matrix_as_preconditioner()
    a_penalty_on_one_rank_in_single_precision()
    errors_reach_every_rank()
