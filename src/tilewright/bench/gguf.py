"""Times whole models beside llama.cpp's `llama-bench`, if it is on the PATH: one GGUF, the same threads or GPU.

Each runs in a new process, one after the other, and its figure is the median of as many runs. Ours includes sampling.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.bench.models import GRANITE_MOE, LLAMA_1B, LLAMA_8B, QWEN3_30B, RandomModel
from tilewright.bench.processes import output_of, running
from tilewright.bench.random_gguf import write_gguf
from tilewright.bench.results import OURS, Limits, Result, Timing
from tilewright.bench.startup import SMOLLM2
from tilewright.llm import load
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "gguf"
_CHILD = [sys.executable, "-c", f"import sys, {__name__} as suite; suite.time_here(*sys.argv[1:])"]
# Beside a busy core, threads that spin for each other can slow down without limit.
_BUSY_SECONDS = 90
_GPU_RUNS = 5


class Work(NamedTuple):
    name: str
    depth: int  # tokens in the KV cache before the clock starts
    prompt: int
    decodes: int


DECODE, PREFILL = Work("decode", 128, 0, 128), Work("prefill", 0, 512, 0)
LONG_PREFILL = Work("prefill of 2,048", 0, 2048, 0)
BUSY, MEMORY = DECODE._replace(name="one core busy"), Work("memory", 0, 512, 16)


class Job(NamedTuple):
    work: Work
    model: RandomModel
    dtype: str
    runs: int

    @property
    def name(self) -> str:
        return f"{self.work.name}, {self.model.name}"


_FILES = [
    (SMOLLM2._replace(name="SmolLM2-135M in F16"), "float16", 5),
    (SMOLLM2._replace(name="SmolLM2-135M in BF16"), "bfloat16", 5),
    *(
        (model._replace(name=f"{name} in Q4_K_M", quantize="q4_k_m"), "float16", runs)
        for model, name, runs in (
            (SMOLLM2, "SmolLM2-135M", 5), (LLAMA_1B, "Llama 1B", 3), (GRANITE_MOE, "Granite-MoE 1B", 3),
            (LLAMA_8B, "Llama 8B", 1),
        )
    ),
]  # fmt: skip
JOBS = [Job(work, *file) for work in (DECODE, PREFILL, MEMORY) for file in _FILES]
JOBS += [Job(LONG_PREFILL, *file) for file in (_FILES[3], _FILES[5])]
_LARGE = QWEN3_30B._replace(name="Qwen3 30B-A3B in Q4_K_M", quantize="q4_k_m")
JOBS += [Job(work, _LARGE, "float16", _GPU_RUNS) for work in (DECODE, LONG_PREFILL)]
JOBS += [Job(BUSY, model, dtype, 3) for model, dtype, _ in _FILES[2:4]]


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, job.name, None, tokens=0 if job.work == MEMORY else job.work.prompt + job.work.decodes)
    is_cpu = device.info.backend == "cpu"
    if job.work in (MEMORY, BUSY) and not is_cpu:
        result.timings[OURS] = Timing(problem="it needs --device cpu")
        return result
    if job.model == _LARGE and not device.info.is_gpu:
        result.timings[OURS] = Timing(problem="a model of this size is timed only on a GPU")
        return result
    if not is_cpu:
        job = job._replace(runs=_GPU_RUNS)
    from tilewright.runtime.cpu.pool import thread_count

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(job.model, path := Path(folder) / "model.gguf", job.dtype, has_tokenizer=True)
        # Or the system would write it out while a contender runs.
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        ours = _memory if job.work == MEMORY else partial(_ours, device.info.name)
        result.time_ours(partial(ours, job, path, result))
        if baseline_device is not None and job.work != MEMORY:
            result.time_baseline("llama.cpp", partial(_llama_bench, job, path, thread_count(), is_cpu, result))
        if is_cpu:
            result.notes["threads"] = str(thread_count())
    return result


def _ours(device: str, job: Job, path: Path, result: Result) -> Timing:
    def seconds(path: Path, runs: int) -> float:
        command = [*_CHILD, device, str(path), json.dumps([job.work, runs])]
        return float(statistics.median(json.loads(output_of(command))))

    if job.runs == 1:
        # Two layers compile the same kernels, in less time than a warm-up of all.
        thin = job.model._replace(config={**job.model.config, "num_hidden_layers": 2})
        write_gguf(thin, thin_path := path.with_name("thin.gguf"), job.dtype)
        seconds(thin_path, 1)
        thin_path.unlink()
    else:
        seconds(path, 1)
    idle = seconds(path, job.runs)
    if job.work != BUSY:
        return Timing(idle)
    with _busy_core():
        busy = seconds(path, job.runs)
    result.notes["when idle"] = f"{result.tokens / idle:,.1f} tok/s, of which this is {idle / busy:.2f}×"
    return Timing(busy)


def time_here(device: str, path: str, settings: str) -> None:
    (_, depth, prompt, decodes), runs = json.loads(settings)
    model, times = load(path, device=device), []
    tokens = np.random.default_rng(0).integers(10, model.vocab_size, depth + prompt).tolist()
    if get_device(device).info.is_gpu:
        # A process loads and records its kernels at their first uses, even cached ones. llama-bench warms up too.
        for token in 1, 2, 3:
            model.generate([token, *tokens[1:]], max_tokens=max(decodes, 1), ignore_eos=True)
    if depth:
        model.generate(tokens, max_tokens=1, ignore_eos=True)
    for run in range(runs):
        # A run's own token is its first that the KV cache lacks. After a cached prompt, that is the first decode.
        own = [*tokens[:depth], 10 + run, *tokens[depth + 1 :]]
        start = time.perf_counter()
        reply = model.generate(own, max_tokens=max(decodes, 1), temperature=0, ignore_eos=True)
        times.append(time.perf_counter() - start)
        if (reply.cached_tokens, len(reply.tokens)) != (depth, max(decodes, 1)):
            raise AssertionError(f"{len(reply.tokens)} tokens came after {reply.cached_tokens} cached ones")
    print(json.dumps(times))


def _llama_bench(job: Job, path: Path, threads: int, is_cpu: bool, result: Result) -> Timing:
    if (program := shutil.which("llama-bench")) is None:
        return Timing(problem="llama-bench is not on the PATH")
    options = {"-m": path, "-t": threads, "-r": job.runs, "-o": "json"}
    options |= {"-dev": "none", "-ngl": 0} if is_cpu else {"-ngl": 999, "-ub": 2048}
    options |= {"-d": job.work.depth, "-p": job.work.prompt, "-n": job.work.decodes}
    command = [program, *(str(each) for pair in options.items() for each in pair)]
    if is_cpu and job.runs == 1 and job.work.prompt:
        command.append("--no-warmup")
    try:
        with _busy_core() if job.work == BUSY else nullcontext():
            (test,) = json.loads(output_of(command, _BUSY_SECONDS if job.work == BUSY else None))
    except subprocess.TimeoutExpired:
        return Timing(problem=f"its {job.runs} runs had not ended after {_BUSY_SECONDS} s")
    if not is_cpu:
        if not test["gpu_info"]:
            return Timing(problem="this llama-bench finds no GPU")
        result.notes["llama.cpp ran on"] = f"{test['gpu_info']} ({test['backends']})"
    return Timing(statistics.median(test["samples_ns"]) / 1e9)


def _memory(job: Job, path: Path, result: Result) -> Timing:
    """The peak of the whole `generate` command, which is higher while it compiles. The time is its second run's."""
    command = [sys.executable, "-m", "tilewright", "generate", " a" * job.work.prompt, "--raw", "--json"]
    command += ["--model", str(path), "--device", "cpu", "--max-tokens", str(job.work.decodes)]
    environment = os.environ | {"XDG_CACHE_HOME": str(path.parent)}
    needed = path.stat().st_size + job.model.cache_bytes(job.work.prompt + job.work.decodes)
    result.memory["file and KV cache"] = needed
    for name in ("peak above that with no compiled kernels", "and with them"):
        start, peaks = time.perf_counter(), [0]
        if (count := json.loads(output_of(command, None, environment, peaks))["prompt_tokens"]) != job.work.prompt:
            raise AssertionError(f"the prompt came to {count} tokens")
        result.memory[name] = max(peaks) - needed
    return Timing(time.perf_counter() - start)


def _busy_core() -> AbstractContextManager[object]:
    """A process that spins until it is ended, or its parent is."""
    return running(
        [sys.executable, "-c", "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"]
    )
