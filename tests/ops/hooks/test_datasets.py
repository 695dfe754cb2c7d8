"""A TensorDataset of sparse tensors under DataLoader, against one of dense tensors."""

import pytest
import torch
from oracle import assert_equals_dense, dense, sparse
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import sparsum as ss
from sparsum._ops.hooks import datasets


def sorted_in_place(samples):
    samples.sort(key=lambda sample: float(sample[1]))
    return default_collate(samples)


class Doubled(TensorDataset):
    def __getitem__(self, row):
        return tuple(2 * x for x in super().__getitem__(row))


LOADERS = {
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


def test_a_batch_is_gathered_at_once(monkeypatch):
    cut, sample = [], datasets._Samples._sample
    monkeypatch.setattr(datasets._Samples, "_sample", lambda self, row: cut.append(row) or sample(self, row))
    ((rows,),) = DataLoader(TensorDataset(ss.eye(50)), batch_size=50)
    assert rows.nnz == 50
    assert cut == [0]


def test_dense_datasets_are_left_alone():
    assert not hasattr(TensorDataset(dense(3)), "__getitems__")
