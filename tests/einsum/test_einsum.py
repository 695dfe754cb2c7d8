"""einsum's values and gradients."""

import functools
import itertools
import json
import math
import random

import opt_einsum
import opt_einsum.testing
import pytest
import torch
from oracle import (
    DTYPES,
    HUGE,
    assert_equals_dense,
    check,
    check_stays_sparse,
    dense,
    densified,
    generator,
    gradcheck,
    huge,
    sparse,
)
from places import PUBLIC_DATA
from torch.testing import assert_close

import sparsum as ss


def operands_for(equation, kinds, sizes, dtype=torch.float64):
    """`kinds` has a letter for each operand: d for dense, and o, r or c for COO, CSR or CSC."""
    formats = {"o": "coo", "r": "csr", "c": "csc"}
    shapes = [[sizes[label] for label in term] for term in equation.split("->")[0].split(",")]
    return [
        dense(*shape, dtype=dtype) if kind == "d" else sparse(*shape, format=formats[kind], dtype=dtype)
        for kind, shape in zip(kinds, shapes, strict=True)
    ]


SIZES = dict(zip("abcdhijklr", (2, 3, 4, 5, 2, 4, 5, 4, 3, 19), strict=True))
# Equation, operands, whether the result is sparse, and a kernel that the plan must use, or None for no step.
CASES = [
    ("ij,jr->ir", "rd", False, "SpMM"),
    ("ij,ir->rj", "cd", False, "SpMM"),
    ("ij,j->i", "od", False, "SpMM"),
    ("ij,ir,jr->ij", "cdd", True, "SDDMM"),
    ("ij,ihd,jhd->ijh", "rdd", True, "SDDMM"),
    ("ijh,jhd->ihd", "od", False, "SpMM"),
    ("ijk,jr,kr->ir", "odd", False, "MTTKRP"),
    ("ijkl,jr,kr,lr->ir", "oddd", False, "MTTKRP"),
    ("ijkl,ir,jr,kr,lr->ijkl", "odddd", True, "SDDMM"),
    ("ijk,ia,jb,kc->abc", "oddd", False, "SpMM"),
    ("ijk,k->ij", "od", True, "SpMM"),
    ("ij,k->ijk", "cd", True, "gather"),
    ("ij,jk->ki", "rc", True, "SpGEMM"),
    ("ij,j,jk->ik", "cdo", True, "SpGEMM"),
    ("bij,bjk->bik", "oo", True, "SpGEMM"),
    ("ij,kl->ik", "rr", False, "sum"),
    ("ij,ji->j", "rr", False, "merge"),
    ("ij,jk,ki->", "rco", False, "masked"),
    ("bij,bjk,bik->ik", "ooo", True, "masked"),
    ("ij,jr,rl->il", "rdd", False, "GEMM"),
    ("iki->k", "o", False, "sum"),
    ("ij->ji", "r", True, None),
    ("bij,bjk,bk->bi", "ddd", False, "tiles"),
]


@pytest.mark.parametrize(("equation", "kinds", "is_sparse", "kernel"), CASES, ids=[case[0] for case in CASES])
def test_each_kernel(backend, equation, kinds, is_sparse, kernel):
    operands = operands_for(equation, kinds, SIZES)
    fused = [tuple(range(len(kinds)))] if kernel in ("MTTKRP", "SDDMM", "masked") else "auto"
    plan = ss.einsum_plan(equation, *operands, optimize=fused)
    steps = str(plan).partition("copy\n")[2]
    assert kernel in steps if kernel else (steps, plan.flops) == ("", 0)
    assert_equals_dense(plan(*operands), torch.einsum(equation, *map(densified, operands)))
    result = check(lambda *xs: torch.einsum(equation, *xs), *operands, is_sparse=is_sparse)
    if is_sparse and result.dim() == 2 and operands[0].dim() == 2:
        assert result.format == operands[0].format
    gradcheck(plan, *operands)
    gradcheck(plan, *operands_for(equation, kinds, SIZES, torch.complex128))


def random_case(seed):
    rng = random.Random(seed)
    sizes = {label: rng.choice([1, 2, 3, 3, 4, 5, 9, 0 if seed % 10 == 0 else 2]) for label in "abcdef"}
    pick = rng.choices if seed % 4 == 0 else rng.sample
    terms = ["".join(pick("abcdef", k=rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))) for _ in range(rng.randint(1, 5))]
    present = sorted(set("".join(terms)))
    output = "".join(rng.sample(present, rng.randint(0, min(4, len(present)))))
    operands = []
    for term in terms:
        own = {label: 1 if rng.random() < 0.07 else size for label, size in sizes.items()}
        operands += operands_for(term, rng.choice("dddorc"), own)
    return f"{','.join(terms)}->{output}", operands


def gradients(contract, operands):
    leaves = [x.detach().clone().requires_grad_() for x in operands]
    result = contract(*leaves).to_dense()
    weights = torch.randn(result.shape, dtype=result.dtype, generator=generator(1))
    return torch.autograd.grad(result, leaves, weights, materialize_grads=True)


@pytest.mark.parametrize("batch", range(10))
def test_random_equations(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        equation, operands = random_case(seed)
        expected = gradients(functools.partial(torch.einsum, equation), map(densified, operands))
        kinds = set()
        for optimize in ("auto", [tuple(range(len(operands)))], "greedy"):
            contract = functools.partial(ss.einsum, equation, optimize=optimize)
            found = contract(*operands)
            assert_equals_dense(found, torch.einsum(equation, *map(densified, operands)))
            for operand, gradient, whole in zip(operands, gradients(contract, operands), expected, strict=True):
                assert type(gradient) is type(operand), equation
                if isinstance(operand, ss.SparseTensor):
                    assert gradient.format == operand.format, equation
                    assert gradient.indices().equal(operand.indices()), equation
                assert_equals_dense(gradient, whole * (densified(operand) != 0))
            kinds.add(type(found))
        assert len(kinds) == 1, equation


@pytest.mark.parametrize("seed", range(60))
def test_dense_pairs_in_every_layout(seed):
    rng = random.Random(seed)
    sizes = {label: rng.choice([1, 2, 3, 5, 17, 40]) for label in "abcde"} | {"f": rng.choice([2, 70, 300])}
    roles = {label: rng.choice([(0, 1), (0, 2), (1, 2), (0, 1, 2)]) for label in rng.sample("abcdef", 4)}
    a, b, out = ("".join(x for x in rng.sample(list(roles), 4) if side in roles[x]) for side in range(3))
    equation = f"{a},{b}->{out}"
    operands = [x.requires_grad_() for x in operands_for(equation, "dd", sizes)]
    found, expected = ss.einsum(equation, *operands), torch.einsum(equation, *operands)
    assert_close(found, expected)
    weights = torch.randn_like(expected)
    assert_close(torch.autograd.grad(found, operands, weights), torch.autograd.grad(expected, operands, weights))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(backend, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    for equation, kinds in [
        ("ijk,ja,ka->ia", "odd"),
        ("ij,iha,jha->ijh", "rdd"),
        ("ab,bh,ha->", "rrr"),
        ("ab,bh->ah", "dd"),
    ]:
        operands = operands_for(equation, kinds, dict.fromkeys("ijkabh", 2), dtype)
        expected = torch.einsum(equation, *(x.to_dense().to(wide) for x in operands))
        assert_equals_dense(
            ss.einsum(equation, *operands),
            expected.to(dtype if wide == dtype else torch.complex128 if dtype.is_complex else torch.int64).to(dtype),
        )


LANGUAGE = {
    "implicit output": lambda f, A, T: f("jB,aj", A, T[0]),
    "spaces": lambda f, A, T: f(" i j , b k i -> k j ", A, T),
    "ellipsis": lambda f, A, T: f("...i,i...->...", T, A[:, 0]),
    "implicit ellipsis": lambda f, A, T: f("...ki,ij", T, A),
    "summed ellipsis": lambda f, A, T: f("...i,ij->j", T, A),
    "trace": lambda f, A, T: f("ii", A[:, :4]),
    "broadcast": lambda f, A, T: f("ij,bki->bij", A[:1], T),
    "sublists": lambda f, A, T: f(A, [0, 27], T, [..., 0], [27, ...]),
    "implicit sublists": lambda f, A, T: f(A, [30, 1], T, [40, 2, 30]),
    "a list of operands": lambda f, A, T: f("ij,bki->bj", [A, T]),
}


@pytest.mark.parametrize("name", LANGUAGE)
@pytest.mark.parametrize("function", [ss.einsum, torch.einsum])
def test_language(format, name, function):
    A, T = sparse(4, 5, format=format), dense(2, 3, 4)
    assert_equals_dense(LANGUAGE[name](function, A, T), LANGUAGE[name](torch.einsum, A.to_dense(), T))


@pytest.mark.host
def test_foreign_operands_and_unicode_labels():
    A, X = sparse(4, 4, format="csr"), dense(4, 2)
    found = ss.einsum("αβ,βγ,γ道,道😀->α😀", A.to_scipy(), A.to_native(), A, X.numpy())  # noqa: RUF001
    assert_close(found, A.to_dense().matrix_power(3) @ X)


def test_a_chain_of_hundreds_of_operands():
    labels, A = [opt_einsum.get_symbol(i) for i in range(201)], ss.asarray(torch.eye(50).roll(1, 0))
    equation = ",".join(a + b for a, b in itertools.pairwise(labels)) + f",{labels[-1]}->{labels[0]}"
    x = torch.rand(50)
    assert_close(ss.einsum(equation, *[A] * 200, x), x.roll(200))


def test_tensordot_and_opt_einsum(format):
    A, T, X = sparse(4, 5, format=format), sparse(5, 4, 3), dense(3, 2)
    for dims in (0, 1, ([0, 1], [1, 0])):
        check(lambda A, T, dims=dims: torch.tensordot(A, T, dims), A, T)
    check(lambda A, T, X: opt_einsum.contract("ij,jkl,lm->mik", A, T, X), A, T, X)
    check(lambda X, T, A: opt_einsum.contract("lm,jkl,kj->mk", X, T, A), X, T, A)
    assert_equals_dense(ss.transpose(T), T.to_dense().permute(2, 1, 0))


def test_an_unstored_zero_annihilates():
    A, X = ss.asarray([[2.0, 0], [0, 0]]), torch.tensor([[1.0, 1], [torch.nan, torch.inf]])
    assert ss.einsum("ij,ik,jk->ij", A, X, X).tolist() == [[4, 0], [0, 0]]


@pytest.mark.parametrize("equation", ["ij,i->", "ij,i->i", "ji,i->", "ij,ik->k"])
def test_an_empty_row_annihilates_though_it_is_summed_first(equation):
    A, x = ss.asarray(torch.tensor([[2.0, 0], [0, 0]])), torch.tensor([3, math.nan])
    x = x[:, None] if "k" in equation else x
    assert_close(ss.einsum(equation, A, x).to_dense(), torch.einsum(equation, A.to_dense(), x.nan_to_num()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool])
@pytest.mark.parametrize("equation", ["ij->ij", "ij->ji", "ii->i"])
def test_a_write_to_what_torch_makes_a_view_is_refused(equation, dtype):
    with pytest.raises(RuntimeError, match="dense torch gives a view"):
        torch.einsum(equation, sparse(3, 3, dtype=dtype)).zero_()


@pytest.mark.parametrize("equation", ["ij->", "ii->", "ij,jk->", "ij,ij->"])
def test_small_integers_widen_where_torch_widens_them(equation):
    operands = [torch.full((2, 2), 100, dtype=torch.int8)] * (equation.count(",") + 1)
    assert_close(ss.einsum(equation, *map(ss.asarray, operands)), torch.einsum(equation, *operands))


@pytest.mark.parametrize("kind", [ss.asarray, torch.clone])
def test_a_long_bool_chain_does_not_wrap_round(kind):
    full = kind(torch.ones(2, 2, dtype=torch.bool))
    assert ss.einsum(*(x for i in range(70) for x in (full, [i, i + 1])), [0, 70]).to_dense().all()


def test_a_list_of_scipy_operands():
    A = sparse(3, 3)
    assert_equals_dense(ss.einsum("ij,jk", [A.to_scipy()] * 2), A.to_dense() @ A.to_dense())


def test_compiling_keeps_the_additions_to_the_language():
    X, S = dense(3, 3), sparse(3, 3).to_scipy()

    def additions(X):
        return ss.einsum("12,23", X, X), ss.einsum("ij,jk", X, X.float()), ss.einsum("ij,jk", S, X)

    assert_close(torch.compile(additions, backend="aot_eager")(X), additions(X))


def test_triangles_of_a_wheel():
    n = 200_000
    rim = torch.arange(1, n)
    edges = torch.cat([torch.stack([rim * 0, rim]), torch.stack([rim, rim.roll(1)])], 1)
    A = ss.coo_tensor(torch.cat([edges, edges.flip(0)], 1), torch.ones(4 * (n - 1), dtype=torch.float64)).tocsr()
    count = ss.einsum("ij,jk,ki->", A.requires_grad_(), A, A)
    count.backward()
    assert (count.item(), A.grad.values().unique().tolist()) == (6 * (n - 1), [3, 6])


def test_attention_stays_sparse(format):
    def attention(A, query, key):
        weights = torch.sparse.softmax(ss.einsum("ij,ihd,jhd->ijh", A, query, key), 1)
        return ss.einsum("ijh,jhd->ihd", weights, key)

    check_stays_sparse(attention, huge(format=format), *(dense(HUGE, 2, 2).requires_grad_() for _ in range(2)))


@pytest.mark.parametrize("equation", ["ijk,kl->ijl", "ijk,jl,kl->i", "ijk,ij->ki", "ijk,kl,jl->ij", "ijk,lm->"])
def test_mostly_empty_dimensions_are_compressed(equation):
    stride, terms = 10**5, equation.split("->")[0].split(",")
    small = [sparse(*[4] * len(term)) for term in terms]
    spread = [
        ss.coo_tensor(x.indices() * stride, x.values(), [4 * stride] * x.dim(), requires_grad=True) for x in small
    ]
    found, expected = ss.einsum(equation, *spread), torch.einsum(equation, *map(densified, small))
    assert_equals_dense(found[(slice(None, None, stride),) * found.dim()], expected)
    check_stays_sparse(lambda *xs: ss.einsum(equation, *xs), *spread)


def test_compiled_and_transformed():
    A, X = sparse(5, 5, format="csr"), dense(5, 3)

    def layer(X):
        return ss.einsum("ij,jk,kl->il", ss.einsum("ij,ik,jk->ij", A, X, X), X, X[:3])

    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(X), layer(X))
    assert_close(torch.func.jacrev(layer)(X), torch.autograd.functional.jacobian(layer, X))


@pytest.mark.parametrize(("tensors", "outputs"), [(30, 2), (100, 0)])
def test_large_networks(tensors, outputs):
    equation, shapes = opt_einsum.testing.rand_equation(tensors, 3, outputs, d_min=1, d_max=3, seed=0)
    operands = [(torch.rand(shape, dtype=torch.float64) + 0.5) / math.prod(shape) ** 0.5 for shape in shapes]
    plan = ss.einsum_plan(equation, *operands)
    assert_close(plan(*operands), opt_einsum.contract(equation, *operands, optimize=plan.path), rtol=1e-9, atol=0)


NETWORKS = sorted((PUBLIC_DATA / "einsum").glob("[cl]*.json"))


@pytest.mark.parametrize("file", NETWORKS, ids=lambda file: file.stem)
def test_public_networks(file):
    found = json.loads(file.read_text())
    if "paths" not in found:
        found["format_string"] = ",".join(map("".join, found["inputs"])) + "->" + "".join(found["output"])
        # At its own sizes this network needs petabytes.
        found["shapes"] = [[1 + found["size_dict"][label] % 2 for label in term] for term in found["inputs"]]
    operands = [(torch.rand(shape, dtype=torch.float64) + 0.5) / math.prod(shape) ** 0.5 for shape in found["shapes"]]
    path = found["paths"]["opt_flops"]["path"] if "paths" in found else "auto"
    plan = ss.einsum_plan(found["format_string"], *operands, optimize=path)
    assert_close(
        plan(*operands), opt_einsum.contract(found["format_string"], *operands, optimize=plan.path), rtol=1e-9, atol=0
    )
