"""A whole multilayer perceptron in one launch, and its gradients from recomputed activations."""

from collections.abc import Sequence

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.mlp import contract
from tilewright.ops.mlp.contract import Biases, Gradients
from tilewright.spec import Tensor

__all__ = ["mlp", "mlp_backward"]


@fast_path
def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Biases = None,
    *,
    activation: str | None = "relu",
    output_activation: str | None = None,
    out_dtype: object = None,
) -> Tensor:
    """Applies each weight of shape (out, in), its bias, and `activation`, or after the last `output_activation`.

    Matmul operands are in x's dtype, which is also the result's, unless `out_dtype` is given.
    """
    layers = contract.layers("mlp", weights, biases, activation, output_activation)
    backend = common_backend("mlp", x, *layers.weights, optional=layers.biases)
    x, dtype = contract.check_forward(x, layers, out_dtype)
    return kernels("mlp", backend).forward(x, layers, dtype)


@fast_path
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
    """The gradients of `mlp`, as `(dx, dweights, dbiases)`. The last two are float32, and are added into any `dst`.

    Without `input_gradient`, dx is None. `loss_scale`, one float32 on the device, keeps small gradients from vanishing
    in 16 bits: it multiplies `grad_out` on the way in and divides each result on the way out, and dx is then float32.
    """
    layers = contract.layers("mlp_backward", weights, biases, activation, output_activation)
    grads = contract.grad_buffers(dst, layers)
    others = (*layers.biases, loss_scale, *(() if grads is None else (*grads[0], *grads[1])))
    backend = common_backend("mlp_backward", x, grad_out, *layers.weights, optional=others)
    contract.check_backward(x, layers, grad_out, grads, loss_scale)
    module = kernels("mlp", backend)
    dx, dweights, dbiases = module.backward(x, layers, grad_out, grads, bool(input_gradient), loss_scale)
    return dx, list(dweights), None if biases is None else list(dbiases)
