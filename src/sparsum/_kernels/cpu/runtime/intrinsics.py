"""What Numba lacks: vectors in registers, pointer arithmetic, atomics and bit counts.

All of it is target-independent LLVM, which lowers a vector of any width to the registers that the CPU has.
"""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import models, register_model

# Numba's types mean nothing to a type checker. These aliases tell the reader what a kernel is handed.
Pointer = Any
Lanes = Any
Typed = tuple[Any, Callable[..., Any]]

I32 = ir.IntType(32)
I64 = ir.IntType(64)
# Lets LLVM fuse a product with the sum that takes it.
FUSABLE = ("contract",)


def intrinsic(definition: Callable[..., Typed]) -> Callable[..., Any]:
    return numba_intrinsic(definition)  # type: ignore[no-any-return]


class LanesType(types.Dummy):  # type: ignore[misc]
    """An argument that exists only at compile time, and says how wide a kernel's vectors are."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


register_model(LanesType)(models.OpaqueModel)
register_model(VectorType)(VectorModel)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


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
    return _call(builder, f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}", a.type, a, b, total)


@intrinsic
def lane_count(typing: Any, lanes: Any) -> Typed:
    return types.int64(lanes), lambda context, builder, signature, args: I64(lanes.count)


@intrinsic
def zero(typing: Any, pointer: Any) -> Typed:
    """0 in the type that `pointer` points at. A literal 0 would widen float32 sums to float64."""
    return pointer.dtype(pointer), lambda context, builder, signature, args: context.get_constant(pointer.dtype, 0)


@intrinsic
def zero_vector(typing: Any, pointer: Any, lanes: Any) -> Typed:
    vector = VectorType(pointer.dtype, lanes.count)
    return vector(pointer, lanes), lambda context, builder, signature, args: context.get_constant_null(vector)


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Typed:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, lanes: Any) -> Typed:
    """The vector at pointer[offset], or with None for `lanes` the scalar."""
    if lanes == types.none:
        signature = pointer.dtype(pointer, types.int64, lanes)
        return signature, lambda context, builder, signature, args: builder.load(builder.gep(args[0], [args[1]]))
    vector = VectorType(pointer.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), context.get_value_type(vector).as_pointer())
        return builder.load(address, align=pointer.dtype.bitwidth // 8)

    return vector(pointer, types.int64, lanes), generate


@intrinsic
def load_tile(typing: Any, pointer: Any, offset: Any, stride: Any, lanes: Any) -> Typed:
    """Four vectors, of which the k-th holds pointer[offset + k + lane * stride]. Each lane's four are read at once."""
    vector = VectorType(pointer.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        four = ir.VectorType(context.get_value_type(pointer.dtype), 4).as_pointer()
        addresses = [
            builder.gep(args[0], [builder.add(args[1], builder.mul(args[2], I64(k)))]) for k in range(lanes.count)
        ]
        rows = [builder.load(builder.bitcast(at, four), align=pointer.dtype.bitwidth // 8) for at in addresses]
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
        def read(address: Any, count: int) -> Any:
            kind = context.get_value_type(VectorType(values.dtype, count))
            return builder.load(builder.bitcast(address, kind.as_pointer()), align=values.dtype.bitwidth // 8)

        block, total = read(args[0], depth.count * lanes.count), context.get_constant_null(vector)
        for k in range(depth.count):
            neighbours = read(builder.gep(args[2], [builder.load(builder.gep(args[1], [I64(k)]))]), lanes.count)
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
        address = builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer())
        builder.store(args[2], address, align=pointer.dtype.bitwidth // 8)

    return types.void(pointer, types.int64, vector), generate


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
        while half := total.type.count // 2:
            total = _add(
                builder, _shuffle(builder, total, range(half)), _shuffle(builder, total, range(half, 2 * half))
            )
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
def prefetch(typing: Any, pointer: Any, offset: Any, lanes: Any) -> Typed:
    """Start to read the cache lines of the vector at pointer[offset]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        for byte in range(0, lanes.count * pointer.dtype.bitwidth // 8, 64):
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [I64(byte)]), I32(0), I32(3), I32(1))

    return types.void(pointer, types.int64, lanes), generate


@intrinsic
def prefetch_for_writing(typing: Any, pointer: Any, offset: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(1), I32(3), I32(1))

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
        result, bits = context.get_constant_null(vector), index.dtype.bitwidth
        shifts = range(0, 64, bits)[:: 1 if sys.byteorder == "little" else -1]
        for first in range(0, lanes.count, len(shifts)):
            address = builder.gep(args[1], [builder.add(args[2], I64(first))])
            word = builder.load(builder.bitcast(address, I64.as_pointer()), align=bits // 8)
            for lane, shift in enumerate(shifts, first):
                at = builder.and_(builder.lshr(word, I64(shift)), I64(2**bits - 1 if bits < 64 else -1))
                result = builder.insert_element(result, builder.load(builder.gep(args[0], [at])), I32(lane))
        return result

    return vector(pointer, index, types.int64, lanes), generate
