import pytest
import torch
from oracle import generator, huge, sparse


@pytest.mark.parametrize("fill", [0, 1])
def test_entries_are_drawn_with_their_probabilities(format, fill):
    A = huge(format=format).detach()
    A = A.with_values(torch.rand(A.nnz), fill_value=fill).requires_grad_()
    drawn = torch.bernoulli(A, generator=generator(3))
    assert (drawn.format, drawn.fill_value) == (format, fill)
    assert torch.equal(drawn.indices(), A.indices())
    assert torch.equal(drawn.values(), torch.bernoulli(A.values(), generator=generator(3)))
    drawn.sum().backward()
    assert A.grad.nnz == A.nnz
    assert not A.grad.any()


def test_a_given_probability_is_for_the_entries():
    A = sparse(4, 5)
    assert torch.equal(A.bernoulli(1.0).to_dense(), (A != 0).double().to_dense())


def test_an_uncertain_fill_is_refused():
    with pytest.raises(ValueError, match="0 or 1"):
        sparse(4, 5).sigmoid().bernoulli()
