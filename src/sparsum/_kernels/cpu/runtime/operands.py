"""Brings values of any dtype and strides into the forms that the kernels are compiled for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU, copy
from sparsum._kernels.cpu.runtime.host import converts_float16
from sparsum._kernels.cpu.runtime.launch import Width
from sparsum._kernels.cpu.runtime.scratch import Span
from sparsum._torch import is_zero_tensor

# What makes an operand into a contiguous one that a kernel can read, or None if it can as it is.
Preparation = Callable[[Tensor], Tensor] | None

NATIVE = (torch.float32, torch.float64, torch.int64)
# Products with dense arrays also read and write these where they lie, and sum them in float32.
HALVES = (torch.bfloat16, torch.float16) if converts_float16() else (torch.bfloat16,)
IN_PLACE = NATIVE + HALVES
# Moving a value needs only its width, so one variant serves every dtype of that width.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Eight AVX2 registers, or sixteen of NEON's: the most that a strip can hold without spilling.
WIDEST_STRIP_BYTES = 256
_WIDTHS = [Width(1 << power) for power in range(WIDEST_STRIP_BYTES.bit_length())]


def strip_width(columns: int, dtype: torch.dtype, widest_bytes: int = WIDEST_STRIP_BYTES) -> Width:
    """The widest power of two that fits. Kernels cover the rest by letting their last strip overlap."""
    return _WIDTHS[min(columns, widest_bytes // max(4, dtype.itemsize)).bit_length() - 1]


def flat(values: Tensor) -> Tensor:
    """A contiguous array whose memory holds its values, with no pending negation or conjugation."""
    if values.is_contiguous() and not (values.is_neg() or values.is_conj() or is_zero_tensor(values)):
        return values
    return copy(values)


def as_bits(values: Tensor) -> Span:
    values = flat(values)
    return Span((values.data_ptr(), BITS[values.itemsize], values))


@functools.lru_cache(maxsize=64)
def element(dtype: torch.dtype, number: complex, spelling: str) -> Span:
    """One number as bits. The spelling tells -0.0 from 0.0."""
    return as_bits(torch.full((1,), number, dtype=dtype, device=CPU))


def in_place_or_native(values: Tensor) -> Tensor:
    return flat(values if values.dtype in IN_PLACE else native(values))


def has_flat_rows(matrix: Tensor) -> bool:
    """Rows may stand any distance apart, so slices and broadcast rows need no copy."""
    return matrix.stride(1) == 1 and not (matrix.is_neg() or is_zero_tensor(matrix))


def flattening(values: Tensor) -> Preparation:
    return None if flat(values) is values else flat


def prepared(run: Callable[..., Tensor], *preparations: Preparation) -> Callable[..., Tensor]:
    """`run` of operands that each pass through their preparation first."""
    if not any(preparations):
        return run
    return lambda *operands: run(*[f(x) if f else x for f, x in zip(preparations, operands, strict=True)])


def native(values: Tensor) -> Tensor:
    """Half floats accumulate in float32. Integers wrap alike at any width, and a bool counts as 0 or 1."""
    return values if values.dtype in NATIVE else values.to(torch.float32 if values.is_floating_point() else torch.int64)


def by_native_parts(product: Callable[[Any, Any], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A bilinear `product` of two arrays whose dtype has no kernel, from products that do."""
    if not a.is_complex():
        return product(native(a), native(b)).to(a.dtype)
    (a_real, a_imag), (b_real, b_imag) = ((flat(native(x.real)), flat(native(x.imag))) for x in (a, b))
    real = product(a_real, b_real).sub_(product(a_imag, b_imag))
    return torch.complex(real, product(a_real, b_imag).add_(product(a_imag, b_real))).to(a.dtype)
