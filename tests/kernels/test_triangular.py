"""The substitution kernel, on bare arrays."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from sparsum._kernels.host import triangular

FLAGS = list(itertools.product([False, True], repeat=3))


def arrays(matrix):
    rows, columns = matrix.nonzero().T
    return (
        torch.searchsorted(rows.contiguous(), torch.arange(len(matrix) + 1)).int(),
        columns.int(),
        matrix[matrix != 0],
    )


@pytest.mark.host
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("width", [0, 1, 3, 37])
def test_every_triangle_and_its_transpose(dtype, width, monkeypatch):
    monkeypatch.setattr(triangular, "LONGEST_LAUNCH", 100)
    matrix = torch.randn(12, 12, dtype=dtype) * (torch.rand(12, 12) < 0.4) + 5 * torch.eye(12)
    b = torch.randn(width, 12, dtype=dtype).mH
    for upper, unit, transposed in FLAGS:
        x = triangular.solve_triangular(*arrays(matrix), b, upper=upper, unit=unit, transposed=transposed)
        dense = matrix.T if transposed else matrix
        assert_close(x, torch.linalg.solve_triangular(dense, b, upper=upper != transposed, unitriangular=unit))


@pytest.mark.host
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("row", [0, 2, 3])
def test_a_missing_diagonal_is_named(width, row):
    matrix, b = torch.ones(4, 4, dtype=torch.float64), torch.ones(4, width, dtype=torch.float64)
    matrix[row, row] = 0
    for upper, is_empty, transposed in FLAGS:
        spoilt = matrix * (torch.arange(4) != row)[:, None] if is_empty else matrix
        with pytest.raises(triangular.ZeroDiagonalError, match=f"element {row} "):
            triangular.solve_triangular(*arrays(spoilt), b, upper=upper, transposed=transposed)
