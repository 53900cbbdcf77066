"""Sends the commonest operations of Triton's interpreter straight to NumPy.

The first use of an operation on given types and constants takes Triton's own path, with all its checks. That path is
skipped from then on only if the types are ones that NumPy promotes alike, and NumPy gave the same bits.

A `_..._form` takes the operands, and returns a function of their data, or None where only Triton knows the rule.
"""

from functools import partial

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "mod": np.fmod,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
    "rshift": np.right_shift,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_SIGNED = {"int32": np.int32, "int64": np.int64}
_NUMBERS = _SIGNED | {"uint32": np.uint32, "uint64": np.uint64, "fp32": np.float32}
_CONVERTIBLE = _NUMBERS | {"fp16": np.float16, "uint8": np.uint8, "uint16": np.uint16}


def _promote_alike(*operands):
    """Numbers of one dtype, or signed ones of two. A Python number takes the dtype of the tensor beside it."""
    names = {x.dtype.name for x in operands if type(x) is tl.tensor}
    if float in map(type, operands):
        return names == {"fp32"}
    return names == _SIGNED.keys() or (len(names) == 1 and names <= _NUMBERS.keys())


def _binary_form(function, left, right):
    kinds = [x.dtype.name if type(x) is tl.tensor else "int64" if type(x) is int else None for x in (left, right)]
    if function is np.add and type(left) is tl.tensor and left.dtype.is_ptr() and kinds[1] in _SIGNED:
        size = np.uint64(max(left.dtype.element_ty.primitive_bitwidth // 8, 1))
        return lambda pointers, offsets: pointers + size * np.atleast_1d(offsets).astype(np.uint64)
    if kinds == ["int1", "int1"] and function in (np.bitwise_and, np.bitwise_or):
        return function if left.type.is_block() == right.type.is_block() else None
    return function if _promote_alike(left, right) else None


def _reflected_form(function, right, left):
    return (lambda b, a: function(a, b)) if _promote_alike(left, right) else None


def _where_form(condition, chosen, other):
    is_mask = type(condition) is tl.tensor and condition.dtype.name == "int1"
    return np.where if is_mask and _promote_alike(chosen, other) else None


def _cast_form(x, dtype):
    if x.dtype == dtype:
        return lambda data, _: data
    if {x.dtype.name, dtype.name} <= _CONVERTIBLE.keys():
        return lambda data, _: data.astype(_CONVERTIBLE[dtype.name])
    return None


def _index_form(x, index):
    return (lambda data, index: data[index]) if x.type.is_block() else None


def _remember(form, data, expected):
    """`form` with the fields of its result, if it gives what Triton did."""
    if form is None:
        return None
    try:
        ours, theirs = form(*data), expected.handle.data
    except (TypeError, IndexError, OverflowError):
        return None
    if (ours.dtype, ours.shape, ours.tobytes()) != (theirs.dtype, theirs.shape, theirs.tobytes()):
        return None
    return form, vars(expected.handle) | {"data": None}, vars(expected) | {"handle": None}


def _quicken(owner, name, form_for):
    checked, known = getattr(owner, name), {}

    def operation(*given, **options):
        operands = [x.value if type(x) is tl.constexpr else x for x in given]
        key = tuple([(x.type.name, x.handle.dtype.name) if type(x) is tl.tensor else repr(x) for x in operands])
        data = [x.handle.data if type(x) is tl.tensor else x for x in operands]
        if not options and (shortcut := known.get(key)):
            form, handle_fields, tensor_fields = shortcut
            handle, result = object.__new__(TensorHandle), object.__new__(tl.tensor)
            handle.__dict__ = handle_fields | {"data": form(*data), "attr": {}}
            result.__dict__ = tensor_fields | {"handle": handle}
            return result
        result = checked(*given, **options)
        if not options and key not in known:
            known[key] = _remember(form_for(*operands), data, result)
        return result

    setattr(owner, name, operation)


def install():
    """Call this once the interpreter has put in its own built-ins."""
    for name, function in _OPERATORS.items():
        _quicken(tl.tensor, f"__{name}__", partial(_binary_form, function))
    for name in ("add", "sub", "mul", "truediv"):
        _quicken(tl.tensor, f"__r{name}__", partial(_reflected_form, _OPERATORS[name]))
    _quicken(tl.tensor, "to", _cast_form)
    _quicken(tl.tensor, "__getitem__", _index_form)
    _quicken(tl, "where", _where_form)
