"""The Vulkan adapters of this machine, best first, and what their tensor cores take.

This asks the Vulkan loader directly: slangpy does not tell tile shapes, and importing it imports torch.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.once import once

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION_1_2 = 1 << 22 | 2 << 12
# Values of VkStructureType, VkPhysicalDeviceType, VkComponentTypeKHR and VkScopeKHR.
_INSTANCE, _CORE_1_1, _PROPERTIES_2, _MATRIX, _NV_SMS = 1, 50, 1000059001, 1000506001, 1000154001
_OTHER, _INTEGRATED, _DISCRETE, _VIRTUAL, _CPU = range(5)
_FLOAT16, _FLOAT32 = 0, 1
_SUBGROUP = 3
# Kernels move tiles in units of 8 values.
_SIDES = {8, 16, 32}
_RANKING = (_DISCRETE, _INTEGRATED, _VIRTUAL, _OTHER, _CPU)
# Every struct that is read here starts with its type and a pointer to the next. Offsets count from there.
_HEADER = struct.Struct("IP")
_EXTENSION_BYTES, _MATRIX_BYTES, _PROPERTIES_BYTES = 260, 56, 1024


class Adapter(NamedTuple):
    name: str
    kind: int
    identity: bytes  # what slangpy calls its LUID
    tiles: tuple[tuple[int, int, int], ...]  # each (m, n, k) with float16 operands and float32 sums
    lanes: int
    shared_bytes: int
    largest_buffer: int
    num_sms: int | None


@once
def adapters() -> list[Adapter]:
    """Those with cooperative matrices come first."""
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError:
        return []
    instance = ctypes.c_void_p()
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", 0, 0, 0, 0, 0, 0, _VERSION_1_2))
    request = struct.pack("IPIPIPIP", _INSTANCE, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    try:
        handles = _listed(functools.partial(loader.vkEnumeratePhysicalDevices, instance), bytes(struct.calcsize("P")))
        found = [_inspect(loader, instance, ctypes.c_void_p(*struct.unpack("P", handle))) for handle in handles]
    finally:
        loader.vkDestroyInstance(instance, None)
    return sorted(found, key=lambda adapter: (not adapter.tiles, _RANKING.index(adapter.kind)))


def describe(index: int) -> DeviceInfo:
    adapter = adapters()[index]
    is_gpu = adapter.kind != _CPU
    description = f"{adapter.name} (cooperative matrices{'' if is_gpu else ', software'})"
    return DeviceInfo(f"vulkan:{index}", "vulkan", description, is_gpu)


def _inspect(loader: Any, instance: ctypes.c_void_p, handle: ctypes.c_void_p) -> Adapter:
    listed = _listed(
        functools.partial(loader.vkEnumerateDeviceExtensionProperties, handle, None), bytes(_EXTENSION_BYTES)
    )
    extensions = {entry.partition(b"\0")[0] for entry in listed}
    counts_sms = b"VK_NV_shader_sm_builtins" in extensions
    sms = _struct(_NV_SMS)
    core = _struct(_CORE_1_1, sms if counts_sms else None)
    basics = _struct(_PROPERTIES_2, core)
    loader.vkGetPhysicalDeviceProperties2(handle, basics)
    kind, name, shared_bytes = struct.unpack_from("=16xI256s236xI", basics, _HEADER.size)
    uuid, luid, has_luid, lanes, largest = struct.unpack_from("=16s16x8s4xII36xQ", core, _HEADER.size)
    return Adapter(
        name.partition(b"\0")[0].decode(errors="replace"),
        kind,
        luid + bytes(8) if has_luid else uuid,
        _tiles(loader, instance, handle) if b"VK_KHR_cooperative_matrix" in extensions else (),
        lanes,
        shared_bytes,
        largest,
        struct.unpack_from("I", sms, _HEADER.size)[0] if counts_sms else None,
    )


def _tiles(loader: Any, instance: ctypes.c_void_p, handle: ctypes.c_void_p) -> tuple[tuple[int, int, int], ...]:
    loader.vkGetInstanceProcAddr.restype = ctypes.c_void_p
    address = loader.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    if not address:
        return ()
    query = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(address)
    listed = _listed(functools.partial(query, handle), _HEADER.pack(_MATRIX, 0).ljust(_MATRIX_BYTES, b"\0"))
    entries = (struct.unpack_from("9I", entry, _HEADER.size) for entry in listed)
    wanted = (_FLOAT16, _FLOAT16, _FLOAT32, _FLOAT32, False, _SUBGROUP)
    return tuple(entry[:3] for entry in entries if entry[3:] == wanted and set(entry[:3]) <= _SIDES)


def _struct(kind: int, following: Any = None) -> Any:
    header = _HEADER.pack(kind, 0 if following is None else ctypes.addressof(following))
    return ctypes.create_string_buffer(header, _PROPERTIES_BYTES)


def _listed(query: Callable[..., int], blank: bytes) -> list[bytes]:
    """Vulkan's two calls: one for the count, and one to fill that many entries."""
    count, size = ctypes.c_uint32(), len(blank)
    if query(ctypes.byref(count), None) < 0:
        return []
    entries = ctypes.create_string_buffer(blank * count.value)
    if query(ctypes.byref(count), entries) < 0:
        return []
    return [entries.raw[index * size : (index + 1) * size] for index in range(count.value)]
