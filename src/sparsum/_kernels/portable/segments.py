"""Moving values between positions, and reducing runs of them."""

import torch
from torch import Tensor

from sparsum._kernels import arrays

# torch moves the wider unsigned types only when they are disguised as signed ones.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def accumulator(like: Tensor) -> torch.dtype:
    """A type in which millions of `like`'s values add up without drift. Integers wrap alike at any width."""
    has_double = like.device.type != "mps"
    if like.is_complex():
        return torch.complex128 if has_double else torch.complex64
    if like.is_floating_point():
        return torch.float64 if has_double else torch.float32
    return torch.int64


def signed(values: Tensor) -> Tensor:
    return values.view(SIGNED[values.dtype]) if values.dtype in SIGNED else values


def gather(values: Tensor, index: Tensor, fill: complex | None = None) -> Tensor:
    """out[i] = values[index[i]]. With a `fill`, an index of -1 stands for it."""
    if fill is None:
        return signed(values).index_select(0, index).view(values.dtype)
    padded = torch.cat([values.new_full((1,), fill), values])
    return gather(padded, index.long() + 1)


def scatter(values: Tensor, index: Tensor, size: int) -> Tensor:
    """out[index[i]] = values[i], and 0 elsewhere. Indices are distinct, but for -1, which drops the value."""
    out = arrays.zeros(values.dtype, size + 1, device=values.device)
    signed(out)[index.long()] = signed(values)
    return out[:size].clone()


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    """out[j] = the sum of values[i] where index[i] == j. An index of -1 drops the value."""
    arrays.require_memory(size * 8, values.device)
    ordered, order = index.long().sort(stable=True)
    ptr = torch.searchsorted(ordered, torch.arange(size + 1, device=index.device))
    dropped = int(ptr[0])
    return segment_reduce(gather(values, order[dropped:]), ptr - dropped, "sum")


def segment_reduce(values: Tensor, ptr: Tensor, reduce: str) -> Tensor:
    """out[s] = reduce(values[ptr[s]:ptr[s + 1]]) along dimension 0, by "sum", "prod", "amax" or "amin".

    An empty segment gives 1 under "prod", and 0 otherwise. The result has the values' dtype.
    """
    shape = (len(ptr) - 1, *values.shape[1:])
    if values.numel() == 0:
        return values.new_full(shape, reduce == "prod")
    if values.dtype == torch.bool and reduce in ("amax", "amin"):  # CUDA has no scatter_reduce for bool.
        return segment_reduce(values.to(torch.uint8), ptr, reduce).bool()
    wide = values if reduce in ("amax", "amin") and values.dtype not in SIGNED else values.to(accumulator(values))
    if reduce == "sum" and wide.dtype != torch.int64:
        # index_add_ would use atomics on a GPU, whose order changes from run to run.
        parts = torch.view_as_real(wide.resolve_conj()) if wide.is_complex() else wide
        sums = torch.segment_reduce(parts, "sum", offsets=ptr, unsafe=True)
        return (torch.view_as_complex(sums) if wide.is_complex() else sums).to(values.dtype)
    segment = torch.repeat_interleave(ptr.diff().long(), output_size=len(values))
    segment = segment.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    if reduce in ("amax", "amin") and wide.is_floating_point():
        # torch's backward counts the starting value among the ties even when told to leave it out. NaN ties with none.
        found = wide.new_full(shape, torch.nan).scatter_reduce(0, segment, wide, reduce, include_self=False)
        return found.masked_fill((ptr.diff() == 0).view(-1, *[1] * (values.dim() - 1)), 0)
    start = wide.new_full(shape, reduce == "prod")
    return start.scatter_reduce(0, segment, wide, reduce, include_self=False).to(values.dtype)


def sum_runs(values: Tensor, order: Tensor | None, ptr: Tensor) -> Tensor:
    """out[s] = the sum of values[order[ptr[s]:ptr[s + 1]]], term by term in the accumulator's type."""
    return segment_reduce(values if order is None else gather(values, order), ptr, "sum")


def count_nonzero(values: Tensor, ptr: Tensor) -> Tensor:
    """How many of values[ptr[s]:ptr[s + 1]] are not zero, in int64."""
    before = torch.cat([ptr.new_zeros(1, dtype=torch.int64), (values != 0).cumsum(0)])
    return before[ptr].diff()
