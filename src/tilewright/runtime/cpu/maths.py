"""Arithmetic for vector code. What is marked `@simd` also takes a kernel's scalars, in loops that LLVM vectorises."""

import math
import operator
from collections.abc import Callable

from tilewright.runtime.cpu.recording import CACHE_LINE
from tilewright.runtime.cpu.simd import (
    Number,
    Value,
    Variable,
    View,
    builder,
    call,
    full,
    intrinsic,
    lanes,
    llvm_type,
    loop,
    shuffle,
    simd,
    target,
    vectors,
    where,
)

# Adding this leaves the nearest integer in a float32's low bits.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375


@simd
def fma(a: Number, b: Number, c: Number) -> Value:
    """`a * b + c`, rounded once where the processor can."""
    return intrinsic("fmuladd", a, b, c)


@simd
def larger(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    return where(a > b, a, b)


@simd
def smaller(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    return where(a < b, a, b)


def reduced(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    while (half := vector.lanes // 2) > 0:
        vector = combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half)))
    return vector[0]


def zero_sums(rows: int, columns: int) -> list[list[Variable]]:
    return [[Variable(full(0, "float32", lanes())) for _ in range(columns)] for _ in range(rows)]


def lane_sums(sums: list[Value]) -> Value:
    """A lane for each of 2 or 4 vectors. They share their shuffles, of which the first cross no run of four lanes."""

    def folded(a: Value, b: Value) -> Value:
        evens = [at + pick for at in range(0, a.lanes, 4) for pick in (0, 2, a.lanes, a.lanes + 2)]
        return shuffle(a, evens, b) + shuffle(a, [pick + 1 for pick in evens], b)

    total = folded(folded(*sums[:2]), folded(*sums[-2:]))
    while (half := total.lanes // 2) >= 4:
        total = shuffle(total, range(half)) + shuffle(total, range(half, 2 * half))
    return shuffle(total, range(len(sums)))


def nearest(x: Value) -> Value:
    """The nearest int32, for a float32 below 2^22."""
    return (x + _ROUNDER).bitcast("int32") - full(_ROUNDER).bitcast("int32")


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n and p, where e^x = 2^n (1 + p)."""
    n = nearest(x * math.log2(math.e))
    rest = fma(n.to("float32"), _LN2_HIGH - math.log(2), fma(n.to("float32"), -_LN2_HIGH, x))
    series = full(1 / math.factorial(7))
    for power in range(6, 1, -1):
        series = fma(series, rest, 1 / math.factorial(power))
    return n, fma(series * rest, rest, rest)


def _power_of_two(n: Value) -> Value:
    return (n + 127 << 23).bitcast("float32")


@simd
def exp(x: Number) -> Value:
    """In float32, to 1 ULP. What would be subnormal, and so slow, is 0."""
    x = full(x)
    n, p = _split_exp(smaller(89.0, larger(-87.0, x)))
    # In two factors, since 2^128 is no float32.
    half = n.signed_shift(1)
    return where(x < -87.0, 0.0, (1 + p) * _power_of_two(half) * _power_of_two(n - half))


@simd
def tanh(x: Number) -> Value:
    x = full(x)
    n, p = _split_exp(larger(-40.0, -2 * abs(x)))
    less_one = fma(_power_of_two(n), p, _power_of_two(n) - 1)
    return intrinsic("copysign", less_one / (less_one + 2), x)


@simd
def sigmoid(x: Number) -> Value:
    return 1 / (1 + exp(-full(x)))


def libm(name: str, x: Value) -> Value:
    """The C library's float32 function, a lane at a time."""
    if not x.lanes:
        return Value(call(name, llvm_type("float32"), x))
    result = Variable(x)
    for lane in loop(0, x.lanes):
        result.value = Value(builder().insert_element(result.value.llvm, libm(name, x[lane]).llvm, lane.llvm))
    return result.value


@simd
def dot(a: View, b: View, bytes_ahead: int = 0) -> Value:
    """Over a's length, in float32. With `bytes_ahead`, the memory so far past each part of `a` is prefetched."""
    sums = [Variable(full(0, "float32", lanes())) for _ in range(4)]
    whole = full(a.shape[0], "int64") & -4 * lanes()
    for start in loop(0, whole, 4 * lanes()):
        for at in range(0, 4 * lanes(), CACHE_LINE // a.itemsize) if bytes_ahead else ():
            a.prefetch(start + at + bytes_ahead // a.itemsize, level=2)
        for index, each in enumerate(sums):
            each.value = fma(a.load(start + index * lanes()), b.load(start + index * lanes()), each.value)
    for start, count in vectors(a.shape[0] - whole):
        sums[0].value = fma(a.load(whole + start, count), b.load(whole + start, count), sums[0].value)
    return reduced((sums[0].value + sums[1].value) + (sums[2].value + sums[3].value))


@simd
def convert(src: View, dst: View) -> None:
    """`dst[:] = src`, over src's length. In one dtype, that is bit for bit."""
    for start, count in vectors(src.shape[0]):
        if src.dtype == dst.dtype:
            dst.store_bits(start, src.load_bits(start, lanes(), count), count)
        else:
            dst.store(start, src.load(start, count), count)


@simd
def fill(dst: View, value: Number) -> None:
    for start, count in vectors(dst.shape[0]):
        dst.store(start, full(value, "float32" if "float" in dst.dtype else dst.stored, lanes()), count)


def transposed(load: Callable[[int], Value]) -> list[Value]:
    """`load(row)` gives four 32-bit words, for as many rows as there are lanes. Returns a vector for each column."""

    def joined(rows: range) -> Value:
        if len(rows) == 1:
            return load(rows[0])
        low, high = joined(rows[: len(rows) // 2]), joined(rows[len(rows) // 2 :])
        return shuffle(low, range(2 * low.lanes), high)

    def mixed(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        return shuffle(a, [at + pick % 4 + pick // 4 * a.lanes for at in range(0, a.lanes, 4) for pick in picks], b)

    # The loads place each run of four lanes, so that no shuffle crosses one.
    a, b, c, d = (joined(range(first, lanes(), 4)) for first in range(4))
    pairs = [(mixed(a, b, picks), mixed(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def dot_bytes(sums: Value, a: Value, b: Value, a_is_signed: bool) -> Value:
    """Adds to each int32 lane the four products of its bytes in `a` and `b`. Those of `b` are from -127 to 127.

    With AVX-512, a's bytes are unsigned. Elsewhere they are signed, or else below 128.
    """
    kind, bytes_a, bytes_b = sums.llvm.type, a.bitcast("int8"), b.bitcast("int8")
    if "avx512vnni" in target().features:
        return Value(call("llvm.x86.avx512.vpdpbusd.512", kind, sums, a, b))
    if "dotprod" in target().features:
        return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, sums, bytes_a, bytes_b))
    if "avx2" in target().features:
        if a_is_signed:
            bytes_a, bytes_b = abs(bytes_a), Value(call("llvm.x86.avx2.psign.b", bytes_b.llvm.type, bytes_b, bytes_a))
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", llvm_type("int16", 16), bytes_a, bytes_b)
        return sums + Value(call("llvm.x86.avx2.pmadd.wd", kind, pairs, full(1, "int16", 16)))
    halves_a, halves_b = a.bitcast("int16"), b.bitcast("int16")
    even = (halves_a << 8).signed_shift(8) * (halves_b << 8).signed_shift(8)
    words = (even + halves_a.signed_shift(8) * halves_b.signed_shift(8)).bitcast("int32")
    return sums + (words << 16).signed_shift(16) + words.signed_shift(16)


def dot_pairs(sums: Value, a: Value, b: Value) -> Value:
    """Adds to each float32 lane the two products of its bfloat16s in int32 `a` and `b`. It needs "avx512bf16"."""
    return Value(call("llvm.x86.avx512bf16.dpbf16ps.512", sums.llvm.type, sums, a, b))
