"""torch.sparse's products, which see stored entries only."""

from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.moves import collect
from sparsum._autograd.products import sddmm
from sparsum._kernels.semirings import MIN_TIMES, SEMIRINGS
from sparsum._ops.common import checks
from sparsum._ops.common.precision import rounded_once
from sparsum._ops.create.construct import asarray
from sparsum._ops.product.addmm import PRODUCTS, add_scaled
from sparsum._ops.product.matmul import block_diagonal, product
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.fill import require_zero_fill
from sparsum._torch import without_autocast

EXTREMES = {"amax": SEMIRINGS["max_times"], "max": SEMIRINGS["max_times"], "amin": MIN_TIMES, "min": MIN_TIMES}


@implements(torch.sparse.mm)
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    """With `reduce`, each row combines the products of its stored entries. An empty row gives 0."""
    if reduce == "sum":
        return PRODUCTS["mm"](sparse, dense)
    if reduce not in ("mean", *EXTREMES):
        raise RuntimeError(f"reduce must be one of 'sum', 'mean', 'amax' and 'amin', not {reduce!r}")
    if not isinstance(sparse, SparseTensor) or isinstance(dense, SparseTensor) or not sparse.is_floating_point():
        raise NotImplementedError(
            f"torch.sparse.mm with reduce={reduce!r} takes a sparse and a dense matrix of floats: "
            "call to_dense() on the second, or convert the dtype"
        )
    if reduce == "mean":
        counts = collect(sparse._pattern, (0,), torch.ones(sparse.nnz, dtype=torch.int64, device=sparse.device))
        return rounded_once(lambda a, b: PRODUCTS["mm"](a, b) / counts.clamp(min=1)[:, None], sparse, dense)
    if (sparse.dim(), dense.dim()) != (2, 2):
        raise RuntimeError(f"mm needs two matrices, but got the shapes {tuple(sparse.shape)} and {tuple(dense.shape)}")
    require_zero_fill("mm", sparse)
    return rounded_once(lambda a, b: product(a, b, EXTREMES[reduce]), sparse, dense)


@implements(torch.sparse.sampled_addmm)
def sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> SparseTensor:
    if not isinstance(input, SparseTensor) or any(isinstance(x, SparseTensor) for x in (mat1, mat2)):
        raise NotImplementedError("sampled_addmm takes a sparse input and two dense factors: call to_dense() on those")
    require_zero_fill("sampled_addmm", input)
    checks.check_same_device(input, mat1, mat2)
    fits = mat1.dim() == mat2.dim() >= 2 and mat1.shape[:-2] == mat2.shape[:-2] and mat1.shape[-1] == mat2.shape[-2]
    shape = (*mat1.shape[:-1], *mat2.shape[-1:])
    if not fits or input.shape not in (shape, shape[-2:]):
        raise RuntimeError(
            f"the factors {tuple(mat1.shape)} and {tuple(mat2.shape)} do not multiply to the shape {tuple(input.shape)}"
        )
    if mat1.dtype != mat2.dtype:
        raise RuntimeError(f"the factors need one dtype, but got {mat1.dtype} and {mat2.dtype}: convert one with .to()")
    mask = asarray(input.expand(shape)) if len(shape) > 2 else input
    blocks = block_diagonal(asarray(mask.flatten(0, -3))) if len(shape) > 2 else mask

    def scaled(values: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return add_scaled(values, sddmm(blocks._pattern, (), left, right), beta, alpha)

    with without_autocast():  # It passes over torch's own sampled_addmm too.
        return wrap(mask._pattern, rounded_once(scaled, values_of(mask), mat1.flatten(0, -2), mat2.mT.flatten(0, -2)))
