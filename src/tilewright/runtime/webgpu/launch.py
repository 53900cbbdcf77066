"""Launches a shader on arrays: works out its variant, its bindings and its grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.runtime.faults import Fault
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Call, Operand, Operands, Params, Variant
from tilewright.runtime.webgpu import aliases
from tilewright.runtime.webgpu.native import implementation
from tilewright.runtime.webgpu.shader import Features
from tilewright.spec import ceil_div, format_bytes

__all__ = ["Operand", "Operands", "launch", "segments"]


def launch(
    shader: Path,
    groups: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object],
    params: Params | None = None,
    fault: Fault | None = None,
) -> None:
    """Queue `groups` workgroups of `constants["THREADS"]` threads.

    Constants are compiled in. Params are not: an int is a u32, a float an f32 and a `np.int32` an i32.
    """
    if groups == 0:
        return
    call = Call(groups, reads, writes, params)
    device, traits = call.device, call.traits
    # WebGPU refuses a buffer that one dispatch binds both read-only and writable.
    written = [array.allocation for name, array in call.arrays.items() if name in writes]
    bindings, buffers = [], []
    for name, array in call.arrays.items():
        spanned, call.scalars[f"{name}_base"] = segments(array)
        bindings.append(call.binding(name, array.allocation in written, len(spanned)))
        buffers += spanned
    if (needed := len(buffers) + bool(fault)) > traits.binding_count:
        raise UnsupportedError(
            f"these arrays need {needed} bindings of {format_bytes(traits.binding_bytes)}, "
            f"and {device.info.name} allows {traits.binding_count} in one launch"
        )
    shared: aliases.Aliases = ()
    if not implementation.ALLOWS_ALIASES and sum(map(call.allocations.count, written)) > len(written):
        shared = aliases.share(bindings, buffers, call.allocations)
    variant = Variant(
        shader,
        tuple(bindings),
        call.absent,
        tuple(constants.items()),
        call.scalar_types("u32", "i32", "f32"),
        Features(traits.subgroups, traits.float_atomics, traits.immediate_bytes, shared),
        fault.code if fault else 0,
    )
    device.dispatch(variant, buffers, list(call.scalars.values()), call.grid, call.allocations)


def segments(array: Array) -> tuple[list[Any], int]:
    """The buffers that hold an array, and the index of its first element in the first of them."""
    per_segment = array.allocation.segment_bytes // array.dtype.itemsize
    first, base = divmod(array.offset, per_segment)
    return array.allocation.buffers[first : first + max(ceil_div(base + array.size, per_segment), 1)], base
