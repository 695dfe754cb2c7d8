"""Pointers to half floats, which are stored in 16 bits and computed with in float32."""

import operator
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

I16, I32 = ir.IntType(16), ir.IntType(32)


class HalfPointer(types.CPointer):  # type: ignore[misc]
    """Reads give float32, and writes round it."""

    def __init__(self, stored: torch.dtype) -> None:
        self.stored = stored
        super().__init__(types.float32)
        self.name = f"{stored}*"

    @property
    def key(self) -> Any:
        return self.stored


@register_model(HalfPointer)
class _HalfPointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: HalfPointer) -> None:
        super().__init__(manager, pointer, I16.as_pointer())


def pointer_to(dtype: torch.dtype) -> Any:
    if dtype in (torch.float16, torch.bfloat16):
        return HalfPointer(dtype)
    return types.CPointer(getattr(types, "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch.")))


def is_bfloat16(pointer: Any) -> bool:
    return isinstance(pointer, HalfPointer) and pointer.stored == torch.bfloat16


def stored_bytes(pointer: Any) -> int:
    return 2 if isinstance(pointer, HalfPointer) else int(pointer.dtype.bitwidth) // 8


def like(value: Any, element: Any) -> Any:
    """The type with this element that is a vector or a scalar as `value` is."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(value: Any, number: float) -> Any:
    return ir.Constant(value.type, [number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def decoded(builder: Any, pointer: Any, stored: Any) -> Any:
    """What was loaded through `pointer`, in the type of its arithmetic."""
    if is_bfloat16(pointer):
        bits = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), like(stored, ir.FloatType()))
    if isinstance(pointer, HalfPointer):
        return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), like(stored, ir.FloatType()))
    return stored


def rounded_to_upper_half(builder: Any, value: Any) -> Any:
    """The bits of a float32 whose upper half is the nearest bfloat16, with ties to even.

    A NaN that came from bfloat16 operands has a lower half of 0, so it cannot carry and needs no care.
    """
    bits = builder.bitcast(value, like(value, I32))
    odd = builder.and_(builder.lshr(bits, constant(bits, 16)), constant(bits, 1))
    return builder.add(builder.add(bits, constant(bits, 0x7FFF)), odd)


def encoded(builder: Any, pointer: Any, value: Any) -> Any:
    """The inverse of `decoded`."""
    if is_bfloat16(pointer):
        bits = rounded_to_upper_half(builder, value)
        return builder.trunc(builder.lshr(bits, constant(bits, 16)), like(value, I16))
    if isinstance(pointer, HalfPointer):
        return builder.bitcast(builder.fptrunc(value, like(value, ir.HalfType())), like(value, I16))
    return value


@lower_builtin(operator.getitem, HalfPointer, types.Integer)  # type: ignore[untyped-decorator]
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return decoded(builder, signature.args[0], builder.load(builder.gep(args[0], [args[1]])))


@lower_builtin(operator.setitem, HalfPointer, types.Integer, types.Any)  # type: ignore[untyped-decorator]
def _write(context: Any, builder: Any, signature: Any, args: Any) -> None:
    value = context.cast(builder, args[2], signature.args[2], types.float32)
    builder.store(encoded(builder, signature.args[0], value), builder.gep(args[0], [args[1]]))
