"""A TensorDataset of sparse tensors gathers a batch's rows at once, and not one by one to stack them again."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from sparsum._tensor import SparseTensor
from sparsum._torch import collators


class _Sample(tuple[Tensor, ...]):
    """Its type leads `default_collate` to `_collate`."""


class _Samples(collections.UserList[Any]):
    """A list of samples, which are cut out only when a `collate_fn` of the user's own asks for them."""

    tensors: Sequence[Tensor] = ()
    rows: Sequence[int] = ()

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [self._sample(row) for row in self.rows]

    @property
    def is_cut(self) -> bool:
        return "data" in vars(self)

    def _sample(self, row: int) -> _Sample:
        return _Sample(tensor[row] for tensor in self.tensors)

    def __getitem__(self, i: Any) -> Any:
        return self.data[i] if self.is_cut or i != 0 else self._sample(self.rows[0])

    def __iter__(self) -> Any:
        return iter(self.data)


def _collate(batch: Sequence[_Sample], *, collate_fn_map: Any = None) -> list[Any]:
    if not isinstance(batch, _Samples) or batch.is_cut:
        return [default_collate(column) for column in map(list, zip(*batch, strict=True))]
    index = torch.tensor(batch.rows, device="cpu")
    gathered = [tensor[index] for tensor in batch.tensors]
    # Stacked rows are COO.
    return [part.tocoo() if isinstance(part, SparseTensor) else part for part in gathered]


def _fetch(dataset: TensorDataset, rows: Sequence[Any]) -> Sequence[Any]:
    if set(map(type, rows)) != {int}:
        return [dataset[row] for row in rows]
    samples = _Samples.__new__(_Samples)
    samples.tensors, samples.rows = dataset.tensors, rows
    return samples


def _batch_getter(dataset: TensorDataset) -> Callable[..., Sequence[Any]]:
    """Datasets with no sparse tensor, and subclasses that make their own samples, stay as they are."""
    kinds = set(map(type, dataset.tensors))
    is_ours = SparseTensor in kinds and kinds <= {SparseTensor, Tensor}
    if not (is_ours and type(dataset).__getitem__ is TensorDataset.__getitem__):
        raise AttributeError("__getitems__")
    return functools.partial(_fetch, dataset)


collators[_Sample] = _collate
if not hasattr(TensorDataset, "__getitems__"):
    TensorDataset.__getitems__ = property(_batch_getter)  # type: ignore[attr-defined]
