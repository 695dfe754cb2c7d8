import functools
import math

import pytest
import torch
from oracle import HUGE, assert_equals_dense, check, check_stays_sparse, gradcheck, huge, sparse

import sparsum as ss

FILLS = [0, 1, -math.inf, math.nan]
SHAPES_AND_DIMS = [((6, 7), 0), ((6, 7), -1), ((3, 4, 5), 1), ((8,), 0), ((), 0)]


def tied(*shape, format="coo", fill=0):
    """Entries that equal each other and the fill, with a NaN among them."""
    A = sparse(*shape, format=format, density=0.7)
    values = A.values().round()
    values[3:4] = math.nan
    return A.with_values(values, fill_value=fill)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("function", [torch.median, torch.nanmedian])
def test_median(format, function, fill):
    for shape, dim in SHAPES_AND_DIMS:
        A = tied(*shape, format=format, fill=fill)
        check(function, A, is_sparse=False)
        found = function(A, dim, keepdim=True)
        assert_equals_dense(found.values, function(A.to_dense(), dim, keepdim=True).values)
        assert_equals_dense(found.values, A.to_dense().gather(dim, found.indices.to_dense()))


@pytest.mark.host
def test_medians_index_and_gradient_among_ties(format):
    for shape, dim in SHAPES_AND_DIMS:
        check(lambda A, dim=dim: A.median(dim), tied(*shape, format=format), is_sparse=len(shape) > 2)


@pytest.mark.parametrize("fill", FILLS)
def test_kthvalue_follows_a_stable_sort(format, fill):
    A = tied(5, 6, format=format, fill=fill)
    for k in range(6):
        assert_equals_dense(A.kthvalue(k + 1), [x[:, k] for x in A.to_dense().sort(stable=True)])


# Dense torch sorts stably, and so agrees on which of equals has the gradient, only up to 16 elements on the CPU.
@pytest.mark.host
@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantile(format, function, interpolation):
    several = torch.tensor([0, 0.3, 0.5, 1], dtype=torch.float64)
    for (shape, dim), fill in zip([*SHAPES_AND_DIMS, ((3, 5), None)], [0, math.nan, 1, -1, 0, 0], strict=True):
        for q, keepdim in [(0.7, False), (several, True), (several[:0], False)]:
            quantile = functools.partial(function, q=q, dim=dim, keepdim=keepdim, interpolation=interpolation)
            # From 2.14, torch selects where it sorted, and any one of equal elements may get the gradient.
            check(quantile, tied(*shape, format=format, fill=fill), gradient=torch.__version__ < "2.14")
            check(quantile, sparse(*shape, format=format, fill=fill))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float32])
def test_dtypes(dtype):
    check(lambda A: (A.median(), A.median(1).values, A.kthvalue(4, 0).values), sparse(5, 6, dtype=dtype, fill=2))


def test_derivatives(format):
    A, q = sparse(4, 7, format=format, density=0.8), torch.tensor([0.2, 0.9], dtype=torch.float64)
    gradcheck(lambda A, q: A.quantile(q, 1) + A.median(1).values * A.kthvalue(7).values + A.median(), A, q)


def test_huge(format):
    check_stays_sparse(lambda A: A.kthvalue(HUGE, 0).values + A.quantile(1 - 1e-5, 1), huge(format=format))
    check_stays_sparse(lambda A: A.median(1).values + A.median(), huge(HUGE, HUGE, 3))


def test_ranks_beyond_float32():
    A = ss.coo_tensor([[5, 9]], torch.tensor([2.0, 1.0]), (2**40,))
    assert A.quantile(1.0) == 2
    assert A.quantile(1 - 2**-40, interpolation="nearest") == 1
    assert A.median(0).indices == 2**39 + 1


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda A: A.kthvalue(0), RuntimeError, "out of range"),
        (lambda A: A.kthvalue(5), RuntimeError, "out of range"),
        (lambda A: A.median(2), IndexError, "Dimension out of range"),
        (lambda A: A.quantile(1.5), RuntimeError, "range"),
        (lambda A: A.quantile(0.5, interpolation="cubic"), RuntimeError, "interpolation"),
        (lambda A: A.long().quantile(0.5), RuntimeError, "dtype"),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call(sparse(3, 4))
