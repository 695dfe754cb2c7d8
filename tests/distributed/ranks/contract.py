"""Run on every rank: what is held where, what travels, and which errors all ranks see."""

import copy
import sys

import pytest
import scipy.sparse
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import HUGE, dense, huge, sparse
from serial_oracle import WORLD, assert_same, distribute

import sparsum as ss
import sparsum.distributed as sd
from sparsum.distributed import _comm, _envelope, _exchange

EXAMPLE = [[0, 0, 1, 0, 2], [0, 0, 0, 0, 0], [0, 3, 0, 0, 0], [4, 0, 0, 5, 0], [0, 0, 0, 0, 6]]
IS_LAST = WORLD.rank == WORLD.size - 1


def bytes_sent(work):
    before = WORLD._sent_bytes
    work()
    return WORLD._sent_bytes - before


def everyones(value):
    return sd.array([value], is_split=0).gather().tolist()


def heats_attributes():
    A = sd.sparse_csr_matrix(EXAMPLE, split=0)
    assert (A.indptr.tolist(), A.indices.tolist()) == ([0, 2, 2, 3, 5, 6], [2, 4, 1, 0, 3, 4])
    assert A.data.tolist() == [1, 2, 3, 4, 5, 6]
    assert (A.shape, A.gshape, A.split, A.nnz, A.gnnz, A.dtype) == ((5, 5), (5, 5), 0, 6, 6, torch.int64)
    assert A.comm is WORLD
    assert (WORLD.Get_rank(), WORLD.Get_size()) == (WORLD.rank, WORLD.size)
    assert everyones(A.lshape[0]) == [5 // WORLD.size + (rank < 5 % WORLD.size) for rank in range(WORLD.size)]
    assert list(A.counts_displs()[0]) == everyones(A.lnnz)
    if WORLD.size == 2:
        assert A.lindptr.tolist() == [[0, 2, 2, 3], [0, 2, 3]][WORLD.rank]
        assert A.lindices.tolist() == [[2, 4, 1], [0, 3, 4]][WORLD.rank]
        assert A.counts_displs() == ((3, 3), (0, 3))
        assert A.todense().counts_displs() == ((3, 2), (0, 3))
    B = sd.sparse_csc_matrix(scipy.sparse.csr_array(EXAMPLE), torch.float32, 1)
    assert (B.indptr.tolist(), B.indices.tolist(), B.split) == ([0, 1, 2, 3, 4, 6], [3, 2, 0, 3, 0, 4], 1)
    B.ldata.mul_(2)
    assert B.T.sum() == 42
    assert copy.deepcopy(B).astype(torch.float64).data.dtype == torch.float64
    replicated = sd.sparse_csr_matrix(EXAMPLE)
    assert (replicated.split, replicated.lshape, replicated.comm) == (None, (5, 5), WORLD)


def local_work_sends_nothing():
    A, X = distribute(sparse(9, 9, format="csr"), "even"), distribute(dense(9, 9), "even")
    assert bytes_sent(lambda: ((A * 2 + A).relu() * X > 0, (X + A).exp(), A / A.sum(1, keepdim=True))) == 0
    if IS_LAST:
        assert f"nnz={A.nnz}" in repr(A.T)
        assert "DNDarray" in str(X)
        assert (A + A).lnnz == len(A.ldata) == len(A.lindices) == A.lindptr[-1]


def only_ghosts_travel():
    n, width = 100 * WORLD.size, 4
    line = ss.diags([dense(n - 1), dense(n), dense(n - 1)], offsets=[-1, 0, 1])
    A, X = sd.sparse_csr_matrix(line, split=0), sd.array(dense(n, width), split=0)
    neighbours = (WORLD.rank > 0) + (not IS_LAST)
    for product in (lambda: A @ X, lambda: A.T @ X, lambda: (2 * A.detach()) @ X):
        product()
        assert bytes_sent(product) == neighbours * width * 8
    assert bytes_sent(lambda: A * X[:, 0]) < 100 * 8
    A @ A
    assert bytes_sent(lambda: A @ A) <= neighbours * 3 * 8 + 3 * 16 * WORLD.size  # One row each, and the counts.
    rebuilt = sd.sparse_csr_matrix(A.larray.with_values(A.ldata + 1), is_split=0)
    assert bytes_sent(lambda: rebuilt @ X) == neighbours * width * 8


def nothing_densifies():
    A = sd.sparse_csr_matrix(huge(format="csr").detach(), split=0).requires_grad_()
    x = sd.array(torch.ones(HUGE, dtype=torch.float64), split=0)
    B = (A @ A.T + A * x).tocsc().balance()
    ((B @ x).norm() + B.sum()).backward()
    assert A.grad.nnz == A.nnz
    kept = A.detach().keep(x > 0)[x > 0][:, x > 0].keep_topk(HUGE, 0)
    assert ss.einsum("ij,i,j->ij", kept, x, x).nnz == A.nnz
    kept[x > 0] = kept[:, x > 0] = 0
    assert kept.var() == kept.diagonal().sum() == kept.argmax() == 0


def balance_evens_the_entries():
    skewed = ss.asarray(torch.ones(40, 40).tril())
    counts = sd.sparse_csr_matrix(skewed, split=0).balance().counts_displs()[0]
    assert max(abs(count - skewed.nnz / WORLD.size) for count in counts) <= 40


def dropout_has_a_stream_for_each_rank():
    kept = F.dropout(sd.array(torch.ones(50 * WORLD.size + 1), split=0)).larray[:50]
    assert len({tuple(mask) for mask in everyones(kept.tolist())}) == WORLD.size
    assert len(set(everyones(torch.rand(()).item()))) == 1
    generator = torch.Generator().manual_seed(0)
    drawn = sd.array(torch.zeros(50 * WORLD.size + 1, dtype=torch.float64), split=0).normal_(generator=generator)
    assert len(drawn.gather().unique()) == len(drawn)
    assert len(set(everyones(torch.rand((), generator=generator).item()))) == 1


def aliases_see_a_new_pattern():
    whole, x = ss.eye(9, format="csr", dtype=torch.float64), dense(9)
    corner = ss.coo_tensor([[0], [8]], [1.0], (9, 9))
    A = distribute(whole, "even")
    transposed, detached = A.T, A.detach()
    transposed @ x
    A += corner
    assert_same(transposed @ x, (whole + corner).T @ x)
    torch.detach(detached).add_(corner.T)
    assert_same(A, whole + corner + corner.T)


def a_slice_is_a_copy_on_every_rank():
    A = distribute(sparse(9, 9, format="csr"), "even")
    with pytest.raises(RuntimeError, match="clone"):
        A[:-1].mul_(2)
    with torch.no_grad():
        assert not A.requires_grad_()[:-1].requires_grad


def writes_land_or_raise():
    whole = sparse(9, 9, format="csr")
    A, X = distribute(whole, "even"), distribute(whole.to_dense(), "even")
    for copied in (A.data, A.data[1:], A.T.data, A.indices, A.indptr, A.lindices, A.lindptr, A[:, 1:].T):
        with pytest.raises(RuntimeError, match="clone"):
            copied.zero_()
    for array in (A, X):
        with pytest.raises(AttributeError, match="data"):
            array.data = array * 2
    assert_same(A, whole)
    X[2:, 1].zero_()
    assert X[2:, 1].count_nonzero() == 0
    A.larray.add_(ss.asarray(torch.ones(A.lshape, dtype=A.dtype)))
    with pytest.raises(RuntimeError, match="is_split"):
        A.nnz  # noqa: B018


def long_messages_go_in_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_exchange, "LONGEST_MESSAGE", 100)
        patch.setattr(_envelope, "LONGEST_ENCLOSED", 0)
        whole = dense(10 * WORLD.size, 7)
        assert_same(distribute(whole, "uneven"), whole)


def other_communicators():
    if dist.is_initialized():
        halves = [dist.new_group(ranks) for first in (0, 1) if (ranks := list(range(first, WORLD.size, 2)))]
        world, half = dist.group.WORLD, halves[WORLD.rank % 2]
    else:
        world = sys.modules["mpi4py.MPI"].COMM_WORLD
        half = world.Split(WORLD.rank % 2)
    assert sd.array([1.0], comm=world).comm is WORLD
    A, x = sparse(8, 8, format="csr") * (1 + WORLD.rank % 2), dense(8)
    assert_same(sd.sparse_csr_matrix(A, split=0, comm=half) @ sd.array(x, split=0, comm=half), A @ x)
    with pytest.raises(ValueError, match="different communicators"):
        sd.array(x, split=0, comm=half) + sd.array(x, split=0)


def all_ranks_raise_alike():
    def on_last(wrong, right):
        return wrong if IS_LAST else right

    block = torch.eye(3)
    stray = torch.sparse_csr_tensor([0, 1], [on_last(3, 2)], [1.0], (1, 3), check_invariants=False)
    faults = [
        ("shape", lambda: sd.sparse_csr_matrix(on_last(torch.eye(4), block), split=0)),
        ("shape", lambda: sd.array(on_last(torch.eye(4), block), is_split=0)),
        ("dtype", lambda: sd.sparse_csc_matrix(on_last(block.double(), block), is_split=1)),
        ("split", lambda: sd.array(block, split=on_last(None, 0))),
        ("axis 0 only", lambda: sd.sparse_csr_matrix(block, split=on_last(1, 0))),
        ("requires_grad", lambda: sd.array(block.clone().requires_grad_(IS_LAST), is_split=0)),
        ("col_indices", lambda: sd.sparse_csr_matrix(stray, is_split=0)),
    ]
    for cause, fault in faults if WORLD.size > 1 else []:
        with pytest.raises((ValueError, IndexError), match=cause) as caught:
            fault()
        assert f"rank {WORLD.size - 1}" in str(caught.value)
        assert len(set(_comm.objects_of_all(WORLD, repr(caught.value)))) == 1


def bad_indices_raise_on_every_rank():
    X = sd.array(torch.ones(1, 3), split=0)  # Only the first rank has a row.
    for fault in (lambda: X[:, [3]], lambda: F.cross_entropy(X, torch.tensor([3]))):
        with pytest.raises(IndexError, match="out of bounds"):
            fault()


def the_rest_names_gather():
    A, X = distribute(sparse(6, 6, format="csr"), "even"), distribute(dense(6, 2), "even")
    for refused in (
        lambda: torch.sort(X),
        lambda: X.softmax(0),
        lambda: X[torch.tensor([1, 0])],
        lambda: A[2],
        lambda: torch.sparse.mm(A, X, "amax"),
        lambda: X.T + 1,
        lambda: X @ X.T,
        lambda: X.numpy(),
        lambda: bool(X),
        lambda: dense(6, 2).add_(X),
    ):
        with pytest.raises((NotImplementedError, AttributeError, TypeError), match=r"gather\(\)"):
            refused()
    with pytest.raises(TypeError, match=r"distributed array.*gather\(\)"):
        ss.tensordot(dense(2, 6), X, 1)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        A @ X[1:]
    with pytest.raises(RuntimeError, match="one dtype"):
        A @ X.float()
    with pytest.raises(RuntimeError, match="one dtype"):
        F.linear(X.float(), torch.ones(3, 2), dense(3))
    with pytest.raises(ValueError, match="fill_value"):
        (A + 1) @ X


def run():
    torch.manual_seed(0)
    heats_attributes()
    local_work_sends_nothing()
    only_ghosts_travel()
    balance_evens_the_entries()
    dropout_has_a_stream_for_each_rank()
    aliases_see_a_new_pattern()
    a_slice_is_a_copy_on_every_rank()
    writes_land_or_raise()
    long_messages_go_in_pieces()
    other_communicators()
    all_ranks_raise_alike()
    bad_indices_raise_on_every_rank()
    the_rest_names_gather()
