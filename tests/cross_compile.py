"""Compiles the Triton kernels of cases for GPUs that are not here, and checks their shared memory.

Run it as a program, without TRITON_INTERPRET: python tests/cross_compile.py TARGET [CASE_NAME_PART] [FOLDER]
With a folder, each kernel's assembly is written there.
"""

import os
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tilewright.check.runner import Call
from tilewright.ops import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.triton.launch import Target, intercepted, target_of

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Target("sm_80", 108, 163 * 1024)),
    "sm_89": (GPUTarget("cuda", 89, 32), Target("sm_89", 128, 99 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), Target("sm_90", 132, 227 * 1024)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target("gfx942", 304, 64 * 1024)),
}


def compile_launch(kernel, args, constants, gpu):
    # Triton reads `int` as int32: a large stride would wrap, and a stride of 1 would not be compiled in.
    narrowed = [parameter.name for parameter in kernel.params if parameter.annotation_type == "i32"]
    assert not narrowed, f"annotate {narrowed} of {kernel.__name__} as tl.tensor, not int"
    backend, constants = make_backend(gpu), constants | {"enable_fp_fusion": True}
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = binder(*args, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, bound, specialization, options)
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), target=gpu, options=options.__dict__)


def launches_of(case, target):
    launches = []
    settings = {f"triton.target.{field}": value for field, value in target._asdict().items()}
    with intercepted(lambda *launch: launches.append(launch)), forced(settings):
        device = get_device("interpreter")
        assert target_of(device.place) == target
        Call(case, device, case.gradients).results(catalog.find_op(case.op))
    return launches


def main(target_name, only="", folder=None):
    gpu, target = TARGETS[target_name]
    # Kernels are defined for real compilation. Only then are CPU tensors sent to them.
    for path in sorted(Path(catalog.__file__).parent.glob("*/triton*.py")):
        __import__(f"tilewright.ops.{path.parent.name}.{path.stem}")
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"
    for case in catalog.cases():
        if case.compiled and only in str(case):
            for kernel, args, constants in launches_of(case, target):
                binary = compile_launch(kernel, args, constants, gpu)
                shared = binary.metadata.shared
                print(f"{kernel.__name__} {shared} bytes shared, {case}")
                assert shared <= target.shared_bytes, f"{target_name} has {target.shared_bytes} bytes of shared memory"
                if folder:
                    for kind in {"ttgir", "ptx", "cubin", "amdgcn"} & binary.asm.keys():
                        code = binary.asm[kind]
                        Path(folder, f"{kernel.__name__}.{kind}").write_bytes(
                            code if kind == "cubin" else code.encode()
                        )


if __name__ == "__main__":
    main(*sys.argv[1:])
