import functools

import pytest
import torch
from systems import bar, definite, free_body, general, laplacian, penalised, poisson, relative_residual
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import amg, bicgstab, cg, gmres, ilu

double = torch.float64


def eye(n):
    return ss.eye(n, dtype=double)


def graph(first, second, weights, n):
    links = ss.coo_tensor((first, second), weights.to(double), (n, n))
    return (ss.diags((links + links.T).sum(1)) - links - links.T).tocsr()


def stretched(side):
    return torch.kron(eye(side), bar(side)) + 1e-3 * torch.kron(bar(side), eye(side))


def cube(side):
    return torch.kron(eye(side), poisson(side)) + torch.kron(bar(side), eye(side**2))


def rough(side, decades=3):
    """Conductivities that vary from cell to cell, with one side held."""
    i, j = poisson(side).triu(1).indices()
    k = 10 ** (decades * torch.rand(side**2, dtype=double))
    return graph(i, j, 2 / (1 / k[i] + 1 / k[j]), side**2) + ss.diags((torch.arange(side**2) < side).double())


def island(side, contrast):
    """A square that conducts far better than what surrounds it."""
    i, j = poisson(side).triu(1).indices()
    is_inside = ((torch.cartesian_prod(*[torch.arange(side)] * 2) - side // 2).abs() < side // 4).all(1)
    weights = torch.where(is_inside[i] & is_inside[j], 1.0, 1 / contrast)
    return graph(i, j, weights, side**2) + ss.diags((torch.arange(side**2) < side).double() / contrast)


def social(n):
    """Hubs, and no locality."""
    first, second = torch.arange(n).repeat(4), (n * torch.rand(4 * n) ** 4).long()
    return graph(first, second, torch.ones(4 * n), n)


def with_hub(side):
    n = side**2
    spokes = graph(torch.arange(n), torch.full((n,), n), torch.full((n,), 1e-3), n + 1)
    return torch.block_diag(poisson(side), eye(1)) + spokes


def rescaled(A, decades):
    units = 10 ** (decades * (2 * torch.rand(len(A), dtype=double) - 1))
    return A * units * units[:, None], 1 / units


def rigid_motions(side):
    points, axes = torch.cartesian_prod(*[torch.arange(side, dtype=double)] * 3), torch.eye(3, dtype=double)
    turns = [torch.linalg.cross(axis.expand_as(points), points).flatten() for axis in axes]
    return torch.cat([axes.repeat(len(points), 1), torch.stack(turns, 1)], 1)


def iterations(A, M, solver=cg, rtol=1e-8):
    b, steps = A @ torch.randn(len(A), dtype=A.dtype), []
    x = solver(A, b, rtol=rtol, M=M, maxiter=200, callback=steps.append)
    assert relative_residual(A / b.abs().max(), x, b / b.abs().max()) <= 1.01 * rtol
    return len(steps)


def nbytes(A):
    return A.nnz * (4 + A.dtype.itemsize) + 4 * len(A)


def as_dense(M):
    return M @ torch.eye(M.shape[0], dtype=M.dtype)


# name: (the matrix, or it and its near-null vectors; the most iterations)
SYSTEMS = {
    "small square": (lambda: poisson(30), 9),
    "large square": (lambda: poisson(200), 9),
    "cube": (lambda: cube(20), 9),
    "bar": (lambda: bar(20_000), 12),
    "stretched": (lambda: stretched(100), 9),
    "rough": (lambda: rough(100), 14),
    "island": (lambda: island(60, 1e10), 20),
    "Neumann": (lambda: laplacian(60), 12),
    "floating parts": (lambda: torch.block_diag(laplacian(30), *[laplacian(2)] * 20, laplacian(9)), 12),
    "isolated nodes": (lambda: torch.block_diag(laplacian(30), (0 * eye(500)).eliminate_zeros(), 0 * eye(5)), 12),
    "Dirichlet rows": (lambda: torch.block_diag(1e9 * poisson(30), eye(500)), 10),
    "penalties": (lambda: penalised(laplacian(40), list(range(0, 1600, 41)), 1e30), 12),
    "social graph": (lambda: social(4000), 16),
    "hub": (lambda: with_hub(60), 12),
    "positive links": (lambda: poisson(30).abs() + 4 * eye(900), 11),
    "huge": (lambda: 1e200 * poisson(30), 9),
    "minute": (lambda: 1e-200 * poisson(30), 9),
    "mixed units": (lambda: rescaled(poisson(40), 4), 14),
    "CSC": (lambda: poisson(30).tocsc(), 9),
    "COO": (lambda: poisson(30).tocoo(), 9),
    "free body": (lambda: (free_body(8), rigid_motions(8)), 12),
    "body on rollers": (lambda: (penalised(free_body(8), list(range(0, 192, 3)), 1e20), rigid_motions(8)), 14),
    "repeated modes": (lambda: (poisson(30), torch.ones(900, 2)), 10),
    "blocks": (lambda: torch.kron(poisson(30), ss.asarray(torch.tensor([[2, 1], [1, 2]], dtype=double))), 14),
}


@pytest.mark.host
@pytest.mark.parametrize("name", SYSTEMS)
def test_multigrid_takes_few_iterations_and_little_memory(name):
    make, most = SYSTEMS[name]
    A, near_null = made if isinstance(made := make(), tuple) else (made, None)
    M = amg(A, near_null=near_null)
    assert iterations(A, M) <= most
    assert M.nbytes <= 4 * nbytes(A)


@pytest.mark.parametrize("make", [poisson, laplacian])
@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_single_precision(make, unit):
    A = unit * make(40, torch.float32)
    b, steps = A @ torch.randn(1600), []
    x = cg(A, b, M="amg", callback=steps.append)
    assert relative_residual(A.double(), x.double(), b.double()) < 2e-5
    assert len(steps) <= 7


@pytest.mark.host
def test_rounding_does_not_make_a_floating_part_look_indefinite():
    A = torch.block_diag(*[laplacian(side, torch.float32) / 3 for side in (150, 40, 20, 10, 5)])
    assert iterations(A, "amg", rtol=1e-5) <= 8


def test_the_cycle_is_symmetric_and_contracts_the_error():
    A = rough(16)
    M = as_dense(amg(A))
    assert_close(M, M.T, rtol=0, atol=1e-5 * M.max())
    eigenvalues = torch.linalg.eigvals(M @ A.to_dense()).real
    assert 0.3 < eigenvalues.min() <= eigenvalues.max() < 1.001


def test_rows_that_fix_an_unknown_need_not_have_their_columns_cleared():
    is_fixed = torch.arange(900) % 30 == 0
    A = 1e3 * poisson(30) * ~is_fixed[:, None] + ss.diags(is_fixed.double())
    assert iterations(A, "amg", bicgstab) <= 12


@pytest.mark.parametrize("change", [lambda A: 3 * A, lambda A: A + eye(1600), lambda A: stretched(40).tocsr()])
def test_a_known_pattern_gives_the_bits_of_a_fresh_one(change):
    A, b = poisson(40), torch.randn(1600, dtype=double)
    before = amg(A)
    expected = before(b)
    changed = A.with_values(change(A).values())
    fresh = ss.asarray(changed.cpu().to_scipy()).to(b.device)
    assert torch.equal(amg(changed)(b), amg(fresh)(b))
    assert torch.equal(amg(A)(b), expected)
    A.mul_(2)
    assert torch.equal(before(b), expected)


def test_a_known_pattern_keeps_the_patterns_of_its_products():
    A = poisson(40).cpu()
    first, second = (amg(matrix)._hierarchy.levels for matrix in (A, A.with_values(3 * A.values())))
    assert len(first) > 1
    assert all(old.prolongator.pattern is new.prolongator.pattern for old, new in zip(first, second, strict=True))


@pytest.mark.parametrize("make", [amg, ilu])
@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_modes_change_nothing(make, mode):
    A, b = poisson(12, torch.float32), torch.randn(144, 2)[:, 0]
    with mode():
        found = make(A)(b)
    assert torch.equal(found, make(A)(b))


def test_printing_shows_the_levels():
    lines = str(amg(poisson(30))).splitlines()
    assert lines[2].split() == ["0", "900", "4,380"]
    assert lines[-1].split()[0] == str(len(lines) - 3) != "0"


@pytest.mark.parametrize("make", [amg, ilu])
@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_tiny_matrices_are_solved_outright(make, n):
    A = bar(5)[:n, :n]
    assert_close(as_dense(make(A)), A.to_dense().inverse(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("make", [amg, ilu])
def test_columns_are_independent_whatever_their_sizes(make):
    M, units = make(poisson(12)), torch.tensor([1e-100, 0, 1e100], dtype=double)
    b = torch.randn(144, dtype=double)
    found = M @ (b[:, None] * units)
    assert_close(found / units.where(units > 0, 1), M(b)[:, None] * (units > 0), rtol=1e-4, atol=1e-5)
    assert_close(torch.func.vmap(M)(torch.stack([b, -b]))[1], -M(b), rtol=1e-4, atol=1e-5)
    assert M(found[:, :0]).shape == (144, 0)


def dense_ilu(A):
    """L U, by elimination that leaves A's zeros alone."""
    work, n = A.clone(), len(A)
    for k in range(n):
        work[k + 1 :, k] /= work[k, k]
        work[k + 1 :, k + 1 :] -= work[k + 1 :, k, None] * work[k, k + 1 :] * (A[k + 1 :, k + 1 :] != 0)
    return (work.tril(-1) + torch.eye(n)) @ work.triu()


@pytest.mark.parametrize("dtype", [double, torch.complex128])
@pytest.mark.parametrize(("make", "kind"), [(general, "LU"), (definite, "Cholesky")])
def test_incomplete_factors_match_dense_elimination(make, kind, dtype):
    A = make(30, "csc", dtype)
    M = ilu(A)
    assert f"({kind}," in repr(M)
    assert_close(as_dense(M), dense_ilu(A.to_dense()).inverse())
    assert torch.autograd.gradcheck(M, torch.randn(30, 2, dtype=dtype, requires_grad=True), fast_mode=True)


def kershaw():
    """Positive definite, but incomplete Cholesky meets a negative pivot."""
    return ss.asarray(torch.tensor([[3, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]], dtype=double))


def saddle(side):
    B = eye(side**2)[::7]
    return torch.cat([torch.cat([0 * eye(len(B)), B], 1), torch.cat([B.T, poisson(side)], 1)])


@pytest.mark.parametrize(
    ("make", "solver", "most"),
    [
        (lambda: poisson(30), cg, 36),
        (kershaw, cg, 4),
        (lambda: torch.block_diag(laplacian(2), 0 * eye(2), bar(2).abs() - eye(2)), cg, 6),
        (lambda: penalised(laplacian(20), [0, 7], 1e30), cg, 50),
        (lambda: with_hub(30).flip(0, 1), cg, 40),
        (lambda: poisson(30) + 5 * ss.diags([-1.0, 1], offsets=[-1, 0], shape=(900, 900), dtype=double), bicgstab, 30),
        (lambda: saddle(10), gmres, 3),
        (lambda: 1e200 * general(50), bicgstab, 8),
    ],
)
def test_incomplete_factors_precondition(make, solver, most):
    assert iterations(make(), "ilu", solver) <= most


@pytest.mark.parametrize(
    ("solver", "make", "M"),
    [
        (cg, lambda: poisson(6), "amg"),
        (cg, lambda: poisson(6), amg),
        (gmres, lambda: general(12, dtype=torch.complex128), "ilu"),
        (bicgstab, lambda: general(12), ilu),
    ],
)
def test_gradients(solver, make, M):
    A = make().requires_grad_()
    b = torch.randn(len(A), dtype=A.dtype, requires_grad=True)
    dense = A.detach().to_dense().requires_grad_()
    found = torch.autograd.grad(solver(A, b, rtol=1e-12, M=M if isinstance(M, str) else M(A)).norm(), (A, b))
    expected = torch.autograd.grad(torch.linalg.solve(dense, b).norm(), (dense, b))
    assert_close((found[0].to_dense(), found[1]), (expected[0] * (dense != 0), expected[1]))


@pytest.mark.parametrize("M", ["ilu", ilu])
def test_the_backward_solve_uses_the_adjoint(M):
    """The factors of a tridiagonal matrix are exact, so one iteration is enough each way."""
    A = ss.diags([-3j, 4, 0.5], offsets=[-1, 0, 1], shape=(50, 50), dtype=torch.complex128)
    b = torch.randn(50, dtype=A.dtype, requires_grad=True)
    bicgstab(A, b, rtol=1e-12, maxiter=1, M=M if isinstance(M, str) else M(A)).real.sum().backward()
    assert_close(A.mH @ b.grad, torch.ones_like(b))


@pytest.mark.parametrize("make", [amg, ilu])
def test_under_torch_func_the_name_serves(make):
    A, b = poisson(6), torch.ones(36, dtype=double)

    def loss(values, M):
        matrix = A.with_values(values)
        return cg(matrix, b, rtol=1e-12, M=M(matrix)).sum()

    gradient = functools.partial(torch.func.grad(loss), A.values())
    assert_close(gradient(lambda _: make.__name__), gradient(lambda _: None))
    assert_close(gradient(lambda _: make(A)), gradient(lambda _: None))
    with pytest.raises(NotImplementedError, match=f'M="{make.__name__}"'):
        gradient(make)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda A: amg(-A), LinAlgError, "diagonal element 0 is -4"),
        (lambda A: amg(A - 4 * eye(400)), LinAlgError, "diagonal element 0 is 0"),
        (lambda A: amg(A - 0.5 * eye(400)), LinAlgError, "negative eigenvalue"),
        (lambda A: amg(A + 1e100 * (A.triu(1) + A.tril(-1))), LinAlgError, "larger than the diagonal"),
        (lambda A: amg(A + A.triu()), LinAlgError, "symmetric"),
        (lambda A: amg(A.to(torch.complex128)), NotImplementedError, "real matrix"),
        (lambda A: amg(penalised(A, [3], torch.inf)), ValueError, "A holds NaN"),
        (lambda A: ilu(penalised(A, [3], torch.nan)), ValueError, "A holds NaN"),
        (lambda A: amg(A[:5]), RuntimeError, "square"),
        (lambda A: ilu(A.to_dense()), TypeError, "sparse"),
        (lambda A: amg(A, near_null=torch.ones(3, 400)), RuntimeError, r"\(400, k\)"),
        (lambda A: amg(A, near_null=torch.zeros(400)), ValueError, "column 0"),
        (lambda A: amg(A, near_null=torch.full((400,), torch.nan)), ValueError, "near_null holds NaN"),
        (lambda A: amg(A)(torch.ones(400)), RuntimeError, "float32"),
        (lambda A: ilu(A)(torch.ones(3, dtype=double)), RuntimeError, "shape"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(poisson(20))
