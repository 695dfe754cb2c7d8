"""The log-determinant, entries of the inverse, and all their derivatives.

With B = inv(A):  d logdet = tr(B dA)  and  dB = -B dA B.  So every derivative is that of a trace
tr(B W0 B W1 ... B Wm), for matrices W on A's pattern, and its gradient in W0 is (B W1 ... B Wm B).T on that pattern.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsum._autograd.products import spmm
from sparsum._tensor import eager_only
from sparsum.linalg._checks import LinAlgError
from sparsum.linalg._direct.cholesky import Cholesky
from sparsum.linalg._direct.factoring import Factoring
from sparsum.linalg._direct.progress import progress

# The elements in a block of the inverse's columns: many columns a solve, in 16 MB of doubles.
BLOCK_ELEMENTS = 1 << 21
# Solving for every column takes quadratic time. This many multiplications are minutes, and more are refused.
MOST_WORK = 2e11

# For each W of a trace, 1 if it stands there transposed.
Flips = tuple[int, ...]


def _by_columns(factoring: Factoring, flips: Flips, values: Tensor, links: Sequence[Tensor]) -> Tensor:
    """The gradient in W0, from a block of the product's columns for each block of the pattern's lines."""
    factors, pattern = factoring.factors(values), factoring.pattern
    size, work = pattern.shape[0], pattern.shape[0] * factors.entries * len(flips)
    if work > MOST_WORK:
        raise NotImplementedError(
            f"this needs a solve for each of A's {size:,} columns, or {work:.0e} multiplications. Only a positive "
            "definite matrix has a fast selected_inverse and gradient of logdet, and their own derivatives are never "
            "fast: detach A, or estimate the trace with solves on random vectors"
        )
    flip, steps = flips[0] ^ pattern.major, list(zip(flips[1:], links, strict=True))
    (ptr, idx), lines, width = pattern.lines, pattern.coordinate(pattern.major), max(1, BLOCK_ELEMENTS // max(1, size))
    found = values.new_empty(pattern.nnz)
    with progress("inverting", work) as report:
        for first in range(0, size, width):
            last = min(first + width, size)
            x = values.new_zeros(size, last - first)
            x.diagonal(-first).fill_(1)
            x = factors.solve(flip, x)
            for own, link in steps if flip else reversed(steps):
                x = factors.solve(flip, spmm(pattern, (own ^ flip,), link, x))
            entries = slice(int(ptr[first]), int(ptr[last]))
            found[entries] = x[idx[entries], lines[entries] - first]
            if report:
                report(last / size)
    return found


def each_sample(function: Callable[..., Any], count: int, dims: Sequence[Any], *arguments: Any) -> list[Any]:
    """A vmap rule's loop."""
    pairs = list(zip(arguments, dims, strict=True))
    return [function(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs)) for i in range(count)]


def _trace_gradient(factoring: Factoring, values: Tensor, flip: int, links: Sequence[tuple[int, Tensor]]) -> Tensor:
    flips = (flip, *(own for own, _ in links))
    return _TraceGradient.apply(factoring, flips, values, *(link for _, link in links))  # type: ignore[no-any-return, no-untyped-call]


class _TraceGradient(Function):
    @staticmethod
    def forward(factoring: Factoring, flips: Flips, values: Tensor, *links: Tensor) -> Tensor:
        try:
            factors = factoring.factors(values)
        except LinAlgError:  # As in dense torch, a singular matrix spoils no other gradient in its batch.
            return torch.full_like(values, math.nan)
        if not links and isinstance(factors, Cholesky):
            inverse = factors.selected_inverse().to(values.device)
            return inverse if flips[0] else inverse.conj_physical()
        if not all(link.isfinite().all() for link in links):
            return torch.full_like(values, math.nan)  # GradScaler overflows on purpose, and looks for this.
        return _by_columns(factoring, flips, values, [link.detach().resolve_conj().contiguous() for link in links])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.factoring, ctx.flips, *operands = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    @eager_only
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if gradient is None:
            return tuple(found)
        values, *links = ctx.saved_tensors
        ring = list(zip(ctx.flips, [gradient.conj(), *links], strict=True))
        turns = [ring[start:] + ring[:start] for start in range(len(ring))]
        if ctx.needs_input_grad[2]:
            found[2] = -torch.stack([_trace_gradient(ctx.factoring, values, 0, turn) for turn in turns]).sum(0).conj()
        for place, ((flip, _), *rest) in enumerate(turns[1:], 3):
            if ctx.needs_input_grad[place]:
                found[place] = _trace_gradient(ctx.factoring, values, flip, rest).conj()
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (values, *links), (flip, *flips), (change, *changes) = ctx.saved_tensors, ctx.flips, tangents[2:]
        chain = list(zip(flips, links, strict=True))
        chains = [[*chain[:i], (flips[i], t), *chain[i + 1 :]] for i, t in enumerate(changes) if t is not None]
        if change is not None:
            chains += [[*chain[:i], (0, -change), *chain[i:]] for i in range(len(chain) + 1)]
        return torch.stack([_trace_gradient(ctx.factoring, values, flip, each) for each in chains]).sum(0)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        return torch.stack(each_sample(_TraceGradient.apply, info.batch_size, dims, *arguments)), 0


class _Slogdet(Function):
    @staticmethod
    def forward(factoring: Factoring, values: Tensor) -> tuple[Tensor, Tensor]:
        try:
            sign, logarithm = factoring.factors(values).slogdet()
        except LinAlgError:
            sign, logarithm = 0, -math.inf
        return values.new_full((), sign), values.new_full((), logarithm, dtype=values.dtype.to_real())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.factoring, values = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values, output[0])
        ctx.save_for_forward(values, output[0])

    @staticmethod
    @eager_only
    def backward(ctx: Any, of_sign: Tensor | None, weight: Tensor | None) -> tuple[None, Tensor | None]:
        values, sign = ctx.saved_tensors
        if of_sign is not None and sign.is_complex():
            weight = 1j * (of_sign * sign.conj()).imag + (0 if weight is None else weight)
        return None, None if weight is None else weight * _trace_gradient(ctx.factoring, values, 0, []).conj()

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor) -> tuple[Tensor, Tensor]:
        values, sign = ctx.saved_tensors
        trace = (_trace_gradient(ctx.factoring, values, 0, []) * change).sum()
        return (1j * trace.imag * sign, trace.real.clone()) if sign.is_complex() else (torch.zeros_like(sign), trace)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
        samples = each_sample(_Slogdet.apply, info.batch_size, dims, *arguments)
        return tuple(map(torch.stack, zip(*samples, strict=True))), (0, 0)


def slogdet(factoring: Factoring, values: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix that elimination finds singular gives 0 and -inf, and a gradient of NaN."""
    return _Slogdet.apply(factoring, values)  # type: ignore[no-any-return, no-untyped-call]


def logdet(sign: Tensor, logarithm: Tensor) -> Tensor:
    """torch.logdet from the parts of slogdet."""
    return sign.log() + logarithm if sign.is_complex() else logarithm.masked_fill(sign < 0, math.nan)


def selected_inverse(factoring: Factoring, values: Tensor) -> Tensor:
    """inv(A) at A's entries."""
    return _trace_gradient(factoring, values, 1, [])
