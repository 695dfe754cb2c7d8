"""scaled_dot_product_attention with a sparse mask or bias."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsum._autograd.attention import attend, may_drift
from sparsum._autograd.primitive import is_traced
from sparsum._kernels import arrays, backend_for
from sparsum._kernels.backend import Coins
from sparsum._kernels.portable.coins import COIN_BITS
from sparsum._ops.common import checks
from sparsum._ops.common.precision import autocast, widened
from sparsum._ops.create.construct import asarray
from sparsum._ops.product.matmul import block_diagonal
from sparsum._tensor import SparseTensor, implements, values_of
from sparsum._torch import transforms_active, without_autocast, without_transforms

NAME = "scaled_dot_product_attention"


def _coins(p: float, entries: int, like: Tensor) -> Coins:
    """They come from one seed, so that the backward pass can throw them again."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"{NAME} needs a dropout_p from 0 to 1, not {p}")
    if not p:
        return None
    with without_transforms():
        seed = int(torch.randint(arrays.INT64_MAX, (), device=arrays.CPU))
    shape, dtype, device = (entries, len(like)), like.dtype, like.device

    def throw() -> Tensor:
        if device.type == "cuda":
            kept = torch.rand(shape, generator=torch.Generator(device).manual_seed(seed), device=device) >= p
        else:
            backend = backend_for(torch.empty(0, device=arrays.CPU))
            kept = backend.throw_coins(seed, math.prod(shape), round(p * 2**COIN_BITS)).view(shape)
        return kept.to(device, dtype) / (1 - p or 1)

    return throw


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> SparseTensor:
    if not isinstance(mask, SparseTensor) or any(isinstance(x, SparseTensor) for x in (query, key, value)):
        raise NotImplementedError(f"{NAME} takes only attn_mask as a SparseTensor: call to_dense() on the others")
    checks.check_same_device(query, key, value, mask)
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        raise RuntimeError(
            f"{NAME} needs one floating-point dtype, but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if (
        min(x.dim() for x in (query, key, value)) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise RuntimeError(f"{NAME} needs the shapes (..., L, E), (..., S, E) and (..., S, Ev), but got {shapes}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"attn_mask must be bool or floating-point, not {mask.dtype}: pass A != 0")
    if mask.fill_value != (False if mask.dtype == torch.bool else -math.inf):
        raise ValueError(
            f"attn_mask has the fill_value {mask.fill_value}, so every position would take part. Pass a mask such as "
            "A != 0, or a bias such as A.with_values(A.values(), fill_value=-torch.inf)"
        )
    return mask


def _for_each_query(x: Tensor, query: Tensor) -> Tensor:
    if min(x.dim(), query.dim()) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise RuntimeError(
            f"enable_gqa needs heads that divide the query's, but got {tuple(x.shape)} and {tuple(query.shape)}"
        )
    return x.unsqueeze(-3).expand(*x.shape[:-2], query.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)


def causal(mask: SparseTensor, first_row: int = 0) -> SparseTensor:
    """The mask with its fill wherever the key comes after the query."""
    rows, columns = mask._pattern.coords((mask.dim() - 2, mask.dim() - 1))
    values = values_of(mask).masked_fill(columns - first_row > rows, mask.fill_value)
    return mask.with_values(values, fill_value=mask.fill_value)


@implements(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Batch dimensions along which the mask varies join the rows and columns. The others are heads."""
    query, key, value = map(autocast, (query, key, value))
    mask: Tensor = _check(query, key, value, attn_mask)
    if enable_gqa:
        key, value = _for_each_query(key, query), _for_each_query(value, query)
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    lengths = query.shape[-2], key.shape[-2]
    if torch.broadcast_shapes(mask.shape, whole := (*batch, *lengths)) != whole:
        raise RuntimeError(f"attn_mask has the shape {tuple(mask.shape)}, which does not broadcast to {whole}")
    own = [len(batch) + 2 - mask.dim() + dim for dim, size in enumerate(mask.shape[:-2]) if size != 1]
    shared = [dim for dim in range(len(batch)) if dim not in own]
    blocks, heads = (math.prod(batch[dim] for dim in dims) for dims in (own, shared))
    if mask.shape[-2:] != lengths:
        mask = mask.expand(*mask.shape[:-2], *lengths)
    if mask.dim() > 2:
        mask = mask.reshape(blocks, *lengths)
    matrix = asarray(mask)
    if is_causal:
        matrix = causal(matrix)
    matrix = block_diagonal(matrix) if matrix.dim() > 2 else matrix.tocsr() if matrix.format == "csc" else matrix
    pattern, bias = matrix._pattern, [values_of(matrix)]

    order = (*shared, *own, -2, -1)
    operands = [
        widened(x).expand(*batch, -1, -1).permute(order).reshape(heads, blocks * x.shape[-2], x.shape[-1])
        for x in (query, key, value)
    ]
    if operands[0].dtype == torch.float32 and query.is_cpu and may_drift(pattern):
        operands = [x.double() for x in operands]
    if matrix.dtype == torch.bool:
        is_plain = bias[0].is_cpu and not (transforms_active() or is_traced(bias[0]))
        bias = [] if is_plain and bias[0].view(torch.uint8).all() else [torch.where(bias[0], 0, -math.inf)]
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    with without_autocast():
        coins = _coins(dropout_p, pattern.nnz, operands[0])
        out = attend(pattern, scale, coins, *operands, *(x.to(operands[0].dtype) for x in bias))
    shape = [batch[dim] for dim in order[:-2]]
    return out.view(*shape, lengths[0], value.shape[-1]).movedim(tuple(range(len(batch))), order[:-2]).to(query.dtype)
