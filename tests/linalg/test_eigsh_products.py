"""eigsh and torch.lobpcg where they take only products, forwards and backwards."""

from functools import partial

import pytest
import scipy.linalg
import torch
from oracle import sparse
from scipy.sparse.linalg import aslinearoperator
from systems import bar, general, laplacian, penalised, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import eigsh
from sparsum.linalg._eigen import responses, search

DOUBLES = [torch.float64, torch.complex128]


@pytest.fixture(autouse=True)
def nothing_but_products(monkeypatch):
    monkeypatch.setattr(search, "LARGEST_DENSE", 0)
    monkeypatch.setattr(responses, "by_factors", lambda *_: pytest.fail("the backward pass factored A"))


def hermitian(n, dtype=torch.float64):
    A = sparse(n, n, dtype=dtype, density=0.3)
    return A + A.mH


def mass(n, dtype=torch.float64):
    return ss.eye(n, dtype=dtype) + hermitian(n, dtype) / n


def of_function(A, k, **options):
    return eigsh(lambda x: A @ x, k, v0=torch.zeros(len(A), dtype=A.dtype), **options)


LOWEST = {
    "matrix": partial(eigsh, which="SA"),
    "function": partial(of_function, which="SA"),
    "lobpcg": lambda A, k, M=None: torch.lobpcg(A, k, M, largest=False),
}


def assert_lowest(pairs, A, M=None):
    (w, V), M = pairs, torch.eye(len(A), dtype=A.dtype) if M is None else M.to_dense()
    assert_close(w, torch.tensor(scipy.linalg.eigvalsh(A.to_dense().cpu(), M.cpu()))[: len(w)])
    assert_close(A @ V, M @ V * w)
    assert_close(V.mH @ M @ V, torch.eye(len(w), dtype=A.dtype))


@pytest.mark.parametrize("method", LOWEST)
@pytest.mark.parametrize(("dtype", "has_mass"), [(torch.float64, False), (torch.complex128, True)])
def test_pairs_and_gradients_are_those_of_dense_torch(method, dtype, has_mass):
    a, m, probe = hermitian(32, dtype), mass(32, dtype), torch.randn(32, dtype=dtype)
    leaves = [x.values().clone().requires_grad_() for x in (a, m)]
    A, M = ((x.with_values(leaf) + x.with_values(leaf).mH) / 2 for x, leaf in zip((a, m), leaves, strict=True))
    pairs = LOWEST[method](A, 3, M=M if has_mass else None)
    assert_lowest([x.detach() for x in pairs], a, m if has_mass else None)
    root = torch.linalg.cholesky(M.to_dense()).inverse() if has_mass else torch.eye(32, dtype=dtype)
    w, V = torch.linalg.eigh(root @ A.to_dense() @ root.mH)
    losses = [(w * (probe @ V).abs().square()).sum() for w, V in (pairs, (w[:3], root.mH @ V[:, :3]))]
    assert_close(*(torch.autograd.grad(loss, leaves[: 1 + has_mass], retain_graph=True) for loss in losses))


@pytest.mark.parametrize("method", ["matrix", "lobpcg"])
def test_second_derivatives(method):
    A = hermitian(22)
    values = A.values().clone().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: LOWEST[method](A.with_values(x), 2), values, fast_mode=True)


@pytest.mark.parametrize("method", LOWEST)
def test_repeated_eigenvalues(method):
    pieces = torch.block_diag(*[laplacian(3)] * 5)
    assert_lowest(LOWEST[method](pieces, 7), pieces)
    A, shift = poisson(6), torch.zeros(36, dtype=torch.float64, requires_grad=True)
    w, V = LOWEST[method](A + ss.diags(shift), 3)
    (slope,) = torch.autograd.grad((V[8].square() * (-w).exp()).sum(), shift)
    direction = torch.randn_like(shift)

    def heat(step):
        w, V = torch.linalg.eigh(A.to_dense() + step * direction.diag())
        return (V[8].square() * (-w).exp())[:3].sum()

    assert_close(slope @ direction, (heat(1e-6) - heat(-1e-6)) / 2e-6, rtol=1e-4, atol=0)
    with pytest.raises(LinAlgError, match="leaves out a copy"):
        LOWEST[method](A + ss.diags(shift), 2)[0].sum().backward()


@pytest.mark.parametrize("fixed", [[0], range(20)])
@pytest.mark.parametrize("method", [LOWEST["function"], partial(torch.lobpcg, iK="jacobi", largest=False)])
def test_penalties(fixed, method):
    shift, free = torch.zeros(45, dtype=torch.float64, requires_grad=True), [i for i in range(45) if i not in fixed]
    A = penalised(bar(45), fixed, 1e30) + ss.diags(shift)
    (w, V), exact = method(A, 3), torch.linalg.eigh(A.to_dense()[free][:, free])
    assert_close(w, exact[0][:3])
    losses = V[free[7]].square().sum(), exact[1][7, :3].square().sum()
    assert_close(*(torch.autograd.grad(loss, shift, retain_graph=True) for loss in losses))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("method", LOWEST)
def test_single_precision(method, dtype):
    found = []
    for A in (poisson(7, dtype), poisson(7, torch.complex128)):
        shift = torch.linspace(0, 1, 49, requires_grad=True)
        w, V = LOWEST[method](A + ss.diags(shift.to(A.dtype)), 2)
        assert V.dtype == A.dtype
        found.append((w.float(), *torch.autograd.grad(V[9].abs().square().sum(), shift)))
    assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.host
def test_a_linear_operator():
    A = hermitian(40)
    assert_lowest(eigsh(aslinearoperator(A.to_scipy()), 3, which="SA"), A)


def test_a_function_whose_variable_is_bound_anew_before_the_backward_pass():
    A, ramp = bar(30), torch.linspace(0, 1, 30, dtype=torch.float64)
    fields, ours, theirs = ramp.new_tensor([0.5, 2]).requires_grad_(), 0, 0
    for field in fields:
        ours += eigsh(lambda x: A @ x + field * ramp * x, 1, which="SA", v0=ramp)[1][3, 0] ** 2  # noqa: B023
        theirs += torch.linalg.eigh(A.to_dense() + field * ramp.diag())[1][3, 0] ** 2
    (slope,) = torch.autograd.grad(ours, fields, create_graph=True)
    assert_close(slope, torch.autograd.grad(theirs, fields, retain_graph=True)[0])
    with pytest.raises(NotImplementedError, match="only a first derivative"):
        slope.sum().backward()


@pytest.mark.parametrize("k", [1, 2])
def test_a_guess_of_the_wrong_eigenvectors_does_no_harm(k):
    A = bar(40)
    wrong = torch.linalg.eigh(A.to_dense())[1][:, 1 : 1 + k]
    assert_lowest(eigsh(A, k, which="SA", v0=wrong[:, 0]), A)
    assert_lowest(torch.lobpcg(A, X=wrong, largest=False), A)


def test_a_tolerance_saves_products_unless_a_gradient_is_recorded():
    A, calls, counts = poisson(20), [], []
    for tol, scale in [(1e-3, 1), (0, 1), (1e-3, torch.ones((), requires_grad=True))]:
        w, V = eigsh(
            lambda x, scale=scale: calls.append(x) or scale * (A @ x), 3, v0=torch.zeros(400).double(), tol=tol
        )
        counts.append(len(calls) - sum(counts))
        assert ((A @ V - V * w).norm(dim=0) <= (1e-3 if len(counts) == 1 else 1e-9) * w).all()
    assert counts[0] < 0.8 * counts[1]


@pytest.mark.parametrize("kind", [ss.linalg.factorize, lambda _: "amg", lambda A: ss.asarray(A.to_dense().inverse())])
def test_a_preconditioner_cuts_the_iterations(kind):
    A = bar(150)
    assert_lowest(torch.lobpcg(A, 2, iK=kind(A), niter=20, largest=False), A)


@pytest.mark.host
def test_lobpcg_takes_a_linear_operator_as_its_preconditioner():
    A = poisson(12)
    assert_lowest(torch.lobpcg(A, 2, iK=aslinearoperator(A.to_dense().inverse().numpy()), niter=20, largest=False), A)
    with pytest.raises(LinAlgError, match=r"lobpcg did not converge.*preconditioner"):
        torch.lobpcg(A, 2, niter=20, largest=False)


def test_lobpcg_takes_batches_and_gives_the_largest_first():
    A = torch.stack([poisson(5), -poisson(5), ss.eye(25, dtype=torch.float64)])
    w, V = torch.lobpcg(A, 3)
    assert_close(w, torch.linalg.eigvalsh(A.to_dense()).flip(1)[:, :3])
    assert_close(A.to_dense() @ V, V * w[:, None])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: eigsh(A.matmul), TypeError, "v0"),
        (lambda A: of_function(A, 2, sigma=0), NotImplementedError, "factors A"),
        (lambda A: of_function(A, 2, which="SM"), NotImplementedError, "factors A"),
        (lambda A: torch.func.grad(lambda x: of_function(A, 1)[0] @ x)(torch.ones(1)), NotImplementedError, "func"),
        (lambda A: of_function(general(30), 2), LinAlgError, "symmetric"),
        (lambda A: of_function(A * torch.nan, 2), ValueError, "A holds NaN"),
        (lambda A: of_function(A, 2, M=A - ss.eye(30)), LinAlgError, "positive definite M"),
        (lambda A: eigsh(A, v0=torch.ones(30, 1).double()), RuntimeError, "v0 must have the shape"),
        (lambda A: eigsh(A, v0=torch.ones(30).double() / 0), ValueError, "v0 holds NaN"),
        (lambda A: eigsh(A, tol=torch.nan), ValueError, "tol"),
        (lambda A: torch.lobpcg(general(30)), LinAlgError, "symmetric"),
        (lambda A: torch.lobpcg(A, B=-A), LinAlgError, "positive definite M"),
        (lambda A: torch.lobpcg(A, B=A - 1.9 * ss.eye(30)), LinAlgError, "positive definite M"),
        (lambda A: torch.lobpcg(A, iK=lambda r: r * torch.nan), LinAlgError, "NaN.*iK"),
        (lambda A: torch.lobpcg(A, tracker=print), NotImplementedError, "tracker"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(bar(30))
