"""Where the tests run each case: in software too, or only with a GPU."""

import torch


def named(pattern, *names):
    return {pattern.format(name) for name in names}


# Slow to interpret, or to compile in software, and close to a case that is not. These run only on a GPU.
# On WebGPU the cost is in each distinct shader, so a case that shares one with another is never listed.
SLOW = {
    "triton": {"moe[full tiles]", "moe[512 experts]", "grouped_linear[several of the largest tiles]"},
    "webgpu": {
        *(
            case
            for queries in (3, 70)
            for case in named(
                f"attention[{{}}, {queries} queries]",
                "float16", "bfloat16", "head size 1", "head size 24", "head size 128", "a head to a KV head",
                "a window of several tiles", "soft cap", "NaN outside the range, 1 splits", "no valid key",
                "shifted inputs", "a negative kv_start",
            )
        ),
        *named("attention[{}, 3 queries]", "head size 256", "seven heads to a KV head"),
        *named(
            "attention[{}, 70 queries]",
            "float32", "head size 512", "sinks", "a page past the pool", "kv_len past the cache", "a small device",
            "head size 256", "swapped inputs", "not causal", "seven heads to a KV head", "no keys",
        ),
        "attention[one query]",
        *named(
            "linear[{}, 37 rows]",
            "gated, float32", "gated, bfloat16", "one by one", "shifted", "a norm with no weight", "a scale",
            "a gate with no activation", "a scale alone", "a residual alone, float32", "a residual alone, float16",
            "a residual alone, bfloat16", "no subgroups, a folded grid", "gated, odd sizes", "padded",
            "a weight that spans bindings",
        ),
        "linear[tiles of 64 rows]",
        *named("{}[float32 weights]", "mlp", "mlp_backward"),
        *named(
            "grouped_linear[{}]",
            "bfloat16", "several of the largest tiles", "float32 weights", "small tiles", "shifted inputs",
            "float32 rows, bfloat16 weights", "padded inputs",
        ),
        *named(
            "moe[{}]",
            "one token", "low tiles", "small tiles", "float32 tokens, bfloat16 experts", "gelu_tanh", "shifted inputs",
            "full tiles", "float32 residual", "512 experts",
        ),
        # One shader serves both ops, and each of these head sizes still runs in the other.
        *(
            case
            for style in ("halves", "interleaved")
            for op, sizes in (
                ("rope", ("1 pairs of 2", "4 pairs of 24", "8 pairs of 40", "12 pairs of 96", "32 pairs of 256")),
                ("rope_and_cache", ("0 pairs of 1", "40 pairs of 80", "1024 pairs of 2048")),
            )
            for case in named(f"{op}[{style}, {{}}]", *sizes)
        ),
    },
}  # fmt: skip
HAS_CUDA = torch.cuda.is_available()
DEVICES = {"cpu": "cpu", "webgpu": "webgpu", "vulkan": "vulkan", "triton": "cuda" if HAS_CUDA else "interpreter"}


def needs_gpu(case, backend):
    # Such a case is there for the other back end's settings.
    is_foreign = case.force and not any(key.startswith(backend) for key in case.force) and not case.gradients
    is_slow = backend in case.slow or str(case) in SLOW.get(backend, ())
    return backend != "cpu" and bool(is_foreign or is_slow)
