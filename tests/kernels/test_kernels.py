"""Every kernel of the CPU back end against the portable one and SciPy, with guard pages beside every array."""

import signal
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from guard_pages import guard_allocations, guarded
from oracle import start_python
from torch.testing import assert_close

from sparsum._kernels import PORTABLE
from sparsum._kernels.backend import Backend, Compressed
from sparsum._kernels.cpu import CpuBackend
from sparsum._kernels.cpu.products import spgemm
from sparsum._kernels.cpu.products.spmv_analysis import analyse_for_spmv
from sparsum._kernels.cpu.runtime import launch
from sparsum._kernels.semirings import SEMIRINGS

cpu = CpuBackend()


def with_row_lengths(lengths, columns, seed):
    rng = np.random.default_rng(seed)
    idx = np.concatenate(
        [np.sort(rng.choice(columns, length, replace=False)) for length in [0, *filter(None, lengths)]]
    )
    values = rng.integers(1, 4, len(idx)).astype(np.float32)  # Small integers add up exactly in any order.
    return sp.csr_array((values, idx, np.cumsum([0, *lengths])), (len(lengths), columns))


SHAPES = {
    "no rows": ([], 4),
    "no entries": ([0] * 5, 7),
    "small": ([3, 0, 1, 7, 0], 7),
    "ragged": (np.random.default_rng(0).integers(0, 40, 2000).tolist(), 900),
    "one huge row": ([2, 0, 70_000, 1, 4096, 2048, 0], 80_000),
    "mostly empty": ([0] * 30_000 + [5, 3000] + [0] * 30_000, 300_000),
}


def parts(matrix, dtype=torch.float32, index_dtype=torch.int32):
    ptr, idx = (torch.tensor(x, dtype=index_dtype) for x in (matrix.indptr, matrix.indices))
    values = torch.tensor(matrix.data).to(dtype)
    return ptr, idx, values * (1 + 2j) if dtype.is_complex else values


def small_integers(*shape, dtype=torch.float32):
    return torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def guarded_call(kernel, *args):
    at_end = torch.get_num_threads() == 2
    with pytest.MonkeyPatch.context() as patch:
        args = guarded(args, at_end)
        guard_allocations(patch, at_end)
        return kernel(*args)


def agreed(kernel, *args):
    found, expected = guarded_call(getattr(cpu, kernel), *args), getattr(PORTABLE, kernel)(*args)
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return found


def agreed_when_analysed(product, ptr, idx, order, columns, *operands):
    def run(backend, ptr, idx, order, *operands):
        return getattr(backend.analyse(Compressed(ptr, idx, order), columns), product)(*operands)(*operands)

    found = guarded_call(run, cpu, ptr, idx, order, *operands)
    assert_close(found, run(PORTABLE, ptr, idx, order, *operands), rtol=0, atol=0, equal_nan=True)
    return found


@pytest.fixture(params=SHAPES)
def pair(request):
    return [with_row_lengths(*SHAPES[request.param], seed) for seed in (1, 2)]


@pytest.fixture(autouse=True, params=["two threads, guards after", "five threads, sliced, guards before"])
def threads(request, monkeypatch):
    """The split follows the thread count, so claiming five checks more cuts than the machine has cores."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2 if "two" in request.param else 5)
    if "sliced" in request.param:
        monkeypatch.setattr(launch, "LONGEST_LAUNCH", 5000)


def test_the_cpu_back_end_has_every_kernel_and_no_other():
    def kernels(kind):
        return {name for name, member in vars(kind).items() if isinstance(member, staticmethod)}

    assert kernels(CpuBackend) == kernels(Backend)


@pytest.mark.parametrize("width", [0, 1, 3, 16, 21, 64, 150])
def test_dense_products(pair, width):
    matrix = pair[0]
    if width > 21 and max(matrix.shape) > 10**5:
        matrix = matrix[:, :20_000]
    ptr, idx, values = parts(matrix)
    left, right = small_integers(matrix.shape[0], width), small_integers(matrix.shape[1], width)
    assert_close(agreed("spmm", ptr, idx, values, None, right).numpy(), matrix @ right.numpy())
    rows, columns = matrix.tocoo().coords
    assert_close(agreed("sddmm", ptr, idx, left, right), (left[rows] * right[columns]).sum(1))


def test_products_read_values_through_an_order(pair):
    ptr, idx, values = parts(pair[0])
    t_ptr, t_idx, order = agreed("transpose", ptr, idx, pair[0].shape[1])
    assert_close(agreed("transpose", ptr, idx, pair[0].shape[1], values), parts(pair[0].T.tocsr()))
    for x in (small_integers(pair[0].shape[0]), small_integers(pair[0].shape[0], 3)):
        assert_close(agreed("spmm", t_ptr, t_idx, values, order, x).numpy(), pair[0].T @ x.numpy())


@pytest.mark.parametrize("scratch_bytes", [0, 1 << 26])
def test_sparse_products(pair, scratch_bytes, monkeypatch):
    monkeypatch.setattr(spgemm, "MOST_KEPT_BYTES", scratch_bytes)
    a, b = pair[0], pair[1].T.tocsr()
    if a.shape == (2000, 900):
        a = a[:300]
    operands = (*parts(a), *parts(b), b.shape[1])
    ptr, idx, values = agreed("spgemm", *operands)
    expected = (a @ b).sorted_indices()
    assert_close((ptr, idx, values), parts(expected))
    assert_close(agreed("spgemm_values", ptr, idx, *operands), values)
    assert_close(agreed("masked_spgemm", ptr, idx, *parts(a), *parts(pair[1]), a.shape[1]), values)


def repeating(offsets, copies, rows=600):
    """A band whose every row comes `copies` times, with a few entries missing so that some rows only nearly repeat."""
    rng = np.random.default_rng(len(offsets))
    band = sp.diags_array([1.0] * len(offsets), offsets=offsets, shape=(rows, rows), format="csr")
    matrix = band[np.arange(rows) // copies].astype(np.float32)
    matrix.data = rng.integers(1, 4, matrix.nnz).astype(np.float32) * (rng.random(matrix.nnz) > 0.002)
    matrix.eliminate_zeros()
    return matrix


@pytest.mark.parametrize("scratch_bytes", [0, 1 << 26])
@pytest.mark.parametrize("offsets", [[-9, -1, 0, 1, 9], list(range(-40, 40, 3))])
@pytest.mark.parametrize("copies", [(1, 1), (3, 1), (1, 3), (1, 600)])
def test_rows_that_repeat(offsets, copies, scratch_bytes, monkeypatch):
    monkeypatch.setattr(spgemm, "MOST_KEPT_BYTES", scratch_bytes)
    a, b = repeating(offsets, copies[0]), repeating(offsets[1:], copies[1])
    assert_close(guarded_call(cpu.spgemm, *parts(a), *parts(b), 600), parts((a @ b).sorted_indices()))
    assert_close(guarded_call(cpu.merge_add, *parts(a), *parts(b), 600), parts((a + b).sorted_indices()))
    for intersect in (False, True):
        agreed("merge", *parts(a)[:2], *parts(b)[:2], 600, intersect)


def test_spgemm_orders_columns_across_every_level_of_its_bitmap():
    a, b = with_row_lengths([40] * 50, 100, 0), with_row_lengths([30] * 100, 3_000_000, 1)
    assert_close(agreed("spgemm", *parts(a), *parts(b), b.shape[1]), parts((a @ b).sorted_indices()))


def test_masked_product_searches_long_rows_and_ignores_unmatched_nan():
    a, b = with_row_lengths([2, 3000, 0, 9], 5000, 0), with_row_lengths([4000, 3, 0], 5000, 1)
    b.data[~np.isin(b.indices, a.indices)] = np.nan
    ptr, idx, _ = parts(sp.csr_array(np.ones((4, 3))))
    found = agreed("masked_spgemm", ptr, idx, *parts(a), *parts(b), 5000)
    assert_close(found.view(4, 3).numpy(), (a @ b.T).toarray())


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_merges(pair, index_dtype):
    a, b = (parts(matrix, index_dtype=index_dtype) for matrix in (pair[0], pair[1][::-1]))
    columns = pair[0].shape[1]
    for intersect in (False, True):
        agreed("merge", *a[:2], *b[:2], columns, intersect)
        agreed("merge", *a[:2], *parts(pair[1], index_dtype=index_dtype)[:2], columns, intersect)
    expected = (pair[0] + pair[1][::-1]).sorted_indices()
    assert_close(agreed("merge_add", *a, *b, columns), parts(expected, index_dtype=index_dtype))


def test_rows_and_segments(pair):
    (ptr, idx, values), (rows, columns) = parts(pair[0]), pair[0].shape
    row = agreed("expand_rows", ptr, len(idx))
    assert_close(agreed("compress_rows", row, rows, torch.int32), ptr)
    assert_close(agreed("segment_reduce", values, ptr, "sum").numpy(), pair[0].sum(1))
    assert_close(agreed("scatter_sum", values, idx, columns).numpy(), pair[0].sum(0))
    agreed("scatter_sum", values, idx - 1, columns)
    order = torch.randperm(len(idx), dtype=torch.int32)
    assert_close(agreed("scatter", agreed("gather", values, order), order, len(idx)), values)
    agreed("scatter", agreed("gather", values, order - 1, float("nan")), order - 1, len(idx))


@pytest.mark.parametrize("entries", [0, 1, 30, 5000, 200_000])
@pytest.mark.parametrize("shape", [(3,), (40, 50), (10**9, 10**9), (7, 2**40, 1000)])
@pytest.mark.parametrize("clustered", [False, True])
def test_coalescing(entries, shape, clustered):
    coords = torch.stack([torch.randint(min(size, 300) if clustered else size, (entries,)) for size in shape])
    coords[:, :1] = torch.tensor(shape)[:, None] - 1
    keys, _ = agreed("sort_keys", agreed("linearize", coords, shape))
    assert agreed("sort_keys", keys)[1] is None
    found = agreed("unravel", agreed("unique_keys", keys)[0], shape, torch.int64)
    assert_close(found.numpy(), np.unique(coords.numpy(), axis=1))
    assert torch.equal(agreed("coalesce", coords, shape, torch.int64)[0], found)
    assert agreed("coalesce", found, shape, torch.int64)[1:] == (None, None)
    if entries:
        values = torch.randn(entries)
        assert torch.equal(agreed("assemble", coords, values, shape, torch.int64)[0], found)
        for outside in (-1, shape[-1]):
            coords[-1, -1] = outside
            assert agreed("assemble", coords, values, shape, torch.int64) is None


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.uint16, torch.int64, torch.bfloat16, torch.float64, torch.complex128]
)
def test_other_dtypes(dtype):
    matrix = with_row_lengths([3, 0, 5, 7, 1, 2, 6], 7, 0)
    ptr, idx, values = parts(matrix, dtype)
    dense = small_integers(7, 5, dtype=dtype)
    agreed("spmm", ptr, idx, values, None, dense)
    agreed("spmm", ptr, idx, values.conj(), None, dense[:, 0])
    agreed("sddmm", ptr, idx, dense, dense)
    agreed("spgemm", ptr, idx, values, ptr, idx, values, 7)
    agreed("masked_spgemm", ptr, idx, ptr, idx, values, ptr, idx, values, 7)
    agreed("scatter_sum", values, idx, 7)
    agreed("segment_reduce", values, ptr, "sum")
    agreed("gather", values, idx - 1, 1)


@pytest.mark.parametrize("offsets", [[0], [-70, -1, 0, 1, 70], list(range(-20, 21, 2))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_stencils(offsets, dtype):
    matrix = sp.diags_array([1.0] * len(offsets), offsets=offsets, shape=(9003, 9003)).tolil()
    matrix[100], matrix[4000, :3000] = 0, 1
    matrix[[200, 201]] = matrix[[201, 200]]
    ptr, idx, _ = parts(matrix := matrix.tocsr())
    found = analyse_for_spmv(ptr, idx, True)
    assert found.runs[[92, 93, 100, 101, 200, 4000]].tolist() == [8, 0, 0, 99, 0, 0]
    assert found.depth == (len(offsets) if len(offsets) < 10 else None)
    values, x = small_integers(len(idx), dtype=dtype), small_integers(9003, dtype=dtype)
    agreed_when_analysed("spmm", ptr, idx, None, 9003, values, x)


def test_runs_of_every_kind_and_length():
    """Each length of row comes as a stencil, and then in groups of one to seven rows with the same columns."""
    rng, rows = np.random.default_rng(0), []
    for length in [*range(1, 26), 64, 2048, 2049]:
        rows += list(np.sort(rng.choice(3000, length, replace=False)) + np.arange(rng.integers(7, 140))[:, None])
        rows += [row for count in range(1, 8) for row in [np.sort(rng.choice(3000, length, replace=False))] * count]
    ptr, idx = torch.tensor(np.cumsum([0, *map(len, rows)])).int(), torch.tensor(np.concatenate(rows)).int()
    values, x, found = small_integers(len(idx)), small_integers(3140), analyse_for_spmv(ptr, idx, True)
    values[::997], x[::401] = torch.nan, torch.inf  # These must reach their own rows only.
    assert (found.runs.min(), found.runs.max()) == (-7, 120)
    assert agreed_when_analysed("spmm", ptr, idx, None, 3140, values, x).isfinite().any()


@pytest.mark.parametrize("rows", [17_000, 140_000], ids=["cached", "prefetched"])
def test_short_rows_are_taken_by_length(rows):
    lengths = np.random.default_rng(0).geometric(0.2, rows) - 1
    lengths[[5, 9000, 9001, 16_999]] = 2047, 2048, 30_000, 5000
    ptr, idx, values = parts(with_row_lengths(lengths.tolist(), 40_000, 0))
    found = analyse_for_spmv(ptr, idx, False)
    assert lengths[found.by_length[:256].numpy()].tolist() == sorted(lengths[:256])
    for order in (None, torch.randperm(len(idx)).to(idx.dtype)):
        agreed_when_analysed("spmm", ptr, idx, order, 40_000, values, small_integers(40_000))


def test_one_very_long_row_does_not_drift():
    entries = 18_000_000
    ptr, idx, values = torch.tensor([0, entries]), torch.arange(entries), torch.full((entries,), 0.1)
    for x in (torch.ones(entries), torch.ones(1, 2).expand(entries, 2)):
        assert_close(cpu.spmm(ptr, idx, values, None, x).flatten()[0].item(), entries * 0.1, rtol=1e-4, atol=0)
    assert_close(cpu.scatter_sum(values, idx.zero_(), 1).item(), entries * 0.1, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.complex128])
def test_rows_and_column_slices(pair, dtype):
    matrix = pair[0]
    (count, columns), (ptr, idx, values) = matrix.shape, parts(matrix, dtype or torch.float32)
    rows = torch.randint(max(count, 1), (min(3 * count, 5000),))
    ranges = [(0, columns), (2, 2), (columns // 4, columns // 2), (1, columns - 1)]
    picks = [torch.randperm(columns)[: columns // 2], torch.arange(0, columns, 2), torch.randint(columns, (50,))]
    kept, keep = matrix.copy(), torch.rand(len(idx)) < 0.6
    kept.data[~keep.numpy()] = 0
    kept.eliminate_zeros()
    cases = [
        ("take_rows", (rows,), matrix[rows.numpy()]),
        ("keep_entries", (keep,), kept),
        *(("slice_rows", span, matrix[slice(*span)]) for span in [(0, count), (count // 3, count // 2)]),
        *(("slice_columns", span, matrix[:, slice(*span)]) for span in ranges),
        *(("take_columns", (picked, columns), matrix[:, picked.numpy()].sorted_indices()) for picked in picks),
        *(("take_triangle", (k, True), sp.triu(matrix, k, "csr")) for k in (-count, 0, 2)),
        *(("take_triangle", (k, False), sp.tril(matrix, k, "csr")) for k in (-count, 0, 2, columns)),
    ]
    for kernel, arguments, expected in cases:
        found = agreed(kernel, ptr, idx, values if dtype else None, *arguments)
        assert_close((*found[:2], found[2] if dtype else values[found[2]]), parts(expected, dtype or torch.float32))


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 5), (2, 45)])
def test_gathered_factors(pair, heads, width):
    (ptr, idx, values), entries = parts(pair[0]), pair[0].nnz
    own, shared = small_integers(entries, heads, width), small_integers(500, 1, width)
    factors = [(idx % 500, shared), (None, own), (idx % 7, shared)]
    assert_close(agreed("entry_dots", entries, heads, factors), (shared[idx % 500] * own * shared[idx % 7]).sum(2))
    agreed("entry_sums", ptr, torch.randperm(entries), heads, values[:, None], factors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_products_of_an_analysed_pattern(pair, dtype):
    (ptr, idx, values), (rows, columns) = parts(pair[0], dtype), pair[0].shape
    values = values * (-1) ** torch.arange(len(idx))  # Long rows then fit in float16.
    for shape in [(), (2,), (37,)]:
        agreed_when_analysed("spmm", ptr, idx, None, columns, values, small_integers(columns, *shape, dtype=dtype))
    left, right = small_integers(rows, 11, dtype=dtype), small_integers(columns, 11, dtype=dtype)
    agreed_when_analysed("sddmm", ptr, idx, None, columns, left, right)
    agreed_when_analysed("sum_rows", ptr, idx, None, columns, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_vector_times_long_columns_needs_no_transpose(dtype):
    matrix = with_row_lengths(*SHAPES["ragged"], 1)
    x = small_integers(2000, dtype=dtype)

    def product(ptr, idx, values, x):
        return cpu.analyse(Compressed(ptr, idx, None), 900).transposed_spmm(values, x)(values, x)

    expected = torch.tensor(matrix.T @ x.float().numpy()).to(dtype)
    assert_close(guarded_call(product, *parts(matrix, dtype), x), expected, rtol=0, atol=0)


def test_lookups(pair):
    matrix = pair[0]
    (ptr, idx, values), columns = parts(matrix), matrix.shape[1]
    stored = torch.tensor(np.stack(matrix.tocoo().coords)).long()
    i, j = torch.cat([stored, torch.stack([stored[0], (stored[1] + 1) % columns])], 1)
    found = agreed("find_entries", ptr, idx, values, 0.0, i - matrix.shape[0], j.int(), columns)
    assert found.tolist() == (matrix[i.tolist(), j.tolist()].tolist() if len(i) else [])
    agreed("find_entries", ptr, idx, None, -1, i, j, columns)
    for outside in [(matrix.shape[0], 0), (-matrix.shape[0] - 1, 0), (0, columns), (0, -(2**63))]:
        assert agreed("find_entries", ptr, idx, values, 0.0, *torch.tensor(outside)[:, None], columns) is None
    for offset in (-2, 0, 3):
        expected = matrix.diagonal(offset)
        assert agreed("find_diagonal", ptr, idx, values, 0.0, offset, len(expected)).tolist() == list(expected)
        agreed("find_diagonal", ptr, idx, None, -1, offset, len(expected))
    values[::3] = 0
    matrix.data[::3] = 0
    assert agreed("count_nonzero", values, ptr).tolist() == matrix.count_nonzero(1).tolist()
    agreed("sum_runs", values, torch.randperm(len(idx)).int(), ptr)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [1, 7, 100_000])
def test_index_checks(count, dtype):
    index = torch.randint(-9, 9, (2, count), dtype=dtype)
    assert agreed("extents", index) == [(min(row), max(row)) for row in index.tolist()]
    assert torch.equal(agreed("checked_index", index, 9), index % 9)
    for outside in (9, -10, torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        index[-1, -1] = outside
        assert agreed("checked_index", index, 9) is None


@pytest.mark.parametrize(
    ("ptr", "idx", "is_sorted"),
    [
        ([0, 2, 2, 3], [1, 4, 0], True),
        ([0, 0, 3], [0, 1, 4], True),
        ([0], [1], None),
        ([1, 2, 3], [1, 4, 0], None),
        ([0, 2, 2], [1, 4, 0], None),
        ([0, 2, 1, 3], [0, 1, 2], None),
        ([0, 2**40, 3], [0, 1, 2], None),
        ([0, -(2**40), 3], [0, 1, 2], None),
        ([0, 2, 3], [1, 1, 0], False),
        ([0, 2, 3], [4, 1, 0], False),
        ([0, 2, 3], [1, 5, 0], None),
        ([0, 2, 3], [5, 1, 0], None),
        ([0, 2, 3], [1, 2, -1], None),
        ([0, 2, 3], [1, 2, 2**32], None),
    ],
)
def test_checked_lines(ptr, idx, is_sorted):
    found = agreed("checked_lines", torch.tensor(ptr), torch.tensor(idx), 5, torch.int32)
    assert (found and [found[0].tolist(), found[1].tolist(), found[2]]) == (
        None if is_sorted is None else [ptr, idx, is_sorted]
    )


@pytest.mark.parametrize("fill", [0.0, 2.0, -torch.inf, torch.nan])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [0, 1, 5, 50])
def test_top_of_rows(k, largest, fill):
    matrix = with_row_lengths([0, 50, 3, 49, 20] * 300, 50, 0)
    ptr, idx, values = parts(matrix)
    values[::11] = torch.nan
    entries, _ = agreed("top_of_rows", ptr, idx, values, torch.tensor([fill]), 50, k, largest)
    full = torch.full(matrix.shape, fill).index_put_(tuple(map(torch.tensor, matrix.tocoo().coords)), values)
    found = PORTABLE.gather(values, entries.flatten(), fill).view_as(entries)
    assert_close(found, full.topk(k, largest=largest).values, equal_nan=True)


def test_sorting_rows(pair):
    ptr, idx, _ = parts(pair[0][:, ::-1].sorted_indices())
    shuffled = pair[0].shape[1] - 1 - idx

    def sort(backend, ptr, idx):
        return backend.sort_rows(ptr, idx, pair[0].shape[1]), idx

    found = guarded_call(sort, cpu, ptr, shuffled)
    assert_close(found, sort(PORTABLE, ptr, shuffled.clone()))
    assert_close(found[1], parts(pair[0])[1])


@pytest.mark.parametrize("swap", [False, True])
def test_kronecker(pair, swap):
    a, b = (pair[0], with_row_lengths([2, 0, 1], 3, 0))[:: -1 if swap else 1]
    ptr, idx, source = agreed("kronecker", *parts(a)[:2], *parts(b)[:2], b.shape[1])
    values = torch.outer(parts(a)[2], parts(b)[2]).flatten()[source]
    assert_close((ptr, idx, values), parts(sp.kron(a.tocoo(), b.tocoo(), "coo").tocsr().sorted_indices()))


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", SHAPES)
def test_extremes_of_runs(shape, dtype, reduce):
    ptr = torch.tensor([0, *SHAPES[shape][0]]).cumsum(0).int()
    values = (torch.randn(int(ptr[-1])) * 20).to(dtype)
    agreed("segment_reduce", values, ptr, reduce)
    if dtype.is_floating_point:
        values[::53], values[1::47], values[2::41] = torch.nan, torch.inf, -torch.inf
        agreed("segment_reduce", values, ptr, reduce)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.complex128])
def test_densify(dtype):
    matrix = with_row_lengths(*SHAPES["ragged"], 1)
    assert torch.equal(agreed("densify", *parts(matrix, dtype), 900) != 0, torch.tensor(matrix.toarray() != 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_stacking_rows(pair, dtype):
    found = agreed("stack_rows", [parts(matrix)[:2] for matrix in pair], [0, pair[0].shape[1]], dtype)
    assert_close(found, parts(sp.block_diag(pair, "csr"), index_dtype=dtype)[:2])


def test_coins_are_splitmix64s():
    # The low words of its first outputs from the seed 0.
    words = [0x7B1DCDAF, 0xA1B965F4, 0x8009454F]
    for place, word in enumerate(words):
        assert [agreed("throw_coins", 0, 3, threshold)[place] for threshold in (word, word + 1)] == [1, 0]
    coins = agreed("throw_coins", 2**63 - 2, 200_000, 2**30)
    assert_close(
        torch.stack([coins.mean(), (coins[1:] * coins[:-1]).mean()]), torch.tensor([3 / 4, 9 / 16]), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("width", [(), (5,)])
def test_products_under_a_semiring(pair, width):
    (ptr, idx, values), dense, ring = parts(pair[0]), small_integers(pair[0].shape[1], *width), SEMIRINGS["min_plus"]
    found = guarded_call(cpu.spmm, ptr, idx, values, None, dense, ring)
    assert_close(found[ptr.diff() > 0], PORTABLE.spmm(ptr, idx, values, None, dense, ring)[ptr.diff() > 0])


@pytest.mark.parametrize("topk", [1, 7, 150])
def test_the_largest_entries_of_a_product(pair, topk):
    agreed("spgemm", *parts(pair[0]), *parts(pair[1].T.tocsr()), pair[1].shape[0], None, topk)


def test_a_read_past_the_end_is_caught():
    code = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        from guard_pages import guarded
        from sparsum._kernels.cpu import CpuBackend
        from sparsum._kernels.cpu.runtime.variants import compiling_everything
        with compiling_everything():
            CpuBackend().gather(guarded(torch.ones(5), at_end=True), torch.tensor([5]), 0)
    """
    process = start_python(code)
    process.communicate()
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)
