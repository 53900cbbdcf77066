"""Compiles the Triton kernels of cases for GPUs that are not here, and checks their shared memory.

Run it as a program, without TRITON_INTERPRET: python tools/cross_compile.py TARGET[,TARGET] [CASE_NAME_PART] [FOLDER]
With a name part or a folder, every launch is compiled in full, and the folder gets each kernel's assembly.
With neither, some variants are compiled only as far as their shared memory: see `worth_building`.
"""

import gc
import math
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import torch
import triton
from triton._C.libtriton import amd, nvidia
from triton.backends.amd.compiler import HIPBackend
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton_sources import import_kernels

from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.quant.repack import repack
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON, Target, intercepted, target_of

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Target("sm_80", 108, 163 * 1024)),
    "sm_89": (GPUTarget("cuda", 89, 32), Target("sm_89", 128, 99 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), Target("sm_90", 132, 227 * 1024)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target("gfx942", 304, 64 * 1024)),
}


def is_gluon(kernel):
    return HAS_KNOWN_GLUON and kernel.is_gluon()


def source_of(kernel, args, constants, gpu):
    """What Triton compiles for a launch, and its options."""
    # Triton reads `int` as int32: a large stride would wrap, and a stride of 1 would not be compiled in.
    narrowed = [parameter.name for parameter in kernel.params if parameter.annotation_type == "i32"]
    assert not narrowed, f"annotate {narrowed} of {kernel.__name__} as tl.tensor, not int"
    unknown = [name for name in kernel.do_not_specialize if isinstance(name, str) and name not in kernel.arg_names]
    assert not unknown, f"do_not_specialize of {kernel.__name__} names {unknown}, which are not its parameters"
    backend, constants = make_backend(gpu), constants | {"enable_fp_fusion": True}
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = binder(*args, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, bound, specialization, options)
    kind = import_module("triton.experimental.gluon._runtime").GluonASTSource if is_gluon(kernel) else ASTSource
    return kind(kernel, signature, constexprs, attributes), options.__dict__


def compile_launch(kernel, args, constants, gpu):
    source, options = source_of(kernel, args, constants, gpu)
    return triton.compile(source, target=gpu, options=options)


def layout_key(launch, gpu):
    """Equal for launches whose shared memory is laid out alike. sm_89 gets sm_80's instructions."""
    generation = gpu.arch // 10 if gpu.backend == "cuda" else gpu.arch
    return generation, source_of(*launch, gpu)[0].hash(), repr(launch[2])


_ALLOCATORS = {
    "cuda": (CUDABackend, nvidia.passes.ttgpuir, "add_allocate_shared_memory_nv"),
    "hip": (HIPBackend, amd.passes.ttgpuir, "add_allocate_shared_memory"),
}


class Allocated(Exception):
    """Ends a compilation, and carries the bytes of shared memory."""


def shared_bytes(launch, gpu):
    """Stops once shared memory is laid out. The rest, from lowering to assembly, is four fifths of the time."""
    compiler, owner, name = _ALLOCATORS[gpu.backend]
    make_llir, allocate = compiler.make_llir, getattr(owner, name)

    def lower_in_part(backend, module, *settings):
        def allocate_and_stop(passes, *versions):
            allocate(passes, *versions)
            passes.run(module, "allocate")
            raise Allocated(module.get_int_attr("ttg.shared"))

        with mock.patch.object(owner, name, allocate_and_stop):
            return make_llir(*([backend] if gpu.backend == "cuda" else []), module, *settings)

    try:
        with mock.patch.object(compiler, "make_llir", lower_in_part):
            # This returns only if the binary is in Triton's cache.
            return compile_launch(*launch, gpu).metadata.shared
    except Allocated as stopped:
        return stopped.args[0]


def run_case(case, settings=None):
    with forced(settings or {}):
        Call(case, get_device("interpreter"), case.gradients).results(catalog.find_op(case.op))


def launches_of(run, target):
    launches = []
    settings = {f"triton.target.{field}": value for field, value in target._asdict().items()}
    with intercepted(lambda *launch: launches.append(launch)), forced(settings):
        assert target_of(get_device("interpreter").place) == target
        run()
    return launches


def variant_of(kernel, args, constants):
    """What sets a launch's shared memory. Only pipelined kernels come near the limit."""
    if "num_stages" not in constants and not is_gluon(kernel):
        return kernel.__name__
    names = "BLOCK_M", "BLOCK_N", "BLOCK_K", "BLOCK_D", "ROWS", "COLUMNS", "STEP", "KEYS", "CHANNELS", "TILES"
    tiles = [constants.get(name) for name in (*names, "num_stages")]
    # With no interpreter for Gluon, nothing else here would reach its code for pages.
    tiles += [constants.get("PAGE"), constants.get("T")] * is_gluon(kernel)
    floats = [x.element_size() for x in args if hasattr(x, "is_floating_point") and x.is_floating_point()]
    return kernel.__name__, *tiles, *floats


def named_launches(target, only):
    """Each launch of the chosen cases, or, if all are chosen, the first of each variant."""
    cases = [case for case in catalog.cases() if case.compiled and only in str(case)]
    found = [(str(case), launch) for case in cases for launch in launches_of(partial(run_case, case), target)]
    if only in "repack":
        words = torch.zeros((3, 8), dtype=torch.int32)
        found += [("repack", launch) for launch in launches_of(partial(repack, words.ravel(), words, words, 8), target)]
    # Forced settings would hide the real tiles, so they serve only to reach kernels that small inputs do not.
    reached = {launch[0] for _, launch in found}
    for case in cases:
        if settings := {key: value for key, value in case.force.items() if key.startswith("triton.")}:
            launches = launches_of(partial(run_case, case, settings), target)
            found += [(str(case), launch) for launch in launches if launch[0] not in reached]
    firsts = {}
    for name, launch in found:
        firsts.setdefault(variant_of(*launch), (name, launch))
    return found if only else list(firsts.values())


def effort(launch):
    """Orders the variants of one kernel by how long they compile: float32 matmuls are unrolled, and tiles grow."""
    sizes = variant_of(*launch)[1:] if "num_stages" in launch[2] else ()
    return math.prod(size for size in sizes if isinstance(size, int))


def worth_building(target_name, launches):
    """The launches to take all the way to a binary."""
    if target_name == "sm_89":
        # These kernels get sm_80's instructions. What differs is the room for their tiles.
        return []
    return list({launch[0].__name__: launch for launch in sorted(launches, key=effort, reverse=True)}.values())


def write_assembly(binary, folder):
    for kind in {"ttgir", "ptx", "cubin", "amdgcn"} & binary.asm.keys():
        code = binary.asm[kind]
        Path(folder, f"{binary.name}.{kind}").write_bytes(code if kind == "cubin" else code.encode())


def check_target(target_name, only, folder, known):
    """`known` holds the bytes of shared memory that have been found, by `layout_key`."""
    gpu, target = TARGETS[target_name]
    found = named_launches(target, only)
    launches = [launch for _, launch in found]
    built = launches if only or folder else worth_building(target_name, launches)
    for name, launch in found:
        key = layout_key(launch, gpu)
        if any(launch is each for each in built):
            binary = compile_launch(*launch, gpu)
            known[key] = binary.metadata.shared
            if folder:
                write_assembly(binary, folder)
        elif key not in known:
            known[key] = shared_bytes(launch, gpu)
        shared = known[key]
        print(f"{launch[0].__name__} {shared} bytes shared on {target_name}, {name}")
        assert shared <= target.shared_bytes, f"{target_name} has {target.shared_bytes} bytes of shared memory"


def main(target_names, only="", folder=None):
    gc.set_threshold(50_000)
    # Kernels are defined for real compilation. Only then are CPU tensors sent to them.
    import_kernels()
    triton.knobs.runtime.interpret = False
    triton.knobs.compilation.disable_line_info = not folder
    os.environ["TRITON_INTERPRET"] = "1"
    known = {}
    for target_name in target_names.split(","):
        check_target(target_name, only, folder, known)


if __name__ == "__main__":
    main(*sys.argv[1:])
