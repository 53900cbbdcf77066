"""One layer that is too wide for the fused kernels: on torch's matmul, unless the product is small and unaligned."""

import torch

from tilewright.ops.activation.triton import gate as triton_gate
from tilewright.ops.linear.triton import few_rows as triton_few_rows
from tilewright.ops.linear.triton.binding import multiply
from tilewright.ops.mlp import contract
from tilewright.ops.mlp.contract import Layers
from tilewright.runtime.triton.binding import needs_gradient

# Up to here, `multiply` has kernels of its own, which apply the activation as they store.
_FUSED_ROWS = 64
# Up to this many multiplications, and this depth, one of those also beats torch's unaligned matmul and an activation.
_SMALL_PRODUCT, _SMALL_DEPTH = 1 << 26, 512


def is_small(x: torch.Tensor, layer: Layers) -> bool:
    """Whether `forward` launches a kernel itself, and so must be called from a bound function."""
    (weight,), depth = layer.weights, x.shape[-1]
    return (
        x.dtype == weight.dtype != torch.float32
        and depth % 8 != 0
        and depth <= _SMALL_DEPTH
        and _FUSED_ROWS * depth < x.numel() <= _SMALL_PRODUCT // len(weight)
        and not needs_gradient(x, weight, *layer.biases)
    )


def is_torchs_own(x: torch.Tensor, layer: Layers, out_dtype: str) -> bool:
    """Whether torch's layer, which rounds before its activation and sums gradients in their dtype, gives our result."""
    dtypes = [each.dtype for each in (x, *layer.weights, *layer.biases) if each is not None]
    return layer.output_activation in (None, "relu") and all(each == getattr(torch, out_dtype) for each in dtypes)


def forward(x: torch.Tensor, layer: Layers, out_dtype: str) -> torch.Tensor:
    """Where `is_torchs_own`, it has derivatives of any order."""
    if is_small(x, layer):
        (weight,), (bias,), dtype = layer.weights, layer.biases, getattr(torch, out_dtype)
        return triton_few_rows.forward(x, weight, bias, None, layer.output_activation, False, 1.0, dtype)
    is_short = x.numel() <= _FUSED_ROWS * x.shape[-1] and not needs_gradient(x, *layer.weights, *layer.biases)
    if layer.output_activation == "relu" and not is_short and is_torchs_own(x, layer, out_dtype):
        return _affine(x, layer, None, out_dtype).relu()
    return _affine(x, layer, layer.output_activation, out_dtype)


def backward(
    x: torch.Tensor,
    layer: Layers,
    y: torch.Tensor | None,
    grad_out: torch.Tensor,
    totals: Layers,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """Fills `totals`. `y` is the layer's output, if that is at hand."""
    (inputs, outputs), (dweight,), (dbias,) = layer.sizes, totals.weights, totals.biases
    delta = _delta(x, layer, y, grad_out, loss_scale).to(x.dtype).reshape(-1, outputs)
    if x.is_cuda and x.dtype != torch.float32:
        torch.mm(delta.T, x.reshape(-1, inputs), torch.float32, out=dweight)
    else:
        torch.mm(delta.T.float(), x.reshape(-1, inputs).float(), out=dweight)
    if dbias is not None:
        torch.sum(delta, 0, dtype=torch.float32, out=dbias)
    dx = None
    if input_gradient:
        transposed = layer._replace(weights=(layer.weights[0].T,), biases=(None,))
        dx = _affine(delta, transposed, None, contract.dx_dtype(x, loss_scale)).reshape(x.shape)
    if loss_scale is not None:
        torch._foreach_div_([each for each in (dx, dweight, dbias) if each is not None], loss_scale.reshape(()))
    return dx


def _delta(
    x: torch.Tensor, layer: Layers, y: torch.Tensor | None, grad_out: torch.Tensor, loss_scale: torch.Tensor | None
) -> torch.Tensor:
    """The scaled gradient of the sums before the activation."""
    if loss_scale is not None:
        grad_out = grad_out.float() * loss_scale.reshape(())
    if layer.output_activation is None:
        return grad_out
    if layer.output_activation == "relu" and y is not None:
        # A ReLU's slope shows in its output.
        return torch.ops.aten.threshold_backward.default(grad_out.to(y.dtype), y, 0)
    z = _affine(x, layer, None, "float32")
    return triton_gate.backward(z, z.new_ones(z.shape[-1]).expand(z.shape), grad_out, layer.output_activation)[0]


def _affine(x: torch.Tensor, layer: Layers, activation: str | None, out_dtype: str) -> torch.Tensor:
    return multiply(x, layer.weights[0].to(x.dtype), layer.biases[0], None, activation, False, 1.0, None, out_dtype)
