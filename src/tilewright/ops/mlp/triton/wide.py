"""A layer too wide for the fused kernels. It runs on torch's matmul, unless the GEMM is small and unaligned."""

import torch

from tilewright.ops.activation.triton import gate
from tilewright.ops.linear.triton import skinny_gemm
from tilewright.ops.linear.triton.binding import multiply
from tilewright.ops.mlp import contract
from tilewright.ops.mlp.contract import Layers
from tilewright.runtime.triton.binding import needs_gradient

# Up to here, `multiply` has kernels of its own, with the activation in their epilogue.
_FUSED_ROWS = 64
# Up to this M * N * K, and this K, one of those also beats torch's unaligned matmul and an activation.
_SMALL_MNK, _SMALL_K = 1 << 26, 512


def is_small(x: torch.Tensor, layer: Layers) -> bool:
    """Whether `forward` launches a kernel itself, and so must be called from a bound function."""
    (weight,), k = layer.weights, x.shape[-1]
    return (
        x.dtype == weight.dtype != torch.float32
        and k % 8 != 0
        and k <= _SMALL_K
        and _FUSED_ROWS * k < x.numel() <= _SMALL_MNK // len(weight)
        and not needs_gradient(x, weight, *layer.biases)
    )


def matches_torch_linear(x: torch.Tensor, layer: Layers, out_dtype: str) -> bool:
    """Whether torch's layer, which rounds before its activation and sums gradients in their dtype, gives our result."""
    dtypes = [each.dtype for each in (x, *layer.weights, *layer.biases) if each is not None]
    return layer.output_activation in (None, "relu") and all(each == getattr(torch, out_dtype) for each in dtypes)


def forward(x: torch.Tensor, layer: Layers, out_dtype: str) -> torch.Tensor:
    """Where `matches_torch_linear`, it has derivatives of any order."""
    if is_small(x, layer):
        (weight,), (bias,), dtype = layer.weights, layer.biases, getattr(torch, out_dtype)
        return skinny_gemm.forward(x, weight, bias, None, False, layer.output_activation, False, 1.0, dtype)
    is_short = x.numel() <= _FUSED_ROWS * x.shape[-1] and not needs_gradient(x, *layer.weights, *layer.biases)
    if layer.output_activation == "relu" and not is_short and matches_torch_linear(x, layer, out_dtype):
        return _affine(x, layer, None, out_dtype).relu()
    return _affine(x, layer, layer.output_activation, out_dtype)


def backward(
    x: torch.Tensor,
    layer: Layers,
    y: torch.Tensor | None,
    grad_out: torch.Tensor,
    buffers: Layers,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """Fills `buffers`. `y` is the layer's output, if that is at hand."""
    (inputs, outputs), (dweight,), (dbias,) = layer.sizes, buffers.weights, buffers.biases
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
    """The scaled gradient of the pre-activation."""
    if loss_scale is not None:
        grad_out = grad_out.float() * loss_scale.reshape(())
    if layer.output_activation is None:
        return grad_out
    if layer.output_activation == "relu" and y is not None:
        # A ReLU's slope follows from its output.
        return torch.ops.aten.threshold_backward.default(grad_out.to(y.dtype), y, 0)
    z = _affine(x, layer, None, "float32")
    return gate.backward(z, z.new_ones(z.shape[-1]).expand(z.shape), grad_out, layer.output_activation, False)[0]


def _affine(x: torch.Tensor, layer: Layers, activation: str | None, out_dtype: str) -> torch.Tensor:
    return multiply(x, layer.weights[0].to(x.dtype), layer.biases[0], None, activation, False, 1.0, None, out_dtype)
