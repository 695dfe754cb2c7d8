"""A TensorDataset of sparse tensors under DataLoader, against one of dense tensors."""

import pytest
import torch
from oracle import assert_equals_dense, dense, sparse
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import sparsum as ss
from sparsum._torch import collators


def sorted_in_place(samples):
    samples.sort(key=lambda sample: float(sample[1]))
    return default_collate(samples)


class Doubled(TensorDataset):
    def __getitem__(self, row):
        return tuple(2 * x for x in super().__getitem__(row))


class Wrapper:
    """It changes the samples, and leaves all else to the dataset inside."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return tuple(2 * x for x in self.inner[row])


class Backwards(TensorDataset):
    def __getitems__(self, rows):
        return [self[row] for row in reversed(rows)]


LOADERS = {
    "wrapped": lambda *xs: DataLoader(Wrapper(TensorDataset(*xs)), batch_size=3),
    "own batches": lambda *xs: DataLoader(Backwards(*xs), batch_size=3),
    "nested subsets": lambda *xs: DataLoader(Subset(Subset(TensorDataset(*xs), [5, 1, 2]), [2, 0]), batch_size=2),
    "iterators": lambda *xs: DataLoader(TensorDataset(*xs), batch_sampler=[iter([4, 1]), iter(torch.tensor([2]))]),
    "plain": lambda *xs: DataLoader(TensorDataset(*xs), batch_size=3),
    "sampled": lambda *xs: DataLoader(TensorDataset(*xs), batch_sampler=[[6, 0, 0, -1], [2]]),
    "tensor indices": lambda *xs: DataLoader(TensorDataset(*xs), batch_sampler=[torch.tensor([4, 1])]),
    "subset": lambda *xs: DataLoader(Subset(TensorDataset(*xs), [5, 1, 2]), batch_size=2),
    "own collate": lambda *xs: DataLoader(TensorDataset(*xs), batch_size=4, collate_fn=sorted_in_place),
    "own samples": lambda *xs: DataLoader(Doubled(*xs), batch_size=4),
    "some samples": lambda *xs: DataLoader(TensorDataset(*xs), 4, collate_fn=lambda b: default_collate(b[1:])),
}


@pytest.mark.parametrize("shape", [(7,), (7, 5), (7, 2, 3)], ids=str)
@pytest.mark.parametrize("name", LOADERS)
def test_batches_equal_dense_ones(name, shape, format):
    X, y = sparse(*shape, format=format, fill=2), dense(7)
    found = list(LOADERS[name](X, y))
    assert_equals_dense(found, list(LOADERS[name](X.to_dense(), y)))
    assert {getattr(rows, "format", None) for rows, _ in found} == {"coo" if len(shape) > 1 else None}


@pytest.mark.parametrize("outer", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(50))])
def test_a_batch_is_gathered_at_once(outer, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, row: pytest.fail("a row was cut out"))
    ((rows,),) = DataLoader(outer(TensorDataset(ss.eye(50))), batch_size=50)
    assert rows.nnz == 50


def test_a_collate_fn_gets_a_list_of_tuples():
    (batch,) = DataLoader(TensorDataset(ss.eye(2)), batch_size=2, collate_fn=lambda samples: samples)
    assert [type(batch), *map(type, batch)] == [list, tuple, tuple]


def test_a_dataset_may_be_given_its_own_batch_getter():
    dataset = TensorDataset(dense(3))
    dataset.__getitems__ = lambda rows: [-row for row in rows]
    assert next(iter(DataLoader(dataset, batch_size=3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize("shape", [(7,), (7, 5), (7, 2, 3)], ids=str)
@pytest.mark.parametrize("outer", [lambda X: X, lambda X: Subset(X, [5, 1, 2, -1])], ids=["whole", "subset"])
def test_a_tensor_is_a_dataset_too(outer, shape, format, monkeypatch):
    X = sparse(*shape, format=format, fill=2)
    expected = list(DataLoader(outer(X.to_dense()), batch_size=3))
    monkeypatch.setitem(collators, ss.SparseTensor, lambda *_, **__: pytest.fail("rows were stacked"))
    assert_equals_dense(list(DataLoader(outer(X), batch_size=3)), expected)
