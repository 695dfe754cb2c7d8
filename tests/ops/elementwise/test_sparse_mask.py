"""A broadcasting sparse_mask, and the formulas that the manual keeps sparse with it."""

import re

import pytest
import torch
from oracle import HUGE, assert_equals_dense, check_stays_sparse, dense, gradcheck, huge, sparse
from places import ROOT

import sparsum as ss

# Each row of the manual's table that is tested here: how it starts, and the names that it uses for A and a vector.
FORMULAS = {
    "BM25": lambda A, v: {"A": A, "idf": v.flip(0), "norm": v},
    "Jaccard": lambda A, v: {"C": A, "d": v},
    "`A * (A > t": lambda A, v: {"A": A, "t": v - 1},
    "`K[free": lambda A, v: {"K": A, "free": torch.arange(len(v))[torch.arange(len(v)) % 3 != 1]},
}


def spellings(start):
    """The dense one and the sparse one, as functions of A and a vector."""
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    (row,) = [line for line in page.splitlines() if line.startswith(f"| {start}")]
    first, *_, last = re.findall("`([^`]*)`", row)
    return [lambda A, v, code=code: eval(code, FORMULAS[start](A, v)) for code in (first, last)]


@pytest.mark.parametrize("shape", [(), (1,), (5,), (4, 1), (1, 5), (3, 1, 5), (3, 4, 1), (3, 4, 5)], ids=str)
def test_it_broadcasts(shape, format, backend):
    A = sparse(*(3, 4, 5)[len(shape) < 3 :], format=format, fill=7)
    stored = A.with_values(torch.ones_like(A.values())).to_dense()
    for t in (dense(*shape), sparse(*shape, density=1 - 0.3 * (len(shape) > 1), fill=2)):
        for function in (lambda t: t.sparse_mask(A), lambda t: t.expand(A.shape).sparse_mask(A)):
            found = function(t)
            assert_equals_dense(found, t.to_dense() * stored)
            assert (found.format, found.nnz) == (A.format, A.nnz)
            gradcheck(function, t)


@pytest.mark.parametrize("shape", [(), (HUGE,), (HUGE, 1)], ids=str)
def test_nothing_is_expanded(shape, format):
    A, t = huge(format=format), dense(*shape).requires_grad_()
    check_stays_sparse(lambda t: t.sparse_mask(A), t)
    expanded = t.expand(A.shape).sparse_mask(A)
    assert torch.equal(expanded.values(), t.expand(A.shape)[tuple(A.indices())])
    with pytest.raises(MemoryError, match="unexpanded"):
        expanded.sum().backward()


@pytest.mark.parametrize("shape", [(4,), (2, 4, 5), (5, 4)], ids=str)
def test_the_mask_does_not_broadcast(shape):
    with pytest.raises(RuntimeError, match=r"broadcasts to the mask's, \(4, 5\)"):
        dense(*shape).sparse_mask(sparse(4, 5))


@pytest.mark.parametrize("start", FORMULAS)
def test_the_manuals_formulas(start, format):
    densely, sparsely = spellings(start)
    A, v = sparse(9, 9, format=format).abs(), dense(9).abs() + 1.5
    assert_equals_dense(sparsely(A, v), densely(A.to_dense(), v))

    A, v = huge(format=format), (dense(HUGE).abs() + 1.5).requires_grad_(not start.startswith("`"))
    assert isinstance(found := sparsely(A, v), ss.SparseTensor)
    assert found.nnz > 0
    check_stays_sparse(sparsely, A, v)
    if start != "Jaccard":  # Its sum of two dense vectors is torch's own to allocate.
        with pytest.raises(MemoryError, match=r"A\[rows\]\[:, columns\]" if "K" in start else r"t\.sparse_mask\(A\)"):
            densely(A, v)
