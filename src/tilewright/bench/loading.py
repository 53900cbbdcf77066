"""Times `tw.load` of a GGUF in the page cache, in a new process that has opened its device."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.bench.memory import with_host_peak
from tilewright.bench.models import LLAMA_8B, RandomModel
from tilewright.bench.results import Limits, Result, Timing
from tilewright.errors import UnsupportedError
from tilewright.llm import load
from tilewright.quant.formats import Format
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device
from tilewright.spec import Shape

__all__ = ["JOBS", "NAME", "measure"]

NAME = "load"
_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "max_position_embeddings": "context_length",
}
# Where a block has its float16 scales, and values that keep the activations finite.
_SCALES = {"q4_k": {0: 8e-5, 2: 6e-4}, "q6_k": {208: 1.5e-5}}
_DRAWN_BLOCKS = 4099
_CHILD = f"import sys, {__name__} as loading; loading.time_here(*sys.argv[1:])"


class Job(NamedTuple):
    name: str
    model: RandomModel
    # A reply is timed with an empty cache of kernels. With none, a second load is, until `tw.load` returns.
    reply_tokens: int = 0


JOBS = [
    Job("load, Qwen3 30B-A3B in Q4_K_M", RandomModel("", _QWEN3_30B, "q4_k_m")),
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
        for is_first in (True,) if job.reply_tokens else (True, False):
            child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if child.returncode:
                raise UnsupportedError(f"the load failed: {child.stderr.strip().splitlines()[-1:]}")
            if is_first:
                result.notes["with no compiled kernels"] = f"{json.loads(child.stdout)[0]:.1f} s"
        seconds, uploaded, result.memory["host growth on load"] = json.loads(child.stdout)
        result.notes["its weights"] = f"{path.stat().st_size / 1e9:.1f} GB, on the device after {uploaded:.1f} s"
    return Timing(seconds)


def write_gguf(model: RandomModel, path: Path) -> None:
    """Of a Llama or a Qwen3-MoE in Q4_K and Q6_K, a tensor at a time."""
    import gguf

    experts = model.config.get("num_experts")
    architecture = gguf.MODEL_ARCH.QWEN3MOE if experts else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, model.config["num_hidden_layers"])
    tensors: dict[str, tuple[Shape, Format | None]] = {}
    for name, shape in model.shapes().items():
        if ".experts." not in name or ".experts.0." in name:
            own = str(names.get_name(name.replace(".experts.0.", ".experts."), (".weight",)))
            tensors[own] = (experts, *shape) if experts and ".experts." in name else shape, model.format(name, shape)

    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for theirs in _KEYS.keys() & model.config.keys():
        writer.add_uint32(f"{writer.arch}.{_KEYS[theirs]}", model.config[theirs])
    writer.add_layer_norm_rms_eps(1e-6)
    for name, (shape, format) in tensors.items():
        kind = gguf.GGMLQuantizationType[format.name.upper() if format else "F32"]
        size = math.prod(shape) // format.block * format.file_bytes if format else 4 * math.prod(shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape, format in tensors.values():
        writer.write_tensor_data(_random_tensor(shape, format))
    writer.close()


def _random_tensor(shape: Shape, format: Format | None) -> np.ndarray:
    rng = np.random.default_rng(0)
    if format is None:
        return np.ones(shape, np.float32) if len(shape) == 1 else 0.02 * rng.standard_normal(shape, np.float32)
    blocks = rng.integers(0, 256, (_DRAWN_BLOCKS, format.file_bytes), np.uint8)
    for start, scale in _SCALES[format.name].items():
        blocks[:, start : start + 2] = np.array([scale], np.float16).view(np.uint8)
    return np.resize(blocks, (math.prod(shape) // format.block, format.file_bytes))


def time_here(path: str, device: str, reply_tokens: str) -> None:
    get_device(device).zeros((1,), "float32")
    start, times = time.perf_counter(), []
    model, host_peak = with_host_peak(
        partial(load, path, device=device, progress=lambda *_: times.append(time.perf_counter()))
    )
    if int(reply_tokens):
        model.generate(list(range(10, 40)), max_tokens=int(reply_tokens), ignore_eos=True)
    print(json.dumps([time.perf_counter() - start, times[-1] - start, host_peak]))
