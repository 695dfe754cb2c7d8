"""What PyTorch Geometric needs: an adjacency matrix, which it knows by `layout`, and batches. Nothing is imported."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common.convert import CASTS, to_format
from sparsum._tensor import SparseTensor, eager_only, implements, method
from sparsum._tensor.dispatch import attribute, unsupported
from sparsum._tensor.fill import require_zero_fill
from sparsum._tensor.mutation import as_view
from sparsum._torch import on_the_wrapper

# What PyG's `Data` and its users do to a graph on its way to a layer. Anything else gives a plain SparseTensor.
_KEEP_THE_LAYOUT = {
    getattr(Tensor, name)
    for name in (*CASTS, "to", "type", "type_as", "cpu", "cuda", "pin_memory", "contiguous", "clone", "detach", "t")
} | {Tensor.__deepcopy__, Tensor.data.__get__, *attribute("T", "numpy_T")}  # type: ignore[attr-defined]


class PygMatrix(SparseTensor):
    """A CSR SparseTensor that reports torch's CSR layout."""

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_csr

    @property
    def T(self) -> SparseTensor:  # type: ignore[override]
        return self.t()  # type: ignore[return-value]

    @classmethod
    @eager_only
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.crow_indices:  # PyG rebuilds the matrix from its arrays, and a write may have set a fill.
            require_zero_fill("a matrix from to_pyg", args[0])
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


class _NoBuffer:
    """In a worker, PyG concatenates into `x.new(x.untyped_storage()._new_shared(dense_bytes)).resize_(*shape)`.

    This stands for that buffer, which would be as large as the dense batch, and turns it into `out=None`.
    """

    def __init__(self, nbytes: int, device: Any = None) -> None:
        pass

    def resize_(self, *shape: int) -> None:
        return None


@implements(Tensor.untyped_storage)
def untyped_storage(tensor: SparseTensor) -> torch.UntypedStorage:
    with on_the_wrapper():
        storage = tensor.untyped_storage()
    if torch.utils.data.get_worker_info() is not None:
        vars(storage)["_new_shared"] = _NoBuffer
    return storage


@implements(Tensor.new)
def new(tensor: SparseTensor, *args: Any, **kwargs: Any) -> _NoBuffer:
    if len(args) != 1 or not isinstance(args[0], _NoBuffer):
        raise unsupported(Tensor.new)
    return args[0]
