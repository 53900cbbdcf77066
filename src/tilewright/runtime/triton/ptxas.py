"""Works around a ptxas bug that gives wrong results on Hopper, in kernels with many wgmma instructions in a loop.

Before CUDA 13.1, ptxas computes the descriptors of shared-memory operands ahead of a loop, and where they outnumber
its uniform registers it can leave one undefined: the kernel reads the wrong memory. With the address of shared memory
written in as a number, each descriptor is a constant, and needs no register.
"""

import functools
import hashlib
import re
from typing import Any, TypeVar

import triton
from triton.runtime.cache import get_cache_manager

from tilewright.errors import UnsupportedError

Kernel = TypeVar("Kernel")

_FIXED_IN_PTX = (9, 1)
# Hopper keeps the first kilobyte for the system. The kernel stops with an error if that is ever not so.
_CONSTANT_ADDRESS = (
    r"{ .reg .b32 start; .reg .pred moved; mov.b32 start, global_smem; setp.ne.u32 moved, start, 1024; @moved trap; }"
    r" \1 1024;"
)
_marked: set[int] = set()


def ptxas_workaround(kernel: Kernel) -> Kernel:
    """Marks a kernel. Each of its variants is then compiled twice."""
    _marked.add(id(kernel))
    return kernel


def workaround_options(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, str]:
    if id(kernel) not in _marked:
        return {}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = False
        binary = kernel.warmup(*args, grid=(1,), **options)
    return override_for(binary.asm["ptx"]) if "ptx" in binary.asm else {}


@functools.lru_cache(maxsize=64)
def override_for(ptx: str) -> dict[str, str]:
    """The options that make Triton assemble a patched copy of `ptx`, if it needs one."""
    version = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if "wgmma" not in ptx or (version and tuple(map(int, version.groups())) >= _FIXED_IN_PTX):
        return {}
    patched, count = re.subn(r"(mov\.[bu]32\s+%r\d+,)\s+global_smem;", _CONSTANT_ADDRESS, ptx)
    if version is None or count == 0 or count != len(re.findall(r",\s*global_smem\b", ptx)):
        raise UnsupportedError(
            f"Triton {triton.__version__} assembles for Hopper with a ptxas that can miscompile this kernel, and "
            "Tilewright's workaround does not match its PTX; install Triton 3.6 or 3.9"
        )
    # torch.compile gives Triton another assembler, so text from the cache may be too new for the present one.
    patched = patched.replace(version[0], ".version 8.7", 1)
    cache = get_cache_manager(hashlib.sha256(patched.encode()).hexdigest())
    return {"ir_override": cache.get_file("workaround.ptx") or cache.put(patched, "workaround.ptx", binary=False)}
