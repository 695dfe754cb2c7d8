"""Direct solves, and what all solvers share."""

from functools import partial
from unittest.mock import Mock

import pytest
import scipy.sparse.csgraph
import scipy.sparse.linalg
import torch
from oracle import HUGE, check, check_stays_sparse, dense, gradcheck, sparse
from systems import definite, general, laplacian, poisson, relative_residual
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum._kernels.host.matching import structural_rank
from sparsum.linalg._direct import ordering, superlu

DOUBLES = [torch.float64, torch.complex128]
SOLVERS = {
    "solve": ss.linalg.solve,
    "factorize": lambda A, b: ss.linalg.factorize(A).solve(b),
    **{name: partial(getattr(ss.linalg, name), rtol=1e-13) for name in ("cg", "minres", "bicgstab", "gmres")},
}
solvers = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


def matrix_for(solver, *args):
    return (definite if solver in (SOLVERS["cg"], SOLVERS["minres"]) else general)(*args)


def as_torch_does(solver):
    return lambda A, b: (solver if isinstance(A, ss.SparseTensor) else torch.linalg.solve)(A, b)


@solvers
@pytest.mark.parametrize("dtype", DOUBLES)
@pytest.mark.parametrize("columns", [(), (3,)])
def test_values_and_gradients_are_dense_torchs(solver, format, dtype, columns):
    check(as_torch_does(solver), matrix_for(solver, 9, format, dtype), dense(9, *columns, dtype=dtype), is_sparse=False)


@solvers
@pytest.mark.parametrize("dtype", DOUBLES)
def test_first_second_and_forward_derivatives(solver, dtype):
    gradcheck(solver, matrix_for(solver, 5, "csr", dtype), dense(5, 2, dtype=dtype))


@solvers
def test_nothing_densifies(solver):
    A = ss.diags([-1.0, 50, -1], offsets=[-1, 0, 1], shape=(HUGE // 10,) * 2, dtype=torch.float64)
    check_stays_sparse(solver, A.requires_grad_(), dense(HUGE // 10).requires_grad_())


@solvers
def test_torch_func(solver):
    A, B = matrix_for(solver, 6), dense(4, 6)
    inverse, scales = A.to_dense().inverse(), torch.tensor([[1.0], [2], [3], [4]])
    assert_close(torch.func.vmap(lambda b: solver(A, b))(B), B @ inverse.T)
    assert_close(torch.func.jacrev(lambda b: solver(A, b))(B[0]), inverse)
    assert_close(torch.func.jacfwd(lambda b: solver(A, b))(B[0]), inverse)

    def loss(solve, values, b):
        return solve(A.with_values(values), b).square().sum()

    found, expected = (
        torch.func.vmap(torch.func.grad(partial(loss, solve)))(scales * A.values(), B)
        for solve in (solver, lambda A, b: torch.linalg.solve(A.to_dense(), b))
    )
    assert_close(found, expected)


@solvers
def test_empty_and_zero_right_sides(solver):
    A = definite(4)
    assert solver(A, dense(4, 0)).shape == (4, 0)
    assert solver(A[:0, :0], dense(0)).shape == (0,)
    assert not solver(A, 0 * dense(4)).any()


@solvers
def test_foreign_operands_and_modes(solver):
    A, b = definite(5), dense(5)
    expected = torch.linalg.solve(A.to_dense(), b)
    for operands in [(A.to_scipy(), b), (A.to_native(), b), (A, ss.asarray(b))]:
        assert_close(solver(*operands), expected)
    with torch.inference_mode():
        assert_close(solver(A * 1, b * 1), expected)


@solvers
def test_a_gradient_that_overflowed_passes_through(solver):
    b = dense(5).requires_grad_()
    (solver(definite(5), b) * torch.inf).sum().backward()
    assert b.grad.isnan().all()


def test_a_write_before_backward_is_noticed():
    A = general(5).requires_grad_()
    x = ss.linalg.solve(A, dense(5))
    with torch.no_grad():
        A.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        x.sum().backward()


BAD_INPUT = [
    (lambda A, b: (A[:, :4], b), RuntimeError, r"square matrix.*\(5, 4\)"),
    (lambda A, b: (A[0], b), RuntimeError, "square matrix"),
    (lambda A, b: (A, b[:4]), RuntimeError, r"right-hand side.*5.*\(4,\)"),
    (lambda A, b: (A, b[0]), RuntimeError, "right-hand side"),
    (lambda A, b: (A, b.float()), RuntimeError, "float64 but b is torch.float32"),
    (lambda A, b: (A.long(), b.long()), RuntimeError, "precision.*int64"),
    (lambda A, b: (A * torch.nan, b), ValueError, "A holds NaN"),
    (lambda A, b: (A.with_values(A.values() / 0), b), ValueError, "A holds NaN or infinity"),
    (lambda A, b: (A, b / 0), ValueError, "right-hand side holds NaN or infinity"),
    (lambda A, b: (A + 1, b), ValueError, "fill_value"),
    (lambda A, b: (A.to_dense(), b), TypeError, "ss.asarray"),
    (lambda A, b: (A, b.numpy()), TypeError, "as_tensor"),
]


@pytest.mark.host
@solvers
@pytest.mark.parametrize(("spoil", "error", "message"), BAD_INPUT)
def test_bad_input(solver, spoil, error, message):
    with pytest.raises(error, match=message):
        solver(*spoil(definite(5), dense(5)))


@pytest.mark.parametrize(
    ("a", "b", "left"),
    [
        *[((), b, True) for b in [(4,), (4, 2), (3, 4, 2)]],
        *[((2,), b, True) for b in [(4,), (2, 4), (4, 3), (3, 1, 4, 2)]],
        ((), (2, 4), False),
        ((2,), (2, 3, 4), False),
    ],
)
def test_torchs_solve(a, b, left):
    A = torch.stack([general(4, dtype=torch.complex128) for _ in range(*a)]) if a else general(4, "csc", torch.cdouble)
    check(partial(torch.linalg.solve, left=left), A, dense(*b, dtype=A.dtype), is_sparse=False)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("unitriangular", [False, True])
def test_torchs_solve_triangular(format, upper, left, unitriangular):
    solve = partial(torch.linalg.solve_triangular, upper=upper, left=left, unitriangular=unitriangular)
    A, B = general(5, format, torch.complex128), dense(5, 5, dtype=torch.complex128)
    check(solve, A, B, is_sparse=False)
    check(solve, torch.stack([A, 2 * A]), B)
    assert_close(solve(A.to_dense(), ss.asarray(B)), solve(A, B))
    assert torch.equal(solve(A, B), solve(A, B.clone().requires_grad_()))


def test_a_triangular_solve_factors_nothing_and_has_every_derivative(orderings):
    solve = partial(torch.linalg.solve_triangular, upper=True, unitriangular=True)
    gradcheck(solve, general(5), dense(5, 2))
    assert not orderings
    with pytest.raises(ValueError, match="A holds NaN"):
        solve(poisson(2) * torch.nan, dense(4, 2))


def test_a_triangle_may_be_ill_conditioned_but_not_singular():
    A = ss.diags([1.0, -2], offsets=[0, -1], shape=(100, 100), dtype=torch.float64)
    x = torch.linalg.solve_triangular(A, torch.eye(100, 1, dtype=A.dtype), upper=False)
    assert_close(x[:, 0], 2 ** torch.arange(100, dtype=A.dtype))
    with pytest.raises(LinAlgError, match="diagonal element 2 is zero"):
        torch.linalg.solve_triangular(A[:4, :4] * torch.tensor([1, 1, 0, 1]), dense(4, 1), upper=False)


@pytest.fixture
def orderings(monkeypatch):
    """The ordering of each factorisation that is made."""
    made, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda A, **o: made.append(o["permc_spec"]) or splu(A, **o))
    return made


def test_one_factorisation_serves_every_solve_and_gradient(orderings):
    A, b = general(8, dtype=torch.complex128).requires_grad_(), dense(8, 2, dtype=torch.complex128)
    D = A.detach().to_dense().requires_grad_()
    factors = ss.linalg.factorize(A)
    with torch.no_grad():
        A.mul_(2)  # The factors are those of the matrix as it was.
    for trans, matrix in {"N": D, "T": D.T, "H": D.mH}.items():
        found, expected = factors.solve(b, trans=trans), torch.linalg.solve(matrix, b)
        assert_close(found, expected)
        for x in (found, expected):
            x.abs().sum().backward()
    assert_close(A.grad.values(), D.grad[tuple(A.indices())])
    assert len(orderings) == 1
    with pytest.raises(ValueError, match="trans"):
        factors.solve(b, trans=True)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda P, unit: -P, "MMD_AT_PLUS_A"),
        (lambda P, unit: -P @ P, "MMD_AT_PLUS_A"),
        (lambda P, unit: P + P.tril(), "MMD_AT_PLUS_A"),
        (lambda P, unit: P.tril(), "COLAMD"),
        (lambda P, unit: P - 1.9 * unit, "COLAMD"),
        (lambda P, unit: ss.block_array([[P, unit], [unit, None]]), "COLAMD"),
        (
            lambda P, unit: ss.block_array([[P, ss.asarray(dense(144, 1))], [ss.asarray(dense(1, 144)), P[:1, :1]]]),
            "COLAMD",
        ),
    ],
)
def test_the_ordering_follows_the_matrix(orderings, build, expected):
    A = build(poisson(12), ss.eye(144, dtype=torch.float64))
    check(torch.linalg.solve, A, dense(len(A)), gradient=False)
    assert orderings == [expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    "build",
    [
        lambda P: P + P.tril(),
        lambda P: P - 3 * ss.eye(len(P), dtype=P.dtype),
        lambda P: general(len(P), dtype=P.dtype)[torch.randperm(len(P))],
    ],
)
def test_lu_reuses_its_ordering_and_gives_the_same_bits(orderings, build, dtype, format):
    A, b = ss.asarray(build(poisson(20, dtype)), format=format), dense(400, 2, dtype=dtype)
    first, again = ss.linalg.factorize(A), ss.linalg.factorize(A)
    assert orderings[1:] == ["natural"] != orderings[:1]
    for trans in "NT":
        assert torch.equal(first.solve(b, trans=trans), again.solve(b, trans=trans))
    assert_close(first.logdet(), again.logdet(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.host
@pytest.mark.parametrize("density", [0.01, 0.03, 0.06, 0.2])
def test_the_structural_rank_is_scipys(density):
    for size in range(20, 80, 3):
        matrix = sparse(size, size, density=density).to_scipy().tocsr()
        ptr, idx = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
        assert structural_rank(ptr, idx) == scipy.sparse.csgraph.structural_rank(matrix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64])
def test_weak_pivots_cost_no_accuracy(dtype, monkeypatch):
    monkeypatch.setattr(ordering, "_looks_definite", lambda *_: True)
    A = poisson(20, dtype) - 3.99 * ss.eye(400, dtype=dtype)
    b = torch.randn(400, 2, dtype=dtype)
    x = ss.linalg.solve(A, b)
    assert (b - A @ x).abs().max() < 200 * torch.finfo(dtype).eps * x.abs().max()


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_units_are_not_mistaken_for_singularity(scale):
    A, b, units = general(12), dense(12), torch.logspace(-15, 15, 12, dtype=torch.float64)
    x = torch.linalg.solve(A.to_dense(), b)
    assert_close(ss.linalg.solve(A * scale, b) * scale, x)
    assert_close(ss.linalg.solve(A * units[:, None], b * units), x)
    assert_close(ss.linalg.solve(A * units, b) * units, x)
    assert_close(ss.linalg.solve(A * units * units[:, None], b * units) * units, x)


SINGULAR = {
    "no entries": lambda dtype: ss.zeros((3, 3), dtype=dtype),
    "stored zeros": lambda dtype: poisson(3, dtype) * 0,
    "by structure": lambda dtype: ss.asarray([[1, 1, 1], [1, 0, 0], [1, 0, 0]], dtype=dtype),
    "exactly": lambda dtype: ss.asarray([[1, 2], [2, 4]], dtype=dtype),
    "but for rounding": lambda dtype: ss.asarray(torch.arange(1, 10, dtype=dtype).view(3, 3) / 10),
    "a Laplacian": partial(laplacian, 30),
}


@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_matrix_raises_even_if_a_solution_exists(name, dtype):
    A = SINGULAR[name](dtype)
    with pytest.raises(LinAlgError, match=r"singular.*(residual.*)?Fix some unknowns"):
        ss.linalg.solve(A, A @ torch.randn(len(A), dtype=dtype))


@pytest.mark.parametrize("solver", [ss.linalg.factorize, ss.linalg.cholesky])
def test_empty_rows_are_mentioned(solver):
    used = torch.ones(16, dtype=torch.float64).index_fill(0, torch.tensor([5, 9]), 0)
    with pytest.raises(LinAlgError, match=r"singular: 2 rows are empty, from row 5 on.*without_unused_vertices"):
        solver(poisson(4) * used * used[:, None])
    with pytest.raises(LinAlgError, match="singular: column 5 is empty"):
        solver(poisson(3) * used[:9])
    with pytest.raises(LinAlgError, match="singular: 999,999,999 rows are empty, from row 1 on"):
        solver(ss.coo_tensor(torch.tensor([[0], [0]]), torch.ones(1), (10**9, 10**9)))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_answer_to_an_ill_conditioned_system_can_be_asked_for(sign):
    A = sign * ss.asarray([[1, 1], [1, 1 + 2**-52]], dtype=torch.float64)
    b = sign * torch.tensor([0, 2**-52], dtype=torch.float64)
    with pytest.raises(LinAlgError, match=r"singular.*check_condition=False"):
        ss.linalg.solve(A, b)
    assert ss.linalg.solve(A, b, check_condition=False).tolist() == pytest.approx([-1, 1])
    assert ss.linalg.factorize(A, check_condition=False).solve(b).tolist() == pytest.approx([-1, 1])
    with pytest.raises(LinAlgError, match="pivot of zero"):
        ss.linalg.solve(A.round(), b, check_condition=False)


def test_a_matrix_that_is_only_ill_conditioned_is_solved():
    A, b = laplacian(30) + 1e-12 * ss.eye(900, dtype=torch.float64), dense(900)
    assert relative_residual(A, ss.linalg.solve(A, b), b) < 1e-3


@pytest.mark.parametrize("factor", [ss.linalg.factorize, partial(ss.linalg.eigsh, sigma=0)])
@pytest.mark.parametrize("limit", ["LARGEST_COUNT", "MOST_ENTRIES"])
def test_superlus_limits_are_named(factor, limit, monkeypatch, orderings):
    monkeypatch.setattr(superlu, limit, 100)
    with pytest.raises(MemoryError, match=r"36 rows and 156 entries.*32-bit.*Use cg"):
        factor(-poisson(6))
    assert not orderings


def test_superlus_limits_are_those_that_it_was_seen_to_have():
    superlu.check_size(25_500_000, 71_500_000, 8)
    for rows, entries in [(25_600_000, 25_600_000), (10**6, 71_600_000)]:
        with pytest.raises(MemoryError):
            superlu.check_size(rows, entries, 8)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("SUPERLU_MALLOC fails for buf")])
def test_factors_that_outgrow_superlu_are_explained(error, monkeypatch):
    monkeypatch.setattr(scipy.sparse.linalg, "splu", Mock(side_effect=error))
    with pytest.raises(MemoryError, match=r"36 rows.*outgrew.*32-bit.*Use cg"):
        ss.linalg.factorize(-poisson(6))


def test_a_solution_that_overflows_raises():
    with pytest.raises(LinAlgError, match="overflows"):
        ss.linalg.solve(ss.eye(3) * 1e-30, torch.full((3,), 1e30))


@solvers
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_of_the_entries_may_leave_the_range(solver, scale):
    A = ss.asarray(torch.eye(6, dtype=torch.float64) * 7 + torch.ones(6, 6).triu(-1).tril(1))
    b = torch.arange(6, dtype=A.dtype)
    assert_close(solver(A * scale, b) * scale, torch.linalg.solve(A.to_dense(), b))
