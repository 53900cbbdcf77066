"""Edits to a Hopper kernel's PTX, before ptxas assembles it. A kernel that is edited is compiled twice."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import triton
from triton.runtime.cache import get_cache_manager

from tilewright.errors import UnsupportedError

Kernel = TypeVar("Kernel")
Edit = Callable[[str], str]

# Ends an instruction whose result no loop changes, for `drop_operand_copies`.
INVARIANT = "// loop-invariant operand"
# In a kernel that has this line, `hint_evict_first` edits every TMA load.
EVICT_FIRST = "// tiles are read once"
_TMA_LOAD = re.compile(r"((?:@%p\d+ )?cp\.async\.bulk\.tensor\S+complete_tx::bytes) (\[.*\]);")
# Hopper keeps the first kilobyte for the system. The kernel stops with an error if that is ever not so.
_CONSTANT_ADDRESS = (
    r"{ .reg .b32 start; .reg .pred moved; mov.b32 start, global_smem; setp.ne.u32 moved, start, 1024; @moved trap; }"
    r" \1 1024;"
)
_ADDRESS = re.compile(r"(mov\.[bu]32\s+%r\d+,)\s+global_smem;")
_VERSION = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)
_edits: dict[int, tuple[Edit, dict[str, Edit]]] = {}


def edit_ptx(edit: Edit, **by_precision: Edit) -> Callable[[Kernel], Kernel]:
    """A launch whose PRECISION is named in `by_precision` also gets that edit."""

    def mark(kernel: Kernel) -> Kernel:
        _edits[id(kernel)] = edit, by_precision
        return kernel

    return mark


def constant_descriptors(ptx: str) -> str:
    """Works around a ptxas bug that gives wrong results, in kernels with many wgmma instructions in a loop.

    Before CUDA 13.1, ptxas computes the descriptors of shared-memory operands ahead of a loop, and where they outnumber
    its uniform registers it can leave one undefined: the kernel reads the wrong memory. With the address of shared
    memory written in as a number, each descriptor is a constant, and needs no register.
    """
    if "wgmma" not in ptx or _is_at_least(ptx, 9, 1):
        return ptx
    patched, count = _ADDRESS.subn(_CONSTANT_ADDRESS, ptx)
    if not _VERSION.search(ptx) or count == 0 or count != len(re.findall(r",\s*global_smem\b", ptx)):
        raise UnsupportedError(
            f"Triton {triton.__version__} assembles for Hopper with a ptxas that can miscompile this kernel, and "
            "Tilewright's workaround does not match its PTX; install Triton 3.6 or 3.9"
        )
    # torch.compile gives Triton another assembler, so text from the cache may be too new for the present one.
    return _VERSION.sub(".version 8.7", patched, count=1)


def always_constant_descriptors(ptx: str) -> str:
    """As `constant_descriptors`, and under a later ptxas too, which would spill them in a kernel short of registers."""
    if "wgmma" in ptx and _is_at_least(ptx, 9, 1):
        return _ADDRESS.sub(_CONSTANT_ADDRESS, ptx)
    return constant_descriptors(ptx)


def drop_operand_copies(ptx: str) -> str:
    """Lets wgmma read the registers marked INVARIANT directly. This changes only the speed.

    Triton 3.9 copies each register operand before a wgmma, in case the loop overwrites it while that still runs. The
    copy of a tile that stays in registers makes the kernel spill. Before CUDA 13.3, ptxas may itself reuse an operand's
    registers too soon, so its PTX is left alone.
    """
    if not _is_at_least(ptx, 9, 3):
        return ptx
    invariant = set(re.findall(rf"(%r\d+),.*{INVARIANT}", ptx))
    copy = re.compile(r"// begin inline asm\s+(?:\.loc.*\s+)?mov\.b32 (%r\d+), (%r\d+);\s+// end inline asm")
    sources = {target: source for target, source in copy.findall(ptx) if source in invariant}
    ptx = copy.sub(lambda found: "" if found[1] in sources else found[0], ptx)
    return re.sub(r"%r\d+", lambda found: sources.get(found[0], found[0]), ptx)


def hint_evict_first(ptx: str) -> str:
    """Gluon's TMA loads take no eviction policy. This changes only the speed."""
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
    return _TMA_LOAD.sub(rf"{{ {policy} \1.L2::cache_hint \2, policy; }}", ptx) if EVICT_FIRST in ptx else ptx


def edit_options(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, str]:
    """The options that make Triton assemble the edited PTX, if this launch's needs an edit."""
    if id(kernel) not in _edits:
        return {}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = False
        binary = kernel.warmup(*args, grid=(1,), **options)
    return override_for(kernel, binary.asm["ptx"], options.get("PRECISION", "")) if "ptx" in binary.asm else {}


def override_for(kernel: Any, ptx: str, precision: str = "") -> dict[str, str]:
    if id(kernel) not in _edits:
        return {}
    edit, by_precision = _edits[id(kernel)]
    return _override(ptx, edit, *([by_precision[precision]] if precision in by_precision else []))


@functools.lru_cache(maxsize=64)
def _override(ptx: str, *edits: Edit) -> dict[str, str]:
    if (edited := functools.reduce(lambda text, edit: edit(text), edits, ptx)) == ptx:
        return {}
    cache = get_cache_manager(hashlib.sha256(edited.encode()).hexdigest())
    return {"ir_override": cache.get_file("edited.ptx") or cache.put(edited, "edited.ptx", binary=False)}


def _is_at_least(ptx: str, major: int, minor: int) -> bool:
    """PTX 9.1 comes with CUDA 13.1, and so on."""
    version = _VERSION.search(ptx)
    return version is not None and (int(version[1]), int(version[2])) >= (major, minor)
