"""Times `tilewright generate` in a new process, from its start to its first output, with files and kernels cached."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tilewright.bench.chat_checkpoint import write_chat_checkpoint
from tilewright.bench.models import RandomModel
from tilewright.bench.processes import succeeding
from tilewright.bench.results import Limits, Result, Timing
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "startup"
_RUNS = 3
_REPOSITORY, _COMMIT = "random/weights", "0" * 40

SMOLLM2 = RandomModel(
    "SmolLM2-135M",
    {
        "model_type": "llama",
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rope_theta": 1e5,
    },
)


class Start(NamedTuple):
    """A hub name is found in the hub's cache, offline. Online, one request to the hub comes on top."""

    model: RandomModel
    is_hub_name: bool

    @property
    def name(self) -> str:
        return f"command to first token, {self.model.name} {'by its hub name' if self.is_hub_name else 'in a folder'}"


JOBS = [Start(SMOLLM2, is_hub_name=False), Start(SMOLLM2, is_hub_name=True)]


def measure(start: Start, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, start.name, None)
    with tempfile.TemporaryDirectory() as cache:
        folder = write_hub_cache(start.model, Path(cache))
        source = _REPOSITORY if start.is_hub_name else str(folder)
        result.time_ours(partial(_time, source, cache, device, result.notes))
    return result


def write_hub_cache(model: RandomModel, cache: Path) -> Path:
    """Returns the checkpoint's own folder."""
    repository = cache / f"models--{_REPOSITORY.replace('/', '--')}"
    folder = repository / "snapshots" / _COMMIT
    folder.mkdir(parents=True)
    write_chat_checkpoint(model, folder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(_COMMIT)
    return folder


def _time(source: str, cache: str, device: Device, notes: dict[str, str]) -> Timing:
    environment = os.environ | {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"}
    command = ["-m", "tilewright", "generate", "Why is the sky blue?", "--model", source, "--device", device.info.name]
    # On the CPU, a step that is queued ahead runs at once, and so may hold up the first token.
    command += ["--max-tokens", "1" if device.info.is_gpu else "8"]
    if device.info.backend == "cpu":
        environment["XDG_CACHE_HOME"] = cache
        notes["with no compiled kernels"] = f"{seconds_to_output(command, environment):.1f} s"
    seconds = _median_seconds(command, environment)
    if device.info.backend == "triton":
        torch_seconds = _median_seconds(["-c", "import torch; print(flush=True)"], environment)
        notes["import torch"] = f"{torch_seconds:.2f} s, and this is {seconds - torch_seconds:.2f} s more"
    return Timing(seconds)


def _median_seconds(arguments: list[str], environment: Mapping[str, str]) -> float:
    """Less the first run, which fills the caches."""
    return statistics.median([seconds_to_output(arguments, environment) for _ in range(1 + _RUNS)][1:])


def seconds_to_output(arguments: list[str], environment: Mapping[str, str]) -> float:
    start = time.perf_counter()
    with succeeding([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds
