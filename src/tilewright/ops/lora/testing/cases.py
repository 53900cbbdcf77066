"""The cases of `lora_linear`."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, given, integers, normal
from tilewright.ops._common.quantized_data import mixed_weight, random_weight
from tilewright.ops.lora.contract import LoRA
from tilewright.ops.norm.contract import Norm


def _case(
    name: str,
    adapters: Data,
    dtype: str = "bfloat16",
    sizes: tuple[int, int, int] = (96, 128, 16),
    count: int = 3,
    compiled: bool = False,
    faults: bool = False,
    slow: tuple[str, ...] = (),
    **options: Any,
) -> Case:
    n, k, rank = sizes
    arguments = {
        "x": normal((*adapters.shape, k), dtype),
        "weight": normal((n, k), dtype, k**-0.5),
        "bias": None,
        "lora": LoRA(normal((count, rank, k), dtype, k**-0.5), normal((count, rank, n), dtype, rank**-0.5)),
        "adapters": adapters,
    }
    return Case("lora_linear", name, arguments | options, precision=dtype, compiled=compiled, faults=faults, slow=slow)


def _mixed(*shape: int) -> Data:
    return integers(shape, -1, 3)


def _whole(rows: int, dtype: str, n: int, k: int) -> dict[str, Any]:
    """Every option at once."""
    norm, residual = Norm(normal((k,), dtype, 0.3), 1e-5, 1.0), normal((rows, n // 2), dtype)
    return {
        "bias": normal((n,), dtype),
        "norm": norm,
        "activation": "silu",
        "gated": True,
        "scale": 0.7,
        "residual": residual,
    }


CASES = [
    *(
        _case(f"{rows} rows, {dtype}", _mixed(rows).with_value(0, 1), dtype, (160, 1088, 48),
              compiled=dtype == "bfloat16", **_whole(rows, dtype, 160, 1088))
        for rows in (1, 3, 37, 130)
        for dtype in KERNEL_FLOATS
    ),
    *(
        _case(f"odd sizes, {rows} rows", _mixed(rows).with_value(0, 2), "float32", (70, 37, 5),
              **_whole(rows, "float32", 70, 37))
        for rows in (2, 3, 9)
    ),
    _case("a batch of sequences", _mixed(2, 5), activation="relu2"),
    _case("a rank of several blocks", _mixed(6), sizes=(1100, 64, 144)),
    _case("a rank past the GEMV's", given([2]), sizes=(40, 64, 272), norm=Norm(None, 1e-6)),
    _case("a tile with no adapter", given([-1] * 32 + [2, 0, -1]), norm=Norm(None, 1e-6)),
    _case("no adapter in a decode", given([[-1]]), norm=Norm(None, 1e-6)),
    _case("one adapter", given([0, 0]), count=1, out_dtype="float32"),
    _case("a float32 stream", given([1]), x=normal((1, 128), scale=1e3), norm=Norm(None, 1e-6), out_dtype="bfloat16"),
    _case("strided", integers((7,), 0, 3, layout="strided"), x=normal((7, 128), "bfloat16", layout="padded"),
          residual=normal((7, 96), "bfloat16", layout="transposed")),
    *(
        _case(f"packed in {weight.format}, {rows} rows", _mixed(rows).with_value(0, 1), sizes=(128, 256, 48),
              weight=weight, compiled=rows == 1 and len(weight.parts) == 1,
              **_whole(rows, "bfloat16", 128, 256))
        for rows in (1, 20)
        for weight in (random_weight("q4_k", (128, 256)), mixed_weight(256, q4_k=64, q6_k=64))
    ),
    _case("no rows", given(np.zeros((0,)))),
    _case("past the stack", given([3]), faults=True),
    _case("below -1", given([-2] * 5), faults=True),
    *(
        _case(f"Llama 8B's gate and up, {rows} rows", _mixed(rows).with_value(0, 1), sizes=(28672, 4096, 32),
              slow=("cpu", "triton", "webgpu"), **_whole(rows, "bfloat16", 28672, 4096))
        for rows in (1, 32)
    ),
]  # fmt: skip
