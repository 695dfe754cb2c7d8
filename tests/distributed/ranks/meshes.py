"""Run on every rank: what a finite-element job does before it solves, which is to assemble and to partition."""

import itertools

import pytest
import torch
from contract import IS_LAST, everyones
from operations import FORMATS, N, check_tables
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute, uneven_offsets

import sparsum as ss
import sparsum.distributed as sd
from sparsum.distributed import _comm, _graph_partition


def assemblies():
    def assembled(rows, columns, values):
        return (ss if isinstance(rows, torch.Tensor) else sd).Assembler((rows, columns), (N, 4))(values)

    for terms, dtype in itertools.product([60, 3, 0], [torch.float64, torch.complex128, torch.int32]):
        yield (
            assembled,
            (torch.randint(N, (terms,)), torch.randint(4, (terms,)), dense(terms, dtype=dtype)),
            ["uneven"] * 3,
        )


def reorderings():
    order = torch.randperm(N)
    for hows in [("uneven", "uneven"), ("even", "plain"), ("replicated", "plain")]:
        yield lambda x, p: x[p] if isinstance(x, torch.Tensor) else x.reordered(p), (dense(N, 2), order), hows
        for format in FORMATS:
            A = sparse(N, N, format=format) + 1
            yield lambda A, p: A[p][:, p] if isinstance(A, torch.Tensor) else A.reordered(p), (A, order), hows


def each_rank_assembles_its_own_elements():
    indices, local = torch.randint(N, (2, 40)), dense(40)
    own = slice(*uneven_offsets(40, 5)[WORLD.rank : WORLD.rank + 2])
    k, x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), dense(N)
    assembler = sd.Assembler(indices[:, own], (N, N))
    found, expected = assembler(sd.replicated(k) ** 2 * local[own]), ss.Assembler(indices, (N, N))(k**2 * local)
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad((K @ x).square().sum(), k)[0] for K in (found, expected)))
    assert assembler(local[own])._structure is found._structure  # So the plans of products carry over.
    if WORLD.size > 1:
        with pytest.raises(RuntimeError, match="replicated"):
            assembler(k * local[own])


def faults_reach_every_rank():
    assembler, x = sd.Assembler([[0], [0]], (N, N)), distribute(dense(WORLD.size), "even")
    faults = [
        (IndexError, "out of range", lambda: sd.Assembler([[N * IS_LAST], [0]], (N, N))),
        (ValueError, "1 indices, but 2 values", lambda: assembler(torch.ones(1 + IS_LAST))),
        (ValueError, "once", lambda: x.reordered(sd.array([WORLD.rank + IS_LAST], is_split=0))),
        (ValueError, "square", lambda: sd.partition(sd.eye(2, 3))),
    ]
    for kind, cause, fault in faults:
        with pytest.raises(kind, match=cause) as caught:
            fault()
        assert len(set(_comm.objects_of_all(WORLD, repr(caught.value)))) == 1


def shuffled_grid(side):
    line = ss.diags([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    order = torch.randperm(side**2)
    return torch.kron(line, line)[order][:, order].tocsr()


def ghosts_per_row(A, offsets):
    rows, columns = A.indices()
    block_of = torch.bucketize(torch.arange(len(A)), torch.tensor(offsets[1:]), right=True)
    return len((block_of[rows] * len(A) + columns)[block_of[rows] != block_of[columns]].unique()) / len(A)


def partition_cuts_the_traffic():
    whole = shuffled_grid(32)
    A = distribute(whole, "uneven")
    order = sd.partition(A)
    B = A.reordered(order)
    assert max(everyones(B.lnnz)) <= 1.1 * A.nnz / WORLD.size
    assert ghosts_per_row(B.gather(), B._partition.offsets) <= ghosts_per_row(whole, B._partition.offsets) / 5
    assert_same(B.reordered(order.argsort()), whole)


def any_graph_has_an_order_that_does_not_depend_on_the_split():
    """Stars, cliques and nodes without neighbours, with entries on one side of the diagonal only."""
    hub = torch.stack([torch.zeros(99, dtype=torch.int64), torch.arange(1, 100)])
    whole = ss.coo_tensor(torch.cat([hub, 100 + torch.triu_indices(20, 20)], 1), torch.ones(309), (300, 300)).tocsr()
    found, alone = (_graph_partition.order_for(distribute(whole, how), 2).gather() for how in ("uneven", "replicated"))
    assert_same(found, alone)
    assert_same(found.sort().values, torch.arange(300))
    for size in (0, 1):
        assert_same(sd.partition(sd.eye(size) * 0), torch.arange(size))


def run():
    torch.manual_seed(0)
    check_tables(assemblies, reorderings)
    each_rank_assembles_its_own_elements()
    faults_reach_every_rank()
    partition_cuts_the_traffic()
    any_graph_has_an_order_that_does_not_depend_on_the_split()
