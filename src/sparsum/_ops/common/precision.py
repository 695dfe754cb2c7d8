"""The dtype in which an operation works: wider than half floats, or as autocast says."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._torch import autocast_is_on, without_autocast

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def widened(values: Tensor) -> Tensor:
    """Half floats cannot count far, and would round at every step."""
    return values.to(WIDER[values.dtype]) if values.dtype in WIDER else values


def rounded_once(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """`function` of operands of one dtype. Half floats are rounded at the end, so no step on the way overflows."""
    if autocast_is_on():
        operands = tuple(map(autocast, operands))
    dtype = operands[0].dtype
    if dtype not in WIDER or any(x.dtype != dtype for x in operands):
        return function(*operands)
    with without_autocast():
        return function(*map(widened, operands)).to(dtype)


def autocast(values: Tensor) -> Tensor:
    """An operand of a product in the dtype that autocast gives a dense one."""
    device = values.device.type
    if values.is_floating_point() and values.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return values.to(torch.get_autocast_dtype(device))
    return values


def autocast_as(function: Callable[..., Tensor], handler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`handler`, in the dtype that autocast gives `function`. That differs by device, so torch itself is asked."""

    def handle(*args: Any, **kwargs: Any) -> Tensor:
        if not autocast_is_on():
            return handler(*args, **kwargs)

        def call(callee: Callable[..., Tensor], change: Callable[[Tensor], Tensor]) -> Tensor:
            given = [change(x) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
            return callee(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        dtype = call(function, lambda x: torch.ones((1,) * x.dim(), dtype=x.dtype, device=x.device)).dtype
        with without_autocast():
            return call(handler, lambda x: x.to(dtype))

    return handle
