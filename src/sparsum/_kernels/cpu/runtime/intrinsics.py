"""What Numba lacks for scalars: pointer arithmetic, atomics, bit counts and choices without a branch."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import models, register_model

from sparsum._kernels.cpu.runtime.storage import I32, stored_bytes

# Numba's types mean nothing to a type checker. These aliases tell the reader what a kernel is handed.
Pointer = Any
Lanes = Any
Typed = tuple[Any, Callable[..., Any]]

I64 = ir.IntType(64)


def intrinsic(definition: Callable[..., Typed]) -> Callable[..., Any]:
    return numba_intrinsic(definition)  # type: ignore[no-any-return]


class LanesType(types.Dummy):  # type: ignore[misc]
    """An argument that exists only at compile time, and says how wide a kernel's vectors are."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


register_model(LanesType)(models.OpaqueModel)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def lane_count(typing: Any, lanes: Any) -> Typed:
    return types.int64(lanes), lambda context, builder, signature, args: I64(lanes.count)


@intrinsic
def zero(typing: Any, pointer: Any) -> Typed:
    """0 in the type that `pointer` points at. A literal 0 would widen float32 sums to float64."""
    return pointer.dtype(pointer), lambda context, builder, signature, args: context.get_constant(pointer.dtype, 0)


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Typed:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any, lanes: Any) -> Typed:
    """Start to read the cache lines of the vector at pointer[offset]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        for byte in range(0, lanes.count * stored_bytes(pointer), 64):
            call_llvm(
                builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [I64(byte)]), I32(0), I32(3), I32(1)
            )

    return types.void(pointer, types.int64, lanes), generate


@intrinsic
def prefetch_for_writing(typing: Any, pointer: Any, offset: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(1), I32(3), I32(1))

    return types.void(pointer, types.int64), generate


@intrinsic
def copy_items(typing: Any, target: Any, source: Any, count: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *args, target.dtype.bitwidth // 8)

    return types.void(target, target, types.int64), generate


@intrinsic
def fetch_add(typing: Any, pointer: Any, offset: Any, amount: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.int64(pointer, types.int64, types.int64), generate


@intrinsic
def count_bits(typing: Any, word: Any) -> Typed:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Typed:
    """The position of the lowest set bit of a word, or 64."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.false_bit)


@intrinsic
def quotient(typing: Any, a: Any, b: Any) -> Typed:
    """a // b for a >= 0 and b > 0, without Python's corrections for sign."""
    return types.int64(types.int64, types.int64), lambda context, builder, signature, args: builder.udiv(*args)


@intrinsic
def choose(typing: Any, condition: Any, a: Any, b: Any) -> Typed:
    """`a if condition else b` with no branch, for conditions that a predictor cannot learn."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return a(types.boolean, a, a), generate


@intrinsic
def keep_if(typing: Any, flag: Any, value: Any) -> Typed:
    """`value` if flag is 1, and 0 if it is 0, by a bit mask: LLVM turns a choice between floats into a branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(value.bitwidth)
        mask = builder.neg(builder.trunc(args[0], bits) if bits != I64 else args[0])
        # Empty assembly hides where the mask came from, or LLVM would make a choice of it again.
        mask = builder.asm(ir.FunctionType(bits, [bits]), "", "=r,0", [mask], side_effect=False)
        return builder.bitcast(builder.and_(builder.bitcast(args[1], bits), mask), args[1].type)

    return value(types.int64, value), generate


@intrinsic
def widen(typing: Any, number: Any) -> Typed:
    """An integer as int64, and a float as float64, in which long sums do not drift."""
    wide = types.float64 if isinstance(number, types.Float) else types.int64
    return wide(wide), lambda context, builder, signature, args: args[0]


@intrinsic
def call_chunk(typing: Any, address: Any, chunk: Any, worker: Any, block: Any) -> Typed:
    """Call a compiled kernel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kernel = ir.FunctionType(I64, [arg.type for arg in args[1:]])
        return builder.call(builder.inttoptr(args[0], kernel.as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64, block), generate
