"""`lora_linear` on WebGPU: x times a, `linear` in float32, then one shader that adds the update and ends the row."""

from pathlib import Path

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.shaders import webgpu as linear
from tilewright.ops.lora.contract import ADAPTER_FAULT, LoRA
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

_SHRINK, _EXPAND = (Path(__file__).with_name(f"{name}.wgsl") for name in ("shrink", "expand"))
_THREADS = 64


def multiply(
    x: Array,
    weight: Tensor,
    bias: Array | None,
    lora: LoRA,
    adapters: Array,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Array | None,
    out_dtype: str,
) -> Array:
    rows, (count, rank, k) = adapters.size, lora.a.shape
    low, y = new_output(x, (rows, rank), "float32"), new_output(x, result_shape(x, weight, gated), out_dtype)
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    launch(
        _SHRINK,
        rows * ceil_div(rank, 4),
        reads={"x": Operand(x, 8, k), "gain": Operand(gain, 8, k), "a": Operand(lora.a, 8, k), "adapters": adapters},
        writes={"low": Operand(low, 4, rank)},
        constants={"THREADS": clamp(next_power_of_two(k) // 16, 32, 256), "K": k, "RANK": rank, "NORMED": bool(norm)},
        params={"count": count, "eps": eps, "weight_offset": offset},
    )
    base, outputs = linear.multiply(x, weight, bias, norm, None, False, 1.0, None, "float32"), y.shape[-1]
    epilogue = linear.Epilogue(None, activation, gated, scale, residual)
    wide = {"base": Operand(base, 4, outputs), "b": Operand(lora.b, 4, outputs)} | epilogue.reads(outputs)
    launch(
        _EXPAND,
        ceil_div(rows * ceil_div(outputs, 4), _THREADS),
        reads={**wide, "low": low, "adapters": adapters},
        writes={"y": Operand(y, 4, outputs)},
        constants={"THREADS": _THREADS, "RANK": rank} | epilogue.constants(outputs),
        params={"rows": rows, "count": count, "scale": scale},
        fault=ADAPTER_FAULT,
    )
    return y
