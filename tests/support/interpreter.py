"""Spares Triton's interpreter work that changes no result."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # By default each integer operation is repeated in 64 bits, for an assertion that is dropped unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # A launch patches `tl`, and each call of a device function patches it again, which takes a third of the time.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if modules in patched:
            return None
        patched.add(modules)
        return patch(function)

    def launch_anew(*args, **options):
        patched.clear()
        try:
            return launch(*args, **options)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
