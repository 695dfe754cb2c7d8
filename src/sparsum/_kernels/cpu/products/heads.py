"""Vectors that hold a few heads side by side: a row of each, or one number for each."""

from typing import Any

from llvmlite import ir
from numba import types

from sparsum._kernels.cpu.products.operators import exponential
from sparsum._kernels.cpu.runtime.intrinsics import I64, Typed, intrinsic
from sparsum._kernels.cpu.runtime.storage import constant, stored_bytes
from sparsum._kernels.cpu.runtime.vectors import VectorType, _add, _read, _shuffle, _write

# Lanes that are summed within each head before heads share shuffles: a register of AVX2.
_RUN_BYTES = 32


def _joined(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        vectors = [
            _shuffle(builder, x, range(2 * x.type.count), y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _parts(builder: Any, vector: Any, count: int) -> list[Any]:
    width = vector.type.count // count
    return [_shuffle(builder, vector, range(k * width, (k + 1) * width)) for k in range(count)]


def _addresses(builder: Any, pointer: Any, stride: Any, count: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, I64(k))]) for k in range(count)]


@intrinsic
def load_heads(typing: Any, pointer: Any, stride: Any, width: Any, group: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = _addresses(builder, args[0], args[1], group.count)
        return _joined(
            builder, [_read(builder, at, at.type.pointee, width.count, stored_bytes(pointer)) for at in starts]
        )

    return VectorType(pointer.dtype, width.count * group.count)(pointer, types.int64, width, group), generate


@intrinsic
def store_heads(typing: Any, pointer: Any, stride: Any, vector: Any, group: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts = _addresses(builder, args[0], args[1], group.count)
        for at, part in zip(starts, _parts(builder, args[2], group.count), strict=True):
            _write(builder, at, part, stored_bytes(pointer))

    return types.void(pointer, types.int64, vector, group), generate


@intrinsic
def no_heads(typing: Any, pointer: Any, width: Any, group: Any) -> Typed:
    vector = VectorType(pointer.dtype, width.count * group.count)
    return vector(pointer, width, group), lambda context, builder, signature, args: context.get_constant_null(vector)


@intrinsic
def head_sums(typing: Any, vector: Any, group: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width, heads = vector.count // group.count, []
        run = min(_RUN_BYTES * 8 // vector.dtype.bitwidth, 1 << (width - 1).bit_length())
        for head in _parts(builder, args[0], group.count):
            zero = ir.Constant(head.type, None)
            total, *rest = (
                _shuffle(builder, head, [min(k, width) for k in range(start, start + run)], zero)
                for start in range(0, width, run)
            )
            for part in rest:
                total = _add(builder, total, part)
            heads.append(total)
        total = _joined(builder, heads)
        while run > 1:
            run //= 2
            lanes = [start + k for start in range(0, total.type.count, 2 * run) for k in range(run)]
            total = _add(builder, *(_shuffle(builder, total, [k + shift for k in lanes]) for shift in (0, run)))
        return total

    return VectorType(vector.dtype, group.count)(vector, group), generate


@intrinsic
def over_rows(typing: Any, numbers: Any, width: Any) -> Typed:
    """Each head's number across its row."""
    lanes = [head for head in range(numbers.count) for _ in range(width.count)]
    result = VectorType(numbers.dtype, len(lanes))
    return result(numbers, width), lambda context, builder, signature, args: _shuffle(builder, args[0], lanes)


@intrinsic
def subtract(typing: Any, a: Any, b: Any) -> Typed:
    return a(a, b), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def inverse_or_zero(typing: Any, x: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = constant(args[0], 0)
        return builder.select(builder.fcmp_ordered("==", args[0], zero), zero, builder.fdiv(constant(zero, 1), args[0]))

    return x(x), generate


@intrinsic
def softmax_step(typing: Any, largest: Any, score: Any) -> Typed:
    """The new largest score, the factor for what is summed so far, and this score's weight. One of the two is 1."""
    result = types.UniTuple(score, 3)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (largest, score), one = args, constant(args[0], 1)
        is_new = builder.fcmp_ordered(">", score, largest)
        high, low = builder.select(is_new, score, largest), builder.select(is_new, largest, score)
        ratio = exponential(builder, builder.fsub(low, high))
        return context.make_tuple(
            builder, result, [high, builder.select(is_new, ratio, one), builder.select(is_new, one, ratio)]
        )

    return result(largest, score), generate
