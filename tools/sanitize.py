"""Runs every Triton case under compute-sanitizer's memcheck. It needs an NVIDIA GPU and the CUDA toolkit.

    python tools/sanitize.py [PART_OF_A_NAME[|ANOTHER]...]

torch's caching allocator is off and the arrays have no guards, so each is an allocation of its own, of its exact size.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

from tilewright.check.runner import run_once
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device

MEMCHECK = shlex.split(
    "compute-sanitizer --tool memcheck --target-processes application-only --report-api-errors no --show-backtrace no"
    # The padding keeps an overrun out of the next allocation. A bad kernel ends, and the later cases still run.
    " --padding 1024 --destroy-on-device-error kernel --print-limit 200 --error-exitcode 1"
)
STARTING = "starting "
PLANTED = -1


@triton.jit
def _read_one_too_many(x, out, COUNT: tl.constexpr):
    tl.store(out, tl.load(x + COUNT))


def chosen_cases(part):
    cases = (case for case in catalog.cases() if "triton" in case.backends)
    return [case for case in cases if any(each in str(case) for each in part.split("|"))]


def run_share(part, share, shares):
    if share == PLANTED:
        _read_one_too_many[(1,)](torch.zeros(5, device="cuda"), torch.zeros(1, device="cuda"), 5)
        torch.cuda.synchronize()
        return
    device = get_device("cuda")
    for case in chosen_cases(part)[share::shares]:
        print(f"{STARTING}{case}", flush=True)
        run_once(case, device, guard=0)
        device.synchronize()


def checked(part, share, shares):
    command = [*MEMCHECK, sys.executable, __file__, part, f"--share={share}", f"--workers={shares}"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def complaints(log):
    """All that a worker printed, less the names of the cases about which nothing was said."""
    lines = log.splitlines()
    pairs = zip(lines, [*lines[1:], ""], strict=True)
    return "\n".join(line for line, after in pairs if not (line.startswith(STARTING) and after.startswith(STARTING)))


def main(part, workers):
    if shutil.which(MEMCHECK[0]) is None:
        sys.exit("compute-sanitizer is not on the PATH: it comes with the CUDA toolkit")
    if not (count := len(chosen_cases(part))):
        sys.exit(f"no Triton case has {part!r} in its name")
    with ThreadPoolExecutor(workers + 1) as pool:
        planted, *runs = pool.map(lambda share: checked(part, share, workers), [PLANTED, *range(workers)])
    if "Invalid __global__ read" not in planted.stdout:
        sys.exit(f"memcheck missed a planted fault, so it proves nothing here:\n{planted.stdout}")
    failed = [run for run in runs if run.returncode]
    for run in failed:
        print(complaints(run.stdout))
    started = sum(run.stdout.count(STARTING) for run in runs)
    print(f"{started} of {count} cases ran, and {len(failed)} of {workers} workers reported errors")
    sys.exit(bool(failed) or started != count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.share is None:
        main(options.part, options.workers)
    else:
        run_share(options.part, options.share, options.workers)
