"""Times `tw.load` of a GGUF in the page cache, in a new process that has opened its device."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tilewright.bench.memory import with_host_peak
from tilewright.bench.models import LLAMA_8B, QWEN3_30B, RandomModel
from tilewright.bench.processes import output_of
from tilewright.bench.random_gguf import write_gguf
from tilewright.bench.results import Limits, Result, Timing
from tilewright.errors import UnsupportedError
from tilewright.llm import load
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "load"
_CHILD = f"import sys, {__name__} as loading; loading.time_here(*sys.argv[1:])"


class Job(NamedTuple):
    name: str
    model: RandomModel
    # A reply is timed with an empty cache of kernels. With none, a second load is, until `tw.load` returns.
    reply_tokens: int = 0


JOBS = [
    Job("load, Qwen3 30B-A3B in Q4_K_M", QWEN3_30B._replace(quantize="q4_k_m")),
    Job("load and a first reply, Llama 8B in Q4_K_M", LLAMA_8B._replace(quantize="q4_k_m"), 32),
]


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, job.name, None)
    result.time_ours(partial(_ours, job, device, result))
    return result


def _ours(job: Job, device: Device, result: Result) -> Timing:
    if not device.info.is_gpu and job.model.weight_bytes() > 1 << 30:
        raise UnsupportedError("a model of this size is timed only on a GPU")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(job.model, path := Path(folder) / "model.gguf")
        command = [sys.executable, "-c", _CHILD, str(path), device.info.name, str(job.reply_tokens)]
        environment = os.environ | {"TRITON_CACHE_DIR": folder}
        runs = [json.loads(output_of(command, environment=environment)) for _ in range(1 if job.reply_tokens else 2)]
        result.notes["with no compiled kernels"] = f"{runs[0][0]:.1f} s"
        seconds, uploaded, result.memory["host growth on load"] = runs[-1]
        result.notes["its weights"] = f"{path.stat().st_size / 1e9:.1f} GB, on the device after {uploaded:.1f} s"
    return Timing(seconds)


def time_here(path: str, device: str, reply_tokens: str) -> None:
    get_device(device).zeros((1,), "float32")
    start, times = time.perf_counter(), []
    model, host_peak = with_host_peak(
        partial(load, path, device=device, progress=lambda *_: times.append(time.perf_counter()))
    )
    if int(reply_tokens):
        model.generate(list(range(10, 40)), max_tokens=int(reply_tokens), ignore_eos=True)
    print(json.dumps([time.perf_counter() - start, times[-1] - start, host_peak]))
