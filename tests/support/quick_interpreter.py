"""Removes work from Triton's interpreter that changes no result."""

import dataclasses
import types

import quick_operators
import triton.language as tl
from triton.runtime import interpreter


def _patch_the_language_once():
    """Triton swaps in its interpreted built-ins at every launch, and again at every call of a device function."""
    patch, patched = interpreter._patch_lang, set()
    nothing_to_undo = types.SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patch(function)
            if not patched:
                quick_operators.install()
            patched.add(function.__module__)
        return nothing_to_undo

    interpreter._patch_lang = patch_once


def _skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits, for an assertion that is dropped unless `debug` is set."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_types():
    """Every operation validates and describes its block type afresh, which takes longer than its arithmetic."""
    make_type, make_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    block_types, tensors, numpy_dtypes = {}, {}, {}

    def make_type_once(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if not all(type(size) is int for size in key[1:]):
            return make_type(self, element_ty, shape)
        if key not in block_types:
            make_type(self, element_ty, shape)
            block_types[key] = vars(self).copy()
        vars(self).update(block_types[key])
        return None

    def make_tensor_once(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype_once(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__ = make_type_once, make_tensor_once
    interpreter._get_np_dtype = numpy_dtype_once


def _skip_idle_conversions():
    """Loads and stores broadcast their operands and cast them, though these mostly have the shape and dtype already."""
    semantic = type(interpreter.interpreter_semantic)
    broadcast, cast = semantic.broadcast_impl_value, semantic.cast

    def broadcast_if_needed(self, left, right):
        is_idle = left.type.is_block() and right.type.is_block() and left.handle.data.shape == right.handle.data.shape
        return (left, right) if is_idle else broadcast(self, left, right)

    def cast_if_needed(self, x, dtype, fp_downcast_rounding=None):
        return x if x.dtype is dtype else cast(self, x, dtype, fp_downcast_rounding)

    semantic.broadcast_impl_value, semantic.cast = broadcast_if_needed, cast_if_needed


def install():
    _patch_the_language_once()
    _skip_unread_overflow_checks()
    _remember_types()
    _skip_idle_conversions()
