"""A sparse tensor, or a TensorDataset of them, gathers a batch's rows at once, and not one by one to stack them.

The hook is in the loader, which sees the outermost dataset and the `collate_fn`. A `__getitems__` on TensorDataset
would also be found through a wrapper's `__getattr__`, and so skip the wrapper's own `__getitem__`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from sparsum._tensor import SparseTensor
from sparsum._torch import wrap_fetching


def _innermost(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _sparse_tensors(dataset: Any) -> Sequence[Tensor]:
    """Empty for datasets with no sparse tensor, and for those that make their own samples."""
    if type(dataset) is SparseTensor:
        return [dataset]
    if getattr(type(dataset), "__getitem__", None) is not TensorDataset.__getitem__ or hasattr(dataset, "__getitems__"):
        return ()
    kinds = set(map(type, dataset.tensors))
    return dataset.tensors if SparseTensor in kinds and kinds <= {SparseTensor, Tensor} else ()


def _rows_under(dataset: Any, rows: Sequence[Any]) -> Sequence[Any]:
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
    return rows


def _gathering(fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(fetch)
    def gather(fetcher: Any, batch: Any) -> Any:
        is_stacked = fetcher.auto_collation and fetcher.collate_fn is default_collate
        if not (is_stacked and (tensors := _sparse_tensors(dataset := _innermost(fetcher.dataset)))):
            return fetch(fetcher, batch)
        batch = list(batch)  # A sampler may give an iterator, which can be read once.
        if set(map(type, rows := _rows_under(fetcher.dataset, batch))) != {int}:
            return fetch(fetcher, batch)
        index = torch.tensor(rows, device="cpu")
        # Stacked rows are COO.
        parts = [part.tocoo() if isinstance(part, SparseTensor) else part for part in (x[index] for x in tensors)]
        return parts[0] if type(dataset) is SparseTensor else parts

    return gather


wrap_fetching(_gathering)
