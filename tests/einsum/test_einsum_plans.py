"""Plans: their figures, their cache, their files and their errors."""

import json

import opt_einsum
import pytest
import torch
from oracle import HUGE, dense, finish, huge, sparse, start_python
from places import FIXTURES
from torch.testing import assert_close

import sparsum as ss
from sparsum._einsum import plan as plan_module

FIVE = "k, ...klf,...kmf,lmnf,lmn->...nf", (5,), (5, 3, 4), (20, 5, 9, 4), (3, 9, 12, 4), (3, 9, 12)
SAVED = FIXTURES / "plan_v1.json"


def test_figures_count_as_opt_einsum_does():
    plan = ss.einsum_plan(*FIVE)
    _, info = opt_einsum.contract_path(*FIVE, shapes=True, optimize=plan.path)
    assert (plan.flops, plan.largest_intermediate) == (info.opt_cost, info.largest_intermediate)
    assert plan.flops <= 74_796
    assert "Naive FLOPs:          648,000\n" in str(plan)


def test_a_step_is_one_batched_gemm():
    report = str(ss.einsum_plan("klf,dkmf->lfdm", (5, 3, 4), (20, 5, 9, 4)))
    assert "batched GEMM" in report
    assert "flk,fk(dm)->fl(dm)" in report


def test_plans_follow_entries_not_shapes():
    A, X = huge(format="csr").detach(), torch.ones(1, 1, dtype=torch.float64).expand(HUGE, 8)
    plan = ss.einsum_plan("ij,ik,jk->ij", A, X, X)
    assert plan.path == [(0, 1, 2)]
    assert plan.largest_intermediate <= A.nnz
    assert ss.einsum_plan("ij,jk,k->i", A, A, (HUGE,)).flops < 10 * A.nnz


@pytest.mark.parametrize(
    "optimize", ["dp", [(0, 2), (0, 1)], ["einsum_path", (0, 1, 2)], opt_einsum.RandomGreedy(max_repeats=2)]
)
def test_given_paths_and_optimisers(optimize):
    A, X, Y = sparse(4, 5), dense(5, 3), dense(3, 2)
    assert_close(ss.einsum("ij,jk,kl->il", A, X, Y, optimize=optimize), A @ X @ Y)


def test_one_step_of_a_thousand_operands():
    operands = [x for i in range(1100) for x in ((2, 2), [i, i + 1])]
    assert ss.einsum_plan(*operands, optimize=[tuple(range(1100))]).flops == 1099 * 16


def test_a_failed_save_names_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"plan\.json"):
        ss.einsum_plan("i", (2,)).save(tmp_path / "absent" / "plan.json")


def test_an_intermediate_that_int64_cannot_number_is_named():
    A = ss.coo_tensor([[0], [0]], [1.0], (10**9, 10**9))
    with pytest.raises(ValueError, match=r"step \d \(.*\) makes a sparse intermediate"):
        ss.einsum("ij,ik,il,jk,jl,kl->", *[A] * 6)


def test_a_plan_from_shapes_takes_sparse_operands():
    A, x = sparse(4, 4, format="csc"), dense(4)
    assert_close(ss.einsum_plan("ij,jk,k->i", (4, 4), (4, 4), (4,))(A, A.tocoo(), x), A @ (A @ x))


def test_the_cache_is_used_and_bounded():
    cache = plan_module._cached_program
    for size in range(1, plan_module.MOST_PLANS + 10):
        ss.einsum("i->", dense(size))
    before = cache.cache_info()
    ss.einsum("i->", dense(size, dtype=torch.float32))  # Another dtype misses the guard, and needs the same plan.
    assert (before.currsize, cache.cache_info().hits) == (plan_module.MOST_PLANS, before.hits + 1)


def test_another_process_runs_a_saved_plan_without_searching(tmp_path):
    plan = ss.einsum_plan(*FIVE)
    plan.save(tmp_path / "plan.json")
    code = f"""
import sys
plan = ss.Plan.load("plan.json")
sys.modules["opt_einsum"] = None
print(plan(*map(torch.ones, {FIVE[1:]})).unique().item(), plan.flops)
"""
    assert finish(start_python(code, cwd=tmp_path)).split() == ["135.0", str(plan.flops)]
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_the_first_saved_version_still_opens(tmp_path):
    plan, A = ss.Plan.load(SAVED), sparse(4, 4, format="csc")
    assert plan.path == [(1, 2), (0, 1)]
    assert_close(plan(A, A, torch.ones(4, dtype=torch.float64)), A @ A.sum(1))
    plan.save(tmp_path / "again.json")
    assert str(ss.Plan.load(tmp_path / "again.json")) == str(plan)


DAMAGE = [
    ({"version": 2}, "version 2.*upgrade"),
    ({"version": "1"}, "not a number"),
    ({"format": "other"}, "does not declare"),
    ({"path": [[0, 5]]}, r"step 0 of the path is \(0, 5\)"),
    ({"path": [[0, 1]]}, "leaves 2 operands"),
    ({"path": "__import__('os')"}, "leaves 3 operands"),
    ({"shapes": [[4, 4], [3, 4], [4]]}, "label 'j' has size 3 in operand 1, but size 4 in operand 0"),
    ({"shapes": [[4, -4], [4, 4], [4]]}, "negative"),
    ({"equation": 7}, "not a plan"),
    ({"sparse": [{"entries": 1}, None, None]}, "lacks the field 'degrees'"),
    ({"overlaps": [{"first": 0, "second": 1, "label": "j", "work": -1, "peak": 0}]}, "-1 is not a count"),
]


@pytest.mark.parametrize(("change", "message"), DAMAGE, ids=[case[1] for case in DAMAGE])
def test_a_damaged_plan_is_refused(tmp_path, change, message):
    (file := tmp_path / "plan.json").write_text(json.dumps(json.loads(SAVED.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ss.Plan.load(file)


@pytest.mark.parametrize("text", [b"", b"\xff\x00binary", b"[" * 100_000, SAVED.read_bytes()[:50]], ids=range(4))
def test_other_files_are_refused(tmp_path, text):
    (file := tmp_path / "plan.json").write_bytes(text)
    with pytest.raises(ValueError, match=r"plan\.json' is not a plan"):
        ss.Plan.load(file)


BAD = [
    (lambda A: ss.einsum("ij,jk", A), r"2 operand\(s\), but 1"),
    (lambda A: ss.einsum("ij"), r"1 operand\(s\), but 0"),
    (lambda A: torch.einsum("ij,jk", A, A), "label 'j' has size 2 in operand 1, but size 3 in operand 0"),
    (lambda A: ss.einsum("ii", A), "label 'i' repeats in operand 0 with the sizes 2 and 3"),
    (lambda A: ss.einsum("ijk", A), r"operand 0 has the 3 label\(s\) 'ijk', but 2 dimension"),
    (lambda A: ss.einsum("i.j", A), "'.' is no label"),
    (lambda A: ss.einsum("ij->i->j", A), "the output.*'-' is no label"),
    (lambda A: ss.einsum("ij->k", A), "'k' is in no operand"),
    (lambda A: ss.einsum("ij->ii", A), "'i' repeats"),
    (lambda A: ss.einsum("...,...", A, dense(2)), "under '...' has size 2 in operand 1, but size 3"),
    (lambda A: ss.einsum(A, [0, -1]), "integers from 0"),
    (lambda A: ss.einsum("ij,ij", A, A, optimize="best"), "optimize is 'best'"),
    (lambda A: ss.einsum("ij,ij", A, A, optimize=[(0, 0)]), "distinct operands"),
    (lambda A: ss.einsum("ij", A + 1), "fill_value of 0"),
    (lambda A: ss.einsum_plan("ij", (2, 4))(A), "label 'j' has size 3 in operand 0, but size 4 in the plan"),
    (lambda A: ss.einsum_plan("ij", (2, 3))(A, A), r"for 1 operand\(s\), but got 2"),
    (lambda A: ss.tensordot(A, A, 3), "cannot sum 3"),
    (lambda A: ss.tensordot(A, A, [0, 1, 1]), "a list of them for each operand"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[case[1] for case in BAD])
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(sparse(2, 3))


def test_an_intermediate_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr("sparsum._einsum.execute.contractor", None)
    x = dense(HUGE)
    with pytest.raises(MemoryError, match=r"step 1 \(\w,\w->\w\w\), with 1,000,000,000,000 elements"):
        ss.einsum("i,j,ij->", x, x, huge(), optimize=[(0, 1), (0, 1)])
    star = ss.coo_tensor((torch.arange(HUGE), torch.zeros(HUGE, dtype=torch.int64)), x, (HUGE, HUGE))
    with pytest.raises(MemoryError, match=r"step 1 \(ij,kj->ik\)"):
        ss.einsum("ij,kj,ik->", star, star, star, optimize=[(0, 1), (0, 1)])


def test_numpys_spellings_of_optimize():
    operands = [torch.randn(shape, dtype=torch.float64) for shape in ((9, 9), (9, 9), (9, 9), (9,))]
    best, yes, unset, no = (ss.einsum_plan("ij,jk,kl,l", *operands, optimize=x) for x in ("auto", True, None, False))
    assert yes.path == unset.path == best.path
    assert no.flops == 2 * (2 * 9**3 + 9**2)  # From left to right.
    torch.testing.assert_close(no(*operands), best(*operands))
