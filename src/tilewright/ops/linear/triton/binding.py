"""`linear` on torch: picks a kernel by the rows of x, and otherwise runs torch's matmul between our norm and our gate.

Our kernels have no derivatives. A call that needs one takes torch's matmul, on slabs of a packed weight.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops._common.packed_matmul import packed_matmul
from tilewright.ops.activation.triton.binding import apply_gate, apply_stacked_gate
from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.triton import gemv, quantized, skinny_gemm
from tilewright.ops.linear.triton.epilogue import Epilogue
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.quant.formats import ALL_FORMATS, GROUP
from tilewright.quant.slabs import cut
from tilewright.quant.triton.dequantize import dense_like, parts_of, words_of
from tilewright.quant.weight import Quantized, Rows, stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind, needs_gradient
from tilewright.runtime.triton.pdl import reads_early
from tilewright.spec import Tensor, ceil_div, dtype_of

# A GEMV reads the weight once per row, from cache after the first. Past this, tensor cores win.
_GEMV_ROWS = 2
# Up to here a GEMM is short and bound by its weight, so fusion and PDL count for more than its tiles do.
_SKINNY_ROWS = 64
# Triton vectorises and pipelines its loads only where rows start at multiples of 16. Otherwise a longer K is torch's.
_UNALIGNED_K = 512
_SLAB_BYTES, _SLAB_ALIGNMENT = 32 << 20, 128


def _quantized_forward(
    x: torch.Tensor,
    words: list[torch.Tensor],
    formats: str,
    fp8_activations: bool,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    residual: torch.Tensor | None,
    update: list[torch.Tensor],
    eps: float | None,
    weight_offset: float,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """There is a norm if `eps` is given."""
    parts, n = parts_of(words, formats) if x.numel() else [], sum(map(len, words))
    is_decode = not update and quantized.suits_hopper_gemv(x, parts, gain)
    kernel = "hopper_gemv" if is_decode else quantized.choose(x, parts, fp8_activations)
    if eps is not None and not quantized.fuses_norm(kernel, x, gain, weight_offset):
        x, gain, eps = normalize(x, gain, None, None, eps, weight_offset, 1.0, False)[0], None, None
    options = activation, gated, scale, out_dtype
    if kernel == "slabs":
        return _multiply_slabs(x, Quantized(tuple(parts), (n, x.shape[-1]), dtype_of(x)), bias, residual, *options)
    if gated and len(parts) > 1:
        # A kernel pairs a gate with its up only within one format.
        both = new_output(x, (*x.shape[:-1], n), torch.float32)
        quantized.multiply(kernel, x, parts, Epilogue(both, bias, update=update), gain, eps, weight_offset)
        return _finish(both, residual, *options)
    y = new_output(x, (*x.shape[:-1], n // (2 if gated else 1)), out_dtype)
    quantized.multiply(
        kernel, x, parts, Epilogue(y, bias, residual, activation, gated, scale, update), gain, eps, weight_offset
    )
    return y


def _fake(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, gated, _scale, out_dtype = rest
    return x.new_empty(result_shape(x, weight, gated), dtype=out_dtype)


def _fake_quantized(x: torch.Tensor, words: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    return _fake(x, x.new_empty((sum(each.shape[0] for each in words), 0)), *rest)


_gemv = bind("gemv", gemv.forward, fake=_fake)
_skinny_gemm = bind("skinny_gemm", skinny_gemm.forward, fake=_fake)
_quantized = bind("quantized_linear", _quantized_forward, fake=_fake_quantized)


def multiply(
    x: torch.Tensor,
    weight: Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: torch.Tensor | None,
    out_dtype: str,
    update: Sequence[torch.Tensor] = (),
    releases: bool = False,
) -> torch.Tensor:
    """There may be an `update` if it `takes_update`. `releases` is a hint for `skinny_gemm`."""
    gain, eps, offset = (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    floats = x, stored(weight), bias, gain, residual
    refuse_float64("linear", *floats)
    rows, dtype, is_training = math.prod(x.shape[:-1]), getattr(torch, out_dtype), needs_gradient(*floats)
    options = activation, gated, scale, dtype
    if isinstance(weight, Quantized) and not is_training:
        packed = words_of(weight), weight.format, weight.fp8_activations
        return _quantized(x, *packed, bias, gain, residual, list(update), eps, offset, *options)

    suits_kernels = not is_training and rows > 0 and weight.numel() > 0 and weight.stride(1) == 1
    if suits_kernels and not update and (words := _words_for_decode(x, weight, gain)) is not None:
        return _quantized(x, [words], "bfloat16", False, bias, gain, residual, [], eps, offset, *options)
    is_gemv = suits_kernels and rows <= _GEMV_ROWS
    if eps is not None and not is_gemv:
        x, gain, eps = normalize(x, gain, None, None, eps, offset, 1.0, False)[0], None, None
    if is_gemv:
        return _gemv(x, weight, bias, gain, residual, list(update), eps, offset, *options)
    if suits_kernels and rows <= _SKINNY_ROWS and _suits_skinny_gemm(x, weight):
        return _skinny_gemm(x, weight, bias, residual, releases, *options)
    return _multiply_in_torch(x, weight, bias, residual, *options)


def takes_update(x: torch.Tensor, weight: Tensor, *others: torch.Tensor | None) -> bool:
    """Whether `multiply` is sure to run a GEMV, for a weight that is not empty."""
    rows = math.prod(x.shape[:-1])
    is_gemv = rows == 1 if isinstance(weight, Quantized) else 0 < rows <= _GEMV_ROWS and weight.stride(1) == 1
    return is_gemv and not needs_gradient(x, stored(weight), *others)


def _words_for_decode(x: torch.Tensor, weight: torch.Tensor, gain: torch.Tensor | None) -> torch.Tensor | None:
    """A dense weight as rows of the format "bfloat16", if `hopper_gemv` takes it."""
    if torch.compiler.is_compiling() or not reads_early(x.device) or weight.dtype != torch.bfloat16:
        return None
    if weight.shape[1] % GROUP or not weight.is_contiguous() or weight.data_ptr() % 16:
        return None
    words = weight.view(torch.int32)
    return words if quantized.suits_hopper_gemv(x, [Rows(words, ALL_FORMATS["bfloat16"])], gain) else None


def _suits_skinny_gemm(x: torch.Tensor, weight: torch.Tensor) -> bool:
    is_aligned = weight.shape[1] % 16 == weight.stride(0) % 16 == 0
    return x.dtype == weight.dtype != torch.float32 and (is_aligned or weight.shape[1] <= _UNALIGNED_K)


def _multiply_slabs(
    x: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Dequantises a bounded slab of the weight at a time."""
    sides, k = 2 if gated else 1, weight.shape[1]
    outputs = weight.shape[0] // sides
    slabs = ceil_div(weight.shape[0] * k * x.element_size(), _SLAB_BYTES)
    step = ceil_div(outputs, slabs * _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT
    y = None if step >= outputs else x.new_empty((*x.shape[:-1], outputs), dtype=dtype)
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        spans = [(side * outputs + start, side * outputs + stop) for side in range(sides)]
        parts = tuple(part for span in spans for part in cut(weight, *span).parts)
        slab = Quantized(parts, (sides * (stop - start), k), weight.dtype)
        own_bias = None if bias is None else bias.reshape(sides, outputs)[:, start:stop].flatten()
        own_residual = None if residual is None else residual[..., start:stop]
        piece = _multiply_in_torch(x, dense_like(x, slab), own_bias, own_residual, activation, gated, scale, dtype)
        if y is None:
            return piece
        y[..., start:stop] = piece
    assert y is not None
    return y


def _multiply_in_torch(
    x: torch.Tensor,
    weight: Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    is_activated = gated or activation is not None
    is_plain = bias is None and not is_activated and not isinstance(weight, Quantized)
    if is_plain and residual is not None and x.dtype == weight.dtype == residual.dtype == dtype:
        return _addmm(residual, x, weight, scale)
    # bfloat16 has float32's range, so a matmul may be stored in it on its way to a gate, which halves the traffic.
    is_last_rounding = residual is None and scale == 1 and (not is_activated or dtype == torch.bfloat16)
    y = _matmul(x, weight, bias, dtype if is_last_rounding else torch.float32)
    return _finish(y, residual, activation, gated, scale, dtype)


def _finish(
    y: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The epilogue, from after the bias."""
    if gated:
        y = apply_stacked_gate(y, activation)
    elif activation is not None:
        y = apply_gate(y, y.new_ones(y.shape[-1]).expand(y.shape), activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale).to(dtype)
    return (y if scale == 1 else y * scale).to(dtype)


def _addmm(residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    """`residual + scale * x @ weight.T`, rounded once."""
    rows = math.prod(x.shape[:-1])
    with full_precision(x):
        y = torch.addmm(residual.reshape(rows, len(weight)), x.reshape(rows, x.shape[-1]), weight.T, alpha=scale)
    return y.reshape(residual.shape)


def _matmul(x: torch.Tensor, weight: Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
    """`x @ weight.T + bias`, in float32 unless both operands and the result share a narrower dtype."""
    with full_precision(x):
        if x.dtype == weight.dtype == out_dtype and (bias is None or bias.dtype == x.dtype):
            # `linear` would reach `mm` through two more of torch's ops.
            is_mm = bias is None and x.ndim == 2 and not needs_gradient(x, weight)
            return torch.mm(x, weight.T) if is_mm else torch.nn.functional.linear(x, weight, bias)
        if isinstance(weight, Quantized):
            y = packed_matmul(x, weight, x.dtype if x.dtype == out_dtype and bias is None else torch.float32)
        elif x.dtype != weight.dtype or x.dtype == torch.float32 or not x.is_cuda:
            y = torch.nn.functional.linear(x.float(), weight.float())
        else:
            rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            # A trace cannot follow a Function, which changes the gradient mode.
            matmul = _MatmulToFloat32.apply if needs_gradient(x, weight) else _matmul_to_float32
            y = matmul(rows, weight).reshape(*x.shape[:-1], weight.shape[0])
        return y if bias is None else y + bias


def _matmul_to_float32(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.mm(rows, weight.T, out_dtype=torch.float32)


class _MatmulToFloat32(torch.autograd.Function):
    """16-bit operands with a float32 result, which torch's matmul offers with no derivative."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight)
        return _matmul_to_float32(rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        dy = grads[0].to(rows.dtype)
        return dy @ weight if ctx.needs_input_grad[0] else None, dy.T @ rows if ctx.needs_input_grad[1] else None
