"""The functions that look elements up by an index tensor or a mask."""

from torch import Tensor

from sparsum._ops import checks
from sparsum._ops.convert import densified
from sparsum._ops.indexing import getitem
from sparsum._ops.subscripts import along
from sparsum._tensor import implements


@implements("index_select")
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    dim, index = checks.checked_dim(dim, input.dim()), densified(index)
    checks.checked_extent(index, input.shape[dim] if input.dim() else 1, "index")
    return getitem(input, along(dim, index.reshape(-1))) if input.dim() else densified(input)
