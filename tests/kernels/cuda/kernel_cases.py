"""The Triton kernels through the public API. test_gpu.py runs this file in Triton's interpreter and on a GPU."""

import gc
import math
import mmap

import pytest
import torch
import torch.nn.functional as F
from oracle import FLOATS, check, dense, gradcheck, sparse
from torch.testing import assert_close

import sparsum as ss
from sparsum import _kernels
from sparsum._kernels import PORTABLE, cuda
from sparsum._kernels.cuda import schedule
from sparsum._kernels.cuda.launch import Launch
from sparsum._kernels.semirings import SEMIRINGS

# The interpreter computes with NumPy, which remarks on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy")

LENGTHS = {
    "empty rows": [0, 0, 3, 0, 7, 1, 0],
    "one huge row": [2, 0, 70, 1, 8, 9],
    "many rows": [1, 2, 0] * 45,
    "no entries": [0, 0, 0],
    "no rows": [],
}


@pytest.fixture(autouse=True)
def only_triton(monkeypatch):
    """The portable kernels would give the same answers, so reaching one must fail. Short pieces keep inputs small."""
    assert isinstance(_kernels.backend_for(torch.zeros(1)), cuda.CudaBackend)
    monkeypatch.setattr(schedule, "PIECE", 8)

    def refusing_floats(kernel):
        def guarded(*arguments):
            result = kernel(*arguments)
            assert not result.is_floating_point(), f"{kernel.__name__} ran in plain torch"
            return result

        return guarded

    for name in ("spmm", "sddmm", "segment_reduce", "scatter_sum", "entry_dots", "entry_sums"):
        monkeypatch.setattr(PORTABLE, name, refusing_floats(getattr(PORTABLE, name)))


@pytest.fixture(params=schedule.STRATEGIES)
def strategy(request, monkeypatch):
    monkeypatch.setattr(schedule, "forced", request.param)


def with_lengths(lengths, dtype=torch.float64, index_dtype=None):
    columns = max(lengths, default=0) + 2
    idx = torch.cat([torch.randperm(columns)[:length] for length in [0, *lengths]])
    ptr = torch.tensor([0, *lengths]).cumsum(0)
    return ss.csr_tensor(ptr, idx, dense(len(idx), dtype=dtype), (len(lengths), columns), index_dtype=index_dtype)


def test_the_textbook_product(strategy):
    A = ss.csr_tensor([0, 0, 2, 3, 4], [0, 1, 2, 1], [5.0, 8, 3, 6], (4, 4))
    assert (A @ torch.tensor([1.0, 2, 3, 4])).tolist() == [0, 21, 9, 12]


@pytest.mark.parametrize("rows", LENGTHS)
@pytest.mark.parametrize("columns", [(), (3,)])
def test_values_and_gradients(strategy, rows, columns):
    A = with_lengths(LENGTHS[rows])
    check(torch.matmul, A, dense(A.shape[1], *columns))


@pytest.mark.parametrize("width", [0, 1, 6, 33, 132])
def test_widths(strategy, width):
    A = with_lengths([0, 11, 2], torch.float32)
    check(torch.matmul, A, dense(A.shape[1], width, dtype=torch.float32))


LAYOUTS = {
    "column-major": lambda x: x.T.contiguous().T,
    "unaligned": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "every other column": lambda x: torch.cat([x, x], 1)[:, ::2],
    "one row for all": lambda x: x[:1].expand_as(x),
    "one column for all": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_operands_are_read_where_they_lie(strategy, layout, monkeypatch):
    A, read, launch = with_lengths([0, 11, 2]), [], Launch.__call__
    X = LAYOUTS[layout](dense(A.shape[1], 6))
    monkeypatch.setattr(Launch, "__call__", lambda *given: (read.extend(given[-1]), launch(*given)))
    check(torch.matmul, A, X, gradient=False)
    assert any(X is array for array in read)


@pytest.mark.parametrize("columns", [(), (4,)])
def test_a_bound_product_takes_operands_wherever_they_start(strategy, columns):
    A, memory = with_lengths([0, 11, 2], torch.float32), dense(60, dtype=torch.float32)
    for start in (0, 1, 4, 2):
        X, values = memory[start:][: 13 * math.prod(columns)].view(13, *columns), memory[start // 2 :][:13]
        check(torch.matmul, A.with_values(values), X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 6, 19])
def test_sampled_products(layout, width):
    A, left, right = with_lengths([0, 11, 2]), dense(3, width), LAYOUTS[layout](dense(13, width))
    for first in (left, LAYOUTS[layout](left)):
        check(lambda A, x, y: torch.einsum("ij,ik,jk->ij", A, x, y), A, first, right, gradient=False)


def test_formats_and_transposes(strategy, format):
    A = ss.asarray(with_lengths([0, 11, 2]), format=format)
    check(lambda A, x: x @ A, A, dense(2, 3))


def test_a_negated_view_is_read_with_its_sign():
    check(torch.matmul, sparse(3, 4), dense(4, 2, dtype=torch.complex128).conj().imag, gradient=False)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_zero_tensor_has_no_memory_to_read(dtype):
    assert not (sparse(3, 4, dtype=dtype) @ torch._efficientzerotensor(4, 2, dtype=dtype)).any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_dtypes(strategy, dtype, index_dtype):
    A = with_lengths([0, 11, 2], dtype, index_dtype).requires_grad_()
    X = dense(13, 8, dtype=dtype).requires_grad_()
    (result := A @ X).backward(weights := dense(3, 8, dtype=dtype))
    expected = A.to_dense() @ X, A.to_dense().T @ weights, (weights @ X.T)[tuple(A.indices())]
    assert_close((result, X.grad, A.grad.values()), expected)


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 4096), (torch.bfloat16, 512)])
def test_half_types_accumulate_in_float32(strategy, dtype, large):
    row = torch.tensor([[large, *[1] * 17, -large]], dtype=dtype)
    A, ones = ss.asarray(row), torch.ones(1, 19, dtype=dtype)
    dot = torch.einsum("ij,ik,jk->ij", ss.asarray(ones[:, :1]), row, ones).values()
    assert (A @ ones[0]).item() == dot.item() == 17


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex128])
def test_other_dtypes_take_the_portable_kernels(dtype):
    A, X = sparse(4, 5, dtype=dtype), dense(5, 2, dtype=dtype)
    assert_close(A @ X, (A.to_dense()[:, :, None] * X).sum(1).to(dtype))


@pytest.mark.parametrize("name", ["min_plus", "max_times", "max_min"])
def test_semirings(strategy, name):
    ring, A, X = SEMIRINGS[name], with_lengths([2, 0, 21, 1]), dense(23, 3)
    X[A.col_indices()[5], 1] = torch.nan
    terms = ring.multiply(A.to_dense()[:, :, None], X).where((A != 0).to_dense()[:, :, None], ring.identity)
    expected = getattr(terms, ring.plus)(1)
    expected[1] = ring.zero
    assert_close(ss.matmul(A, X, semiring=name), expected, equal_nan=True)


@pytest.mark.parametrize("columns", [(), (3,), (32,)])
def test_bools(strategy, columns, monkeypatch):
    monkeypatch.setattr(PORTABLE, "spmm", None)
    A, X = with_lengths([2, 0, 21, 1]) > 0, dense(23, *columns) > 1
    assert_close(A @ X, A.to_dense().double() @ X.double() > 0)


def test_scaled_dot_product_attention():
    bias = with_lengths([2, 0, 11])
    operands = dense(2, 3, 4), dense(2, 13, 4), dense(2, 13, 3), bias.with_values(bias.values(), fill_value=-torch.inf)
    check(F.scaled_dot_product_attention, *operands)


def test_unstored_zeros_annihilate(strategy):
    A = ss.asarray(torch.tensor([[0.0, 2, 0], [0, 0, 0], [0, 1, torch.inf]]))
    X = torch.tensor([[torch.nan] * 3, [1, 2, 3], [1, 1, -1]])
    assert (A @ X).tolist() == [[2, 4, 6], [0, 0, 0], [torch.inf, torch.inf, -torch.inf]]


@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
def test_segments(strategy, name):
    A = with_lengths([2, 0, 21, 1, 8])
    check(lambda A: getattr(A, name)(1), A)
    A.values()[[0, 15, 23, 24]] = torch.tensor([torch.inf, torch.nan, -torch.inf, -torch.inf], dtype=A.dtype)
    check(lambda A: (getattr(A, name)(0), getattr(A, name)(1)), A, gradient=False)
    # With a fill that always loses, the stored entries decide.
    B = A.with_values(A.values(), fill_value={"sum": 0, "amax": -torch.inf, "amin": torch.inf}[name])
    check(lambda B: getattr(B, name)(1), B, gradient=False)


def test_the_gradient_of_repeated_lookups(strategy):
    rows, columns = torch.tensor([1] * 12 + [0, 2]), torch.tensor([1] * 12 + [0, 0])
    check(lambda A: A[rows, columns], ss.asarray(torch.eye(3, dtype=torch.float64)))


def test_second_and_forward_derivatives():
    gradcheck(torch.matmul, sparse(3, 4), dense(4, 2))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ijk,jr,kr->ir", [(3, 4, 5), (4, 3), (5, 3)]),
        ("ijk,ir,jr,kr->ijk", [(3, 4, 2), (3, 5), (4, 5), (2, 5)]),
        ("ij,ihd,jd->ijh", [(4, 5), (4, 3, 2), (5, 2)]),
    ],
)
def test_gathered_factors(strategy, equation, shapes):
    check(lambda *x: torch.einsum(equation, *x), sparse(*shapes[0], density=0.7), *(dense(*s) for s in shapes[1:]))


def test_an_attention_layer(format):
    mask = ss.asarray(((torch.rand(5, 5) < 0.4) | torch.eye(5, dtype=torch.bool)).double(), format=format)
    inputs = [dense(5, 3, 4).requires_grad_() for _ in range(3)]
    scores = torch.einsum("ij,ihd,jhd->ijh", mask, *inputs[:2])
    found = torch.einsum("ijh,jhd->ihd", torch.sparse.softmax(scores, 1), inputs[2])
    scores = torch.einsum("ihd,jhd->ijh", *inputs[:2]).masked_fill(mask.to_dense()[:, :, None] == 0, -torch.inf)
    expected = torch.einsum("ijh,jhd->ihd", scores.softmax(1), inputs[2])
    assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in (found, expected)))


def test_a_warm_step_reads_nothing_back(strategy, format):
    A, X = ss.asarray(with_lengths([0, 11, 2]), format=format).requires_grad_(), dense(13, 2).requires_grad_()

    def reads():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad((torch.sparse.softmax(A, 1) @ X).square().sum(), (A, X))
        # A schedule starts from the differences of the pointers.
        return {event.name for event in profile.events()} & {"aten::item", "aten::nonzero", "aten::sort", "aten::diff"}

    assert reads()
    assert not reads()


def test_offsets_do_not_wrap(strategy):
    """Rows 2^30 elements apart, in pages that are mostly never touched."""
    count = 3 * 2**30 + 2
    if torch.get_default_device().type == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE | mmap.MAP_ANON), dtype=torch.float16)
    else:
        memory = torch.empty(count, dtype=torch.float16)
    X = memory.as_strided((4, 2), (2**30, 1)).copy_(dense(4, 2, dtype=torch.float16))
    for operand in (X, X.T):
        A = sparse(3, len(operand), dtype=torch.float16, density=1)
        assert_close(A @ operand, A.to_dense() @ operand.contiguous())


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([5] * 100, "lane"),
        ([30] * 100, "warp"),
        ([1] * 100 + [100], "warp"),
        ([300] * 10_000, "warp"),
        ([300] * 10, "even"),
        ([3] * 10_000 + [2000], "even"),
    ],
)
def test_the_choice_of_strategy(lengths, expected, monkeypatch):
    monkeypatch.undo()
    assert schedule.Schedule(torch.tensor([0, *lengths]).cumsum(0)).strategy == expected


def test_a_schedule_is_made_once_and_dies_with_its_pattern(strategy):
    gc.collect()
    A, before = with_lengths([0, 11, 2]), set(schedule._schedules)
    for scale in (1, 2):
        A.with_values(A.values() * scale) @ dense(13)
    assert len(set(schedule._schedules) - before) == 1
    del A
    assert set(schedule._schedules) <= before
