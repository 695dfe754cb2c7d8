"""Run on every rank: einsum against its serial self, and the COO tensors that it takes."""

import functools
import itertools

import pytest
import torch
from contract import bytes_sent
from operations import banded, check_tables
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute

import sparsum as ss
import sparsum.distributed as sd

SIZES = {"i": 11, "j": 5, "k": 8, "l": 1, "r": 3, "h": 2}
# An equation, and how each operand is stored: CSR, CSC, COO or dense, in capitals if it is split.
EQUATIONS = [
    *itertools.product(["ij,jr->ir", "ij,ir->jr", "ij,jr->ri", "ij,j->j"], ["RD", "CD", "Rd", "rD"]),
    *itertools.product(["ij,ir,jr->ij", "ij,ir,jr->", "ij,ir,jr->ji", "ij,ir,jr->r"], ["RDD", "CDd", "RdD"]),
    *itertools.product(["ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"], ["ODD", "Odd", "OdD"]),
    *itertools.product(["ij,jk->ik", "ij,ik->jk", "ij,kj->ik"], ["RR", "RC", "Cr"]),
    *[("ijk,ir,jr,kr->", "ODDD"), ("ijk,k->ij", "OD"), ("ijk,i->jk", "OD"), ("ijk,ijk->", "OO"), ("ijk->kj", "O")],
    *[("ijk,jr,kr->rj", "ODD"), ("ijk,ir,j->kjr", "ODD"), ("ij,ihr,jhr->ijh", "RDD"), ("ijh,jhr->ihr", "OD")],
    *[("ij,jk,ik->", "RRR"), ("ij,ij,jr->ir", "RCD"), ("ii->i", "R"), ("ii", "C"), ("ijj,j->i", "OD"), ("i,i", "OD")],
    *[("ir,ih->rh", "DD"), ("ir,ri->i", "DD"), ("ir,rh->ih", "Dd"), ("il,lr->ir", "RD"), ("...j,jr", "OD")],
]
FORMATS = {"r": "csr", "c": "csc", "o": "coo"}


def operand(labels, kind):
    shape = [SIZES[label] for label in labels.replace("...", "ik")]
    return dense(*shape) if kind == "d" else sparse(*shape, format=FORMATS[kind])


def equations():
    for number, (equation, kinds) in enumerate(EQUATIONS):
        operands = list(map(operand, equation.partition("->")[0].split(","), kinds.lower()))
        hows = ["uneven" if kind.isupper() else "plain" for kind in kinds]
        yield functools.partial((ss.einsum, torch.einsum)[number % 2], equation), operands, hows
    product = functools.partial(ss.einsum, "ij,jr->ir")
    yield product, (operand("ij", "r"), operand("jr", "d")), ("replicated", "replicated")
    yield product, (operand("ij", "r"), operand("lr", "d")), ("uneven", "even")
    yield product, (operand("ij", "r") * 0 != 0, operand("jr", "d") > 0), ("uneven", "even")
    yield product, (sparse(11, 5, format="csr", density=0), operand("jr", "d")), ("uneven", "even")
    yield lambda A, X: ss.einsum("ij,jr->ir", A, X.T), (operand("ij", "r"), operand("rj", "d")), ("uneven", "plain")
    yield lambda A, X: ss.einsum("ij,rj->ir", A, X.T), (operand("ij", "r"), operand("jr", "d")), ("uneven", "even")
    yield (
        lambda A, X: ss.einsum("ij,ir->jr", A.T, product(A, X)),
        (operand("ii", "r"), operand("ir", "d")),
        ["even"] * 2,
    )


def coo_tensors():
    T = operand("ijk", "o")
    for function in [
        lambda T: T.exp().float().double() * 2,
        lambda T: T.clone().mul_(T).to_dense(),
        lambda T: T.square().sum() + T.norm() + T.amax() + T.var() + T.argmin(),
        lambda T: T.sum(2),
        lambda T: T.mean((0, 2)),
        lambda T: T.amax((1, 2)),
        lambda T: T.sum(1, keepdim=True),
    ]:
        yield function, (T,), ("uneven",)
    yield torch.add, (T, operand("ijk", "o")), ("uneven", "even")
    yield torch.mul, (T, dense(11, 1, 8)), ("uneven", "even")
    yield lambda T: T if isinstance(T, torch.Tensor) else sd.sparse_coo_tensor(T, split=0), (T,), ("uneven",)


def second_derivatives():
    wholes = [operand("ijk", "o"), operand("jr", "d"), operand("kr", "d")]
    parts = [distribute(x, how) for x, how in zip(wholes, ("uneven", "even", "plain"), strict=True)]
    for T, B, C in (wholes, parts):
        energy = ss.einsum("ijk,jr,kr->ir", T.requires_grad_(), B.requires_grad_(), C.requires_grad_()).square().sum()
        torch.autograd.grad(energy, C, create_graph=True)[0].square().sum().backward()
    for part, whole in zip(parts, wholes, strict=True):
        assert_same(part.grad, whole.grad)


def only_the_named_rows_travel():
    A, X = distribute(banded(4000, "csr"), "even"), distribute(dense(4000, 2), "even")
    for equation in ("ij,jr->ir", "ij,ir->jr"):
        ss.einsum(equation, A, X)
        assert bytes_sent(functools.partial(ss.einsum, equation, A, X)) <= 3 * 2 * 8


def the_rest_names_gather():
    T, X, Y = (distribute(operand(*x), "even") for x in [("ijk", "o"), ("ij", "d"), ("jr", "d")])
    for refused in (
        lambda: ss.einsum("ij,jr->ir", X, Y),
        lambda: ss.einsum("ijk->jik", T),
        lambda: T[1:],
        lambda: T.sum(0),
        lambda: T @ dense(8),
    ):
        with pytest.raises(NotImplementedError, match=r"gather\(\)"):
            refused()
    with pytest.raises(ValueError, match="sparse_csr_matrix"):
        sd.sparse_coo_tensor(torch.eye(2), split=0)
    with pytest.raises(ValueError, match="label 'j' has size"):
        ss.einsum("ijk,jr->ir", T, X)
    if WORLD.size > 1:
        with pytest.raises(ValueError, match="differs between the ranks"):
            ss.einsum("ijk,k->", T, torch.full((8,), WORLD.rank, dtype=torch.float64))


def run():
    torch.manual_seed(0)
    check_tables(equations, coo_tensors)
    second_derivatives()
    only_the_named_rows_travel()
    the_rest_names_gather()
