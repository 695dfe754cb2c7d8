import itertools
import operator

import pytest
import torch
from oracle import DTYPES, FORMATS, HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse
from torch.testing import assert_close

import sparsum as ss


def operand(kind, rows, columns, vector_size, dtype=torch.float64):
    shape = (vector_size,) if kind.endswith("vector") else (rows, columns)
    if kind.startswith("dense"):
        return dense(*shape, dtype=dtype)
    return sparse(*shape, format=kind if kind in FORMATS else "coo", dtype=dtype)


KINDS = [*FORMATS, "sparse vector", "dense", "dense vector"]
MIXES = [pair for pair in itertools.product(KINDS, repeat=2) if not all(kind.startswith("dense") for kind in pair)]


@pytest.mark.parametrize(("left", "right"), MIXES)
def test_every_mix(backend, left, right):
    is_sparse = left in FORMATS and right in FORMATS
    for rows, inner, columns in [(4, 6, 3), (0, 3, 2), (3, 0, 2), (2, 3, 0), (1, 1, 1)]:
        a, b = operand(left, rows, inner, inner), operand(right, inner, columns, inner)
        result = check(torch.matmul, a, b, is_sparse=is_sparse)
        assert result.format == left if is_sparse else result.is_contiguous()
    for dtype in (torch.float64, torch.complex128):
        gradcheck(lambda a, b: a @ b, operand(left, 4, 6, 6, dtype), operand(right, 6, 3, 6, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("right", ["csc", "dense", "dense vector"])
def test_every_dtype(backend, format, dtype, right):
    a, b = sparse(4, 6, format=format, dtype=dtype), operand(right, 6, 3, 6, dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    assert_equals_dense(a @ b, (a.to_dense().to(wide) @ b.to_dense().to(wide)).to(dtype))


LAYOUTS = {
    "transposed": lambda: dense(5, 6).T,
    "sliced": lambda: dense(12, 9)[::2, 1:6],
    "strided columns": lambda: dense(6, 10)[:, ::2],
    "one row expanded": lambda: dense(1, 5).expand(6, 5),
    "one column expanded": lambda: dense(6, 1).expand(6, 5),
    "a column": lambda: dense(6, 3)[:, 1],
    "a narrow slice": lambda: dense(6, 3)[:, 1:2],
    "negated view": lambda: dense(6, 5, dtype=torch.complex128).conj().imag,
    "conjugated view": lambda: dense(6, 5, dtype=torch.complex128).conj(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, format, layout):
    X = LAYOUTS[layout]()
    A = sparse(6, 6, format=format, dtype=X.dtype)
    A = A.with_values(dense(A.nnz, 2, dtype=X.dtype)[:, 0])
    check(lambda A, X: A @ X + A.T @ X + (X.t() @ A).t(), A, X)


def test_an_unstored_zero_annihilates(backend, format):
    A = ss.asarray([[2.0, 0], [0, 0]], format=format).requires_grad_()
    X = torch.tensor([[1.0, 1], [torch.nan, torch.inf]])
    for other in (X, ss.asarray(X)):
        assert_equals_dense(product := A @ other, torch.tensor([[2.0, 2], [0, 0]]))
        assert torch.autograd.grad(product.sum(), A)[0].values().tolist() == [2]


def test_cancelled_entries_stay_stored(backend):
    assert (ss.asarray([[1.0, 1]]) @ ss.asarray([[1.0], [-1]])).values().tolist() == [0]


def test_a_known_pattern_gives_the_same_bits(backend, format):
    A = sparse(300, 300, format=format, dtype=torch.float32, density=0.2)
    A = A.with_values(torch.randn(A.nnz))
    first, second = A @ A, A @ A
    assert second._pattern.is_same(first._pattern)
    assert torch.equal(first.values(), second.values())


@pytest.mark.parametrize("other", FORMATS)
def test_huge_products_stay_sparse(format, other):
    X = dense(HUGE, 2).requires_grad_()
    check_stays_sparse(lambda A, B, X: X.T @ ((A @ B.T) @ X), huge(format=format), huge(format=other), X)


@pytest.mark.parametrize("other", ["coo", "csc"])
@pytest.mark.parametrize("first", ["coo", "csr"])
def test_a_huge_inner_dimension_costs_nothing(first, other):
    a, b = sparse(4, 5), sparse(5, 3)
    A = ss.coo_tensor(a.indices() * torch.tensor([[1], [10**14]]), a.values(), (4, 10**15))
    B = ss.coo_tensor(b.indices() * torch.tensor([[10**14], [1]]), b.values(), (10**15, 3))
    assert_equals_dense(ss.asarray(A, format=first) @ ss.asarray(B, format=other), a.to_dense() @ b.to_dense())


@pytest.mark.host
def test_autocast_chooses_the_dense_dtype(format):
    A, X = sparse(4, 6, format=format, dtype=torch.float32).requires_grad_(), dense(6, 3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_close(result := A @ X, A.to_dense() @ X)
        assert_close(A.bfloat16().trace(), A.to_dense().bfloat16().trace())
    result.sum().backward()
    assert A.grad.dtype == torch.float32


BAD = [
    (lambda A: A @ dense(4, 2), RuntimeError, r"\(2, 3\) and \(4, 2\)"),
    (lambda A: dense(3) @ A, RuntimeError, r"\(3,\) and \(2, 3\)"),
    (lambda A: A @ A, RuntimeError, r"\(2, 3\) and \(2, 3\)"),
    (lambda A: A @ dense(), RuntimeError, r"\(\)"),
    (lambda A: A @ dense(3).float(), RuntimeError, "float64 and torch.float32"),
    (lambda A: A @ dense(3).to("meta"), RuntimeError, "cpu and meta"),
    (lambda A: A @ 2, TypeError, "int"),
    (lambda A: (A + 1) @ dense(3), ValueError, "fill_value of 0, but this tensor's is 1.0"),
    (lambda A: A @ dense(3, 1).expand(3, 10**13), MemoryError, "160,000,000,000,000 bytes"),
]


@pytest.mark.host
@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input(format, call, error, message):
    with pytest.raises(error, match=message):
        call(sparse(2, 3, format=format))


@pytest.mark.host
@pytest.mark.parametrize("operate", [operator.matmul, operator.mul, operator.add, operator.lt])
def test_a_numpy_array_is_a_dense_operand(operate):
    A, x = sparse(4, 4), dense(4)
    torch.testing.assert_close(operate(A, x.numpy()).to_dense(), operate(A.to_dense(), x))


def test_the_old_vectorised_jacobian_names_the_new_one():
    A, x = sparse(4, 4), dense(4)
    with pytest.raises(NotImplementedError, match="jacrev"):
        torch.autograd.functional.jacobian(lambda x: A @ x, x, vectorize=True)
    torch.testing.assert_close(torch.func.jacrev(lambda x: A @ x)(x), A.to_dense())


@pytest.mark.parametrize("shape", [(40,), (40, 6)], ids=str)
def test_a_bound_product_still_sees_every_change(shape, format):
    A, X = sparse(30, 40, format=format), dense(*shape)
    wide = dense(*(2 * size for size in shape))
    for _ in range(2):
        for operand in (X, wide[(slice(None, None, 2),) * len(shape)], X[:1].expand(shape), torch._neg_view(X)):
            assert_equals_dense(A @ operand, A.to_dense() @ operand)
        A.values().data.mul_(2)
    for values in (dense(2 * A.nnz)[::2], dense(1).expand(A.nnz), torch._neg_view(dense(A.nnz))):
        assert_equals_dense(A.with_values(values) @ X, A.with_values(values).to_dense() @ X)
    for wrong in (X.float(), X[1:], X.to("meta")):
        with pytest.raises(RuntimeError, match=r"one dtype|cannot be multiplied|same device"):
            A @ wrong


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 64), (torch.float32, 150), (torch.bfloat16, 70)])
def test_a_wide_layer_goes_by_panels(dtype, tokens):
    W = sparse(210, 190, format="csr", dtype=dtype, density=0.5).requires_grad_()
    x, weights = dense(tokens, 190, dtype=dtype).requires_grad_(), dense(tokens, 210, dtype=dtype)
    for product in (torch.nn.functional.linear, lambda x, W: (W @ x.T).T):
        found, expected = product(x, W), product(x.double(), W.to_dense().double())
        assert found.is_contiguous() == expected.is_contiguous()
        assert_equals_dense(found, expected.to(dtype))
        assert_equals_dense(*(torch.autograd.grad(y, (x, W), weights.to(y.dtype)) for y in (found, expected)))
