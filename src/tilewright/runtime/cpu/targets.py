"""The instruction sets that kernels are compiled for."""

import functools
import os
import platform
from typing import NamedTuple

from tilewright.errors import UnsupportedError


class Target(NamedTuple):
    name: str
    architecture: str  # "" is this machine's, with no extensions
    features: tuple[str, ...]  # LLVM's names
    lanes: int  # of 32 bits
    registers: int


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512_bf16", "x86_64", (*_AVX512, "avx512bf16"), 16, 32),
        Target("avx512", "x86_64", _AVX512, 16, 32),
        Target("avx2", "x86_64", _AVX2, 8, 16),
        Target("neon", "aarch64", ("neon", "dotprod"), 4, 32),
        Target("portable", "", (), 4, 16),
    )
}


def current_target() -> Target:
    """$TILEWRIGHT_CPU_TARGET, or else the best that this processor runs."""
    name, usable = os.environ.get("TILEWRIGHT_CPU_TARGET"), usable_targets()
    if name and name not in usable:
        raise UnsupportedError(f"TILEWRIGHT_CPU_TARGET is {name!r}, but this processor runs {', '.join(usable)}")
    return TARGETS[name or usable[0]]


@functools.cache
def usable_targets() -> tuple[str, ...]:
    import llvmlite.binding as llvm

    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        # LLVM lists no features there, and every Apple processor has these.
        return "neon", "portable"
    present = llvm.get_host_cpu_features()
    return tuple(name for name, target in TARGETS.items() if all(map(present.get, target.features)))
