"""Cholesky's route through the direct solvers: when it is taken, what is kept, and what it refuses."""

import gc
import io
import pickle
import weakref
from unittest.mock import Mock

import pytest
import torch
from oracle import check, dense
from systems import bar, definite, general, poisson, relative_residual
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum._kernels import arrays
from sparsum._kernels.host import cholesky as kernels
from sparsum.linalg._direct import batches, progress, structure, superlu
from sparsum.linalg._direct.factors import Factors


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly steps that are taken."""
    made = []

    def watch(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: made.append(name.strip("_")) or function(*args))

    for step in [(kernels, "analyse"), (kernels, "factor"), (superlu, "_superlu"), (Factors, "probed")]:
        watch(*step)
    return made


def cube(side):
    return (torch.kron(poisson(side), ss.eye(side).double()) + torch.kron(ss.eye(side**2).double(), bar(side))).tocsr()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_one_factor_serves_every_solve_and_gradient(format, dtype, calls):
    A, b = definite(9, format, dtype).requires_grad_(), dense(9, 2, dtype=dtype)
    D, factors = A.detach().to_dense().requires_grad_(), ss.linalg.cholesky(A)
    for trans, matrix in {"N": D, "T": D.T, "H": D.mH}.items():
        found, expected = factors.solve(b, trans=trans), torch.linalg.solve(matrix, b)
        assert_close(found, expected)
        with torch.no_grad():
            assert torch.equal(factors.solve(b, trans=trans), found)
        for x in (found, expected):
            x.abs().sum().backward()
    assert_close(A.grad.values(), D.grad[tuple(A.indices())])
    assert calls == ["analyse", "factor"]


def test_a_cubes_analysis_is_kept_shared_and_changes_no_bits(calls):
    A, b = cube(14), dense(14**3)
    first = ss.linalg.solve(A, b)
    assert relative_residual(A, first, b) < 1e-13
    for other in (A, A.T, A.with_values(A.values().clone()), A + 0 * ss.eye(len(A), dtype=A.dtype)):
        assert torch.equal(ss.linalg.solve(other, b), first)
    assert calls == ["analyse", *["factor"] * 5]


def test_an_analysis_is_bounded_and_dies_with_its_pattern(calls, monkeypatch):
    A = ss.asarray(poisson(5).to_dense())
    monkeypatch.setattr(structure, "CACHE_ALLOWANCE_BYTES", 0)
    monkeypatch.setattr(structure, "MOST_TIMES_OWN_SIZE", 0)
    assert torch.logdet(A) == torch.logdet(A)
    assert calls.count("analyse") == 2
    kept = weakref.ref(structure.structure_of(A._pattern))
    del A
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("left", [True, False])
def test_a_batch_on_one_pattern_shares_one_analysis(calls, monkeypatch, left):
    monkeypatch.setattr(batches, "FEWEST_TO_SHARE", 1)
    A = torch.stack([definite(6, dtype=torch.complex128)] * 3) * torch.tensor([1, 2, -3])[:, None, None]
    B = dense(2, 1, 6, 6, dtype=A.dtype)
    torch.linalg.solve(A, B, left=left)
    assert calls == ["analyse", "factor", "factor", "superlu", "probed"]
    check(lambda A, B: torch.linalg.solve(A, B, left=left), A, B)
    assert calls.count("analyse") == 1


def rounded_unevenly(dtype):
    B = (general(40) * dense(40).exp()).to(dtype)
    A = B.T @ ss.diags(torch.rand(40, dtype=dtype) + 1) @ B
    assert (A != A.T).any()
    return A


def stored_on_one_side(dtype):
    return poisson(4, dtype) + ss.coo_tensor(torch.tensor([[0, 9], [15, 2]]), torch.zeros(2, dtype=dtype), (16, 16))


@pytest.mark.parametrize("build", [rounded_unevenly, stored_on_one_side])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_symmetry_need_not_be_exact(build, dtype, calls):
    A = build(dtype)
    b, factors = dense(len(A), dtype=dtype), ss.linalg.cholesky(A)
    assert relative_residual(A, factors.solve(b), b) < 1e4 * torch.finfo(dtype).eps
    assert_close(factors.selected_inverse().values(), A.to_dense().inverse()[tuple(A.indices())], rtol=1e-3, atol=1e-5)
    assert "superlu" not in calls


def test_the_residual_is_that_of_the_matrix_as_it_is():
    """Beside a penalty, a difference of 1 is within rounding."""
    A = ss.asarray([[1e30, 0], [-1, 2]], dtype=torch.float64)
    for matrix in (A, A.T):
        b = torch.tensor([1e30, 1], dtype=A.dtype)
        assert_close(ss.linalg.solve(matrix, b), torch.linalg.solve(matrix.to_dense(), b))


def spoilt(row, column, value):
    matrix = torch.eye(6, dtype=torch.float64) * 2
    matrix[3, 4] = matrix[4, 3] = 1
    matrix[row, column] = value
    return matrix


@pytest.mark.parametrize(
    ("matrix", "message", "tried"),
    [
        (spoilt(4, 3, 1.5), r"not symmetric: in row 4, A\[4, 3\] is 1.5 but A\[3, 4\] is 1.0", []),
        (spoilt(1, 5, 1e-9), r"not symmetric: in row 5, A\[5, 1\] is 0.0 but A\[1, 5\] is 1e-09", []),
        (spoilt(0, 0, 2) + 1j * torch.eye(6), r"not Hermitian: in row 0, .* which is not real", []),
        (spoilt(2, 2, -1), "not positive definite: in row 2, the diagonal holds -1", []),
        (spoilt(3, 3, 0.25), "not positive definite: in row [34], elimination", ["analyse", "factor"]),
    ],
)
def test_cholesky_names_the_row_where_solve_falls_back(matrix, message, tried, format, calls):
    matrix = matrix.to(torch.get_default_device())
    A, b = ss.asarray(matrix, format=format), dense(6, dtype=matrix.dtype)
    assert_close(ss.linalg.solve(A, b), torch.linalg.solve(matrix, b))
    assert calls == [*tried, "superlu", "probed"]
    with pytest.raises(LinAlgError, match=message):
        ss.linalg.cholesky(A)


@pytest.mark.parametrize("contrast", [1e9, 1e12])
def test_a_floating_bar_is_singular_however_its_stiffness_varies(contrast):
    n = 400
    differences = ss.diags([-1.0, 1], offsets=[0, 1], shape=(n - 1, n), dtype=torch.float64)
    for _ in range(8):  # Rounding decides whether the last pivot is positive.
        springs = (1 + torch.rand(n - 1, dtype=torch.float64)) * contrast ** torch.linspace(0, 1, n - 1).double()
        for stiffness in (springs, springs.flip(0)):
            with pytest.raises(LinAlgError, match="singular"):
                ss.linalg.solve(differences.T @ ss.diags(stiffness) @ differences, torch.ones(n, dtype=torch.float64))


@pytest.mark.parametrize("make", [definite, general])
def test_factors_of_either_kind_can_be_pickled(make):
    factors, b = ss.linalg.factorize(make(12).double()), dense(12, dtype=torch.float64)
    assert torch.equal(pickle.loads(pickle.dumps(factors)).solve(b), factors.solve(b))


def test_a_huge_solution_betrays_what_the_pivots_hide():
    """The condition number is about 4 ** n. Eliminated from one of its ends, every pivot is 1."""
    L = ss.diags([1.0, -2], offsets=[0, -1], shape=(27, 27), dtype=torch.float64)
    for A in (L @ L.T, L.T @ L):
        with pytest.raises(LinAlgError, match="condition number"):
            ss.linalg.solve(A, torch.ones(27, dtype=L.dtype))


def test_a_factor_too_large_is_refused_before_it_is_made(calls, monkeypatch):
    A = poisson(10)
    monkeypatch.setattr(arrays, "_capacity", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"100 rows would have [\d,]+ entries and need [\d,]+ bytes.*Use cg"):
        ss.linalg.factorize(A)
    assert calls == ["analyse"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = Mock(return_value=is_terminal)
    for name in ("LEAST_WORK", "DELAY"):
        monkeypatch.setattr(progress, name, 0)
    monkeypatch.setattr("sys.stderr", screen)
    ss.linalg.cholesky(poisson(10))
    assert ("factoring" in screen.getvalue()) == is_terminal


def test_eigsh_shifts_by_cholesky(calls):
    A = poisson(8)
    assert_close(ss.linalg.eigsh(A, 3, sigma=0)[0], torch.linalg.eigvalsh(A.to_dense())[:3])
    assert "factor" in calls
    assert "superlu" not in calls
