import json
import os
import sys
from collections import Counter

import gguf
import numpy as np
import pytest

import tilewright as tw
from tilewright.bench import Limits
from tilewright.bench import gguf as suite
from tilewright.bench.random_gguf import write_gguf
from tilewright.bench.results import OURS
from tilewright.runtime.registry import get_device

JOBS = {job.name: job for job in suite.JOBS}
SMALL = {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
SMALL |= {"intermediate_size": 256, "vocab_size": 400}


def small(name):
    return JOBS[name]._replace(model=JOBS[name].model._replace(config=JOBS[name].model.config | SMALL), runs=2)


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("SmolLM2-135M in F16", {"F32": 5, "F16": 15}),
        # As llama-quantize makes of the same shapes.
        ("SmolLM2-135M in Q4_K_M", {"F32": 5, "Q5_0": 11, "Q8_0": 2, "Q4_K": 1, "Q6_K": 1}),
        ("Granite-MoE 1B in Q4_K_M", {"F32": 7, "Q5_0": 11, "Q8_0": 2, "Q4_K": 1, "Q6_K": 1}),
    ],
)
def test_a_file_has_its_mix_of_types_and_finite_logits(name, types, tmp_path):
    job = small(f"decode, {name}")
    write_gguf(job.model, path := tmp_path / "model.gguf", job.dtype, has_tokenizer=True)
    assert Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors) == types
    assert np.isfinite(tw.load(path, device="cpu").logits([10, 11, 12])).all()


def test_a_file_gives_llama_cpp_both_sizes_of_a_head(tmp_path):
    """It takes either as the width over the heads, if that one is not given."""
    model = small("decode, Qwen3 30B-A3B in Q4_K_M").model
    write_gguf(model._replace(config=model.config | {"num_experts": 8}), path := tmp_path / "model.gguf")
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"qwen3moe.attention.{each}_length"].contents() for each in ("key", "value")] == [128, 128]


def test_llama_bench_is_given_the_same_work(tmp_path, monkeypatch):
    program, asked = tmp_path / "llama-bench", tmp_path / "asked"
    samples = json.dumps([{"samples_ns": [9e9, 1e9, 2e9], "gpu_info": ""}])
    program.write_text(
        f"#!{sys.executable}\nimport sys\nprint(*sys.argv, file=open({str(asked)!r}, 'w'))\nprint({samples!r})"
    )
    program.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TILEWRIGHT_THREADS", "1")
    result = suite.measure(job := small("decode, SmolLM2-135M in F16"), *[get_device("cpu")] * 2, Limits(1e9, None))
    assert result.timings[OURS].seconds > 0
    assert (result.tokens, result.timings["llama.cpp"].seconds) == (128, 2)
    assert " -t 1 -r 2 " in asked.read_text() and " -d 128 -p 0 -n 128" in asked.read_text()
    assert suite._llama_bench(job, program, 1, False, result).problem == "this llama-bench finds no GPU"
    assert " -ngl 999 " in asked.read_text()
