"""A semiring's operations, on scalars and vectors. Kernels take it as `ring`, which exists only at compile time."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from sparsum._kernels.cpu.runtime.intrinsics import Typed, call_llvm, intrinsic
from sparsum._kernels.cpu.runtime.launch import Width
from sparsum._kernels.cpu.runtime.storage import I32, constant, like
from sparsum._kernels.cpu.runtime.vectors import FUSABLE, VectorType, _halves, _multiply_add, _shuffle, _splat
from sparsum._kernels.semirings import NUMBERED, Semiring

Ring = Any
_NUMBERS = {ring: Width(number) for number, ring in enumerate(NUMBERED)}
# For each float: its bits, those of its fraction, and the degree at which exp's series is exact within log(2) / 2.
_FLOATS = {"float": (32, 23, 7), "double": (64, 52, 13)}
# log(2) in two parts, of which the first times any exponent is exact.
_LOG_2 = 0.693359375, -2.1219444005469058277e-4


def compiled(ring: Semiring | None) -> Width | None:
    return None if ring is None else _NUMBERS[ring]


def _known(ring: Any) -> Semiring | None:
    return None if ring == types.none else NUMBERED[ring.count]


def _element(value: Any) -> Any:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def _beside(builder: Any, factor: Any, other: Any) -> Any:
    return factor if factor.type == other.type else _splat(builder, factor, other.type.count)


def _extreme(builder: Any, comparison: str, term: Any, total: Any) -> Any:
    """NaN stays NaN. This takes three instructions on x86, where LLVM's own maximum takes twice as many."""
    bits = like(term, ir.IntType(_FLOATS[str(_element(term))][0]))
    best = builder.select(builder.fcmp_ordered(comparison, term, total), term, total)
    is_nan = builder.sext(builder.fcmp_unordered("uno", term, term), bits)
    return builder.bitcast(builder.or_(builder.bitcast(best, bits), is_nan), term.type)


def exponential(builder: Any, x: Any) -> Any:
    """exp(x) for x up to a little above 0, within two roundings. It is 0 where the result would be subnormal."""
    size, fraction, degree = _FLOATS[str(_element(x))]
    bits, bias = like(x, ir.IntType(size)), (1 << size - fraction - 2) - 1

    def fused(a: Any, b: Any, c: Any) -> Any:
        a, b, c = (constant(x, y) if isinstance(y, float) else y for y in (a, b, c))
        return builder.fadd(builder.fmul(a, b, flags=FUSABLE), c, flags=FUSABLE)

    # Adding this leaves the nearest integer, plus the bias, in the lowest bits.
    rounder = 1.5 * 2**fraction + bias
    shifted = fused(x, 1 / math.log(2), rounder)
    power = builder.fsub(shifted, constant(x, rounder))
    rest, series = fused(power, -_LOG_2[1], fused(power, -_LOG_2[0], x)), 1 / math.factorial(degree)
    for k in reversed(range(degree)):
        series = fused(series, rest, 1 / math.factorial(k))
    exponent = builder.bitcast(shifted, bits)
    result = builder.fmul(series, builder.bitcast(builder.shl(exponent, constant(exponent, fraction)), x.type))
    is_tiny = builder.fcmp_ordered("<", x, constant(x, (2 - bias) * math.log(2)))
    return builder.select(is_tiny, constant(x, 0), result)


def _log_add_exp(builder: Any, a: Any, b: Any) -> Any:
    high, low = _extreme(builder, ">", a, b), _extreme(builder, "<", a, b)
    # Equal infinities have no difference.
    gap = builder.select(builder.fcmp_ordered("==", a, b), constant(a, 0), builder.fsub(low, high))
    total = builder.fadd(exponential(builder, gap), constant(a, 1))
    return builder.fadd(high, call_llvm(builder, f"llvm.log.{a.type.intrinsic_name}", a.type, total))


def _plus(builder: Any, ring: Semiring | None, term: Any, total: Any) -> Any:
    if isinstance(_element(term), ir.IntType):  # Under a semiring, these are bools.
        return builder.or_(term, total) if ring else builder.add(term, total)
    if ring is None:
        return builder.fadd(term, total, flags=FUSABLE if isinstance(term.type, ir.VectorType) else ())
    if ring.plus == "logsumexp":
        return _log_add_exp(builder, term, total)
    return _extreme(builder, ">" if ring.plus == "amax" else "<", term, total)


def _times(builder: Any, ring: Semiring | None, factor: Any, other: Any) -> Any:
    factor = _beside(builder, factor, other)
    if isinstance(_element(other), ir.IntType):
        return builder.and_(factor, other) if ring else builder.mul(factor, other)
    if ring is None or ring.times == "mul":
        return builder.fmul(factor, other)
    return builder.fadd(factor, other) if ring.times == "add" else _extreme(builder, "<", factor, other)


@intrinsic
def nothing(typing: Any, ring: Any, pointer: Any, lanes: Any) -> Typed:
    """What a sum starts from: a vector, or with None for `lanes` a scalar."""
    result, known = pointer.dtype if lanes == types.none else VectorType(pointer.dtype, lanes.count), _known(ring)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = context.get_constant_null(result)
        return constant(zero, known.identity) if known and isinstance(pointer.dtype, types.Float) else zero

    return result(ring, pointer, lanes), generate


@intrinsic
def plus(typing: Any, ring: Any, term: Any, total: Any) -> Typed:
    """The term is cast to the total's type."""
    return total(ring, total, total), lambda context, builder, signature, args: _plus(builder, _known(ring), *args[1:])


@intrinsic
def times(typing: Any, ring: Any, factor: Any, other: Any) -> Typed:
    """The factor is a scalar, and is cast to the other's type."""
    signature = other(ring, other.dtype if isinstance(other, VectorType) else other, other)
    return signature, lambda context, builder, signature, args: _times(builder, _known(ring), *args[1:])


@intrinsic
def add_term(typing: Any, ring: Any, factor: Any, vector: Any, total: Any) -> Typed:
    """factor * vector + total. The factor is a vector or a scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if known := _known(ring):
            return _plus(builder, known, _times(builder, known, args[1], args[2]), args[3])
        return _multiply_add(builder, _beside(builder, args[1], args[2]), args[2], args[3])

    return vector(ring, factor, vector, total), generate


@intrinsic
def fold(typing: Any, ring: Any, vector: Any) -> Typed:
    """The sum of a vector's lanes, by halving."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[1]
        while total.type.count > 1:
            total = _plus(builder, _known(ring), *_halves(builder, total))
        return builder.extract_element(total, I32(0))

    return vector.dtype(ring, vector), generate


@intrinsic
def exp(typing: Any, x: Any) -> Typed:
    return x(x), lambda context, builder, signature, args: exponential(builder, args[0])


@intrinsic
def splat(typing: Any, pointer: Any, number: Any, lanes: Any) -> Typed:
    """A vector of the type that `pointer` points at."""
    vector = VectorType(pointer.dtype, lanes.count)
    return vector(pointer, pointer.dtype, lanes), lambda context, builder, _, args: _splat(
        builder, args[1], lanes.count
    )


@intrinsic
def contest(typing: Any, ring: Any, term: Any, entry: Any, best: Any, winners: Any) -> Typed:
    """The best terms so far and their entries. A later term must be better, and the first NaN is the best."""
    result = types.Tuple([best, winners])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, term, entry, best, winners = args
        is_better = builder.fcmp_unordered(">" if NUMBERED[ring.count].plus == "amax" else "<", term, best)
        wins = builder.and_(is_better, builder.fcmp_ordered("ord", best, best))
        found = builder.select(wins, term, best), builder.select(wins, _beside(builder, entry, winners), winners)
        return context.make_tuple(builder, result, found)

    return result(ring, term, winners.dtype, best, winners), generate


@intrinsic
def slope(typing: Any, ring: Any, factor: Any, other: Any) -> Typed:
    """The derivative of times(factor, other) in `factor`. As in torch, equal operands of a minimum share it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (_, a, b), name = args, NUMBERED[ring.count].times
        if name != "minimum":
            return b if name == "mul" else constant(a, 1)
        unless_larger = builder.select(builder.fcmp_ordered(">", a, b), constant(a, 0), constant(a, 1))
        return builder.select(builder.fcmp_ordered("==", a, b), constant(a, 0.5), unless_larger)

    return factor(ring, factor, other), generate


@intrinsic
def times_i(typing: Any, vector: Any) -> Typed:
    """Of complex numbers, each in two lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [lane - 1 if lane % 2 else vector.count + lane + 1 for lane in range(vector.count)]
        return _shuffle(builder, args[0], lanes, builder.fneg(args[0]))

    return vector(vector), generate
