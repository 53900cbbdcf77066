import ast
import os
import subprocess
import sys
from pathlib import Path

from triton_sources import kernel_files

SCRIPT = Path(__file__).parents[2] / "tools" / "cross_compile.py"
TARGETS = ("sm_80", "sm_89", "sm_90", "gfx942")
ONLY_FOR_HOPPER = {"hopper_prefill", "clear_counter", "moe_hopper_gemm", "quantized_hopper_gemm", "permute_inputs"}
ONLY_FOR_HOPPER |= {"hopper_gemv", "rope_hopper_attention", "hopper_backward", "prepare_cells", "finish_cells"}
ONLY_WITH_FP8 = {"fp8_gemm", "quantize_inputs"}


def launched_kernels():
    """The first argument of every call of `launch` in the files that this release of Triton uses."""
    trees = [ast.parse(path.read_text()) for path in kernel_files()]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {call.args[0].id for call in calls if getattr(call.func, "id", None) == "launch"}


def test_every_kernel_compiles_and_fits():
    """One process serves all targets, since starting one takes as long as twenty small kernels."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, SCRIPT, ",".join(TARGETS)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-500:] + run.stderr[-4000:]
    for target in TARGETS:
        built = {line.split()[0] for line in run.stdout.splitlines() if f" on {target}," in line}
        expected = launched_kernels() - (set() if target == "sm_90" else ONLY_FOR_HOPPER)
        expected -= set() if target in ("sm_89", "sm_90") else ONLY_WITH_FP8
        assert built == expected, f"every kernel needs a case with compiled=True that launches it on {target}"
