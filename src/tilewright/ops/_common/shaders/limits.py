"""A WebGPU launch for kernels that may bind more buffers than an adapter allows, or outlast its watchdog.

Within those limits it is the plain launch, with the same shader. The kernel includes `limits.wgsl`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.runtime.faults import Fault
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Call, Operand, Operands, Params
from tilewright.runtime.webgpu.launch import launch, segments
from tilewright.spec import ceil_div

_UNIT_BYTES = 16


class Watchdog(NamedTuple):
    flops: int  # the most in one dispatch


@launch_rule("webgpu.watchdog")
def watchdog(device: Any) -> Watchdog:
    """Windows resets a GPU after 2 s. These take that long at 275 GFLOP/s, and at 34."""
    return Watchdog(1 << 39 if device.gpu.adapter.info["adapter_type"] == "DiscreteGPU" else 1 << 36)


def launch_within_limits(
    shader: Path,
    groups: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object],
    params: Params | None = None,
    fault: Fault | None = None,
    group_flops: int = 0,
    flops: int | None = None,
) -> None:
    """`group_flops` bounds the work of a workgroup. `flops` bounds that of all, where they cannot all have so much."""
    if groups == 0:
        return
    inputs, outputs = _arrays(reads), _arrays(writes)
    device = next(iter(outputs.values())).owner
    excess = sum(map(_bindings, (*inputs.values(), *outputs.values()))) + bool(fault) - device.traits().binding_count
    if excess > 0:
        reads, guest_constants, bases = _share_bindings(reads, excess)
        constants, params = {**constants, **guest_constants}, {**(params or {}), **bases}
    total = groups * group_flops if flops is None else flops
    if total <= (most := watchdog(device).flops if total else 1):
        launch(shader, groups, reads=reads, writes=writes, constants=constants, params=params, fault=fault)
        device.count_work(total, most)
        return
    step, constants = ceil_div(groups, ceil_div(groups, max(most // group_flops, 1))), {**constants, "SLICED": True}
    for first in range(0, groups, step):
        count, own = min(step, groups - first), {**(params or {}), "first_group": first}
        launch(shader, count, reads=reads, writes=writes, constants=constants, params=own, fault=fault)
        device.count_work(count * group_flops, most)


def _arrays(operands: Operands) -> dict[str, Array]:
    arrays = {name: each.array if isinstance(each, Operand) else each for name, each in operands.items()}
    return {name: array for name, array in arrays.items() if array is not None}


def _bindings(array: Array) -> int:
    return len(segments(array)[0])


def _share_bindings(reads: Operands, excess: int) -> tuple[Operands, dict[str, object], dict[str, int]]:
    """Makes guests of some operands, which are read through a host's binding. Gives the reads, constants and params.

    An array that is bound twice needs no copy. After those, the smallest are copied into one bundle.
    """
    operands = {name: each if isinstance(each, Operand) else Operand(each) for name, each in reads.items()}
    arrays, hosts = _arrays(reads), {}
    by_words = {id(array): name for name, array in arrays.items() if operands[name].lanes == 1}
    for name, array in arrays.items():
        if operands[name].lanes > 1 and id(array) in by_words:
            hosts[name] = by_words[id(array)]
            excess -= _bindings(array)
    if excess > 0:
        others = sorted((name for name in arrays if name not in hosts), key=lambda name: arrays[name].nbytes)
        moved = {id(arrays[name]): arrays[name] for name in others[: excess + 1]}
        bundle, copies = _bundle(moved)
        for name, array in arrays.items():
            if id(array) in copies:
                operands[name], hosts[name] = operands[name]._replace(array=copies[id(array)]), "bundle"
        operands["bundle"] = Operand(bundle, raw=True)
    call = Call(1, operands, {}, None)
    guests = {name: call.binding(name, writable=False) for name in hosts}
    # The bundle is bound from its start, and any other host from the segment where its guest starts too.
    bases = {name: call.arrays[name].offset if hosts[name] == "bundle" else segments(arrays[name])[1] for name in hosts}
    return (
        {name: operand for name, operand in operands.items() if name not in hosts},
        {**guests, "GUESTS": tuple((guests[name], host) for name, host in hosts.items())},
        {f"{name}_base": base for name, base in bases.items()},
    )


def _bundle(arrays: dict[int, Array]) -> tuple[Array, dict[int, Array]]:
    """An array of words that holds a copy of each, and those copies."""
    device = next(iter(arrays.values())).owner
    sizes = [_UNIT_BYTES * ceil_div(array.nbytes, _UNIT_BYTES) for array in arrays.values()]
    bundle, copies, start = device.empty((sum(sizes) // 4,), "int32"), {}, 0
    for (key, array), size in zip(arrays.items(), sizes, strict=True):
        copies[key] = Array(device, bundle.allocation, start // array.dtype.itemsize, array.shape, array.dtype)
        device.convert(array, copies[key])
        start += size
    return bundle, copies
