"""Vectors in registers. All of it is target-independent LLVM, which lowers any width to the CPU's own."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from sparsum._kernels.cpu.runtime.intrinsics import I64, Typed, call_llvm, intrinsic
from sparsum._kernels.cpu.runtime.storage import (
    I32,
    constant,
    decoded,
    encoded,
    is_bfloat16,
    rounded_to_upper_half,
    stored_bytes,
)

FLOAT = ir.FloatType()
# Lets LLVM fuse a product with the sum that takes it.
FUSABLE = ("contract",)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def _shuffle(builder: Any, vector: Any, lanes: Any, following: Any = None) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(vector, following or vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _splat(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return _shuffle(builder, single, [0] * count)


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b) if isinstance(a.type.element, ir.IntType) else builder.fadd(a, b, flags=FUSABLE)


def _multiply_add(builder: Any, a: Any, b: Any, total: Any) -> Any:
    if isinstance(a.type.element, ir.IntType):
        return builder.add(builder.mul(a, b), total)
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}", a.type, a, b, total)


@intrinsic
def zero_vector(typing: Any, pointer: Any, lanes: Any) -> Typed:
    vector = VectorType(pointer.dtype, lanes.count)
    return vector(pointer, lanes), lambda context, builder, signature, args: context.get_constant_null(vector)


def _read(builder: Any, address: Any, element: Any, count: int, alignment: int) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(element, count).as_pointer()), align=alignment)


def _write(builder: Any, address: Any, vector: Any, alignment: int) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=alignment)


def _loaded(builder: Any, pointer: Any, address: Any, count: int) -> Any:
    return decoded(builder, pointer, _read(builder, address, address.type.pointee, count, stored_bytes(pointer)))


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, lanes: Any) -> Typed:
    """The vector at pointer[offset], or with None for `lanes` the scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(args[0], [args[1]])
        if lanes == types.none:
            return decoded(builder, pointer, builder.load(address))
        return _loaded(builder, pointer, address, lanes.count)

    result = pointer.dtype if lanes == types.none else VectorType(pointer.dtype, lanes.count)
    return result(pointer, types.int64, lanes), generate


def _strip_at(builder: Any, pointer: Any, address: Any, count: int) -> Any:
    if not is_bfloat16(pointer):
        return _loaded(builder, pointer, address, count)
    pairs = _read(builder, address, I32, count // 2, 2)
    low, high = builder.shl(pairs, constant(pairs, 16)), builder.and_(pairs, constant(pairs, -(1 << 16)))
    return builder.bitcast(_shuffle(builder, low, range(count), high), ir.VectorType(FLOAT, count))


@intrinsic
def load_strip(typing: Any, pointer: Any, offset: Any, second: Any, lanes: Any) -> Typed:
    """As `load`, with the lanes in an order that only `store_strip` undoes. That halves the work on bfloat16.

    Unless `second` is None, the second half of the vector starts that far after the first.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(args[0], [args[1]])
        if second == types.none:
            return _strip_at(builder, pointer, address, lanes.count)
        starts = address, builder.gep(address, [args[2]])
        low, high = (_strip_at(builder, pointer, start, lanes.count // 2) for start in starts)
        return _shuffle(builder, low, range(lanes.count), high)

    return VectorType(pointer.dtype, lanes.count)(pointer, types.int64, second, lanes), generate


@intrinsic
def load_tile(typing: Any, pointer: Any, offset: Any, stride: Any, lanes: Any) -> Typed:
    """Four vectors, of which the k-th holds pointer[offset + k + lane * stride]. Each lane's four are read at once."""
    vector = VectorType(pointer.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = [
            builder.gep(args[0], [builder.add(args[1], builder.mul(args[2], I64(k)))]) for k in range(lanes.count)
        ]
        rows = [_loaded(builder, pointer, at, 4) for at in addresses]
        # Every fourth row goes side by side, so that the shuffles below stay within groups of four lanes.
        while len(rows) > 4:
            rows = [
                _shuffle(builder, rows[k], range(2 * rows[k].type.count), rows[k + 4])
                for k in range(len(rows))
                if not k & 4
            ]

        def mixed(x: Any, y: Any, picks: tuple[int, ...]) -> Any:
            """In each group, picks below 4 are x's and the others y's."""
            order = [start + pick % 4 + pick // 4 * lanes.count for start in range(0, lanes.count, 4) for pick in picks]
            return _shuffle(builder, x, order, y)

        pairs = [[mixed(rows[k], rows[k + 1], picks) for k in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return cgutils.pack_array(
            builder, [mixed(x, y, picks) for x, y in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
        )

    return types.UniTuple(vector, 4)(pointer, types.int64, types.int64, lanes), generate


@intrinsic
def stencil_sums(typing: Any, values: Any, idx: Any, x: Any, depth: Any, lanes: Any) -> Typed:
    """In each lane, the sum over k below `depth` of values[lane * depth + k] * x[idx[k] + lane]."""
    vector = VectorType(values.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block, total = _loaded(builder, values, args[0], depth.count * lanes.count), context.get_constant_null(vector)
        for k in range(depth.count):
            start = builder.gep(args[2], [builder.load(builder.gep(args[1], [I64(k)]))])
            neighbours = _loaded(builder, x, start, lanes.count)
            total = _multiply_add(
                builder, _shuffle(builder, block, range(k, block.type.count, depth.count)), neighbours, total
            )
        return total

    return vector(values, idx, x, depth, lanes), generate


@intrinsic
def lane(typing: Any, vector: Any, number: Any) -> Typed:
    return vector.dtype(vector, types.int32), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, vector: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(builder, builder.gep(args[0], [args[1]]), encoded(builder, pointer, args[2]), stored_bytes(pointer))

    return types.void(pointer, types.int64, vector), generate


def _halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    half = vector.type.count // 2
    return _shuffle(builder, vector, range(half)), _shuffle(builder, vector, range(half, 2 * half))


def _write_strip(builder: Any, pointer: Any, address: Any, vector: Any) -> None:
    if is_bfloat16(pointer):
        low, high = _halves(builder, rounded_to_upper_half(builder, vector))
        stored = builder.or_(builder.lshr(low, constant(low, 16)), builder.and_(high, constant(high, -(1 << 16))))
    else:
        stored = encoded(builder, pointer, vector)
    _write(builder, address, stored, stored_bytes(pointer))


@intrinsic
def store_strip(typing: Any, pointer: Any, offset: Any, second: Any, vector: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(args[0], [args[1]])
        if second == types.none:
            return _write_strip(builder, pointer, address, args[3])
        for start, half in zip((address, builder.gep(address, [args[2]])), _halves(builder, args[3]), strict=True):
            _write_strip(builder, pointer, start, half)

    return types.void(pointer, types.int64, second, vector), generate


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Typed:
    return a(a, b), lambda context, builder, signature, args: _add(builder, *args)


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Typed:
    name, flags = ("mul", ()) if isinstance(a.dtype, types.Integer) else ("fmul", FUSABLE)
    return a(a, b), lambda context, builder, signature, args: getattr(builder, name)(*args, flags=flags)


@intrinsic
def multiply_add(typing: Any, factor: Any, vector: Any, total: Any) -> Typed:
    """factor * vector + total, fused where the CPU can. The factor is a vector or a scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale = args[0] if isinstance(factor, VectorType) else _splat(builder, args[0], vector.count)
        return _multiply_add(builder, scale, args[1], args[2])

    return vector(factor, vector, total), generate


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Typed:
    """The sum of a vector's lanes, by halving."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        while total.type.count > 1:
            total = _add(builder, *_halves(builder, total))
        return builder.extract_element(total, I32(0))

    return vector.dtype(vector), generate


@intrinsic
def lane_sums(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Typed:
    """The `lane_sum`s of four vectors, as one vector. Sharing the shuffles halves their cost."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def halved(x: Any, y: Any, run: int) -> Any:
            """The runs of x and y, each folded to half its length."""
            count, half = x.type.count + y.type.count, run // 2
            lanes = [start + lane for start in range(0, count, run) for lane in range(half)]
            low, high = (_shuffle(builder, x, [lane + shift for lane in lanes], y) for shift in (0, half))
            return _add(builder, low, high)

        vectors, run = list(args), a.count
        while run > 64 * 8 // a.dtype.bitwidth:  # Wider than any register: its halves are registers already.
            run //= 2
            vectors = [
                _add(builder, _shuffle(builder, x, range(run)), _shuffle(builder, x, range(run, 2 * run)))
                for x in vectors
            ]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [
                halved(x, y, run) if run > 1 else _shuffle(builder, x, range(2 * x.type.count), y) for x, y in pairs
            ]
            run = max(1, run // 2)
        (total,) = vectors
        while run > 1:
            lanes = [start + lane for start in range(0, 4 * run, run) for lane in range(run // 2)]
            total = _add(
                builder, *(_shuffle(builder, total, [lane + shift for lane in lanes]) for shift in (0, run // 2))
            )
            run //= 2
        return total

    return VectorType(a.dtype, 4)(a, b, c, d), generate


@intrinsic
def blend(typing: Any, low: Any, high: Any, boundary: Any) -> Typed:
    """The lanes of `low` below `boundary`, and those of `high` from there on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(I32, low.count), list(range(low.count)))
        return builder.select(builder.icmp_signed("<", lanes, _splat(builder, args[2], low.count)), args[0], args[1])

    return low(low, high, types.int32), generate


@intrinsic
def count_above(typing: Any, vector: Any, bound: Any, counts: Any) -> Typed:
    """`counts`, plus 1 in each lane where `vector` exceeds the scalar `bound`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        above = builder.icmp_signed(">", args[0], _splat(builder, args[1], vector.count))
        return builder.sub(args[2], builder.sext(above, args[2].type))

    return counts(vector, vector.dtype, counts), generate


@intrinsic
def load_indexed(typing: Any, pointer: Any, index: Any, offset: Any, lanes: Any) -> Typed:
    """The vector pointer[index[offset:offset + lanes]]. Gather instructions are slower on many CPUs."""
    vector = VectorType(pointer.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Loads are the bottleneck, so narrow indices are read a word at a time. They are never negative.
        result, bits = ir.Constant(ir.VectorType(args[0].type.pointee, lanes.count), None), index.dtype.bitwidth
        shifts = range(0, 64, bits)[:: 1 if sys.byteorder == "little" else -1]
        for first in range(0, lanes.count, len(shifts)):
            address = builder.gep(args[1], [builder.add(args[2], I64(first))])
            word = builder.load(builder.bitcast(address, I64.as_pointer()), align=bits // 8)
            for lane, shift in enumerate(shifts, first):
                at = builder.and_(builder.lshr(word, I64(shift)), I64(2**bits - 1 if bits < 64 else -1))
                result = builder.insert_element(result, builder.load(builder.gep(args[0], [at])), I32(lane))
        return decoded(builder, pointer, result)

    return vector(pointer, index, types.int64, lanes), generate
