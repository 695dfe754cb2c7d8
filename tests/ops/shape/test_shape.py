"""Reshaping, repeating, moving, joining and splitting, against dense torch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, FORMATS, HUGE, assert_equals_dense, check, check_stays_sparse, dense, gradcheck, huge, sparse

import sparsum as ss
from sparsum._kernels import PORTABLE

# Each takes a 4 x 6 matrix. Dense torch returns views from these.
VIEWS = [
    "x.reshape(3, 8)",
    "torch.reshape(input=x, shape=(-1,))",
    "x.view(2, -1, 3)",
    "x.view_as(torch.empty(6, 4))",
    "x.reshape_as(torch.empty(24, 1))",
    "x.unflatten(1, (2, 3)).flatten(0, 1)",
    "x.ravel()",
    "x.unsqueeze(1).squeeze()",
    "x.view(2, 4, 3).movedim((0, 1), (2, 0))",
    "torch.atleast_3d(x)",
    "torch.atleast_3d([x, x])",
    "x.expand(2, -1, 6)",
    "x[:1].expand_as(torch.empty(3, 6))",
    "x[:, :1].broadcast_to((4, 0))",
    "torch.broadcast_tensors(x, torch.ones(2, 1, 1))",
    "x.split(1)",
    "x.split(1, 1)",
    "torch.split(x, 4, -1)",
    "x.split([1, 0, 2, 2, 0, 1], 1)",
    "x.split_with_sizes([1, 3])",
    "x.chunk(6, 1)",
    "x.tensor_split(7)",
    "x.tensor_split([1, 5, 2, -3, 9], dim=1)",
    "x.tensor_split(torch.tensor([1, 1, 2, 3]))",
    "x.hsplit(6)",
    "x.vsplit([1])",
    "x.view(2, 2, 6).dsplit(6)",
    "x.unbind()",
    "x.unbind(1)",
    "x.view(2, 6, 2).unbind(1)",
]
COPIES = [
    "x.repeat(1, 1)",
    "x.repeat(2, 1, 3)",
    "x.repeat((2, 0))",
    "x.tile(2)",
    "x.repeat_interleave(2)",
    "x.repeat_interleave(3, 0, output_size=12)",
    "x.repeat_interleave(torch.tensor([2, 0, 1, 3, 0, 1]), 1)",
    "x.flip(0, -1)",
    "x.fliplr()",
    "x.flipud()",
    *(f"x.rot90({k})" for k in range(-1, 3)),
    "x.roll(-7)",
    "x.roll((1, 8, 2), (0, 1, 0))",
    "F.pad(x, (-1, -2, 0, -1), value=7)",
    "F.pad(x, (2, 3), 'reflect')",
    "F.pad(x, (2, 3), 'replicate')",
    "F.pad(x, (2, 3), 'circular')",
    "torch.cat([x])",
    "torch.cat([x, x.flip(0), x[:1]])",
    "torch.concat([x[:, :2], x.flip(1), x[:, :0], x, x], -1)",
    "torch.concatenate([x, x.T.flip(0).T], axis=1)",
    "torch.cat([torch.empty(0), x, torch.arange(6)[None]])",
    *(f"torch.stack([x, x.flip(0), torch.eye(4, 6)], {dim})" for dim in range(3)),
    *(f"torch.{name}([x, x.flip(0)])" for name in ("hstack", "vstack", "dstack", "column_stack")),
    *(f"torch.{name}([x[0], x[1]])" for name in ("stack", "hstack", "vstack", "dstack", "column_stack")),
    "torch.view_copy(x, (4, 6))",
    "torch.transpose_copy(x, 0, 1)",
    "torch.split_copy(x, 1, 1)",
]
# These put zeros beside the operand's own unstored positions.
WITH_ZEROS = [
    "F.pad(x, (1, 2, -1, 3))",
    "x.tril()",
    "x.triu(-1)",
    "x.view(2, 4, 3).tril(1)",
    "x.clone().tril_(1)",
    "x.clone().triu_()",
    "x[0].diag(-2)",
    "x.diagflat(1)",
    "x.diag_embed(1, 2, 0)",
    "torch.block_diag(x, x.T, x[0], torch.tensor(2), x)",
    "torch.block_diag(x, x.flip(0))",
    "torch.kron(x, x.flip(0)[:2])",
    "torch.kron(x, torch.arange(3))",
    "torch.kron(torch.arange(4).view(2, 1, 2), x)",
]
DENSE_RESULTS = [
    "x.diagonal()",
    "x.diagonal(-1)",
    "x.diagonal(9)",
    "x.view(3, 2, 4).diagonal(1, 2, 0)",
    "torch.linalg.diagonal(x.view(2, 4, 3))",
    "x.diag(2)",
    "x.trace()",
    "x[0].unbind()",
]
ANY_RANK = [
    "x.reshape(-1)",
    "x.squeeze()",
    "x.unsqueeze(-1)",
    "x.expand(2, *x.shape)",
    "x.movedim(0, -1)",
    "x.tile(2, 2)",
    "x.repeat_interleave(2)",
    "x.flip(0)",
    "x.roll(1)",
    "F.pad(x, ())",
    "torch.stack([x, x], -1)",
    "torch.hstack([x, x])",
    "torch.kron(x, x)",
    "x.diagflat()",
]
BAD = [
    "x.reshape(5, -1)",
    "x.unsqueeze(3)",
    "x.expand(4, 7)",
    "x.movedim((0, 0), (0, 1))",
    "x.repeat(2)",
    "x.repeat(-1, 1)",
    "x.repeat_interleave(-1, 0)",
    "x.repeat_interleave(2, 2)",
    "x.repeat_interleave(torch.tensor([1, 2]), 0)",
    "x.repeat_interleave(torch.tensor([1, 2, -1, 0]), 0)",
    "x.repeat_interleave(torch.tensor([1, 2, 1, 0]), 0, output_size=3)",
    "x.flip(0, 0)",
    "x.flip(2)",
    "x[0].fliplr()",
    "x.rot90(1, (0, 0))",
    "x.roll((1, 2), 0)",
    "x.roll(1, 2)",
    "F.pad(x, (1,))",
    "F.pad(x, (-7, 3))",
    "F.pad(x, (6, 0), 'reflect')",
    "F.pad(x, (7, 0), 'circular')",
    "F.pad(x, (1, 1), 'mirror')",
    "torch.cat([x, x.T])",
    "torch.cat([x, x[0]])",
    "torch.cat([x, x], 2)",
    "torch.cat([x, torch.tensor(1.0)])",
    "torch.stack([x, x.T])",
    "torch.stack([x, x], 3)",
    "torch.block_diag(x[None])",
    "x.split(0)",
    "x.split([1, 2])",
    "x.chunk(0)",
    "x.tensor_split(0)",
    "x.hsplit(4)",
    "x.dsplit(1)",
    "x.unbind(2)",
    "x.diagonal(0, 1, 1)",
    "x[None].diag()",
    "x.diag_embed(0, 1, 1)",
    "x[0].trace()",
    "x[0].tril()",
]
LARGE = [
    "x.reshape(1000, 1000, -1).unsqueeze(1)",
    "x.expand(3, -1, -1)",
    "x.repeat(2, 2)",
    "x.repeat_interleave(2, 1)",
    "x.rot90().roll(5)",
    "F.pad(x, (3, -3, 1, 1))",
    "F.pad(x, (3, 3), 'reflect')",
    "torch.cat([x, x], 1)",
    "torch.stack([x, x], 2)",
    "torch.block_diag(x, x)",
    "torch.kron(x, torch.ones(2, 2))",
    "x.chunk(5, 1)",
    "x.view(10, 100_000, -1).unbind()",
    "x.tril()",
    "x.trace()",
    "x[0].diag_embed()",
]


def function(source):
    return eval(f"lambda x: {source}")


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("source", VIEWS + COPIES + WITH_ZEROS + DENSE_RESULTS)
def test_equals_dense(source, format):
    check(function(source), sparse(4, 6, format=format), is_sparse=source not in DENSE_RESULTS)


@pytest.mark.parametrize("source", VIEWS + COPIES + DENSE_RESULTS)
def test_keeps_any_fill(source):
    for fill, format in zip([2.5, math.nan, -math.inf], FORMATS, strict=True):
        check(function(source), sparse(4, 6, format=format, fill=fill), gradient=False)


@pytest.mark.parametrize("source", [*WITH_ZEROS, "torch.cat([x, x + 1])", "F.pad(x, (0, 1), value=3)"])
def test_refuses_two_fills(source):
    with pytest.raises(ValueError, match=r"two fills|fill_value of 0"):
        function(source)(sparse(4, 6, fill=1))


def test_fills_that_agree_are_one():
    x = sparse(4, 6, fill=0.5)
    check(lambda x: F.pad(x, (1, 1), value=0.5), x)
    check(lambda x, y: torch.cat([x, y]), x, sparse(0, 6))
    check(lambda x: torch.cat([x, -x]), sparse(4, 6))
    check(lambda x, y: torch.cat([x, y]), sparse(4, 6, fill=1), sparse(1, 6, dtype=torch.bool, fill=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    x = sparse(4, 6, format="csr", dtype=dtype)
    for source in ["x.repeat(2, 2)", "x.unbind(1)", "torch.cat([x, x], 1)", "torch.kron(x, x)", "F.pad(x, (1, -1))"]:
        check(function(source), x)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (2, 1, 3)])
def test_any_rank(shape):
    for source, density in itertools.product(ANY_RANK, [0, 1]):
        check(function(source), sparse(*shape, density=density), is_sparse=True)


@pytest.mark.parametrize("source", BAD)
def test_bad_input_raises_as_dense_does(source):
    x = sparse(4, 6, format="csr")
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        function(source)(x.to_dense())
    with pytest.raises(expected.type):
        function(source)(x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_both_adds_and_cuts(mode):
    x = sparse(2, 4, 5)
    for pad in [(-1, 2, 1, -2), (2, -2, -1, -1), (0, 0, -1, 2), (-3, 2, 0, 0)]:
        check(lambda x, pad=pad: F.pad(x, pad, mode), x)


@pytest.mark.parametrize("source", VIEWS)
def test_a_write_to_a_view_raises(source):
    with pytest.raises(RuntimeError, match="clone"):
        first(function(source)(sparse(4, 6, format="csr"))).mul_(2)


@pytest.mark.parametrize("source", COPIES + WITH_ZEROS)
def test_a_copy_can_be_written_to_and_shares_nothing(source):
    x = sparse(4, 6, format="csr")
    before = x.to_dense()
    first(function(source)(x)).mul_(2)
    assert torch.equal(x.to_dense(), before)


def test_a_matrix_takes_the_first_sparse_format(format):
    x, other = sparse(4, 6, format=format), sparse(4, 6, format="csc")
    results = [x.reshape(3, 8), x.repeat(2, 2), x.rot90(), x.tril(), x.split(1, 1)[2], torch.kron(dense(2, 2), x)]
    results += [torch.cat([dense(1, 6), x, other]), torch.block_diag(x, other), F.pad(x, (1, 1))]
    assert {result.format for result in results} == {format}


@pytest.mark.parametrize("join", [torch.cat, torch.hstack, torch.stack, lambda xs: torch.block_diag(*xs)])
def test_dense_operands_are_stored_whole_and_get_gradients(join, format):
    operands = dense(3, 4).relu(), sparse(3, 4, format=format), sparse(3, 4, format="csr")
    result = check(lambda *xs: join(xs), *operands, is_sparse=True)
    assert result.nnz == 12 + operands[1].nnz + operands[2].nnz


def test_a_sparse_argument_beside_a_dense_input():
    counts = ss.asarray([2, 0, 1])
    check(lambda x, n: x.repeat_interleave(n), dense(3), counts, is_sparse=False)
    check(torch.repeat_interleave, counts, is_sparse=False)
    check(lambda x, like: x.expand_as(like), dense(1), counts, is_sparse=False)


def test_view_as_another_dtype():
    x = sparse(4, 6, dtype=torch.float32, fill=1.5)
    check(lambda x: x.view(torch.int32), x, is_sparse=True)
    with pytest.raises(NotImplementedError, match="to_dense"):
        x.view(torch.int16)


@pytest.mark.parametrize(
    "source", ["x.repeat(2, 2)", "torch.kron(x, x)", "torch.cat(x.split(1, 1)[::2], 1)", "x.roll(1).diagonal()"]
)
def test_higher_and_forward_derivatives(source):
    gradcheck(function(source), sparse(4, 6, format="csr"))


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_batching_compressed_matrices_never_sorts(format, monkeypatch):
    blocks = [sparse(5, 5, format=format) for _ in range(20)]
    monkeypatch.setattr(ss._kernels, "forced", "portable")
    monkeypatch.setattr(PORTABLE, "sort_keys", None)
    for join in (torch.vstack, torch.hstack, lambda xs: torch.block_diag(*xs)):
        assert_equals_dense(join(blocks), join([x.to_dense() for x in blocks]))


def test_on_both_back_ends(backend):
    x = sparse(4, 6, format="csc")
    for source in ["x.repeat(2, 2)", "x.roll(3)", "x.unbind(1)", "x.split(1, 1)", "torch.stack([x, x], 1)"]:
        check(function(source), x)
    check(function("torch.cat([x, torch.ones(2, 6), x])"), x)


@pytest.mark.parametrize("source", LARGE)
def test_stays_sparse(source, format):
    check_stays_sparse(function(source), huge(format=format, entries=200))


def test_indices_beyond_int32():
    n = 2 * 10**9
    x = ss.coo_tensor([[1, n - 1], [n - 1, n - 1]], [1.0, 2.0], (n, n))
    assert torch.cat([x, x], 1).indices()[1].tolist() == [n - 1, 2 * n - 1] * 2
    assert F.pad(x, (n, 0)).indices()[1].tolist() == [2 * n - 1] * 2
    assert x.reshape(-1).roll(n * n - 1).indices().tolist() == [[2 * n - 2, n * n - 2]]
    assert x.trace() == 2
    wide = ss.csr_tensor([0, 1], [n - 1], [1.0], (1, n))
    assert torch.block_diag(wide, wide).col_indices().tolist() == [n - 1, 2 * n - 1]


@pytest.mark.parametrize(
    "source",
    [
        "x.expand(HUGE, -1, -1).expand(9, -1, -1, -1)",
        "x.reshape(-1, 1)",
        "ss.zeros((10 * HUGE, HUGE // 10)).split(1, 1)",
        "x.reshape(-1).unbind()",
        "x.reshape(-1).split(1)",
        "torch.cat([x, torch.ones(()).expand(HUGE, HUGE)])",
    ],
)
def test_a_result_too_large_raises(source):
    with pytest.raises(MemoryError):
        function(source)(ss.eye(HUGE))


def test_reversed_flips_the_rows():
    check(reversed, sparse(4, 3))
