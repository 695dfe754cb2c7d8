import pytest
import torch

import sparsum as ss


def entries(A):
    return str(A).splitlines()[1:]


def test_a_small_tensor_shows_its_entries(format):
    A = ss.asarray([[0, 1.5], [-20, 0]], format=format).requires_grad_()
    assert sorted(entries(A)) == ["  (0, 1)  1.5", "  (1, 0)  -20"]
    assert sorted(entries(A.T)) == ["  (0, 1)  -20", "  (1, 0)  1.5"]
    assert f"{A}" == repr(A) == str(A)


@pytest.mark.parametrize(
    ("data", "line"), [([0, 2**60 + 1], f"  (1,)  {2**60 + 1}"), ([1 + 2j], "  (0,)  1-2j"), (True, "  ()  True")]
)
def test_dtypes_and_ranks(data, line):
    assert entries(ss.asarray(torch.tensor(data)).conj()) == [line]


def test_many_or_unreadable_entries_are_left_out():
    assert [len(entries(A)) for A in (ss.eye(32), ss.eye(33), ss.eye(2).to("meta"))] == [32, 0, 0]
    A, shown = ss.eye(2), []
    torch.func.vmap(lambda v: shown.extend(map(entries, (A, A.with_values(v)))) or v)(torch.ones(3, 2))
    assert list(map(len, shown)) == [2, 0]
