"""The MLP in plain array code. Weights and hidden values are rounded to x's dtype, as tensor cores need."""

from collections.abc import Sequence

from tilewright.ops._common.array_api import as_matrix, cast, full_precision, namespace
from tilewright.ops.activation.reference import activate, slope
from tilewright.ops.mlp import contract
from tilewright.ops.mlp.contract import Biases, GradBuffers, Gradients, Layers
from tilewright.spec import Tensor, dtype_of

__all__ = ["mlp", "mlp_backward"]


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Biases = None,
    *,
    activation: str | None = "relu",
    output_activation: str | None = None,
    out_dtype: object = None,
) -> Tensor:
    layers = contract.layers("mlp", weights, biases, activation, output_activation)
    x, dtype = contract.check_forward(x, layers, out_dtype)
    return forward(x, layers, dtype)


def mlp_backward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Biases,
    grad_out: Tensor,
    *,
    activation: str | None = "relu",
    output_activation: str | None = None,
    dst: Gradients | None = None,
    input_gradient: bool = True,
    loss_scale: Tensor | None = None,
) -> tuple[Tensor | None, list[Tensor], list[Tensor | None] | None]:
    layers = contract.layers("mlp_backward", weights, biases, activation, output_activation)
    grads = contract.grad_buffers(dst, layers)
    contract.check_backward(x, layers, grad_out, grads, loss_scale)
    dx, dweights, dbiases = backward(x, layers, grad_out, grads, bool(input_gradient), loss_scale)
    return dx, list(dweights), None if biases is None else list(dbiases)


def forward(x: Tensor, layers: Layers, out_dtype: str) -> Tensor:
    with full_precision(x):
        y = activate(_trace(x, layers)[-1][-1], layers.output_activation)
    return cast(namespace(x).reshape(y, (*x.shape[:-1], y.shape[-1])), out_dtype)


def backward(
    x: Tensor,
    layers: Layers,
    grad_out: Tensor,
    grads: GradBuffers | None,
    input_gradient: bool,
    loss_scale: Tensor | None,
) -> tuple[Tensor | None, tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    xp, wide = namespace(x), contract.acc_dtype(x)
    scale = 1.0 if loss_scale is None else xp.reshape(cast(loss_scale, wide), ())
    delta = as_matrix(cast(grad_out, wide)) * scale
    dweights: list[Tensor] = []
    dbiases: list[Tensor | None] = []
    with full_precision(x):
        for index, (inputs, weight, z) in reversed(list(enumerate(_trace(x, layers)))):
            delta = _operand(delta * slope(z, layers.activation_of(index)), x)
            dweights.insert(0, delta.T @ inputs / scale)
            dbiases.insert(0, None if layers.biases[index] is None else xp.sum(delta, axis=0) / scale)
            delta = delta @ weight
    dx = cast(xp.reshape(delta / scale, x.shape), contract.dx_dtype(x, loss_scale)) if input_gradient else None
    if grads is None:
        return dx, tuple(dweights), tuple(dbiases)
    contract.require_own_memory(grads, x, layers, grad_out)
    for buffer, gradient in zip((*grads[0], *grads[1]), (*dweights, *dbiases), strict=True):
        if buffer is not None:
            buffer += gradient
    return dx, *grads


def _trace(x: Tensor, layers: Layers) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each layer's inputs, its weight, and its pre-activation."""
    steps: list[tuple[Tensor, Tensor, Tensor]] = []
    for weight, bias in zip(layers.weights, layers.biases, strict=True):
        inputs = _operand(activate(steps[-1][-1], layers.activation) if steps else as_matrix(x), x)
        weight = _operand(weight, x)
        z = inputs @ weight.T
        steps.append((inputs, weight, z if bias is None else z + cast(bias, dtype_of(z))))
    return steps


def _operand(value: Tensor, x: Tensor) -> Tensor:
    """`value` rounded to x's dtype, and widened again. A gradient passes through without being rounded."""
    wide = cast(value, contract.acc_dtype(x))
    if dtype_of(x) in (dtype_of(wide), dtype_of(value)):
        return wide
    rounded = cast(cast(wide, dtype_of(x)), dtype_of(wide))
    return wide + (rounded - wide).detach() if getattr(wide, "requires_grad", False) else rounded
