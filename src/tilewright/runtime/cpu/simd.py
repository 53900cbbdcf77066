"""Vector code, written as Python that emits LLVM's instructions.

A function marked `@simd` runs once, while a kernel that calls it is compiled. It gets a `Value` for each number that is
known only at run time, a `View` for each array, and any constant as itself. So its own `for` and `if` unroll and
specialise, and its lists of vectors are registers. `loop`, `when` and `Variable` are their run-time counterparts.
"""

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from tilewright.runtime.cpu.targets import Target

# Kernels call it with their own numbers, where it sees Values.
Function = Callable[..., Any]
Number = Any  # a Value, or a Python number

_LLVM_TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType(), "bool": ir.IntType(1), "half": ir.HalfType()}
_LLVM_TYPES |= {f"int{bits}": ir.IntType(bits) for bits in (8, 16, 32, 64)}
_NAMES = {str(kind): name for name, kind in _LLVM_TYPES.items()}
# As what each other dtype lies in memory.
_STORED = {"float16": "int16", "bfloat16": "int16", "float8_e4m3fn": "int8", "uint8": "int8"}
_RANKS = ["bool", "int8", "int16", "int32", "int64", "float32", "float64"]
_BYTES = ir.IntType(8).as_pointer()

simd_functions: list[Callable[..., Any]] = []
_emitting: list[tuple[ir.IRBuilder, Target]] = []


def simd(function: Function) -> Function:
    """Lets kernels call `function`, by position. It returns None, a scalar, a view or a tuple of those."""
    simd_functions.append(function)
    return function


@contextmanager
def emitting(builder: ir.IRBuilder, target: Target) -> Iterator[None]:
    _emitting.append((builder, target))
    try:
        yield
    finally:
        _emitting.pop()


def builder() -> ir.IRBuilder:
    return _emitting[-1][0]


def target() -> Target:
    return _emitting[-1][1]


@simd
def lanes() -> int:
    """How many 32-bit values fill a register."""
    return target().lanes


def llvm_type(dtype: str, lanes: int = 0) -> ir.Type:
    return ir.VectorType(_LLVM_TYPES[dtype], lanes) if lanes else _LLVM_TYPES[dtype]


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        return Value(getattr(builder(), on_floats if a.is_float else on_integers)(a.llvm, b.llvm))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = alike(self, other)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Value((on_floats if a.is_float else builder().icmp_signed)(symbol, a.llvm, b.llvm))

    return apply


class Value:
    """A scalar or a vector. A scalar takes a vector's dtype and lanes. `>>` shifts zeros in, and `//` truncates."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        self.lanes: int = getattr(llvm.type, "count", 0)
        self.dtype = _NAMES[str(llvm.type.element if self.lanes else llvm.type)]
        self.is_float = self.dtype in ("float32", "float64", "half")
        self.bits = {"bool": 1, "half": 16}.get(self.dtype) or 8 * np.dtype(self.dtype).itemsize

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.llvm)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("this is known only at run time; use `when` or `where`")

    def __getitem__(self, lane: Number) -> "Value":
        return Value(builder().extract_element(self.llvm, full(lane, "int32").llvm))

    def to(self, dtype: str, signed: bool = True) -> "Value":
        """The same number. A float becomes an integer by truncation, and must fit."""
        if dtype == self.dtype:
            return self
        wanted, signed = Value(ir.Constant(llvm_type(dtype, self.lanes), None)), signed and self.dtype != "bool"
        if self.is_float != wanted.is_float:
            name = "fptosi" if self.is_float else "sitofp" if signed else "uitofp"
        elif wanted.bits < self.bits:
            name = "fptrunc" if self.is_float else "trunc"
        else:
            name = "fpext" if self.is_float else "sext" if signed else "zext"
        return Value(getattr(builder(), name)(self.llvm, wanted.llvm.type))

    def bitcast(self, dtype: str) -> "Value":
        """The same bits, in as many lanes as they fill."""
        count = max(self.lanes, 1) * self.bits // Value(ir.Constant(llvm_type(dtype), None)).bits
        return Value(builder().bitcast(self.llvm, llvm_type(dtype, count if self.lanes or count > 1 else 0)))


def full(value: Number, dtype: str = "float32", lanes: int = 0) -> Value:
    """`value` in `dtype`, and in each of `lanes` if it is a scalar."""
    if not isinstance(value, Value):
        if dtype == "float32":
            (value,) = struct.unpack("f", struct.pack("f", value))
        element = ir.Constant(llvm_type(dtype), float(value) if "float" in dtype else int(value))
        return Value(ir.Constant(llvm_type(dtype, lanes), [element] * lanes) if lanes else element)
    value = value.to(dtype)
    if value.lanes or not lanes:
        return value
    empty = ir.Constant(llvm_type(dtype, lanes), ir.Undefined)
    return shuffle(Value(builder().insert_element(empty, value.llvm, full(0, "int32").llvm)), [0] * lanes)


def constant(values: Sequence[float], dtype: str = "int32") -> Value:
    return Value(ir.Constant(llvm_type(dtype, len(values)), [full(value, dtype).llvm for value in values]))


def alike(*numbers: Number) -> list[Value]:
    """All in one dtype and count of lanes: the vectors', or else the widest."""
    values = [number for number in numbers if isinstance(number, Value)]
    dtypes = [value.dtype for value in [value for value in values if value.lanes] or values] or ["int64"]
    if any(isinstance(number, float) for number in numbers):
        dtypes.append("float32")
    dtype, count = max(dtypes, key=_RANKS.index), max((value.lanes for value in values), default=0)
    return [full(number, dtype, count) for number in numbers]


def shuffle(a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
    """Lanes of `a`, numbered on into `b`."""
    return Value(builder().shuffle_vector(a.llvm, (a if b is None else b).llvm, constant(picks).llvm))


def where(condition: Number, a: Number, b: Number) -> Value:
    a, b = (full(each, each.dtype, condition.lanes) for each in alike(a, b))
    return Value(builder().select(condition.llvm, a.llvm, b.llvm))


def call(name: str, result: ir.Type, *arguments: Value | ir.Value) -> ir.Value:
    """One of LLVM's intrinsics or of the C library's functions, by its whole name."""
    raw = [each.llvm if isinstance(each, Value) else each for each in arguments]
    module = builder().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [x.type for x in raw]), name)
    return builder().call(function, raw)


def _suffix(value: Value) -> str:
    return f"v{value.lanes}" * (value.lanes > 0) + f"{'f' if value.is_float else 'i'}{value.bits}"


def intrinsic(name: str, *numbers: Number) -> Value:
    """One of LLVM's that works lane by lane, such as "sqrt"."""
    values = alike(*numbers)
    return Value(call(f"llvm.{name}.{_suffix(values[0])}", values[0].llvm.type, *values))


class Variable:
    """A value that a `loop` or a `when` may change."""

    def __init__(self, first: Number) -> None:
        (self._first,) = alike(first)
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._first.llvm.type)
        self.value = self._first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Number) -> None:
        builder().store(full(new, self._first.dtype, self._first.lanes).llvm, self._slot)


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """`range` at run time, upwards."""
    index = Variable(full(start, "int64"))
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch((index.value < stop).llvm, body, end)
    builder().position_at_end(body)
    yield index.value
    index.value += step
    builder().branch(test)
    builder().position_at_end(end)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def vectors(length: Number) -> Iterator[tuple[Value, Value | None]]:
    """Where each vector of `length` elements starts, and for the short last one, the `count` to load and store."""
    length = full(length, "int64")
    whole = length & -lanes()
    for start in loop(0, whole, lanes()):
        yield start, None
    with when(whole < length):
        yield whole, length - whole


def first_lanes(count: Number, width: int = 0) -> Value:
    """A mask that is set in the lanes below `count`."""
    return constant(range(width or lanes())) < count


class View:
    """An array whose last axis has no gaps. Strides are in bytes. No index is checked, and none may be negative.

    Kernels index it alike: an integer for each leading axis, and then perhaps a slice with no step.
    Narrow floats read as float32, and are rounded when written. Narrow integers read as int32.
    """

    def __init__(self, data: ir.Value, dtype: str, shape: Sequence[Number], strides: Sequence[Number] = ()) -> None:
        self.data, self.dtype, self.shape, self.stored = data, dtype, tuple(shape), _STORED.get(dtype, dtype)
        self.itemsize = np.dtype(self.stored).itemsize
        self.strides = (*strides, self.itemsize)

    def __len__(self) -> int:
        """Vector code, where a length may be a Value, takes `shape[0]` instead."""
        return operator.index(self.shape[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self[index[0]][index[1:]] if len(index) > 1 else self[index[0]]
        if isinstance(index, slice):
            start, stop = index.start, self.shape[0] if index.stop is None else index.stop
            shape = stop if start is None else stop - start, *self.shape[1:]
            return View(self.address(0 if start is None else start), self.dtype, shape, self.strides[:-1])
        if len(self.shape) > 1:
            return View(self.address(index), self.dtype, self.shape[1:], self.strides[1:-1])
        return widened(self.load_bits(index, 0), self.dtype)

    def __setitem__(self, index: Any, value: Number) -> None:
        if isinstance(index, tuple):
            (self[index[:-1]] if len(index) > 1 else self)[index[-1]] = value
        else:
            self.store(index, value)

    def address(self, index: Number) -> ir.Value:
        return builder().gep(self.data, [(full(index, "int64") * self.strides[0]).llvm])

    def load(self, index: Number, count: Number = None, width: int = 0) -> Value:
        """A vector from `index` on, of a register's lanes or `width`. Lanes from `count` on are 0, and not read."""
        return widened(self.load_bits(index, width or lanes(), count), self.dtype)

    def load_bits(self, index: Number, width: int, count: Number = None) -> Value:
        zeros = full(0, self.stored, width)
        pointer = builder().bitcast(self.address(index), zeros.llvm.type.as_pointer())
        if count is None:
            return Value(builder().load(pointer, align=1))
        name = f"llvm.masked.load.{_suffix(zeros)}.p0"
        return Value(call(name, zeros.llvm.type, pointer, full(1, "int32"), first_lanes(count, width), zeros))

    def store(self, index: Number, value: Number, count: Number = None) -> None:
        self.store_bits(index, narrowed(value, self.dtype), count)

    def store_bits(self, index: Number, bits: Value, count: Number = None) -> None:
        pointer = builder().bitcast(self.address(index), bits.llvm.type.as_pointer())
        if count is None:
            builder().store(bits.llvm, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(bits)}.p0"
            call(name, ir.VoidType(), bits, pointer, full(1, "int32"), first_lanes(count, bits.lanes))

    def gather(self, indices: Value) -> Value:
        found = full(0, self.stored, indices.lanes).llvm
        for lane in range(indices.lanes):
            found = builder().insert_element(found, self.load_bits(indices[lane], 0).llvm, full(lane, "int32").llvm)
        return widened(Value(found), self.dtype)

    def prefetch(self, index: Number, level: int = 1) -> None:
        """Into that level of cache. `index` may be out of range."""
        call("llvm.prefetch.p0", ir.VoidType(), self.address(index), *(full(x, "int32") for x in (0, 4 - level, 1)))


@simd
def reshaped(view: View, dtype: str, *shape: Number) -> View:
    """The memory from a view's start on, as a contiguous array."""
    strides = [np.dtype(_STORED.get(dtype, dtype)).itemsize]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return View(view.data, dtype, shape, strides[:-1])


def table(values: np.ndarray) -> View:
    """A vector that is compiled into the kernel."""
    module, data = builder().module, bytearray(values.tobytes())
    variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(data)), module.get_unique_name("table"))
    variable.initializer, variable.global_constant = ir.Constant(variable.value_type, data), True
    variable.linkage, variable.unnamed_addr, variable.align = "private", True, 64
    return View(builder().bitcast(variable, _BYTES), values.dtype.name, (values.size,))


def widened(bits: Value, dtype: str) -> Value:
    """The number that `dtype` stores as `bits`."""
    if dtype == "bfloat16":
        return (bits.to("int32", signed=False) << 16).bitcast("float32")
    if dtype == "float16" and target().architecture:
        return bits.bitcast("half").to("float32")
    if dtype in ("float16", "float8_e4m3fn"):
        exponent, mantissa, special = (5, 10, 0x7C00) if dtype == "float16" else (4, 3, 0x7F)
        word = bits.to("int32", signed=False)
        size, sign = word & 2 ** (exponent + mantissa) - 1, word >> exponent + mantissa << 31
        bias = 2 ** (exponent - 1) - 1
        # Subnormals go through an integer, since arithmetic on a subnormal float32 can take a hundred cycles.
        small = (size.to("float32") * 2.0 ** (1 - bias - mantissa)).bitcast("int32")
        moved = size << 23 - mantissa
        large = where(size >= special, moved | 0x7F800000, moved + (127 - bias << 23))
        return (where(size < 2**mantissa, small, large) | sign).bitcast("float32")
    return bits.to("int32", signed=dtype != "uint8") if bits.bits < 32 and dtype != "bool" else bits


def narrowed(value: Number, dtype: str) -> Value:
    """The bits of `value` in `dtype`, to nearest even. What is past fp8's range becomes NaN."""
    if "float" not in dtype or dtype not in _STORED:
        return full(value, _STORED.get(dtype, dtype))
    value = full(value)
    word = value.bitcast("int32")
    if dtype == "bfloat16":
        return where(value != value, 0x7FC0, (word + 0x7FFF + (word >> 16 & 1) >> 16)).to("int16")
    if dtype == "float16" and target().architecture:
        return value.to("half").bitcast("int16")
    exponent, mantissa, overflow, nan = (5, 10, 0x7C00, 0x7E00) if dtype == "float16" else (4, 3, 0x7F, 0x7F)
    size, dropped, bias = word & 0x7FFFFFFF, 23 - mantissa, 2 ** (exponent - 1) - 1
    normal = size + (2 ** (dropped - 1) - 1 - (127 - bias << 23)) + (size >> dropped & 1) >> dropped
    # Adding this leaves a subnormal's digits, rounded, in the low bits.
    magic = full(2.0 ** (dropped + 1 - bias))
    small = (abs(value) + magic).bitcast("int32") - magic.bitcast("int32")
    bits = where(abs(value) < 2.0 ** (1 - bias), small, where(normal < overflow, normal, overflow))
    return (where(value != value, nan, bits) | word >> 31 << exponent + mantissa).to(_STORED[dtype])
