import collections
import itertools
import math

import pytest
import torch
from oracle import (
    DTYPES,
    FORMATS,
    HUGE,
    assert_canonical,
    assert_equals_dense,
    check_stays_sparse,
    dense,
    generator,
    gradcheck,
    huge,
    sparse,
)

import sparsum as ss
from sparsum import _kernels

SHAPES = [(), (9,), (0, 3), (3, 0), (6, 7), (4, 5, 6)]
SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-40, -1e-40]
CHOICES = {
    "mask": lambda A: A.keep(A > 0.7),
    "topk": lambda A: A.keep_topk(2),
    "topk of columns": lambda A: A.keep_topk(2, 0, largest=False),
    "random": lambda A: A.keep_random(2, generator=generator(0)),
    "weighted": lambda A: A.abs().keep_random(2, 0, weighted=True, generator=generator(0)),
}


def entries(A):
    positions = A.indices().T.tolist()
    return dict(zip(map(tuple, positions), A.values().tolist(), strict=True))


def lines(A, dim):
    found = collections.defaultdict(list)
    for position in sorted(entries(A)):
        found[tuple(x for d, x in enumerate(position) if d != dim % A.dim())].append(position)
    return found


def assert_keeps(found, A, positions):
    assert_canonical(found)
    assert (found.shape, found.format, found.dtype, found.fill_value) == (A.shape, A.format, A.dtype, A.fill_value)
    values = entries(A)
    assert repr(sorted(entries(found).items())) == repr([(x, values[x]) for x in sorted(positions)])


def assert_keeps_the_best(A, k, dim, largest):
    """Python's sort is stable, in reverse too."""
    ranks = {x: (True, 0) if value != value else (False, value) for x, value in entries(A).items()}
    best = [x for line in lines(A, dim).values() for x in sorted(line, key=ranks.get, reverse=largest)[:k]]
    assert_keeps(A.keep_topk(k, dim, largest=largest), A, best)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_keep_reads_any_mask_that_broadcasts(shape, format, backend):
    A = sparse(*shape, format=format, density=0.7, fill=2)
    for sizes in {s[lead:] for s in itertools.product(*[(1, n) for n in shape]) for lead in range(len(shape) + 1)}:
        mask = torch.rand(sizes) < 0.6
        expected = [x for x in entries(A) if mask.expand(shape)[x]]
        for given in (mask, mask.expand(shape), mask.cpu().numpy(), ss.asarray(mask), ~ss.asarray(~mask)):
            assert_keeps(A.keep(given), A, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_rank_and_dimension(shape, format, backend):
    A = sparse(*shape, format=format, dtype=torch.float32, density=0.8, fill=5)
    for dim, k in itertools.product(range(-1, len(shape)), (0, 1, 3, 2**70)):
        assert_keeps_the_best(A, k, dim, largest=True)
        assert_keeps_the_best(A, k, dim, largest=False)
        drawn = A.keep_random(k, dim)
        assert_keeps(drawn, A, entries(drawn))
        counts = {at: min(k, len(line)) for at, line in lines(A, dim).items() if k}
        assert {at: len(line) for at, line in lines(drawn, dim).items()} == counts


@pytest.mark.parametrize("dtype", [x for x in DTYPES if not x.is_complex] + [torch.uint32, torch.uint64], ids=str)
def test_ties_nan_and_extremes(dtype, backend):
    if dtype.is_floating_point:
        pool = SPECIAL
    else:
        pool = [False, True] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 2]
    A = sparse(4, 150, format="csr", density=0.9)
    A = A.with_values(torch.tensor([pool[i] for i in torch.randint(len(pool), (A.nnz,)).tolist()], dtype=dtype))
    for k, largest in itertools.product((1, 20, 70, 120), (True, False)):
        assert_keeps_the_best(A, k, 1, largest)


@pytest.mark.parametrize("order", ["shuffled", "rising", "falling"])
@pytest.mark.parametrize("k", [1, 10, 900, 25_000])
def test_long_rows_on_threads(order, k):
    lengths = [30_000, 0, 1, 1000, *range(120), 0]
    values = dense(sum(lengths))
    values = values if order == "shuffled" else values.sort(descending=order == "falling").values
    ptr, idx = torch.tensor([0, *lengths]).cumsum(0), torch.cat([torch.arange(n) for n in lengths])
    best = [row[row.topk(min(k, len(row))).indices.sort().values] for row in values.split(lengths)]
    assert torch.equal(ss.csr_tensor(ptr, idx, values).keep_topk(k).values(), torch.cat(best))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("entries_count", [2, 300])
def test_lines_that_are_mostly_empty(dim, entries_count, format, backend):
    A = huge(format=format, entries=entries_count).detach().round()
    assert_keeps_the_best(A, 2, dim, largest=True)
    assert_keeps_the_best(huge(10**9, 10**9, entries=entries_count).detach(), 1, dim, largest=False)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_seed_gives_the_same_entries_in_every_format_and_back_end(weighted, monkeypatch):
    A, found = sparse(40, 50).abs(), []
    for name, format in itertools.product((_kernels.forced, "portable"), FORMATS):
        monkeypatch.setattr(_kernels, "forced", name)
        B = ss.asarray(A, format=format)
        torch.manual_seed(3)
        found.append([entries(B.keep_random(3, weighted=weighted, generator=g)) for g in (None, None, generator(4))])
    assert all(each == found[0] for each in found)
    assert found[0][0] != found[0][1]


@pytest.mark.parametrize("scale", [None, 1, 1e-320, 1e307])
def test_draws_have_the_distribution_of_one_after_another(scale):
    rows, weights = 20_000, [1.0, 2.0, 0.0, 3.0, 6.0]
    A = ss.asarray(torch.ones(rows, 5)).with_values(torch.tensor(weights * rows, dtype=torch.float64) * (scale or 1))
    pairs = A.keep_random(2, weighted=scale is not None).col_indices().view(rows, 2).tolist()
    counts, p = collections.Counter(map(tuple, pairs)), [w / sum(weights) if scale else 1 / 5 for w in weights]
    for i, j in itertools.combinations(range(5), 2):
        chance = p[i] * p[j] * (1 / (1 - p[i]) + 1 / (1 - p[j]))
        assert abs(counts[i, j] - rows * chance) <= 4.5 * math.sqrt(rows * chance)


def test_a_weight_of_zero_is_never_drawn():
    assert ss.eye(3).with_values(torch.tensor([1, 0, 2])).keep_random(5, weighted=True).values().tolist() == [1, 2]


@pytest.mark.parametrize("name", CHOICES)
def test_derivatives(name, format, backend):
    A, choose = sparse(5, 6, format=format, density=0.8), CHOICES[name]
    gradcheck(choose, A)
    values = A.values().clone().requires_grad_()

    def loss(v):
        return choose(A.with_values(v)).square().sum()

    assert_equals_dense(torch.func.grad(loss)(A.values()), torch.autograd.grad(loss(values), values)[0])


@pytest.mark.parametrize("name", CHOICES)
def test_it_stays_sparse(name, format):
    check_stays_sparse(CHOICES[name], huge(format=format))


def test_a_dense_mask_is_not_expanded():
    A, rows = huge().detach(), torch.rand(HUGE, 1) < 0.5
    for mask in (rows, rows.expand(HUGE, HUGE)):
        assert torch.equal(A.keep(mask).values(), A.values()[rows[A.indices()[0], 0]])


def test_a_result_is_a_copy_even_if_it_keeps_everything(format):
    A = sparse(4, 4, format=format)
    before = A.to_dense()
    for kept in (A.keep(True), A.keep_topk(4), A.keep_random(4)):
        kept.mul_(2)
        assert_equals_dense([A, kept], [before, 2 * before])


def test_a_dropped_entry_is_gone_from_softmax_and_means():
    A = ss.asarray([[1.0, 2, 2, -5]]).keep_topk(2)
    assert torch.sparse.softmax(A, 1).tolist() == [[0, 0.5, 0.5, 0]]
    assert torch.sparse.mm(A, torch.ones(4, 1), "mean").tolist() == [[2]]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda A: A.keep(A), TypeError, "bool mask"),
        (lambda A: A.keep(torch.ones(2, 3, 4) > 0), RuntimeError, "does not broadcast"),
        (lambda A: A.keep(A.values() > 0), RuntimeError, "with_values"),
        (lambda A: A.keep_topk(-1), ValueError, "negative, but is -1"),
        (lambda A: A.keep_random(-1), ValueError, "negative, but is -1"),
        (lambda A: A.keep_random(0.5), TypeError, "integer, not 0.5"),
        (lambda A: A.keep_topk(1, 2), IndexError, "out of range"),
        (lambda A: A.keep_random(1, generator=0), TypeError, "torch.Generator"),
        (lambda A: (A * 1j).keep_topk(1), TypeError, "complex"),
        (lambda A: (A * 1j).keep_random(1, weighted=True), TypeError, "complex"),
        (lambda A: (A + 1).keep_random(1, weighted=True), ValueError, "fill_value of 0"),
        (
            lambda A: (A * torch.tensor([1, -2.0, 1])[:, None]).keep_random(1, weighted=True),
            ValueError,
            r"\(1, 1\) is -2",
        ),
        (lambda A: (A * torch.tensor([1, 1, math.nan])[:, None]).keep_random(1, weighted=True), ValueError, "is nan"),
        (lambda A: (A * torch.tensor([1, 1, math.inf])[:, None]).keep_random(1, weighted=True), ValueError, "is inf"),
        (
            lambda A: torch.vmap(lambda v: A.with_values(v).keep_topk(1).sum())(torch.ones(2, 3)),
            NotImplementedError,
            "vmap cannot vary",
        ),
    ],
)
def test_bad_input_raises_with_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(ss.eye(3, 4))
