"""The fill: a Python number that is exact in the tensor's dtype, so that reading it never waits for a device."""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._pattern.pattern import outside_transforms
from sparsum._torch import dispatch_modes, without_dispatch_modes


class TwoFillsError(ValueError, NotImplementedError):
    """The result cannot be held with one fill. Callers that fall back on to_dense() catch the second."""


def zero_of(dtype: torch.dtype) -> complex:
    return 0j if dtype.is_complex else 0.0 if dtype.is_floating_point else False if dtype == torch.bool else 0


def is_same_fill(a: complex | None, b: complex | None) -> bool:
    """The two zeros count as one, and so do all NaNs."""
    return bool(a == b or (a != a and b != b))


def evaluate(compute: Callable[[], Tensor]) -> complex:
    """The number that `compute` makes from real one-element tensors, even while a graph is being traced."""
    with without_dispatch_modes() if dispatch_modes() else contextlib.nullcontext():
        return outside_transforms(lambda: compute().item())


def as_element(fill: complex, dtype: torch.dtype, rank: int = 1) -> Tensor:
    return torch.tensor([fill] if rank else fill, dtype=dtype, device=CPU)


def cast_fill(fill: complex, old: torch.dtype, new: torch.dtype) -> complex:
    return fill if old == new else evaluate(lambda: as_element(fill, old).to(new))


def checked_fill(fill: Any, dtype: torch.dtype) -> complex:
    """A user's fill, rounded to a floating dtype. An integer dtype must hold it exactly."""
    if type(fill) is int and fill == 0:
        return zero_of(dtype)
    number = fill.item() if hasattr(fill, "item") and not getattr(fill, "requires_grad", False) else fill
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"fill_value must be a constant number, not {type(fill).__name__}")
    if dtype.is_complex or (dtype.is_floating_point and number.imag == 0):
        return evaluate(lambda: as_element(number if dtype.is_complex else number.real, dtype))  # type: ignore[arg-type]
    if not dtype.is_floating_point:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if number.imag == 0 and least <= number.real <= most and number.real == int(number.real):  # type: ignore[operator, call-overload]
            return bool(number) if dtype == torch.bool else int(number.real)  # type: ignore[call-overload]
    raise ValueError(f"{dtype} cannot hold the fill_value {number}: choose another fill_value or dtype")


def require_zero_fill(operation: str, *tensors: Any) -> None:
    for tensor in tensors:
        if (fill := getattr(tensor, "fill_value", 0)) != 0:
            raise ValueError(
                f"{operation} needs a fill_value of 0, but this tensor's is {fill}: "
                "subtract the fill, keep the stored entries with A.with_values(A.values()), or call to_dense()"
            )
