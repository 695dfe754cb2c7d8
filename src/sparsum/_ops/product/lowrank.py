"""Randomised SVD and PCA (Halko, Martinsson and Tropp 2011, algorithms 4.4 and 5.1).

The matrix is only ever multiplied by thin dense ones, so an offset is subtracted from the products and A - M is
never formed. The one random draw is dense torch's, so the same seed gives the same factors up to rounding.
"""

import torch
from torch import Tensor

from sparsum._ops.common.convert import densified
from sparsum._ops.create.construct import asarray
from sparsum._ops.elementwise.apply import broadcast_shape
from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.fill import require_zero_fill

Factors = tuple[Tensor, Tensor, Tensor]
DEFAULT_RANK, DEFAULT_ITERATIONS = 6, 2  # torch's


def _check(name: str, A: Tensor, M: Tensor | None = None) -> None:
    if A.dim() < 2:
        raise ValueError(f"{name} needs a matrix or a batch of them, but the shape is {tuple(A.shape)}")
    if not (A.is_floating_point() or A.is_complex()):
        raise RuntimeError(f"{name} needs floating-point or complex values, not {A.dtype}: convert with .float()")
    if A.dtype.to_real().itemsize < torch.float32.itemsize:
        raise NotImplementedError(f"{name} needs QR, which torch lacks for {A.dtype}: convert with .float()")
    require_zero_fill(name, A, M)
    if M is not None and broadcast_shape([A, M]) != A.shape:
        raise RuntimeError(f"M's shape {tuple(M.shape)} does not broadcast to {tuple(A.shape)}")


def _compact(M: Tensor) -> Tensor:
    """M with at least two dimensions, and without the repeats of `expand`, which a product would copy out."""
    M = torch.atleast_2d(M if M.layout == torch.strided else asarray(M))
    if isinstance(M, SparseTensor) or M.requires_grad:  # Each repeat has a gradient of its own.
        return M
    return M[tuple(slice(None) if stride else slice(1) for stride in M.stride())]


def _offset_product(A: Tensor, M: Tensor | None, X: Tensor) -> Tensor:
    """(A - M) @ X, where M broadcasts to A's shape."""
    if M is None:
        return A @ X
    return A @ X - M @ (X.sum(-2, keepdim=True) if M.shape[-1] == 1 else X)


def _factors(A: Tensor, M: Tensor | None, rank: int, iterations: int) -> Factors:
    if isinstance(A, SparseTensor) and A.dim() == 2 and A.format == "coo":
        A = A.tocsr()  # Its transpose is then free.
    tall, wide = (A, M), (A.mH, None if M is None else M.mH)
    is_wide = A.shape[-2] < A.shape[-1]
    if is_wide:
        tall, wide = wide, tall
    basis = torch.randn(min(A.shape[-2:]), rank, dtype=A.dtype, device=A.device)
    for side in [tall, *[wide, tall] * iterations]:
        basis = torch.linalg.qr(_offset_product(*side, basis)).Q
    small, S, Vh = torch.linalg.svd(_offset_product(*wide, basis).mH, full_matrices=False)
    U, V = basis @ small, Vh.mH
    return (V, S, U) if is_wide else (U, S, V)


@implements(torch.svd_lowrank)
def svd_lowrank(A: Tensor, q: int | None = None, niter: int | None = None, M: Tensor | None = None) -> Factors:
    _check("svd_lowrank", A, M)
    rank, iterations = DEFAULT_RANK if q is None else q, DEFAULT_ITERATIONS if niter is None else niter
    return _factors(A, None if M is None else _compact(M), rank, iterations)


@implements(torch.pca_lowrank)
def pca_lowrank(A: SparseTensor, q: int | None = None, center: bool = True, niter: int = DEFAULT_ITERATIONS) -> Factors:
    _check("pca_lowrank", A)
    most = min(A.shape[-2:])
    rank = min(DEFAULT_RANK, most) if q is None else q
    if not 0 <= rank <= most:
        raise ValueError(f"q must be between 0 and {most} for the shape {tuple(A.shape)}, not {q}")
    if niter < 0:
        raise ValueError(f"niter must be 0 or more, not {niter}")
    return _factors(A, densified(A.mean(-2, keepdim=True)) if center else None, rank, niter)
