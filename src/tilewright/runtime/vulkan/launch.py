"""Launches a Slang shader on arrays. A shader reaches them by their addresses, so there is nothing to bind."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.runtime.shader.launch import Call, Operand, Operands, Params, Variant

__all__ = ["Operand", "Operands", "Traits", "launch"]


class Traits(NamedTuple):
    """What a launch rule and a shader may know about a Vulkan adapter."""

    matrix: tuple[int, int, int]  # the (m, n, k) of one cooperative matrix multiply
    tile: int  # the side of the smallest square that whole matrices of each role cover
    lanes: int
    shared_bytes: int
    num_sms: int
    float_atomics: bool
    grid_limit: int
    push_bytes: int
    is_gpu: bool

    @property
    def stage_units(self) -> int:
        """The workgroup memory that matrices.slang leaves a kernel, in its units of 16 bytes."""
        return (self.shared_bytes - 4 * self.tile**2) // 16


def launch(
    shader: Path,
    groups: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object],
    params: Params | None = None,
) -> None:
    """Queue `groups` workgroups of `constants["THREADS"]` threads. They see all that earlier launches wrote.

    Constants are compiled in. Params are not: an int is a uint, a float a float and a `np.int32` an int.
    """
    if groups == 0:
        return
    call = Call(groups, reads, writes, params)
    addresses = {
        f"{name}_address": array.allocation.buffers[0].device_address + array.offset * array.dtype.itemsize
        for name, array in call.arrays.items()
    }
    addresses["lanes_flag"] = call.device.lanes_flag.device_address
    variant = Variant(
        shader,
        tuple(call.binding(name, name in writes) for name in call.arrays),
        call.absent,
        tuple(constants.items()),
        # Addresses come first, so that no field needs padding.
        (*((name, "uint64_t") for name in addresses), *call.scalar_types("uint", "int", "float")),
        call.traits,
    )
    call.device.dispatch(variant, [*addresses.values(), *call.scalars.values()], call.grid, call.allocations)
