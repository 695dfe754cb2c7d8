"""The alias that PyTorch Geometric takes for an adjacency matrix. It goes by `layout`, so nothing is imported."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.convert import CASTS, to_format
from sparsum._tensor import SparseTensor, eager_only, method
from sparsum._tensor.dispatch import attribute
from sparsum._tensor.fill import require_zero_fill
from sparsum._tensor.mutation import as_view

# What PyG's `Data` and its users do to a graph on its way to a layer. Anything else gives a plain SparseTensor.
_KEEP_THE_LAYOUT = {
    getattr(Tensor, name)
    for name in (*CASTS, "to", "cpu", "cuda", "pin_memory", "contiguous", "clone", "detach", "t", "__deepcopy__")
} | {*attribute("T", "numpy_T")}


class PygMatrix(SparseTensor):
    """A CSR SparseTensor that reports torch's CSR layout."""

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_csr

    @classmethod
    @eager_only
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func not in _KEEP_THE_LAYOUT or type(args[0]) is not PygMatrix or type(result) is not SparseTensor:
            return result
        return _relabelled(result)


def _relabelled(fresh: SparseTensor) -> SparseTensor:
    """PyG's layers refuse CSC, and convert COO on every call."""
    matrix = fresh if fresh.format == "csr" else as_view(to_format(fresh, "csr"))
    matrix.__class__ = PygMatrix
    return matrix


@method
def to_pyg(tensor: SparseTensor) -> SparseTensor:
    if tensor.dim() != 2:
        raise ValueError(f"to_pyg needs a matrix of targets by sources, but the shape is {tuple(tensor.shape)}")
    require_zero_fill("to_pyg", tensor)
    if type(tensor) is PygMatrix:
        return tensor
    # Transposing twice makes a new object that shares everything and, unlike `detach`, passes gradients on.
    return _relabelled(tensor.T.T if tensor.format == "csr" else tensor)
