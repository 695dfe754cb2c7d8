"""Sparse attention. Each rank attends for its own queries, to the keys and values that its rows of the mask name."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn import functional

from sparsum._kernels.arrays import CPU
from sparsum._ops.product.attention import NAME, causal
from sparsum._tensor import SparseTensor
from sparsum.distributed._array import arrays_in
from sparsum.distributed._blockwise import own_stream
from sparsum.distributed._collectives import shared
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._fetch import fetched
from sparsum.distributed._halo_products import closure_of
from sparsum.distributed._products import rows_on, split_along
from sparsum.distributed._redistribute import on_pattern
from sparsum.distributed._types import Compressed, DNDarray


def _check(query: Any, key: Any, value: Any, mask: Any) -> None:
    dense = query, key, value
    if not isinstance(mask, Compressed | SparseTensor) or any(isinstance(x, Compressed | SparseTensor) for x in dense):
        raise unsupported(NAME, "on distributed arrays unless attn_mask alone is sparse")
    if any(x.ndim != 2 for x in (*dense, mask)):
        raise unsupported(NAME, "on distributed arrays other than matrices, which hold one head")
    if query.shape[1] != key.shape[1] or len(key) != len(value):
        shapes = ", ".join(str(tuple(x.shape)) for x in dense)
        raise RuntimeError(f"{NAME} needs the shapes (L, E), (S, E) and (S, Ev), but got {shapes}")
    if mask.shape != (lengths := (len(query), len(key))):
        if all(size in (1, length) for size, length in zip(mask.shape, lengths, strict=True)):
            raise unsupported(NAME, "on distributed arrays with a mask that is broadcast")
        raise RuntimeError(f"attn_mask has the shape {tuple(mask.shape)}, which does not broadcast to {lengths}")


@handles(functional.scaled_dot_product_attention)
def scaled_dot_product_attention(
    function: Function,
    query: DNDarray | Tensor,
    key: DNDarray | Tensor,
    value: DNDarray | Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> DNDarray:
    _check(query, key, value, attn_mask)
    rows = next(arrays_in((attn_mask, query, key, value)))._partition.for_extent(len(query))
    mask: Any = attn_mask._laid_out(0, rows) if isinstance(attn_mask, Compressed) else split_along(attn_mask, 0, rows)
    block = causal(mask._block, rows.start) if is_causal else mask._block
    if (split := next(arrays_in((key, value)), None)) is None:
        keys, values = (shared(rows.comm, x) for x in (key, value))  # type: ignore[arg-type]
    else:
        owners = split._partition
        asked, renumbered = closure_of(mask, owners)
        block = on_pattern(renumbered, block)
        keys, values = (fetched(asked, (owners.length,), rows_on(owners, x)) for x in (key, value))
    queries = rows_on(rows, query)
    # The serial code draws its seed on the CPU, whatever the device.
    with own_stream(rows.comm, CPU, None) if dropout_p else nullcontext():
        return DNDarray(function(queries, keys, values, block, dropout_p, **options), rows)
