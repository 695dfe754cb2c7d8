"""SciPy's and NumPy's arrays on either side of an operator."""

import operator

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import dense, densified, sparse
from torch.testing import assert_close

pytestmark = pytest.mark.host
OPERATORS = [operator.matmul, operator.add, operator.sub, operator.mul, operator.eq, operator.lt]


@pytest.mark.parametrize("kind", ["csr_array", "coo_array", "lil_array", "csc_matrix", "dia_matrix"])
@pytest.mark.parametrize("function", [*OPERATORS, operator.iadd])
def test_scipy_on_the_right(function, kind):
    A, B = sparse(4, 4), sparse(4, 4).to_dense()
    S = getattr(scipy.sparse, kind)(B.numpy())
    if function is operator.mul and kind.endswith("matrix"):
        with pytest.raises(TypeError, match="A @ S"):
            A * S
    else:
        expected = function(A.to_dense(), B)
        assert_close(function(A, S).to_dense(), expected)


@pytest.mark.parametrize("kind", ["csr_array", "coo_array", "csc_matrix"])
@pytest.mark.parametrize("function", OPERATORS)
def test_scipy_on_the_left_works_or_names_the_conversion(function, kind):
    A, B = sparse(4, 4), sparse(4, 4).to_dense()
    S = getattr(scipy.sparse, kind)(B.numpy())
    try:
        found = function(S, A)
    except NotImplementedError as error:
        refusal = str(error)
    else:  # Older SciPy leaves comparisons to us too.
        return assert_close(found.to_dense(), function(B, A.to_dense()))
    assert "asarray(S)" in refusal
    assert function not in (operator.add, operator.sub)


@pytest.mark.parametrize("function", OPERATORS)
def test_numpy_on_either_side(function):
    A, D = sparse(4, 4), dense(4, 4)
    assert_close(densified(function(A, D.numpy())), function(A.to_dense(), D))
    assert_close(densified(function(D.numpy(), A)), function(D, A.to_dense()))


@pytest.mark.parametrize("convert", [np.asarray, np.exp, lambda A: A.numpy()])
def test_conversions_to_numpy_name_to_scipy(convert):
    with pytest.raises(NotImplementedError, match=r"to_scipy\(\) to scikit-learn"):
        convert(sparse(4, 4, dtype=torch.float32))
